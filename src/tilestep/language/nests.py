"""Arguments that nest tensors and numbers in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any


def _is_sequence(tree: Any) -> bool:
    return isinstance(tree, (tuple, list)) and not hasattr(tree, "strides")


def leaves(tree: Any) -> list[Any]:
    """The tensors and scalars of an argument, which may nest them in tuples and dicts. None holds nothing."""
    found: list[Any] = []
    _gather((tree,), found)
    return found


def _gather(branches: Any, found: list[Any]) -> None:
    for branch in branches:
        if branch is None:
            continue
        if _is_sequence(branch):
            _gather(branch, found)
        elif isinstance(branch, dict):
            _gather(branch.values(), found)
        else:
            found.append(branch)


def rebuilt(tree: Any, new: Iterable[Any]) -> Any:
    """`tree` with its leaves drawn from `new`."""
    new = iter(new)
    if _is_sequence(tree):
        return getattr(type(tree), "_make", tuple)([rebuilt(branch, new) for branch in tree])
    if isinstance(tree, dict):
        return {key: rebuilt(branch, new) for key, branch in tree.items()}
    return None if tree is None else next(new)


def structure(tree: Any) -> Hashable:
    if _is_sequence(tree):
        return getattr(tree, "_fields", None), *[structure(branch) for branch in tree]
    if isinstance(tree, dict):
        return tuple([(key, structure(branch)) for key, branch in tree.items()])
    return tree is not None


def labels(name: str, tree: Any) -> Iterator[str]:
    """A dotted path for each leaf."""
    if _is_sequence(tree) or isinstance(tree, dict):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        for key, branch in zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True):
            yield from labels(f"{name}.{key}", branch)
    elif tree is not None:
        yield name
