"""The kernel that an inlined program becomes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tilestep.language as ts
from tilestep.ops.scan.inlined import Call, Inlined, Repeat
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Allocation, Buffer, Launchable, Program
from tilestep.runtime.sizes import is_symbol, minimum
from tilestep.runtime.system import caches

_LINE = 64
_LONGEST_ROW = 4096  # elements that are prefetched of a row whose length may change
_APART = 4096  # bytes between two workers' temporaries: a CPU fetches ahead as far as the end of a page


@dataclass(frozen=True)
class _Number:
    number: int


@dataclass(frozen=True)
class _Tensor:
    number: int
    indices: tuple[int, ...]  # of its leading axes: the worker is 0, and those of the open loops follow


@dataclass(frozen=True)
class _Statement:
    kernel: Launchable
    arguments: Any
    constants: tuple[tuple[str, Hashable], ...]
    is_shared: bool
    alternates: bool  # odd passes walk the weights backwards, and find the last ones still in cache


@dataclass(frozen=True)
class _Loop:
    counts: tuple[int | _Number, ...]
    items: tuple[_Item, ...]
    stop: _Tensor | None
    streams: tuple[_Tensor, ...]  # of which each pass prefetches the next one's part


@dataclass(frozen=True)
class _Branch:
    flag: _Tensor
    holds: bool
    items: tuple[_Item, ...]


_Item = _Statement | _Loop | _Branch


def add_inlined(program: Program, parts: Sequence[Inlined], label: str | None = None) -> None:
    """The parts are independent of each other."""
    bound = [_Bound(program, part, label) for part in parts]
    for each in bound:
        meets = each.inlined.threads > 1
        program.launch(
            fused,
            each.workers,
            each.tensors,
            each.numbers,
            constants={"outermost": each.loop, "meets": meets},
            seconds=each.inlined.seconds(each.inlined.outermost),
            alongside=each is not bound[0],
            label=label,
        )


class _Bound:
    """An inlined program as the kernel's arguments and constants. What is hoisted out of it is launched at once."""

    def __init__(self, program: Program, inlined: Inlined, label: str | None) -> None:
        self.program, self.inlined = program, inlined
        self.tensors: list[Buffer] = []
        self.numbers: list[int] = []
        self._known: dict[Hashable, int] = {}
        self._shared: dict[Allocation, Buffer] = {}
        self._starts: dict[Allocation, int] = {}
        blocks = math.prod(inlined.outermost.counts)
        self.workers = inlined.threads if inlined.threads > 1 else minimum(blocks, program.threads)
        for call in inlined.hoist():
            leaves = [self._before(x) if type(x) is Buffer else x for x in ts.leaves(call.arguments)]
            arguments, workers = ts.rebuilt(call.arguments, leaves), inlined.threads if call.nest.shared else 1
            program.launch(call.kernel, workers, arguments, constants=call.constants, seconds=call.seconds, label=label)
        if inlined.threads == 1:
            self._place_private()
        self.loop = self._loop(inlined.outermost, [None])

    def _before(self, buffer: Buffer) -> Buffer:
        return self._in_common(self.inlined.origin(buffer).buffer)

    def _in_common(self, buffer: Buffer) -> Buffer:
        allocation = buffer.allocation
        if allocation not in self.inlined.own:
            return buffer
        if allocation not in self._shared:
            self._shared[allocation] = self.program.temporary([allocation.nbytes], ts.uint8)
        return buffer._replace(allocation=self._shared[allocation].allocation)

    def _place_private(self) -> None:
        """Each worker's temporaries lie together, and far from the others'."""
        inlined, end = self.inlined, 0
        for memory in dict.fromkeys(inlined.memory(call.arguments.out) for call in inlined.outermost.calls):
            if memory in inlined.own:
                self._starts[memory], end = end, end + ts.cdiv(memory.nbytes, _LINE) * _LINE
        self._arenas = self.program.temporary([self.workers, end + _APART * (self.program.threads > 1)], ts.uint8)

    def _for_each_worker(self, buffer: Buffer) -> Buffer:
        strides = self._arenas.shape[1] // buffer.dtype.itemsize, *buffer.strides
        offset = self._starts[buffer.allocation] + buffer.offset
        return Buffer(self._arenas.allocation, buffer.dtype, (self.workers, *buffer.shape), strides, offset)

    def _number(self, number: int) -> _Number:
        self.numbers.append(number)
        return _Number(len(self.numbers) - 1)

    def _tensor(self, buffer: Buffer, indices: list[Any]) -> _Tensor:
        buffer, leading = self.inlined.origin(buffer)
        places = [indices.index(each) for each in leading]
        if buffer.allocation in self._starts:
            buffer, places = self._for_each_worker(buffer), [0, *places]
        else:
            buffer = self._in_common(buffer)
        layout: list[Any] = [*buffer.shape, *buffer.strides, buffer.offset]
        key = buffer.allocation, buffer.dtype, *[(n.slot,) if is_symbol(n) else n for n in layout]
        if self._known.setdefault(key, len(self.tensors)) == len(self.tensors):
            self.tensors.append(buffer)
        return _Tensor(self._known[key], tuple(places))

    def _loop(self, loop: Repeat, indices: list[Any]) -> _Loop:
        indices = [*indices, *[(loop, axis) for axis in range(len(loop.counts))]]
        items: list[_Item] = []
        for condition, run in itertools.groupby(loop.items, lambda item: item.condition):
            own = [self._loop(x, indices) if isinstance(x, Repeat) else self._statement(x, indices) for x in run]
            items += [_Branch(self._tensor(condition.flag, indices), condition.holds, tuple(own))] if condition else own
        streams = tuple([self._tensor(x, indices) for x in self.inlined.worth_prefetching(loop)])
        counts = [self._number(count) if is_symbol(count) else count for count in loop.counts]
        return _Loop(tuple(counts), tuple(items), loop.stop and self._tensor(loop.stop, indices), streams)

    def _statement(self, call: Call, indices: list[Any]) -> _Statement:
        leaves = [self._tensor(x, indices) if type(x) is Buffer else self._number(x) for x in ts.leaves(call.arguments)]
        arguments = ts.rebuilt(call.arguments, leaves)
        alternates = indices[-1] is not None and call.weight_bytes > caches().l2 // 2
        return _Statement(call.kernel, arguments, tuple(call.constants.items()), bool(call.nest.shared), alternates)


@kernel(checked=False, static=True, flush_subnormals=True, elastic=True)
def fused(tensors: Sequence[ts.Tensor], numbers: Sequence[ts.Tile], *, outermost: _Loop, meets: bool) -> None:
    """Its tensors may share memory, but no statement reads through one what it writes through another."""

    def given(leaf: Any, indices: Sequence[ts.Tile] = ()) -> Any:
        if isinstance(leaf, _Tensor):
            return tensors[leaf.number].at(*[indices[place] for place in leaf.indices])
        return numbers[leaf.number] if isinstance(leaf, _Number) else leaf

    def run(item: _Item, indices: Sequence[ts.Tile], meets: bool) -> None:
        if isinstance(item, _Statement):
            arguments = ts.rebuilt(item.arguments, [given(leaf, indices) for leaf in ts.leaves(item.arguments)])
            constants: dict[str, Any] = dict(item.constants)
            if item.alternates:
                constants["backwards"] = indices[-1] % 2 == 1
            return item.kernel.definition.body(arguments, **constants)
        if isinstance(item, _Branch):
            with ts.when(given(item.flag, indices)[()] == item.holds):
                run_all(item.items, indices, meets)
            return None
        done = ts.var(False)
        for number in ts.range(given(item.counts[0]), until=done if item.stop else None):
            for stream in item.streams:
                _prefetch(given(stream, [*indices, number + 1]))
            run_all(item.items, [*indices, number], meets)
            if item.stop:
                done.set(given(item.stop, [*indices, number])[()])
                if meets:
                    ts.barrier()

    def run_all(items: Sequence[_Item], indices: Sequence[ts.Tile], meets: bool) -> None:
        for item, following in zip(items, [*items[1:], None], strict=False):
            if not meets or _is_shared(item):
                run(item, indices, meets)
            else:
                with ts.when(ts.worker() == 0):
                    run(item, indices, False)
            if meets and (not following or _is_shared(item) or _is_shared(following)):
                ts.barrier()

    counts = [given(count) for count in outermost.counts]
    if not counts:
        return run_all(outermost.items, [ts.worker()], meets)
    total = math.prod(counts)
    for block in ts.range(ts.worker() * total // ts.workers(), (ts.worker() + 1) * total // ts.workers()):
        position = [block // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts)]
        run_all(outermost.items, [ts.worker(), *position], meets)


def _prefetch(tensor: ts.Tensor) -> None:
    """All of it. Sizes that may change stay run-time values, which an index of `...` would make static."""
    if all(isinstance(size, int) for size in tensor.shape):
        tensor.prefetch(...)
    elif tensor.ndim == 1:
        tensor.prefetch(ts.span(0, _LONGEST_ROW, tensor.shape[0]))
    else:
        for row in ts.range(tensor.shape[0]):
            _prefetch(tensor.at(row))


def _is_shared(item: _Item) -> bool:
    return item.is_shared if isinstance(item, _Statement) else any(map(_is_shared, item.items))
