"""The op table: each row holds an operation's type rule, its NumPy meaning and its derivative.

Operands of an elementwise row have one element type, and are scalars or tiles of one rank that broadcast together.
A tile's valid region is not part of its type: the rows that depend on it take its extents as scalar operands, and
what lies outside it is unspecified.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import ml_dtypes
import numpy as np

from tilestep.ir import types as t
from tilestep.ir.source import KernelError
from tilestep.ir.types import DType, Shape, TensorType, TileType


@dataclass(frozen=True)
class Row:
    name: str
    infer: Callable[..., Any] | None
    """From the operands' types and the attributes to the result's type, or None if it has no result."""
    meaning: Callable[..., Any] | None = None
    """The same on NumPy arrays. Rows without one touch memory, the grid or control flow."""
    derivative: Callable[..., Sequence[Any]] | None = None
    """From (the language, the result's gradient, the result, the operands) to the leading operands' gradients."""
    accepts: tuple[DType, ...] = ()
    """The element types of an elementwise row."""
    pure: bool = True


OPS: dict[str, Row] = {}

MARKS = ("stop_gradient", "custom_gradient")
"""Rows that give their first operand, and matter only to differentiation. No back end sees them."""


def _row(name: str, *columns: Any, **named: Any) -> None:
    OPS[name] = Row(name, *columns, **named)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise KernelError(message)


def broadcast_shapes(*shapes: Shape) -> Shape:
    distinct = {shape for shape in shapes if shape}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise KernelError(f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast together") from None


# Elementwise rows

REALS = (t.float32, t.float64)
NUMBERS = t.INTEGERS + REALS
BITS = (t.bool_, *t.INTEGERS)


def _elementwise(
    name: str, accepts: tuple[DType, ...], meaning: Any, derivative: Any = None, gives: DType | None = None
) -> None:
    def infer(first: TileType, *others: TileType) -> TileType:
        if first.dtype not in accepts or any(other.dtype != first.dtype for other in others):
            names = dict.fromkeys(str(operand.dtype) for operand in (first, *others))
            raise KernelError(f"{name} is not defined for {' and '.join(names)}")
        shape = broadcast_shapes(first.shape, *(other.shape for other in others))
        return TileType(first.dtype if gives is None else gives, shape)

    _row(name, infer, meaning, derivative, accepts)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return (a.astype(np.longdouble) * b + c).astype(a.dtype)


def _sigmoid(x: Any) -> Any:
    return (1 / (1 + np.exp(-x.astype(np.float64)))).astype(x.dtype)


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, [np.float64])(x).astype(x.dtype)


def _power_derivative(ts: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Where a formula would give 0 times infinity, the slope is 0."""
    return ts.where(b == 0, 0, g * b * a ** (b - 1)), ts.where((a == 0) & (b >= 0), 0, g * y * ts.log(a))


def _arctan2_derivative(ts: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    square = a * a + b * b
    scaled = ts.where(square == 0, 0, g / square)
    return scaled * b, -scaled * a


def _share(ts: Any, g: Any, wins: Any, ties: Any) -> tuple[Any, Any]:
    """The gradients of a minimum or maximum. A tie is split evenly, as in PyTorch."""
    first = ts.where(ties, g * 0.5, ts.where(wins, g, 0))
    return first, g - first


def _convert(x: Any, *, dtype: DType) -> Any:
    if not (t.is_float(x.dtype) and dtype.kind in "iu"):
        # To bfloat16 by way of float32, as in PyTorch.
        return x.astype(t.float32 if dtype == t.bfloat16 else t.arithmetic_type(x.dtype)).astype(dtype)
    # NumPy leaves what does not fit undefined. Here it saturates, and NaN gives 0.
    x, limits = x.astype(np.float64), np.iinfo(dtype)
    fits = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), np.where(x <= limits.min, dtype.type(limits.min), fits))


def _bitcast_type(x: TileType, *, dtype: DType) -> TileType:
    same_width = x.dtype.itemsize == dtype.itemsize and t.bool_ not in (x.dtype, dtype)
    _require(same_width, f"the bits of {x.dtype} cannot be viewed as {dtype}")
    return TileType(dtype, x.shape)


def _select_type(condition: TileType, a: TileType, b: TileType) -> TileType:
    _require(condition.dtype == t.bool_ and a.dtype == b.dtype, "select takes a bool and two values of one type")
    return TileType(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape))


_elementwise("add", NUMBERS, np.add, lambda ts, g, y, a, b: (g, g))
_elementwise("subtract", NUMBERS, np.subtract, lambda ts, g, y, a, b: (g, -g))
_elementwise("multiply", NUMBERS, np.multiply, lambda ts, g, y, a, b: (g * b, g * a))
_elementwise("divide", REALS, np.divide, lambda ts, g, y, a, b: (g / b, -(g / b) * y))
_elementwise("floor_divide", t.INTEGERS, np.floor_divide)
_elementwise("remainder", NUMBERS, np.remainder, lambda ts, g, y, a, b: (g, g * ts.rint((y - a) / b)))
_elementwise("fma", REALS, _fma, lambda ts, g, y, a, b, c: (g * b, g * a, g))
_elementwise("negative", NUMBERS, np.negative, lambda ts, g, y, x: (-g,))
_elementwise("absolute", NUMBERS, np.absolute, lambda ts, g, y, x: (ts.where(x > 0, g, ts.where(x < 0, -g, 0)),))
_elementwise("minimum", (t.bool_, *NUMBERS), np.minimum, lambda ts, g, y, a, b: _share(ts, g, a < b, a == b))
_elementwise("maximum", (t.bool_, *NUMBERS), np.maximum, lambda ts, g, y, a, b: _share(ts, g, a > b, a == b))
_elementwise("floor", REALS, np.floor, lambda ts, g, y, x: ())
_elementwise("rint", REALS, np.rint, lambda ts, g, y, x: ())
_elementwise("sqrt", REALS, np.sqrt, lambda ts, g, y, x: (g * 0.5 / y,))
_elementwise("exp", REALS, np.exp, lambda ts, g, y, x: (g * y,))
_elementwise("log", REALS, np.log, lambda ts, g, y, x: (g / x,))
_elementwise("tanh", REALS, np.tanh, lambda ts, g, y, x: (g * (1 - y * y),))
_elementwise("sigmoid", REALS, _sigmoid, lambda ts, g, y, x: (g * (y * (1 - y)),))
_elementwise("expm1", REALS, np.expm1, lambda ts, g, y, x: (g * ts.exp(x),))
_elementwise("log1p", REALS, np.log1p, lambda ts, g, y, x: (g / (1 + x),))
_elementwise("erf", REALS, _erf, lambda ts, g, y, x: (g * (2 / math.sqrt(math.pi)) * ts.exp(-x * x),))
_elementwise("sin", REALS, np.sin, lambda ts, g, y, x: (g * ts.cos(x),))
_elementwise("cos", REALS, np.cos, lambda ts, g, y, x: (-g * ts.sin(x),))
_elementwise("arctan2", REALS, np.arctan2, _arctan2_derivative)
_elementwise("power", REALS, np.power, _power_derivative)
_elementwise("bitwise_and", BITS, np.bitwise_and)
_elementwise("bitwise_or", BITS, np.bitwise_or)
_elementwise("bitwise_xor", BITS, np.bitwise_xor)
_elementwise("left_shift", t.INTEGERS, np.left_shift)
_elementwise("right_shift", t.INTEGERS, np.right_shift)
_elementwise("equal", (t.bool_, *NUMBERS), np.equal, gives=t.bool_)
_elementwise("not_equal", (t.bool_, *NUMBERS), np.not_equal, gives=t.bool_)
_elementwise("less", (t.bool_, *NUMBERS), np.less, gives=t.bool_)
_elementwise("less_equal", (t.bool_, *NUMBERS), np.less_equal, gives=t.bool_)
_row("select", _select_type, np.where, lambda ts, g, y, c, a, b: (None, ts.where(c, g, 0), ts.where(c, 0, g)), t.DTYPES)
_row(
    "convert",
    lambda x, *, dtype: TileType(dtype, x.shape),
    _convert,
    lambda ts, g, y, x, *, dtype: (g.astype(x.dtype),),
    t.DTYPES,
)
_row("bitcast", _bitcast_type, lambda x, *, dtype: x.view(dtype), None, t.INTEGERS + t.FLOATS)
_row("stop_gradient", lambda x: x, lambda x: x, lambda ts, g, y, x: (), t.DTYPES)
_row(
    "custom_gradient",
    lambda result, *args, rule: result,
    lambda result, *args, rule: result,
    lambda ts, g, y, result, *args, rule: (None, *rule(g, y, *args)),
    t.DTYPES,
)


# Rows that make or rearrange tiles


def _broadcast_type(x: TileType, *, shape: Shape) -> TileType:
    _require(broadcast_shapes(x.shape, shape) == shape, f"a tile of shape {x.shape} does not broadcast to {shape}")
    return TileType(x.dtype, shape)


def _reshape_type(x: TileType, *, shape: Shape) -> TileType:
    _require(x.size == math.prod(shape), f"a tile of shape {x.shape} cannot be reshaped to {shape}")
    return TileType(x.dtype, shape)


def _transpose_type(x: TileType, *, axes: Shape) -> TileType:
    _require(sorted(axes) == list(range(len(x.shape))), f"{axes} is not an order of the axes of {x}")
    return TileType(x.dtype, tuple(x.shape[axis] for axis in axes))


def _slice_type(x: TileType, *, start: Shape, shape: Shape) -> TileType:
    inside = all(at >= 0 and 0 < n <= size - at for at, n, size in zip(start, shape, x.shape, strict=True))
    _require(inside, f"this slice of a tile of shape {x.shape} is empty or out of range")
    return TileType(x.dtype, shape)


def _slice(x: Any, *, start: Shape, shape: Shape) -> Any:
    return x[tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))]


def _take_type(x: TileType, index: TileType) -> TileType:
    fits = len(x.shape) == 1 and x.size & (x.size - 1) == 0
    _require(fits, f"take picks from a tile with one axis whose size is a power of two, not from {x}")
    _require(index.dtype.kind in "iu" and bool(index.shape), f"take's index is a tile of integers, not {index}")
    return TileType(x.dtype, index.shape)


def _concatenate_type(first: TileType, *rest: TileType, axis: int) -> TileType:
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in rest:
        fits = len(part.shape) == len(first.shape) and (part.shape[:axis], part.shape[axis + 1 :]) == (before, after)
        _require(fits and part.dtype == first.dtype, f"{first} and {part} cannot be joined along axis {axis}")
    return TileType(first.dtype, (*before, sum(part.shape[axis] for part in (first, *rest)), *after))


def _concatenate_derivative(ts: Any, g: Any, y: Any, *parts: Any, axis: int) -> list[Any]:
    edges = accumulate((part.shape[axis] for part in parts), initial=0)
    return [g[(slice(None),) * axis + (slice(start, stop),)] for start, stop in pairwise(edges)]


def region(valid: Sequence[Any]) -> tuple[slice, ...]:
    return tuple(slice(int(extent)) for extent in valid)


def _fill(x: Any, outside: Any, *valid: Any) -> Any:
    result = np.array(np.broadcast_to(outside, x.shape))
    result[region(valid)] = x[region(valid)]
    return result


_row("const", lambda *, value: TileType(value.dtype), lambda *, value: value)
_row("arange", lambda *, size, dtype: TileType(dtype, (size,)), lambda *, size, dtype: np.arange(size).astype(dtype))
_row("broadcast", _broadcast_type, lambda x, *, shape: np.broadcast_to(x, shape), lambda ts, g, y, x, *, shape: (g,))
_row(
    "reshape", _reshape_type, lambda x, *, shape: x.reshape(shape), lambda ts, g, y, x, *, shape: (g.reshape(x.shape),)
)
_row(
    "transpose",
    _transpose_type,
    lambda x, *, axes: x.transpose(axes),
    lambda ts, g, y, x, *, axes: (g.transpose(*map(axes.index, range(len(axes)))),),
)
_row("slice", _slice_type, _slice)
_row("concatenate", _concatenate_type, lambda *parts, axis: np.concatenate(parts, axis), _concatenate_derivative)
_row("take", _take_type, lambda x, index: x[index.astype(t.int64) % len(x)])
_row("fill", lambda x, outside, *valid: x, _fill, lambda ts, g, y, x, *rest: (g,))


# Reductions, scans and products

REDUCTIONS = ("add", "minimum", "maximum")


def identity(combine: str, dtype: DType) -> Any:
    """What a reduction of nothing gives."""
    if combine == "add" or dtype == t.bool_:
        return dtype.type(combine == "minimum")
    lowest, highest = (-np.inf, np.inf) if t.is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(highest if combine == "minimum" else lowest)


def _reduce_type(x: TileType, valid: TileType, *, combine: str, axis: int) -> TileType:
    _require(x.dtype in OPS[combine].accepts, f"{combine} is not defined for {x.dtype}")
    return TileType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def _reduce(x: Any, valid: Any, *, combine: str, axis: int) -> Any:
    inside = x[(slice(None),) * axis + region([valid])]
    ufunc = getattr(np, combine)
    return ufunc.reduce(inside, axis, x.dtype, keepdims=True, initial=identity(combine, x.dtype))


def _reduce_derivative(ts: Any, g: Any, y: Any, x: Any, valid: Any, *, combine: str, axis: int) -> tuple[Any]:
    if combine == "add":
        return (ts.broadcast_to(g, x.shape),)
    chosen = (x == y).astype(x.dtype)
    return (chosen * g / chosen.sum(axis, keepdims=True),)


def _cumsum_derivative(ts: Any, g: Any, y: Any, x: Any, *, axis: int) -> tuple[Any]:
    return (g.sum(axis, keepdims=True) - g.cumsum(axis) + g,)


PACKINGS = ((t.int16, t.int16), (t.uint8, t.int8), (t.int8, t.int8), (t.bfloat16, t.bfloat16))
"""With `parts`, one of these, a product's operands are int32 words that each hold several narrower numbers."""


def _dot_type(a: TileType, b: TileType, *valid: TileType, parts: tuple[DType, DType] | None = None) -> TileType:
    fits = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0]
    _require(fits, f"a matrix product takes tiles of shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    dtype = t.arithmetic_type(a.dtype)
    _require(dtype == t.arithmetic_type(b.dtype) != t.bool_, f"dot is not defined for {a.dtype} and {b.dtype}")
    if parts:
        known = ", ".join(f"{left} by {right}" for left, right in PACKINGS)
        _require(dtype == t.int32 and parts in PACKINGS, f"a packed product takes int32 tiles that hold {known}")
        dtype = t.float32 if t.is_float(parts[0]) else t.int32
    return TileType(dtype, (a.shape[0], b.shape[1]))


def _dot(a: Any, b: Any, rows: Any, depth: Any, columns: Any, parts: tuple[DType, DType] | None = None) -> Any:
    dtype = t.arithmetic_type(a.dtype)
    if parts:
        dtype, depth = t.float32 if t.is_float(parts[0]) else t.int32, depth * (4 // parts[0].itemsize)
        a, b = np.ascontiguousarray(a).view(parts[0]), np.ascontiguousarray(b.T).view(parts[1]).T
    result = poison(TileType(dtype, (len(a), b.shape[1])))
    result[:rows, :columns] = a[:rows, :depth].astype(dtype) @ b[:depth, :columns].astype(dtype)
    return result


def _batched_dot_type(a: TileType, b: TileType, *valid: TileType) -> TileType:
    each = _dot_type(TileType(a.dtype, a.shape[1:]), TileType(b.dtype, b.shape[1:]))
    return TileType(each.dtype, (a.shape[0], *each.shape))


def poison(type: TileType) -> Any:
    """Stands for unspecified contents: NaN, or a large odd integer."""
    value = np.nan if t.is_float(type.dtype) else type.dtype == t.bool_ or ml_dtypes.iinfo(type.dtype).max // 3
    return np.full(type.shape, value, type.dtype)


_row("reduce", _reduce_type, _reduce, _reduce_derivative)
_row("cumsum", lambda x, *, axis: x, lambda x, *, axis: x.cumsum(axis, x.dtype), _cumsum_derivative)
_row("dot", _dot_type, _dot, lambda ts, g, y, a, b, *valid: (g @ b.T, a.T @ g))
_row(
    "batched_dot",
    _batched_dot_type,
    lambda a, b, *valid: np.stack([_dot(*pair, *valid) for pair in zip(a, b, strict=True)]),
    lambda ts, g, y, a, b, *valid: (g @ b.transpose(0, 2, 1), a.transpose(0, 2, 1) @ g),
)


# Memory (see nodes.Access), the grid and control flow


def _read_type(tensor: TensorType, *index_and_valid: TileType, steps: Any, shape: Shape) -> TileType:
    _require(len(index_and_valid) == len(tensor.shape) + len(shape), "one index per axis, one extent per tile axis")
    return TileType(tensor.dtype, shape)


def _write_type(tensor: TensorType, *rest: TileType, steps: Any, shape: Shape) -> None:
    _require(rest[-1] == _read_type(tensor, *rest[:-1], steps=steps, shape=shape), f"{rest[-1]} does not fit {tensor}")


_row("load", _read_type, pure=False)
_row("gather", _read_type, pure=False)
_row("store", _write_type, pure=False)
_row("scatter", _write_type, pure=False)
_row("scatter_add", _write_type, pure=False)
_row("prefetch", lambda tensor, *index_and_valid, steps, shape: None, pure=False)
_row("scratch", lambda *, shape, dtype: TensorType(dtype, shape, t.dense_strides(shape)), pure=False)
_row("extent", lambda tensor, *, axis: TileType(t.int64))
_row("worker", lambda *, axis: TileType(t.int64))
_row("workers", lambda *, axis: TileType(t.int64))
_row("barrier", lambda *, axis: None, pure=False)
_row("check", lambda holds, *, message, error: None, pure=False)
# for(start, stop, *initial){step}: the block takes (index, *state) and yields the next state.
# With the attribute `until`, no pass begins once that part of the state, a bool, is true.
_row("for", None, pure=False)
# if(condition): each of two blocks yields the results.
_row("if", None, pure=False)

MEANINGS: Mapping[str, Callable[..., Any]] = {name: row.meaning for name, row in OPS.items() if row.meaning}
"""What each operation of a formula computes, on NumPy arrays."""
