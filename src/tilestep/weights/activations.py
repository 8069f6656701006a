"""The usual cells with the other activations that Keras lets a layer choose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilestep.language as ts
from tilestep.language import Tile
from tilestep.ops.recurrent import Cell, Gates, cell, relu


def _ramp(slope: float) -> Callable[[Tile], Tile]:
    return lambda x: ts.minimum(ts.maximum(x * slope + 0.5, 0), 1)


ACTIVATIONS: dict[str, Callable[[Tile], Tile]] = {
    "tanh": ts.tanh,
    "sigmoid": ts.sigmoid,
    "relu": relu,
    "linear": lambda x: x,
    "hard_sigmoid": _ramp(1 / 6),
    "keras2_hard_sigmoid": _ramp(0.2),
}


def activated(base: Cell, **activations: Any) -> Cell:
    for key, name in activations.items():
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise ValueError(f"{key} is {name!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
    return base.with_options(**activations)


@cell(gates=1)
def keras_rnn(x: Gates, u: Gates, h: Tile, *, nonlinearity: str = "tanh") -> Tile:
    return ACTIVATIONS[nonlinearity](x[0] + u[0])


@cell(gates=3)
def keras_gru(x: Gates, u: Gates, h: Tile, *, activation: str = "tanh", recurrent_activation: str = "sigmoid") -> Tile:
    r, z = (ACTIVATIONS[recurrent_activation](x[gate] + u[gate]) for gate in range(2))
    return z * h + (1 - z) * ACTIVATIONS[activation](x[2] + r * u[2])


@cell(gates=3, hidden_gates=2, params={"weight_hn": ("H", "H")})
def keras_reset_before_gru(
    x: Gates, u: Gates, h: Tile, *, weight_hn: Tile, activation: str = "tanh", recurrent_activation: str = "sigmoid"
) -> Tile:
    r, z = (ACTIVATIONS[recurrent_activation](x[gate] + u[gate]) for gate in range(2))
    return z * h + (1 - z) * ACTIVATIONS[activation](x[2] + (r * h) @ weight_hn.T)


@cell(gates=4)
def keras_lstm(
    x: Gates, u: Gates, h: Tile, c: Tile, *, activation: str = "tanh", recurrent_activation: str = "sigmoid"
) -> Any:
    i, f, o = (ACTIVATIONS[recurrent_activation](x[gate] + u[gate]) for gate in (0, 1, 3))
    c = f * c + i * ACTIVATIONS[activation](x[2] + u[2])
    return o * ACTIVATIONS[activation](c), c
