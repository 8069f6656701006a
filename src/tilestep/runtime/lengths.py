"""Plans for sequences whose length changes from call to call.

Building a program takes far longer than running a short sequence. But between two powers of two, a plan's table is
usually a linear function of the length. Once a few lengths have been seen, that function is fitted and checked, and
a plan for a new length is one vector operation.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilestep.ir.types import DType, Shape
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan, encode
from tilestep.runtime.program import Buffer, Program

_SHORTEST = 32  # there are few shorter lengths, and their schedules differ
_SEEN_BEFORE_FITTING = 3  # a fit costs as much as this many plans


class Described(NamedTuple):
    """An input of a program. Its strides count elements."""

    dtype: DType
    shape: Shape
    strides: Shape


class _Stretchy(NamedTuple):
    """An input with its length left out: each size and stride is (constant, factor of the length)."""

    dtype: DType
    shape: tuple[tuple[int, int], ...]
    strides: tuple[tuple[int, int], ...]

    @staticmethod
    def of(given: Described, axis: int, length: int) -> _Stretchy:
        whole = length * abs(given.strides[axis])
        shape = [(0, 1) if i == axis else (n, 0) for i, n in enumerate(given.shape)]
        strides = [(0, n // length) if 0 < whole <= n and n % length == 0 else (n, 0) for n in given.strides]
        return _Stretchy(given.dtype, tuple(shape), tuple(strides))

    def at(self, length: int) -> Described:
        shape, strides = (tuple([a + b * length for a, b in part]) for part in (self.shape, self.strides))
        return Described(self.dtype, shape, strides)


Build = Callable[[Mapping[str, Described]], Program]


class _Fit(NamedTuple):
    longest: int
    program: Program  # for the longest
    table: np.ndarray[Any, Any]
    slope: np.ndarray[Any, Any]


class _FittedPlan(Plan):
    def __init__(self, fit: _Fit, length: int, build: Callable[[], Program]) -> None:
        self._build = build
        self._adopt(fit.table - fit.slope * (fit.longest - length), fit.program)

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        """Needed only to explain the plan, or an error."""
        return self._build()


_Family = list[Any]  # [how many lengths have been seen, the fit or None]


def plan_for_length(
    families: PlanCache[_Family],
    key: Hashable,
    inputs: Mapping[str, Described],
    axes: Mapping[str, int],
    build: Build,
    hosted: bool = False,
) -> Plan:
    """The plan of `build(inputs)`. `axes` gives, for some of the inputs, the axis whose size is the length."""
    lengths = {inputs[name].shape[axis] if axis < len(inputs[name].shape) else 0 for name, axis in axes.items()}
    if len(lengths) != 1 or (length := lengths.pop()) < _SHORTEST or is_interpreting():
        return Plan(build(inputs), hosted)
    stretchy = {name: _Stretchy.of(inputs[name], axis, length) for name, axis in axes.items()}
    family = families.get((key, length.bit_length(), *{**inputs, **stretchy}.items()), lambda: [0, None])
    if family[1]:
        return _FittedPlan(family[1], length, lambda: build(inputs))
    plan = Plan(build(inputs), hosted)
    family[0] += 1
    if family[0] == _SEEN_BEFORE_FITTING:
        family[1] = _fitted(length, lambda n: build({**inputs, **{k: v.at(n) for k, v in stretchy.items()}}), hosted)
    return plan


def _address(buffer: Buffer) -> int:
    return 0 if buffer.allocation.array is None else buffer.allocation.array.ctypes.data


def _fitted(length: int, build: Callable[[int], Program], hosted: bool) -> _Fit | None:
    longest = (1 << length.bit_length()) - 1
    lengths = longest, longest - 1, (longest + 1) // 2
    try:
        model, *others = programs = [build(n) for n in lengths]
    except ValueError:  # say, a graph that needs an even length
        return None
    for program in others:
        if [launch.function for launch in program.launches] != [launch.function for launch in model.launches]:
            return None
        # Temporaries stay where they are for the longest, and so have room.
        program.temporary_bytes = model.temporary_bytes
        for i, like in enumerate(model.launches):
            program.launches[i] = program.launches[i]._replace(seconds=like.seconds)
            for arg, twin in zip(program.launches[i].args, like.args, strict=True):
                if type(arg) is Buffer:
                    if _address(arg) != _address(twin):  # a constant that was made for this length
                        return None
                    arg.allocation.start = twin.allocation.start
    table, next_longest, shortest = (encode(program, hosted) for program in programs)
    slope = table - next_longest
    return _Fit(longest, model, table, slope) if (table - slope * (longest - lengths[2]) == shortest).all() else None
