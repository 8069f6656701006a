"""Every row of the op table is lowered and agrees with the interpreter, or is refused at the user's line."""

import functools
import operator
import subprocess
import sys

import numpy as np
import pytest
from ascend.generated import generate
from language.programs import assert_same

import tilestep as ts
from tilestep.backends.ascend.hazards import Hazard
from tilestep.backends.ascend.lower import LOWERED
from tilestep.export.ascend import to_ascend
from tilestep.ir.table import MARKS, OPS

SEEDS = range(80)
REFUSALS = ("no atomic addition", "no conversion between uint64", "UB overflows", "the cube core cannot see")


def run(kernel, grid, *args, chip="910B", cores=3, **constants):
    plan = to_ascend(kernel.program(grid, *args, **constants), chip, cores=cores)
    plan.simulate(*[arg for arg in args if isinstance(arg, np.ndarray)])
    return plan


@functools.cache
def rows_checked_by(seed):
    program, inputs, expected, source = generate(seed)
    try:
        plan = to_ascend(program, ("910B", "950")[seed % 2])
    except ts.KernelError as error:
        assert any(refusal in error.message for refusal in REFUSALS), source
        assert error.where.file == f"generated kernel {seed}"
        return set()
    plan.simulate(*inputs, seed=seed)
    plan.files("generated")
    for found, wanted in zip(inputs, expected, strict=True):
        assert_same(found, wanted, source)
    return {op.name for op in program.launches[0].function.body.walk()}


@pytest.mark.parametrize("first", SEEDS[::10])
def test_generated_programs_agree_with_the_interpreter(first):
    assert sum(bool(rows_checked_by(seed)) for seed in range(first, first + 10)) >= 5


def test_every_row_has_a_lowering_and_a_case():
    assert set(OPS) - set(MARKS) == LOWERED
    below = {"exp", "log", "tanh", "sigmoid", "bitcast", "worker", "workers", "barrier", "check", "scatter_add"}
    below |= {"equal", "not_equal", "less", "less_equal", "left_shift", "right_shift", "prefetch"}
    below |= {"expm1", "log1p", "erf", "arctan2", "sin", "cos", "power", "concatenate", "batched_dot", *MARKS}
    assert set(OPS) - below - set().union(*map(rows_checked_by, SEEDS)) == set()


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "expm1", "log1p", "erf"])
def test_activations(name):
    @ts.kernel
    def apply(x, out):
        out[:-1] = getattr(ts, name)(x[:-1])
        out[-1] = getattr(ts, name)(x[-1])

    x = np.float32([*np.linspace(-20, 20, 2001), -200, 200, np.inf, -np.inf, np.nan, 0.5])
    out = np.zeros_like(x)
    run(apply, 1, x, out)
    with np.errstate(all="ignore"):
        expected = OPS[name].meaning(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=3e-7 * (name.startswith(("exp", "log"))), atol=5e-7)
    np.testing.assert_array_equal(out[-4:-1], expected[-4:-1])


def test_rows_that_are_expanded_or_refused():
    @ts.kernel
    def apply(x, out, *, function):
        out[...] = function(x[...])

    x, out = np.float32(np.random.default_rng(0).standard_normal((2, 16, 16))), np.zeros((2, 16, 32), np.float32)
    run(apply, 1, x, out, function=lambda x: ts.concatenate([x @ x, ts.arctan(x)], 2))
    np.testing.assert_allclose(out, np.concatenate([x @ x, np.arctan(x)], 2), atol=1e-5)
    for function in (ts.sin, ts.cos, lambda x: x**x, lambda x: x % 2):
        with pytest.raises(ts.KernelError, match=r"has no \w+ of floats"):
            run(apply, 1, x, x.copy(), function=function)


@pytest.mark.parametrize("dtype", [ts.float32, ts.int16])
@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le])
def test_comparisons(compare, dtype):
    @ts.kernel
    def apply(a, b, truths, chosen):
        truths[...] = compare(a[...], b[...])
        chosen[...] = ts.where(compare(a[...], b[...]), a[...], 7)

    a, b, chosen = np.random.default_rng(0).integers(-2, 3, (3, 5, 21)).astype(dtype)
    a[0, :3], truths = np.nan if dtype == ts.float32 else 0, np.zeros(a.shape, bool)
    run(apply, 1, a, b, truths, chosen)
    np.testing.assert_array_equal(truths, compare(a, b))
    np.testing.assert_array_equal(chosen, np.where(compare(a, b), a, 7))


@pytest.mark.parametrize("dtype", [ts.int8, ts.int16, ts.uint32])
def test_shifts(dtype):
    @ts.kernel
    def apply(x, out):
        for row, shifted in enumerate([x[:] << 3, x[:] >> 3, x[:] << 40, x[:] >> x[:]]):
            out[row] = shifted

    x, out = np.arange(-9, 40).astype(dtype), np.zeros((4, 49), dtype)
    run(apply, 1, x, out)
    np.testing.assert_array_equal(out, [x << 3, x >> 3, x << 40, x >> x])


@pytest.mark.parametrize("dtype", [ts.float16, ts.bfloat16])
def test_narrowing_overflows_to_infinity(dtype):
    @ts.kernel
    def narrow(x, out):
        out[:] = x[:].astype(dtype)

    x, out = np.float32([-np.inf, np.inf, 3.4e38, -3.4e38, 1.5]), np.zeros(5, dtype)
    run(narrow, 1, x, out, chip="950")
    assert out.astype(np.float32).tolist() == [-np.inf, np.inf, np.inf, -np.inf, 1.5]


def test_gathered_rows_can_be_multiplied_and_are_still_checked():
    @ts.kernel
    def embed(table, rows, weights, out):
        out[...] = table[rows[:], :] @ weights[...]

    table, weights = np.random.default_rng(0).integers(-3, 4, (2, 24, 24)).astype(np.float16)
    rows, out = np.array([5, 0, 23, 5]), np.zeros((4, 24), np.float32)
    run(embed, 1, table, rows, weights, out)
    np.testing.assert_array_equal(out, table[rows] @ weights)
    with pytest.raises(ts.KernelError, match="gather of `table` is out of bounds"):
        run(embed, 1, table, rows + 1, weights, out)


def test_five_axes_go_in_one_transfer_and_views_keep_their_bits():
    @ts.kernel
    def bits(x, out):
        out[...] = x[...].view(ts.int32)

    x = np.random.default_rng(0).standard_normal((3, 4, 5, 3, 12), np.float32)[:2, :3, :4, :2, :9]
    out = np.zeros(x.shape, np.int32)
    assert run(bits, 1, x, out).files("m")["m.cpp"].count(b"TLOAD(") == 1
    np.testing.assert_array_equal(out, x.view(np.int32))


@ts.kernel
def rotate(x, between, out, *, meet):
    between[ts.worker()] = x[ts.worker()] * 2
    if meet:
        ts.barrier()
    out[ts.worker()] = between[(ts.worker() + 1) % ts.workers()]


def test_barriers_order_cores():
    x = np.arange(60, dtype=np.float32).reshape(3, 20)
    between, out = np.zeros((2, 3, 20), np.float32)
    run(rotate, 3, x, between, out, meet=True)
    np.testing.assert_array_equal(out, np.roll(2 * x, -1, 0))
    with pytest.raises(Hazard, match="missing barrier"):
        run(rotate, 3, x, between, out, meet=False)
    with pytest.raises(ValueError, match="3 workers meet at the barriers of rotate"):
        run(rotate, 3, x, between, out, meet=True, cores=2)


@pytest.mark.parametrize("around", ["loop", "branch", "carried"])
def test_a_failed_check_cannot_strand_cores_at_a_barrier(around):
    @ts.kernel
    def rounds(good, counts, out, *, checks):
        if checks:
            ts.check(good[ts.worker()] > 0, "no good", ValueError)
        count = ts.var(counts[0])
        if around == "carried":
            for _ in ts.range(2):
                count += counts[1]
        if around == "branch":
            with ts.when(count > 0):
                ts.barrier()
        else:
            for _ in ts.range(count.get()):
                ts.barrier()
        out[ts.worker()] = count.get()

    good, counts, out = np.array([1, 0]), np.array([3, 0]), np.zeros(2, np.int64)
    run(rounds, 2, good, counts, out, checks=False)
    assert out.tolist() == [3, 3]
    with pytest.raises(ts.KernelError, match=r"(?s)leave the others waiting.*ts\.(range|when)\(count"):
        run(rounds, 2, good, counts, out, checks=True)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("bound", ["start", "stop"])
def test_a_failed_check_ends_loops_with_wild_bounds_but_keeps_the_barriers(bound, workers):
    @ts.kernel
    def count(counts, out):
        n = counts[ts.worker()]
        ts.check(n <= 4, "too many", ValueError)
        for _ in ts.range(2):
            for i in ts.range(-n, 0) if bound == "start" else ts.range(n):
                out[ts.worker()] = i
            ts.barrier()

    with pytest.raises(ValueError, match="too many"):
        run(count, workers, np.array([1 << 60, 4]), np.zeros(2, np.int64))


def test_cores_add_atomically():
    @ts.kernel
    def count(values, counts):
        counts.add_at(values[ts.span(ts.worker() * 16, 16)], 1)

    values, counts = np.random.default_rng(0).integers(0, 5, 100), np.zeros(5, np.int32)
    run(count, 7, values, counts)
    np.testing.assert_array_equal(counts, np.bincount(values))


def test_failed_checks_and_stray_accesses_raise():
    @ts.kernel
    def pick(x, at, out):
        ts.check(at[0] != 3, "not three", ValueError)
        out[:] = x[at[0], :]

    x, out = np.ones((5, 8), np.float32), np.zeros(8, np.float32)
    with pytest.raises(ValueError, match="not three"):
        run(pick, 1, x, np.array([3]), out)
    for stray in (-1, 5):
        with pytest.raises(ts.KernelError, match="load of `x` is out of bounds"):
            run(pick, 1, x, np.array([stray]), out)


def test_a_sum_of_products_can_leave_the_accumulator_for_vector_work():
    @ts.kernel
    def rectified(a, b, out):
        total = ts.var(ts.zeros((32, 32)))
        for start in ts.range(0, a.shape[1], 16):
            total += a[:32, ts.span(start, 16)] @ b[ts.span(start, 16), :32]
        out[:32, :32] = ts.maximum(total, -1)

    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16) for shape in [(20, 50), (50, 9)])
    out, expected = np.ones((32, 32), np.float32), np.zeros((32, 32), np.float32)
    expected[:20, :9] = np.maximum(a @ b, -1)
    assert b"TMATMUL_ACC" in run(rectified, 1, a, b, out).files("m")["m.cpp"]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("dtype", "formula", "complaint"),
    [
        (ts.float32, lambda x: (x.astype(ts.float64) * 3).astype(ts.float32), "has no float64"),
        (ts.int32, lambda x: x @ x, "has no product of int32 tiles"),
        (ts.int32, lambda x: ts.dot_packed(x, x, ts.int8, ts.int8), "has no product of packed words"),
        (ts.uint64, lambda x: x.astype(ts.float32).astype(ts.uint64), "no conversion between uint64 and floats"),
    ],
)
def test_refusals_name_the_line(dtype, formula, complaint):
    @ts.kernel
    def apply(x):
        x[...] = formula(x[...])

    with pytest.raises(ts.KernelError, match=complaint) as caught:
        run(apply, 1, np.ones((16, 16), dtype))
    assert caught.value.where == (__file__, formula.__code__.co_firstlineno)


def test_the_cube_core_cannot_follow_a_number_from_a_tile():
    @ts.kernel
    def sometimes(x):
        tile = x[...]
        with ts.when(tile.sum() > 0):
            x[...] = tile @ tile

    with pytest.raises(ts.KernelError, match=r"(?s)cube core cannot see.*with ts.when"):
        run(sometimes, 1, np.ones((16, 16), np.float32))


def test_importing_tilestep_leaves_this_back_end_out():
    script = "import sys, tilestep, tilestep.export; assert not [name for name in sys.modules if 'ascend' in name]"
    subprocess.run([sys.executable, "-c", script], check=True)
