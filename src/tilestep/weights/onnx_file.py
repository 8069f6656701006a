"""Finds the recurrent nodes of an ONNX file, and which of them feed one another."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tilestep.runtime.arrays import Array
from tilestep.weights.found import Found
from tilestep.weights.onnx import node_weights

_DEFAULT_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_WEIGHT_INPUTS = (1, 2, 3, 7)  # W, R, B and P
_USE_SESSION = "; tilestep.onnx.InferenceSession runs it"


class _NotConstant(Exception):
    pass


def read(onnx: Any, path: Path) -> list[Found]:
    model = onnx.load(path, format="protobuf")
    if not model.opset_import or not model.HasField("graph"):
        raise ValueError("it has no graph, or no operator set")
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    return list(_Reader(onnx, model).graph(model.graph, ChainMap()))


def _is(node: Any, *op_types: str) -> bool:
    return getattr(node, "op_type", None) in op_types and node.domain in ("", "ai.onnx")


class _Reader:
    """A scope maps each value's name to the node or initializer that makes it, or to None for an input."""

    def __init__(self, onnx: Any, model: Any) -> None:
        self.onnx, self.model = onnx, model
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self.names: dict[str, str] = {}  # of each recurrent node, by its Y
        self.taken: set[str] = set()

    def graph(self, graph: Any, outer: ChainMap[str, Any]) -> Iterator[Found]:
        scope = outer.new_child(dict.fromkeys(value.name for value in graph.input))
        scope.update({tensor.name: tensor for tensor in graph.initializer})
        for node in graph.node:
            if _is(node, *_DEFAULT_ACTIVATIONS):
                yield self.node(node, scope)
            elif node.op_type == "DynamicQuantizeLSTM":
                yield Found(self.name(node), "LSTM", refusal="its weights are quantised; load the float model")
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from self.graph(attribute.g, scope)
            scope.update(dict.fromkeys(node.output, node))

    def name(self, node: Any) -> str:
        name = node.name or node.op_type
        name = f"{name}#{len(self.taken)}" if name in self.taken else name
        self.taken.add(name)
        self.names[node.output[0] if node.output else ""] = name
        return name

    def attributes(self, node: Any) -> dict[str, Any]:
        return {attribute.name: self.onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}

    def node(self, node: Any, scope: Mapping[str, Any]) -> Found:
        attributes = self.attributes(node)
        found = Found(self.name(node), node.op_type, batch_first=bool(attributes.get("layout")))
        direction = attributes.get("direction", b"forward").decode()
        directions, defaults = 1 + (direction == "bidirectional"), _DEFAULT_ACTIVATIONS[node.op_type]
        activations = [name.decode().lower() for name in attributes.get("activations", [])]
        if node.op_type == "RNN" and set(activations) == {"relu"}:
            found.options = {"nonlinearity": "relu"}
        elif activations and activations[: len(defaults) * directions] != defaults * directions:
            found.refusal = f"it has activations {activations}{_USE_SESSION}"
        if direction == "reverse":
            found.refusal = f"it runs in reverse only{_USE_SESSION}"
        if "clip" in attributes or attributes.get("input_forget"):
            found.refusal = f"it sets {'clip' if 'clip' in attributes else 'input_forget'}{_USE_SESSION}"
        try:
            arrays = [self.constant(name, scope) for i, name in enumerate(node.input) if i in _WEIGHT_INPUTS]
        except _NotConstant as error:
            found.refusal = f"its weights depend on {error.args[0]!r}, known only at run time{_USE_SESSION}"
            return found
        if len(arrays[0]) != directions:
            raise ValueError(f"{found.name} is {direction}, but its W has shape {arrays[0].shape}")
        linear = bool(attributes.get("linear_before_reset"))
        found.weights = node_weights(node.op_type, *arrays, linear_before_reset=linear)
        found.follows = self.source(node, scope, directions)
        return found

    def constant(self, name: str, scope: Mapping[str, Any]) -> Array | Any:
        """Exporters often slice and join weights with other nodes."""
        if not name:
            return None
        ordered: dict[int, Any] = {}

        def visit(value: str) -> None:
            maker = scope.get(value)
            if maker is None or _is(maker, "If", "Loop", "Scan"):
                raise _NotConstant(value)
            if id(maker) not in ordered:
                for operand in filter(None, getattr(maker, "input", ())):
                    visit(operand)
                ordered[id(maker)] = maker

        visit(name)
        if not hasattr(scope[name], "op_type"):
            return self.onnx.numpy_helper.to_array(scope[name])
        from onnx.reference import ReferenceEvaluator

        nodes, tensors = (
            [m for m in ordered.values() if hasattr(m, "op_type") == is_node] for is_node in (True, False)
        )
        helper = self.onnx.helper
        graph = helper.make_graph(nodes, "weights", [], [helper.make_empty_tensor_value_info(name)], tensors)
        return ReferenceEvaluator(graph, opsets=self.opsets).run(None, {})[0]  # type: ignore[index]

    def source(self, node: Any, scope: Mapping[str, Any], directions: int) -> str | None:
        """The recurrent node whose Y becomes this one's X by nothing but having its directions side by side."""
        between, value = [], node.input[0]
        while _is(scope.get(value), "Transpose", "Reshape", "Squeeze", "Identity"):
            between.append(scope[value])
            value = scope[value].input[0]
        below = scope.get(value)
        if not _is(below, node.op_type) or value != scope[value].output[0] or _lengths(below) != _lengths(node):
            return None
        leading = "BT" if self.attributes(below).get("layout") else "TB"
        axes = "BTDH" if leading == "BT" else "TDBH"
        for step in reversed(between):
            if step.op_type == "Transpose":
                order = self.attributes(step).get("perm", range(len(axes))[::-1])
                axes = "".join(axes[axis] for axis in order) if len(order) == len(axes) else ""
            elif step.op_type != "Identity":
                joins = axes.endswith("DH") or (directions == 1 and axes.replace("D", "").endswith("H"))
                joins = joins and (step.op_type == "Squeeze" or self.keeps_steps_and_rows(step, axes, scope))
                axes = axes.replace("D", "") if joins and "D" in axes else ""
        return self.names[value] if axes == leading + "H" else None

    def keeps_steps_and_rows(self, reshape: Any, axes: str, scope: Mapping[str, Any]) -> bool:
        try:
            wanted = self.constant(reshape.input[1], scope)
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
        values = self.onnx.shape_inference.infer_shapes(self.model).graph.value_info
        dims = [(v.name, axis, dim) for v in values for axis, dim in enumerate(v.type.tensor_type.shape.dim)]
        return {(name, axis): dim.dim_value for name, axis, dim in dims if dim.HasField("dim_value")}


def _lengths(node: Any) -> str:
    return "".join(node.input[4:5])
