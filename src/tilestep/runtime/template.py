"""A program as the table that native code runs, with gaps for addresses and for sizes that are symbols."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilestep.ir.symbols import Replay
from tilestep.ir.types import DType
from tilestep.runtime.arrays import Array
from tilestep.runtime.compiled import Compiled, Failure
from tilestep.runtime.native import layout
from tilestep.runtime.native.layout import STATUS_BITS, Table
from tilestep.runtime.program import Allocation, Buffer
from tilestep.runtime.threads import RUNTIME


class Gaps(NamedTuple):
    """Word `places[i]` of the table gets item `sources[i]` of some list added to it. One word may be in two lists."""

    places: list[int]
    sources: list[int]


class Launches(NamedTuple):
    """What is said of each launch."""

    kernels: list[str]
    labels: list[str | None]
    failures: list[list[Failure]]

    def __call__(self, outcome: int) -> Exception:
        """The error for a launch's number and status, as native code packs them."""
        in_bundle, status = divmod(outcome & 0xFFFFFFFF, 1 << STATUS_BITS)
        number = (outcome >> 32) + in_bundle
        kind, args = self.failures[number][status - 1]
        error = kind(*args)
        if self.labels[number]:
            error.add_note(f"This happened in {self.labels[number]}.")
        return error


class Filled(np.ndarray[Any, Any]):
    """A table that is ready to run, or a recipe for one."""

    template: Template  # keeps alive what the addresses point to


@dataclass(eq=False)
class Template:
    words: Array
    replay: Replay
    sizes: Gaps  # from the slots of the replay
    kernels: list[Compiled | None]  # None runs a bundle of others
    kernel_gaps: Gaps
    constants: list[Array]
    constant_gaps: Gaps
    arrays: list[tuple[str, DType]]  # the inputs, then the outputs
    launches: Launches
    notes: list[str]

    def __post_init__(self) -> None:
        self._records: list[tuple[int, int, DType, Allocation]] = []  # of each array: where its shape starts, its rank
        self.linked = linked = self.words.copy()
        kernels = [kernel.address if kernel else RUNTIME.bundle() for kernel in self.kernels]
        _fill(linked, self.kernel_gaps, kernels)
        _fill(linked, self.constant_gaps, [array.ctypes.data for array in self.constants])
        linked[Table.TEAM], linked[Table.EXPLAIN] = RUNTIME.team_address, id(self.launches)
        at = int(Table.SIZE)
        for position, (name, dtype) in enumerate(self.arrays):
            linked[at + layout.Array.DTYPE] = id(dtype)
            is_written, rank = bool(linked[at + layout.Array.WRITTEN]), int(linked[at + layout.Array.RANK])
            allocation = Allocation("input" if position < linked[Table.INPUTS] else "output", name, is_written)
            self._records.append((at + layout.Array.SIZE, rank, dtype, allocation))
            at += layout.Array.SIZE + 2 * rank
        self._size_places = np.array(self.sizes.places, np.intp)

    def table(self, slots: Sequence[int]) -> Filled:
        words = self.linked.copy()
        words[self._size_places] += np.array([slots[source] for source in self.sizes.sources], np.int64)
        table = words.view(Filled)
        table.template = self
        return table

    def buffers(self, table: Array) -> list[Buffer]:
        """The inputs and outputs that a table was made for."""
        words, buffers = table[: table[Table.FIRST_STEP]].tolist(), []
        for at, rank, dtype, allocation in self._records:
            strides = [stride // dtype.itemsize for stride in words[at + rank : at + 2 * rank]]
            buffers.append(Buffer(allocation, dtype, tuple(words[at : at + rank]), tuple(strides)))
        return buffers


def _fill(words: Array, gaps: Gaps, values: Sequence[int]) -> None:
    if gaps.places:
        words[gaps.places] += np.array([values[source] for source in gaps.sources], np.int64)
