"""A step's nodes for all steps at once, on arrays that have time as a first axis."""

from __future__ import annotations

from collections.abc import Sequence

from tilestep.graph import views
from tilestep.graph.arithmetic import Gather, Map, Product, Reduce, broadcast
from tilestep.graph.array import Array
from tilestep.graph.functions import arange, moveaxis
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import Node, Value, apply

VECTORISED = (views.View, views.Reshape, views.Assemble, Map, Reduce, Product, Gather)


def over_time(node: Node, inputs: Sequence[Value], length: int) -> Value:
    """Those of the inputs that are the same at every step have no axis for time."""
    timed = [broadcast(x, (length, *own.shape)) for x, own in zip(inputs, node.inputs, strict=True)]
    match node.operator:
        case views.View(index):
            return views.view(timed[0], _with_time(index, length))
        case views.Reshape(shape):
            return views.reshape(timed[0], (length, *shape))
        case views.Assemble(shape, starts):
            pieces = [views.Piece((0, *start), x) for start, x in zip(starts, timed, strict=True)]
            return views.assemble((length, *shape), pieces)
        case Gather() if len(inputs[0].shape) == len(node.inputs[0].shape):
            return apply(node.operator, inputs[0], *timed[1:])[0]
        case Gather():
            shape = timed[1].shape
            times = moveaxis(Array(broadcast(arange(length).value, (*shape[1:], length))), -1, 0)
            return apply(node.operator, timed[0], times.value, *timed[1:])[0]
    return apply(node.operator, *timed)[0]


def _with_time(index: IndexMap, length: int) -> IndexMap:
    steps = [step and Step(step.axis + 1, step.length) for step in index.steps]
    return IndexMap.of((length, *index.shape), [Step(0), *steps], (0, *index.start))
