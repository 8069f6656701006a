"""A program of dense statements that will become a single kernel, with its loops inside it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ops.dense import add_copy
from tilestep.ops.dense.nest import Arguments, Nest
from tilestep.ops.dense.statement import Load, buffers_of
from tilestep.runtime.program import Allocation, Buffer, Launchable, Program
from tilestep.runtime.sizes import is_same, is_zero, recorded

_SECONDS_PER_CALL, _SECONDS_PER_BARRIER = 2e-9, 1e-6
_SHORTEST_STREAM = 1024  # bytes in a pass; the CPU foresees shorter ones itself


@dataclass(eq=False)
class Condition:
    flag: Buffer  # one bool, which nothing under the condition writes
    holds: bool


@dataclass(eq=False)
class Call:
    kernel: Launchable
    arguments: Arguments
    constants: Mapping[str, Any]
    seconds: float
    condition: Condition | None = None

    @property
    def nest(self) -> Nest:
        nest: Nest = self.constants["nest"]
        return nest

    @property
    def weight_bytes(self) -> int:
        """Of a product's packed operand."""
        depth = self.constants.get("depth")
        if not depth or not depth.is_packed:
            return 0
        panels = self.arguments.tensors[self.nest.terms[depth.term].vectors]
        return recorded(panels.size) * panels.dtype.itemsize

    @property
    def calls(self) -> Iterator[Call]:
        yield self


@dataclass(eq=False)
class Repeat:
    """A loop over one index or several. It ends early, after a pass, if `stop` is a buffer that then holds true."""

    counts: ts.Shape
    items: list[Call | Repeat] = field(default_factory=list)
    stop: Buffer | None = None
    streams: Sequence[Buffer] = ()  # each pass's part of the arrays that it runs along
    condition: Condition | None = None

    @property
    def calls(self) -> Iterator[Call]:
        for item in self.items:
            yield from item.calls

    @property
    def loops(self) -> Iterator[Repeat]:
        yield self
        for item in self.items:
            yield from item.loops if isinstance(item, Repeat) else ()


class Origin(NamedTuple):
    """What a buffer stands for: a part of `buffer`, whose leading axes are indexed by these loops' passes."""

    buffer: Buffer
    indices: tuple[tuple[Repeat, int], ...] = ()


@dataclass(eq=False)
class Inlined(Program):
    """With one thread, workers divide the passes of the outermost loop, and each has temporaries of its own.

    With more, they divide each large statement, and share the temporaries.
    """

    outermost: Repeat = field(default_factory=lambda: Repeat(()))
    own: set[Allocation] = field(default_factory=set)  # its temporaries
    _open: list[Repeat] = field(default_factory=list)
    _origins: dict[Allocation, Origin] = field(default_factory=dict)

    @property
    def _current(self) -> Repeat:
        return self._open[-1] if self._open else self.outermost

    def temporary(self, shape: Sequence[int], dtype: Any) -> Buffer:
        buffer = super().temporary(shape, dtype)
        self.own.add(buffer.allocation)
        return buffer

    def launch(  # type: ignore[override]
        self,
        kernel: Launchable,
        grid: Any,
        arguments: Arguments,
        *,
        constants: Mapping[str, Any],
        seconds: float,
        label: str | None = None,
    ) -> None:
        self._current.items.append(Call(kernel, arguments, constants, seconds))

    @contextmanager
    def repeating(self, loop: Repeat) -> Iterator[None]:
        self._current.items.append(loop)
        self._open.append(loop)
        yield
        self._open.pop()

    @contextmanager
    def only_if(self, condition: Condition | None) -> Iterator[None]:
        items, earlier = self._current.items, set(self._current.items)
        yield
        for item in set(items) - earlier:
            item.condition = condition

    def each(self, buffer: Buffer, loop: Repeat, steady: bool = False) -> Buffer:
        """In each pass of the loop, the part of `buffer` at that pass's indices."""
        rank, allocation = len(loop.counts), Allocation("input", steady=steady)
        moving = [axis for axis in range(rank) if not is_zero(buffer.strides[axis])]
        self._origins[allocation] = Origin(buffer.transpose(*moving), tuple([(loop, axis) for axis in moving]))
        return Buffer(allocation, buffer.dtype, buffer.shape[rank:], buffer.strides[rank:])

    def origin(self, buffer: Buffer) -> Origin:
        indices: tuple[tuple[Repeat, int], ...] = ()
        while origin := self._origins.get(buffer.allocation):
            below, indices = origin.buffer, (*origin.indices, *indices)
            scale = below.dtype.itemsize, buffer.dtype.itemsize  # a product of narrow integers reads words
            strides = [stride if scale[0] == scale[1] else stride * scale[0] // scale[1] for stride in below.strides]
            shape, offset = (*below.shape, *buffer.shape), below.offset + buffer.offset
            buffer = Buffer(below.allocation, buffer.dtype, shape, (*strides, *buffer.strides), offset)
        return Origin(buffer, indices)

    def memory(self, buffer: Buffer) -> Allocation:
        allocation = buffer.allocation
        while origin := self._origins.get(allocation):
            allocation = origin.buffer.allocation
        return allocation

    def is_same(self, a: Buffer, b: Buffer) -> bool:
        """Whether the two start at one address in every pass."""
        (a, these), (b, those) = self.origin(a), self.origin(b)
        numbers = [[x.offset, *x.strides[: len(these)]] for x in (a, b)]
        return a.allocation is b.allocation and these == those and all(map(is_same, *numbers))

    def _reads(self, item: Call | Repeat) -> set[Allocation]:
        read = [buffer for call in item.calls for buffer in ts.leaves(call.arguments.tensors)]
        inside = [each for loop in item.loops for each in loop.items] if isinstance(item, Repeat) else []
        return {self.memory(buffer) for buffer in (*read, *[each.condition.flag for each in inside if each.condition])}

    def _writes(self, item: Call | Repeat) -> set[Allocation]:
        return {self.memory(call.arguments.out) for call in item.calls}

    def carry_over(self, new: Buffer, old: Buffer) -> None:
        """Ends a pass by replacing `old`, in place if that can be. `new` is a whole temporary, and both are dense."""
        items = self._current.items
        writers = [item for item in items if new.allocation in self._writes(item)]
        if len(writers) == 1 and isinstance(writer := writers[0], Call) and self._may_overwrite(writer, old):
            # Whatever else needs the old value goes first, which it can unless it needs the new one too.
            at, before, after = items.index(writer), list[Call | Repeat](), list[Call | Repeat]([writer])
            read, written = self._reads(writer), self._writes(writer)
            for item in items[at + 1 :]:
                waits = self._reads(item) & written or self._writes(item) & (read | written)
                (after if waits else before).append(item)
                if waits:
                    read, written = read | self._reads(item), written | self._writes(item)
            if not any(self.memory(old) in self._reads(item) for item in after[1:]):
                items[at:] = before + after
                self._origins[new.allocation] = Origin(old.transpose())
                return
        add_copy(self, new, old)

    def _may_overwrite(self, call: Call, old: Buffer) -> bool:
        """Whether the call reads each element of `old` only to make the one at the same place."""
        out, axes = call.arguments.out, call.nest.axes
        for term in call.nest.terms:
            for number in buffers_of(term):
                buffer = call.arguments.tensors[number]
                is_aligned = isinstance(term, Load) and axes[number] == axes[-1] and buffer[1:] == out[1:]
                if self.memory(buffer) is self.memory(old) and not (is_aligned and buffer.allocation is old.allocation):
                    return False
        return True

    def prune(self) -> None:
        """Drops the work whose results nothing reads, such as an inner loop's last carry."""
        loops = list(self.outermost.loops)
        flags = {self.memory(loop.stop) for loop in loops if loop.stop}
        while unread := (self._writes(self.outermost) & self.own) - self._reads(self.outermost) - flags:
            for loop in loops:
                loop.items = [x for x in loop.items if isinstance(x, Repeat) or not self._writes(x) <= unread]

    def hoist(self) -> list[Call]:
        """Moves work out of the loops that do not change it. Gives what can be done before the outermost."""
        writers: dict[Allocation, list[Call]] = defaultdict(list)
        for call in self.outermost.calls:
            writers[self.memory(call.arguments.out)].append(call)
        return self._hoisted(self.outermost, writers)

    def _hoisted(self, loop: Repeat, writers: Mapping[Allocation, list[Call]]) -> list[Call]:
        items: list[Call | Repeat] = []
        for item in loop.items:
            items += [*self._hoisted(item, writers), item] if isinstance(item, Repeat) else [item]
        changing, here = {memory for item in items for memory in self._writes(item)}, set(items)

        def is_invariant(call: Call) -> bool:
            buffers = ts.leaves([call.arguments.out, call.arguments.tensors])
            moves = any(each is loop for buffer in buffers for each, _ in self.origin(buffer).indices)
            return call in here and not moves and changing.isdisjoint(self._reads(call))

        hoisted: list[Call] = []
        for memory in dict.fromkeys(self.memory(item.arguments.out) for item in items if isinstance(item, Call)):
            if memory in self.own and all(map(is_invariant, writers[memory])):
                changing.remove(memory)
                hoisted += writers[memory]
        loop.items = [item for item in items if item not in hoisted]
        for call in hoisted:
            call.condition = loop.condition
        return hoisted

    def worth_prefetching(self, loop: Repeat) -> list[Buffer]:
        """A long scan's xs and ys are in no cache. They can arrive during a step's products."""
        if self.threads > 1 or not any(isinstance(item, Call) and item.weight_bytes for item in loop.items):
            return []
        far = [x for x in loop.streams if self.memory(x) not in self.own]
        return [x for x in far if recorded(x.size) * x.dtype.itemsize >= _SHORTEST_STREAM]

    def seconds(self, item: Call | Repeat, threads: int = 1) -> float:
        """An estimate, with this many threads to divide the large statements."""
        if isinstance(item, Repeat):
            return math.prod(item.counts) * sum(self.seconds(each, threads) for each in item.items)
        if item.nest.shared and threads > 1:
            return item.seconds / threads + 2 * _SECONDS_PER_BARRIER
        return item.seconds + _SECONDS_PER_CALL
