"""Cache lines that wait to be prefetched."""

from __future__ import annotations

from collections.abc import Iterator

from tilestep.backends.cpu.emit import Code, Int, Reg
from tilestep.ir.nodes import Block, Op

LINE_BYTES = 64
_MOST_LINES = 4096  # more would leave the cache again before they were used
_LINES_AT_ONCE = 8
QUEUE_BYTES = LINE_BYTES + 8 * (_MOST_LINES + _LINES_AT_ONCE)


def prefetch_line(code: Code, address: Reg, to_write: bool = False) -> None:
    intent, nearest_cache, data = (code.constant(n, "i32") for n in (int(to_write), 3, 1))
    code.call("llvm.prefetch.p0", "void", address, intent, nearest_cache, data)


def queued(block: Block, around: bool = False) -> Iterator[Op]:
    """The prefetches whose nearest products have several rows, and so the time to fetch them bit by bit."""
    heights = [op.result.shape[0] for op in block.walk() if op.name == "dot"]
    waits = max(heights) > 1 if heights else around
    for op in block.ops:
        if op.name == "prefetch" and waits:
            yield op
        for inner in op.blocks:
            yield from queued(inner, waits)


class LineQueue:
    """Their addresses, between two cursors. A few entries beyond the last may be written and read.

    The cursors stay in memory: the products need the registers.
    """

    def __init__(self, memory: Reg, to_write: bool) -> None:
        code = self.code = memory.code
        self.head, self.tail, self.entries = memory, code.offset(memory, 1), code.offset(memory, LINE_BYTES, "i8")
        self.to_write = to_write
        code.store(0, self.head)
        code.store(0, self.tail)

    def drop_stale(self) -> None:
        """Lines that the last products left over have been needed by now."""
        code = self.code
        code.store(code.select(code.load(self.head) > 0, 0, code.load(self.tail)), self.tail)
        code.store(0, self.head)

    def add(self, address: Reg, size: Int) -> None:
        code, first, tail = self.code, self.code.cast("ptrtoint", address, "i64"), self.code.load(self.tail)
        lines = code.minimum((first % LINE_BYTES + size + (LINE_BYTES - 1)) // LINE_BYTES, _MOST_LINES - tail)
        offsets = [line * LINE_BYTES for line in range(_LINES_AT_ONCE)]
        for line in code.steps(0, lines, _LINES_AT_ONCE):
            addresses = code.splat(first + line * LINE_BYTES, _LINES_AT_ONCE) + offsets
            code.store(addresses, code.offset(self.entries, tail + line))
        code.store(tail + lines, self.tail)

    def fetch_some(self) -> None:
        code, head = self.code, self.code.load(self.head)
        with code.when(head < code.load(self.tail)):
            for i in range(_LINES_AT_ONCE):
                address = code.load(code.offset(self.entries, head + i))
                prefetch_line(code, code.cast("inttoptr", address, "ptr"), self.to_write)
            code.store(head + _LINES_AT_ONCE, self.head)
