"""The programs that one export needs: a schedule may compare its free sizes, and each outcome gives another."""

from __future__ import annotations

import numbers
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilestep.backends.cpu.target import Target
from tilestep.ir.symbols import Record, Replay, Symbol
from tilestep.ir.types import DType
from tilestep.runtime.program import Launch, Program

MAX_SIZE = (1 << 31) - 1
_MOST_BUILDS = 48
_EVERY_SIZE_TO, _TYPICAL_SIZE, _RANDOM_POINTS = 1100, 4093, 400
Point = tuple[int, ...]  # a value for each free size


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
        program = Program(target=target, threads=1)
        for name, (dtype, shape) in inputs.items():
            buffer = program.input(name, [sizes[n] if isinstance(n, str) else n for n in shape], dtype)
            buffer.allocation.steady = name in steady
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
    points: list[Point] = field(default_factory=list)  # that it was seen to serve
    most: list[int] = field(default_factory=list)  # of each size, that it may serve

    @property
    def least(self) -> list[int]:
        return [*map(min, zip(*self.points, strict=True))]


def variants(source: Source, target: Target) -> list[Variant]:
    """Tries every small size and many others. The first variant is for typical sizes, and gives the outputs' shapes."""
    found: list[Variant] = []
    refused: list[tuple[Replay, Exception]] = []
    points = _points(list(source.sizes.values()))
    for point in points:
        if variant := next((variant for variant in found if variant.conditions(point) is not None), None):
            variant.points.append(point)
        elif all(conditions(point) is None for conditions, _ in refused):
            if len(found) + len(refused) == _MOST_BUILDS:
                raise _too_many(source) if found else refused[0][1]
            record = Record(point)
            try:
                program = source.build(dict(zip(source.sizes, record.roots, strict=True)), target)
                grids = [*map(_grid, program.launches)]
                found.append(Variant(record, record.conditions(), program, grids, [point]))
            except (ValueError, IndexError, ZeroDivisionError) as error:  # there is no program for these sizes
                refused.append((record.conditions(), error))
    if not found:
        raise refused[0][1]
    for axis, values in enumerate(zip(*points, strict=True)):
        for variant in found:
            most = max(point[axis] for point in variant.points)
            variant.most.append(min((value - 1 for value in values if value > most), default=most))
    found.sort(key=lambda variant: -len(variant.points))
    return [variant for variant in found if _has_shapes_of(found[0], variant)]


def _too_many(source: Source) -> ValueError:
    return ValueError(
        f"the code depends on the exact values of its free sizes ({', '.join(source.sizes)}); "
        "fix some of them, or give them a small maximum"
    )


def _points(sizes: list[range]) -> list[Point]:
    """The typical sizes come first, and the largest last: building for those is slow if a size is pinned."""
    if not sizes:
        return [()]
    near_powers = [(1 << bits) * times + off for bits in range(8, 32) for times in (2, 3) for off in (-1, 0, 1)]
    ladders = [[n for n in (*range(_EVERY_SIZE_TO), *near_powers, size[-1]) if n in size] for size in sizes]
    typical, ones = (tuple(min(n, size[-1]) for size in sizes) for n in (_TYPICAL_SIZE, 1))
    points = set()
    for axis, ladder in enumerate(ladders):
        for n in ladder:
            points |= {(*others[:axis], n, *others[axis + 1 :]) for others in (typical, ones)}
            points.add(tuple(min(max(n, size[0]), size[-1]) for size in sizes))  # sizes may have to be equal
    choice = random.Random(0).choice
    for _ in range(_RANDOM_POINTS * (len(sizes) - 1)):
        few = [choice(ladder[: choice([4, 32, len(ladder)])]) for ladder in ladders]
        points |= {tuple(few), tuple(min(choice(few), size[-1]) for size in sizes)}
    return [typical, *sorted(points - {typical}, key=lambda point: (max(point), point))]


def _grid(launch: Launch) -> tuple[int, ...]:
    if launch.gang == 1:
        return launch.grid
    if not launch.function.options.elastic:
        raise ValueError(
            f"{launch.gang} workers meet at the barriers of {launch.function.name}, and exported code has one thread; "
            "launch it with one worker to a barrier, or mark it elastic if it gives the same result that way"
        )
    return (1, *launch.grid[1:])


def _has_shapes_of(first: Variant, other: Variant) -> bool:
    """The header has one formula for each output's shape, so sizes where that is wrong must be refused."""

    def shapes(variant: Variant) -> list[list[list[int]]]:
        outputs = [output.shape for output in variant.program.outputs]
        replay = variant.record.formula([size for shape in outputs for size in shape])
        everywhere = [replay(point) or [] for point in other.points]
        return [[[at[n.slot] if type(n) is Symbol else n for n in shape] for shape in outputs] for at in everywhere]

    return other is first or shapes(first) == shapes(other)
