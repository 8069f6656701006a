"""Arguments as they come, and plans that are held."""

import gc
import mmap
import pickle
import sys
import tracemalloc
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import tilestep as ts
from tilestep.ir.types import DTYPES


@ts.kernel
def double(x, out):
    tile = ts.span(0, 4), ts.span(0, 32)
    out[tile] = x[tile] + x[tile]


def numbers(dtype=np.float32):
    return np.arange(3 * 21).reshape(3, 21).astype(dtype)


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def field(x):
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "spaced": lambda x: x.repeat(3, 1)[:, ::3],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_read_and_written(backend, layout):
    for x, out in ((layout(numbers()), numbers()), (numbers(), layout(numbers())), (layout(numbers()),) * 2):
        double(x, out)
        np.testing.assert_array_equal(out, 2 * numbers())
        assert x is out or (x == numbers()).all()


def test_unaligned_atomic_additions(backend):
    x = unaligned(np.zeros(40))
    ts.kernel(lambda x: x.add_at(ts.arange(40), 1))[3](x)
    assert (x == 3).all()


def test_read_only_empty_and_broadcast_arrays(backend):
    x, out = np.broadcast_to(np.float32(2), (3, 21)), numbers()
    double(x, out)
    assert (out == 4).all()
    double(x[:0], out)
    double(x, out[:, :0])
    frozen = numbers()
    double(out, frozen)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is written to, but it is read-only"):
        double(out, frozen)


def test_tensors_whose_values_are_not_in_their_memory():
    torch = pytest.importorskip("torch")
    x, out = torch.randn(4, 21, requires_grad=True), numbers()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    for lazy in (zeros[:3], zeros[1:], torch.randn(3, 21, dtype=torch.complex64).conj().imag):
        double(lazy, out)
        np.testing.assert_array_equal(out, 2 * lazy.clone().numpy())
        with pytest.raises(ValueError, match="out is written to, but its values are not those in its memory"):
            double(out, lazy)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int64"])
def test_dlpack_tensors_share_memory(name):
    torch = pytest.importorskip("torch")
    x = torch.arange(63).reshape(21, 3).to(getattr(torch, name)).T
    out = torch.zeros(3, 21, dtype=x.dtype)
    double(x.requires_grad_(x.is_floating_point()), out)
    assert torch.equal(out, x + x)


@pytest.mark.skipif(sys.platform != "linux", reason="needs pages that cost nothing until they are touched")
def test_offsets_past_two_to_the_thirty_two():
    @ts.kernel
    def mark(x):
        x[ts.arange(3), -1] = x[ts.span(0, 3), 0] + 1

    x = np.frombuffer(mmap.mmap(-1, 3 << 31, mmap.MAP_PRIVATE | 0x4000), np.uint8).reshape(3, -1)  # MAP_NORESERVE
    x[:, 0] = [1, 2, 3]
    mark(x)
    assert x[:, -1].tolist() == [2, 3, 4]


def test_bad_arguments_are_named():
    for args, error, words in [
        ((numbers(np.complex64), numbers()), TypeError, "x has type complex64"),
        ((object(), numbers()), TypeError, "x has Python type object"),
        ((np.ma.array(numbers()), numbers()), TypeError, "x is a masked array"),
        ((numbers(),), TypeError, "missing a required argument: 'out'"),
        ((numbers(), numbers(), np.zeros(9999, np.uint8)), TypeError, "too many positional"),
    ]:
        double(numbers(), numbers())
        with pytest.raises(error, match=words):
            double(*args)
    for grid in (-1, (1, 1, 1, 1), 1.5, "ab"):
        with pytest.raises((TypeError, ValueError), match="the grid is"):
            double[grid]
    with pytest.raises(TypeError, match="must be hashable"):
        double(numbers(), numbers(), sizes=[1])


def test_each_launch_sees_its_own_numbers_and_constants(backend):
    @ts.kernel
    def describe(out, number, *, constant=7):
        out[0], out[1] = 1 / (number * 1.0), 1 / ts.full((), constant, ts.float64)
        out[2] = isinstance(constant, float)

    out = np.zeros(3)
    for number, constant in [
        (1, 1),
        (1, 1),
        (1, 1.0),
        (2, 1.0),
        (0.0, 0.0),
        (-0.0, 0.0),
        (-0.0, -0.0),
        (np.int8(4), 2),
    ]:
        describe(out, number, constant=constant)
        with np.errstate(divide="ignore"):
            assert out.tolist() == [np.divide(1, number), np.divide(1, constant), isinstance(constant, float)]
    describe(out, number)
    assert out[1] == 1 / 7


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scalars_of_every_type(dtype):
    out, value = np.zeros((), dtype), np.array(-3).astype(dtype)[()]
    ts.kernel(lambda out, value: out.__setitem__((), value))(out, value)
    assert out == value


def test_a_repeated_launch_notices_new_overlap_and_a_new_back_end():
    @ts.kernel
    def shift(x, out):
        out[ts.span(0, 300)] = x[ts.span(0, 300)]

    x = np.arange(301)
    shift(x[:300], np.zeros(300, int))
    shift(x[:300], x[1:])
    assert x.tolist() == [0, *range(300)]
    shift[2](x[:0], x[:0])
    apart = x[:100], x[100:200]
    shift[2](*apart)
    with ts.interpreted(), pytest.raises(ts.KernelError, match="races"):
        shift[2](*apart)


def test_nested_arguments(backend):
    class Pair(NamedTuple):
        x: object
        scale: object

    @ts.kernel
    def combine(pairs, outputs):
        outputs["sum"][:] = sum(pair.x[:] * pair.scale for pair in pairs if pair is not None)

    out = np.zeros(3)
    combine([Pair(np.ones(3), 2), None, Pair(np.arange(3), 0.5)], {"sum": out})
    assert out.tolist() == [2, 2.5, 3]


def quadruple():
    program = ts.Program()
    x, between = program.input("x", (3, 21), ts.float32), program.temporary((3, 21), ts.float32)
    program.launch(double, 1, x, between)
    program.launch(double, 1, between, program.output("y", (3, 21), ts.float32))
    return ts.Plan(program)


def test_a_held_plan(backend):
    plan, out = quadruple(), numbers()
    workspace = np.full(plan.workspace_bytes, 0xFF, np.uint8)
    assert plan(numbers(), out=[out], workspace=workspace)[0] is out
    for found in (out, *plan(numbers()), *plan(np.asfortranarray(numbers()))):
        np.testing.assert_array_equal(found, 4 * numbers())
    assert "output y: float32[3, 21]" in str(plan)


def test_a_held_plan_checks_what_it_is_given():
    plan, x = quadruple(), numbers()
    shared = np.zeros(plan.workspace_bytes, np.uint8)
    for call, words in [
        (lambda: plan(x[:2]), r"x is float32\[2, 21\]; the plan was made for float32\[3, 21\]"),
        (lambda: plan(x, out=[numbers(np.int32)]), "y is int32"),
        (lambda: plan(x, out=[np.asfortranarray(x)]), "y has strides"),
        (lambda: plan(x, out=[x]), "shares memory"),
        (lambda: plan(x, workspace=shared[1:]), "expected at least"),
        (lambda: plan(shared[: x.nbytes].view(x.dtype).reshape(x.shape), workspace=shared), "shares memory"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    np.testing.assert_array_equal(x, numbers())


def test_calls_leak_nothing():
    @ts.kernel
    def fails(x, out):
        out[0] = x[9, 0]

    plan, x, out = quadruple(), numbers(), numbers()
    failing = ts.Program()
    failing.launch(fails, 1, failing.input_like("x", x), failing.output("out", [1 << 16], ts.float32))
    failing = ts.Plan(failing)

    def calls():
        for _ in range(300):
            plan(x), plan(x, out=[out]), plan.entry(x[:1]), double(x, out), failing.entry(x)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, x.dtype)], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, size), (later_counts, later_size) = calls(), calls()
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_size - size < 2000


def test_a_launch_does_not_keep_its_arrays():
    x = numbers()
    double(x, x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


@ts.kernel
def checked_copy(x, out, *, name):
    ts.check(x[0] >= 0, f"{name} is negative", ValueError)
    out[ts.worker()] = x[0] * ts.workers()


def test_launches_alongside_each_other_keep_their_own_grids_and_errors(backend):
    program = ts.Program()
    x, y = program.input("x", [5], ts.int64), program.output("y", [5, 2], ts.int64)
    for i, (workers, alongside) in enumerate([(1, False), (1, True), (1, True), (2, True), (1, True)]):
        arguments = x.view(slice(i, i + 1)), y.view(i)
        program.launch(checked_copy, workers, *arguments, constants={"name": "abcde"[i]}, alongside=alongside)
    plan = ts.Plan(program)
    assert plan(np.arange(5))[0][:, 0].tolist() == [0, 1, 2, 6, 4]
    for i, name in enumerate("abcde"):
        with pytest.raises(ValueError, match=f"{name} is negative"):
            plan(-np.eye(5, dtype=np.int64)[i])


def test_a_launch_of_no_workers_still_starts_a_group():
    program = ts.Program()
    x, y = program.input("x", [1], ts.int64), program.output("y", [1], ts.int64)
    for workers, alongside in [(1, False), (0, False), (1, True), (0, True), (1, True)]:
        program.launch(checked_copy, workers, x, y, constants={"name": "x"}, alongside=alongside)
    assert [launch.alongside for launch in program.launches] == [False, False, True]


@pytest.mark.parametrize("left", [0, 40])
def test_a_view_into_storage_that_has_shrunk_is_refused(left):
    torch = pytest.importorskip("torch")
    view = torch.ones(64)[8:29]
    view.untyped_storage().resize_(left)
    fine = np.ones(21, np.float32)
    for call in (
        lambda: double(view, fine),
        lambda: double(fine, view),
        lambda: ts.repeat_interleave(view, 2),
        lambda: ts.repeat_interleave(fine, 1, out=view),
        lambda: ts.Program().constant(view),
    ):
        with pytest.raises(ValueError, match=f"needs 116 bytes of its storage, which was resized to {left}"):
            call()


def test_a_dropped_kernel_gives_back_its_machine_code():
    @ts.kernel
    def dropped(x):
        x[0] = 12345

    x = np.zeros(1)
    dropped(x)
    (code,) = ts.Plan(dropped.program(1, x)).table.template.kernels
    library = weakref.ref(code.library)
    del dropped, code
    gc.collect()
    assert library() is None
