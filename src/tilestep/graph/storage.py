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

_DEEPEST_NESTING = 32  # then a value is copied, so that finding a home takes constant time and little stack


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
    nesting: int = 0  # the longest chain of storages that have their homes in this one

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
    def root(self) -> Storage:
        """The one that it flattens, or else itself."""
        return self.flattens or self

    @property
    def is_temporary(self) -> bool:
        return not (self.buffer or self.home or self.flattens)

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
    def offset(self) -> int:
        """In elements, from the start of its storage."""
        return self.index.strided(self.storage.strides)[1]

    @property
    def is_constant(self) -> bool:
        """Or at least the same for many runs, so that rearranging it costs nothing."""
        buffer = self.storage.root.buffer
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

    def rearrange(self, order: Sequence[int]) -> bool:
        """Lays its storage out so that its own axes have this order, if it is all of that and the order is open."""
        storage = self.storage
        if storage.is_settled or not storage.is_temporary or not (back := self.index.inverse(storage.shape)):
            return False
        own = sorted(range(len(back.steps)), key=lambda axis: order.index(s.axis) if (s := back.steps[axis]) else -1)
        if storage.keeps_last_axis and own[-1] != len(own) - 1:
            return False
        storage.order = own
        return True

    def move_into(self, target: Region) -> bool:
        """Has whatever writes this region write `target` instead, so that no copy is needed; if that can be."""
        storage = self.storage.root
        if not storage.is_temporary or storage.nesting >= _DEEPEST_NESTING:
            return False
        storage.home = self._flat_home(target) if self.storage.flattens else self._home(target)
        if storage.home:
            target.storage.nesting = max(target.storage.nesting, storage.nesting + 1)
        return storage.home is not None

    def _home(self, target: Region) -> Region | None:
        storage = self.storage
        if not (back := self.index.inverse(storage.shape)):
            return None
        home = target.viewed(back)
        if storage.keeps_last_axis and home.strides[-1:] not in ((), (0,), (1,)):
            return None
        if storage.is_settled:
            if home.strides != storage.whole.strides:
                return None
            target.storage.settle()
        return home

    def _flat_home(self, target: Region) -> Region | None:
        """A region of a flattened storage must be all of it, and laid out as the target is."""
        source = self.storage.root
        is_all = math.prod(self.shape) == self.storage.shape[0] and self.index.start[0] == 0
        if not is_all or self.strides != target.strides:
            return None
        steps = [Step(0, stride) for stride in source.strides]
        return Region(_flat(target.storage), IndexMap.of(source.shape, steps, (target.offset,)))

    def reshaped(self, shape: Shape) -> Region | None:
        """The same memory in another shape, if its strides allow."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None:
            return None
        steps = [Step(0, stride) if stride != 0 else None for stride in strides]
        return Region(_flat(self.storage), IndexMap.of(shape, steps, (self.offset,)))


def _flat(storage: Storage) -> Storage:
    if storage.flattens:
        return storage
    storage.settle()
    return Storage(storage.dtype, (math.prod(storage.shape),), (0,), flattens=storage)
