"""`Tensor.prefetch`: the products that follow fetch the memory, a little in each pass of their inner loops.

All at once, it would fill the CPU's queue of misses, and take as long as reading it.
"""

from __future__ import annotations

from collections.abc import Callable

from tilestep.backends.cpu.emit import Int, Reg
from tilestep.backends.cpu.memory import prefetch_line
from tilestep.backends.cpu.tiles import STATEMENTS, Tiles, lowers
from tilestep.ir.nodes import Access, Op

_MOST_BYTES_PER_PASS = 32  # about what memory delivers meanwhile


@lowers(STATEMENTS, "prefetch")
def _prefetch(tiles: Tiles, op: Op) -> None:
    code, access = tiles.code, Access.of(op)
    tensor, counts = tiles.storage[access.tensor], [tiles.scalars[extent] for extent in access.valid]
    elements, span = code.integer(1), code.integer(1)
    for step, stride in zip(access.steps, tensor.strides, strict=True):
        if step is not None:
            elements, span = elements * counts[step], span + (counts[step] - 1) * stride
    first = code.cast("ptrtoint", tensor.address([tiles.scalars[index] for index in access.index]), "i64")
    position, left = tiles.prefetches[op]
    position.set(first)
    is_together = (span > 0) & (4 * span <= 5 * elements)  # padding apart
    left.set(code.select(is_together, span * tensor.dtype.itemsize, 0))


def paced(tiles: Tiles, passes: Int, most_passes: int) -> Callable[[Int], None]:
    """Gives a loop its share of what is left to fetch. Call the result with the number of each pass."""
    code, written = tiles.code, tiles.function.written()
    streams: dict[bool, tuple[Reg, Reg]] = {}  # to read, and to write: each serves its first unfinished prefetch
    for op, (position, left) in tiles.prefetches.items():
        is_written = op.operands[0] in written
        idle = code.cast("ptrtoint", tiles.context, "i64"), code.integer(0)  # a line that is already here
        start, pace = streams.get(is_written, idle)
        own = code.select(pace > 0, 0, code.minimum(left.get() // most_passes, _MOST_BYTES_PER_PASS))
        streams[is_written] = code.select(own > 0, position.get(), start), pace + own
        position.set(position.get() + own * passes)
        left.set(left.get() - own * passes)

    def fetch(number: Int) -> None:
        for is_written, (start, pace) in streams.items():
            prefetch_line(code, code.cast("inttoptr", start + pace * number, "ptr"), is_written)

    return fetch
