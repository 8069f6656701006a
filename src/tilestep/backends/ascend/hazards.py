"""The simulator's shadow memory: which pipeline touched what and when, and which tile owns which bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.ascend.chips import Pipe
from tilestep.backends.ascend.code import Tile
from tilestep.backends.ascend.meanings import Array
from tilestep.ir.source import KernelError, Location


class Hazard(KernelError):
    """The lowered program could go wrong on a chip."""


class Stamp(NamedTuple):
    """An instruction: the `number`-th of its pipeline. `after[p]` of pipeline p's are sure to end before it starts."""

    pipe: Pipe
    number: int
    after: tuple[int, ...]
    name: str
    where: Location


class Room:
    """The bytes of one copy of a tile."""

    def __init__(self, tile: Tile, low: int) -> None:
        self.tile, self.low, self.high = tile, low, low + tile.bytes
        self.neighbours = [self]  # that share bytes with it
        self.owner = self
        self.touches: dict[tuple[Pipe, bool], Stamp] = {}


class OnChip:
    def __init__(self) -> None:
        self._rooms: dict[tuple[Tile, int], Room] = {}

    def claim(self, tile: Tile, low: int) -> Room:
        if (room := self._rooms.get((tile, low))) is None:
            room = Room(tile, low)
            for other in self._rooms.values():
                if other.tile.memory == tile.memory and other.low < room.high and low < other.high:
                    other.neighbours.append(room)
                    room.neighbours.append(other)
            self._rooms[tile, low] = room
        for other in room.neighbours:
            other.owner = room
        return room

    def touch(self, room: Room, stamp: Stamp, writes: bool) -> None:
        tile = room.tile
        if room.owner is not room:
            thief = room.owner
            raise Hazard(
                f"overlap in {tile.memory}: {stamp.name} uses {tile.name} at bytes {room.low:,} to {room.high:,}, but "
                f"{thief.tile.name}, from {thief.tile.where}, has taken {thief.low:,} to {thief.high:,}",
                stamp.where,
            )
        for other in room.neighbours:
            for (pipe, wrote), earlier in other.touches.items():
                if (writes or wrote) and earlier.number > stamp.after[pipe] and earlier is not stamp:
                    raise Hazard(
                        f"missing flag from {pipe.name} to {stamp.pipe.name}: {stamp.name} on {tile.name} may overtake "
                        f"{earlier.name} on {other.tile.name}, from {earlier.where}",
                        stamp.where,
                    )
        room.touches[stamp.pipe, writes] = stamp


class _Marks:
    """For each byte, the number of one pipeline's last instruction to touch it."""

    def __init__(self, size: int) -> None:
        self.numbers, self.latest = np.zeros(size, np.int32), 0


class Global:
    """One piece of global memory that a launch writes."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._marks: dict[tuple[int, Pipe, str], _Marks] = {}

    def touch(self, select: Callable[[Array], Array], kind: str, core: int, stamp: Stamp, met: Any, name: str) -> None:
        """`kind` is "read", "write" or "add". `met[core]` is how far each core had come at the last barrier."""
        for (other, pipe, earlier), marks in self._marks.items():
            done = (stamp.after if other == core else met[other])[pipe]
            if (kind == "write" or kind != earlier) and marks.latest > done and select(marks.numbers).max() > done:
                problem = f"missing flag from {pipe.name} to {stamp.pipe.name}" if other == core else "missing barrier"
                raise Hazard(
                    f"{problem}: {stamp.name} on `{name}` in core {core} races with a {earlier} by core {other}",
                    stamp.where,
                )
        key = core, stamp.pipe, kind
        marks = self._marks.get(key) or self._marks.setdefault(key, _Marks(self._size))
        select(marks.numbers)[...] = marks.latest = stamp.number
