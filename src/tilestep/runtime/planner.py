"""The planner: from a function that builds programs, a plan for each call's layouts.

Building a program takes far longer than running a small one. So once a size has been seen to change, the program is
built on a symbol for it. The plan for another size then replays the arithmetic that made the table, and nothing else.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilestep.backends.cpu.target import host
from tilestep.ir.symbols import Record
from tilestep.ir.types import dense_strides
from tilestep.runtime import memo, stored
from tilestep.runtime.arrays import Array
from tilestep.runtime.encoding import encode
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Layout, Program, is_dense
from tilestep.runtime.recent import Recent, recipe_for
from tilestep.runtime.system import caches
from tilestep.runtime.template import Filled, Template
from tilestep.runtime.threads import get_num_threads

Build = Callable[..., Program]
Axes = Callable[..., Mapping[str, int | Collection[int]]]

_FEWEST_TEMPLATES = 16
_PLAN_BYTES, _TEMPLATE_BYTES = 8 << 20, 32 << 20  # what a planner keeps, by the estimates below


def _plan_bytes(planned: tuple[Plan, _Variant | None]) -> int:
    return 2048 + (0 if planned[0].table is None else planned[0].table.nbytes)


class _Variant(NamedTuple):
    """A template, and the call that it was built for."""

    call: _Call
    family: Hashable
    symbols: list[int]  # the positions among the call's numbers of those that may differ
    template: Template
    recipe: Filled | None
    program_for: Callable[[Mapping[str, Layout], list[int]], Program]

    def plan(self, call: _Call) -> Plan | None:
        """None unless it holds for this call."""
        numbers, expected = call.numbers, self.call.numbers.copy()
        if call.form != self.call.form:
            return None
        for position in self.symbols:
            expected[position] = numbers[position]
        roots = [numbers[position] for position in self.symbols]
        if expected != numbers or (slots := self.template.replay(roots)) is None:
            return None
        return Plan.of(self.template.table(slots), partial(self.program_for, call.inputs, roots))


@dataclass(eq=False)
class _Family:
    """Calls that differ only in numbers that may become symbols."""

    first: list[int]
    changed: set[int]  # positions among the numbers
    variants: list[_Variant] = field(default_factory=list)


class Planner:
    """Plans the programs that `build(inputs, *details)` gives, where `inputs` maps names to layouts.

    `varying` and `symbolic` take the same arguments as `build`, and give an axis or several for some of the inputs.
    Those of `varying` (by default, all) become symbols once their sizes have changed; those of `symbolic` are symbols
    from the first call. A `key` stands for all else that `build` depends on. With one, plans are also kept in the
    compile cache, under it and the `repr` of the details. `Plan` says what `hosted` means.
    """

    def __init__(
        self,
        build: Build,
        varying: Axes | None = None,
        hosted: bool = False,
        symbolic: Axes | None = None,
        key: str | None = None,
    ) -> None:
        self.build, self.varying, self.hosted, self.symbolic, self.key = build, varying, hosted, symbolic, key
        self.recent = Recent()
        """`recent[kind]` is like `Plan.entry`, for any sizes that the latest plans of that kind hold for."""
        self._plans: memo.PlanCache[tuple[Plan, _Variant | None]] = memo.PlanCache(_PLAN_BYTES, _plan_bytes)
        self.clear()
        memo.register(self)

    def plan(self, inputs: Mapping[str, Layout], *details: Hashable, kind: Hashable = None) -> Plan:
        """A `kind` lets `recent` serve later calls. It must settle the details and the names of the inputs.

        `recent` takes the sizes of each input from the array in its position. It checks only what `build` does.
        """
        plan, variant = self._plans.get((details, *inputs.items()), lambda: self._new_plan(inputs, details))
        if kind is not None and plan.table is not None and variant:
            self.recent.add(kind, plan.table, variant.recipe)
        return plan

    def plan_with_family(self, inputs: Mapping[str, Layout], *details: Hashable) -> tuple[Plan, Callable[..., Any]]:
        """Also gives the entry of `recent` for the calls that differ from this one only in sizes that may vary."""
        plan, variant = self._plans.get((details, *inputs.items()), lambda: self._new_plan(inputs, details))
        if plan.table is None or variant is None:
            return plan, plan.entry
        return plan, self.recent.add(variant.family, plan.table, variant.recipe)

    def clear(self) -> None:
        self.recent.clear()
        self._plans.clear()
        self._families: dict[Hashable, _Family] = {}
        self._by_age: deque[tuple[Hashable, _Family, _Variant, int]] = deque()
        self._latest: list[_Variant] = []
        self._counted: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Plans hold addresses, so a copy starts empty."""
        return type(self), (self.build, self.varying, self.hosted, self.symbolic, self.key)

    def _new_plan(self, inputs: Mapping[str, Layout], details: tuple[Hashable, ...]) -> tuple[Plan, _Variant | None]:
        call = _Call(inputs, details)
        if memo.is_interpreting():
            return Plan(self.build(call.layouts({}), *details), self.hosted), None
        for variant in self._candidates(call):
            if plan := variant.plan(call):
                self._latest = [variant]
                return plan, variant
        raise AssertionError("a variant holds for the call that it was built for")

    def _candidates(self, call: _Call) -> Iterator[_Variant]:
        """The likeliest to hold come first, and the last is new."""
        yield from self._latest
        numbers, arguments = call.numbers, (call.inputs, *call.details)
        symbolic = call.positions(self.symbolic(*arguments)) if self.symbolic else set()
        free = symbolic | (call.positions(self.varying(*arguments), True) if self.varying else {*range(len(numbers))})
        family = self._families.get(key := call.without(free)) or _Family(numbers, symbolic)
        yield from sorted(family.variants, key=lambda variant: variant.call.magnitudes != call.magnitudes)
        family.changed |= {position for position in free if numbers[position] != family.first[position]}
        variant = self._new_variant(call, key, sorted(family.changed), family.first)
        self._keep(key, family, variant)
        yield variant

    def _new_variant(self, call: _Call, family: Hashable, symbols: list[int], first: list[int]) -> _Variant:
        values, build, details = [call.numbers[position] for position in symbols], self.build, call.details
        name = self.key and repr((self.key, call.without(symbols), self.hosted, _settings()))

        def variant(template: Template, program_for: Callable[..., Program]) -> _Variant:
            return _Variant(call, family, symbols, template, recipe_for(template, call.roots(symbols)), program_for)

        if name and (template := stored.load(name, values)):
            return variant(template, lambda inputs, _: build(inputs, *details))
        record = Record(values, [root for root, position in enumerate(symbols) if values[root] != first[position]])
        program = build(call.layouts(dict(zip(symbols, record.roots, strict=True))), *details)
        template = encode(program, self.hosted, record)
        if name:
            stored.save(name, values, template)
        return variant(template, lambda _, roots: program.at(record.replay(roots) or []))

    def _keep(self, key: Hashable, family: _Family, variant: _Variant) -> None:
        self._families[key] = family
        family.variants.append(variant)
        nbytes = self._added_bytes(variant.template)
        self._by_age.append((key, family, variant, nbytes))
        self._bytes += nbytes
        while self._bytes > _TEMPLATE_BYTES and len(self._by_age) > _FEWEST_TEMPLATES:
            key, family, oldest, nbytes = self._by_age.popleft()
            self._bytes -= nbytes
            family.variants = [other for other in family.variants if other is not oldest]
            if not family.variants:
                self._families.pop(key, None)
            self._plans.clear()  # they would keep it alive

    def _added_bytes(self, template: Template) -> int:
        """Constants count where they first appear: weights are shared, but not a mask made for one size."""
        owners = {id(owner): owner for owner in map(_owner, template.constants) if id(owner) not in self._counted}
        self._counted.update(owners)
        tables = 8192 + 64 * template.words.size + 200 * len(template.replay.values)
        return tables + sum(owner.nbytes for owner in owners.values())


class _Call:
    """The layouts of a call as one list of numbers: each input's sizes, and then its strides unless it is dense."""

    def __init__(self, inputs: Mapping[str, Layout], details: tuple[Hashable, ...]) -> None:
        self.inputs, self.details = dict(inputs), details
        self.numbers: list[int] = []
        self.spans: dict[str, range] = {}
        self.form: list[Hashable] = [details]  # all else that describes it
        for name, (dtype, shape, strides) in inputs.items():
            start = len(self.numbers)
            self.numbers += shape if is_dense(shape, strides) else (*shape, *strides)
            self.spans[name] = range(start, len(self.numbers))
            self.form.append((name, dtype, len(shape), len(self.numbers)))

    @property
    def magnitudes(self) -> list[int]:
        return [*map(int.bit_length, self.numbers)]

    def positions(self, axes: Mapping[str, int | Collection[int]], with_strides: bool = False) -> set[int]:
        found: set[int] = set()
        for name in axes.keys() & self.spans.keys():
            span, rank, own = self.spans[name], len(self.inputs[name][1]), axes[name]
            own = [own] if isinstance(own, int) else own
            found.update([span[axis % rank] for axis in own if -rank <= axis < rank])
            found.update(span[rank:] if with_strides else ())
        return found

    def without(self, positions: Collection[int]) -> Hashable:
        """All that describes the call but the numbers at these positions."""
        return *self.form, *[None if at in positions else number for at, number in enumerate(self.numbers)]

    def roots(self, positions: list[int]) -> list[tuple[int, int, bool, int]]:
        """Where native code finds these numbers."""
        places = []
        for array, ((dtype, shape, _), span) in enumerate(zip(self.inputs.values(), self.spans.values(), strict=True)):
            places += [(array, axis, False, 1) for axis in range(len(shape))]
            places += [(array, axis, True, dtype.itemsize) for axis in range(len(span) - len(shape))]
        return [places[position] for position in positions]

    def layouts(self, replacements: Mapping[int, int]) -> dict[str, Layout]:
        layouts = {}
        for name, (dtype, shape, _) in self.inputs.items():
            numbers = tuple([replacements.get(position, self.numbers[position]) for position in self.spans[name]])
            sizes = numbers[: len(shape)]
            layouts[name] = Layout(dtype, sizes, numbers[len(shape) :] or dense_strides(sizes))
        return layouts


def _settings() -> Hashable:
    """What steers schedules and kernels, besides the source, which keys the whole cache."""
    return host(), get_num_threads(), caches(), os.environ.get("TILESTEP_CHECKED")


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array
