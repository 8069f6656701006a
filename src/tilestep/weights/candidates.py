"""The recurrent layers that a file or mapping holds, and the choice among them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilestep.runtime.arrays import Array

Prefix = str | Sequence[str] | None
KINDS = {1: "RNN", 3: "GRU", 4: "LSTM"}  # by the number of gates
NUMBERED = re.compile(r"(.+)_l(0|[1-9]\d*)(_reverse)?")


class Refused(ValueError):
    """Says why a file that may be whole was not loaded."""


@dataclass
class Candidate:
    """One or more recurrent layers that could become a stack."""

    name: str
    kind: str | None  # None if the shapes fit none of `KINDS`
    weights: dict[str, Array] = field(default_factory=dict)  # under PyTorch's names
    options: dict[str, object] = field(default_factory=dict)  # of the cell, as far as the file records them
    unrecorded: dict[str, str] = field(default_factory=dict)  # options that the caller must give, and why
    parts: set[str] = field(default_factory=set)  # those of the file's that it accounts for
    batch_first: bool = False
    refusal: str | None = None  # why no stack computes it
    follows: str | None = None  # the one whose output is its input
    summed: float | None = None  # the model adds its two directions, times this, where a stack joins them
    mask_value: float | None = None  # of a Keras `Masking` layer before it
    zero_output_for_mask: bool | None = None

    def __str__(self) -> str:
        return f"{self.name!r} ({self.kind or 'another cell'})"

    @property
    def form(self) -> tuple[object, ...]:
        """What the layers of one stack have in common."""
        inputs = ("weight_ih_l0", "weight_ih_l0_reverse")
        shapes = {name: (a.shape[: 1 if name in inputs else None], a.dtype) for name, a in self.weights.items()}
        return self.kind, self.options, self.batch_first, self.refusal, shapes


class Contents(NamedTuple):
    candidates: list[Candidate]
    parts: list[str]  # the names of all its weights or, in a Keras file, layers


def choose(candidates: Sequence[Candidate], prefix: Prefix, kind: str | None, source: str) -> Candidate:
    """The one stack of this `kind` that `prefix` leaves. Several prefixes are stacked in their order."""
    if not candidates:
        raise ValueError(f"{source} holds no recurrent weights, such as weight_ih_l0 or an LSTM, GRU or RNN layer")
    if prefix is not None and not isinstance(prefix, str):
        if not isinstance(prefix, Sequence) or not prefix or not all(isinstance(part, str) for part in prefix):
            raise TypeError(f"prefix is {prefix!r}; expected a name, or a list of names")
        return _stacked([choose(candidates, part, kind, source) for part in prefix], source)
    named = candidates if prefix is None else _named(candidates, prefix)
    if not named:
        raise ValueError(f"{source} holds nothing under {prefix!r}; it has {_listed(candidates)}")
    fitting = [one for one in named if kind in (None, one.kind)] or [one for one in named if one.kind is None]
    if not fitting:
        raise ValueError(f"{source} holds no {kind}{f' under {prefix!r}' if prefix else ''}; it has {_listed(named)}")
    chains = _chains(fitting)
    if len(chains) > 1:
        raise ValueError(f"{source} holds several candidates; choose with a prefix: {_listed(fitting)}")
    if refused := next((one for one in chains[0] if one.refusal), None):
        raise ValueError(f"{refused} in {source} cannot become a stack: {refused.refusal}")
    return _stacked(chains[0], source)


def _listed(candidates: Sequence[Candidate]) -> str:
    return ", ".join(" + ".join(map(str, chain)) for chain in _chains(candidates))


def _named(candidates: Sequence[Candidate], prefix: str) -> list[Candidate]:
    """Those with this name, or else with these whole words in their name."""

    def words(name: str) -> str:
        return "." + re.sub(r"[./]+", ".", name).strip("._") + "."

    return (
        [one for one in candidates if one.name == prefix]
        or [one for one in candidates if words(one.name) == words(prefix)]
        or [one for one in candidates if words(prefix) in words(one.name)]
    )


def _chains(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Layers that feed one another and are alike make one stack."""
    chains: list[list[Candidate]] = []
    by_last: dict[str | None, list[Candidate]] = {}
    for one in candidates:
        if one.follows in by_last and by_last[one.follows][-1].form == one.form:
            chain = by_last.pop(one.follows)
        else:
            chains.append(chain := [])
        chain.append(one)
        by_last[one.name] = chain
    return chains


def _stacked(chain: Sequence[Candidate], source: str) -> Candidate:
    first = last = chain[0]
    weights, unrecorded, parts = dict(first.weights), dict(first.unrecorded), set(first.parts)
    for one in chain[1:]:
        if (one.kind, one.options) != (first.kind, first.options):
            raise ValueError(f"{first} and {one} in {source} have different cells, so they make no stack")
        if one.mask_value is not None:
            raise ValueError(f"{one} in {source} has a Masking layer before it, so it can only begin a stack")
        below = sum(name.startswith("weight_ih") and not name.endswith("_reverse") for name in weights)
        for name, array in one.weights.items():
            if match := NUMBERED.fullmatch(name):
                if last.summed and name.startswith("weight_ih_l0"):  # W (f + b) is [W W] [f b]
                    array = np.tile(array * array.dtype.type(last.summed), (1, 2))
                name = f"{match[1]}_l{int(match[2]) + below}{match[3] or ''}"
            weights[name] = array
        unrecorded |= one.unrecorded
        parts |= one.parts
        last = one
    outputs = replace(first, summed=last.summed, zero_output_for_mask=last.zero_output_for_mask)
    return replace(outputs, weights=weights, unrecorded=unrecorded, parts=parts)
