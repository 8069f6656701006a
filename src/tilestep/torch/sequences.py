"""`PackedSequence`: its rows, and the order of its sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def sequences_in(packed: PackedSequence, state: Tensor | None = None) -> int:
    """A compiler cannot read the batch sizes. It takes a state's word, which the operator checks when it runs."""
    if not torch.compiler.is_compiling():
        return int(packed.batch_sizes[0])
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    return state.shape[1] if state is not None and state.dim() >= 3 else int(packed.batch_sizes[0])


def reordered(state: Tensor, indices: Tensor | None, axis: int = 1) -> Tensor:
    return state if indices is None else state.index_select(axis, indices)


def repacked(rows: Tensor, like: PackedSequence) -> PackedSequence:
    return PackedSequence(rows, like.batch_sizes, like.sorted_indices, like.unsorted_indices)


def rows_of(name: str, value: Any, input: Any) -> Tensor:
    """An argument that goes with `input` step by step, and so may be packed as that is."""
    if isinstance(value, PackedSequence):
        if value is not input and not (isinstance(input, PackedSequence) and _order(value) == _order(input)):
            raise ValueError(f"{name} is packed, but not with the lengths and order of the input")
        return value.data
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; expected a tensor")
    return value


def _order(packed: PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = packed.batch_sizes.tolist(), packed.sorted_indices
    return sizes, list(range(sizes[0])) if order is None else order.tolist()
