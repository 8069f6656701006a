"""Plans for sequences whose length changes from call to call.

Building a program takes far longer than running a short sequence. So once a length has been seen to change, the program
is built on symbols. The plan for another length then replays the arithmetic that made the table, and nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from tilestep.ir.symbols import Record, Symbol
from tilestep.ir.types import DType, Shape
from tilestep.runtime.encoding import encode
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Allocation, Program

_MOST_TEMPLATES = 64  # in a family, for lengths between the same powers of two


class Described(NamedTuple):
    """An input of a program. Its strides count elements."""

    dtype: DType
    shape: Shape
    strides: Shape


Build = Callable[[Mapping[str, Described]], Program]


class _Template:
    """The table of a program that was built on a record's symbols."""

    def __init__(self, record: Record, program: Program, hosted: bool) -> None:
        words: list[Any] = encode(program, hosted)
        places = [place for place, word in enumerate(words) if type(word) is Symbol]
        self.record, self.program = record, program
        self._places, self._slots = np.array(places, np.intp), [words[place].slot for place in places]
        self._fixed = np.array([0 if type(word) is Symbol else word for word in words], np.int64)

    def table(self, slots: list[Any]) -> np.ndarray[Any, Any]:
        table = self._fixed.copy()
        table[self._places] = [slots[slot] for slot in self._slots]
        return table

    def program_for(self, slots: list[Any]) -> Program:
        """With a number in the place of each symbol."""

        @cache
        def moved(allocation: Allocation) -> Allocation:
            return replace(allocation, start=plain(allocation.start))

        def plain(item: Any) -> Any:
            if isinstance(item, tuple | list):
                return getattr(item, "_make", type(item))(map(plain, item))
            return slots[item.slot] if type(item) is Symbol else moved(item) if type(item) is Allocation else item

        return Program(**{name: plain(value) for name, value in vars(self.program).items()})


class _ReplayedPlan(Plan):
    def __init__(self, template: _Template, values: list[int], slots: list[Any]) -> None:
        self._template, self._values = template, values
        self._adopt(template.table(slots), template.program)

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        """A call that goes well has no need of it."""
        return self._template.program_for(self._template.record.replay(self._values) or [])


Family = dict[Hashable, list[_Template]]  # of plans that differ only in their lengths, by the magnitudes of those


def plan_for_length(
    families: PlanCache[Family],
    key: Hashable,
    inputs: Mapping[str, Described],
    axes: Mapping[str, int],
    build: Build,
    hosted: bool = False,
) -> Plan:
    """The plan of `build(inputs)`. `axes` gives, for some of the inputs, an axis whose size may change."""
    axes = {name: axis for name, axis in axes.items() if axis < len(inputs[name].shape)}
    if not axes or is_interpreting():
        return Plan(build(inputs), hosted)

    def with_roots(roots: list[Any]) -> dict[str, Described]:
        given, changed = iter(roots), dict(inputs)
        for name, axis in axes.items():
            dtype, shape, strides = inputs[name]
            shape = (*shape[:axis], next(given), *shape[axis + 1 :])
            changed[name] = Described(dtype, shape, tuple([next(given) for _ in strides]))
        return changed

    values = [n for name, axis in axes.items() for n in (inputs[name].shape[axis], *inputs[name].strides)]
    family = families.get((key, *with_roots([None] * len(values)).items()), dict)
    is_first, templates = not family, family.setdefault(values[0].bit_length(), [])
    if is_first:
        return Plan(build(inputs), hosted)
    for template in templates:
        if slots := template.record.replay(values):
            break
    else:
        record = Record(values)
        template = _Template(record, build(with_roots(record.roots)), hosted)
        slots, templates[:] = record.replay(values), [template, *templates[: _MOST_TEMPLATES - 1]]
    assert slots
    return _ReplayedPlan(template, values, slots)
