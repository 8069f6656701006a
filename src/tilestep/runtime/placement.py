"""Where each temporary lies in the workspace. Those that are never needed at the same time share memory."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tilestep.ir.symbols import maximum, recorded
from tilestep.runtime.native.layout import ALIGNMENT
from tilestep.runtime.program import Allocation, Buffer, Jump, Launch, Program


class Placement(NamedTuple):
    starts: dict[Allocation, int]  # of each temporary that is used
    arenas: dict[int, int]  # the start of each launch's
    nbytes: int


@dataclass(eq=False)
class _Block:
    nbytes: int
    first: int  # the steps that need it
    last: int
    start: int = 0
    beneath: list[_Block] = field(default_factory=list)  # it starts where the highest of these ends
    # While it is live: its neighbours, and the addresses that it spans at the recorded sizes.
    below: _Block = field(init=False)
    above: _Block | None = None
    low: int = 0
    high: int = 0


def place(
    program: Program,
    arenas: Mapping[int, int] | None = None,
    alignment: int = ALIGNMENT,
    copies: Mapping[Allocation, int] | None = None,
) -> Placement:
    """`arenas` gives the bytes that launches need while they run, by their numbers.

    `copies` gives the bytes of any inputs that are copied to the workspace before the first launch.
    """
    temporaries = {allocation: _Block(nbytes, 0, 0) for allocation, nbytes in (copies or {}).items()}
    private = _find_lifetimes(program.steps, temporaries, arenas or {})
    blocks = [*temporaries.values(), *private.values()]
    for block in blocks:
        block.nbytes = (block.nbytes + (alignment - 1)) // alignment * alignment
    heap = _Heap()
    # At each step, the blocks that begin there (the largest first) come before those that end there.
    events = [(b.first, False, -recorded(b.nbytes), b) for b in blocks] + [(b.last, True, 0, b) for b in blocks]
    for _, ends, _, block in sorted(events, key=lambda event: event[:3]):
        heap.remove(block) if ends else heap.add(block)
    # Only the order was chosen for the recorded sizes. The addresses follow from it, for any sizes.
    nbytes = 0
    for block in sorted(blocks, key=lambda block: block.low):
        for other in block.beneath:
            block.start = maximum(block.start, other.start + other.nbytes)
        nbytes = maximum(nbytes, block.start + block.nbytes)
    starts = {allocation: block.start for allocation, block in temporaries.items()}
    return Placement(starts, {number: block.start for number, block in private.items()}, nbytes)


def _find_lifetimes(
    steps: list[Launch | Jump], temporaries: dict[Allocation, _Block], arenas: Mapping[int, int]
) -> dict[int, _Block]:
    """Adds to `temporaries`, and gives the arenas' blocks."""
    private, numbers, now = {}, count(), 0
    for position, step in enumerate(steps):
        if isinstance(step, Jump) or not step.alongside:  # the launches of a group run at one time
            now = position
        if isinstance(step, Launch) and (number := next(numbers)) in arenas:
            private[number] = _Block(arenas[number], now, now)
        for arg in [step.flag] if isinstance(step, Jump) else step.args:
            if type(arg) is not Buffer:
                continue
            if block := temporaries.get(allocation := arg.allocation):
                block.last = now
            elif allocation.kind == "temporary" and not allocation.steady:
                temporaries[allocation] = _Block(allocation.nbytes, now, now)
    loops: list[list[range]] = [[] for _ in range(len(steps) + 1)]  # around each step, the outermost first
    for position, step in reversed(list(enumerate(steps))):
        if isinstance(step, Jump) and step.target < position:
            for inside in (loop := range(step.target, position + 1)):
                loops[inside].append(loop)
    for allocation, block in temporaries.items():
        # Unless it was made inside a loop and is used only there, it may carry a value from one pass to the next.
        for loop in loops[block.first] + loops[block.last]:
            if allocation.made_at <= loop.start or block.last not in loop:
                block.first, block.last = min(block.first, loop.start), max(block.last, loop.stop - 1)
    return private


class _Heap:
    """The live blocks in order of address. A new one takes the smallest gap that holds it, or goes on top."""

    def __init__(self) -> None:
        self.top = _Block(0, 0, 0)
        self.gaps: list[tuple[int, int, _Block]] = []  # size, address, and the block below

    def add(self, block: _Block) -> None:
        size = max(1, recorded(block.nbytes))
        at = bisect_left(self.gaps, (size,))
        below = self.gaps[at][2] if at < len(self.gaps) else self.top
        above = self._part(below)
        block.low, block.high = below.high, below.high + size
        self._join(below, block)
        self._join(block, above)
        block.beneath.append(below)
        if above:
            above.beneath.append(block)

    def remove(self, block: _Block) -> None:
        self._part(block.below)
        self._join(block.below, self._part(block))

    def _part(self, below: _Block) -> _Block | None:
        """Forgets the gap above a block, and gives the block beyond it."""
        if below.above:
            del self.gaps[bisect_left(self.gaps, (below.above.low - below.high, below.high))]
        return below.above

    def _join(self, below: _Block, above: _Block | None) -> None:
        below.above = above
        if above:
            above.below = below
            insort(self.gaps, (above.low - below.high, below.high, below))
        else:
            self.top = below
