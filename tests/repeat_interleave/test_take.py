import numpy as np
import pytest

import tilestep as ts


@ts.kernel
def pick(x, index, out, *, size):
    out[:] = ts.take(x[ts.span(0, size)], index[:])


@pytest.mark.parametrize(
    ("dtype", "size", "index_type", "shape"),
    [
        (ts.uint8, 64, ts.uint8, (64,)),
        (ts.int8, 16, ts.int8, (200,)),
        (ts.uint8, 1, ts.int64, (3,)),
        (ts.bool_, 32, ts.int32, (3, 21)),
        (ts.bfloat16, 8, ts.uint8, (1,)),
        (ts.float16, 32, ts.int64, (37,)),
        (ts.float32, 16, ts.int16, (2, 70)),
        (ts.float32, 256, ts.int8, (40,)),
        (ts.int64, 2, ts.uint64, (5, 1)),
        (ts.float64, 64, ts.uint8, (9,)),
    ],
)
def test_take_wraps_like_numpy(backend, dtype, size, index_type, shape):
    rng = np.random.default_rng(size)
    whole = rng.integers(2 if dtype == ts.bool_ else 120, size=size).astype(dtype)
    index = rng.integers(-1000, 1000, shape).astype(index_type)
    for valid in {size, size // 2 + 1}:
        out, padded = np.empty(shape, dtype), whole.copy()
        padded[valid:] = 0
        pick(whole[:valid], index, out, size=size)
        np.testing.assert_array_equal(out, padded[(index.astype(object) % size).astype(int)])


def test_take_reads_a_tile_as_it_was_before_the_store(backend):
    @ts.kernel
    def rotate(x):
        x[:] = ts.take(x[:], ts.arange(256) - 1) + ts.take(x[:] * 2, ts.arange(256, ts.int32) + 1)

    x = np.arange(256, dtype=np.int32)
    expected = np.roll(x, 1) + np.roll(2 * x, -1)
    rotate(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(("cpu", "instruction"), [("avx2", "vpshufb"), ("avx512", "vpshufb"), ("neon", "tbl")])
def test_a_short_tile_is_shuffled_in_registers(cpu, instruction):
    x = np.zeros(16, np.uint8)
    assert instruction in pick.assembly(x, x.copy(), x.copy(), size=16, cpu=cpu)


def test_take_refuses_other_operands():
    x = np.zeros(8, np.float32)
    with pytest.raises(ts.KernelError, match="power of two"):
        pick(x, np.zeros(8, int), x.copy(), size=6)
    with pytest.raises(ts.KernelError, match="tile of integers"):
        pick(x, x.copy(), x.copy(), size=8)


@pytest.mark.parametrize("size", [0, 1, 4099, 1 << 15])
def test_a_long_copy_stops_at_the_shorter_side(backend, size):
    @ts.kernel
    def copy(x, out):
        out[1, ts.span(3, 1 << 15)] = x[ts.span(0, 1 << 15)]

    x, out = np.arange(size, dtype=np.float32), np.full((2, 1 << 15), -1, np.float32)
    expected = out.copy()
    expected[1, 3 : 3 + size] = x[: (1 << 15) - 3]
    copy(x, out)
    np.testing.assert_array_equal(out, expected)
