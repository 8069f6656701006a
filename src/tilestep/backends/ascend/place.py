"""Gives each tile an address, from when it is live. Tiles that a transfer fills or drains in a loop get two."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from tilestep.backends.ascend.chips import ALIGNMENTS, MAX_ROWS, Pipe, rounded_up
from tilestep.backends.ascend.code import Assign, Instruction, Kernel, Loop, Statement, Tile, blocks_of
from tilestep.ir.source import KernelError

_MOST_LISTED = 20


@dataclass(eq=False)
class _Life:
    """From the tile's TASSIGN to its last use, as positions in the program."""

    tile: Tile
    start: int
    end: int
    loops: list[Loop]  # that enclose its TASSIGN
    pipes: set[Pipe | None] = field(default_factory=set)


class _Lives:
    def __init__(self, body: list[Statement]) -> None:
        self.lives: dict[Tile, _Life] = {}
        self.spans: dict[Loop, tuple[int, int]] = {}
        self._now = 0
        self._carried: dict[Loop, list[_Life]] = defaultdict(list)
        self._visit(body, [])

    def _visit(self, block: list[Statement], loops: list[Loop]) -> None:
        for statement in block:
            start = self._now = self._now + 1
            if isinstance(statement, Assign):
                self.lives[statement.view.tile] = _Life(statement.view.tile, start, start, loops)
            elif isinstance(statement, Instruction):
                for life in (self.lives[place] for place, _ in statement.accesses() if isinstance(place, Tile)):
                    life.end = start
                    life.pipes.add(statement.pipe)
                    if len(loops) > len(life.loops):  # the next pass needs it too
                        self._carried[loops[len(life.loops)]].append(life)
            for inner in blocks_of(statement):
                self._visit(inner, [*loops, statement] if isinstance(statement, Loop) else loops)
            if isinstance(statement, Loop):
                self.spans[statement] = start, self._now
                for life in self._carried[statement]:
                    life.end = self._now

    def span(self, life: _Life) -> tuple[int, int]:
        """One of two copies is in use at any time in their loop."""
        return self.spans[life.loops[-1]] if life.tile.parity else (life.start, life.end)

    def fit(self, lives: list[_Life], capacity: int) -> _Life | None:
        """Largest first, each at the lowest address that is free for all its life. Gives one that does not fit."""
        placed: list[tuple[int, int, int, int]] = []
        for life in sorted(lives, key=lambda life: -life.tile.footprint):
            tile, (start, end), address = life.tile, self.span(life), 0
            for low, high, _, _ in sorted(other for other in placed if other[2] <= end and start <= other[3]):
                if address + tile.footprint <= low:
                    break
                address = max(address, rounded_up(high, ALIGNMENTS[tile.memory]))
            if address + tile.footprint > capacity:
                return life
            tile.address = address
            placed.append((address, address + tile.footprint, start, end))
        return None


def place(kernel: Kernel) -> None:
    found = _Lives(kernel.body)
    for memory, capacity in kernel.chip.capacities.items():
        lives = [life for life in found.lives.values() if life.tile.memory == memory]
        doubled = [life for life in lives if life.loops and len(life.pipes) > 1 and not life.pipes <= {Pipe.S, Pipe.V}]
        # Given up first: those of outer loops, and then the large ones.
        doubled.sort(key=lambda life: (-len(life.loops), life.tile.bytes))
        for life in doubled:
            life.tile.parity = life.loops[-1].parity
        while (stuck := found.fit(lives, capacity)) is not None:
            if not doubled:
                raise _overflow(kernel, stuck, lives, capacity)
            for _ in range(1 + len(doubled) // 8):
                doubled.pop().tile.parity = None
    for tile in found.lives:
        if max(tile.rows, tile.columns * (tile.memory != "UB")) > MAX_ROWS:
            raise KernelError(
                f"this tile has {tile.rows:,} rows of {tile.columns:,}; on the Ascend {kernel.chip.name}, a tile has "
                f"at most {MAX_ROWS:,} rows, and a product at most as many along each axis",
                tile.where,
            )


def _overflow(kernel: Kernel, stuck: _Life, lives: list[_Life], capacity: int) -> KernelError:
    moments = [life.start for life in lives if stuck.start <= life.start <= stuck.end]
    crowds = ([life.tile for life in lives if life.start <= moment <= life.end] for moment in moments)
    crowd = sorted(max(crowds, key=lambda tiles: sum(tile.bytes for tile in tiles)), key=lambda tile: -tile.bytes)
    total = sum(tile.bytes for tile in crowd)
    lines = [f"  {x.bytes:9,} bytes  {x.dtype}[{x.rows}, {x.columns}]  from {x.where}" for x in crowd[:_MOST_LISTED]]
    lines += [f"  and {len(crowd) - _MOST_LISTED} smaller ones"] * (len(crowd) > _MOST_LISTED)
    gaps = "" if total > capacity else ", and the gaps between them are too small"
    return KernelError(
        f"{stuck.tile.memory} overflows: the Ascend {kernel.chip.name} has {capacity:,} bytes there, but these tiles "
        f"are live at once and take {total:,}{gaps}. Use smaller tiles.\n" + "\n".join(lines),
        stuck.tile.where,
    )
