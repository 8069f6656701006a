"""Joins recurrent layers that feed one another, as ONNX has a node for each, so that they can run as a pipeline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilestep.graph.gated import Gated
from tilestep.graph.nodes import Block, Node, Operator, Value
from tilestep.ops.dense import add_copy
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class _Stack(Operator):
    """Its inputs are each layer's in turn, all with the first one's x. Its outputs are y, and each layer's states."""

    layer: Gated
    count: int

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        layer, states, size = self.layer, self.layer.call.cell.states, len(self.layer.names)
        given = [layer.named(inputs[start : start + size]) for start in range(0, len(inputs), size)]
        named = dict(given[0])
        for number, own in enumerate(given):
            named |= {f"{name.removesuffix('0')}{number}": own[name] for name in layer.weight_names()}

        def for_all_layers(state: Buffer) -> Buffer:
            return program.temporary((self.count, *state.shape[1:]), state.dtype)

        for name in _by_layer(layer):
            named[name] = for_all_layers(named[name])
            for number, own in enumerate(given):
                add_copy(program, own[name].view(0), named[name].view(number))
        y, *finals = outputs
        joined = [*map(for_all_layers, finals[: len(states)])]
        whole = replace(layer, call=layer.call._replace(layers=self.count), names=tuple(named))
        whole.add_to(program, [*named.values()], [y, *joined])
        for place, final in enumerate(finals):
            add_copy(program, joined[place % len(states)].view(place // len(states)), final.view(0))


def join_layers(block: Block) -> None:
    """In a graph's outermost block, which is then fit only for lowering."""
    reads = Counter([*block.results, *(value for node in block.nodes for value in node.inputs)])
    for upper in [node for node in block.nodes if _can_pipeline(node)]:
        x = _inputs(upper)["x"]
        if (lower := x.node) and reads[x] == 1 and x is lower.outputs[0] and _are_alike(lower, upper):
            _join(block, lower, upper)


def _layer(node: Node) -> Operator:
    return node.operator.layer if isinstance(node.operator, _Stack) else node.operator


def _inputs(node: Node) -> dict[str, Value]:
    """Of its first layer."""
    layer = _layer(node)
    assert isinstance(layer, Gated)
    return layer.named(node.inputs[: len(layer.names)])


def _by_layer(layer: Gated) -> list[str]:
    """The inputs whose first axis is that of the layers."""
    return [name for name in layer.call.cell.layer_inputs if name in layer.names]


def _can_pipeline(node: Node) -> bool:
    if not isinstance(layer := node.operator, Gated):
        return False
    call, given = layer.call, _inputs(node)
    is_plain = (call.form, call.layers, call.directions, call.save) == ("stack", 1, 1, ())
    return is_plain and all(given[name].constant is not None for name in layer.weight_names())


def _are_alike(lower: Node, upper: Node) -> bool:
    layer = upper.operator
    assert isinstance(layer, Gated)
    if _layer(lower) != layer or not (isinstance(lower.operator, _Stack) or _can_pipeline(lower)):
        return False
    below, above = _inputs(lower), _inputs(upper)
    weights = layer.weight_names()
    for name in weights:
        axes = slice(1 if name == "weight_ih_l0" else None)  # the first layer's input may have any width
        if below[name].shape[axes] != above[name].shape[axes]:
            return False
    return all(below[name] is above[name] for name in below.keys() - {"x", *weights, *_by_layer(layer)})


def _join(block: Block, lower: Node, upper: Node) -> None:
    """Makes `upper` the node for both, unless it starts from something that `lower` leads to."""
    first, last = block.nodes.index(lower), block.nodes.index(upper)
    (x, *states), earlier, later = lower.outputs, [], []
    waiting = set(states)
    for node in block.nodes[first + 1 : last]:
        if waiting.isdisjoint(node.inputs):
            earlier.append(node)
        else:
            later.append(node)
            waiting.update(node.outputs)
    if not waiting.isdisjoint(upper.inputs):
        return
    assert isinstance(upper.operator, Gated)
    upper.operator = _Stack(upper.operator, 1 + len(lower.inputs) // len(upper.inputs))
    upper.inputs = *lower.inputs, *[_inputs(lower)["x"] if value is x else value for value in upper.inputs]
    upper.outputs = upper.outputs[0], *states, *upper.outputs[1:]
    upper.label = ", ".join(filter(None, [lower.label, upper.label]))
    for state in states:
        state.node = upper
    block.nodes[first : last + 1] = *earlier, upper, *later
