"""Chooses among the library's cells, from options as callers and files give them. Each option is checked at once."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

from tilestep.recurrent import cells
from tilestep.recurrent.calls import Cell
from tilestep.recurrent.cells.activations import Activation, spelt_out

_ONNX_ACTIVATIONS = {
    "RNN": ("nonlinearity",),
    "GRU": ("recurrent_activation", "activation"),
    "LSTM": ("recurrent_activation", "activation", "output_activation"),
}
_DEFAULTS = {
    name: parameter.default
    for cell in (cells.elman, cells.lstm)
    for name, parameter in inspect.signature(cell.body).parameters.items()
}


def _checked(name: str, value: Any) -> Any:
    if name == "gate_order":
        order = value.replace("j", "g") if isinstance(value, str) else ""
        if sorted(order) != sorted("ifgo"):
            raise ValueError(f"gate_order is {value!r}; expected i, f, g (or j) and o in any order")
        return order
    if name == "forget_bias":
        if not isinstance(value, numbers.Real) or math.isnan(value):
            raise ValueError(f"forget_bias is {value!r}; expected a number")
        return float(value)
    if name in ("clip", "cell_clip") and value is not None:
        if not (isinstance(value, numbers.Real) and float(value) > 0):
            raise ValueError(f"{name} is {value!r}; expected a positive number, or None")
        return float(value)
    if name == "nonlinearity" or name.endswith("activation"):
        spelt_out(value, name)
        return value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return value


def _variant(cell: Cell, options: dict[str, Any]) -> Cell:
    """Options at their defaults are left out, so that each variant is compiled once."""
    checked = {name: _checked(name, value) for name, value in options.items()}
    if "output_activation" in checked and checked["output_activation"] == checked.get("activation", "tanh"):
        del checked["output_activation"]
    changed = {name: value for name, value in checked.items() if value != _DEFAULTS.get(name)}
    return cell.with_options(**changed) if changed else cell


def rnn_cell(**options: Any) -> Cell:
    return _variant(cells.elman, options)


def gru_cell(*, reset_before: bool = False, **options: Any) -> Cell:
    return _variant(cells.reset_before_gru if reset_before else cells.gru, options)


def lstm_cell(*, peepholes: bool = False, projected: bool = False, **options: Any) -> Cell:
    if peepholes and projected:
        raise ValueError("an LSTM has both a projection and peepholes; write it as a cell of your own")
    return _variant(cells.peephole_lstm if peepholes else cells.projected_lstm if projected else cells.lstm, options)


def onnx_cell(
    op: str,
    activations: Sequence[Activation] = (),
    clip: float | None = None,
    input_forget: bool = False,
    linear_before_reset: bool = False,
    peepholes: bool = False,
) -> Cell:
    """For one direction of an "RNN", "GRU" or "LSTM" node, whose weights have been put in PyTorch's gate order.

    `activations` are the node's f, g and h, if it lists them.
    """
    names = _ONNX_ACTIVATIONS[op]
    if len(activations) not in (0, len(names)):
        raise ValueError(f"{op} lists {len(activations)} activations for a direction; expected {len(names)}")
    options: dict[str, Any] = dict(zip(names, activations, strict=False)) | {"clip": clip}
    if op == "RNN":
        return rnn_cell(**options)
    if op == "GRU":
        return gru_cell(reset_before=not linear_before_reset, **options)
    return lstm_cell(peepholes=peepholes, input_forget=bool(input_forget), **options)
