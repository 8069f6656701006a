"""The tables and recipes that served the latest calls of each kind; `native.recent` runs them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tilestep.ir.symbols import OPERATIONS
from tilestep.runtime.native.layout import RECENT_TABLES, Table
from tilestep.runtime.template import Filled, Template
from tilestep.runtime.threads import RUNTIME

_KINDS, _RECIPES = 256, 48
_MOST_SLOTS = 8192  # they lie on the stack
_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}


class Recent(dict[Hashable, Callable[..., Any]]):
    def __missing__(self, kind: Hashable) -> Callable[..., None]:
        return _nothing_fits

    def add(self, kind: Hashable, table: Filled, recipe: Filled | None) -> Callable[..., Any]:
        if (entry := self.get(kind)) is None:
            if len(self) >= _KINDS:
                self.clear()
            entry = self[kind] = RUNTIME.first_that_fits([], [], bool(table[Table.HOSTED]))
        tables, recipes = entry.__self__  # type: ignore[attr-defined]
        tables[:] = [table, *[other for other in tables if other is not table][: RECENT_TABLES - 1]]
        if recipe is not None and all(other is not recipe for other in recipes):
            # The first stays, as it was built for the first sizes alone and may be faster for them.
            recipes[:] = [*recipes[:1], *recipes[1:][2 - _RECIPES :], recipe]
        return entry

    def clear(self) -> None:
        for entry in list(self.values()):
            for items in entry.__self__:  # type: ignore[attr-defined]
                items.clear()  # a caller may have kept the entry
        super().clear()


def _nothing_fits(*arrays: Any) -> None:
    return None


def recipe_for(template: Template, roots: Sequence[tuple[int, int, bool, int]]) -> Filled | None:
    """`roots` has a `layout.Root` for each symbol."""
    (values, steps), (places, sources) = template.replay, template.sizes
    made = dict.fromkeys([*range(len(roots)), *(step.result for step in steps)])
    constants = [*dict.fromkeys(slot for step in steps for slot in (step.a, step.b) if slot not in made)]
    slots = {old: new for new, old in enumerate([*range(len(roots)), *constants, *(step.result for step in steps)])}
    if len(slots) > _MOST_SLOTS:
        return None
    linked = template.linked
    words = [len(roots), len(roots) + len(constants), len(slots), len(places), linked.size, linked.ctypes.data]
    words += [word for root in roots for word in root]
    words += np.array([values[slot] for slot in constants], np.float64).view(np.int64).tolist()
    for operation, a, b, result, is_guard in steps:
        words += _NUMBERS[operation], slots[a], slots[b], int(values[result]) if is_guard else -1
    words += [word for place, source in zip(places, sources, strict=True) for word in (place, slots[source])]
    recipe = np.array(words, np.int64).view(Filled)
    recipe.template = template
    return recipe
