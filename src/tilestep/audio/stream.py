"""Causal layers on a block of samples, `[steps, channels]`, and the state that they carry to the next block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilestep.graph as g
from tilestep.language import Tile
from tilestep.recurrent import Cell
from tilestep.runtime.arrays import Array

Json = dict[str, Any]
MAX_STATE = 1 << 26  # numbers; a standard WaveNet keeps about 50,000


class Network(NamedTuple):
    """What a file describes."""

    description: str
    channels: int  # of the input: the sound, and then any controls
    weights: dict[str, Array]
    forward: Callable[[Stream, g.Array], g.Array]
    sample_rate: float | None = None
    starts_settled: bool = False  # its convolutions have heard nothing but silence, rather than holding zeros


class Stream:
    """One pass through a network. Without `before`, it is one step of silence that finds the state to start from."""

    def __init__(self, weights: Mapping[str, g.Array], before: Sequence[g.Array] | None, settled: bool) -> None:
        self.weights, self._settled = weights, settled
        self._before = None if before is None else iter(before)
        self.after: list[g.Array] = []

    def conv(self, x: g.Array, w: g.Array, bias: g.Array | None, dilation: int = 1, groups: int = 1) -> g.Array:
        """`w` is `[outputs, channels / groups, taps]`, and its last tap is on the newest sample."""
        reach, steps = (w.shape[2] - 1) * dilation, x.shape[0]
        if reach * x.shape[1] > MAX_STATE:
            raise ValueError(f"a convolution reaches {reach:,} samples back; a state holds {MAX_STATE:,} numbers")
        if reach and self._before is None:
            self.after.append(g.broadcast_to(x if self._settled else g.zeros(1), (reach, x.shape[1])))
            x, dilation = g.broadcast_to(x, (w.shape[2], x.shape[1])), 1
        elif reach and self._before is not None:
            # As one array: slicing the two parts would take other code for blocks shorter than `reach`.
            x = g.elementwise(_copy, g.concatenate([next(self._before), x]))
            self.after.append(x[steps:])
        y = g.conv(x.T[None], w, dilations=[dilation], groups=groups)[0].T
        return y if bias is None else y + bias

    def recurrent(
        self, x: g.Array, cell: Cell, weights: Mapping[str, g.Array], initial: Sequence[g.Array] = ()
    ) -> g.Array:
        """`weights` are `w_ih` and the rest, in PyTorch's layout. The `initial` states are zeros by default."""
        hidden = weights["w_hh"].shape[-1]
        if self._before is None:
            states = [*initial] or [g.zeros(hidden) for _ in cell.states]
        else:
            states = [next(self._before) for _ in cell.states]
        if x.shape[0] == 1:  # a sample by itself gets its own code, with no loop to set up
            x = g.elementwise(_copy, x[0])[None]
        y, *final = g.recurrence(cell, x[:, None], [weights], [state[None, None] for state in states])
        self.after += states if self._before is None else [state[0, 0] for state in final]
        return y[:, 0, 0]


def _copy(x: Tile) -> Tile:
    return x


def count(config: Json, key: str, default: int | None = None) -> int:
    return whole(config[key] if default is None else config.get(key, default), key)


def whole(value: object, name: str) -> int:
    if not (isinstance(value, int | float) and 1 <= value < MAX_STATE and value == int(value)):
        raise ValueError(f"{name} is {value!r}; expected a whole number from 1 to {MAX_STATE - 1:,}")
    return int(value)


def numbers(values: object, name: str) -> Array:
    try:
        with np.errstate(over="ignore"):
            array = np.array(values, np.float32)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{name} is not an array of numbers") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has values that are not finite numbers")
    return array


def expect(weight: g.Array, name: str, *shape: int) -> g.Array:
    if weight.shape != shape:
        raise ValueError(f"{name} has shape {weight.shape}; expected {shape}")
    return weight


def leaky_relu(x: g.Array, slope: g.Array | float) -> g.Array:
    return g.where(x < 0, x * slope, x)
