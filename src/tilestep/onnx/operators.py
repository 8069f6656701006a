"""What an LSTM, GRU or RNN node asks for."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import TensorProto

from tilestep.onnx.cells import FUNCTIONS, USUAL, Activation, cell_for
from tilestep.onnx.graph import Node, Scope
from tilestep.ops.recurrent import MAX_FEATURES

OPERATORS = tuple(USUAL)
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")
_DIRECTIONS = {b"forward": 1, b"reverse": 1, b"bidirectional": 2}


class Unsupported(Exception):
    """Says why a node is left to ONNX Runtime."""


class Recurrence:
    def __init__(self, node: Node, scope: Scope) -> None:
        self.node, attributes = node, node.attributes
        schema = onnx.defs.get_schema(node.op, scope.opset)
        for attribute in node.proto.attribute:
            if attribute.name not in schema.attributes or attribute.type != schema.attributes[attribute.name].type:
                raise Unsupported(f"its attribute {attribute.name!r} is not one that opset {scope.opset} defines")
        self.inputs = {role: name for role, name in zip(INPUTS, node.inputs, strict=False) if name}
        self.outputs = [*node.proto.output, "", "", ""][: schema.max_output]
        extra = len(node.inputs) > schema.max_input or len(node.proto.output) > schema.max_output
        if extra or not self.inputs.keys() >= {"X", "W", "R"}:
            raise Unsupported(f"its inputs or outputs are not those of {node.op}")
        direction, layout = attributes.get("direction", b"forward"), attributes.get("layout", 0)
        if direction not in _DIRECTIONS or layout not in (0, 1):
            raise Unsupported(f"direction {direction.decode(errors='replace')!r} with layout {layout} has no meaning")
        self.directions, self.reverse, self.batch_first = _DIRECTIONS[direction], direction == b"reverse", layout == 1
        self.hidden: int | None = attributes.get("hidden_size")
        if not (clip := attributes.get("clip", 1)) > 0:
            raise Unsupported(f"clip is {clip}, which is not positive")
        sizes = [self.hidden, *(scope.shape(self.inputs["W"]) or [])[2:]]
        if not all(size is None or 0 < size <= MAX_FEATURES for size in sizes):
            raise Unsupported(f"tilestep runs 1 to {MAX_FEATURES:,} inputs and hidden units")

        flag = bool(attributes.get("input_forget") or attributes.get("linear_before_reset"))
        activations = _activations(node.op, attributes, self.directions)
        self.cells = [cell_for(node.op, own, attributes.get("clip"), flag, "P" in self.inputs) for own in activations]
        self.frozen = all(self.inputs[role] in scope.constants for role in WEIGHTS if role in self.inputs)
        self.only_here = _beyond_onnx_runtime(self, scope, [a for own in activations for a in own])


def _activations(op: str, attributes: dict[str, Any], directions: int) -> list[tuple[Activation, ...]]:
    """For each direction. Each function takes the next alpha and beta, if it has any use for them."""
    count = len(USUAL[op])
    names = [name.decode(errors="replace").lower() for name in attributes.get("activations", ())]
    if not names:
        return [USUAL[op]] * directions
    if op == "RNN" and len(names) == 2:  # the operator's own default lists two, even for one direction
        names = names[:directions]
    if len(names) != count * directions:
        raise Unsupported(f"it lists {len(names)} activations; expected {count * directions}")
    if unknown := [name for name in names if name not in FUNCTIONS]:
        raise Unsupported(f"ONNX defines no activation called {unknown[0]!r}")
    given = [iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta")]
    every = [(name, *map(next, given, FUNCTIONS[name].defaults)) for name in names]
    return [tuple(every[first : first + count]) for first in range(0, len(every), count)]


def _beyond_onnx_runtime(recurrence: Recurrence, scope: Scope, activations: list[Activation]) -> str | None:
    """What about the node ONNX Runtime refuses, or computes otherwise than ONNX defines."""
    given = len(recurrence.node.attributes.get("activation_alpha", ()))
    without_alpha = [name for name, *parameters in activations if parameters][given:]
    types = {scope.element_type(recurrence.inputs[role]) for role in "XWR"}
    refused = {
        "layout=1": recurrence.batch_first,
        "float64": TensorProto.DOUBLE in types,
        "bfloat16": TensorProto.BFLOAT16 in types,
        "an opset before 7": scope.opset < 7,
        "no hidden_size": recurrence.hidden is None,
        "ThresholdedRelu's default alpha": "thresholdedrelu" in without_alpha,  # it takes 0 in place of 1
    }
    return next((what for what, holds in refused.items() if holds), None)
