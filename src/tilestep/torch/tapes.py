"""Tensors for tapes, on memory that is used again."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tilestep.runtime.recycling import recycled
from tilestep.torch.internals import empty_strided

Allocate = Callable[..., Tensor]  # as `torch.empty` is called, with a size, `dtype` and `device`
CPU = torch.device("cpu")


def new_tape(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device != CPU:
        return torch.empty(size, dtype=dtype, device=device)
    block = recycled(size * dtype.itemsize)
    return empty_strided((size,), (1,), dtype) if block is None else torch.from_numpy(block).view(dtype)
