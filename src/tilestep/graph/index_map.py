"""Affine maps from positions in a view to positions in its source: slices, transposes, broadcasts and windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tilestep.ir.types import Shape
from tilestep.runtime.sizes import is_zero, maximum, minimum


class Step(NamedTuple):
    """One position along an axis of the view moves `length` positions along `axis` of the source."""

    axis: int
    length: int = 1


class IndexMap(NamedTuple):
    shape: Shape  # of the view
    steps: tuple[Step | None, ...]  # for each axis of the view; None where it is broadcast, or has one position
    start: Shape  # the position in the source of the view's first element

    @staticmethod
    def of(shape: Sequence[int], steps: Sequence[Step | None], start: Sequence[int]) -> IndexMap:
        moving = [None if size == 1 else step for size, step in zip(shape, steps, strict=True)]
        return IndexMap(tuple(shape), tuple(moving), tuple(start))

    @staticmethod
    def box(start: Sequence[int], shape: Sequence[int]) -> IndexMap:
        return IndexMap.of(shape, [Step(axis) for axis in range(len(shape))], start)

    @staticmethod
    def identity(shape: Shape) -> IndexMap:
        return IndexMap.box((0,) * len(shape), shape)

    @staticmethod
    def transposing(shape: Shape, axes: Sequence[int]) -> IndexMap:
        return IndexMap.of([shape[axis] for axis in axes], [Step(axis) for axis in axes], (0,) * len(shape))

    @property
    def size(self) -> int:
        """The positions that it visits, counting those of a broadcast axis once."""
        return math.prod([size for size, step in zip(self.shape, self.steps, strict=True) if step])

    @property
    def axes(self) -> frozenset[int]:
        """The axes of the view along which it moves."""
        return frozenset([axis for axis, step in enumerate(self.steps) if step])

    def ends(self, axis: int) -> tuple[int, int]:
        """The least and the greatest position that it visits along an axis of the source."""
        least = greatest = self.start[axis]
        for size, step in zip(self.shape, self.steps, strict=True):
            if step and step.axis == axis:
                reach = (size - 1) * step.length
                least, greatest = least + minimum(reach, 0), greatest + maximum(reach, 0)
        return least, greatest

    def after(self, inner: IndexMap) -> IndexMap:
        """This view of the view `inner`, as one of that view's source."""
        start = list(inner.start)
        for position, step in zip(self.start, inner.steps, strict=True):
            if step and not is_zero(position):
                start[step.axis] += position * step.length
        steps = [
            Step(below.axis, step.length * below.length) if step and (below := inner.steps[step.axis]) else None
            for step in self.steps
        ]
        return IndexMap(self.shape, tuple(steps), tuple(start))

    def strided(self, strides: Shape) -> tuple[Shape, int]:
        """The view's strides and offset, given the source's strides."""
        offset = sum(
            [position * stride for position, stride in zip(self.start, strides, strict=True) if not is_zero(position)]
        )
        return tuple([step.length * strides[step.axis] if step else 0 for step in self.steps]), offset

    def inverse(self, source: Shape) -> IndexMap | None:
        """The map back, if this one only reorders the source's axes, or adds and drops those of one position."""
        steps: list[Step | None] = [None] * len(source)
        for axis, (size, step) in enumerate(zip(self.shape, self.steps, strict=True)):
            if step and step.length == 1 and not steps[step.axis] and size == source[step.axis]:
                steps[step.axis] = Step(axis)
            elif size != 1:
                return None
        if any(step is None and size != 1 for step, size in zip(steps, source, strict=True)):
            return None
        return IndexMap(source, tuple(steps), (0,) * len(self.shape))

    def is_identity(self, source: Shape) -> bool:
        in_place = all(step is None or step.axis == axis for axis, step in enumerate(self.steps))
        return in_place and len(source) == len(self.shape) and self.inverse(source) is not None

    @property
    def is_slicing(self) -> bool:
        """Whether it takes a box from the source, in any order of the axes and perhaps skipping positions."""
        moved = [step.axis for step in self.steps if step]
        return len(set(moved)) == len(moved) and all(
            step.length > 0 if step else size == 1 for step, size in zip(self.steps, self.shape, strict=True)
        )


def regrouped(source: Shape, shape: Shape) -> list[tuple[list[int], list[int]]]:
    """A reshape as groups of the source's axes, each with the result's axes that it becomes. None is empty."""
    before, after = ([axis for axis, size in enumerate(each) if size != 1] for each in (source, shape))
    groups = []
    while before:
        taken, given = [before.pop(0)], [after.pop(0)]
        have, need = source[taken[0]], shape[given[0]]
        while have != need:
            if have < need:
                taken.append(before.pop(0))
                have *= source[taken[-1]]
            else:
                given.append(after.pop(0))
                need *= shape[given[-1]]
        groups.append((taken, given))
    return groups


def reshaped_strides(source: Shape, strides: Shape, shape: Shape) -> Shape | None:
    """The strides with which the same memory has this other shape, if there are any."""
    result = [0] * len(shape)
    for taken, given in regrouped(source, shape):
        if any(strides[a] != strides[b] * source[b] for a, b in pairwise(taken)):
            return None
        stride = strides[taken[-1]]
        for axis in reversed(given):
            result[axis], stride = stride, stride * shape[axis]
    return tuple(result)


def splitting(source: Shape, shape: Shape) -> IndexMap | None:
    """A reshape as an index map, which it is unless it merges axes."""
    steps: list[Step | None] = [None] * len(shape)
    for (axis, *merged), given in regrouped(source, shape):
        if merged:
            return None
        length = 1
        for new in reversed(given):
            steps[new], length = Step(axis, length), length * shape[new]
    return IndexMap(shape, tuple(steps), (0,) * len(source))
