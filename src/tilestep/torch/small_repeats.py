"""Calls of `repeat_interleave` that PyTorch finishes in less time than a plan for new sizes takes to make."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilestep.runtime.memo import PlanCache
from tilestep.torch import internals
from tilestep.torch.plans import refuse_freed, shortcut_key
from tilestep.torch.routes import PLAIN

# What PyTorch would spend beyond what a plan does, in units of a row that is copied a few times.
_PLANNING = 1 << 17
_ROW_WITH_COUNT, _ELEMENT, _ELEMENT_WITH_GRADIENT = 16, 1 / 16, 2
_FEW_COPIES = 4
_OFTEN = 8  # calls on the same sizes, after which a plan is expected to pay
_calls: PlanCache[itertools.count[int]] = PlanCache()


def small_repeat(x: Any, repeats: Any, dim: Any, output_size: Any, shortcut: Hashable) -> Tensor | None:
    """Gives None for a large call, a wrong one, and one whose `shortcut` would be used often."""
    if not (shortcut or shortcut_key()) or type(x) not in PLAIN or not x.is_cpu or internals.is_tracing():
        return None
    is_uniform, size, trains = type(repeats) is int, x.numel(), x.requires_grad and torch.is_grad_enabled()
    per_row, budget = (1, _PLANNING // (repeats // _FEW_COPIES or 1)) if is_uniform else (_ROW_WITH_COUNT, _PLANNING)
    try:
        spent = size * (_ELEMENT_WITH_GRADIENT if trains else _ELEMENT)
        if spent + size * per_row > budget:  # there may be fewer rows than elements
            spent += per_row * (size if dim is None else math.prod(x.shape[:dim]) * x.shape[dim])
        if spent > budget:
            return None
        if not is_uniform:
            return _by_counts(x, repeats, dim, output_size)
        if shortcut and not trains and next(_calls.get(shortcut, itertools.count)) >= _OFTEN and x.is_contiguous():
            return None
        refuse_freed({"input": x})
        return torch.repeat_interleave(x, repeats, dim, output_size=output_size)
    except (RuntimeError, ValueError, TypeError, IndexError):  # the checks of a large call say what is wrong
        return None


def _by_counts(x: Tensor, repeats: Any, dim: Any, output_size: Any) -> Tensor | None:
    """PyTorch's own function for the indices is slower than NumPy's, and writes out of bounds for some wrong counts."""
    counts = x if repeats is None else repeats
    if type(counts) is not Tensor or counts.dtype not in (torch.int64, torch.int32):
        return None
    refuse_freed({"input": x, "repeats": counts})
    values = counts.clone().numpy()  # a tensor that NumPy has seen cannot be resized
    rows = x.numel() if dim is None else x.shape[dim]
    if not 0 <= int(np.bitwise_or.reduce(values)) <= _PLANNING // (rows or 1):
        return None
    indices = np.arange(rows).repeat(values)
    if output_size is not None and output_size != len(indices):
        return None
    if repeats is None:
        return torch.from_numpy(indices).to(x.dtype, copy=True) if x.dim() == 1 else None
    return (x.flatten() if dim is None else x).index_select(dim or 0, torch.from_numpy(indices))
