"""The programs that one export needs: a schedule may compare its free sizes, and each outcome gives another."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.cpu.target import Target
from tilestep.ir.symbols import OPERATIONS, Record, Replay, Symbol
from tilestep.ir.types import DType
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Launch, Program

MAX_SIZE = (1 << 31) - 1
_MOST_ELEMENTS = 2.0**40
_MOST_VARIANTS, _MOST_REFUSALS = 48, 200
_EVERY_SIZE_TO, _TYPICAL_SIZE, _CORNERS, _POINTS_AT_ONCE = 1100, 4093, 32, 4096
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    "min": np.minimum,
    "max": np.maximum,
    "floor": lambda a, _: np.floor(a),
    "bit_length": lambda a, _: np.frexp(a)[1],
}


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
        for name, (dtype, declared) in inputs.items():
            shape = [sizes[n] if isinstance(n, str) else n for n in declared]
            # In floats, and before all else, as exported code's own product of several sizes could wrap around.
            if sum(isinstance(n, str) for n in declared) > 1 and math.prod(shape, start=1.0) > _MOST_ELEMENTS:
                raise ValueError(f"{name} has shape {shape}, which is too large")
            program.input(name, shape, dtype).allocation.steady = name in steady
        add(program)
        return program

    return build


class Variant(NamedTuple):
    """A program on the symbols of a record. Exported code tests the conditions before it runs the program."""

    record: Record
    conditions: Replay
    program: Program
    grids: list[tuple[int, ...]]  # of its launches, on one thread
    points: Array  # that it was seen to serve: a row of free sizes for each
    least: list[int]  # of each size
    most: list[int]  # that it may serve: just short of the next that was tried


def variants(source: Source, target: Target) -> list[Variant]:
    """Tries every small size and many others. The first variant has the formulas for the outputs' shapes."""
    found: list[Variant] = []
    errors: list[Exception] = []
    left = points = _points(list(source.sizes.values()))
    while len(left):
        if len(found) == _MOST_VARIANTS or len(errors) == _MOST_REFUSALS:
            raise _too_many(source) if found else errors[0]
        record, program = Record(left[0].tolist()), None
        try:
            built = source.build(dict(zip(source.sizes, record.roots, strict=True)), target)
            program, grids = built, [*map(_grid, built.launches)]
        except (ValueError, IndexError, ZeroDivisionError) as error:  # there is no program for these sizes
            errors.append(error)
        holds, _ = _evaluated(conditions := record.conditions(), left, [])
        holds[0] = True
        own, left = left[holds], left[~holds]
        if program:
            pairs = zip(points.T, own.max(axis=0), strict=True)
            most = [int(tried[tried > top].min(initial=tried.max() + 1)) - 1 for tried, top in pairs]
            found.append(Variant(record, conditions, program, grids, own, own.min(axis=0).tolist(), most))
    if not found:
        raise errors[0]
    # The header has one formula for each output's shape. Sizes for which the most general is wrong must be refused.
    agreeing = [[first, *(v for v in found if v is not first and _has_shapes_of(first, v))] for first in found]
    return max(agreeing, key=len)


def _too_many(source: Source) -> ValueError:
    return ValueError(
        f"the code depends on the exact values of its free sizes ({', '.join(source.sizes)}); fix those that do not "
        "change, or give them a small maximum, and make a constant of any input that chooses a branch"
    )


def _points(sizes: list[range]) -> Array:
    """The typical sizes come first, and the largest last: building for those is slow if a size is pinned."""
    if not sizes:
        return np.empty((1, 0), np.int64)
    rng, lows, highs = np.random.default_rng(0), *([size[end] for size in sizes] for end in (0, -1))
    near_powers = [(1 << bits) * times + off for bits in range(8, 32) for times in (2, 3) for off in (-1, 0, 1)]
    ladder = np.array([*range(_EVERY_SIZE_TO), *near_powers])
    corners = rng.choice([1, 2, _TYPICAL_SIZE], (_CORNERS, len(sizes)))
    # One size or several, which may have to be equal, climb the ladder while the others stay at a corner.
    climbing = [*np.eye(len(sizes), dtype=bool), *rng.integers(2, size=(_CORNERS // 4, len(sizes)), dtype=bool)]
    lines = {tuple(np.where(axes, -1, corner)) for axes in climbing for corner in corners}
    parts = [np.where(np.less(line, 0), ladder[:, None], line) for line in lines]
    points = np.unique(np.clip(np.vstack([*parts, rng.choice(ladder, (len(ladder), len(sizes)))]), lows, highs), axis=0)
    return np.vstack([np.minimum(_TYPICAL_SIZE, highs), points[np.argsort(points.max(axis=1), kind="stable")]])


def _evaluated(replay: Replay, points: Array, numbers: Sequence[int]) -> tuple[Array, Array]:
    """For each point, whether the guards hold and what the numbers are. It is done in floats, as NumPy's ints wrap."""
    holds, results = np.ones(len(points), bool), np.empty((len(points), len(numbers)))
    for start in range(0, len(points), _POINTS_AT_ONCE):
        part = slice(start, start + _POINTS_AT_ONCE)
        slots: list[Any] = [*points[part].T.astype(float), *map(float, replay.values[points.shape[1] :])]
        with np.errstate(all="ignore"):
            for operation, a, b, result, is_guard in replay.steps:
                slots[result] = (_ON_ARRAYS.get(operation) or OPERATIONS[operation])(slots[a], slots[b])
                if is_guard:
                    holds[part] &= slots[result] == replay.values[result]
        for i, number in enumerate(numbers):
            results[part, i] = slots[number.slot] if type(number) is Symbol else number
    return holds, results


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
    def shapes(variant: Variant) -> tuple[list[int], Array]:
        sizes = [size for output in variant.program.outputs for size in output.shape]
        ranks = [len(output.shape) for output in variant.program.outputs]
        return ranks, _evaluated(variant.record.formula(sizes), other.points, sizes)[1]

    (ranks, sizes), (other_ranks, other_sizes) = shapes(first), shapes(other)
    return ranks == other_ranks and np.array_equal(sizes, other_sizes)
