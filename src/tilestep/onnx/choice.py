"""Whether compiling pays. The rules read the model and the shapes of a call, and never a clock."""

from __future__ import annotations

import math

from tilestep.graph import Work
from tilestep.onnx.model import RECURRENT, Model

_SMALL = 4_000_000  # weights. Above this, products set a model's pace, and ONNX Runtime's are as fast as ours
_WORTH_CROSSING = 50_000  # recurrent weights, for each region
# In seconds: what tilestep saves, and what it may lose where ONNX Runtime is at its best
_SAVED_PER_NODE, _LOST_PER_PRODUCT, _LOST_PER_ELEMENT = 1e-6, 1e-12, 3e-11
_GATES = {"GRU": 3, "RNN": 1}


def why_not_whole(model: Model) -> str | None:
    weights = _multiplied_weights(model)
    if weights > _SMALL and not _has_loop(model) and _recurrent_weights(model) < weights / 4:
        return f"little of its {weights:,} weights is recurrent, and ONNX Runtime runs large products as fast"
    return None


def why_not_regions(model: Model) -> str | None:
    """Leaving ONNX Runtime and coming back costs tens of microseconds, and a second copy of the weights."""
    recurrent = _recurrent_weights(model)
    if recurrent < max(_WORTH_CROSSING, _multiplied_weights(model) / 3):
        return "too little of the work is recurrent to repay crossing over"
    return None


def why_slower(model: Model, work: Work) -> str | None:
    """For a call that does this work. Without a recurrence, the gain that tilestep is sure of is a cost per node."""
    # A short recurrence is traced as plain products, so `work` need not show it.
    if work.recurrences or _recurrent_weights(model) or _has_loop(model):
        return None
    nodes = max(work.nodes, sum(node.op_type != "Constant" for node in model.graph.live_nodes))
    if nodes * _SAVED_PER_NODE < work.products * _LOST_PER_PRODUCT + work.elements * _LOST_PER_ELEMENT:
        amounts = f"{work.products:,} multiply-adds and {work.elements:,} elements in {nodes:,} node(s)"
        return f"its time goes into large products and arrays, where ONNX Runtime is as fast: {amounts}"
    return None


def _has_loop(model: Model) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in model.graph.walk())


def _recurrent_weights(model: Model) -> int:
    """Exporters often compute weights by other nodes, so this goes by `hidden_size`, with as many inputs."""
    total = 0
    for node in model.graph.walk():
        if node.op_type in RECURRENT and type(hidden := node.attributes.get("hidden_size")) is int:
            directions = 1 + (node.attributes.get("direction") == "bidirectional")
            total += directions * _GATES.get(node.op_type, 4) * hidden * 2 * hidden
    return total


def _multiplied_weights(model: Model) -> int:
    """All but tables, of which a call reads a few rows."""
    nodes = list(model.graph.walk())
    tables = {name for node in nodes if node.op_type == "Gather" for name in node.inputs[:1]}
    graphs = [model.graph, *(graph for node in nodes for graph in node.graphs.values())]
    stored = [tensor for graph in graphs for name, tensor in graph.stored.items() if name not in tables]
    constants = [node for node in nodes if node.op_type == "Constant" and tables.isdisjoint(node.outputs)]
    stored += [attribute.t for node in constants for attribute in node.proto.attribute]
    return sum(math.prod(tensor.dims) for tensor in stored)
