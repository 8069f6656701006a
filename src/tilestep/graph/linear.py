"""The transposes of views and products, from which their gradients are made."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilestep.graph.array import Array
from tilestep.graph.functions import broadcast_to, contract, pad, update, zeros
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import Value
from tilestep.graph.views import Assemble, unviewed
from tilestep.ir.symbols import recorded
from tilestep.ir.types import Shape


class Box(NamedTuple):
    """An array that is zero but for `contents`, which begin at `start`."""

    start: Shape
    contents: Array


def is_zero(value: Value) -> bool:
    source = unviewed(value)[0]
    if isinstance(source.operator, Assemble):
        return all(map(is_zero, source.inputs))
    known = source.constant
    return known is not None and known.dtype != object and not np.any(known[tuple(map(_once, known.strides))])


def _once(moves: object) -> slice:
    return slice(None if moves else 1)


def total(boxes: Sequence[Box], shape: Shape) -> Array:
    """Boxes that do not overlap are only put side by side."""
    result = zeros(shape, boxes[0].contents.dtype)
    for start, contents in sorted(boxes, key=lambda box: recorded(box.contents.size)):
        there = result.viewed(IndexMap.box(start, contents.shape))
        part = contents if is_zero(there.value) else there + contents
        result = part if part.shape == shape else update(result, start, part)
    return result


def distinct(x: Array) -> Array:
    """With one position along each axis that it is broadcast along."""
    moves = unviewed(x.value)[1].steps if x.constant is None else x.constant.strides
    return x[tuple(map(_once, moves))]


def summed_product(factors: Sequence[Array], kept: Sequence[int]) -> Array:
    """The product of two arrays of one shape, summed along all axes but the `kept`."""
    shape, axes = factors[0].shape, list(range(factors[0].ndim))
    a, b = map(distinct, factors)
    repeats = [slice(None) if axis not in kept and a.shape[axis] == b.shape[axis] == 1 else None for axis in axes]
    a = broadcast_to(a, [n if repeated else own for n, own, repeated in zip(shape, a.shape, repeats, strict=True)])
    return broadcast_to(contract([a, b], [axes, axes], kept), [shape[axis] for axis in kept])


def view_transposed(g: Array, index: IndexMap) -> list[Box]:
    """Each element of `g`, which has the view's shape, at the position of the source that the view takes it from."""
    g = g.sum([axis for axis, step in enumerate(index.steps) if not step])
    return _spread(g, [step for step in index.steps if step], list(index.start))


def _spread(g: Array, steps: list[Step], start: list[int]) -> list[Box]:
    for axis, (source, length) in enumerate(steps):
        if length < 0:
            g, steps[axis] = g.along(axis, slice(None, None, -1)), Step(source, -length)
            start[source] += (g.shape[axis] - 1) * length
    order = sorted(range(g.ndim), key=lambda axis: (steps[axis].axis, -recorded(steps[axis].length)))
    g, steps = g.transpose(order), [steps[axis] for axis in order]
    if (axis := _overlapping(g.shape, steps)) is not None:
        (source, length), others, boxes = steps[axis], steps[:axis] + steps[axis + 1 :], []
        for position in range(g.shape[axis]):
            moved = [at + position * length if each == source else at for each, at in enumerate(start)]
            boxes += _spread(g.along(axis, position), others.copy(), moved)
        return boxes
    for source in reversed(range(len(start))):
        end = sum(step.axis <= source for step in steps)
        g = g.along(end, None)
        for axis in reversed(range(sum(step.axis < source for step in steps), end)):
            g = _merged(g, axis, steps[axis].length)
    return [Box(tuple(start), g)]


def _overlapping(shape: Shape, steps: Sequence[Step]) -> int | None:
    """The shorter of two axes that visit the same positions, as a window's taps and the windows do."""
    span = 1
    for axis in reversed(range(len(steps))):
        if axis + 1 == len(steps) or steps[axis].axis != steps[axis + 1].axis:
            span = 1
        elif steps[axis].length < span:
            return min(axis, axis + 1, key=lambda each: recorded(shape[each]))
        span += (shape[axis] - 1) * steps[axis].length
    return None


def _merged(g: Array, axis: int, length: int) -> Array:
    """Two axes as one, along which the positions of the first are `length` apart."""
    count, span = g.shape[axis : axis + 2]
    g = pad(g, [(0, length - span if each == axis + 1 else 0) for each in range(g.ndim)])
    merged = g.reshape(*g.shape[:axis], count * length, *g.shape[axis + 2 :])
    return merged if span == length else merged.along(axis, slice((count - 1) * length + span))


def product_transposed(g: Array, other: Array, index: IndexMap) -> list[Box]:
    """The gradient of the source of one operand of a product, given its view, the other operand and the result's."""
    g = broadcast_to(g[(..., *[None] * (other.ndim - g.ndim))], other.shape)
    shape, steps, start = list(index.shape), list(index.steps), list(index.start)
    # Where windows overlap, the gradient is a convolution too: the result's gradient, padded, by the flipped taps.
    while pair := _sliding(shape, steps, distinct(g), distinct(other)):
        positions, taps = pair
        gap = (steps[taps] or Step(0)).length
        reach = (shape[taps] - 1) * gap
        padded = pad(distinct(g), [(reach, reach) if axis == positions else (0, 0) for axis in range(g.ndim)])
        shape[positions] += reach
        sliding = [Step(axis) if size != 1 else None for axis, size in enumerate(padded.shape)]
        sliding[taps] = Step(positions, gap)
        g = padded.viewed(IndexMap.of(shape, sliding, (0,) * g.ndim))
        other, steps[taps] = broadcast_to(distinct(other).along(taps, slice(None, None, -1)), shape), None
    kept = [axis for axis, step in enumerate(steps) if step]
    return _spread(summed_product([g, other], kept), [step for step in steps if step], start)


def _sliding(shape: Sequence[int], steps: Sequence[Step | None], g: Array, other: Array) -> tuple[int, int] | None:
    """The axes of a convolution's windows, if those are one position apart, and of their taps."""
    for (positions, window), (taps, tap) in itertools.permutations(enumerate(steps), 2):
        slides = window and tap and window.axis == tap.axis and window.length == 1 and tap.length > 0
        if slides and g.shape[positions] == shape[positions] and g.shape[taps] == other.shape[positions] == 1:
            return positions, taps
    return None
