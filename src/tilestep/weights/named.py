"""Weights under PyTorch's names, behind any prefix and inside any dictionaries."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tilestep.ops.recurrent.stack import TORCH_NAMES
from tilestep.runtime.arrays import Array, as_array
from tilestep.weights.found import KINDS, NUMBERED, Found

MAX_NESTING = 64
_ANCHOR = re.compile(r"(.*?)(?:weight_[ih]h_l\d+(?:_reverse)?|(weight|(?<![a-zA-Z])w)_ih)", re.DOTALL)


def in_mapping(weights: Any) -> list[Found]:
    flat = dict(_flattened(weights, "", ()))
    return among(flat, flat.__getitem__)


def _flattened(tree: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if len(parents) > MAX_NESTING:
        raise ValueError(f"the weights are nested more than {MAX_NESTING} deep")
    if isinstance(tree, Mapping):
        branches: Iterable[tuple[Any, Any]] = tree.items()
    elif isinstance(tree, list | tuple) and any(isinstance(item, Mapping) for item in tree):
        branches = enumerate(tree)
    else:
        yield path[:-1], tree
        return
    if id(tree) not in parents:
        for key, branch in branches:
            yield from _flattened(branch, f"{path}{key}.", (*parents, id(tree)))


def among(keys: Iterable[str], read: Callable[[str], Any]) -> list[Found]:
    """Only the recurrent weights are read."""
    keys, found = list(keys), []
    for prefix, one_cell in dict.fromkeys(match.groups() for match in map(_ANCHOR.fullmatch, keys) if match):
        own = {key[len(prefix) :]: key for key in keys if key.startswith(prefix) and "." not in key[len(prefix) :]}
        weights = {}
        for name, key in own.items():
            if (new := _stack_name(name, one_cell is not None)) and (value := read(key)) is not None:
                weights[new] = as_array(value, key)
        found.append(Found(prefix, _kind(weights), weights))
    return found


def _stack_name(name: str, one_cell: bool) -> str | None:
    """A near miss, such as `bias_hh_l0_orig`, is kept for the stack to refuse: dropping it would change the model."""
    near = name.startswith(("weight_", "bias_"))
    if one_cell:
        return f"{TORCH_NAMES.get(name, name)}_l0" if near or name in TORCH_NAMES else None
    anchor = _ANCHOR.fullmatch(name)
    return name if (near or NUMBERED.fullmatch(name)) and not (anchor and anchor[1]) else None


def _kind(weights: Mapping[str, Array]) -> str | None:
    if "weight_hr_l0" in weights or "weight_hn_l0" in weights:
        return "LSTM" if "weight_hr_l0" in weights else "GRU"
    w_ih, w_hh = weights.get("weight_ih_l0"), weights.get("weight_hh_l0")
    if w_ih is None or w_hh is None or w_hh.ndim != 2 or w_ih.shape[:1] != w_hh.shape[:1]:
        return None
    return next((kind for gates, kind in KINDS.items() if len(w_hh) == gates * w_hh.shape[1]), None)
