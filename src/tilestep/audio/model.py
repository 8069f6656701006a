"""A network as one native call on a block of samples and one array of state."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilestep.graph as g
from tilestep.audio import guitarml, nam, rtneural
from tilestep.audio.stream import MAX_STATE, Network, Stream
from tilestep.ir.types import DType, float32
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.plan import Plan, run_into
from tilestep.runtime.planner import Planner
from tilestep.runtime.program import Buffer, Layout, Program

_READERS = {"architecture": nam.read, "model_data": guitarml.read, "in_shape": rtneural.read}  # by a key of the file's


def load(path: str | os.PathLike[str]) -> Model:
    """From a `.nam` file, or the JSON of RTNeural, AIDA-X or GuitarML. The contents say which."""
    contents = Path(path).read_bytes()
    try:
        # Only names and comments can be in another encoding.
        file = json.loads(contents.decode(json.detect_encoding(contents), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON, or is truncated or damaged: {error}") from None
    read = next((read for key, read in _READERS.items() if isinstance(file, dict) and key in file), None)
    if read is None:
        raise ValueError(f"{path} is JSON, but has none of the keys {', '.join(_READERS)} that describe a model")
    try:
        return Model(read(file))
    except KeyError as error:
        raise ValueError(f"{path} cannot be loaded: it lacks {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error


class Model:
    """`y, state = model(x, state)` on a block of float32 samples, `[steps, channels]` or, for one channel, `[steps]`.

    The state is one array. None, or zeros, starts a stream.
    """

    def __init__(self, network: Network) -> None:
        self._network, self.weights, self.sample_rate = (
            network,
            network.weights,
            float(network.sample_rate or 0) or None,
        )
        self.input_channels = network.channels
        results = self.trace({}, {"x": np.zeros((1, network.channels), np.float32)}, None).outputs
        self.output_channels: int = results["y"].shape[1]
        self.state_size: int = results["next_state"].size
        self._zeros = np.zeros(self.state_size, np.float32)
        self._planner = Planner(partial(_program, network), lambda _: {"x": 0})

    def __repr__(self) -> str:
        count = sum(array.size for array in self.weights.values())
        rate = f", at {self.sample_rate:g} Hz" if self.sample_rate else ""
        channels = f"{self.input_channels} channel(s) in, {self.output_channels} out"
        return f"{self._network.description}: {channels}, {count:,} weights{rate}"

    def __call__(self, x: Any, state: Any = None) -> tuple[Array, Array]:
        state = self._zeros if state is None else state
        result = self._planner.recent[None](x, state)
        if type(result) is not tuple:
            x, state = as_array(x, "x"), as_array(state, "state")
            result = run_into(self.plan(x, state), [x, state], None)
        return result

    def plan(self, x: Array, state: Array | None = None) -> Plan:
        """The launches of a call, for printing or profiling."""
        state = self._zeros if state is None else state
        return self._planner.plan({"x": Layout.of(x), "state": Layout.of(state)}, kind=None)

    @property
    def inputs(self) -> dict[str, tuple[DType, tuple[int | str, ...]]]:
        """Each one's type and shape. A name stands for a free size."""
        shapes: dict[str, tuple[int | str, ...]] = {"x": ("steps", self.input_channels), "state": (self.state_size,)}
        return {name: (float32, shape) for name, shape in shapes.items()}

    def trace(self, inputs: Mapping[str, Buffer], constants: Mapping[str, Array], precision: str | None) -> g.Graph:
        """For export. Its outputs are y and next_state. Any of `weights` that is among `inputs` is read from there."""
        fixed = {name: g.asarray(array) for name, array in constants.items()}
        return g.trace(lambda given: _block(self._network, given | fixed), inputs, precision)


def _program(network: Network, inputs: Mapping[str, Layout]) -> Program:
    return g.build(partial(_block, network), inputs)


def _block(network: Network, inputs: Mapping[str, g.Array]) -> dict[str, g.Array]:
    weights = {name: inputs[name] if name in inputs else g.asarray(array) for name, array in network.weights.items()}
    silence = network.forward(start := Stream(weights, None, network.starts_settled), g.zeros((1, network.channels)))
    # Unless the stream starts from zeros, one more number says whether it has begun.
    is_flagged = network.starts_settled
    size = sum(part.size for part in start.after) + is_flagged
    if size > MAX_STATE:
        raise ValueError(f"its state would have {size:,} numbers; the limit is {MAX_STATE:,}")
    x, state = inputs["x"], inputs["state"] if "state" in inputs else g.zeros(size)
    is_plain = x.ndim == 1 and network.channels == 1
    if x.dtype != float32 or not (is_plain or x.shape[1:] == (network.channels,)):
        raise ValueError(f"x is {x.dtype}{list(x.shape)}; expected float32[steps, {network.channels}]")
    if state.dtype != float32 or state.shape != (size,):
        raise ValueError(f"state is {state.dtype}{list(state.shape)}; expected float32[{size}]")
    is_mono = is_plain and silence.shape[1] == 1
    if x.shape[0] == 0:
        return {"y": g.zeros(0 if is_mono else (0, silence.shape[1])), "next_state": state}

    before, first = [], 0
    for initial in start.after:
        part = state[first : first + initial.size].reshape(initial.shape)
        before.append(g.where(state[-1] == 0, initial, part) if is_flagged else part)
        first += initial.size
    y = network.forward(stream := Stream(weights, before, network.starts_settled), x[:, None] if is_plain else x)
    next_state = g.concatenate([*(part.reshape(-1) for part in stream.after), g.full(int(is_flagged), 1)])
    return {"y": y[:, 0] if is_mono else y, "next_state": next_state}
