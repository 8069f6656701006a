"""The programs that one export needs: a schedule may compare its free sizes, and each outcome gives another."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.cpu.target import Target
from tilestep.export.sampling import Space, judged, values_at
from tilestep.graph import Unsupported
from tilestep.ir.symbols import Record, Replay, Symbol
from tilestep.ir.types import DType
from tilestep.laziness import cached_property
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Launch, Program

MAX_SIZE = (1 << 31) - 1
_MOST_VARIANTS, _MOST_REFUSALS = 48, 200


class Declared(NamedTuple):
    """A dense input. A name in its shape stands for a free size."""

    dtype: DType
    shape: tuple[int | str, ...]


class Source(NamedTuple):
    """Something to export."""

    build: Callable[[Mapping[str, int], Target], Program]  # given the free sizes, as symbols
    sizes: Mapping[str, range] = {}
    optional: Collection[str] = ()  # inputs that may be NULL, for zeros
    in_place: bool = False  # an input may be the array that receives an output of its type and shape
    is_bounded: bool = False  # the user has given each size a maximum

    def limited(self, maxima: Mapping[str, int]) -> Source:
        sizes = dict(self.sizes)
        for name, most in maxima.items():
            if name not in sizes:
                raise ValueError(f"{name!r} was given a maximum, but the free sizes are: {', '.join(sizes) or 'none'}")
            sizes[name] = range(sizes[name].start, checked_size(f"the maximum of {name}", most) + 1)
        return self._replace(sizes=sizes, is_bounded=len(maxima) == len(sizes))


def checked_size(name: str, size: object) -> int:
    if not isinstance(size, numbers.Integral) or not 1 <= int(size) <= MAX_SIZE:
        raise ValueError(f"{name} is {size!r}; expected a whole number from 1 to {MAX_SIZE:,}")
    return int(size)


def declaring(
    inputs: Mapping[str, Declared], add: Callable[[Program], None], steady: Collection[str] = ()
) -> Callable[[Mapping[str, int], Target], Program]:
    """A `build` that declares these inputs, and leaves the rest to `add`."""

    def build(sizes: Mapping[str, int], target: Target) -> Program:
        program = Program(target=target, threads=1, is_exported=True)
        for name, (dtype, declared) in inputs.items():
            shape = [sizes[n] if isinstance(n, str) else n for n in declared]
            program.input(name, shape, dtype).allocation.steady = name in steady
        add(program)
        return program

    return build


@dataclass(eq=False)
class Variant:
    """A program on the symbols of a record. Exported code tests the conditions before it runs the program."""

    record: Record
    conditions: Replay
    program: Program
    grids: list[tuple[int, ...]]  # of its launches, on one thread
    points: Array  # that it was seen to serve: a row of free sizes for each
    most: list[int]  # of each size that it may serve: just short of the next that was tried

    @cached_property
    def least(self) -> list[int]:
        return self.points.min(axis=0).tolist()

    @property
    def output_sizes(self) -> list[int]:
        return [output.size for output in self.program.outputs]

    def at(self, points: Array, number: Any) -> Array:
        """What one of its numbers is at each of the points."""
        if type(number) is not Symbol:
            return np.full(len(points), number)
        return values_at(self.record.formula([number]), points, number.slot)


def variants(source: Source, target: Target) -> list[Variant]:
    """One for each way that the guards were found to go. The first has the formulas for the outputs' shapes."""
    space = Space(list(source.sizes.values()))
    built: list[tuple[Record, Replay, Program, list[tuple[int, ...]]]] = []
    errors: list[Exception] = []
    cases: list[Replay] = []
    left = tried = space.spread()
    while len(left):
        if len(built) == _MOST_VARIANTS or len(errors) == _MOST_REFUSALS:
            raise _too_many(source.sizes) if built else errors[0]
        record = Record((point := space.most_typical(left)).tolist())
        try:
            program = source.build(dict(zip(source.sizes, record.roots, strict=True)), target)
            grids = [*map(_grid, program.launches)]
            built.append((record, record.conditions(), program, grids))
        except (ValueError, IndexError, ZeroDivisionError) as error:  # there is no program for these sizes
            if isinstance(error, Unsupported) and not cases:
                raise
            errors.append(error)
        if not source.sizes:
            break
        cases.append(conditions := record.conditions())
        _refuse_pins(source, record, tried)
        holds, too_large = judged(conditions, left)
        new = space.around(point, conditions, left[holds])
        left, tried = left[~holds & ~too_large], np.vstack([tried, new])
        for case in reversed(cases):
            new = new[~np.logical_or(*judged(case, new))]
        left = np.vstack([left, new])
        left = left[(left != point).any(axis=1)]
    found = []
    for record, conditions, program, grids in built:
        if len(own := tried[judged(conditions, tried)[0]]):
            pairs = zip(tried.T, own.max(axis=0), strict=True)
            most = [int(sizes[sizes > top].min(initial=sizes.max() + 1)) - 1 for sizes, top in pairs]
            found.append(Variant(record, conditions, program, grids, own, most))
    if not found:
        raise errors[0] if errors else ValueError("the arrays are too large")
    # The header has one formula for each output's shape. It must suit the typical sizes; those it fails are refused.
    agreeing = [[first, *(v for v in found if v is not first and _has_sizes_of(first, v))] for first in found]
    return max(agreeing, key=lambda group: (found[0] in group, len(group)))


def _refuse_pins(source: Source, record: Record, points: Array) -> None:
    """A size that was used as a plain number needs a program for each of its values."""
    values, steps = record.conditions()
    for position, step in enumerate(steps):
        if step.result in record.pins:
            earlier = Replay(values, steps[:position])
            if len(np.unique(values_at(earlier, points[judged(earlier, points)[0]], step.a))) > _MOST_VARIANTS:
                sources = {step.a}
                for other in reversed(earlier.steps):
                    sources |= {other.a, other.b} if other.result in sources else set()
                raise _too_many([name for root, name in enumerate(source.sizes) if root in sources])


def _too_many(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"the code depends on the exact values of its free sizes ({', '.join(names)}); fix those that do not "
        "change, or give them a small maximum, and make a constant of any input that chooses a branch"
    )


def _grid(launch: Launch) -> tuple[int, ...]:
    if launch.gang == 1:
        return launch.grid
    if not launch.function.options.elastic:
        raise ValueError(
            f"{launch.gang} workers meet at the barriers of {launch.function.name}, and exported code has one thread; "
            "launch it with one worker to a barrier, or mark it elastic if it gives the same result that way"
        )
    return (1, *launch.grid[1:])


def _has_sizes_of(first: Variant, other: Variant) -> bool:
    """Their shapes may differ, as when a batch of one is squeezed out."""
    pairs = zip(first.output_sizes, other.output_sizes, strict=True)
    return all(np.array_equal(first.at(other.points, a), other.at(other.points, b)) for a, b in pairs)
