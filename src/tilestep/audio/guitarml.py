"""GuitarML's JSON, which is CoreAudioML's `SimpleRNN`: a PyTorch LSTM or GRU, a linear head and a skip connection."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.audio.stream import Json, Network, Stream, count, expect, numbers
from tilestep.ops.recurrent import TORCH_NAMES, torch_name
from tilestep.recurrent import cells

_CELLS = {"LSTM": cells.lstm, "GRU": cells.gru}


def read(file: Json) -> Network:
    config = file["model_data"]
    if config["model"] != "SimpleRNN" or config["unit_type"] not in _CELLS:
        kind = config["unit_type" if config["model"] == "SimpleRNN" else "model"]
        raise ValueError(f"it is a {kind}; expected a SimpleRNN of LSTM or GRU layers")
    weights = {name: numbers(values, name) for name, values in file["state_dict"].items()}
    outputs, skip = count(config, "output_size", 1), int(config.get("skip", 1))

    def forward(stream: Stream, x: g.Array) -> g.Array:
        unused, y = dict(stream.weights), x
        for layer in range(count(config, "num_layers", 1)):
            parts = {part: unused.pop(f"rec.{torch_name(part, layer, 0)}") for part in TORCH_NAMES}
            y = stream.recurrent(y, _CELLS[config["unit_type"]], parts)
        y = g.matmul(y, expect(unused.pop("lin.weight"), "lin.weight", outputs, y.shape[1]).T)
        if "lin.bias" in unused or config.get("bias_fl", True):
            y = y + expect(unused.pop("lin.bias"), "lin.bias", outputs)
        if unused:
            raise ValueError(f"it has {next(iter(unused))!r}, which no layer uses")
        return y + x[:, :skip] if skip else y

    return Network(f"GuitarML {config['unit_type']}", count(config, "input_size"), weights, forward)
