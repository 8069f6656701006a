"""Operators that only move elements. They combine as they are built, so that each element is moved once at most."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilestep.graph.index_map import IndexMap, splitting
from tilestep.graph.nodes import NDArray, Operator, Value, apply, constant
from tilestep.ir.types import DType, Shape, TileType
from tilestep.ops.dense.constants import restrided

_MOST_PIECES = 32  # beyond this an assembly is no longer taken apart, so that a chain of updates takes linear time


@dataclass(frozen=True)
class View(Operator):
    index: IndexMap
    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, self.index.shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        (x,) = inputs
        return [restrided(x, self.index.shape, *self.index.strided(x.strides))]


@dataclass(frozen=True)
class Reshape(Operator):
    """One that merges axes. Whether that needs a copy depends on the layout."""

    shape: Shape
    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, self.shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return [inputs[0].reshape(self.shape)]


@dataclass(frozen=True)
class Assemble(Operator):
    """Its inputs side by side, as boxes that fill the result: a concatenation, a padding, or an update."""

    shape: Shape
    starts: tuple[Shape, ...]
    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, self.shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        result = np.empty(self.shape, object if any(x.dtype == object for x in inputs) else inputs[0].dtype)
        for start, x in zip(self.starts, inputs, strict=True):
            result[tuple([slice(at, at + n) for at, n in zip(start, x.shape, strict=True)])] = x
        return [result]


class Piece(NamedTuple):
    start: Shape
    value: Value


def filled(shape: Shape, scalar: Value) -> Value:
    (value,) = apply(View(IndexMap(shape, (None,) * len(shape), (0,) * len(scalar.shape))), scalar)
    return value


def zeros(shape: Shape, dtype: DType) -> Value:
    return filled(shape, constant(0, dtype))


def unviewed(value: Value) -> tuple[Value, IndexMap]:
    """The value as a view of one that is no view."""
    if isinstance(operator := value.operator, View):
        return value.inputs[0], operator.index
    return value, IndexMap.identity(value.shape)


def view(x: Value, index: IndexMap) -> Value:
    if math.prod(index.shape) == 0:
        return zeros(index.shape, x.dtype)
    if isinstance(operator := x.operator, View):
        x, index = x.inputs[0], index.after(operator.index)
    if index.is_identity(x.shape):
        return x
    if _comes_apart(x) and index.size != x.size and index.is_slicing:
        return assemble(index.shape, list(_pieces_in(x, index)))
    return apply(View(index), x)[0]


def reshape(x: Value, shape: Shape) -> Value:
    if x.size == 0:
        return zeros(shape, x.dtype)
    source, index = unviewed(x)
    keeps_order = index.inverse(source.shape) and (moved := [s.axis for s in index.steps if s]) == sorted(moved)
    if keeps_order and isinstance(source.operator, Reshape):
        return reshape(source.inputs[0], shape)
    if split := splitting(x.shape, shape):
        return view(x, split)
    return apply(Reshape(shape), x)[0]


def assemble(shape: Shape, pieces: Sequence[Piece]) -> Value:
    """The pieces do not overlap, and leave no gap."""
    flat = [each for piece in pieces if piece.value.size != 0 for each in _flattened(piece)]
    if len(flat) < 2:
        return flat[0].value if flat else zeros(shape, pieces[0].value.dtype)
    return apply(Assemble(shape, tuple([piece.start for piece in flat])), *[piece.value for piece in flat])[0]


def updated(x: Value, piece: Piece) -> Value:
    """`x` with a box of it replaced."""
    low, shape, around = [0] * len(x.shape), list(x.shape), []
    for axis, (first, size) in enumerate(zip(piece.start, piece.value.shape, strict=True)):
        for at, count in ((0, first), (first + size, x.shape[axis] - first - size)):
            low[axis], shape[axis] = at, count
            around.append(Piece(tuple(low), view(x, IndexMap.box(low, shape))))
        low[axis], shape[axis] = first, size
    return assemble(x.shape, [*around, piece])


def _comes_apart(x: Value) -> bool:
    return isinstance(x.operator, Assemble) and len(x.inputs) <= _MOST_PIECES


def _flattened(piece: Piece) -> Iterator[Piece]:
    source, index = unviewed(piece.value)
    if not _comes_apart(source) or not index.is_slicing:
        yield piece
        return
    for start, value in _pieces_in(source, index):
        yield Piece(tuple([a + b for a, b in zip(piece.start, start, strict=True)]), value)


def _pieces_in(whole: Value, index: IndexMap) -> Iterator[Piece]:
    """What a slicing sees of each piece of an assembly."""
    assert isinstance(whole.operator, Assemble)
    moved_by = {step.axis: (axis, step.length) for axis, step in enumerate(index.steps) if step}
    for corner, value in zip(whole.operator.starts, whole.inputs, strict=True):
        start, shape, within = [0] * len(index.shape), list(index.shape), []
        for source_axis, (at, low, size) in enumerate(zip(index.start, corner, value.shape, strict=True)):
            axis, length = moved_by.get(source_axis, (None, 1))
            first = max(0, -((at - low) // length))
            end = min(1 if axis is None else index.shape[axis], -((at - low - size) // length))
            if end <= first:
                break
            within.append(at + first * length - low)
            if axis is not None:
                start[axis], shape[axis] = first, end - first
        else:
            yield Piece(tuple(start), view(value, IndexMap.of(shape, index.steps, within)))
