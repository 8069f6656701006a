"""Orders the pipelines wherever two of them touch the same bytes and one writes.

A flag is set and awaited in one block, with a nested loop or branch taken as a whole, so the two always pair up. A
dependence on an earlier pass of a loop is a flag that is set once before the loop, and awaited once after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilestep.backends.ascend.chips import Chip, Pipe
from tilestep.backends.ascend.code import (
    Fence,
    Flag,
    Kernel,
    Loop,
    Statement,
    Tensor,
    Tile,
    blocks_of,
    instructions,
    walk,
)
from tilestep.backends.ascend.scalars import Scalar

# Event 0 is never left set: it serves a wait that directly follows its set, here and inside PTO's instructions.
# Between cores, events 0 and 1 make such a handshake.
_FIRST_EVENT, _FIRST_CORE_EVENT = 1, 2


class _Touch(NamedTuple):
    pipe: Pipe
    space: int | str
    low: int
    high: int
    writes: bool
    parity: Scalar | None


class _Dependence(NamedTuple):
    source: Pipe
    target: Pipe
    producer: int  # positions in the block
    consumer: int
    passes: int  # how many passes of the loop lie between them


def _touch(pipe: Pipe, place: Tile | Tensor, writes: bool) -> _Touch:
    if isinstance(place, Tile):
        return _Touch(pipe, place.memory, place.address, place.address + place.footprint, writes, place.parity)
    return _Touch(pipe, id(place.home), place.low, place.high, writes, None)


def _touches(statement: Statement) -> set[_Touch]:
    return {_touch(i.pipe, *access) for i in instructions([statement]) if i.pipe is not None for access in i.accesses()}


def _conflicts(block: list[Statement], loop: Loop | None) -> Iterator[dict[tuple[Pipe, Pipe], int]]:
    """For each statement and pair of pipelines, where the latest conflict lies. Earlier passes are below 0."""
    touches = [_touches(statement) for statement in block]
    latest: dict[int | str, dict[_Touch, int]] = defaultdict(dict)
    if loop:
        for position, own in enumerate(touches):
            for touch in own:
                latest[touch.space][touch] = position - len(block) * (2 if touch.parity is loop.parity else 1)
    for position, own in enumerate(touches):
        needs: dict[tuple[Pipe, Pipe], int] = {}
        for touch in own:
            for other, at in latest[touch.space].items():
                if (touch.writes or other.writes) and touch.low < other.high and other.low < touch.high:
                    needs[other.pipe, touch.pipe] = max(at, needs.get((other.pipe, touch.pipe), at))
        yield needs
        for touch in own:
            latest[touch.space][touch] = position


def _dependences(block: list[Statement], loop: Loop | None, chip: Chip) -> list[_Dependence]:
    """The conflicts that no chain of other waits covers. Those within a pass are settled first."""
    count, conflicts, found = len(block), list(_conflicts(block, loop)), []
    history: list[dict[Pipe, list[int]]] = []  # at each statement, how far each pipeline knows the others to be
    for carried in (False, True):
        known = dict.fromkeys(Pipe, [-3 * count] * len(Pipe))
        for position, needs in enumerate(conflicts):
            for (source, target), at in sorted(needs.items(), key=lambda need: (need[0][0] == need[0][1], -need[1])):
                ordered = source == target and source not in chip.overlapping
                if ordered or at <= known[target][source] or (at < 0 and not carried):
                    continue
                passes, producer = -(at // count), at % count
                learnt = [earlier - passes * count for earlier in history[producer][source]]
                learnt[source] = position - 1 if source == target else at
                known[target] = list(map(max, known[target], learnt))
                if carried == (at < 0):
                    found.append(_Dependence(source, target, producer, position, passes))
            if not carried:
                history.append(dict(known))
    return found


class _Synchroniser:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.next_core_event = _FIRST_CORE_EVENT

    def block(self, block: list[Statement], loop: Loop | None = None) -> tuple[list[Flag], list[Flag]]:
        """Adds flags to `block`. Gives those that go before and after its loop."""
        around: dict[Statement, tuple[list[Flag], list[Flag]]] = {}
        # Time in half steps: statement i runs at 2i + 1, between the flags at 2i and 2i + 2.
        busy: dict[tuple[Pipe, Pipe, int], set[int]] = defaultdict(set)
        for position, statement in enumerate(block):
            for inner in blocks_of(statement):
                around[statement] = self.block(inner, statement if isinstance(statement, Loop) else None)
            for flag in walk([statement]):
                if isinstance(flag, Flag):
                    for held in range(flag.event, flag.event + 1 + bool(flag.parity)):
                        busy[flag.source, flag.target, held].add(2 * position + 1)
        before: dict[int, list[Statement]] = defaultdict(list)
        after: dict[int, list[Statement]] = defaultdict(list)
        primes, drains = [], []
        for dependence in _dependences(block, loop, self.chip):
            source, target, producer, consumer, passes = dependence
            if source == target:
                before[consumer].append(Fence(source))
            elif (event := self.event(dependence, busy, len(block))) is None:
                before[consumer] += _handshake(source, target)
            else:
                parity = loop.parity if loop and passes == 2 else None
                after[producer].append(Flag(True, source, target, event, parity))
                before[consumer].append(Flag(False, source, target, event, parity))
                primes += [Flag(True, source, target, event + k) for k in range(passes)]
                drains += [Flag(False, source, target, event + k) for k in range(passes)]
        statements, block[:] = list(block), []
        for position, statement in enumerate(statements):
            first, last = around.get(statement, ([], []))
            block += [*before[position], *first, statement, *last, *after[position]]
        return primes, drains

    def event(self, dependence: _Dependence, busy: dict[tuple[Pipe, Pipe, int], set[int]], count: int) -> int | None:
        """The first of enough free ids, or None if they have run out."""
        source, target, producer, consumer, passes = dependence
        width = max(1, passes)
        if source.on_cube != target.on_cube:  # these count, and none may fall far behind: so none is used twice
            if self.next_core_event + width > self.chip.core_events:
                return None
            self.next_core_event += width
            return self.next_core_event - width
        start, end = 2 * producer + 2, 2 * consumer + 1
        held = set(range(2 * count + 1) if passes else range(start, end))
        for event in range(_FIRST_EVENT, self.chip.events - width + 1):
            slots = [busy[source, target, event + k] for k in range(width)]
            if all(map(held.isdisjoint, slots)):
                for slot in slots:
                    slot |= held
                return event
        return None


def _handshake(source: Pipe, target: Pipe) -> list[Statement]:
    """Waits for all that `source` has been given so far, which is more than enough."""
    if source.on_cube == target.on_cube:
        return [Flag(sets, source, target, 0) for sets in (True, False)]
    ways = (source, target), (target, source)
    return [Flag(sets, *way, int(way[0].on_cube)) for way in ways for sets in (True, False)]


def synchronise(kernel: Kernel) -> None:
    _Synchroniser(kernel.chip).block(kernel.body)
