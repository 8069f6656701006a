"""Making, joining and multiplying arrays, and elementwise functions, named as in NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.graph import views
from tilestep.graph.arithmetic import Iota, Product, broadcast, broadcast_shapes
from tilestep.graph.array import Array, asarray, elementwise, promoted
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import apply, current_precision
from tilestep.graph.precision import in_integers
from tilestep.graph.views import Piece
from tilestep.ir import types as t
from tilestep.ir.symbols import as_size

_LARGEST_MULTIPLIED_POWER = 8


def _lifted(*functions: Callable[..., ts.Tile]) -> list[Callable[..., Array]]:
    return [lambda *operands, f=function: elementwise(f, *promoted(*operands)) for function in functions]


exp, log, sqrt, tanh, sigmoid = _lifted(ts.exp, ts.log, ts.sqrt, ts.tanh, ts.sigmoid)
erf, sin, cos, log1p, expm1 = _lifted(ts.erf, ts.sin, ts.cos, ts.log1p, ts.expm1)
arctan, arctan2, fmod, softplus = _lifted(ts.arctan, ts.arctan2, ts.fmod, ts.softplus)
floor, ceil, rint, isnan = _lifted(ts.floor, ts.ceil, ts.rint, ts.isnan)
minimum, maximum, clip, fma = _lifted(ts.minimum, ts.maximum, ts.clip, ts.fma)


def where(condition: Any, a: Any, b: Any) -> Array:
    return elementwise(ts.where, asarray(condition, t.bool_), *promoted(a, b))


def power(x: Array, exponent: Any) -> Array:
    known = asarray(exponent).constant
    if known is not None and known.size == 1 and known.ndim <= x.ndim:
        number = float(known.item())
        if number == 0.5:
            return sqrt(x)
        if number in range(1, _LARGEST_MULTIPLIED_POWER + 1):
            return elementwise(operator.pow, x, options=(int(number),))
    return elementwise(operator.pow, *promoted(x, exponent))


def _sizes(shape: Any) -> t.Shape:
    sizes = tuple([as_size(size) for size in (shape if isinstance(shape, Sequence) else [shape])])
    if any(size < 0 for size in sizes) or math.prod(sizes) >= 1 << 59:
        raise ValueError(f"no array can have shape {sizes}")
    return sizes


def broadcast_to(x: Any, shape: Sequence[int]) -> Array:
    return Array(broadcast(asarray(x).value, _sizes(shape)))


def full(shape: Any, value: Any, dtype: Any = t.float32) -> Array:
    return broadcast_to(asarray(value, dtype).reshape(()), _sizes(shape))


def zeros(shape: Any, dtype: Any = t.float32) -> Array:
    return full(shape, 0, dtype)


def arange(size: int) -> Array:
    """0, 1, ..., size - 1, in int64."""
    return Array(apply(Iota(*_sizes(size)))[0])


def moveaxis(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return x.transpose(order)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Array:
    first, *_ = arrays = promoted(*map(asarray, arrays))
    axis, end, pieces = first.axis(axis), 0, []
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for x in arrays:
        if x.ndim != first.ndim or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            raise ValueError(f"shapes {first.shape} and {x.shape} cannot be joined along axis {axis}")
        pieces.append(Piece((*[0] * axis, end, *[0] * len(after)), x.value))
        end = end + x.shape[axis]
    return Array(views.assemble((*before, end, *after), pieces))


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    axis = axis if axis >= 0 else axis + arrays[0].ndim + 1
    return concatenate([x.along(axis, None) for x in arrays], axis)


def update(x: Array, start: Sequence[int], part: Array) -> Array:
    """`x` with `part` in place of the box at `start`."""
    if part.ndim != x.ndim or any(
        not 0 <= at <= n - size for at, size, n in zip(start, part.shape, x.shape, strict=True)
    ):
        raise ValueError(f"shape {part.shape} at {tuple(start)} does not lie inside shape {x.shape}")
    return Array(views.updated(x.value, Piece(tuple(start), part.astype(x.dtype).value)))


def pad(x: Array, widths: Sequence[tuple[int, int]], mode: str = "constant", value: Any = 0) -> Array:
    """`mode` is "constant", "reflect", "edge" or "wrap". A negative width cuts."""
    for axis, (before, after) in zip(range(x.ndim), widths, strict=True):
        if before < 0 or after < 0:
            first, end = max(0, -before), x.shape[axis] + min(0, after)
            if end < first:
                raise ValueError(f"widths of {before} and {after} cut more than an axis of size {x.shape[axis]} has")
            x = x.along(axis, slice(first, end))
        if before > 0 or after > 0:
            x = _padded(x, axis, max(0, before), max(0, after), mode, value)
    return x


def _padded(x: Array, axis: int, before: int, after: int, mode: str, value: Any) -> Array:
    size = x.shape[axis]

    def with_size(*sizes: int) -> t.Shape:
        return *x.shape[:axis], *sizes, *x.shape[axis + 1 :]

    def between(left: Array, right: Array) -> Array:
        return concatenate([broadcast_to(left, with_size(before)), x, broadcast_to(right, with_size(after))], axis)

    if mode == "constant":
        scalar = asarray(value, x.dtype).reshape(())
        return between(scalar, scalar)
    if mode not in ("reflect", "edge", "wrap") or size == 0:
        raise ValueError(f"an axis of size {size} cannot be padded in mode {mode!r}")
    if mode == "edge" or size == 1:
        return between(x.along(axis, slice(1)), x.along(axis, slice(-1, None)))
    if before >= size or after >= size:  # the result is a run of many periods
        period = x if mode == "wrap" else concatenate([x, x.along(axis, slice(-2, 0, -1))], axis)
        length = period.shape[axis]
        first = -before % length
        end = first + before + size + after
        copies = ts.cdiv(end, length)
        repeated = broadcast_to(period.along(axis, None), with_size(copies, length))
        return repeated.reshape(with_size(copies * length)).along(axis, slice(first, end))
    if mode == "wrap":
        return between(x.along(axis, slice(size - before, None)), x.along(axis, slice(after)))
    mirrored = x.along(axis, slice(None, None, -1))
    return between(mirrored.along(axis, slice(size - 1 - before, size - 1)), mirrored.along(axis, slice(1, after + 1)))


def einsum(equation: str, *operands: Array) -> Array:
    """Of one operand or two. 16-bit floats are summed in float32; 8-bit and 16-bit integers give int32."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(operands) or len(operands) > 2:
        raise ValueError(f"{equation!r} does not fit {len(operands)} operands; there may be one or two")

    def labels(term: str, unnamed: int) -> list[Any]:
        head, dots, tail = term.partition("...")
        return [*head, *(range(-unnamed, 0) if dots else ()), *tail]

    inputs = [labels(term, x.ndim - len(term) + 3) for term, x in zip(terms, operands, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    return contract(operands, inputs, labels(right, max(sum(type(name) is int for name in each) for each in inputs)))


def contract(operands: Sequence[Array], inputs: Sequence[Sequence[Any]], output: Sequence[Any]) -> Array:
    """`einsum`, with a list of labels for each operand and for the result."""
    sizes: dict[Any, int] = {}
    for x, names in zip(operands, inputs, strict=True):
        if len(names) != x.ndim:
            raise ValueError(f"shape {x.shape} does not have {len(names)} axes")
        for name, size in zip(names, x.shape, strict=True):
            try:
                (sizes[name],) = broadcast_shapes((sizes.get(name, 1),), (size,))
            except ValueError:
                raise ValueError(f"shapes {' and '.join(str(x.shape) for x in operands)} do not fit together") from None
    if len(set(output)) < len(output) or not sizes.keys() >= set(output):
        raise ValueError("each axis of the result must be one of the operands', and appear once")
    summed = [name for name in sizes if name not in output and sizes[name] != 1]
    order = [*output, *summed]
    shape = [sizes[name] for name in order]
    last, dtype = range(len(output), len(order)), operands[0].dtype
    if len(operands) == 2 and all(x.dtype in (t.int8, t.uint8, t.int16) for x in operands):
        dtype = t.int32
        if {x.dtype for x in operands} != {t.uint8, t.int8}:  # CPUs have instructions for that pair, and for int16
            operands = [x.astype(t.int16) for x in operands]
    elif len(operands) == 2:
        dtype = (operands := promoted(*operands))[0].dtype
    spread = [_spread(x, list(names), order, shape) for x, names in zip(operands, inputs, strict=True)]
    if len(spread) == 1:
        return spread[0].sum(last)
    a, b = [
        {name for name, size in zip(names, x.shape, strict=True) if size != 1}
        for x, names in zip(operands, inputs, strict=True)
    ]
    both_have_the_sum, has_rows_or_columns = a & b >= set(summed), a != b
    if summed and math.prod(shape) != 0 and both_have_the_sum and has_rows_or_columns:
        precision = current_precision() if t.is_float(dtype) else None
        if precision and (result := in_integers(spread[0], spread[1], len(summed), precision)) is not None:
            return result.astype(dtype)
        return Array(apply(Product(len(summed)), *[x.value for x in spread])[0]).astype(dtype)
    wide = t.arithmetic_type(dtype)
    return (spread[0].astype(wide) * spread[1].astype(wide)).sum(last).astype(dtype)


def _spread(x: Array, names: list[Any], order: Sequence[Any], shape: Sequence[int]) -> Array:
    """With an axis for each label in `order`."""
    for name in dict.fromkeys(names):
        while names.count(name) > 1:
            x, names = _diagonal(x, names, name)
    steps = [Step(names.index(name)) if name in names and x.shape[names.index(name)] != 1 else None for name in order]
    return x.viewed(IndexMap.of(shape, steps, (0,) * x.ndim))


def _diagonal(x: Array, names: list[Any], name: Any) -> tuple[Array, list[Any]]:
    """Two axes with this label become one, the last."""
    first, second = [axis for axis, each in enumerate(names) if each == name][:2]
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    square = x.transpose([*others, first, second])
    *leading, rows, columns = square.shape
    return square.reshape(*leading, rows * columns)[..., :: columns + 1], [*[names[axis] for axis in others], name]


def matmul(a: Any, b: Any) -> Array:
    a, b = asarray(a), asarray(b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    return einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", a, b)


def argmax(x: Array, axis: int, keepdims: bool = False, last: bool = False) -> Array:
    """The position of the first greatest element, or the `last`. NaN counts as greatest."""
    return _position_of(x, x.max(axis, keepdims=True), axis, keepdims, last)


def argmin(x: Array, axis: int, keepdims: bool = False, last: bool = False) -> Array:
    return _position_of(x, x.min(axis, keepdims=True), axis, keepdims, last)


def _position_of(x: Array, best: Array, axis: int, keepdims: bool, last: bool) -> Array:
    if (size := x.shape[x.axis(axis)]) == 0:
        raise ValueError(f"axis {axis} of shape {x.shape} has no element to choose")
    positions = arange(size)[(..., *[None] * (x.ndim - 1 - x.axis(axis)))]
    candidates = elementwise(_if_best, x, best, positions, options=(last,))
    return candidates.max(axis, keepdims) if last else candidates.min(axis, keepdims)


def _if_best(x: ts.Tile, best: ts.Tile, position: ts.Tile, last: bool) -> ts.Tile:
    return ts.where((x == best) | (x != x), position, -1 if last else np.iinfo(np.int64).max)
