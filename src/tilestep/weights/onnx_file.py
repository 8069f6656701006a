"""Finds the recurrent nodes of an ONNX file, and which of them feed one another."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeGuard

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from tilestep.laziness import cached_property
from tilestep.ops.recurrent import torch_name
from tilestep.runtime.arrays import Array
from tilestep.weights.candidates import Candidate, Contents
from tilestep.weights.onnx_node import OP_TYPES, WEIGHTS, RecurrentNode

Scope = Mapping[str, NodeProto | TensorProto | None]  # what makes each value; None for an input
_USE_SESSION = "; tilestep.onnx.InferenceSession runs it"


class _NotConstant(Exception):
    pass


def read(path: Path) -> Contents:
    model = onnx.load(path, format="protobuf")
    if not model.opset_import or not model.HasField("graph"):
        raise ValueError("it has no graph, or no operator set")
    model = inlined(model)
    reader = _Reader(model)
    return Contents(list(reader.graph(model.graph, ChainMap())), reader.weights)


def inlined(model: ModelProto) -> ModelProto:
    """With its functions expanded. ONNX's inliner overlooks the defaults of their attributes."""
    if not model.functions:
        return model
    explicit = copy.copy(model)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in explicit.functions}
    pending = [*explicit.graph.node, *(node for function in explicit.functions for node in function.node)]
    for node in pending:
        pending += [inner for attribute in node.attribute for inner in attribute.g.node]
        given, own = {attribute.name for attribute in node.attribute}, (node.domain, node.op_type, node.overload)
        node.attribute.extend(attribute for attribute in defaults.get(own, ()) if attribute.name not in given)
    return onnx.inliner.inline_local_functions(explicit)


def _is(maker: NodeProto | TensorProto | None, *op_types: str) -> TypeGuard[NodeProto]:
    return isinstance(maker, NodeProto) and maker.op_type in op_types and maker.domain in ("", "ai.onnx")


def _is_weight(tensor: TensorProto) -> bool:
    return bool(tensor.dims) and tensor.data_type not in (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)


class _Reader:
    def __init__(self, model: ModelProto) -> None:
        self.model = model
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.opset = self.opsets.get("") or self.opsets.get("ai.onnx", 0)
        self.by_output: dict[str, tuple[str, RecurrentNode]] = {}  # each recurrent node and its name, by its Y
        self.names: set[str] = set()
        self.weights: list[str] = []  # every constant but scalars, sizes and indices

    def graph(self, graph: GraphProto, outer: ChainMap[str, NodeProto | TensorProto | None]) -> Iterator[Candidate]:
        scope = outer.new_child(dict.fromkeys(value.name for value in graph.input))
        scope.update({tensor.name: tensor for tensor in graph.initializer})
        self.weights += [tensor.name for tensor in graph.initializer if _is_weight(tensor)]
        for node in graph.node:
            if _is(node, "Constant") and _is_weight(node.attribute[0].t):
                self.weights += node.output
            if _is(node, *OP_TYPES):
                yield self.candidate(node, scope)
            elif node.op_type == "DynamicQuantizeLSTM":
                yield Candidate(self.name(node), "LSTM", refusal="its weights are quantised; load the float model")
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from self.graph(attribute.g, scope)
            scope.update(dict.fromkeys(node.output, node))

    def name(self, node: NodeProto) -> str:
        name = node.name or node.op_type
        name = f"{name}#{len(self.names)}" if name in self.names else name
        self.names.add(name)
        return name

    def candidate(self, proto: NodeProto, scope: Scope) -> Candidate:
        candidate = Candidate(self.name(proto), proto.op_type)
        try:
            node = RecurrentNode.read(proto, self.opset)
            names = {role: node.inputs[role] for role in WEIGHTS if role in node.inputs}
            operands = {role: self.constant(name, scope, candidate.parts) for role, name in names.items()}
            directions = node.weights(operands)
        except _NotConstant as error:
            candidate.refusal = f"its weights depend on {error.args[0]!r}, known only at run time{_USE_SESSION}"
            return candidate
        except ValueError as error:
            candidate.refusal = str(error)
            return candidate
        for d, parts in enumerate(directions):
            candidate.weights |= {torch_name(part, 0, d): array for part, array in parts.items()}
        candidate.batch_first, candidate.follows = node.batch_first, self.source(node, scope)
        self.by_output[node.outputs[0]] = candidate.name, node
        candidate.options = dict(node.cells[0].options)
        if node.cells[0] is not node.cells[-1]:
            candidate.refusal = f"its two directions have different activations{_USE_SESSION}"
        if node.reverse:
            candidate.refusal = f"it runs in reverse only{_USE_SESSION}"
        return candidate

    def constant(self, name: str, scope: Scope, used: set[str]) -> Array:
        """Exporters often slice and join weights with other nodes. `used` gains the names of the values read."""
        nodes: list[NodeProto] = []
        tensors: list[TensorProto] = []
        pending: list[str | NodeProto] = [name]
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            if isinstance(value, NodeProto):  # all that it reads has been visited
                nodes.append(value)
                continue
            maker = scope.get(value)
            if maker is None or _is(maker, "If", "Loop", "Scan"):
                raise _NotConstant(value)
            used.add(value)
            if id(maker) not in seen:
                seen.add(id(maker))
                if isinstance(maker, TensorProto):
                    tensors.append(maker)
                else:
                    pending += [maker, *filter(None, maker.input)]
        if not nodes:
            return numpy_helper.to_array(tensors[0])
        from onnx.reference import ReferenceEvaluator

        graph = helper.make_graph(nodes, "weights", [], [helper.make_empty_tensor_value_info(name)], tensors)
        return ReferenceEvaluator(graph, opsets=self.opsets).run(None, {})[0]  # type: ignore[index]

    def source(self, node: RecurrentNode, scope: Scope) -> str | None:
        """The recurrent node whose Y becomes this one's X by nothing but having its directions side by side."""
        between: dict[str, NodeProto] = {}
        value = node.inputs["X"]
        while _is(maker := scope.get(value), "Transpose", "Reshape", "Squeeze", "Identity") and value not in between:
            between[value], value = maker, maker.input[0]
        name, below = self.by_output.get(value, (None, None))
        if below is None or below.inputs.get("sequence_lens") != node.inputs.get("sequence_lens"):
            return None
        axes = "BTDH" if below.batch_first else "TDBH"
        for step in reversed(between.values()):
            if step.op_type == "Transpose":
                order = next((list(perm.ints) for perm in step.attribute), range(len(axes))[::-1])
                axes = "".join(axes[axis] for axis in order) if len(order) == len(axes) else ""
            elif step.op_type != "Identity":
                joins = axes.endswith("DH") or (below.directions == 1 and axes.replace("D", "").endswith("H"))
                joins = joins and (step.op_type == "Squeeze" or self.keeps_steps_and_rows(step, axes, scope))
                axes = axes.replace("D", "") if joins and "D" in axes else ""
        return name if axes == ("BTH" if below.batch_first else "TBH") else None

    def keeps_steps_and_rows(self, reshape: NodeProto, axes: str, scope: Scope) -> bool:
        try:
            wanted = self.constant(reshape.input[1], scope, set())
        except _NotConstant:  # exporters work it out from the shape that it has
            return True
        if len(wanted) != 3:
            return False
        before = [axis for axis, label in enumerate(axes) if label in "TB"]
        return all(
            size == -1 or (size == 0 and axis == position) or self.sizes.get((reshape.input[0], axis)) == size
            for position, (axis, size) in enumerate(zip(before, wanted, strict=False))
        )

    @cached_property
    def sizes(self) -> dict[tuple[str, int], int]:
        """Of each axis of each value, where it is fixed."""
        values = onnx.shape_inference.infer_shapes(self.model).graph.value_info
        dims = [(v.name, axis, dim) for v in values for axis, dim in enumerate(v.type.tensor_type.shape.dim)]
        return {(name, axis): dim.dim_value for name, axis, dim in dims if dim.HasField("dim_value")}
