"""Statements with no product: elementwise work, copies, gathers and reductions, fused in one nest of loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import tilestep.language as ts
from tilestep.ops.dense.constants import contents, interned, regrouped
from tilestep.ops.dense.nest import Arguments, Nest, Place, describe, is_dense_along
from tilestep.ops.dense.statement import Apply, Gathered, Reduction, Statement, buffers_of, copying, tidied
from tilestep.runtime.arrays import Array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_symbol, is_zero, minimum, recorded

# For one vector, in the time of one that is loaded whole.
_TRANSPOSED, _SUM_OF_LANES, _LOOP = 4, 12, 2
_SHUFFLED_STRIDE = 4  # up to this, whole vectors are loaded and their lanes picked
_SECONDS_PER_VECTOR = 2e-10
_SECONDS_PER_BYTE = 7e-12
WORTH_SHARING = 3e-6  # seconds; shorter work loses more in crossing between the cores' caches than it gains
_ENOUGH_TO_SHARE = 16  # passes


class _Choice(NamedTuple):
    cost: float
    row: int | None
    lane: int | None
    own_lanes: list[int]  # of the reductions that run across the lanes


def add_copy(program: Program, source: Buffer, target: Buffer, label: str | None = None) -> None:
    add_loops(program, copying(source, target, label))


def add_loops(program: Program, statement: Statement) -> None:
    if statement.out.size == 0:
        return
    statement = tidied(statement)
    buffers = [statement.out, *statement.buffers]
    lanes = program.target.vector_bytes // max(4, min(buffer.dtype.itemsize for buffer in buffers))
    choice = min(_Costs(statement, lanes).choices(), key=lambda choice: choice.cost)
    statement = _with_constants_along(program, statement, choice.lane)
    blocks = _blocks(statement, choice, lanes)
    order = sorted(statement.kept, key=lambda axis: (axis == choice.lane, axis == choice.row))
    outer = [axis for axis in order if statement.rows is None or axis in statement.rows]
    moved = sum(statement.size(statement.axes_of(buffer)) * buffer.dtype.itemsize for buffer in buffers)
    vectors = choice.cost / recorded(statement.out.size) * statement.out.size
    seconds = vectors * _SECONDS_PER_VECTOR + moved * _SECONDS_PER_BYTE
    shared, workers = share(program, statement, outer, blocks, seconds)
    inner = tuple([axis for axis in order if axis not in outer])
    arguments, nest = describe(
        statement,
        blocks=blocks,
        row=choice.row,
        lane=choice.lane,
        shared=shared,
        outer=tuple(outer[len(shared) :]),
        inner=inner,
    )
    program.launch(loops, workers, arguments, constants={"nest": nest}, seconds=seconds, label=statement.label)


def _reused_constant(statement: Statement, buffer: Buffer) -> Array | None:
    """A constant that is read many times, such as a depthwise filter, is laid out to suit the loops."""
    is_gathered = len(buffer.shape) > len(statement.sizes)
    is_reused = len(statement.axes_of(buffer)) < len(statement.sizes)
    return contents(buffer) if is_reused and not is_gathered else None


def _with_constants_along(program: Program, statement: Statement, lane: int | None) -> Statement:
    def suited(buffer: Buffer) -> Buffer:
        axes, array = statement.axes_of(buffer), _reused_constant(statement, buffer)
        if array is None or lane not in axes or is_dense_along(buffer, lane):
            return buffer
        order = sorted(axes, key=lambda axis: axis == lane)
        copy = program.constant(interned(regrouped(array, [[axis] for axis in order]).copy()))
        strides = [copy.strides[order.index(axis)] if axis in order else 0 for axis in range(len(buffer.shape))]
        return copy._replace(shape=buffer.shape, strides=tuple(strides))

    return replace(statement, buffers=list(map(suited, statement.buffers)))


def share(
    program: Program, statement: Statement, axes: Sequence[int], blocks: Sequence[int | None], seconds: float
) -> tuple[tuple[int, ...], int]:
    """The leading loops for workers to divide, as few as give each an even part, and the number of workers."""
    if program.threads == 1 or not axes or (not is_symbol(seconds) and seconds < WORTH_SHARING):
        return (), 1
    passes, count = 1, 0
    while count < len(axes) and recorded(passes) < _ENOUGH_TO_SHARE * program.threads:
        passes, count = passes * ts.cdiv(statement.sizes[axes[count]], blocks[axes[count]] or 1), count + 1
    workers = minimum(passes, minimum(4 * program.threads, 1 + math.floor(seconds / WORTH_SHARING)))
    if not is_symbol(workers) and workers > program.threads:
        workers -= workers % program.threads
    return tuple(axes[:count]), workers


@kernel(checked=False, static=True)
def loops(arguments: Arguments, *, nest: Nest) -> None:
    def row(place: Place) -> None:
        place.hoist()
        place.each(nest.inner, lambda place: place.store(place.term()))

    Place.outside(nest, arguments).each_shared(lambda place: place.each(nest.outer, row))


class _Costs:
    """The time that a statement takes with each choice of the axes that lie along its tiles."""

    def __init__(self, statement: Statement, lanes: int) -> None:
        self.statement, self.lanes = statement, lanes
        self.sizes = [recorded(size) for size in statement.sizes]
        self.varies = statement.dependencies()
        self.reductions = [number for number, term in enumerate(statement.terms) if isinstance(term, Reduction)]
        # Each term belongs to the innermost reduction that it varies with, or else (None) to the result.
        self.members: dict[int | None, list[int]] = {owner: [] for owner in (None, *self.reductions)}
        for number, axes in enumerate(self.varies):
            self.members[next((r for r in self.reductions if not axes.isdisjoint(self.axes(r))), None)].append(number)

    def axes(self, reduction: int) -> tuple[int, ...]:
        term = self.statement.terms[reduction]
        assert isinstance(term, Reduction)
        return term.axes

    def choices(self) -> Iterator[_Choice]:
        statement = self.statement
        buffers, kept = [statement.out, *statement.buffers], statement.kept
        gathers = any(isinstance(term, Gathered) for term in statement.terms)
        rows = [] if gathers else [axis for axis in kept if any(is_dense_along(buffer, axis) for buffer in buffers)]
        for lane in reversed(kept) if kept else [None]:
            for row in (None, *[axis for axis in rows if axis != lane]):
                best = [min(self.ways(reduction, row, lane), key=lambda way: way[0]) for reduction in self.reductions]
                cost = self.of(None, kept, row, lane) + sum(cost for cost, _ in best)
                yield _Choice(cost, row, lane, [axis for _, axis in best if axis is not None])

    def ways(self, reduction: int, row: int | None, lane: int | None) -> Iterator[tuple[float, int | None]]:
        """Its cost in the result's own lanes, and with each of its axes in the lanes instead."""
        axes = [*self.varies[reduction], *self.axes(reduction)]
        yield self.of(reduction, axes, row, lane), None
        encloses = any(member in self.reductions for member in self.members[reduction])
        is_enclosed = not self.varies[reduction] <= set(self.statement.kept)
        if row is None and not encloses and not is_enclosed:  # otherwise its tiles would need a third axis
            for axis in self.axes(reduction):
                yield self.of(reduction, axes, None, axis) + _SUM_OF_LANES * self.count(axes) / self.sizes[axis], axis

    def count(self, axes: Sequence[int]) -> int:
        return recorded(self.statement.size(axes))

    def of(self, owner: int | None, axes: Sequence[int], row: int | None, lane: int | None) -> float:
        statement, terms = self.statement, [self.statement.terms[number] for number in self.members[owner]]
        buffers = [statement.buffers[number] for term in terms for number in buffers_of(term)]
        arithmetic = 1 + sum(isinstance(term, Apply) for term in terms)
        if lane is None or lane not in axes:
            return self.count(axes) * (arithmetic + len(buffers))
        vectors = ts.cdiv(self.sizes[lane], self.lanes)
        accesses = sum(self.access(buffer, row, lane) for buffer in buffers + [statement.out] * (owner is None))
        return self.count(axes) / self.sizes[lane] * (vectors * (arithmetic + accesses) + _LOOP + (row is not None))

    def access(self, buffer: Buffer, row: int | None, lane: int) -> float:
        if is_zero(buffer.strides[lane]) or is_dense_along(buffer, lane):
            return 1
        if _reused_constant(self.statement, buffer) is not None:
            return 1
        if row is not None and is_dense_along(buffer, row):
            return _TRANSPOSED * max(1, self.lanes / 4 / self.sizes[row])
        if not is_symbol(stride := buffer.strides[lane]) and abs(stride) <= _SHUFFLED_STRIDE:
            return 2 * abs(stride)
        return 1.5 * min(self.lanes, self.sizes[lane])


def _blocks(statement: Statement, choice: _Choice, lanes: int) -> tuple[int | None, ...]:
    """A sum stays in registers, a transposed tile in the nearest cache, and any other tile is never stored at all."""
    terms = zip(statement.terms, statement.dependencies(), strict=True)
    summed = [axis for term, axes in terms if isinstance(term, Reduction) and choice.lane in axes for axis in term.axes]
    limits: dict[int | None, int] = dict.fromkeys([*choice.own_lanes, choice.lane], 128 * lanes)
    if choice.row is not None or summed:
        limits[choice.row] = lanes if summed else 4 * lanes
        limits[choice.lane] = 4 * lanes if set(summed).isdisjoint(choice.own_lanes) else lanes
    sizes = enumerate(statement.sizes)
    return tuple([block_for(size, limits[axis]) if axis in limits else None for axis, size in sizes])


def block_for(size: int, usual: int) -> int:
    """A short axis is taken whole, so that its code needs no masks."""
    return size if not is_symbol(size) and size <= usual * 3 // 2 else usual
