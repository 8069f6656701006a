"""The rows that make, rearrange and reduce tiles."""

from __future__ import annotations

import math
from typing import Any

from tilestep.backends.ascend.chips import BLOCK, FRACTAL, Pipe
from tilestep.backends.ascend.code import Spare, View
from tilestep.backends.ascend.emit import Emitter, flattened, row_of
from tilestep.backends.ascend.scalars import TRUE, Scalar, compute, every, scalar
from tilestep.ir import types as t
from tilestep.ir.nodes import Op, Value
from tilestep.ir.table import identity

_REDUCTIONS = {"add": "SUM", "minimum": "MIN", "maximum": "MAX"}


def converted(e: Emitter, source: View, dtype: t.DType) -> View:
    if source.dtype == dtype:
        return source
    modes = ["RoundMode::CAST_NONE" if dtype.itemsize > source.dtype.itemsize else "RoundMode::CAST_RINT"]
    if source.dtype == t.float32:  # left to itself, A5 would give the largest finite number in place of infinity
        modes.append("SaturationMode::OFF")
    return e.issue("TCVT", e.like(source, dtype), source, *modes)


def broadcast(e: Emitter, value: Value, shape: t.Shape) -> View:
    if value.shape == shape:
        return e.values[value]
    if (op := value.made_by("broadcast")) is not None:
        return broadcast(e, op.operands[0], shape)
    if not value.shape:
        return e.splat(e.values[value], shape)
    if value.dtype.itemsize == 8 and value.shape[-1] != shape[-1]:
        return e.tabulate(value.dtype, shape, lambda index: e.element(value, index))
    source, (rows, columns) = e.values[value], flattened(shape)
    if value.shape[-1] != columns:
        source = e.issue("TROWEXPAND", e.new(source.dtype, (source.height, columns)), source)
    if source.height == rows:
        return source
    result = e.new(source.dtype, shape)
    if source.height == 1:
        bits = t.int32 if source.dtype.itemsize == 8 else source.dtype
        e.issue("TCOLEXPAND", result.seen_as(bits), source.seen_as(bits))
        return result
    with e.each(shape[:-1]) as leading:
        index = [*leading, scalar(0)]
        e.copy(some_rows(result, row_of(index, shape)), some_rows(source, row_of(index, value.shape)))
    return result


def some_rows(view: View, first: Scalar, count: int = 1) -> View:
    return view._replace(first=first, height=count).valid(rows=count)


def _arange(e: Emitter, op: Op) -> View:
    dtype, shape = op.result.dtype, op.result.shape
    if dtype in (t.int16, t.int32):
        return e.issue("TCI", e.new(dtype, shape), scalar(0, dtype), pipe=Pipe.S)
    return e.tabulate(dtype, shape, lambda index: compute("convert", index[0], dtype=dtype))


def _reshape(e: Emitter, op: Op) -> Any:
    (x,), shape = op.operands, op.result.shape
    if not shape:
        return e.element(x, [scalar(0)] * len(x.shape))
    if not x.shape:
        return e.splat(e.values[x], shape)
    if x.shape[-1] == shape[-1]:
        return e.values[x]

    def element(index: list[Scalar]) -> Scalar:
        position = e.named(row_of(index, shape) * shape[-1] + index[-1])
        return e.get(e.values[x], x.dtype, position // x.shape[-1], position % x.shape[-1])

    return e.tabulate(x.dtype, shape, element)


def _transpose(e: Emitter, op: Op) -> View:
    (x,), axes, shape = op.operands, op.attrs["axes"], op.result.shape
    if len(shape) == 2 and x.dtype.itemsize in (2, 4) and not any(size % FRACTAL for size in shape):
        return e.issue("TTRANS", e.new(x.dtype, shape), e.values[x], Spare(*e.new(x.dtype, shape)))
    return e.tabulate(x.dtype, shape, lambda index: e.element(x, [index[axes.index(k)] for k in range(len(axes))]))


def _slice(e: Emitter, op: Op) -> View:
    (x,), start, shape = op.operands, op.attrs["start"], op.result.shape
    if len(shape) <= 2 and x.dtype.itemsize in (2, 4) and start[-1] * x.dtype.itemsize % BLOCK == 0:
        return e.issue("TEXTRACT", e.new(x.dtype, shape), e.values[x], *map(scalar, (0, *start)[-2:]))
    return e.tabulate(x.dtype, shape, lambda index: e.element(x, [i + at for i, at in zip(index, start, strict=True)]))


def _take(e: Emitter, op: Op) -> View:
    (x, picks), shape = op.operands, op.result.shape
    source, last = e.values[x], x.shape[0] - 1
    if picks.dtype != t.int32 or x.dtype.itemsize == 8:
        return e.tabulate(
            x.dtype,
            shape,
            lambda index: e.element(x, [compute("convert", e.element(picks, index), dtype=t.int64) & last]),
        )
    # A2 and A3 gather no bytes, and fill whole rows of the result: so every lane of the padding needs an index too.
    wide = converted(e, source, t.float16) if source.dtype.itemsize == 1 else source
    result = e.new(wide.dtype, shape)
    padded = result.height, result.pitch
    index = e.splat(scalar(last, t.int32), padded)
    given = e.values[picks]
    if given.pitch != index.pitch:
        given = e.splat(scalar(0, t.int32), padded)
        _merge(e, given.valid(columns=shape[-1]), e.values[picks])
    e.issue("TAND", index, index, given.valid(columns=result.pitch))
    e.issue("TGATHER", result.valid(columns=result.pitch), wide, index, Spare(*e.like(index)))
    return converted(e, result, source.dtype)


def filled(e: Emitter, inside: View, outside: View, shape: t.Shape, valid: list[Scalar]) -> View:
    if all(extent.constant == size for extent, size in zip(valid, shape, strict=True)):
        return inside
    if inside.dtype.itemsize == 1:  # float16 holds every byte exactly
        wide = filled(e, converted(e, inside, t.float16), converted(e, outside, t.float16), shape, valid)
        return converted(e, wide, inside.dtype)
    result, (rows, columns) = e.copy(e.like(outside), outside), [scalar(1), *valid][-2:]
    with e.each(valid[:-2]) as leading:
        first, height = row_of([*leading, scalar(0), scalar(0)], shape), math.prod(shape[-2:-1])
        target, source = (some_rows(view, first, height).valid(rows, columns) for view in (result, inside))
        _merge(e, target, source, every(rows > 0, columns > 0))
    return result


def _merge(e: Emitter, target: View, source: View, guard: Scalar = TRUE) -> None:
    """Copies exactly the valid region, which TMOV may round up to whole blocks."""
    bits = t.int16 if source.dtype.itemsize == 2 else t.int32
    e.issue("TMAX", target.seen_as(bits), source.seen_as(bits), source.seen_as(bits), guard=guard)


def _fill(e: Emitter, op: Op) -> Any:
    x, outside, *valid = op.operands
    return filled(e, e.values[x], broadcast(e, outside, x.shape), x.shape, [e.values[value] for value in valid])


def _reduce(e: Emitter, op: Op) -> View:
    (x, extent), combine, axis = op.operands, op.attrs["combine"], op.attrs["axis"]
    source, valid, empty = e.values[x], e.values[extent], scalar(identity(combine, x.dtype))
    across = axis == len(x.shape) - 1
    if x.dtype == t.float32 and (across or x.shape[axis] == source.height):
        result = e.new(x.dtype, op.result.shape) if valid.range[0] > 0 else e.splat(empty, op.result.shape)
        operands = (source.valid(columns=valid), Spare(*e.like(source))) if across else (source.valid(rows=valid),)
        return e.issue(("TROW" if across else "TCOL") + _REDUCTIONS[combine], result, *operands, guard=valid > 0)

    def element(index: list[Scalar]) -> Scalar:
        total = e.mutable(empty)
        with e.loop(0, valid) as at:
            e.update(total, compute(combine, total, e.element(x, [*index[:axis], at, *index[axis + 1 :]])))
        return total

    return e.tabulate(x.dtype, op.result.shape, element)


def _cumsum(e: Emitter, op: Op) -> View:
    (x,), axis = op.operands, op.attrs["axis"]
    result = e.new(x.dtype, x.shape)
    with e.each((*x.shape[:axis], 1, *x.shape[axis + 1 :])) as index:
        total = e.mutable(scalar(-0.0 if t.is_float(x.dtype) else 0, x.dtype))
        with e.loop(0, x.shape[axis]) as index[axis]:
            e.update(total, total + e.element(x, index))
            e.put(result, total, row_of(index, x.shape), index[-1])
    return result


LOWERINGS = {
    "const": lambda e, op: scalar(op.attrs["value"]),
    "arange": _arange,
    "broadcast": lambda e, op: broadcast(e, op.operands[0], op.result.shape),
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "take": _take,
    "fill": _fill,
    "reduce": _reduce,
    "cumsum": _cumsum,
}
