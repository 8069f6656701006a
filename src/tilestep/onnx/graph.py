"""A model's graphs, sorted and indexed: what makes each value, what type it has, and whether it is constant."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from math import prod
from typing import Any

import onnx
from onnx import helper

STANDARD_DOMAINS = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_LARGEST_SHAPE_DATA = 256  # elements; shape inference has no use for the contents of a larger tensor


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and all those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node).values():
            yield from nested(graph.node)


def initializers(graph: onnx.GraphProto) -> dict[str, Any]:
    return {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node).values():
        own = {*initializers(graph), *(v.name for v in graph.input), *(n for inner in graph.node for n in inner.output)}
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


class Node:
    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto, self.reads = proto, _reads(proto)
        self.op = proto.op_type if proto.domain in STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
        self.inputs, self.outputs = list(proto.input), [name for name in proto.output if name]
        self.name = proto.name or next(iter(self.outputs), self.op)
        self.scopes: dict[str, Scope] = {}

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}


class Scope:
    """One graph, whose nodes are in order. It sees the values of the graphs around it."""

    def __init__(self, graph: onnx.GraphProto, tensors: dict[str, Any], opset: int, outer: Scope | None = None) -> None:
        self.opset, self.nodes = opset, [Node(proto) for proto in graph.node]
        self.inputs, self.outputs = [value.name for value in graph.input], [value.name for value in graph.output]
        makers = {name: node for node in self.nodes for name in node.outputs}
        types = {v.name: v.type for v in (*graph.value_info, *graph.output, *graph.input) if v.type.ByteSize()}
        for name, tensor in tensors.items():
            types[name] = helper.make_tensor_type_proto(getattr(tensor, "values", tensor).data_type, tensor.dims)
        self.makers: ChainMap[str, Node] = ChainMap(makers, *(outer.makers.maps if outer else ()))
        self.tensors: ChainMap[str, Any] = ChainMap(tensors, *(outer.tensors.maps if outer else ()))
        self.types: ChainMap[str, onnx.TypeProto] = ChainMap(types, *(outer.types.maps if outer else ()))
        self.constants: set[str] = {*tensors, *(outer.constants if outer else ())}
        for node in self.nodes:
            if self.constants.issuperset(node.reads) and all(map(_repeatable, nested([node.proto]))):
                self.constants.update(node.outputs)
            node.scopes = {key: Scope(g, initializers(g), opset, self) for key, g in subgraphs(node.proto).items()}

    def walk(self, around: tuple[Node, ...] = ()) -> Iterator[tuple[Node, Scope, tuple[Node, ...]]]:
        """Every node at any depth, with its scope and the nodes that it lies in."""
        for node in self.nodes:
            yield node, self, around
            for scope in node.scopes.values():
                yield from scope.walk((*around, node))

    def closure(self, names: Iterable[str], follow: Callable[[Node], bool]) -> tuple[list[Node], list[str]]:
        """The nodes that make `names`, going back through those that `follow` accepts; and the values it stops at."""
        nodes: dict[Node, None] = {}
        sources: dict[str, None] = {}
        pending: list[str | Node] = [*reversed(list(names))]
        seen: set[Node] = set()
        while pending:
            item = pending.pop()
            if isinstance(item, Node):
                nodes[item] = None
            elif (maker := self.makers.get(item)) is None or not follow(maker):
                sources[item] = None
            elif maker not in seen:
                seen.add(maker)
                pending += [maker, *maker.reads[::-1]]
        return list(nodes), list(sources)

    def is_constant(self, node: Node) -> bool:
        return self.constants.issuperset(node.outputs)

    def element_type(self, name: str) -> int:
        """0 if it is not known to be a tensor."""
        return self.types[name].tensor_type.elem_type if name in self.types else 0

    def shape(self, name: str) -> list[int | None] | None:
        return shape_of(self.types[name]) if name in self.types else None


def shape_of(kind: onnx.TypeProto) -> list[int | None] | None:
    """None stands for what is not fixed: a size, or the whole shape."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in kind.tensor_type.shape.dim]


def _repeatable(node: onnx.NodeProto) -> bool:
    """Whether its outputs may be computed ahead. Recurrent nodes are kept out so that they can be taken."""
    return node.domain in STANDARD_DOMAINS and not node.op_type.startswith((*_RANDOM, "LSTM", "GRU", "RNN"))


def with_graph(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """From IR version 4, an initializer need not be listed as an input."""
    version = max(model.ir_version, 4)
    return helper.make_model(graph, ir_version=version, opset_imports=model.opset_import, functions=model.functions)


def analyse(model: onnx.ModelProto, overridden: Collection[str] = ()) -> Scope:
    """The main graph, for calls that feed the initializers in `overridden`."""
    tensors = {name: tensor for name, tensor in initializers(model.graph).items() if name not in overridden}
    inputs = [value for value in model.graph.input if value.name not in tensors]
    light = helper.make_graph(model.graph.node, "main", inputs, model.graph.output)
    for name, tensor in tensors.items():
        dense = getattr(tensor, "values", tensor)
        if dense is tensor and prod(tensor.dims) <= _LARGEST_SHAPE_DATA and not tensor.external_data:
            light.initializer.append(tensor)
        else:
            light.input.append(helper.make_tensor_value_info(name, dense.data_type, tensor.dims))
    _prepare(light, True)
    inferred = onnx.shape_inference.infer_shapes(with_graph(model, light)).graph
    del inferred.input[len(inputs) :]
    opset = max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=1)
    return Scope(inferred, tensors, opset)


def _prepare(graph: onnx.GraphProto, forget_outputs: bool) -> None:
    """Sorts the nodes, and drops recorded shapes: ONNX Runtime tolerates wrong ones, but not on a session's inputs."""
    del graph.value_info[:]
    for value in graph.output if forget_outputs else ():
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for inner in subgraphs(node).values():
            _prepare(inner, node.op_type == "If")
    if (order := _order(graph.node)) is not None:
        nodes = [graph.node[index] for index in order]
        del graph.node[:]
        graph.node.extend(nodes)


def _order(nodes: Sequence[onnx.NodeProto]) -> list[int] | None:
    """None if they are in order already."""
    position = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [position[name] for name in _reads(node) if name in position] for index, node in enumerate(nodes)}
    if all(earlier < index for index in needs for earlier in needs[index]):
        return None
    return list(TopologicalSorter(needs).static_order())
