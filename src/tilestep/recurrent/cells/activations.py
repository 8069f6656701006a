"""The activations that ONNX and Keras let a recurrent layer choose."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tilestep.language as ts
from tilestep.language import Tile

Activation = str | tuple[str] | tuple[str, float] | tuple[str, float, float]
"""A key of `ACTIVATIONS`, alone or followed by its alpha and beta."""


class Function(NamedTuple):
    formula: Callable[..., Tile]
    defaults: tuple[float, ...] = ()  # of alpha and then beta, if it takes them


def relu(x: Tile) -> Tile:
    """Passes NaN on, and has no slope at 0."""
    return ts.where(x <= 0, 0, x)


def clamped(x: Tile, low: float, high: float) -> Tile:
    """Passes NaN on."""
    return ts.where(x < low, low, ts.where(x > high, high, x))


def _elu(x: Tile, alpha: float) -> Tile:
    """The exponential never sees a large x: it would overflow, and make the gradient NaN."""
    return ts.where(x < 0, alpha * ts.expm1(ts.minimum(x, 0)), x)


def _hard_sigmoid(x: Tile, alpha: float, beta: float) -> Tile:
    return clamped(alpha * x + beta, 0, 1)


ACTIVATIONS = {
    "tanh": Function(ts.tanh),
    "sigmoid": Function(ts.sigmoid),
    "relu": Function(relu),
    "elu": Function(_elu, (1.0,)),
    "softsign": Function(lambda x: x / (1 + abs(x))),
    "softplus": Function(ts.softplus),
    # Keras's own names.
    "linear": Function(lambda x: x),
    "hard_sigmoid": Function(_hard_sigmoid, (1 / 6, 0.5)),
    "keras2_hard_sigmoid": Function(_hard_sigmoid, (0.2, 0.5)),
    # ONNX's, in lower case. Affine and ScaledTanh are not ONNX operators, so their defaults are ONNX Runtime's.
    "hardsigmoid": Function(_hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": Function(lambda x, alpha: ts.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": Function(lambda x, alpha: ts.where(x <= alpha, 0, x), (1.0,)),
    "affine": Function(lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
    "scaledtanh": Function(lambda x, alpha, beta: alpha * ts.tanh(beta * x), (0.0, 0.0)),
}


def spelt_out(activation: Activation, option: str = "activation") -> tuple[Function, tuple[float, ...]]:
    """The function, and all of its parameters."""
    name, *given = activation if isinstance(activation, tuple) and activation else (activation,)
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"{option} is {activation!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
    function = ACTIVATIONS[name]
    if len(given) > len(function.defaults):
        raise ValueError(f"{option} is {activation!r}, but {name} takes {len(function.defaults)} parameter(s)")
    return function, (*map(float, given), *function.defaults[len(given) :])


def activate(activation: Activation, x: Tile, clip: float | None = None) -> Tile:
    """`clip` bounds x first."""
    function, parameters = spelt_out(activation)
    return function.formula(x if clip is None else clamped(x, -clip, clip), *parameters)
