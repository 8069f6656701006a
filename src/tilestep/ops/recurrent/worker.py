"""What the forward and backward kernels have in common: one worker's share of a layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType
from tilestep.ops.recurrent.cell import Dimension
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
    count: int


class Worker:
    """The grid is (shares of the hidden units, groups of sequences, directions)."""

    def __init__(
        self, layout: Layout, rows: Rows, extras: Extras, params: dict[str, ts.Tensor], reverse: ts.Tile, dtype: DType
    ) -> None:
        self.layout, self.rows, self.extras, self.params, self.dtype = layout, rows, extras, params, dtype
        self.cell, self.sizes = layout.cell, layout.sizes
        self.coupled = self.cell.traits(self.sizes).coupled
        self.direction = ts.worker(2)
        self.backwards = reverse | (self.direction == 1)
        self.group = Group(rows, layout.capacity, ts.worker(1), ts.workers(1))
        self.tiles = ts.cdiv(self.sizes.hidden, layout.tile_units)
        lane, lanes = (ts.worker(0), ts.workers(0)) if layout.shared else (0, 1)
        self.first_tile, self.end_tile = lane * self.tiles // lanes, (lane + 1) * self.tiles // lanes
        # Loaded ahead of every loop, a matrix that the cell transposes is transposed once.
        self._matrices = {
            name: params[name][self.direction].astype(dtype)
            for name, shape in self.cell.params.items()
            if self.coupled and len(shape) == 2 and not layout.brief
        }

    def step_at(self, turn: ts.Tile) -> ts.Tile:
        """The step that the forward pass takes at this turn."""
        return ts.where(self.backwards, self.rows.steps - 1 - turn, turn)

    def own_blocks(self, units: int, turn: Any = None) -> Iterator[ts.Tile]:
        """This worker's blocks of `units` hidden units."""
        per_tile, blocks = self.layout.tile_units // units, ts.cdiv(self.sizes.hidden, units)
        first, end = (
            (self.first_tile * per_tile, ts.minimum(self.end_tile * per_tile, blocks))
            if self.layout.shared
            else (0, blocks)
        )
        for block in ts.range(first, end):
            yield (
                block
                if turn is None or not self.layout.alternate
                else ts.where((turn & 1) == 1, first + end - 1 - block, block)
            )

    def own_units(self) -> Iterator[Units]:
        size = self.layout.tile_units
        whole, rest = divmod(self.sizes.hidden, size)
        if whole:
            for tile in ts.range(self.first_tile, ts.minimum(self.end_tile, whole)):
                yield Units(tile * size, size)
        if rest:
            with ts.when(self.end_tile == self.tiles):
                yield Units(whole * size, rest)

    def each_slot(self, start: Any, stop: Any, size: int = 1) -> Iterator[Any]:
        for first in ts.range(start, stop, size):
            yield self.group.slots(first, size, stop)

    def columns(self, units: Units, width: int) -> Any:
        """The part of an axis of `width` that goes with `units`."""
        if self.coupled or width != self.sizes.hidden:
            return ts.span(0, width, width)
        return ts.span(units.first, units.count, units.count)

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
