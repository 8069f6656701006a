"""ONNX's LSTM, GRU and RNN as cells. They take the gates in ONNX's order, so weights are read as they lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.language import Tile
from tilestep.ops.recurrent import Cell, cell, cells
from tilestep.ops.recurrent.cells import Gates
from tilestep.ops.recurrent.cells.activations import relu


class Function(NamedTuple):
    formula: Callable[..., Tile]
    defaults: tuple[float, ...] = ()  # of alpha and then beta, if it takes them


def _clamped(x: Tile, low: float, high: float) -> Tile:
    """Passes NaN on."""
    return ts.where(x < low, low, ts.where(x > high, high, x))


def _softplus(x: Tile) -> Tile:
    return relu(x) + ts.log(1 + ts.exp(-abs(x)))


# Affine and ScaledTanh are not ONNX operators, so their defaults are ONNX Runtime's.
FUNCTIONS = {
    "relu": Function(relu),
    "tanh": Function(ts.tanh),
    "sigmoid": Function(ts.sigmoid),
    "affine": Function(lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
    "leakyrelu": Function(lambda x, alpha: ts.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": Function(lambda x, alpha: ts.where(x <= alpha, 0, x), (1.0,)),
    "scaledtanh": Function(lambda x, alpha, beta: alpha * ts.tanh(beta * x), (0.0, 0.0)),
    "hardsigmoid": Function(lambda x, alpha, beta: _clamped(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": Function(lambda x, alpha: ts.where(x < 0, alpha * (ts.exp(x) - 1), x), (1.0,)),
    "softsign": Function(lambda x: x / (1 + abs(x))),
    "softplus": Function(_softplus),
}
Activation = tuple[Any, ...]  # a key of FUNCTIONS, then its alpha and beta
SIGMOID, TANH = ("sigmoid",), ("tanh",)


def _apply(activation: Activation, x: Tile, clip: float | None = None) -> Tile:
    name, *parameters = activation
    return FUNCTIONS[name].formula(x if clip is None else _clamped(x, -clip, clip), *parameters)


@cell(gates=1)
def onnx_rnn(x: Gates, u: Gates, h: Tile, *, activations: Any = (TANH,), clip: float | None = None) -> Tile:
    return _apply(activations[0], x[0] + u[0], clip)


@cell(gates=3)
def onnx_gru(x: Gates, u: Gates, h: Tile, *, activations: Any = (SIGMOID, TANH), clip: float | None = None) -> Tile:
    """With `linear_before_reset`."""
    z, r = (_apply(activations[0], x[gate] + u[gate], clip) for gate in range(2))
    return ts.fma(z, h, (1 - z) * _apply(activations[1], ts.fma(r, u[2], x[2]), clip))


@cell(gates=3, hidden_gates=2, params={"weight_hn": ("H", "H"), "bias_hn": (1, "H")})
def onnx_reset_before_gru(
    x: Gates,
    u: Gates,
    h: Tile,
    *,
    weight_hn: Tile,
    bias_hn: Tile,
    activations: Any = (SIGMOID, TANH),
    clip: float | None = None,
) -> Tile:
    z, r = (_apply(activations[0], x[gate] + u[gate], clip) for gate in range(2))
    return ts.fma(z, h, (1 - z) * _apply(activations[1], x[2] + bias_hn + (r * h) @ weight_hn.T, clip))


@cell(gates=4)
def onnx_lstm(
    x: Gates,
    u: Gates,
    h: Tile,
    c: Tile,
    *,
    peepholes: Tile | None = None,
    activations: Any = (SIGMOID, TANH, TANH),
    clip: float | None = None,
    input_forget: bool = False,
) -> Any:
    """`clip` bounds the gates' pre-activations, and not c."""

    def gate(number: int, c: Tile) -> Tile:
        total = x[number] + u[number]
        return _apply(activations[0], total if peepholes is None else total + peepholes[number] * c, clip)

    i = gate(0, c)
    c = (1 - i if input_forget else gate(2, c)) * c + i * _apply(activations[1], x[3] + u[3], clip)
    return gate(1, c) * _apply(activations[2], c), c


onnx_peephole_lstm = cell(gates=4, params={"peepholes": (3, "H")})(onnx_lstm.body)
USUAL = {"RNN": (TANH,), "GRU": (SIGMOID, TANH), "LSTM": (SIGMOID, TANH, TANH)}


def cell_for(
    op: str, activations: tuple[Activation, ...], clip: float | None, flag: bool, peepholes: bool = False
) -> Cell:
    """`flag` is an LSTM's `input_forget` or a GRU's `linear_before_reset`."""
    options: dict[str, Any] = {} if activations == USUAL[op] else {"activations": activations}
    if clip is not None:
        options["clip"] = clip
    if op == "RNN":
        return onnx_rnn.with_options(**options) if options else cells.elman
    if op == "GRU":
        return (onnx_gru if flag else onnx_reset_before_gru).with_options(**options)
    if not (options or flag or peepholes):
        return cells.lstm.with_options(gate_order="iofg")
    return (onnx_peephole_lstm if peepholes else onnx_lstm).with_options(**options, input_forget=flag)
