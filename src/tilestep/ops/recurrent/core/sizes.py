"""The named sizes in a cell's declaration, and the numbers that a call's arrays give them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tilestep.language as ts

MAX_FEATURES = 1 << 16  # along any axis but those of the steps and the batch

Dimension = int | str  # a number, "H" (the hidden units), "P" (the first state's width, if it is projected) or any name
Dimensions = tuple[Dimension, ...]
Declared = Dimension | Sequence[Dimension]


def dimensions(name: str, declared: Declared) -> Dimensions:
    found = tuple(declared) if isinstance(declared, tuple | list) else (declared,)
    if not all((type(n) is str and n.isidentifier()) or (type(n) is int and n > 0) for n in found):
        raise ValueError(f'{name} has shape {found}; expected positive ints, and names such as "H"')
    return found


class Sizes(NamedTuple):
    """0 stands for a size that the cell does not have, or that is not yet known."""

    hidden: int
    output: int  # the size "P": the width of the first state, unless the cell declares its shape
    others: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def named(known: Mapping[str, int], projected: bool) -> Sizes:
        hidden, output = known.get("H", 0), known.get("P", 0)
        others = tuple(sorted((name, size) for name, size in known.items() if name not in ("H", "P")))
        return Sizes(hidden, output, others) if projected else Sizes(hidden or output, hidden or output, others)

    @property
    def known(self) -> dict[str, int]:
        return {name: size for name, size in (("H", self.hidden), ("P", self.output), *self.others) if size}

    def of(self, declared: Dimensions) -> ts.Shape:
        known = self.known
        if missing := [n for n in declared if isinstance(n, str) and n not in known]:
            raise ValueError(f"the size {missing[0]!r} is needed before any input is seen, and no weight gives it")
        return tuple([known[n] if isinstance(n, str) else n for n in declared])


def learn(known: dict[str, int], name: str, declared: Dimensions, shape: ts.Shape) -> None:
    """Each name that has no size yet takes that of its axis, among the last of `shape`."""
    if len(shape) < len(declared):
        raise ValueError(f"{name} has shape {tuple(shape)}; expected it to end in {declared}")
    for dimension, size in zip(declared, shape[len(shape) - len(declared) :], strict=True):
        if isinstance(dimension, str) and not 0 < known.setdefault(dimension, int(size)) <= MAX_FEATURES:
            raise ValueError(f"{name} has shape {tuple(shape)}; expected {dimension} from 1 to {MAX_FEATURES:,}")
