"""Points at which to try a model's free sizes: a row of sizes for each. NumPy works out a record for many at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilestep.export.sizes import MOST_PRODUCT_BITS, is_product
from tilestep.ir.symbols import OPERATIONS, Replay, Step
from tilestep.runtime.arrays import Array

_TYPICAL_SIZE = 4093
_RUN, _CORNERS, _POINTS_AT_ONCE = 1100, 32, 4096
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = OPERATIONS | {
    "min": np.minimum,
    "max": np.maximum,
    "floor": lambda a, _: np.floor(a),
    "bit_length": lambda a, _: np.frexp(a)[1],
}


class Space:
    """The sizes that an export may be called with."""

    def __init__(self, sizes: Sequence[range]) -> None:
        self.lows, self.highs = (np.array([size[end] for size in sizes], np.int64) for end in (0, -1))
        # No two are equal, unless the model needs that.
        self.typical = np.clip(_TYPICAL_SIZE - 2 * np.arange(len(sizes)), self.lows, self.highs)

    def most_typical(self, points: Array) -> Array:
        """A schedule is tuned for the point that it is built at."""
        distances = abs(np.log((points + 1) / (self.typical + 1)))
        return points[distances.sum(axis=1).argmin()]

    def spread(self) -> Array:
        """Every small size, a run of larger ones and a few very large, along lines through a few corners."""
        if not (count := len(self.lows)):
            return np.empty((1, 0), np.int64)
        rng = np.random.default_rng(0)
        near_powers = [(1 << bits) * times + off for bits in range(8, 32) for times in (2, 3) for off in (-1, 0, 1)]
        ladder = np.array([*range(_RUN), *range(_TYPICAL_SIZE, _TYPICAL_SIZE - _RUN, -1), *near_powers])
        corners: list[Any] = [
            [1] * count,
            self.typical,
            *np.minimum(rng.choice([1, 2, _TYPICAL_SIZE], (_CORNERS, count)), self.typical),
        ]
        # One size or several, which may have to be equal, climb the ladder while the others stay at a corner.
        climbing = [*np.eye(count, dtype=bool), *rng.integers(2, size=(_CORNERS // 4, count), dtype=bool)]
        lines = {tuple(np.where(axes, -1, corner)) for axes in climbing for corner in corners}
        parts = [np.where(np.less(line, 0), ladder[:, None], line) for line in lines]
        points = np.vstack([*parts, self.typical, rng.choice(ladder, (len(ladder), count))])
        return np.unique(np.clip(points, self.lows, self.highs), axis=0)

    def around(self, point: Array, conditions: Replay, served: Array) -> Array:
        """Points along the lines through one: on both sides of where each guard turns, and out to the ends.

        `served` are those that the conditions are known to hold for, which may be every so many sizes.
        """
        lines: list[tuple[Array, int]] = []  # a stride, and how many of them reach the end
        for axes in np.unique([*np.eye(len(point), dtype=bool), *(point == size for size in point)], axis=0):
            period = max(1, np.gcd.reduce((served - point)[:, axes], axis=None))
            lines.append((-period * axes, (point - self.lows)[axes].min() // period))
            lines.append((period * axes, (self.highs - point)[axes].min() // period))
        strides, ends = map(np.array, zip(*lines, strict=True))
        outward = [point + strides * (ends[:, None] >> halvings) for halvings in range(32)]
        (here,) = _sides(conditions, point[None])
        line, guard = np.nonzero(_sides(conditions, outward[0]) != here)
        near, far = np.zeros_like(line), ends[line]
        while (far - near > 1).any():
            middle = (near + far) // 2
            sides = _sides(conditions, point + strides[line] * middle[:, None])
            is_same = sides[range(len(line)), guard] == here[guard]
            near, far = np.where(is_same, middle, near), np.where(is_same, far, middle)
        edges = [point + strides[line] * count[:, None] for count in (near, far)]
        return np.unique(np.vstack([*edges, *outward]), axis=0)


def _worked_out(replay: Replay, points: Array) -> Iterator[tuple[Step, Any, Any, Any]]:
    """Each step with its operands and its result. They are floats, as NumPy's ints wrap around."""
    slots = [*points.T.astype(float), *replay.values[points.shape[1] :]]
    for step in replay.steps:
        a, b = np.float64(slots[step.a]), np.float64(slots[step.b])
        slots[step.result] = _ON_ARRAYS[step.operation](a, b)
        yield step, a, b, slots[step.result]


@np.errstate(all="ignore")
def _sides(replay: Replay, points: Array) -> Array:
    """For each point and guard, whether the first operand is below, at or above the second."""
    sides = [np.sign(a - b) for step, a, b, _ in _worked_out(replay, points) if step.is_guard]
    return np.nan_to_num(np.reshape(sides, (len(sides), len(points))).T)


@np.errstate(all="ignore")
def judged(conditions: Replay, points: Array) -> tuple[Array, Array]:
    """For each point, whether the conditions hold, and whether they show it to be too large for any."""
    holds, too_large = np.ones(len(points), bool), np.zeros(len(points), bool)
    for start in range(0, len(points), _POINTS_AT_ONCE):
        part = slice(start, start + _POINTS_AT_ONCE)
        for step, a, b, result in _worked_out(conditions, points[part]):
            if is_product(conditions, step):
                too_large[part] |= holds[part] & (np.frexp(a)[1] + np.frexp(b)[1] > MOST_PRODUCT_BITS)
            elif step.is_guard:
                holds[part] &= result == conditions.values[step.result]
                if not holds[part].any():
                    break
    return holds & ~too_large, too_large


@np.errstate(all="ignore")
def values_at(replay: Replay, points: Array, slot: int) -> Array:
    """Of the slot of a root or of a step."""
    if slot < points.shape[1]:
        return points[:, slot]
    parts = np.array_split(points, 1 + len(points) // _POINTS_AT_ONCE)
    return np.hstack(
        [result for part in parts for step, *_, result in _worked_out(replay, part) if step.result == slot]
    )
