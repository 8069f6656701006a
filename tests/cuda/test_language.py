"""The language on a GPU, against our interpreter and NumPy."""

import numpy as np
import pytest
import torch
from emulated_gpu import array_of, generated, within_limits
from language.programs import assert_same

import tilestep as ts
from tilestep.backends.cuda.lower import LOWERINGS, lower
from tilestep.backends.cuda.target import H100
from tilestep.backends.expansions import EXPANSIONS
from tilestep.ir import types as t
from tilestep.ir.table import MARKS, OPS
from tilestep.runtime.cuda import CudaPlan, CudaProgram, synchronize


def test_every_row_has_a_lowering():
    assert set(LOWERINGS) | set(EXPANSIONS) == set(OPS) - set(MARKS)


@pytest.mark.parametrize("seed", range(24 if torch.cuda.is_available() else 200))
def test_generated_programs(gpu, seed):
    program, memory, views, source = generated(seed)
    if gpu.real and program.launches[0].function.ops("scatter", "scatter_add"):
        pytest.skip("a GPU takes repeated indices in any order")
    copies = [gpu(array) for array in memory]
    # A tensor cannot have negative strides, but a plan needs only where each view begins.
    offsets = [(view.ctypes.data - memory[base].ctypes.data) // view.itemsize for base, view in views]
    starts = [copies[base].reshape(-1)[offset:] for (base, _), offset in zip(views, offsets, strict=True)]
    with within_limits():
        CudaPlan(program, gpu.device).run(starts)
    with ts.interpreted():
        ts.Plan(program)(*[view for _, view in views])
    for found, expected in zip(copies, memory, strict=True):
        assert_same(array_of(found), expected, f"seed {seed}:\n{source}")


def special_values(dtype):
    if t.is_float(dtype):
        values = [0, -0.0, 0.5, -0.5, 1.5, 2.5, -3, 127.5, 300, -40000, 2.0**31, -(2.0**63), 2.0**64, 1e-40]
        with np.errstate(over="ignore"):
            return np.array([*values, np.inf, -np.inf, np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    return np.array([n % 2**64 for n in (0, 1, 2, 7, 64, -1, -2, -7, limits.min, limits.max)], np.uint64).astype(dtype)


@ts.kernel
def _pairs(x, out):
    a, b = x[:][:, None], x[:][None, :]
    if t.is_float(x.dtype):
        results = [a / b, ts.minimum(a, b), ts.maximum(a, b), -a, ts.rint(a), ts.floor(a), ts.sqrt(a), a != b, a <= b]
    else:
        results = [a // b, a % b, a << b, a >> b, a // 4, a % 4, a // 3, a % 3, -a, abs(a), a < b]
    results += [a.astype(dtype) for dtype in (ts.bool_, ts.int8, ts.uint16, ts.int32, ts.int64, ts.uint64, ts.float16)]
    for i, result in enumerate(results):
        out[i] = result.astype(out.dtype)


@pytest.mark.parametrize("dtype", [ts.int8, ts.uint32, ts.int64, ts.float16, ts.float32, ts.float64], ids=str)
def test_the_edges_of_arithmetic(gpu, dtype):
    x = special_values(dtype)
    expected = np.zeros((18, len(x), len(x)), np.float64 if t.is_float(dtype) else np.int64)
    found = gpu(expected)
    _pairs(gpu(x), found)
    with ts.interpreted():
        _pairs(x, expected)
    assert_same(array_of(found), expected)
    assert not t.is_float(dtype) or np.signbit(array_of(found)[3:5, :2, 0]).tolist() == [[True, False], [False, True]]


def test_expanded_rows_and_a_loop_that_ends_when_told(gpu):
    @ts.kernel
    def grow(x, out):
        tile, done = ts.var(x[...]), ts.var(False)
        for _ in ts.range(1 << 40, until=done):
            tile *= 2
            done.set(tile.max() > 50)
        out[...] = ts.concatenate([ts.sin(tile), ts.erf(x[...] @ x[...])], 1)

    x = np.float32(np.random.default_rng(0).standard_normal((2, 4, 4)))
    expected = np.zeros((2, 8, 4), np.float32)
    found = gpu(expected)
    grow(gpu(x), found)
    with ts.interpreted():
        grow(x, expected)
    np.testing.assert_allclose(array_of(found), expected, atol=1e-6)


def test_tf32_does_not_shrink_the_state_of_an_orthogonal_recurrence(gpu):
    @ts.kernel
    def recur(h, w):
        state = ts.var(h[...])
        for _ in ts.range(300):
            state.set(state @ w[...])
        h[...] = state

    rng = np.random.default_rng(0)
    h, w = (np.float32(np.linalg.qr(rng.standard_normal((64, 64)))[0]) for _ in range(2))
    h[0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)  # a GPU's own NaN, whose bits would carry into the sign
    program = CudaProgram(gpu=gpu.device.gpu._replace(tf32=True))
    program.launch(recur, 1, program.input_like("h", h), program.input_like("w", w))
    CudaPlan(program, gpu.device).run([state := gpu(h), gpu(w)])
    norms = np.linalg.norm(array_of(state), axis=1)
    assert np.isnan(norms[0])
    assert 1e-4 < abs(norms[1:] - 1).max() < 0.02  # truncation leaves 0.81


def test_a_range_through_zero_is_divided_as_in_numpy(gpu):
    @ts.kernel(checked=False)
    def divide(out):
        for row, divisor in enumerate((12, -12, -4)):
            out[0, row, ts.span(0, 256, 256)] = (ts.arange(256) - 128) // divisor
            out[1, row, ts.span(0, 256, 256)] = (ts.arange(256) - 128) % divisor

    out = gpu(np.zeros((2, 3, 256), np.int64))
    divide(out)
    np.testing.assert_array_equal(array_of(out), np.divmod(np.arange(-128, 128), [[12], [-12], [-4]]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations(gpu, dtype):
    @ts.kernel
    def apply(x, out):
        for i, function in enumerate((ts.tanh, ts.sigmoid, ts.exp, ts.log)):
            out[i] = function(x[:])

    x = np.concatenate([np.linspace(-20, 20, 1001), np.geomspace(1e-20, 1, 100), [np.nan, 200, -200, np.inf, -np.inf]])
    x, found = x.astype(dtype), gpu(np.zeros((4, len(x)), dtype))
    apply(gpu(x), found)
    wide, found = torch.tensor(x.astype(np.float64)), array_of(found)
    expected = torch.stack([wide.tanh(), wide.sigmoid(), wide.exp(), wide.log()]).to(torch.tensor(x).dtype).numpy()
    np.testing.assert_allclose(found[:2], expected[:2], rtol=0, atol=4 * np.finfo(dtype).eps)
    np.testing.assert_allclose(found[[0, 2, 3]], expected[[0, 2, 3]], rtol=16 * np.finfo(dtype).eps)
    assert found[0, -4:].tolist() == [1, -1, 1, -1] and found[1, -2:].tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_a_product_too_large_for_shared_memory_goes_in_slices(gpu, dtype):
    @ts.kernel(checked=False)
    def multiply(a, b, out):
        out[...] = (a[...] + a[...]) @ b[...].T

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((5, 300), (130, 300)))
    out = gpu(np.zeros((5, 130), np.float64))
    multiply(gpu(a), gpu(b), out)
    np.testing.assert_array_equal(array_of(out), 2 * a.astype(np.int64) @ b.T.astype(np.int64))


@ts.kernel
def _rotate(ring, out, rounds, scale):
    me = ts.worker(0), ts.worker(1)
    value = ts.var(out[me])
    for turn in ts.range(rounds):
        ring[turn & 1, *me] = value
        ts.barrier(axis=0)
        value.set(ring[turn & 1, (me[0] + 1) % ts.workers(0), me[1]] * scale)
    out[me] = value


def test_gangs_meet_at_barriers(gpu):
    start = np.arange(15, dtype=np.float32).reshape(5, 3)
    out = gpu(start)
    _rotate[5, 3](gpu(np.zeros((2, 5, 3), np.float32)), out, 7, -2.0)
    np.testing.assert_array_equal(array_of(out), np.roll(start, -7, 0) * -128)


def test_a_barrier_is_not_taken_for_a_failure_where_nothing_can_fail(gpu):
    @ts.kernel
    def after_all(out):
        ts.barrier()
        with ts.when(ts.worker() == 0):
            out[()] = 1

    out = gpu(np.zeros(()))
    after_all[2](out)
    assert out.item() == 1


def test_a_failed_worker_does_not_leave_the_others_at_a_barrier(gpu):
    _rotate[5, 1](gpu(np.zeros((2, 5, 1), np.float32)), gpu(np.zeros((4, 1), np.float32)), 3, 1.0)
    with pytest.raises(ts.KernelError, match=r"load of `out` is out of bounds(.|\n)*value = ts.var"):
        synchronize()


def test_more_workers_at_a_barrier_than_are_resident_are_refused(gpu):
    gpu.shrink(processors=4)
    with pytest.raises(ValueError, match="5 workers, which must all run at once"):
        _rotate[5, 1](gpu(np.zeros((2, 5, 1))), gpu(np.zeros((5, 1))), 3, 1.0)


def test_a_store_out_of_bounds_writes_nothing_and_fails_the_next_call(gpu):
    @ts.kernel
    def put(index, out):
        out[index[:]] = 1

    memory = gpu(np.zeros(8, np.int32))
    put(gpu(np.array([0, 6])), gpu(memory[:4]))
    gpu.device.wait()
    with pytest.raises(ts.KernelError, match="scatter of `out` is out of bounds"):
        put(gpu(np.array([0, 1])), memory)
    assert not memory.any()


def test_threads_of_a_block_meet_only_between_accesses_that_conflict():
    def meetings(body, aliased=False):
        program = ts.Program(aliased)
        program.launch(ts.kernel(body), 1, *[program.input(name, (64,), ts.float32) for name in "ab"])
        return lower(program.launches[0].function, H100).source.count("debug_barrier")

    def copy(a, b):
        b[:] = a[:]

    def shift(a, b):
        for i in ts.range(a.shape[0]):
            a[ts.span(i + 1, 8)] = a[ts.span(i, 8)]

    assert (meetings(copy), meetings(copy, aliased=True), meetings(shift)) == (0, 1, 2)


def test_names_stay_text(gpu):
    def body(out):
        out[0] = 1

    body.__name__ = "x():\n    raise SystemExit  # é"
    out = gpu(np.zeros(1))
    ts.kernel(body)(out)
    assert out.item() == 1


def test_arrays_on_the_cpu_are_not_mixed_in(gpu):
    with pytest.raises(ValueError, match=r"ring is on (the CPU|cpu); expected"):
        _rotate(np.zeros((2, 1, 1)), gpu(np.zeros((1, 1))), 1, 1.0)
