"""`ts.repeat_interleave` and its gradient, on NumPy arrays and DLPack tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ir.types import DTYPES, FLOATS, DType
from tilestep.ops.operator import Operator
from tilestep.ops.repeat_interleave import unplanned
from tilestep.ops.repeat_interleave.arguments import Repeats, checked_shape
from tilestep.ops.repeat_interleave.gradient import add_gradient
from tilestep.ops.repeat_interleave.kernels import Sizes
from tilestep.ops.repeat_interleave.schedule import add_repeat, row_strides
from tilestep.runtime.arrays import Array, OnGpu, as_array, as_target, is_on_gpu, layout, view_of
from tilestep.runtime.memo import PlanCache, is_interpreting, nothing_fits
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.program import Program

_NATIVE = frozenset(DTYPES)
_WORTH_STRIDES = 64  # bytes in a row; shorter ones are quicker to pack together first
_WORTH_A_PLAN = 8  # calls with the same shapes
_MAX_REMEMBERED = 1024
_sightings: dict[Hashable, int] = {}
_shortcuts: dict[Hashable, Callable[..., Any]] = {}  # the entry point that last served each kind of call


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value


class _Plans(PlanCache[Plan]):
    def is_due(self, key: Hashable) -> bool:
        """Whether this plan exists, or has now been wanted often enough."""
        if key in self._plans:
            return True
        seen = _sightings.get(key, 0) + 1
        _remember(_sightings, key, seen)
        return seen >= _WORTH_A_PLAN

    def clear(self) -> None:
        super().clear()
        _shortcuts.clear()


_plans = _Plans()


def _parts(array: Array, part: DType) -> Array:
    """The same memory, with each element as a last axis of `part`s."""
    return array[..., None].view(part) if array.itemsize else np.empty((*array.shape, 0), part)


class _PartsPlan(Plan):
    """For an element type that the language lacks: the program sees each element as a row of numbers."""

    def __init__(self, program: Program, dtype: DType) -> None:
        super().__init__(program)
        self.dtype = dtype

    def __call__(self, *inputs: Any, out: Sequence[Any] | None = None, workspace: Any = None) -> tuple[Array, ...]:
        (result,) = self.program.outputs
        if out is not None and (not isinstance(out, tuple | list) or len(out) != 1):
            raise TypeError("out must be a tuple with one array, or None")
        target = np.empty(result.shape[:-1], self.dtype) if not out or out[0] is None else as_target(out[0], "out")
        name = self.program.inputs[0].allocation.name
        arrays = {name: view_of(inputs[0], name), "out": target}
        for name, array in arrays.items():
            if array.dtype != self.dtype:
                raise ValueError(f"{name} has type {array.dtype}; the plan was made for {self.dtype}")
        source, parts = (_parts(array, result.dtype) for array in arrays.values())
        super().__call__(source, *inputs[1:], out=[parts], workspace=workspace)
        return (target,)


class _Request:
    """`inputs` become an array of this shape and type. Requests with the same `key` share a plan."""

    inputs: list[Array]
    shape: tuple[int, ...]
    dtype: DType
    repeats: Repeats
    out: Any
    key: Hashable

    def build(self) -> Plan:
        raise NotImplementedError

    def plan(self) -> Plan:
        return _plans.get(self.key, self.build)

    def run(self, plan: Plan | None = None) -> Array:
        plan, target = plan or self.plan(), self.target()
        try:
            if type(plan) is Plan:
                return run_into(plan, self.inputs, target)[0]
            if target is None or self.can_write(target):
                return plan(*self.inputs, out=[target])[0]
            target[...] = plan(*self.inputs)[0]
            return target
        except (ValueError, MemoryError):
            self.repeats.explain()
            raise

    def run_unplanned(self, x: Array | None) -> Array | None:
        """The result, or None if the call needs or deserves a plan of its own."""
        repeats = self.repeats
        sizes = Sizes(repeats.outer, repeats.rows, repeats.total, repeats.inner * self.dtype.itemsize)
        if not (x is None or x.flags.c_contiguous) or not unplanned.suits(sizes) or _plans.is_due(self.key):
            return None
        if (target := self.target()) is None:
            target = np.empty(self.shape, self.dtype)
        elif not self.can_write(target):
            return None
        try:
            unplanned.run(x, repeats.arrays[0] if repeats.vary else None, sizes, target)
        except ValueError:
            repeats.explain()
            raise
        return target

    def target(self) -> Array | None:
        if self.out is None:
            return None
        target = as_target(self.out, "out")
        if target.shape != self.shape or not np.can_cast(self.dtype, target.dtype, "equiv"):
            self.repeats.explain()
            raise ValueError(f"out is {target.dtype}{list(target.shape)}; expected {self.dtype}{list(self.shape)}")
        return target

    def can_write(self, target: Array) -> bool:
        apart = not any(np.may_share_memory(target, array) for array in self.inputs)
        return apart and target.flags.c_contiguous and target.dtype == self.dtype


class _Indices(_Request):
    def __init__(self, counts: Any, axis: Any, output_size: Any, out: Any) -> None:
        self.repeats, self.out = Repeats(counts, None, axis, output_size), out
        self.inputs, self.shape = self.repeats.arrays, self.repeats.shape
        self.dtype = ts.int32 if self.inputs[0].dtype == ts.int32 and self.repeats.rows <= 1 << 31 else ts.int64
        self.key = self.repeats.key

    def build(self) -> Plan:
        program = Program()
        add_repeat(program, None, self.repeats.declare(program), None, program.output("y", self.shape, self.dtype))
        return Plan(program)


class _Repeat(_Request):
    def __init__(self, x: Any, repeats: Any, axis: Any, output_size: Any, out: Any) -> None:
        x = view_of(x, "x")
        if x.dtype.hasobject:
            raise TypeError(f"x has type {x.dtype}, which refers to Python objects; expected elements of a fixed size")
        self.repeats, self.out = Repeats(repeats, x.shape, axis, output_size), out
        if not x.flags.c_contiguous and not self.reads_in_place(x):
            x = x.copy()
        x = as_array(x, "x") if x.dtype in _NATIVE else x
        self.inputs, self.shape, self.dtype = [x, *self.repeats.arrays], self.repeats.shape, x.dtype
        self.key = layout(x), self.repeats.key

    def reads_in_place(self, x: Array) -> bool:
        wide = self.repeats.inner * x.itemsize > _WORTH_STRIDES
        return wide and row_strides(x.shape, x.strides, self.repeats.axis, x.itemsize) is not None

    def build(self) -> Plan:
        program, axis, native = Program(), self.repeats.axis, self.dtype in _NATIVE
        x = program.input_like("x", self.inputs[0] if native else _parts(self.inputs[0], ts.uint8))
        y = program.output("y", self.shape if native else (*self.shape, self.dtype.itemsize), x.dtype)
        if axis is None and not native:
            x, axis = x.reshape(self.repeats.rows, self.dtype.itemsize), 0
        add_repeat(program, x, self.repeats.declare(program), axis, y)
        return Plan(program) if native else _PartsPlan(program, self.dtype)


def _request(x: Any, repeats: Any, axis: Any, output_size: Any, out: Any) -> _Request:
    return _Indices(x, axis, output_size, out) if repeats is None else _Repeat(x, repeats, axis, output_size, out)


def repeat_interleave(
    x: Any, repeats: Any = None, axis: int | None = None, *, output_size: int | None = None, out: Any = None
) -> Array:
    """Repeats each element of `x` along `axis`, or of the flattened `x`, like `numpy.repeat`.

    `repeats` is one count, or one for each element along the axis. Without it, `x` holds the counts and the result
    is each index i, x[i] times. `output_size`, if given, must be the result's size along the axis.
    `repeat_interleave.plan`, with the same arguments, gives the `Plan` without running it.
    """
    # A plain function and not an `Operator`, whose layers would take longer than a small call does. An entry point
    # checks its arrays, and a plan its counts, so the one that served the last such call is tried unseen.
    kind: Hashable = None
    if (
        type(x) is np.ndarray
        and (axis is None or type(axis) is int)
        and (output_size is None or type(output_size) is int)
    ):
        if type(repeats) is int:
            kind = x.shape, axis, output_size, repeats
            result = _shortcuts.get(kind, nothing_fits)(x, out)
        elif repeats is None:
            kind = x.shape, axis, output_size, "indices"
            result = _shortcuts.get(kind, nothing_fits)(x, out)
        else:
            kind = x.shape, axis, output_size, "counts"
            result = _shortcuts.get(kind, nothing_fits)(x, repeats, out)
        if type(result) is tuple:
            return result[0]
    try:
        request = _request(x, repeats, axis, output_size, out)
    except OnGpu:
        if not is_on_gpu(x):
            raise
        from tilestep.ops.repeat_interleave import gpu

        return gpu.repeat_interleave(x, repeats, axis, output_size, out)
    if (y := request.run_unplanned(None if repeats is None else request.inputs[0])) is not None:
        return y
    plan = request.plan()
    takes_the_same = (repeats is None or type(repeats) is int) == (len(request.inputs) == 1)
    if (
        kind and takes_the_same and type(plan) is Plan and not is_interpreting()
    ):  # the interpreter raises on stale counts
        _remember(_shortcuts, kind, plan.entry)
    return request.run(plan)


def _plan(
    x: Any, repeats: Any = None, axis: int | None = None, *, output_size: int | None = None, out: Any = None
) -> Plan:
    """The plan for these arguments. It takes x, then the counts if they are an array, and gives a tuple of one."""
    request = _request(x, repeats, axis, output_size, out)
    request.repeats.explain()
    request.target()
    return request.plan()


repeat_interleave.plan = _plan  # type: ignore[attr-defined]


class _Gradient(_Request):
    def __init__(self, grad: Any, repeats: Any, shape: Any, axis: Any, out: Any) -> None:
        grad = view_of(grad, "grad")
        self.dtype, self.shape, self.out = grad.dtype.newbyteorder("="), checked_shape(shape), out
        self.part = np.dtype(f"f{grad.itemsize // 2}") if grad.dtype.kind == "c" else self.dtype
        if self.part not in FLOATS:
            raise TypeError(
                f"grad has type {grad.dtype}; expected floats or complex numbers, of 64 bits a part at most"
            )
        self.repeats = Repeats(repeats, self.shape, axis, None)
        if grad.shape != self.repeats.shape:
            self.repeats.explain()
            raise ValueError(f"grad has shape {grad.shape}; expected {self.repeats.shape}, that of the result")
        grad = np.ascontiguousarray(grad, self.dtype)
        self.inputs = [as_array(grad, "grad") if self.part == self.dtype else grad, *self.repeats.arrays]
        self.key = "gradient", self.dtype, self.shape, self.repeats.key

    def build(self) -> Plan:
        program, axis, parts = Program(), self.repeats.axis, () if self.part == self.dtype else (2,)
        grad = program.input("grad", (*self.repeats.shape, *parts), self.part)
        out = program.output("grad_x", (*self.shape, *parts), self.part)
        if axis is None:
            out, axis = out.reshape(self.repeats.rows, *parts), 0
        add_gradient(program, grad, self.repeats.declare(program), axis, out)
        return _PartsPlan(program, self.dtype) if parts else Plan(program)


@Operator
def repeat_interleave_gradient(
    grad: Any, repeats: Any, shape: Sequence[int], axis: int | None = None, *, out: Any = None
) -> Any:
    """The gradient for an `x` of this shape, given that for `repeat_interleave(x, repeats, axis)`."""
    if type(grad) is not np.ndarray and is_on_gpu(grad):
        from tilestep.ops.repeat_interleave import gpu

        return gpu.Gradient(grad, repeats, shape, axis, out)
    return _Gradient(grad, repeats, shape, axis, out)
