"""`Tensor.prefetch` puts cache lines in a queue, and the products that follow fetch a few of them now and then.

All at once, they would fill the CPU's own queue of misses, and take as long as reading them. Products of one
row have no slot to spare, so beside those the lines are fetched at once.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilestep.backends.cpu.emit import Int, Reg
from tilestep.backends.cpu.line_queue import LINE_BYTES, prefetch_line
from tilestep.backends.cpu.memory import locate
from tilestep.backends.cpu.nest import Cursor, Index
from tilestep.backends.cpu.tiles import STATEMENTS, Tiles, lowers
from tilestep.ir.nodes import Access, Op

_PASSES_BETWEEN = 16  # memory delivers about one handful of lines meanwhile


@lowers(STATEMENTS, "prefetch")
def _prefetch(tiles: Tiles, op: Op) -> None:
    if not tiles.target.isa.prefetches:
        return
    if queue := tiles.queues.get(op):
        queue.drop_stale()
        for address, size in _stretches(tiles, op):
            queue.add(address, size)
        return
    code, to_write = tiles.code, op.operands[0] in tiles.function.written()
    for address, size in _stretches(tiles, op):
        for offset in code.steps(0, size, LINE_BYTES, unroll=8):
            prefetch_line(code, code.offset(address, offset, "i8"), to_write)


def _stretches(tiles: Tiles, op: Op) -> Iterator[tuple[Reg, Int]]:
    """The address and the bytes of each row, or of several if they lie end to end. None if rows are not dense."""
    access = Access.of(op)
    region, strides = (
        tiles.limited(access.shape, access.valid),
        dict(zip(access.steps, access.tensor.strides, strict=True)),
    )
    axis = len(region) - 1
    if strides.get(axis) != 1:
        return
    size = tiles.nests.least(region[axis])
    if isinstance(size, int) and strides.get(axis - 1) == size:
        axis, size = axis - 1, size * tiles.nests.least(region[axis - 1])
    for row in tiles.nests.rows(region[:axis]):
        first = Cursor((*row, *[Index(0)] * (len(region) - axis)), 1)
        yield locate(tiles, op, first, {})[0], size * access.tensor.dtype.itemsize


def paced(tiles: Tiles, start: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
    """Cuts a product's inner loop into stretches, and fetches some lines before each."""
    if not tiles.queues:
        yield start, stop
        return
    for first in tiles.code.steps(start, stop, _PASSES_BETWEEN):
        for queue in dict.fromkeys(tiles.queues.values()):
            queue.fetch_some()
        yield first, tiles.code.minimum(first + _PASSES_BETWEEN, stop)
