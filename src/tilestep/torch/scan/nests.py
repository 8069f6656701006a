"""Tensors in tuples, named tuples, lists and dicts. PyTorch's own trees take longer than a short scan does."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

Structure = Any  # None for a tensor, (type, keys, branches) for a nest, and (type, value) for anything else


def flatten(nest: Any) -> tuple[list[Tensor], Structure]:
    tensors: list[Tensor] = []
    return tensors, _structure(nest, tensors)


def _structure(nest: Any, tensors: list[Tensor]) -> Structure:
    kind = type(nest)
    if kind is tuple or kind is list or (isinstance(nest, tuple) and hasattr(nest, "_fields")):
        return kind, None, tuple([_structure(branch, tensors) for branch in nest])
    if kind is dict or kind is OrderedDict:
        return kind, tuple(nest), tuple([_structure(branch, tensors) for branch in nest.values()])
    if kind is Tensor or isinstance(nest, Tensor):
        return tensors.append(nest)
    return kind, nest


def unflatten(tensors: Iterable[Any], structure: Structure) -> Any:
    return _built(structure, iter(tensors))


def _built(structure: Structure, tensors: Iterator[Any]) -> Any:
    if structure is None:
        return next(tensors)
    if len(structure) == 2:
        return structure[1]
    kind, keys, branches = structure
    parts = [_built(branch, tensors) for branch in branches]
    if keys is not None:
        return kind(zip(keys, parts, strict=True))
    return kind(parts) if kind is tuple or kind is list else kind(*parts)


def others(structure: Structure) -> list[Any]:
    """The leaves that are neither tensors nor None."""
    if structure is None or len(structure) == 2:
        return [] if structure is None or structure[1] is None else [structure[1]]
    return [leaf for branch in structure[2] for leaf in others(branch)]


def mapped(function: Callable[[Tensor], Any], nest: Any) -> Any:
    tensors, structure = flatten(nest)
    return unflatten([function(tensor) for tensor in tensors], structure)
