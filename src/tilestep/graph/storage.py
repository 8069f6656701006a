"""Where values lie in memory. Layouts stay open to change until every kernel has been chosen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilestep.graph.index_map import IndexMap, Step, reshaped_strides
from tilestep.ir.symbols import recorded
from tilestep.ir.types import DType, Shape, dense_strides
from tilestep.runtime.program import Buffer, Program


@dataclass(eq=False)
class Storage:
    """The memory of one value: a buffer that exists already, part of another's, or a temporary of its own."""

    dtype: DType
    shape: Shape
    order: Sequence[int] = ()  # of a temporary's axes, the densest last
    buffer: Buffer | None = None
    home: Region | None = None
    flattens: Storage | None = None  # it is all of that one's memory, as a single axis
    is_settled: bool = False  # something depends on its present strides
    keeps_last_axis: bool = False  # dense, because what writes it cannot transpose

    @staticmethod
    def of(buffer: Buffer) -> Storage:
        return Storage(buffer.dtype, buffer.shape, buffer=buffer)

    @property
    def strides(self) -> Shape:
        if self.buffer:
            return self.buffer.strides
        if self.home:
            return self.home.strides
        strides = dense_strides(tuple([self.shape[axis] for axis in self.order]))
        return tuple([strides[self.order.index(axis)] for axis in range(len(self.shape))])

    @property
    def whole(self) -> Region:
        return Region(self, IndexMap.identity(self.shape))

    def settle(self) -> None:
        self.is_settled = True
        if self.home:
            self.home.storage.settle()

    def placed(self, program: Program) -> Buffer:
        if self.buffer is None:
            if self.home:
                self.buffer = self.home.placed(program)
            elif self.flattens:
                self.buffer = self.flattens.placed(program)._replace(shape=self.shape, strides=(1,))
            else:
                dense = program.temporary([self.shape[axis] for axis in self.order], self.dtype)
                self.buffer = dense._replace(shape=self.shape, strides=self.strides)
        return self.buffer


class Region(NamedTuple):
    """A view of a storage."""

    storage: Storage
    index: IndexMap  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        return self.index.shape

    @property
    def strides(self) -> Shape:
        return self.index.strided(self.storage.strides)[0]

    @property
    def is_constant(self) -> bool:
        """Or at least the same for many runs, so that rearranging it costs nothing."""
        buffer = (self.storage.flattens or self.storage).buffer
        return bool(buffer and (buffer.allocation.kind == "constant" or buffer.allocation.steady))

    def viewed(self, index: IndexMap) -> Region:
        return Region(self.storage, index.after(self.index))

    def placed(self, program: Program) -> Buffer:
        whole = self.storage.placed(program)
        strides, offset = self.index.strided(whole.strides)
        return whole._replace(shape=self.shape, strides=strides, offset=whole.offset + offset * whole.dtype.itemsize)

    def order(self, rank: int) -> list[int]:
        """Its first `rank` axes as they lie in memory, the densest last. Those it does not move along come first."""
        strides = self.strides
        return sorted(range(rank), key=lambda axis: -abs(recorded(strides[axis])) or -math.inf)

    def _temporary(self) -> IndexMap | None:
        """If this is all of a temporary, with the axes in any order: the map from that one's positions to its own."""
        storage = self.storage
        return None if storage.buffer or storage.home or storage.flattens else self.index.inverse(storage.shape)

    def rearrange(self, order: Sequence[int]) -> bool:
        """Lays its storage out so that its own axes have this order, if that is still open."""
        if self.storage.is_settled or not (back := self._temporary()):
            return False
        own = sorted(range(len(back.steps)), key=lambda axis: order.index(s.axis) if (s := back.steps[axis]) else -1)
        if self.storage.keeps_last_axis and own[-1] != len(own) - 1:
            return False
        self.storage.order = own
        return True

    def move_into(self, target: Region) -> bool:
        """Has whatever writes this region write `target` instead, so that no copy is needed; if that can be."""
        storage = self.storage
        if storage.flattens and _spans_alike(self, target):
            source, offset = storage.flattens, target.index.strided(target.storage.strides)[1]
            if source.whole._temporary():
                index = IndexMap.of(source.shape, [Step(0, stride) for stride in source.strides], (offset,))
                source.home = Region(_flat(target.storage), index)
                return True
        if not (back := self._temporary()):
            return False
        home = target.viewed(back)
        if storage.keeps_last_axis and home.strides[-1:] not in ((), (0,), (1,)):
            return False
        if storage.is_settled:
            if home.strides != storage.whole.strides:
                return False
            target.storage.settle()
        storage.home = home
        return True

    def reshaped(self, shape: Shape) -> Region | None:
        """The same memory in another shape, if its strides allow."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None:
            return None
        offset = self.index.strided(self.storage.strides)[1]
        return Region(
            _flat(self.storage), IndexMap.of(shape, [Step(0, n) if n != 0 else None for n in strides], (offset,))
        )


def _flat(storage: Storage) -> Storage:
    if storage.flattens:
        return storage
    storage.settle()
    return Storage(storage.dtype, (math.prod(storage.shape),), (0,), flattens=storage)


def _spans_alike(region: Region, target: Region) -> bool:
    """Whether a region of a flattened storage is all of it, laid out as the target is."""
    is_all = math.prod(region.shape) == region.storage.shape[0] and region.index.start[0] == 0
    return is_all and region.strides == target.strides
