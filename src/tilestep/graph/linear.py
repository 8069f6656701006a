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
    if (taps := _overlapping(g.shape, steps)) is not None:
        (source, length), others, boxes = steps[taps], steps[:taps] + steps[taps + 1 :], []
        for position in range(g.shape[taps]):
            moved = [at + position * length if each == source else at for each, at in enumerate(start)]
            boxes += _spread(g.along(taps, position), others.copy(), moved)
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


def product_transposed(g: Array, other: Array, operand: Value) -> list[Box]:
    """The gradient of what one operand of a product is a view of, given the result's and the other operand."""
    source, index = unviewed(operand)
    g, other = distinct(g[(..., *[None] * (other.ndim - g.ndim))]), distinct(other)
    shape, steps, start = list(index.shape), list(index.steps), list(index.start)
    # Where windows overlap, the gradient is a convolution too: the result's gradient, padded, by the flipped taps.
    pads, sliding = [(0, 0)] * g.ndim, [Step(axis) if size != 1 else None for axis, size in enumerate(g.shape)]
    for positions, taps in itertools.permutations(range(g.ndim), 2):
        window, tap = steps[positions], steps[taps]
        slides = window and tap and window.axis == tap.axis and window.length == 1 and tap.length > 0
        if tap and slides and g.shape[positions] != 1 and g.shape[taps] == other.shape[positions] == 1:
            reach, (low, high) = (shape[taps] - 1) * tap.length, _unpadded(source, tap.axis)
            before = max(0, low - start[tap.axis])
            after = max(0, start[tap.axis] + shape[positions] + reach - high)
            if before + after >= shape[positions] + reach or max(before, after) > reach:
                before = after = 0
            pads[positions], sliding[taps] = (reach - before, reach - after), Step(positions, tap.length)
            shape[positions] += reach - before - after
            start[tap.axis] += before
            other, steps[taps] = other.along(taps, slice(None, None, -1)), None
    windows = pad(g, pads).viewed(IndexMap.of(shape, sliding, (0,) * g.ndim))
    kept = [axis for axis, step in enumerate(steps) if step]
    return _spread(summed_product([windows, broadcast_to(other, shape)], kept), [step for step in steps if step], start)


def _unpadded(value: Value, axis: int) -> tuple[int, int]:
    """Where along an axis it holds more than constants, which need no gradient."""
    if not isinstance(value.operator, Assemble):
        return 0, value.shape[axis]
    pieces = zip(value.operator.starts, value.inputs, strict=True)
    spans = [(start[axis], start[axis] + x.shape[axis]) for start, x in pieces if unviewed(x)[0].constant is None]
    return min(low for low, _ in spans), max(high for _, high in spans)
