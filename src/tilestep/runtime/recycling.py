"""Memory for tapes. `malloc` gives large blocks back to the system, and faulting them in again is slow."""

from __future__ import annotations

import weakref

import numpy as np

from tilestep.ir.types import uint8
from tilestep.runtime.arrays import Array, aligned_empty

SMALLEST, MOST_SPARE = 1 << 20, 256 << 20  # bytes
_spare: dict[int, Array] = {}  # by id. No lock, as a finaliser can run at any moment; to pop a block is to own it


def recycled(nbytes: int) -> Array | None:
    """Bytes that are kept for another call once every view of them has gone; None if the size is not worth that."""
    if not SMALLEST <= nbytes <= MOST_SPARE:
        return None
    block = _take(nbytes)
    lent = np.frombuffer(block.data, uint8, nbytes)  # unlike a slice, this is the base of its own views
    weakref.finalize(lent, _keep, block).atexit = False
    return lent


def _take(nbytes: int) -> Array:
    for block in sorted(_spare.copy().values(), key=len):
        if nbytes <= len(block) <= 4 * nbytes and _spare.pop(id(block), None) is not None:
            return block
    _spare.clear()  # the shapes have changed, and what no longer fits must not add to the peak
    return aligned_empty((nbytes,), uint8)


def _keep(block: Array) -> None:
    if len(block) + sum(map(len, _spare.copy().values())) <= MOST_SPARE:
        _spare[id(block)] = block
