"""The order in which a convolution's values are carried and stacked: with their channels last, as its product needs."""

from __future__ import annotations

from collections.abc import Callable

from tilestep.graph.nodes import Node, Value
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.over_time import VECTORISED
from tilestep.graph.scan.schedule.axes import Axes
from tilestep.graph.views import unviewed


def orders(body: Body) -> Callable[[Value], list[int]]:
    """For each of the body's values, an order of its axes."""
    convolutions = [node for node in body.block.nodes if body.uses_weights(node) and _slides(node)]
    if not convolutions or not all(isinstance(node.operator, VECTORISED) for node in body.block.nodes):
        return lambda value: list(range(len(value.shape)))
    axes, positions = Axes(body), set()
    for node in convolutions:
        weights = unviewed(next(value for value in node.inputs if value not in body.changing))[1]
        positions |= {axis for axis, step in zip(axes.of(node.outputs[0]), weights.steps, strict=False) if not step}
    return lambda value: sorted(range(len(value.shape)), key=lambda place: axes.of(value)[place] not in positions)


def _slides(node: Node) -> bool:
    moved = [[step.axis for step in unviewed(value)[1].steps if step] for value in node.inputs]
    return any(len(set(axes)) < len(axes) for axes in moved)
