"""What the forward and backward kernels have in common: one block's share of a layer."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Batch, Extras, N
from tilestep.ops.recurrent.core.step import Index, Place, Step, after_reset
from tilestep.ops.recurrent.cuda.schedule import Tiling

_AHEAD = 4


class Common(NamedTuple, Generic[A, N]):
    """The arguments that both kernels take."""

    w_hh: A | None  # [directions, gates, hidden, output]
    params: dict[str, A]  # each with a leading axis of directions
    batch: Batch[A, N]  # its segment holds the passes of this launch
    extras: Extras[A]
    reverse: N
    products: Sequence[A]  # if the blocks regroup, a [directions, batch, width] for each product
    first_group: N


class Iteration(NamedTuple):
    """The rows that have one step. An iteration before the first or after the last has none."""

    group: ts.Span  # an index into the batch, for all that the block multiplies
    group_at: tuple[Index, Index]  # the same, into steps and the batch
    own: Place  # those that it applies the cell to


def prefetched(tiles: Iterator[ts.Tile]) -> Iterator[ts.Tile]:
    """Loads a few tiles ahead of the one in use, so that their waits for L2 overlap."""
    queue = deque(itertools.islice(tiles, _AHEAD))
    while queue:
        yield queue.popleft()
        queue.extend(itertools.islice(tiles, 1))


class Block(Step):
    """The grid is (shares of the units, groups of sequences, directions). States stay in registers."""

    def __init__(
        self, cell: SizedCell, tiling: Tiling, common: Common[ts.Tensor, ts.Tile], storage: ts.DType, width: int
    ) -> None:
        """`width` is that of the hidden product."""
        super().__init__(cell, common.params, common.extras, ts.arithmetic_type(storage))
        self.tiling, self.common, self.batch, self.storage = tiling, common, common.batch, storage
        self.direction, self.group = ts.worker(2), common.first_group + ts.worker(1)
        self.share = ts.worker(0) if tiling.shares > 1 else 0
        start = self.share * tiling.units
        self.units = ts.span(start, tiling.units, width - start if width % tiling.units else tiling.units)
        self._first = self.group * tiling.rows
        self._height = ts.cdiv(tiling.rows, tiling.shares) if tiling.regroups else tiling.rows
        self._offset = self.share * self._height if tiling.regroups else 0
        own = self._spans(0, self.batch.size)[1]
        self.home = Place((0, own), own, self.direction, None if cell.coupled else self.units)
        """The block's own rows and units, at no particular step."""
        self._lengths = None if self.batch.lengths is None else self.batch.lengths[own][:, None]
        self._keep = None if self.extras.keep is None else self._of_sequences(self.extras.keep, cell.output)
        self.hoisted = {name: self.load_extra(name, self.home) for name in (*cell.params, *cell.sequence_inputs)}

    @property
    def w_hh(self) -> ts.Tensor:
        assert self.common.w_hh is not None
        return self.common.w_hh

    def keep(self, place: Place) -> ts.Tile | None:
        return self._keep

    def confined(self, place: Place, tile: ts.Tile) -> ts.Tile:
        assert isinstance(place.sequences, ts.Span)
        return tile.with_valid(place.sequences.valid, None)

    def _spans(self, origin: int | ts.Tile, count: ts.Tile) -> tuple[ts.Span, ts.Span]:
        """The group's rows and this block's own, of the `count` that begin at `origin`."""
        start, count = origin + self._first, ts.minimum(count - self._first, self.tiling.rows)
        return ts.span(start, self.tiling.rows, count), ts.span(
            start + self._offset, self._height, count - self._offset
        )

    def at(self, iteration: ts.Tile) -> Iteration:
        batch, inside = self.batch, ts.clip(iteration, 0, self.batch.steps - 1)
        step = ts.where(self.common.reverse | (self.direction == 1), batch.steps - 1 - inside, inside)
        origin = 0 if batch.offsets is None else batch.offsets[step]
        count = ts.where(
            iteration == inside, batch.size if batch.offsets is None else batch.offsets[step + 1] - origin, 0
        )
        (group_at, own_at), (group, own) = self._spans(origin, count), self._spans(0, count)
        leading, live = step if batch.offsets is None else 0, None if self._lengths is None else step < self._lengths
        return Iteration(
            group, (leading, group_at), self.home._replace(step=(leading, own_at), sequences=own, live=live)
        )

    def _of_sequences(self, tensor: ts.Tensor | None, width: int) -> ts.Tile:
        """From [directions, batch, width], with zeros past the edges."""
        part = self.home.columns(width)
        if tensor is None:
            return ts.zeros((self._height, part.size), self.dtype)
        return tensor[self.direction, self.home.sequences, part].astype(self.dtype).filled(0)

    def load_states(self, given: Sequence[ts.Tensor | None]) -> None:
        self.states = [ts.var(self._of_sequences(*pair)) for pair in zip(given, self.widths, strict=True)]

    def set_states(self, values: Sequence[ts.Tile]) -> None:
        for state, value in zip(self.states, values, strict=True):
            state.set(value)

    def store_states(self, targets: Sequence[ts.Tensor | None]) -> None:
        for state, target, width in zip(self.states, targets, self.widths, strict=True):
            if target is not None:
                target[self.direction, self.home.sequences, self.home.columns(width)] = state

    def reset_states(self, now: Iteration) -> None:
        if self.extras.reset is not None:
            self.set_states(after_reset(self.resets(now.own), self.states))

    def slices(self, depth: int) -> list[ts.Span]:
        """Of the inner axis of the product."""
        return [ts.span(start, self.tiling.depth, depth - start) for start in range(0, depth, self.tiling.depth)]

    def each_slice(self, depth: int) -> Iterator[ts.Span]:
        """The same in a loop. Its bound is hidden in a tensor's shape, or LLVM would unroll it all and then spill."""
        size = self.tiling.depth
        for start in ts.range(0, ts.minimum(depth, self.w_hh.shape[2] * self.w_hh.shape[3]), size):
            yield ts.span(start, size, depth - start if depth % size else size)

    def meet(self) -> None:
        if self.tiling.meets:
            ts.barrier(axis=0)

    def regrouped(self, now: Iteration, products: list[ts.Tile], width: int) -> list[ts.Tile]:
        """From the block's columns of the group's rows to what the cell takes."""
        if not self.tiling.regroups:
            return products
        for tensor, product in zip(self.common.products, products, strict=True):
            tensor[self.direction, now.group, self.units] = product
        self.meet()
        return [tensor[self.direction, now.own.sequences, now.own.columns(width)] for tensor in self.common.products]
