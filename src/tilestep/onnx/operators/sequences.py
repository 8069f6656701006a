"""Sequences, whose lengths are known at plan time, or which a loop has stacked."""

from __future__ import annotations

from typing import TypeGuard

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.onnx.operators.shapes import pieces
from tilestep.onnx.operators.signature import Number, Rows, Value


def _is_one_array(sequence: Value) -> TypeGuard[Rows]:
    return isinstance(sequence, Rows) and sequence.count is None


def items(sequence: Value) -> list[Array]:
    if _is_one_array(sequence):
        return [sequence.array[row] for row in range(sequence.array.shape[0])]
    if not isinstance(sequence, list):
        raise g.Unsupported("it needs a sequence whose length is known at plan time")
    return sequence


def SequenceEmpty(*, dtype: int = 1) -> Value:
    return []


def SequenceConstruct(*inputs: Array) -> Value:
    return list(inputs)


def SequenceLength(sequence: Value) -> Array:
    return g.asarray(sequence.array.shape[0] if _is_one_array(sequence) else len(items(sequence)), ts.int64)


def SequenceAt(sequence: Value, position: Array) -> Array:
    if position.constant is None or _is_one_array(sequence):
        return g.take(_stacked(sequence), position.reshape(()), 0)
    return items(sequence)[position.reshape(()).tolist()]


def SequenceInsert(sequence: Value, x: Array, position: Number | None = None) -> Value:
    before = items(sequence)
    position = len(before) if position is None else position
    if abs(position) > len(before):
        raise IndexError(f"position {position} is out of range for a sequence of {len(before)}")
    return [*before[:position], x, *before[position:]]


def SequenceErase(sequence: Value, position: Number = -1) -> Value:
    remaining = list(items(sequence))
    del remaining[-1 if position is None else position]
    return remaining


def SplitToSequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    size = x.shape[x.axis(axis)]
    if split is None:
        rows = g.moveaxis(x, axis, 0)
        return Rows(rows.along(1 + x.axis(axis), None) if keepdims else rows)
    if split.ndim:
        return pieces(x, split.tolist(), axis)
    axis, length = x.axis(axis), int(split.tolist())
    if size % length == 0:
        return Rows(g.moveaxis(x.reshape(*x.shape[:axis], size // length, length, *x.shape[axis + 1 :]), axis, 0))
    return pieces(x, [length] * int(size // length) + [size % length], axis)


def _stacked(sequence: Value) -> Array:
    if _is_one_array(sequence):
        return sequence.array
    if any(x.shape != items(sequence)[0].shape for x in items(sequence)):
        raise g.Unsupported("it picks at run time among arrays of different shapes")
    return g.stack(items(sequence))


def ConcatFromSequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Rows):
        return g.stack(items(sequence), axis) if new_axis else g.concatenate(items(sequence), axis)
    rows, count = sequence
    axis = rows.axis(axis) if new_axis else rows[0].axis(axis)
    if count is not None:
        if axis != 0 or not (new_axis or rows.shape[1] == 1):
            raise g.Unsupported("it joins rows whose number is known only at run time, along a later axis")
        return Rows(rows if new_axis else rows[:, 0], count)
    rows = g.moveaxis(rows, 0, axis)
    return rows if new_axis else rows.reshape(*rows.shape[:axis], -1, *rows.shape[axis + 2 :])
