"""`Tensor.prefetch` puts cache lines in a queue, and the products that follow fetch a few of them now and then.

All at once, they would fill the CPU's own queue of misses, and take as long as reading them.
"""

from __future__ import annotations

from collections.abc import Iterator

from tilestep.backends.cpu.emit import Int
from tilestep.backends.cpu.memory import locate
from tilestep.backends.cpu.nest import Cursor, Index
from tilestep.backends.cpu.tiles import STATEMENTS, Tiles, lowers
from tilestep.ir.nodes import Access, Op

_PASSES_BETWEEN = 16  # memory delivers about one handful of lines meanwhile


@lowers(STATEMENTS, "prefetch")
def _prefetch(tiles: Tiles, op: Op) -> None:
    access, queue = Access.of(op), tiles.queues.get(op)
    last, region = len(access.shape) - 1, tiles.limited(access.shape, access.valid)
    if queue is None or last not in access.steps or access.tensor.strides[access.steps.index(last)] != 1:
        return
    queue.drop_stale()
    size, strides = tiles.nests.least(region[-1]), access.tensor.strides
    if last and isinstance(size, int) and last - 1 in access.steps and strides[access.steps.index(last - 1)] == size:
        last, size = last - 1, size * tiles.nests.least(region[-2])  # the rows lie end to end
    for row in tiles.nests.rows(region[:last]):
        first = Cursor((*row, *[Index(0)] * (len(region) - last)), 1)
        queue.add(locate(tiles, op, first, {})[0], size * access.tensor.dtype.itemsize)


def paced(tiles: Tiles, start: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
    """Cuts a product's inner loop into stretches, and fetches some lines before each."""
    if not tiles.queues:
        yield start, stop
        return
    for first in tiles.code.steps(start, stop, _PASSES_BETWEEN):
        for queue in dict.fromkeys(tiles.queues.values()):
            queue.fetch_some()
        yield first, tiles.code.minimum(first + _PASSES_BETWEEN, stop)
