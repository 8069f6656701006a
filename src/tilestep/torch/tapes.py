"""Memory for tapes. `malloc` gives large blocks back to the system, and faulting them in again is slow."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from tilestep.ir.types import uint8
from tilestep.runtime.arrays import Array, aligned_empty
from tilestep.torch.internals import empty_strided

Allocate = Callable[..., Tensor]  # as `torch.empty` is called, with a size, `dtype` and `device`
CPU = torch.device("cpu")
_SMALLEST, MOST_SPARE = 1 << 20, 256 << 20  # bytes
_spare: dict[int, Array] = {}  # by id. No lock, as a finaliser can run at any moment; to pop a block is to own it


def new_tape(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its memory is kept for the next tape, once PyTorch has let go of it."""
    needed = size * dtype.itemsize
    if device != CPU:
        return torch.empty(size, dtype=dtype, device=device)
    if not _SMALLEST <= needed <= MOST_SPARE:
        return empty_strided((size,), (1,), dtype)
    block = _take(needed)
    lent = block[:needed]
    weakref.finalize(lent, _keep, block).atexit = False
    return torch.from_numpy(lent).view(dtype)


def _take(needed: int) -> Array:
    for block in sorted(_spare.copy().values(), key=len):
        if needed <= len(block) <= 4 * needed and _spare.pop(id(block), None) is not None:
            return block
    _spare.clear()  # the shapes have changed, and what no longer fits must not add to the peak
    return aligned_empty((needed,), uint8)


def _keep(block: Array) -> None:
    if len(block) + sum(map(len, _spare.copy().values())) <= MOST_SPARE:
        _spare[id(block)] = block
