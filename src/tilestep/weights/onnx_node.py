"""What an LSTM, GRU or RNN node of ONNX means: its attributes, its shapes, its cell, and its weights in our layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from tilestep.ir.types import FLOATS, DType, Shape
from tilestep.ops.recurrent import MAX_FEATURES
from tilestep.recurrent import ACTIVATIONS, Cell, onnx_cell
from tilestep.weights.gates import Concatenate, Tensor, reordered, reset_before

if TYPE_CHECKING:
    from onnx import NodeProto

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
WEIGHTS = ("W", "R", "B", "P")
STATES = ("initial_h", "initial_c")

Activation = tuple[Any, ...]  # ONNX's name in lower case, then alpha and beta if it takes them
_ACTIVATION_COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}
OP_TYPES = tuple(_ACTIVATION_COUNTS)
_ONNX_ACTIVATIONS = ACTIVATIONS.keys() - {"linear", "hard_sigmoid", "keras2_hard_sigmoid"}
_DIRECTIONS = {b"forward": 1, b"reverse": 1, b"bidirectional": 2}
# Where PyTorch's gates stand among ONNX's, which are iofc and zrh; and i, f and o among the peepholes' iof.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_PEEPHOLES = (0, 2, 1)


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class NodeSizes(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int


@dataclass(frozen=True)
class RecurrentNode:
    op_type: str
    inputs: dict[str, str]  # the value's name for each of `INPUTS` that is given
    outputs: tuple[str, ...]  # Y and each final state; "" where one is not wanted
    directions: int
    reverse: bool  # its one direction runs backwards
    batch_first: bool
    hidden: int | None  # None leaves it to R
    cells: tuple[Cell, ...]  # one for each direction
    beyond_onnx_runtime: str | None  # an attribute that ONNX Runtime refuses, or computes otherwise than ONNX defines

    @classmethod
    def read(cls, node: NodeProto, opset: int) -> Self:
        """Raises ValueError if ONNX gives the node no meaning."""
        import onnx

        schema = onnx.defs.get_schema(node.op_type, opset)
        for attribute in node.attribute:
            if attribute.name not in schema.attributes or attribute.type != schema.attributes[attribute.name].type:
                raise ValueError(f"its attribute {attribute.name!r} is not one that opset {opset} defines")
        inputs = {role: name for role, name in zip(INPUTS, node.input, strict=False) if name}
        too_many = len(node.input) > schema.max_input or len(node.output) > schema.max_output
        if too_many or any(role not in inputs for role in "XWR"):
            raise ValueError(f"its inputs or outputs are not those of {node.op_type}")

        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        direction, layout = attributes.get("direction", b"forward"), attributes.get("layout", 0)
        if direction not in _DIRECTIONS or layout not in (0, 1):
            raise ValueError(f"direction {direction.decode(errors='replace')!r} with layout {layout} has no meaning")
        hidden = attributes.get("hidden_size")
        if hidden is not None and not 0 < hidden <= MAX_FEATURES:
            raise ValueError(f"hidden_size is {hidden}; tilestep runs 1 to {MAX_FEATURES:,}")
        activations = _activations(node.op_type, attributes, _DIRECTIONS[direction])
        options = {key: attributes[key] for key in ("clip", "input_forget", "linear_before_reset") if key in attributes}
        return cls(
            op_type=node.op_type,
            inputs=inputs,
            outputs=(*node.output, "", "", "")[: schema.max_output],
            directions=_DIRECTIONS[direction],
            reverse=direction == b"reverse",
            batch_first=layout == 1,
            hidden=hidden,
            cells=tuple(onnx_cell(node.op_type, own, peepholes="P" in inputs, **options) for own in activations),
            beyond_onnx_runtime=_beyond_onnx_runtime(attributes, opset, activations),
        )

    def check(self, operands: Mapping[str, Shaped]) -> NodeSizes:
        """Checks the operands of a call, which go by the names in `INPUTS`."""
        inputs, hidden = self._check_weights(operands)
        x, dtype = operands["X"], operands["W"].dtype
        if len(x.shape) != 3:
            raise ValueError(f"X has shape {x.shape}; expected three axes")
        steps, batch = x.shape[1::-1] if self.batch_first else x.shape[:2]
        state = (batch, self.directions, hidden) if self.batch_first else (self.directions, batch, hidden)
        reason = f"for X of shape {x.shape} and {hidden} hidden units"
        _expect(operands, {"X": (*x.shape[:2], inputs)}, dtype, "to go with W")
        _expect(operands, dict.fromkeys(STATES, state), dtype, reason)
        _expect(operands, {"sequence_lens": (batch,)}, np.dtype(np.int32), reason)
        return NodeSizes(steps, batch, inputs, hidden)

    def _check_weights(self, operands: Mapping[str, Shaped]) -> tuple[int, int]:
        w, r = operands["W"], operands["R"]
        if len(w.shape) != 3 or len(r.shape) != 3:
            raise ValueError(f"W and R have shapes {w.shape} and {r.shape}; expected three axes")
        if w.dtype not in FLOATS:
            raise ValueError(f"W has type {w.dtype}; expected floats")
        inputs, hidden = int(w.shape[2]), int(r.shape[2] if self.hidden is None else self.hidden)
        if not (0 < inputs <= MAX_FEATURES and 0 < hidden <= MAX_FEATURES):
            raise ValueError(f"it has {inputs} inputs and {hidden} hidden units; tilestep runs 1 to {MAX_FEATURES:,}")
        rows = len(_GATES[self.op_type]) * hidden
        shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
        shapes = {role: (self.directions, *shape) for role, shape in shapes.items()}
        _expect(operands, shapes, w.dtype, f"for {self.directions} direction(s) of {hidden} hidden units")
        return inputs, hidden

    def weights(
        self, operands: Mapping[str, Tensor], concatenate: Concatenate = np.concatenate
    ) -> list[dict[str, Tensor]]:
        """For each direction, W, R, B and P as its cell takes them: `w_ih`, `w_hh`, `b_ih`, `b_hh` and its parameters.

        The operands need only slicing, `+` and `reshape`, and a `concatenate` along the first axis.
        """
        _, hidden = self._check_weights(operands)
        order = _GATES[self.op_type]
        rows, directions = len(order) * hidden, []
        for d in range(self.directions):
            parts = {"w_ih": operands["W"][d], "w_hh": operands["R"][d]}
            if "B" in operands:
                parts |= {"b_ih": operands["B"][d, :rows], "b_hh": operands["B"][d, rows:]}
            parts = {name: reordered(part, order, concatenate) for name, part in parts.items()}
            if "weight_hn" in self.cells[d].params:
                parts = reset_before(parts, concatenate)
            if "P" in operands:
                parts["peepholes"] = reordered(operands["P"][d], _PEEPHOLES, concatenate).reshape((3, hidden))
            directions.append(parts)
        return directions


def _expect(operands: Mapping[str, Shaped], shapes: Mapping[str, Shape], dtype: DType, reason: str) -> None:
    for role, shape in shapes.items():
        if role in operands and tuple(operands[role].shape) != shape:
            raise ValueError(f"{role} has shape {operands[role].shape}; expected {shape} {reason}")
        if role in operands and operands[role].dtype != dtype:
            raise ValueError(f"{role} has type {operands[role].dtype}; expected {dtype}")


def _activations(op_type: str, attributes: Mapping[str, Any], directions: int) -> tuple[tuple[Activation, ...], ...]:
    """Each function takes the next alpha and beta, if it has any use for them."""
    count = _ACTIVATION_COUNTS[op_type]
    names = [name.decode(errors="replace").lower() for name in attributes.get("activations", ())]
    if not names:
        return ((),) * directions
    if op_type == "RNN" and len(names) == 2:  # the operator's own default lists two, even for one direction
        names = names[:directions]
    if len(names) != count * directions:
        raise ValueError(f"it lists {len(names)} activations; expected {count * directions}")
    if unknown := [name for name in names if name not in _ONNX_ACTIVATIONS]:
        raise ValueError(f"ONNX defines no activation called {unknown[0]!r}")
    given = [iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta")]
    every = [(name, *map(next, given, ACTIVATIONS[name].defaults)) for name in names]
    return tuple(tuple(every[first : first + count]) for first in range(0, len(every), count))


def _beyond_onnx_runtime(
    attributes: Mapping[str, Any], opset: int, activations: Sequence[Sequence[Activation]]
) -> str | None:
    with_alpha = [name for direction in activations for name, *parameters in direction if parameters]
    with_default_alpha = with_alpha[len(attributes.get("activation_alpha", ())) :]
    differences = {
        "layout=1": attributes.get("layout"),
        "an opset before 7": opset < 7,
        "no hidden_size": "hidden_size" not in attributes,
        "ThresholdedRelu's default alpha": "thresholdedrelu" in with_default_alpha,  # it takes 0 in place of 1
    }
    return next((what for what, holds in differences.items() if holds), None)
