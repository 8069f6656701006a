"""What the forward and backward kernels have in common: one worker's share of a layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Batch, Extras, N, Results
from tilestep.ops.recurrent.core.step import Index, Place, Step, after_reset
from tilestep.ops.recurrent.core.tape import Tape, tape_width
from tilestep.ops.recurrent.cpu.rows import Group
from tilestep.ops.recurrent.cpu.schedule import Tiling

PADDING = 16  # after each row of scratch, so that rows do not all fall in the same cache sets
_STEPS_AHEAD = 5  # that one sequence prefetches
_WORTH_PREFETCHING = 1024  # elements in a step
Count = int | ts.Tile


class Common(NamedTuple, Generic[A, N]):
    """The arguments that both kernels take."""

    batch: Batch[A, N]
    extras: Extras[A]
    params: dict[str, A]  # each with a leading axis of directions
    reverse: N
    starts: A | None = None  # in training, those of the segment's `Table`


class Worker(Step):
    """The grid is (shares of the hidden units, directions, groups of sequences).

    If the cell couples its units, only the products are shared: the cell is *replicated* in every share.
    """

    def __init__(
        self, cell: SizedCell, tiling: Tiling, common: Common[ts.Tensor, ts.Tile], dtype: ts.DType, direction: Count
    ) -> None:
        for name, shape in cell.params.items():  # so that a product knows how far apart its rows are
            if len(shape) == 2:
                common.params[name].static_size(-1)
        super().__init__(cell, common.params, common.extras, dtype)
        self.tiling, self.batch, self.starts, self.direction = tiling, common.batch, common.starts, direction
        segment: tuple[Count, Count] = self.batch.segment or (0, self.batch.steps)
        self.first, self.end = segment
        self.backwards = common.reverse | (self.direction == 1)
        self.group = Group(self.batch, tiling.capacity, ts.worker(2), ts.workers(2))
        self.share: Count = ts.worker(0) if tiling.shared else 0
        self.shares: Count = ts.workers(0) if tiling.shared else 1
        self.replicated, self.tiles = tiling.shared and cell.coupled, ts.cdiv(cell.hidden, tiling.tile_units)
        self.ahead = _STEPS_AHEAD if tiling.capacity == 1 else 0  # a batch's product lasts long enough by itself
        self.first_tile, self.end_tile = self._evenly(self.tiles)
        # Loaded ahead of every loop, a matrix that the cell transposes is transposed once.
        for name, shape in cell.params.items():
            if cell.coupled and len(shape) == 2 and not tiling.brief:
                self.hoisted[name] = self.load_extra(name, Place((0, 0), 0, self.direction, None)).astype(dtype)

    def once(self) -> AbstractContextManager[None]:
        return ts.when(self.share == 0) if self.replicated else nullcontext()

    def scratch(self, rows: int, width: int, dtype: ts.DType | None = None) -> ts.Tensor:
        return padded_scratch(rows, width, dtype or self.dtype)

    def load_states(self, given: Sequence[ts.Tensor | None]) -> None:
        """Makes the worker's own copy of each state of its sequences."""
        self.states = [self.scratch(self.tiling.capacity, width) for width in self.widths]
        for rows in self.each_row(0, self.group.count):
            for state, source, width in zip(self.states, given, self.widths, strict=True):
                own = self.direction, self.group.sequences(rows), whole(width)
                state[rows, whole(width)] = 0 if source is None else source[own]

    def store_rows(self, source: ts.Tensor, target: ts.Tensor | None, width: int) -> None:
        """From the worker's scratch to [directions, batch, width]."""
        if target is not None:
            for rows in self.each_row(0, self.group.count):
                for units in self.own_units():
                    part = units or whole(width)
                    target[self.direction, self.group.sequences(rows), part] = source[rows, part]

    def reset_states(self, step: ts.Tile, live: Count) -> None:
        if self.extras.reset is not None:
            for rows in self.each_row(0, live):
                own = [state[rows, whole(width)] for state, width in zip(self.states, self.widths, strict=True)]
                for state, value in zip(
                    self.states, after_reset(self.resets(self.place(step, rows)), own), strict=True
                ):
                    state[rows, whole(value.shape[1])] = value

    def half_of(self, exchange: ts.Tensor, iteration: ts.Tile) -> ts.Tensor:
        """An exchange buffer has two halves, used alternately, so that one barrier an iteration is enough."""
        return exchange.at(self.direction, ts.worker(2), iteration & 1)

    def step_at(self, iteration: ts.Tile) -> ts.Tile:
        return ts.where(self.backwards, self.batch.steps - 1 - iteration, iteration)

    def place(self, step: ts.Tile, rows: ts.Span, units: ts.Span | None = None) -> Place:
        return Place(self.group.at(step, rows), self.group.sequences(rows), self.direction, units, own_rows=rows)

    def in_segment(self, iteration: ts.Tile, rows: ts.Span) -> tuple[int, ts.Span]:
        """An index into a tensor that has only this launch's live rows."""
        assert self.starts is not None
        start = self.starts[self.direction, ts.worker(2), iteration - self.first]
        return 0, ts.span(start + rows.start, rows.size, rows.valid)

    def worth_prefetching(self, iteration: ts.Tile, width: int) -> Iterator[tuple[ts.Tile, ts.Span]]:
        """The step and each live row of an iteration, if the launch has it, and if it repays the bookkeeping."""
        fewest = 1 if self.tiling.capacity == 1 else ts.cdiv(_WORTH_PREFETCHING, width)
        if fewest <= ts.cdiv(self.tiling.capacity, 2) and not self.replicated:
            with ts.when((self.first <= iteration) & (iteration < self.end)):
                step = self.step_at(iteration)
                live = self.group.live(step)
                for rows in self.each_row(0, ts.where(live >= fewest, live, 0)):
                    yield step, rows

    def prefetch(self, iteration: ts.Tile, results: Results[ts.Tensor], tape: Tape[ts.Tensor] | None) -> None:
        """The tape and y are in no cache, or in another core's. They arrive meanwhile, and the cell need not wait."""
        taped = 0 if tape is None else tape_width(self.cell, tape.fed is not None)
        for step, rows in self.worth_prefetching(iteration, taped + self.cell.output):
            if tape is not None:
                self.prefetch_own(tape.x[0], self.group.at(step, rows), taped)
            for name, tensor in results.by_step(self.cell):
                self.prefetch_own(tensor, self.group.at(step, rows), self.cell.widths[name])

    def prefetch_own(self, tensor: ts.Tensor, row: tuple[Index, Index], width: int) -> None:
        """This worker's units of the parts that lie side by side in a row of [steps, batch, directions, width]."""
        if not self.tiling.shared:
            return tensor.prefetch((*row, self.direction, whole(width)))
        hidden, size = self.cell.hidden, self.tiling.tile_units
        for start in ts.range(0, width, hidden):
            own = ts.span(start + self.first_tile * size, hidden, (self.end_tile - self.first_tile) * size)
            tensor.prefetch((*row, self.direction, own))

    def each_row(self, start: Count, stop: Count, size: int = 1) -> Iterator[ts.Span]:
        """Of the worker's scratch, up to `size` at a time."""
        for first in ts.range(start, stop, size):
            yield ts.span(first, size, 1 if size == 1 else stop - first)

    def _evenly(self, count: int) -> tuple[Count, Count]:
        return self.share * count // self.shares, (self.share + 1) * count // self.shares

    def _own_parts(self, size: int, count: int, iteration: ts.Tile | None) -> Iterator[ts.Tile]:
        """This worker's share of `count` parts of `size` units each."""
        first, end = self._evenly(count)
        if self.tiling.shared and not self.replicated:
            per_tile = self.tiling.tile_units // size
            first, end = self.first_tile * per_tile, ts.minimum(self.end_tile * per_tile, count)
        for i in ts.range(first, end):
            if iteration is None or not self.tiling.alternate:
                yield i
            else:
                yield ts.where((iteration & 1) == 1, first + end - 1 - i, i)

    def own_blocks(self, iteration: ts.Tile | None = None) -> Iterator[ts.Tile]:
        return self._own_parts(self.tiling.units, ts.cdiv(self.cell.hidden, self.tiling.units), iteration)

    def own_panels(self, total: int, iteration: ts.Tile | None = None) -> Iterator[tuple[Count, ts.Span]]:
        """The number and span of this worker's tiles of `total` units: whole ones, and then the rest."""
        size = self.tiling.tile_units
        count, rest = divmod(total, size)
        if count:
            for number in self._own_parts(size, count, iteration):
                yield number, ts.span(number * size, size, size)
        if rest:
            with ts.when(self.end_tile == self.tiles):
                yield count, ts.span(count * size, rest, rest)

    def own_units(self) -> Iterator[ts.Span | None]:
        """For each application of the cell."""
        if self.cell.coupled:
            yield None
            return
        for _, units in self.own_panels(self.cell.hidden):
            yield units


def padded_width(width: int) -> int:
    return (ts.cdiv(width, PADDING) | 1) * PADDING


def padded_scratch(rows: int, width: int, dtype: ts.DType) -> ts.Tensor:
    return ts.scratch((rows, padded_width(width)), dtype)


def whole(width: int) -> ts.Span:
    return ts.span(0, width, width)
