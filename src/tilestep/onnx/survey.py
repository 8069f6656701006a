"""Decides, from a model's outline, how much of it tilestep takes, and sums up what a session needs to know."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper
from onnxruntime import NodeArg

from tilestep.ir.types import DTYPES
from tilestep.onnx import original
from tilestep.onnx.choice import why_not_regions, why_not_whole
from tilestep.onnx.division import Part, divide
from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.importer import refusal, steering_inputs
from tilestep.onnx.model import RECURRENT, Model, Node
from tilestep.onnx.operators.recurrent import beyond_onnx_runtime
from tilestep.onnx.outline import Outline
from tilestep.onnx.summary import Interface, NodeReport, Share, Summary

_LAST_NUMPY_TYPE = TensorProto.COMPLEX128
_LITERAL_TYPES = dict.fromkeys(["value_int", "value_ints"], TensorProto.INT64)
_LITERAL_TYPES |= dict.fromkeys(["value_float", "value_floats"], TensorProto.FLOAT)


def survey(outline: Outline, take_all: bool) -> Summary:
    try:
        model = Model(outline.proto)
    except InvalidInput:
        return Summary("nothing", [])  # ONNX Runtime says what is wrong with it
    return _Survey(model, outline, take_all).summary()


class _Survey:
    def __init__(self, model: Model, outline: Outline, take_all: bool) -> None:
        self.model, self.outline, self.take_all = model, outline, take_all
        self.recurrent = [node for node in model.graph.walk() if node.op_type in RECURRENT]
        self.bare = _without_weights(model, outline)
        self._types: dict[str, onnx.TypeProto] = {}

    def summary(self) -> Summary:
        model = self.model
        beyond = {
            node: what for node in self.recurrent if (what := beyond_onnx_runtime(node, self._element_type(node)))
        }
        share, reason, taken = self._choose(self.take_all or bool(beyond))
        if share == "nothing":
            return self._nothing(reason)
        try:
            outputs = self._described(original.quiet_session(self.bare.SerializeToString()).get_outputs())
        except original.ERRORS as error:
            if not beyond and not (self.take_all and share == "whole" and isinstance(error, original.NoKernel)):
                return self._nothing(f"ONNX Runtime refuses the model: {error}")
            outputs = [self._typed(value) for value in model.proto.graph.output]

        def entry(node: Node) -> NodeReport:
            notes = [f"ONNX Runtime does not run it as specified, for {beyond[node]}"] if node in beyond else []
            why = reason if node in taken else refusal(node) or f"the node that holds it is left: {reason}"
            return NodeReport(node.name, node.op_type, node in taken, "; ".join([*notes, why]))

        dense, inner = model.proto.graph.initializer, _inner_weights(model)
        weights = [*_numeric(dense), *inner]
        return Summary(
            share,
            [*map(entry, self.recurrent)] or [self._model_entry(True, reason)],
            bool(beyond),
            Interface(model.inputs, model.overridable, model.outputs, steering_inputs(model)),
            _description(model.proto, [*model.proto.graph.input, *outputs]),
            _probe(model, weights),
            {tensor.name: helper.tensor_dtype_to_np_dtype(tensor.data_type).name for tensor in weights},
            any(map(_is_external, dense)),
            [tensor.name for tensor in inner],
            self._divides_narrowly(self.take_all or bool(beyond)),
        )

    def _divides_narrowly(self, insist: bool) -> bool:
        if not self.recurrent or (not insist and why_not_regions(self.model)):
            return False
        parts = divide(self.model.graph, narrowly=True)
        taken = {node for part in parts if part.is_region for node in part.nodes}
        return len(parts) > 1 and taken.issuperset(self.recurrent) and not self._awkward(parts)

    def _awkward(self, parts: Sequence[Part]) -> list[str]:
        """The values that would have to pass between parts, and cannot."""
        own = {*self.model.graph.inputs, *self.model.graph.outputs}
        crossing = [name for part in parts if not part.is_region for name in part.inputs + part.outputs]
        return [name for name in crossing if name not in own and not self._can_cross(name)]

    def _nothing(self, reason: str) -> Summary:
        report = [NodeReport(node.name, node.op_type, False, refusal(node) or reason) for node in self.recurrent]
        return Summary("nothing", report or [self._model_entry(False, reason)])

    def _model_entry(self, taken: bool, reason: str) -> NodeReport:
        return NodeReport(self.model.proto.graph.name, "model", taken, reason)

    def _choose(self, insist: bool) -> tuple[Share, str, set[Node]]:
        """The share, the reason for it, and the nodes that are taken."""
        graph = self.model.graph
        if reason := self._unreadable_weights() if graph.outputs else "it has no output":
            return "nothing", reason, set()
        stop = next(filter(None, map(refusal, graph.live_nodes)), None) or self._foreign_input()
        if not stop:
            if not insist and (reason := why_not_whole(self.model)):
                return "nothing", reason, set()
            return "whole", "the whole model is compiled", set(graph.walk())
        if not insist and (reason := why_not_regions(self.model)):
            return "nothing", f"{stop}, and {reason}", set()
        parts = divide(graph)
        taken = {inner for part in parts if part.is_region for node in part.nodes for inner in node.walk()}
        if awkward := self._awkward(parts):
            return "nothing", f"{stop}, and ONNX Runtime cannot hand over {awkward[0]!r}, for its type", set()
        return ("regions", f"the region around it is compiled; {stop}", taken) if taken else ("nothing", stop, taken)

    def _unreadable_weights(self) -> str | None:
        for position, size in self.outline.omitted.items():
            tensor = self.model.proto.graph.initializer[position]
            if tensor.data_type not in helper.get_all_tensor_dtypes():
                return f"the tensor {tensor.name!r} has no known type"
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype in DTYPES and size != math.prod(tensor.dims) * dtype.itemsize:
                return f"the tensor {tensor.name!r} is damaged"
        for tensor in filter(_is_external, self.model.proto.graph.initializer):
            if not _numeric([tensor]):
                return f"the tensor {tensor.name!r} is in another file, and tilestep lacks its type"
        for node in self.model.graph.walk():
            inner = [tensor for graph in node.graphs.values() for tensor in graph.proto.initializer]
            if any(map(_is_external, [*inner, *(attribute.t for attribute in node.proto.attribute)])):
                return f"{node} keeps a tensor of its own in another file"
        return None

    def _foreign_input(self) -> str | None:
        names = [name for name, kind in self.model.inputs.items() if kind.dtype is None or kind.dtype not in DTYPES]
        return f"the input {names[0]!r} is not a tensor of numbers that tilestep has" if names else None

    def _type(self, name: str) -> onnx.TypeProto:
        """Empty where it is not known."""
        if not self._types:
            graph = onnx.shape_inference.infer_shapes(self.bare).graph
            self._types = {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        return self._types.get(name, onnx.TypeProto())

    def _element_type(self, node: Node) -> int:
        stored = next(
            (self.model.graph.stored[name] for name in node.inputs[1:3] if name in self.model.graph.stored), None
        )
        if isinstance(stored, TensorProto):
            return stored.data_type
        return self._type(node.inputs[0]).tensor_type.elem_type if node.inputs else 0

    def _can_cross(self, name: str) -> bool:
        """Between parts, a value is a NumPy array or a list of them."""
        kind = self._type(name)
        is_array = kind.WhichOneof("value") in (None, "tensor_type", "sequence_type")
        return is_array and kind.tensor_type.elem_type <= _LAST_NUMPY_TYPE

    def _typed(self, value: ValueInfoProto) -> ValueInfoProto:
        kind = value.type if value.type.ByteSize() else self._type(value.name)
        return helper.make_value_info(
            value.name, kind if kind.ByteSize() else helper.make_tensor_type_proto(TensorProto.FLOAT, None)
        )

    def _described(self, outputs: Sequence[NodeArg]) -> list[ValueInfoProto]:
        """ONNX Runtime refines the shapes that the model declares."""
        values = []
        for output, declared in zip(outputs, self.model.proto.graph.output, strict=True):
            if output.type.startswith("tensor("):
                element = TensorProto.DataType.Value(output.type.removeprefix("tensor(").removesuffix(")").upper())
                values.append(helper.make_tensor_value_info(output.name, element, output.shape))
            else:
                values.append(self._typed(declared))
        return values


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _numeric(tensors: Iterable[TensorProto]) -> list[TensorProto]:
    numeric = [helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in DTYPES]
    return [tensor for tensor in tensors if tensor.data_type in numeric]


def _without_weights(model: Model, outline: Outline) -> onnx.ModelProto:
    """The model, with inputs in place of the initializers whose contents the outline lacks."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model.proto)
    graph, listed = bare.graph, set(model.graph.inputs)
    del graph.initializer[:]
    for position, tensor in enumerate(model.proto.graph.initializer):
        if position not in outline.omitted and not _is_external(tensor):
            graph.initializer.append(tensor)
        elif tensor.name not in listed:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return bare


def _idle_model(inputs: Iterable[ValueInfoProto], name: str) -> onnx.ModelProto:
    """It has none of the model's nodes, so ONNX Runtime need not know the model's opset."""
    nothing = helper.make_node("Constant", [], ["tilestep.nothing"], value_float=0.0)
    graph = helper.make_graph([nothing], name or "main", list(inputs), [ValueInfoProto(name="tilestep.nothing")])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def _description(proto: onnx.ModelProto, values: Iterable[ValueInfoProto]) -> bytes:
    model = _idle_model({value.name: value for value in values}.values(), proto.graph.name)
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if proto.HasField(field):
            setattr(model, field, getattr(proto, field))
    model.graph.doc_string = proto.graph.doc_string
    model.metadata_props.extend(proto.metadata_props)
    return model.SerializeToString()


def _inner_weights(model: Model) -> list[TensorProto]:
    """The names and types of Constants and of the initializers of inner graphs, which options can also replace."""
    types: dict[str, int] = {}
    for node in model.graph.walk():
        types |= {tensor.name: tensor.data_type for graph in node.graphs.values() for tensor in graph.proto.initializer}
        for attribute in node.proto.attribute if node.op_type == "Constant" else ():
            types |= dict.fromkeys(node.outputs, _LITERAL_TYPES.get(attribute.name, attribute.t.data_type))
    names = [name for name in types if name not in model.graph.stored and name not in model.inputs]
    return _numeric(TensorProto(name=name, data_type=types[name]) for name in names)


def _probe(model: Model, weights: Iterable[TensorProto]) -> bytes:
    probe = _idle_model([value for value in model.proto.graph.input if value.name in model.inputs], "probe")
    for tensor in weights:
        empty = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0])
        probe.graph.initializer.append(tensor if _is_external(tensor) else empty)
        probe.graph.output.append(ValueInfoProto(name=tensor.name))
    return probe.SerializeToString()
