"""`ts.repeat_interleave` and its gradient, on NumPy arrays and DLPack tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.ops.operator import Operator
from tilestep.ops.repeat_interleave.arguments import Repeats, checked_shape, index_type
from tilestep.ops.repeat_interleave.counts import BAD_COUNTS, check_total
from tilestep.ops.repeat_interleave.gradient import add_gradient
from tilestep.ops.repeat_interleave.schedule import add_repeat
from tilestep.ops.repeat_interleave.shapes import folded, reads_in_place, repeated_shape
from tilestep.runtime.arrays import Array, OnGpu, as_array, as_target, is_on_gpu, view_of
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Buffer, Layout, Program

_NATIVE = frozenset(ts.DTYPES)


class _Form(NamedTuple):
    """What a program depends on besides its layouts."""

    operation: str  # "repeat", "indices" or "gradient"
    axis: int | None
    repeats: int | None  # if it is not in an array
    has_parts: bool  # the language lacks the element type, so each element is a last axis of numbers


def _build(inputs: Mapping[str, Layout], form: _Form) -> Program:
    """The last layout is the result's. Only the sizes that cannot be worked out are taken from it."""
    (*given, (result_name, result)), axis = inputs.items(), form.axis
    program = Program.taking(dict(given))
    first = program.inputs[0]
    counts = program.inputs[-1] if form.repeats is None else form.repeats
    if form.operation == "indices":
        add_repeat(program, None, first, None, program.output("y", result.shape, index_type(first.dtype, first.size)))
        return program
    rank = len(first.shape if form.operation == "repeat" else result.shape) - form.has_parts
    if form.operation == "repeat":
        shape, parts = first.shape[:rank], first.shape[rank:]
        total = result.shape[axis or 0] if isinstance(counts, Buffer) else folded(shape, axis)[1] * counts
        out = program.output(result_name, (*repeated_shape(shape, axis, total), *parts), first.dtype)
    else:
        shape, parts, total = result.shape[:rank], result.shape[rank:], first.shape[axis or 0]
        out = program.output(result_name, result.shape, first.dtype)
    check_total(counts, folded(shape, axis)[1], total)
    if form.operation == "gradient" and first.shape != (*repeated_shape(shape, axis, total), *parts):
        raise ValueError(BAD_COUNTS)
    if axis is None and parts:
        axis, first, out = 0, *(buffer.reshape(math.prod(buffer.shape[:-1]), *parts) for buffer in (first, out))
    (add_repeat if form.operation == "repeat" else add_gradient)(program, first, counts, axis, out)
    return program


_planner = Planner(_build)


def _parts(array: Array, part: ts.DType) -> Array:
    """The same memory, with each element as a last axis of `part`s."""
    return array[..., None].view(part) if array.itemsize else np.empty((*array.shape, 0), part)


class _PartsPlan(Plan):
    """For an element type that the language lacks: the program sees each element as a row of numbers."""

    dtype: ts.DType

    def __init__(self, plan: Plan, dtype: ts.DType) -> None:
        vars(self).update(vars(plan), dtype=dtype)

    def __call__(self, *inputs: Any, out: Sequence[Any] | None = None, workspace: Any = None) -> tuple[Array, ...]:
        result = self.buffers[-1]
        if out is not None and (not isinstance(out, tuple | list) or len(out) != 1):
            raise TypeError("out must be a tuple with one array, or None")
        target = np.empty(result.shape[:-1], self.dtype) if not out or out[0] is None else as_target(out[0], "out")
        name = self.buffers[0].allocation.name
        arrays = {name: view_of(inputs[0], name), "out": target}
        for name, array in arrays.items():
            if array.dtype != self.dtype:
                raise ValueError(f"{name} has type {array.dtype}; the plan was made for {self.dtype}")
        source, parts = (_parts(array, result.dtype) for array in arrays.values())
        super().__call__(source, *inputs[1:], out=[parts], workspace=workspace)
        return (target,)


class _Request:
    """The `inputs` become an array of this shape and type."""

    operation: str
    inputs: dict[str, Array]
    shape: ts.Shape
    dtype: ts.DType
    part: ts.DType | None = None
    repeats: Repeats
    out: Any

    @property
    def kind(self) -> Hashable:
        return self.operation, self.repeats.given_axis, self.repeats.count, self.part is not None

    def plan(self) -> Plan:
        plan = self._plan()
        return plan if self.part is None else _PartsPlan(plan, self.dtype)

    def _plan(self) -> Plan:
        layouts = dict(zip(self.inputs, map(Layout.of, self._arrays()), strict=True))
        parts = () if self.part is None else (self.dtype.itemsize // self.part.itemsize,)
        follows = self.operation == "repeat" and self.repeats.count is not None  # from the shape of x alone
        result = Layout.dense(self.dtype if self.part is None else self.part, () if follows else (*self.shape, *parts))
        layouts["grad_x" if self.operation == "gradient" else "y"] = result
        form = _Form(self.operation, self.repeats.axis, self.repeats.count, bool(parts))
        return _planner.plan(layouts, form, kind=self.kind)

    def _arrays(self) -> list[Array]:
        first, *counts = self.inputs.values()
        return [first if self.part is None else _parts(first, self.part), *counts]

    def run(self) -> Array:
        target = self.target()
        try:
            result = target if target is not None and self.can_write(target) else np.empty(self.shape, self.dtype)
            inputs, out = self._arrays(), result if self.part is None else _parts(result, self.part)
            if type(_planner.recent[self.kind](*inputs, out)) is not tuple:
                self._plan()(*inputs, out=[out])
        except (ValueError, MemoryError):
            self.repeats.explain()
            raise
        if target is None or target is result:
            return result
        target[...] = result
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
        apart = not any(np.may_share_memory(target, array) for array in self.inputs.values())
        return apart and target.flags.c_contiguous and target.dtype == self.dtype


class _Indices(_Request):
    operation = "indices"

    def __init__(self, counts: Any, axis: Any, output_size: Any, out: Any) -> None:
        self.repeats, self.out = Repeats(counts, None, axis, output_size), out
        self.inputs, self.shape = {"x": self.repeats.arrays[0]}, self.repeats.shape
        self.dtype = index_type(self.inputs["x"].dtype, self.repeats.rows)


class _Repeat(_Request):
    operation = "repeat"

    def __init__(self, x: Any, repeats: Any, axis: Any, output_size: Any, out: Any) -> None:
        x = view_of(x, "x")
        if x.dtype.hasobject:
            raise TypeError(f"x has type {x.dtype}, which refers to Python objects; expected elements of a fixed size")
        self.repeats, self.out = Repeats(repeats, x.shape, axis, output_size), out
        if not x.flags.c_contiguous and not reads_in_place(
            x.shape, x.strides, self.repeats.axis, x.itemsize, x.itemsize
        ):
            x = x.copy()
        x, self.part = (as_array(x, "x"), None) if x.dtype in _NATIVE else (x, ts.uint8)
        self.inputs = dict(zip(("x", "repeats"), (x, *self.repeats.arrays), strict=False))
        self.shape, self.dtype = self.repeats.shape, x.dtype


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
    # checks its arrays, and a plan its counts, so those that served such calls before are tried unseen.
    if (axis is None or type(axis) is int) and (output_size is None or (type(output_size) is int and out is None)):
        if type(repeats) is int:
            result = _planner.recent["repeat", axis, repeats, False](x, out)
        elif repeats is None:
            result = _planner.recent["indices", axis, None, False](x, out)
        else:
            result = _planner.recent["repeat", axis, None, False](x, repeats, out)
        if type(result) is tuple and (output_size is None or result[0].shape[axis or 0] == output_size):
            return result[0]
    try:
        request = _request(x, repeats, axis, output_size, out)
    except OnGpu:
        if not is_on_gpu(x):
            raise
        from tilestep.ops.repeat_interleave import gpu

        return gpu.repeat_interleave(x, repeats, axis, output_size, out)
    return request.run()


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
    operation = "gradient"

    def __init__(self, grad: Any, repeats: Any, shape: Any, axis: Any, out: Any) -> None:
        grad = view_of(grad, "grad")
        self.shape, self.out = checked_shape(shape), out
        self.part = np.dtype(f"f{grad.itemsize // 2}") if grad.dtype.kind == "c" else None
        if (grad.dtype.newbyteorder("=") if self.part is None else self.part) not in ts.FLOATS:
            raise TypeError(
                f"grad has type {grad.dtype}; expected floats or complex numbers, of 64 bits a part at most"
            )
        self.repeats = Repeats(repeats, self.shape, axis, None)
        if grad.shape != self.repeats.shape:
            self.repeats.explain()
            raise ValueError(f"grad has shape {grad.shape}; expected {self.repeats.shape}, that of the result")
        grad = np.ascontiguousarray(grad, grad.dtype.newbyteorder("="))
        grad = as_array(grad, "grad") if self.part is None else grad
        self.inputs, self.dtype = dict(zip(("grad", "repeats"), (grad, *self.repeats.arrays), strict=False)), grad.dtype


@Operator
def repeat_interleave_gradient(
    grad: Any, repeats: Any, shape: Sequence[int], axis: int | None = None, *, out: Any = None
) -> Any:
    """The gradient for an `x` of this shape, given that for `repeat_interleave(x, repeats, axis)`."""
    if type(grad) is not np.ndarray and is_on_gpu(grad):
        from tilestep.ops.repeat_interleave import gpu

        return gpu.Gradient(grad, repeats, shape, axis, out)
    return _Gradient(grad, repeats, shape, axis, out)
