"""What the forward and backward kernels have in common: one block's share of a layer."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType, arithmetic_type
from tilestep.language.tile import clamped
from tilestep.ops.recurrent.gpu.schedule import Layout
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.worker import Extras

_AHEAD = 4


class Shared(NamedTuple):
    """The arguments that both kernels take."""

    w_hh: Any  # [directions, gates, hidden, output], or None
    params: Any  # by name, each with a leading axis of directions
    rows: Rows  # `turns` are the passes of this launch
    extras: Extras
    reverse: Any
    trade: Any  # if the layout regroups, a [directions, batch, width] for each product
    first_group: Any = 0


class Turn(NamedTuple):
    """The rows that have one step. A turn before the first or after the last has none."""

    group: Any  # an index into the batch, for all that the block multiplies
    own: Any  # and for those that it applies the cell to
    group_at: tuple[Any, Any]  # the same two, into steps and the batch
    own_at: tuple[Any, Any]
    live: ts.Tile | None  # of padded rows, those whose sequence has not ended


def conjunction(a: ts.Tile | None, b: ts.Tile | None) -> ts.Tile | None:
    return a if b is None else b if a is None else a & b


def prefetched(tiles: Iterator[ts.Tile]) -> Iterator[ts.Tile]:
    """Loads a few tiles ahead of the one in use, so that their waits for L2 overlap."""
    queue = deque(itertools.islice(tiles, _AHEAD))
    while queue:
        yield queue.popleft()
        queue.extend(itertools.islice(tiles, 1))


class Block:
    """The grid is (shares of the units, groups of sequences, directions). States stay in registers."""

    def __init__(self, layout: Layout, shared: Shared, storage: DType, width: int) -> None:
        """`width` is that of the hidden product."""
        self.layout, self.shared, self.rows, self.extras = layout, shared, shared.rows, shared.extras
        self.cell, self.sizes, self.storage, self.dtype = layout.cell, layout.sizes, storage, arithmetic_type(storage)
        self.traits, self.widths = self.cell.traits(self.sizes), self.cell.widths(self.sizes)
        self.direction, self.group = ts.worker(2), shared.first_group + ts.worker(1)
        self.share = ts.worker(0) if layout.shares > 1 else 0
        start = self.share * layout.units
        self.units = ts.span(start, layout.units, width - start if width % layout.units else layout.units)
        self._first = self.group * layout.rows
        self._height = ts.cdiv(layout.rows, layout.shares) if layout.regroups else layout.rows
        self._offset = self.share * self._height if layout.regroups else 0
        self.own = self._spans(0, self.rows.batch)[1]
        self._lengths = None if self.rows.lengths is None else self.rows.lengths[self.own][:, None]
        self.keep = None if self.extras.keep is None else self.of_sequences(self.extras.keep, self.sizes.output)
        self._fixed = {
            name: shared.params[name][self.direction, *self._rows_of(shape), self.columns(shape[-1])]
            for name, shape in self.cell.params.items()
        }
        for name, size in self.cell.sequence_inputs.items():
            self._fixed[name] = self.extras.sequence_inputs[name][self.own, self.columns(size)]

    def _rows_of(self, shape: Sequence[Any]) -> list[Any]:
        return [ts.span(0, size, size) for size in map(self.sizes.of, shape[:-1])]

    def _spans(self, origin: Any, count: Any) -> tuple[Any, Any]:
        """The group's rows and this block's own, of the `count` that begin at `origin`."""
        start, count = origin + self._first, ts.minimum(count - self._first, self.layout.rows)
        return ts.span(start, self.layout.rows, count), ts.span(
            start + self._offset, self._height, count - self._offset
        )

    def columns(self, dimension: Any) -> Any:
        """This block's part of an axis of a tile of the cell."""
        width = self.sizes.of(dimension)
        return ts.span(0, width, width) if self.traits.coupled or width != self.sizes.hidden else self.units

    def at(self, turn: ts.Tile) -> Turn:
        rows, inside = self.rows, ts.clip(turn, 0, self.rows.steps - 1)
        step = ts.where(self.shared.reverse | (self.direction == 1), rows.steps - 1 - inside, inside)
        origin = 0 if rows.offsets is None else rows.offsets[step]
        count = ts.where(turn == inside, rows.batch if rows.offsets is None else rows.offsets[step + 1] - origin, 0)
        (group, own), leading = self._spans(origin, count), step if rows.offsets is None else 0
        live = None if self._lengths is None else step < self._lengths
        return Turn(*self._spans(0, count), (leading, group), (leading, own), live)

    def of_sequences(self, tensor: ts.Tensor | None, width: int) -> ts.Tile:
        """From [directions, batch, width], with zeros past the edges."""
        part = self.columns(width)
        if tensor is None:
            return ts.zeros((self._height, part.size), self.dtype)
        return tensor[self.direction, self.own, part].astype(self.dtype).filled(0)

    def store_states(self, states: Sequence[ts.Tile], targets: Sequence[ts.Tensor | None]) -> None:
        for state, target, width in zip(states, targets, self.widths, strict=True):
            if target is not None:
                target[self.direction, self.own, self.columns(width)] = state

    def cell_extras(self, now: Turn) -> dict[str, ts.Tile]:
        inputs = self.cell.step_inputs.items()
        tiles = {name: self.extras.step_inputs[name][*now.own_at, self.columns(size)] for name, size in inputs}
        return {name: tile.astype(self.dtype) for name, tile in (self._fixed | tiles).items()}

    def taken(self, now: Turn) -> ts.Tile | None:
        """Where the step happens."""
        mask = self.extras.mask
        if mask is None:
            return now.live
        part = ts.span(0, 1, 1) if mask.static_size(2) == 1 else self.columns("H")
        return conjunction(now.live, mask[*now.own_at, part] != 0)

    def apply_reset(self, now: Turn, states: Sequence[ts.Var]) -> None:
        if self.extras.reset is not None:
            cleared = conjunction(now.live, self.extras.reset[now.own_at][:, None] != 0)
            for state in states:
                state.set(ts.where(cleared, 0, state))

    def slices(self, depth: int) -> list[Any]:
        """Of the inner axis of the product."""
        return [ts.span(start, self.layout.depth, depth - start) for start in range(0, depth, self.layout.depth)]

    def each_slice(self, depth: int) -> Iterator[Any]:
        """The same in a loop. Its bound is hidden in a tensor's shape, or LLVM would unroll it all and then spill."""
        size = self.layout.depth
        for start in ts.range(0, ts.minimum(depth, self.shared.w_hh.shape[2] * self.shared.w_hh.shape[3]), size):
            yield ts.span(start, size, depth - start if depth % size else size)

    def meet(self) -> None:
        if self.layout.meets:
            ts.barrier(axis=0)

    def regrouped(self, now: Turn, products: list[ts.Tile], width: int) -> list[ts.Tile]:
        """From the block's columns of the group's rows to what the cell takes."""
        if not self.layout.regroups:
            return products
        for tensor, product in zip(self.shared.trade, products, strict=True):
            tensor[self.direction, now.group, self.units] = product
        self.meet()
        return [tensor[self.direction, now.own, self.columns(width)] for tensor in self.shared.trade]

    def only_in(self, now: Turn, tile: ts.Tile) -> ts.Tile:
        """`tile`, valid only in the rows that have this turn."""
        return ts.Tile(tile.value, (clamped(now.own.valid, now.own.size), tile.extents[1]))
