"""Cache lines that wait to be prefetched."""

from __future__ import annotations

from tilestep.backends.cpu.emit import Code, Int, Local, Reg

LINE_BYTES = 64
_MOST_LINES = 4096  # more would leave the cache again before they were used
_LINES_AT_ONCE = 8
QUEUE_BYTES = 8 * (_MOST_LINES + _LINES_AT_ONCE)


def prefetch_line(code: Code, address: Reg, to_write: bool = False) -> None:
    intent, nearest_cache, data = (code.constant(n, "i32") for n in (int(to_write), 3, 1))
    code.call("llvm.prefetch.p0", "void", address, intent, nearest_cache, data)


class LineQueue:
    """Their addresses, between two cursors. A few entries beyond the last may be written and read."""

    def __init__(self, entries: Reg, to_write: bool) -> None:
        self.code, self.entries, self.to_write = entries.code, entries, to_write
        self.head, self.tail = Local(self.code, 0), Local(self.code, 0)

    def drop_stale(self) -> None:
        """Lines that the last products left over have been needed by now."""
        self.tail.set(self.code.select(self.head.get() > 0, 0, self.tail.get()))
        self.head.set(0)

    def add(self, address: Reg, size: Int) -> None:
        code, first, tail = self.code, self.code.cast("ptrtoint", address, "i64"), self.tail.get()
        lines = code.minimum((first % LINE_BYTES + size + (LINE_BYTES - 1)) // LINE_BYTES, _MOST_LINES - tail)
        offsets = [line * LINE_BYTES for line in range(_LINES_AT_ONCE)]
        for line in code.steps(0, lines, _LINES_AT_ONCE):
            addresses = code.splat(first + line * LINE_BYTES, _LINES_AT_ONCE) + offsets
            code.store(addresses, code.offset(self.entries, tail + line))
        self.tail.set(tail + lines)

    def fetch_some(self) -> None:
        code, head = self.code, self.head.get()
        with code.when(head < self.tail.get()):
            for i in range(_LINES_AT_ONCE):
                address = code.load(code.offset(self.entries, head + i))
                prefetch_line(code, code.cast("inttoptr", address, "ptr"), self.to_write)
            self.head.set(head + _LINES_AT_ONCE)
