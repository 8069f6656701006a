"""An ONNX model, read and indexed: its graphs with their nodes in order, and its tensors as arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper, numpy_helper

from tilestep.laziness import cached_property
from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.feeds import Declared
from tilestep.runtime.arrays import Array
from tilestep.weights.onnx_file import inlined

RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM", "AttnLSTM")
Opsets = Mapping[str, int]  # by domain, where "" is ONNX's own
Stored = onnx.TensorProto | onnx.SparseTensorProto


class Node:
    def __init__(self, proto: onnx.NodeProto, opsets: Opsets) -> None:
        self.proto, self.domain = proto, _domain(proto.domain)
        self.op_type, self.opset = proto.op_type, opsets.get(self.domain, 0)
        self.inputs, self.outputs = list(proto.input), list(proto.output)  # "" where one is left out
        self.name = proto.name or next(filter(None, self.outputs), self.op_type)
        self.graphs = {a.name: Graph(a.g, opsets) for a in proto.attribute if a.type == AttributeProto.GRAPH}
        captured = [name for graph in self.graphs.values() for name in graph.captured]
        self.reads = [name for name in dict.fromkeys(self.inputs + captured) if name]

    def __str__(self) -> str:
        return f"the {self.op_type} node {self.name!r}"

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """But for its graphs. Tensors are arrays, and text is `str`."""
        return {a.name: _decoded(helper.get_attribute_value(a)) for a in self.proto.attribute if not a.HasField("g")}

    @property
    def holds_recurrence(self) -> bool:
        return any(node.op_type in RECURRENT for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """Itself, and every node inside it."""
        yield self
        for graph in self.graphs.values():
            yield from graph.walk()


class Graph:
    def __init__(self, proto: onnx.GraphProto, opsets: Opsets, arrays: Mapping[str, Array] | None = None) -> None:
        self.proto = proto
        self.inputs, self.outputs = [v.name for v in proto.input], [v.name for v in proto.output]
        self.stored: dict[str, Stored] = {tensor.name: tensor for tensor in proto.initializer}
        self.stored |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        self._arrays = dict(arrays or {})
        nodes = [Node(node, opsets) for node in proto.node]
        self.makers = {name: node for node in nodes for name in node.outputs if name}
        self.nodes = self._in_order(nodes)
        own = {*self.inputs, *self.stored, *self.makers}
        used = dict.fromkeys([*(name for node in nodes for name in node.reads), *self.outputs])
        self.captured: list[str] = [name for name in used if name not in own]  # from the graphs around it

    def _in_order(self, nodes: list[Node]) -> list[Node]:
        needs = {node: [self.makers[name] for name in node.reads if name in self.makers] for node in nodes}
        position = {node: index for index, node in enumerate(nodes)}
        if all(position[earlier] < position[node] for node in nodes for earlier in needs[node]):
            return nodes
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            raise InvalidInput(f"{error.args[1][0]} depends on its own output") from None

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk()

    def ancestors(self, names: Iterable[str], follow: Callable[[Node], bool] = bool) -> set[Node]:
        """The nodes that make `names`, going back through those that `follow` accepts."""
        found, pending = set[Node](), list(names)
        while pending:
            maker = self.makers.get(pending.pop())
            if maker and maker not in found and follow(maker):
                found.add(maker)
                pending += maker.reads
        return found

    @cached_property
    def live_nodes(self) -> list[Node]:
        needed = self.ancestors(self.outputs)
        return [node for node in self.nodes if node in needed]

    def array(self, name: str) -> Array:
        """An initializer. It is the same object each time, so that plans can share what is packed from it."""
        if name not in self._arrays:
            self._arrays[name] = _as_array(self.stored[name])
        return self._arrays[name]


class Model:
    """`source` is a file, whose external weights are read now, its bytes, or a `ModelProto`.

    `weights` take the place of the initializers that have their names.
    """

    def __init__(
        self, source: str | os.PathLike[str] | bytes | onnx.ModelProto, weights: Mapping[str, Array] | None = None
    ) -> None:
        self.proto = _inlined(_parsed(source))
        self.graph = Graph(self.proto.graph, opsets_of(self.proto), weights)
        if self.graph.captured:
            raise InvalidInput(f"nothing in the model makes the value {self.graph.captured[0]!r}")
        declared = {value.name: _declared(value.type) for value in self.proto.graph.input}
        self.inputs = {name: kind for name, kind in declared.items() if name not in self.graph.stored}
        # Before IR version 4 every initializer had to be listed as an input, and that meant nothing.
        listed = declared.keys() - self.inputs.keys() if self.proto.ir_version >= 4 else ()
        self.overridable = {name: kind for name, kind in declared.items() if name in listed}
        self.outputs = self.graph.outputs


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _parsed(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        proto = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise InvalidInput(f"this is not a whole ONNX model: {error}") from None
    if not proto.opset_import or not proto.HasField("graph"):
        raise InvalidInput("this is not a whole ONNX model: it has no graph, or no operator set")
    return proto


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return inlined(proto)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidInput(f"the model's functions cannot be expanded: {error}") from None


def _declared(kind: onnx.TypeProto) -> Declared:
    tensor = kind.tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        return Declared(None, None, optional=kind.HasField("optional_type"))
    sizes = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim]
    shape = tuple(None if size == "" else size for size in sizes) if tensor.HasField("shape") else None
    return Declared(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return _as_array(value) if isinstance(value, Stored) else value


def _as_array(tensor: Stored) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = _as_array(tensor.values), _as_array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InvalidInput(f"the tensor {tensor.name!r} is in another file; give the model by its path")
    if tensor.data_type == onnx.TensorProto.STRING:
        return np.array([text.decode(errors="replace") for text in tensor.string_data], str).reshape(tensor.dims)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidInput(f"the tensor {tensor.name!r} is damaged: {error}") from None
