"""Inside a kernel: the loops over a statement's axes, and its terms as tiles of (rows, lanes)."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.ops.dense.statement import (
    Apply,
    Gathered,
    Literal,
    Load,
    Number,
    Position,
    Reduction,
    Statement,
    Term,
)
from tilestep.runtime.program import Buffer
from tilestep.runtime.sizes import is_symbol

COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "minimum": ts.minimum,
    "maximum": ts.maximum,
}
_ACROSS_LANES = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}
_LONGEST_CHAIN = 128  # a longer sum is cut into parts, which are added in float64, so that its error stays small


@dataclass(frozen=True)
class Nest:
    """All that a statement's kernel is compiled for, besides its tensors' sizes and strides."""

    terms: tuple[Term, ...]
    varies: tuple[frozenset[int], ...]  # the axes of each term
    sizes: tuple[int | None, ...]  # None for one that is given at run time
    axes: tuple[tuple[int, ...], ...]  # of each tensor, and last those of the result
    blocks: tuple[int | None, ...]  # for the axes that lie along a tile
    row: int | None
    lane: int | None
    shared: tuple[int, ...]  # the outermost loops, which the workers divide
    outer: tuple[int, ...] = ()
    inner: tuple[int, ...] = ()  # inside the terms that are computed once for each row


class Arguments(NamedTuple):
    out: Any
    tensors: Any
    sizes: Any  # None for those that are in the nest
    numbers: Any


def describe(statement: Statement, orders: Mapping[int, Sequence[int]] = {}, **schedule: Any) -> tuple[Arguments, Nest]:
    """Each tensor keeps only the axes that it moves along: in the order of its memory, unless `orders` gives one."""
    buffers = [*statement.buffers, statement.out]
    axes = tuple([tuple(orders.get(number) or statement.axes_of(buffer)) for number, buffer in enumerate(buffers)])
    *tensors, out = [
        buffer.transpose(*own, *range(len(statement.sizes), len(buffer.shape)))
        for buffer, own in zip(buffers, axes, strict=True)
    ]
    known = tuple([None if is_symbol(size) else size for size in statement.sizes])
    free = [size if is_symbol(size) else None for size in statement.sizes]
    nest = Nest(tuple(statement.terms), tuple(statement.dependencies()), known, axes, **schedule)
    return Arguments(out, tensors, free, list(statement.numbers)), nest


def is_dense_along(buffer: Buffer, axis: int | None) -> bool:
    return axis is not None and not is_symbol(stride := buffer.strides[axis]) and stride == 1


def identity(combine: str, dtype: ts.DType) -> Any:
    if combine in ("add", "multiply") or dtype == ts.bool_:
        return dtype.type(combine in ("multiply", "minimum"))
    lowest, highest = (-np.inf, np.inf) if dtype in ts.FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(highest if combine == "minimum" else lowest)


@dataclass(frozen=True)
class Place:
    """A point inside the loops: an index or a span for each axis that is open, and the terms known there."""

    nest: Nest
    arguments: Arguments
    at: dict[int, Any]
    row: int | None
    lane: int | None
    known: dict[int, ts.Tile]

    @staticmethod
    def outside(nest: Nest, arguments: Arguments) -> Place:
        return Place(nest, arguments, {}, nest.row, nest.lane, {})

    def size(self, axis: int) -> Any:
        return self.arguments.sizes[axis] if self.nest.sizes[axis] is None else self.nest.sizes[axis]

    def passes(self, axis: int) -> Any:
        return ts.cdiv(self.size(axis), self.nest.blocks[axis] or 1)

    def opened(self, axis: int, number: Any) -> Place:
        index, size = number, self.nest.sizes[axis]
        if block := self.nest.blocks[axis]:
            is_whole = size is not None and size % block == 0
            index = ts.span(number * block, block, block if is_whole else self.size(axis) - number * block)
        return replace(self, at=self.at | {axis: index}, known=dict(self.known))

    def each(self, axes: Sequence[int], body: Callable[[Place], None]) -> None:
        if not axes:
            return body(self)
        count = self.passes(axes[0])
        for number in [0] if type(count) is int and count == 1 else ts.range(count):
            self.opened(axes[0], number).each(axes[1:], body)

    def each_shared(self, body: Callable[[Place], None]) -> None:
        """Each pass of the shared loops that falls to this worker."""
        if not self.nest.shared:
            return body(self)
        for number in ts.range(*self.own_range(self.nest.shared)):
            body(self.decoded(self.nest.shared, number))

    def own_range(self, axes: Sequence[int]) -> tuple[Any, Any]:
        """This worker's part of the passes of these loops, taken as one."""
        total = math.prod([self.passes(axis) for axis in axes])
        if not self.nest.shared:
            return 0, total
        return ts.worker() * total // ts.workers(), (ts.worker() + 1) * total // ts.workers()

    def decoded(self, axes: Sequence[int], number: Any) -> Place:
        first, *others = axes
        place, number = self, number.astype(ts.uint64)
        for axis in reversed(others):
            count = self.passes(axis)
            count = count if type(count) is int else count.astype(ts.uint64)
            place, number = place.opened(axis, (number % count).astype(ts.int64)), number // count
        return place.opened(first, number.astype(ts.int64))

    def index(self, axes: Sequence[int]) -> tuple[tuple[Any, ...], bool]:
        """For a tensor with these axes, and whether the tile that it gives is the transpose of (rows, lanes)."""
        index = [self.at[axis] for axis in axes]
        tiled = [axis for axis in axes if axis in (self.row, self.lane)]
        if len(tiled) == 1:
            index = [None, *index] if tiled[0] == self.lane else [*index, None]
        return tuple(index), len(tiled) == 2 and tiled[0] == self.lane

    def store(self, tile: ts.Tile) -> None:
        index, is_transposed = self.index(self.nest.axes[-1])
        self.arguments.out[index] = tile.T if is_transposed and tile.ndim else tile

    def hoist(self) -> None:
        """Computes here the reductions, and what follows from them, that no inner loop changes."""
        for number, term in enumerate(self.nest.terms):
            if isinstance(term, Reduction | Apply) and self.at.keys() >= self.nest.varies[number]:
                self.term(number)

    def term(self, number: int = -1) -> ts.Tile:
        number %= len(self.nest.terms)
        if number not in self.known:
            self.known[number] = self._computed(self.nest.terms[number], self.nest.varies[number])
        return self.known[number]

    def _computed(self, term: Term, varies: frozenset[int]) -> ts.Tile:
        match term:
            case Load(buffer):
                index, is_transposed = self.index(self.nest.axes[buffer])
                tile = self.arguments.tensors[buffer][index]
                return tile.T if is_transposed else tile
            case Literal(value, dtype):
                return ts.full((), dtype.type(value), dtype)
            case Number(number):
                return self.arguments.numbers[number].astype(ts.int64)
            case Position(axis):
                return self.position(axis)
            case Apply(function, options, operands):
                return function(*map(self.term, operands), *options)
            case Gathered():
                return self._gathered(term)
        assert isinstance(term, Reduction)
        return self._reduced(term, varies)

    def position(self, axis: int) -> ts.Tile:
        at = self.at[axis]
        if not isinstance(at, ts.Span):
            return ts.full((), at, ts.int64)
        positions = (ts.arange(at.size) + at.start).with_valid(at.valid)
        return positions[None] if axis == self.lane else positions[:, None]

    def _gathered(self, term: Gathered) -> ts.Tile:
        tensor, axes = self.arguments.tensors[term.buffer], self.nest.axes[term.buffer]
        indices = [
            checked_index(self.term(each), size)
            for each, size in zip(term.operands, tensor.shape[len(axes) :], strict=True)
        ]
        if any(index.ndim for index in indices):
            return tensor[(*map(self.position, axes), *indices)]
        index, is_transposed = self.index(axes)
        tile = tensor[(*index, *indices)]
        return tile.T if is_transposed else tile

    def _reduced(self, term: Reduction, varies: frozenset[int]) -> ts.Tile:
        own_lane = next((axis for axis in term.axes if self.nest.blocks[axis]), None)
        if own_lane is None:
            return self._accumulated(term, term.axes, varies)
        # The axis that was in the lanes goes down the rows, and back afterwards.
        turned = {number: tile.T for number, tile in self.known.items()}
        inside = replace(self, row=self.lane if self.lane in varies else None, lane=own_lane, known=turned)
        return inside._accumulated(term, term.axes, varies).T

    def _accumulated(self, term: Reduction, axes: Sequence[int], varies: frozenset[int]) -> ts.Tile:
        if not axes:
            tile = self.term(*term.operands)
            if self.lane not in term.axes:
                return tile
            span, across = self.at[self.lane], getattr(ts.Tile, _ACROSS_LANES[term.combine])
            tile = ts.broadcast_to(tile, (tile.shape[0] if tile.ndim else 1, span.size)).with_valid(None, span.valid)
            return (across(tile, 1, keepdims=True) if self.row in varies else across(tile)).astype(term.dtype)
        count = self.passes(axes[0])

        def part(number: Any) -> ts.Tile:
            return self.opened(axes[0], number)._accumulated(term, axes[1:], varies)

        if type(count) is int and count == 1:
            return part(0)

        def folded(dtype: ts.DType, bounds: tuple[Any, ...], part: Callable[[Any], ts.Tile]) -> ts.Tile:
            total = ts.var(self.filled(identity(term.combine, dtype), varies))
            for number in ts.range(*bounds):
                total.set(COMBINE[term.combine](total, part(number)))
            return total.get()

        def chain(first: Any) -> ts.Tile:
            return folded(term.dtype, (first, ts.minimum(first + _LONGEST_CHAIN, count)), part)

        if term.combine != "add" or term.dtype not in ts.FLOATS or (type(count) is int and count <= _LONGEST_CHAIN):
            return folded(term.dtype, (count,), part)
        return folded(ts.float64, (0, count, _LONGEST_CHAIN), chain).astype(term.dtype)

    def filled(self, value: Any, varies: Any) -> ts.Tile:
        """A tile of one NumPy number, shaped like those of a term that varies along these axes."""
        spans = [self.at[axis] if axis is not None and axis in varies else None for axis in (self.row, self.lane)]
        if not any(spans):
            return ts.full((), value, value.dtype)
        tile = ts.full([span.size if span else 1 for span in spans], value, value.dtype)
        return tile.with_valid(*[span and span.valid for span in spans])


def checked_index(index: ts.Tile, size: Any) -> ts.Tile:
    index = index.astype(ts.int64)
    ts.check((index >= -size) & (index < size), "an index is out of range", IndexError)
    return ts.where(index < 0, index + size, index)
