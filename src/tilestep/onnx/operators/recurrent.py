"""LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, TensorProto

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.onnx.model import Node
from tilestep.weights.onnx_node import INPUTS, OP_TYPES, STATES, RecurrentNode

_QUANTISED_OPSET = 7  # DynamicQuantizeLSTM has the attributes of this LSTM
_REFUSED_TYPES: dict[int, str] = {TensorProto.DOUBLE: "float64", TensorProto.BFLOAT16: "bfloat16"}


def _read(node: Node) -> RecurrentNode:
    proto, opset = node.proto, node.opset
    if node.domain:
        inputs, opset = node.inputs[: len(INPUTS)], _QUANTISED_OPSET
        proto = NodeProto(op_type="LSTM", input=inputs, output=node.outputs, attribute=proto.attribute)
    try:
        return RecurrentNode.read(proto, opset)
    except ValueError as error:
        raise g.Unsupported(error) from None


def beyond_onnx_runtime(node: Node, element_type: int) -> str | None:
    """What about the node ONNX Runtime refuses, or computes otherwise than ONNX defines."""
    if node.domain or node.op_type not in OP_TYPES:
        return None
    try:
        return _read(node).beyond_onnx_runtime or _REFUSED_TYPES.get(element_type)
    except g.Unsupported:
        return None


def run(node: Node, inputs: Sequence[Array | None], precision: str | None = None) -> tuple[Array, ...]:
    read = _read(node)
    operands = {role: x for role, x in zip(INPUTS, inputs, strict=False) if x is not None}
    steps = read.check(operands).steps
    weights = read.weights(operands, g.concatenate)

    def time_first(x: Array) -> Array:
        return x.transpose(1, 0, 2) if read.batch_first else x

    def layer(own: slice) -> list[Array]:
        cell, x, lengths = read.cells[own.start], time_first(operands["X"]), operands.get("sequence_lens")
        states = [time_first(operands[role])[own] if role in operands else None for role in STATES[: len(cell.states)]]
        reverse = read.reverse or own.start == 1
        y, *finals = g.recurrence(cell, x, weights[own], states, lengths, reverse, precision)
        return [y.transpose(2, 0, 1, 3), *finals]

    # Directions share a layer, unless their activations differ.
    groups = [slice(0, read.directions)] if len(set(read.cells)) == 1 else [slice(0, 1), slice(1, 2)]
    y, *finals = (g.concatenate(parts) for parts in zip(*map(layer, groups), strict=True))
    # The operators keep the state of an empty sequence, whereas ONNX Runtime gives zeros.
    if steps == 0:
        finals = [g.zeros(state.shape, state.dtype) for state in finals]
    elif "sequence_lens" in operands:
        finals = [g.where(operands["sequence_lens"][:, None] == 0, 0, state) for state in finals]
    return y.transpose((2, 1, 0, 3) if read.batch_first else (1, 0, 2, 3)), *map(time_first, finals)


def LSTM(*inputs: Array | None, node: Node, **attributes: Any) -> tuple[Array, ...]:
    return run(node, inputs)


GRU = RNN = LSTM
