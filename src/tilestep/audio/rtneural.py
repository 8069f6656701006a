"""RTNeural's JSON, a list of Keras's layers, with the gains and the skip connection that AIDA-X adds to it."""

from __future__ import annotations

from collections.abc import Callable

import tilestep.graph as g
from tilestep.audio.stream import Json, Network, Stream, count, expect, leaky_relu, numbers, whole
from tilestep.recurrent import cells
from tilestep.weights.gates import reordered

_ACTIVATIONS: dict[str, Callable[[g.Array], g.Array]] = {
    "": lambda x: x,
    "tanh": g.tanh,
    "sigmoid": g.sigmoid,
    "relu": lambda x: g.maximum(x, 0),
    "elu": lambda x: g.where(x < 0, g.expm1(x), x),
    "softmax": g.softmax,
}


def read(file: Json) -> Network:
    layers: list[Json] = file["layers"]
    names = [[f"layer{n}_{i}" for i in range(len(layer["weights"]))] for n, layer in enumerate(layers)]
    weights = {
        name: numbers(values, name)
        for own, layer in zip(names, layers, strict=True)
        for name, values in zip(own, layer["weights"], strict=True)
    }
    gain_in, gain_out = (10 ** (float(file.get(key) or 0) / 20) for key in ("in_gain", "out_gain"))
    if file.get("in_skip") not in (None, 0, 1):
        raise ValueError(f"in_skip is {file['in_skip']!r}; expected 0 or 1")

    def forward(stream: Stream, x: g.Array) -> g.Array:
        y = x = x if gain_in == 1 else g.concatenate([x[:, :1] * gain_in, x[:, 1:]], 1)
        for number, (layer, own) in enumerate(zip(layers, names, strict=True)):
            try:
                y = _layer(stream, layer, y, *[stream.weights[name] for name in own])
            except ValueError as error:
                raise ValueError(f"in layer {number}, {error}") from None
        y = y + x[:, :1] if file.get("in_skip") else y
        return y if gain_out == 1 else y * gain_out

    rate = (file.get("metadata") or {}).get("samplerate")
    description = f"RTNeural {', '.join(str(layer['type']) for layer in layers)}"
    return Network(description, whole(file["in_shape"][-1], "in_shape"), weights, forward, rate)


def _layer(stream: Stream, layer: Json, x: g.Array, *weights: g.Array) -> g.Array:
    inputs, outputs, activation = x.shape[1], whole(layer["shape"][-1], "shape"), layer.get("activation") or ""
    match layer["type"], weights:
        case "dense" | "time-distributed-dense", [kernel, *bias] if len(bias) < 2:
            y = g.matmul(x, expect(kernel, "the kernel", inputs, outputs))
            y = y + expect(bias[0], "the bias", outputs) if bias else y
        case "conv1d", [kernel, bias]:
            taps, dilation = (whole(layer[key][-1], key) for key in ("kernel_size", "dilation"))
            groups = count(layer, "groups", 1)
            kernel = expect(kernel, "the kernel", taps, inputs // groups, outputs)
            y = stream.conv(x, kernel.T, expect(bias, "the bias", outputs), dilation, groups)
        case "lstm" | "gru", _ if activation not in ("", "tanh"):
            raise ValueError(f"the activation is {activation!r}, but RTNeural's recurrent layers use tanh")
        case "lstm", [kernel, recurrent, bias]:
            parts = {"w_ih": kernel.T, "w_hh": recurrent.T, "b_ih": bias, "b_hh": g.zeros(bias.shape)}
            y, activation = stream.recurrent(x, cells.lstm, parts), ""
        case "gru", [kernel, recurrent, bias]:
            bias = expect(bias, "the bias", 2, 3 * outputs)
            expect(kernel, "the kernel", inputs, 3 * outputs)
            expect(recurrent, "the recurrent kernel", outputs, 3 * outputs)
            parts = {"w_ih": kernel.T, "w_hh": recurrent.T, "b_ih": bias[0], "b_hh": bias[1]}
            parts = {name: reordered(part, (1, 0, 2), g.concatenate) for name, part in parts.items()}
            y, activation = stream.recurrent(x, cells.gru, parts), ""
        case "prelu", [slopes]:
            y = leaky_relu(x, slopes[0])
        case "batchnorm", [*affine, mean, variance] if len(affine) in (0, 2):
            y = (x - mean) / g.sqrt(variance + float(layer["epsilon"]))
            y = y * affine[0] + affine[1] if affine else y
        case "activation", []:
            y = x
        case kind, _:
            raise ValueError(f"tilestep has no {kind!r} layer of {len(weights)} weight(s)")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation is {activation!r}; expected one of {', '.join(filter(None, _ACTIVATIONS))}")
    return _ACTIVATIONS[activation](expect(y, "the output", x.shape[0], outputs))
