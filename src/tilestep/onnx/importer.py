"""Translates an ONNX model to a graph, for the shapes of one call."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
from onnx import helper

import tilestep.graph as g
from tilestep.graph import Array, Unsupported
from tilestep.ir.types import DTYPES
from tilestep.onnx.errors import InvalidInput
from tilestep.onnx.model import Graph, Model, Node
from tilestep.onnx.operators import EXPANDED, OPERATORS, counters, float_sizes
from tilestep.onnx.operators.signature import Rows, Subgraph, Value
from tilestep.runtime.program import Layout, Program

_NEWEST_OPSET = 29  # a later one may change what an operator means
_LENGTHS = "tilestep.lengths"
_FUNCTIONS_DOMAIN = "tilestep.expanded"


def refusal(node: Node) -> str | None:
    """What about this node, or one inside it, cannot be compiled for any call."""
    for inner in node.walk():
        signature = OPERATORS.get((inner.domain, inner.op_type))
        if not signature and (inner.domain or inner.op_type not in EXPANDED):
            return f"tilestep has no {inner.op_type} operator, which the node {inner.name!r} needs"
        if not inner.domain and inner.opset > _NEWEST_OPSET:
            return f"{inner} is of opset {inner.opset}, and tilestep knows those up to {_NEWEST_OPSET}"
        if signature and (misfit := signature.misfit(inner)):
            return f"{inner} is not one that tilestep knows: {misfit}"
    return None


def steering_inputs(model: Model) -> list[str]:
    """The inputs that hold a few integers, and whose values reach a shape, a branch or a loop's count."""
    wanted = set[str]()
    _trace_steering(model.graph, wanted)
    return [
        name
        for name, (dtype, shape, _) in model.inputs.items()
        if name in wanted and (dtype is None or dtype.kind in "iub") and len(shape or ()) <= 1
    ]


def _trace_steering(graph: Graph, wanted: set[str]) -> None:
    for node in reversed(graph.live_nodes):
        is_wanted = not wanted.isdisjoint(node.outputs)
        for inner in node.graphs.values():
            wanted.update(inner.outputs if is_wanted else ())
            _trace_steering(inner, wanted)
        if node.op_type in ("If", "Loop"):
            wanted.update(node.inputs[: 1 + (node.op_type == "Loop")])
        elif (is_wanted and node.op_type not in ("Shape", "Size")) or node.op_type.endswith("Window"):
            wanted.update(node.inputs)
        elif signature := OPERATORS.get((node.domain, node.op_type)):
            wanted.update(node.inputs[index] for index in signature.planned_inputs if index < len(node.inputs))


def build_program(
    model: Model,
    inputs: Mapping[str, Layout],
    constants: Mapping[str, Any] | None = None,
    precision: str | None = None,
    **fields: Any,
) -> Program:
    """Its outputs are the model's, in order. `fields` are those of a program, such as its target."""
    return trace_model(model, inputs, constants, precision).add_to(Program.taking(inputs, **fields))


def trace_model(
    model: Model,
    inputs: Mapping[str, Any],
    constants: Mapping[str, Any] | None = None,
    precision: str | None = None,
    with_lengths: bool = False,
) -> g.Graph:
    """`inputs` have a dtype and a shape, and may override initializers. `constants` fix the values of inputs.

    A loop that may end early stacks fewer rows than there is room for. Only `with_lengths` may those be an output;
    a last output then has the number of rows in each of the others, or -1 for all.
    """

    def outputs(arrays: dict[str, Array]) -> dict[str, Array]:
        results = evaluate(model, arrays | {name: g.asarray(value) for name, value in (constants or {}).items()})
        rows = {name: x if isinstance(x, Rows) else Rows(x) for name, x in zip(model.outputs, results, strict=True)}
        named = {name: x.array for name, x in rows.items()}
        if not (short := [name for name, x in rows.items() if x.count is not None]):
            return named
        if not with_lengths:
            raise Unsupported(f"the length of the output {short[0]!r} is known only at run time")
        return named | {_LENGTHS: g.stack([g.asarray(-1) if x.count is None else x.count for x in rows.values()])}

    if foreign := [name for name, each in inputs.items() if each.dtype not in DTYPES]:
        raise Unsupported(
            f"tilestep has no element type {inputs[foreign[0]].dtype}, which the input {foreign[0]!r} has"
        )
    return g.trace(outputs, inputs, precision)


def evaluate(model: Model, inputs: Mapping[str, Array]) -> list[Array | Rows]:
    """The model's outputs. `inputs` may also override initializers; those that are constants fold."""
    if missing := [name for name in model.inputs if name not in inputs]:
        raise InvalidInput(f"the inputs {missing} are not given")
    if reason := next(filter(None, map(refusal, model.graph.live_nodes)), None):
        raise Unsupported(reason)
    if len(set(model.outputs)) < len(model.outputs):
        raise Unsupported("the model lists an output twice")
    results = list(map(float_sizes.pinned, _evaluate(model.graph, ChainMap(), [], inputs, model.outputs)))
    for name, result in zip(model.outputs, results, strict=True):
        if isinstance(result, list) or _is_sequence(model.graph, name):
            raise Unsupported(f"the output {name!r} is a sequence")
    return results


def _is_sequence(graph: Graph, name: str) -> bool:
    """`Rows` stand for a sequence, unless a loop's scan output or ConcatFromSequence made them."""
    maker = graph.makers.get(name)
    while maker and maker.op_type == "Identity":
        maker = graph.makers.get(name := maker.inputs[0])
    declared = next((value.type for value in graph.proto.output if value.name == name), onnx.TypeProto())
    return declared.HasField("sequence_type") or bool(maker and maker.op_type == "SplitToSequence")


def _evaluate(
    graph: Graph, outer: ChainMap[str, Any], unrolled: list[Node], inputs: Mapping[str, Value], names: Sequence[str]
) -> list[Any]:
    values = outer.new_child({"": None, **inputs})
    needed = graph.ancestors(names)
    nodes = [node for node in graph.nodes if node in needed]
    for name in (*(name for node in nodes for name in node.reads), *names):
        if name in graph.stored and name not in values.maps[0]:
            values[name] = g.asarray(graph.array(name))
    for node in nodes:
        try:
            with g.label(node.name):
                operands = [values[name] for name in node.inputs]
                on_sizes = partial(float_sizes.apply, node, operator=partial(_apply, node, values, unrolled))
                results = counters.apply(node, operands, on_sizes)
        except Unsupported as error:
            raise Unsupported(f"{node}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise InvalidInput(f"{node}: {error}") from error
        if any(node.outputs[len(results) :]):
            raise Unsupported(f"{node}: tilestep gives {len(results)} of its outputs")
        values.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
    return [values[name] for name in names]


def _apply(node: Node, values: ChainMap[str, Any], unrolled: list[Node], inputs: list[Value]) -> Sequence[Value]:
    if signature := OPERATORS.get((node.domain, node.op_type)):
        subgraphs = {
            key: Subgraph(graph, partial(_evaluate, graph, values, unrolled), unrolled)
            for key, graph in node.graphs.items()
        }
        return signature(node, inputs, subgraphs)
    given = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    results = iter(evaluate(_expanded(node, given), given))  # type: ignore[arg-type]
    return [next(results) if name else None for name in node.outputs]


def _expanded(node: Node, inputs: Mapping[str, Any]) -> Model:
    """A model of the nodes that ONNX defines this one by."""
    schema: Any = onnx.defs.get_schema(node.op_type, node.opset)
    call = onnx.NodeProto()
    call.CopyFrom(node.proto)
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(
        a.default_value for name, a in schema.attributes.items() if name not in given and a.default_value.name
    )
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in inputs.items()
    }
    if schema.has_context_dependent_function:
        opset = max(version for version in schema.context_dependent_function_opset_versions if version <= node.opset)
        serialised = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(opset, call.SerializeToString(), serialised)
        function = onnx.FunctionProto.FromString(body)
    else:
        function = schema.function_body
    if not function.node:
        raise Unsupported("ONNX gives no definition of it by other operators, for these inputs")
    call.domain = function.domain = _FUNCTIONS_DOMAIN
    declared = [helper.make_value_info(name, kind) for name, kind in types.items()]
    graph = helper.make_graph(
        [call], node.name, declared, [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    )
    opsets = [*function.opset_import, helper.make_opsetid(_FUNCTIONS_DOMAIN, 1)]
    return Model(helper.make_model(graph, opset_imports=opsets, functions=[function]))
