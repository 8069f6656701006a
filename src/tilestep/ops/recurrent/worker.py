"""What the forward and backward kernels have in common: one worker's share of a layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType
from tilestep.ops.recurrent.definition import Dimension
from tilestep.ops.recurrent.rows import Group, Rows
from tilestep.ops.recurrent.schedule import Layout

PADDING = 16  # after each row of scratch, so that rows do not all fall in the same cache sets


class Extras(NamedTuple):
    """The optional inputs of a layer."""

    mask: Any = None  # [steps, batch, 1 or hidden], true where the step is taken
    reset: Any = None  # [steps, batch], true where the state is zeroed before the step
    keep: Any = None  # [directions, batch, output], the factors of recurrent dropout
    step_inputs: Any = None  # by name, [steps, batch, width]
    sequence_inputs: Any = None  # by name, [batch, width]


class Units(NamedTuple):
    """The hidden units of one application of the cell."""

    first: Any
    width: int


class Worker:
    """The grid is (shares of the hidden units, groups of sequences, directions).

    If the cell couples its units, only the products are shared: the cell is *replicated* in every share.
    """

    def __init__(
        self, layout: Layout, rows: Rows, extras: Extras, params: dict[str, ts.Tensor], reverse: ts.Tile, dtype: DType
    ) -> None:
        self.layout, self.rows, self.extras, self.params, self.dtype = layout, rows, extras, params, dtype
        self.cell, self.sizes = layout.cell, layout.sizes
        self.traits, self.widths = self.cell.traits(self.sizes), self.cell.widths(self.sizes)
        self.coupled = self.traits.coupled
        turns: tuple[Any, Any] = rows.turns or (0, rows.steps)
        self.first_turn, self.end_turn = turns
        self.direction = ts.worker(2)
        self.backwards = reverse | (self.direction == 1)
        self.group = Group(rows, layout.capacity, ts.worker(1), ts.workers(1))
        self.tiles = ts.cdiv(self.sizes.hidden, layout.tile_units)
        lane, lanes = (ts.worker(0), ts.workers(0)) if layout.shared else (0, 1)
        self.lane, self.lanes, self.replicated = lane, lanes, layout.shared and self.coupled
        self.first_tile, self.end_tile = lane * self.tiles // lanes, (lane + 1) * self.tiles // lanes
        # Loaded ahead of every loop, a matrix that the cell transposes is transposed once.
        self._matrices = {
            name: params[name][self.direction].astype(dtype)
            for name, shape in self.cell.params.items()
            if self.coupled and len(shape) == 2 and not layout.brief
        }

    def scratch(self, rows: int, width: int) -> ts.Tensor:
        return ts.scratch((rows, (ts.cdiv(width, PADDING) | 1) * PADDING), self.dtype)

    def new_states(self, given: Sequence[ts.Tensor | None]) -> list[ts.Tensor]:
        """The worker's own copy of each state of its sequences."""
        states = [self.scratch(self.layout.capacity, width) for width in self.widths]
        for slots in self.each_slot(0, self.group.count):
            for state, source, width in zip(states, given, self.widths, strict=True):
                whole = ts.span(0, width, width)
                state[slots, whole] = (
                    0 if source is None else source[self.direction, self.group.sequences(slots), whole]
                )
        return states

    def once(self) -> AbstractContextManager[None]:
        """For stores that every replica would make."""
        return ts.when(self.lane == 0) if self.replicated else nullcontext()

    def mailbox(self, exchange: ts.Tensor, turn: ts.Tile) -> ts.Tensor:
        """Alternate turns use alternate halves, so that one barrier a turn is enough."""
        return exchange.at(self.direction, ts.worker(1), turn & 1)

    def store_states(self, states: Sequence[ts.Tensor], targets: Sequence[ts.Tensor]) -> None:
        for slots in self.each_slot(0, self.group.count):
            for units in self.own_units():
                for state, target, width in zip(states, targets, self.widths, strict=True):
                    part = self.columns(units, width)
                    target[self.direction, self.group.sequences(slots), part] = state[slots, part]

    def on_tape(self, tape: Any, turn: ts.Tile, slots: Any) -> tuple[Any, ...]:
        if tape.origin is None:
            return *self.group.at(self.step_at(turn), slots), self.direction
        return turn - tape.origin, self.group.sequences(slots), self.direction

    def step_at(self, turn: ts.Tile) -> ts.Tile:
        """The step that the forward pass takes at this turn."""
        return ts.where(self.backwards, self.rows.steps - 1 - turn, turn)

    def _walk(self, first: Any, end: Any, turn: Any) -> Iterator[ts.Tile]:
        for i in ts.range(first, end):
            yield i if turn is None or not self.layout.alternate else ts.where((turn & 1) == 1, first + end - 1 - i, i)

    def _share(self, size: int, count: int) -> tuple[Any, Any]:
        """This worker's range of `count` parts of `size` units each."""
        if not self.layout.shared:
            return 0, count
        if self.replicated:
            return self.lane * count // self.lanes, (self.lane + 1) * count // self.lanes
        per_tile = self.layout.tile_units // size
        return self.first_tile * per_tile, ts.minimum(self.end_tile * per_tile, count)

    def own_blocks(self, units: int, turn: Any = None) -> Iterator[ts.Tile]:
        """This worker's blocks of `units` hidden units."""
        return self._walk(*self._share(units, ts.cdiv(self.sizes.hidden, units)), turn)

    def own_panels(self, size: int, total: int, turn: Any = None) -> Iterator[tuple[Any, int]]:
        """The number and width of this worker's parts of `total` units: whole ones of `size`, then the rest."""
        whole, rest = divmod(total, size)
        if whole:
            for number in self._walk(*self._share(size, whole), turn):
                yield number, size
        if rest:
            with ts.when(self.end_tile == self.tiles):
                yield whole, rest

    def own_units(self) -> Iterator[Units]:
        if self.coupled:
            yield Units(0, self.sizes.hidden)
            return
        for number, width in self.own_panels(self.layout.tile_units, self.sizes.hidden):
            yield Units(number * self.layout.tile_units, width)

    def each_slot(self, start: Any, stop: Any, size: int = 1) -> Iterator[Any]:
        for first in ts.range(start, stop, size):
            yield self.group.slots(first, size, stop)

    def columns(self, units: Units, width: int) -> Any:
        """The part of an axis of `width` that goes with `units`."""
        if self.coupled or width != self.sizes.hidden:
            return ts.span(0, width, width)
        return ts.span(units.first, units.width, units.width)

    def declared(self, units: Units, dimension: Dimension) -> Any:
        return self.columns(units, self.sizes.of(dimension))

    def cell_extras(self, step: ts.Tile, slots: Any, units: Units) -> dict[str, ts.Tile]:
        """The cell's parameters and extra inputs, for these rows and units."""
        cell, group = self.cell, self.group
        tiles = dict(self._matrices)
        for name, shape in cell.params.items():
            if name not in tiles:
                tiles[name] = self.params[name][self.direction, ..., self.declared(units, shape[-1])]
        for name, width in cell.step_inputs.items():
            tiles[name] = self.extras.step_inputs[name][*group.at(step, slots), self.declared(units, width)]
        for name, width in cell.sequence_inputs.items():
            tiles[name] = self.extras.sequence_inputs[name][group.sequences(slots), self.declared(units, width)]
        return {name: tile.astype(self.dtype) for name, tile in tiles.items()}

    def taken(self, step: ts.Tile, slots: Any, units: Units) -> ts.Tile | None:
        """Where the mask lets this step happen."""
        mask = self.extras.mask
        return (
            None if mask is None else mask[*self.group.at(step, slots), self.columns(units, mask.static_size(2))] != 0
        )

    def resets(self, step: ts.Tile, live: Any) -> Iterator[Any]:
        """Each slot whose state is zeroed before this step."""
        if self.extras.reset is not None:
            for slots in self.each_slot(0, live):
                with ts.when(self.extras.reset[self.group.at(step, slots)].any()):
                    yield slots


def only_where(taken: ts.Tile | None, value: Any, otherwise: Any) -> Any:
    return value if taken is None else ts.where(taken, value, otherwise)
