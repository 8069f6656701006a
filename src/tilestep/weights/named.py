"""Weights under PyTorch's names, behind any prefix and inside any dictionaries."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from tilestep.ops.recurrent import TORCH_NAMES
from tilestep.runtime.arrays import Array, as_array
from tilestep.weights.candidates import KINDS, NUMBERED, Candidate, Contents, Refused

MAX_NESTING = 64
MAX_ALIASES = 16  # of one dictionary. Following all of them could take time exponential in the file's size
_ANCHOR = re.compile(r"(.*?)(?:weight_[ih]h_l\d+(?:_reverse)?|(weight|(?<![a-zA-Z])w)_ih)", re.DOTALL)
# What parametrisations, weight_norm and pruning save in a weight's place.
_INGREDIENT = re.compile(
    r"(.*?)(?:parametrizations\.\w+_(?:l\d+(?:_reverse)?|[ih]h)\.original\d*"
    r"|(?:weight|bias)_(?:ih|hh|hr)(?:_l\d+(?:_reverse)?)?_(?:g|v|orig))",
    re.DOTALL,
)


def in_mapping(weights: object) -> Contents:
    flat = dict(_flattened(weights, "", (), defaultdict(list)))
    candidates, keys = among(flat, flat.__getitem__)
    return Contents(candidates, [key for key in keys if hasattr(flat[key], "shape")])


def _flattened(
    tree: object, path: str, parents: tuple[int, ...], visits: defaultdict[int, list[object]]
) -> Iterator[tuple[str, object]]:
    if len(parents) > MAX_NESTING:
        raise Refused(f"the weights are nested more than {MAX_NESTING} deep")
    if id(tree) in parents or len(visits.get(id(tree), ())) == MAX_ALIASES:
        return
    if isinstance(tree, Mapping):
        branches: Iterable[tuple[object, object]] = tree.items()
    elif isinstance(tree, list | tuple) and any(isinstance(item, Mapping) for item in tree):
        branches = enumerate(tree)
    else:
        yield path[:-1], tree
        return
    visits[id(tree)].append(tree)  # which also keeps its id from being used again
    for key, branch in branches:
        yield from _flattened(branch, f"{path}{key}.", (*parents, id(tree)), visits)


def among(keys: Iterable[str], read: Callable[[str], object]) -> Contents:
    """Only the recurrent weights are read."""
    keys = list(keys)
    anchors = [match for match in map(_ANCHOR.fullmatch, keys) if match]
    groups = {anchor[1]: Candidate(anchor[1], None) for anchor in anchors}
    numbered = {anchor[1] for anchor in anchors if not anchor[2]}
    for match in filter(None, map(_INGREDIENT.fullmatch, keys)):
        groups.setdefault(match[1], Candidate(match[1], None)).refusal = (
            f"it has {match[0]!r} in place of a weight; before saving, call PyTorch's "
            "remove_parametrizations, remove_weight_norm or prune.remove"
        )
    for key in keys:
        cuts = range(len(key), key.rfind("."), -1)  # the longest prefix that leaves no dot
        prefix = next((key[:cut] for cut in cuts if key[:cut] in groups), None)
        if prefix is None or not (name := _stack_name(key[len(prefix) :], prefix in numbered)):
            continue
        if (value := read(key)) is not None:
            groups[prefix].weights[name] = as_array(value, key)
            groups[prefix].parts.add(key)
    return Contents([replace(group, kind=_kind(group.weights)) for group in groups.values()], keys)


def _stack_name(name: str, numbered: bool) -> str | None:
    """A near miss, such as `weight_hh_l0_raw`, is kept for the stack to refuse: dropping it would change the model."""
    near = name.startswith(("weight_", "bias_"))
    if numbered:
        return name if near or NUMBERED.fullmatch(name) else None
    return f"{TORCH_NAMES.get(name, name)}_l0" if near or name in TORCH_NAMES else None


def _kind(weights: Mapping[str, Array]) -> str | None:
    if "weight_hr_l0" in weights or "weight_hn_l0" in weights:
        return "LSTM" if "weight_hr_l0" in weights else "GRU"
    w_ih, w_hh = weights.get("weight_ih_l0"), weights.get("weight_hh_l0")
    if w_ih is None or w_hh is None or w_hh.ndim != 2 or w_ih.shape[:1] != w_hh.shape[:1]:
        return None
    return next((kind for gates, kind in KINDS.items() if len(w_hh) == gates * w_hh.shape[1]), None)
