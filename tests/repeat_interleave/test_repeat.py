import contextlib
import enum
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilestep as ts
from tilestep.ops.repeat_interleave import reference, schedule
from tilestep.runtime.memo import forget_plans


def noise(rng, shape, dtype):
    """Random bits, so that NaN payloads and padding are compared too."""
    dtype = np.dtype(dtype)
    return rng.integers(2 if dtype == np.bool_ else 256, size=(*shape, dtype.itemsize), dtype=np.uint8).view(dtype)[
        ..., 0
    ]


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def check(x, repeats, axis=None):
    """With a new shape, and again. The ends of the memory around `out` must stay as they are."""
    expected = np.repeat(x, repeats, axis)
    for _ in range(2):
        assert_same(ts.repeat_interleave(x, repeats, axis), expected)
        fenced = np.full(expected.nbytes + 258, 0xA5, np.uint8)
        out = fenced[129:-129].view(expected.dtype).reshape(expected.shape)
        assert ts.repeat_interleave(x, repeats, axis, out=out) is out
        assert_same(out, expected)
        assert (fenced[:129] == 0xA5).all() and (fenced[-129:] == 0xA5).all()
        ts.repeat_interleave.plan(x, repeats, axis)


SCHEDULES = [
    ("one count, by shuffles", (3, 3001), 1, 2),
    ("one count, by shuffles", (700, 3), 0, 9),
    ("one count, by rows", (3, 41, 37), 1, 5),
    ("one count, by rows", (5, 3), 0, 1500),
    ("one count, by rows", (1, 70_001), 0, 3),
    ("one count, by rows", (3, 4099), 0, 9),
    ("a count per row, by rows", (3, 41, 37), 1, (0, 9)),
    ("a count per row, by rows", (2, 7, 3), 1, (0, 1500)),
    ("a count per row, by shuffles", (40, 131), 1, (0, 9)),
    ("a count per row, by shuffles", (1001, 3, 3), 1, (1, 4)),
    ("many counts, by a parallel prefix sum", (1100,), 0, (0, 3)),
    ("many counts, by a parallel prefix sum", (2, 600, 3), 1, (0, 7)),
]


@pytest.mark.parametrize(("name", "shape", "axis", "repeats"), SCHEDULES)
def test_each_schedule(backend, threads, name, shape, axis, repeats):
    threads(3)
    rng = np.random.default_rng(0)
    x = noise(rng, shape, np.float32)
    repeats = repeats if isinstance(repeats, int) else rng.integers(*repeats, shape[axis])
    plan = ts.repeat_interleave.plan(x, repeats, axis)
    assert f"schedule: {name}" in str(plan) or plan.program.target.vector_bytes < 64
    assert_same(ts.repeat_interleave(x, repeats, axis), np.repeat(x, repeats, axis))


def draw_counts(rng, rows):
    most = int(2 ** rng.uniform(0, 7))
    if (kind := rng.integers(5)) < 2:
        return most if kind else np.array([most - 1])
    counts = rng.integers(most + 1, size=rows)
    if kind == 3:  # long gaps, and a few long runs
        counts *= (rng.random(rows) < 0.03) * 20
    return counts


def draw_array(rng, limit):
    rank = rng.integers(1, 5)
    shape = tuple(int(limit**share) for share in rng.dirichlet(np.ones(rank)) * rng.uniform(0.3, 1))
    x = noise(rng, shape, rng.choice(["u1", "f2", "f4", "i8", "c16", "S3"]))
    if rng.random() < 0.3:
        x = x[tuple(slice(rng.integers(2), None, rng.choice([1, 1, 2, -1])) for _ in shape)]
        x = x.transpose(rng.permutation(rank)) if rng.random() < 0.3 else x
    return x, None if rng.random() < 0.15 else int(rng.integers(-rank, rank))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_random_calls_match_numpy(threads, count):
    threads(count)
    rng = np.random.default_rng(count)
    for _ in range(400):
        x, axis = draw_array(rng, 60_000)
        check(x, draw_counts(rng, x.size if axis is None else x.shape[axis]), axis)


def test_random_calls_stay_in_bounds_on_the_interpreter():
    rng = np.random.default_rng(0)
    with ts.interpreted():
        for _ in range(60):
            x, axis = draw_array(rng, 200)
            repeats = draw_counts(rng, x.size if axis is None else x.shape[axis])
            assert_same(ts.repeat_interleave(x, repeats, axis), reference.repeat_interleave(x, repeats, axis))


def test_every_short_row_and_count():
    rng = np.random.default_rng(0)
    for width in range(1, 67):
        x = noise(rng, (150, width), np.uint8)
        for repeats in (1, 2, 3, 7, rng.integers(4, size=150)):
            check(x, repeats, 0)
        check(x.reshape(30, 5, width), [2, 0, 1, 5, 0], 1)


@pytest.mark.parametrize(
    "dtype",
    [
        *["?", "i1", ">i2", "f2", ts.bfloat16, ">f4", "u8", "g", "c8", ">c16", "M8[ns]", ">m8[s]", "S5", "U3", ">U40"],
        [("a", ">i2"), ("b", "f8", (2,))],
    ],
    ids=str,
)
def test_every_element_type(dtype):
    x = noise(np.random.default_rng(0), (6, 5), dtype)
    for view in (x, x[::-2], x.T):
        for axis in (None, 0, 1):
            check(view, 3, axis)
            check(view, np.arange(view.size if axis is None else view.shape[axis]) % 4, axis)


def test_odd_arrays():
    record = noise(np.random.default_rng(0), (9,), [("flag", "u1"), ("row", "f4", (40,))])
    check(record["row"], 2, 0)
    check(np.broadcast_to(np.arange(40.0), (3, 5, 40)), [1, 0, 2, 3, 1], 1)
    check(pickle.loads(pickle.dumps(np.arange(5.0))), 2)
    check(np.float32(3), 4)
    check(np.array(3j), [4], 0)
    check([[1, 2], [3, 4]], (1, 2), np.int64(-1))
    assert ts.repeat_interleave(np.empty(3, []), [1, 0, 4]).shape == (5,)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", ">i4", "u4", "i8", "u8", "?"])
def test_every_type_of_count(dtype):
    counts = (np.arange(600) % 5).astype(dtype)[::-2]
    x = np.arange(300.0)
    assert_same(ts.repeat_interleave(x, counts), x.repeat(counts.astype(int)))
    assert_same(ts.repeat_interleave(x, counts[0]), x.repeat(int(counts[0])))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("rows", "most"), [(0, 1), (1, 9), (5, 3), (700, 6), (9, 2000)])
def test_counts_alone_give_indices(backend, dtype, rows, most):
    import torch

    counts = np.random.default_rng(rows).integers(most, size=rows, dtype=dtype)
    expected = torch.repeat_interleave(torch.from_numpy(counts)).numpy()
    assert_same(ts.repeat_interleave(counts), expected)
    assert_same(ts.repeat_interleave.plan(counts)(counts)[0], expected)
    np.testing.assert_array_equal(reference.repeat_interleave(counts), expected)


def test_torch_tensors():
    import torch

    x, counts = torch.randn(4, 3, dtype=torch.bfloat16), torch.tensor([2, 3, 5])
    for _ in range(2):
        y = ts.repeat_interleave(x, counts, 1, output_size=10)
        assert_same(y.view(np.int16), x.repeat_interleave(counts, 1).view(torch.int16).numpy())


@pytest.mark.parametrize(
    ("shape", "repeats", "axis"),
    [((0,), 3, 0), ((0,), [], 0), ((0, 4), [5], 0), ((0, 3), [1, 2, 3], 1), ((3, 0), [1, 2, 3], 0), ((3, 2), 0, 1)],
)
def test_empty(backend, shape, repeats, axis):
    x = np.ones(shape)
    assert_same(ts.repeat_interleave(x, repeats, axis), x.repeat(np.asarray(repeats, int), axis))


@pytest.mark.parametrize("shape", [(1, 3, 1), (1, 3, 100), (50, 3, 1), (0, 3, 1)])
@pytest.mark.parametrize(
    ("repeats", "size", "message"),
    [
        ([-1, -1, 2], 0, r"repeats\[0\] is -1"),
        ([5, 2, -1], 6, r"repeats\[2\] is -1"),
        ([-2], 6, r"repeats\[0\] is -2"),
        (-2, 6, "repeats is -2"),
        ([2**62, 2**62, 0], 6, "no array can hold"),
        ([2**63 - 1, 2**63 - 1, 8], 6, "no array can hold"),
        (np.array([2**64 - 1, 7, 0], np.uint64), 6, "no array can hold"),
        (2**70, 6, "no array can hold"),
        ([1, 2, 4], 6, "(output_size is 6; expected 7|out is .*; expected .*7)"),
        ([1, 2, 2], 6, "(output_size is 6; expected 5|out is .*; expected .*5)"),
        (3, 6, "(output_size is 6; expected 9|out is .*; expected .*9)"),
        ([1, 5], 6, "repeats has 2 counts; expected 1, or 3"),
        ([[1, 2, 3]], 6, "one axis at most"),
    ],
)
def test_bad_counts_raise_before_any_write(shape, repeats, size, message):
    x, out = np.ones(shape), np.zeros((shape[0], size, shape[2]))
    repeats = np.asarray(repeats) if isinstance(repeats, list) else repeats
    forget_plans()
    for output_size, earlier_calls in [(size, 0), (None, 0), (size, 20), (None, 20)]:
        for _ in range(earlier_calls):  # so that a plan is at hand
            ts.repeat_interleave(x, np.array([size, 0, 0]), 1, output_size=output_size)
        for call in (ts.repeat_interleave, ts.repeat_interleave.plan):
            with pytest.raises(ValueError, match=message):
                call(x, repeats, 1, output_size=output_size, out=out)
    assert not out.any()


def test_bad_arguments():
    x, frozen = np.ones((2, 3)), np.broadcast_to(0.0, 12)
    for error, message, args, named in [
        (TypeError, "Python objects", (x.astype(object), 2), {}),
        (TypeError, "Python objects", (np.array(["a"], "T"), 2), {}),
        (TypeError, "repeats has type float64", (x, 2.0), {}),
        (TypeError, "x has type float64", (x,), {}),
        (TypeError, "axis is 1.0", (x, 2, 1.0), {}),
        (TypeError, "output_size is '12'", (x, 2), {"output_size": "12"}),
        (np.exceptions.AxisError, "axis 2", (x, 2, 2), {}),
        (ValueError, r"x\[1\] is -1", ([3, -1],), {}),
        (ValueError, r"repeats\[0\] is -1", (x[:0], [-1]), {}),
        (ValueError, "no array can hold", (x, [2**62, 2**62], 0), {}),
        (ValueError, "no array can hold", (x, 2**57, 0), {}),
        (ValueError, "output_size is 1000000000000000; expected 3", (x, [1, 2], 0), {"output_size": 10**15}),
        (ValueError, "out is float32", (x, 2), {"out": np.empty(12, np.float32)}),
        (ValueError, "read-only", (x, 2), {"out": frozen}),
    ]:
        with pytest.raises(error, match=message):
            ts.repeat_interleave(*args, **named)


@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_out_may_be_strided_swapped_or_the_input(dtype):
    memory = np.arange(24).astype(dtype)
    expected = memory[:6].repeat(2)
    for out in (np.empty(24, dtype)[::-2], np.empty(12, ">" + dtype), memory[:12]):
        assert ts.repeat_interleave(memory[:6], 2, out=out) is out
        np.testing.assert_array_equal(out, expected)


def test_a_call_is_not_mistaken_for_the_last_one():
    x, counts = np.arange(9.0).reshape(3, 3), np.array([1, 2, 3])
    check(counts, enum.IntEnum("Count", "ONE").ONE)
    check(counts, counts.copy())
    for _ in range(2):
        for view in (x, x.T, x.view(np.int64), x.view(">f8"), x.view("S8")):
            for repeats in (2, 3, np.int64(4), True, counts, counts[::-1], counts + 1, counts[:1], np.array(2), [2]):
                check(view, repeats, 0)
                check(view, repeats, 1)
        assert_same(ts.repeat_interleave(counts), np.arange(3).repeat(counts))


@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_plan_runs_on_the_callers_buffers_and_checks_new_counts(dtype):
    rng = np.random.default_rng(0)
    x, counts = noise(rng, (50_000,), dtype), rng.integers(4, size=50_000)
    plan = ts.repeat_interleave.plan(x, counts)
    out, workspace = np.empty(counts.sum(), dtype), np.empty(plan.workspace_bytes, np.uint8)
    rng.shuffle(counts)
    plan(x, counts, out=[out], workspace=workspace)
    tracemalloc.start()
    (y,) = plan(x, counts, out=[out], workspace=workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y is out and peak < 10_000
    expected = x.repeat(counts)
    counts[-2:] += [-9, 9]
    with pytest.raises(ValueError, match="must not be negative"):
        plan(x[::-1], counts, out=[out])
    assert_same(out, expected)


def test_shapes_that_keep_changing_share_a_few_programs(monkeypatch):
    built, as_rows = [], schedule.as_rows
    monkeypatch.setattr(schedule, "as_rows", lambda *args: built.append(1) or as_rows(*args))
    forget_plans()
    for rows in range(300, 500):
        x, counts = np.arange(rows * 20.0).reshape(rows, 20), np.arange(rows) % 5
        assert_same(ts.repeat_interleave(x, counts, 0), x.repeat(counts, 0))
    assert len(built) // 2 <= 4  # x and the result
    for wrong in (counts[:-1], np.array([1, 2]), counts - 1):  # sizes that such a program has never seen
        with pytest.raises(ValueError, match="repeats"):
            ts.repeat_interleave(x, wrong, 0, out=np.empty((int(wrong.sum()), 20)))


def test_counts_that_change_during_a_call_cannot_take_it_out_of_bounds():
    x, counts, done = np.ones(200_000, np.uint8), np.ones(200_000, np.int64), threading.Event()
    fenced, plan = np.zeros(3 * len(x), np.uint8), ts.repeat_interleave.plan(x, counts)

    def meddle():
        while not done.is_set():
            for value in (100_000, 1, -100_000, 1):
                counts[150_000::50] = value

    with ThreadPoolExecutor(1) as pool:
        pool.submit(meddle)
        try:
            for _ in range(100):
                with contextlib.suppress(ValueError):
                    plan(x, counts, out=[fenced[len(x) : -len(x)]])
        finally:
            done.set()
    assert not fenced[: len(x)].any() and not fenced[-len(x) :].any()


def test_strided_rows_are_read_in_place():
    cache = np.random.default_rng(0).random((2, 4, 50, 16))[:, :, :20]
    assert not ts.repeat_interleave.plan(cache, 3, 1).program.inputs[0].is_dense
    check(cache, 3, 1)


def test_calls_from_many_threads():
    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(30):
            check(rng.random(20_000), rng.integers(4, size=20_000))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_more_than_two_to_the_31_elements():
    rows = 1 << 24
    x, out = (np.arange(rows, dtype=np.int32) % 251).astype(np.uint8), np.empty(129 * rows, np.uint8)
    counts = np.full(rows, 129, np.int32)
    for args in ((x, 129), (x, counts), (x[:3], [43 * rows] * 3)):
        out[-1000:] = 255
        runs = ts.repeat_interleave(*args, out=out).reshape(len(args[0]), -1)
        np.testing.assert_array_equal(runs[:, -1], args[0])
        assert (runs[-1] == args[0][-1]).all()


@pytest.mark.parametrize("cpu", ["avx2", "avx512"])
def test_other_vector_widths(monkeypatch, cpu):
    """Schedules, and the shuffle's lowering, depend on the width of a vector."""
    tests = [f"{__file__}::test_every_short_row_and_count"]
    monkeypatch.setenv("TILESTEP_CPU", cpu)
    run = subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
