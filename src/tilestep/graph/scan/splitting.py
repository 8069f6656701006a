"""`linear(cat([x, h]))` as one product for `x` and one for `h`, so that the first can leave the loop."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import pairwise

from tilestep.graph import views
from tilestep.graph.arithmetic import Product
from tilestep.graph.array import Array
from tilestep.graph.blocks import Replay, bound, depending_on, reapplied, traced
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import Node, Value, apply
from tilestep.graph.scan.body import Body
from tilestep.ir.symbols import recorded


def with_split_products(body: Body) -> Body:
    on_carry = depending_on(body.block, body.carry)
    cuts = {
        node: cut
        for node in body.block.nodes
        if body.uses_weights(node) and (cut := _cut(node, on_carry, body.changing))
    }
    if not cuts:
        return body

    def rewrite(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node not in cuts:
            return reapplied(node, inputs)
        axis, edges = cuts[node]
        parts = [[_part(x, axis, low, high) for x in inputs] for low, high in pairwise(edges)]
        return [functools.reduce(operator.add, [Array(apply(node.operator, *each)[0]) for each in parts]).value]

    block, _ = traced(lambda *xs: Replay(body.block, bound(body.block, xs), rewrite).results, body.block.arguments)
    return Body(block, body.carried, body.scanned, body.stops)


def _cut(node: Node, on_carry: set[Value], changing: set[Value]) -> tuple[int, list[int]] | None:
    """A summed axis, and where along it the pieces that depend on the carry meet those that depend only on xs."""
    assert isinstance(node.operator, Product)
    source, index = views.unviewed(next(x for x in node.inputs if x in changing))
    if source not in on_carry or not isinstance(source.operator, views.Assemble):
        return None
    pieces = [piece for piece in map(views.Piece, source.operator.starts, source.inputs) if piece.value in changing]
    for axis in range(len(index.shape) - node.operator.count, len(index.shape)):
        if (joined := _whole_axis(index, axis, source)) is None:
            continue
        ordered = sorted(pieces, key=lambda piece: recorded(piece.start[joined]))
        edges = [b.start[joined] for a, b in pairwise(ordered) if (a.value in on_carry) != (b.value in on_carry)]
        if edges and all(low < high for low, high in pairwise([0, *edges])):
            return axis, [0, *edges, index.shape[axis]]
    return None


def _whole_axis(index: IndexMap, axis: int, source: Value) -> int | None:
    """The axis of the source that this axis of the view is, if it is one."""
    step = index.steps[axis]
    return step.axis if step and step.length == 1 and index.shape[axis] == source.shape[step.axis] else None


def _part(x: Value, axis: int, low: int, high: int) -> Value:
    source, index = views.unviewed(x)
    if (joined := _whole_axis(index, axis, source)) is None:
        return Array(x).along(axis, slice(low, high)).value
    # The source is sliced first, because only then does a concatenation come apart.
    shape, steps = list(index.shape), list(index.steps)
    shape[axis], steps[axis] = high - low, Step(joined)
    return views.view(Array(source).along(joined, slice(low, high)).value, IndexMap.of(shape, steps, index.start))
