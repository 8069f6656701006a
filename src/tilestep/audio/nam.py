"""Neural Amp Modeler's `.nam` files. A model's weights lie in one list, in the order that its layers use them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import tilestep.graph as g
from tilestep.audio.stream import Json, Network, Stream, count, leaky_relu, numbers, whole
from tilestep.recurrent import cells

VERSIONS = ("0.5", "0.6", "0.7")
# In the order of their weights. Each scales and shifts a value inside a layer by a function of the condition.
_FILMS = (
    "conv_pre_film",
    "conv_post_film",
    "input_mixin_pre_film",
    "input_mixin_post_film",
    "activation_pre_film",
    "activation_post_film",
    "layer1x1_post_film",
    "head1x1_post_film",
)
Function = Callable[[g.Array], g.Array]


def read(file: Json, name: str = "weights") -> Network:
    architecture, config, rate = file["architecture"], file["config"], file.get("sample_rate")
    if str(file["version"]).rpartition(".")[0] not in VERSIONS:
        raise ValueError(f"its version is {file['version']!r}; tilestep reads {', '.join(VERSIONS)}")
    if architecture == "SlimmableContainer":  # the same capture in several sizes
        largest = read(config["submodels"][-1]["model"], name)
        return largest._replace(description=f"{largest.description}, the largest of {len(config['submodels'])} sizes")
    if architecture not in ("LSTM", "WaveNet"):
        raise ValueError(f"its architecture is {architecture!r}; expected LSTM or WaveNet")
    weights, condition = {name: numbers(file["weights"], name).reshape(-1)}, None
    if config.get("condition_dsp"):
        condition = read(config["condition_dsp"], f"condition_{name}")
        weights |= condition.weights

    def forward(stream: Stream, x: g.Array) -> g.Array:
        layers = _Layers(stream, stream.weights[name])
        if architecture == "LSTM":
            y = _lstm(layers, config, x)
        else:
            y = _wavenet(layers, config, x, condition.forward(stream, x) if condition else x)
        if layers.used != weights[name].size:
            raise ValueError(f"it has {weights[name].size:,} weights, but its layers use {layers.used:,}")
        return y

    channels = count(config, "input_size" if architecture == "LSTM" else "in_channels", 1)
    return Network(f"NAM {architecture}", channels, weights, forward, rate, starts_settled=True)


class _Layers:
    """Makes layers from the next weights in the list."""

    def __init__(self, stream: Stream, weights: g.Array) -> None:
        self.stream, self._weights, self.used = stream, weights, 0

    def take(self, *shape: int) -> g.Array:
        start, self.used = self.used, self.used + math.prod(shape)
        if self.used > self._weights.size:
            raise ValueError(f"it has {self._weights.size:,} weights, but its layers use more")
        return self._weights[start : self.used].reshape(shape)

    def conv(
        self, inputs: int, outputs: int, taps: int = 1, dilation: int = 1, groups: int = 1, bias: bool = True
    ) -> Function:
        w = self.take(outputs, inputs // groups, taps)
        return partial(
            self.stream.conv, w=w, bias=self.take(outputs) if bias else None, dilation=dilation, groups=groups
        )

    def film(self, config: Json | bool | None, condition: g.Array, width: int) -> Function:
        if not isinstance(config, dict) or not config.get("active", True):
            return lambda x: x
        shifts = bool(config.get("shift", True))
        factors = self.conv(condition.shape[1], width * (1 + shifts), groups=count(config, "groups", 1))(condition)
        return lambda x: x * factors[:, :width] + factors[:, width:] if shifts else x * factors


def _lstm(layers: _Layers, config: Json, x: g.Array) -> g.Array:
    hidden = count(config, "hidden_size")
    for _ in range(count(config, "num_layers")):
        inputs = x.shape[1]
        w, bias = layers.take(4 * hidden, inputs + hidden), layers.take(4 * hidden)
        weights = {"w_ih": w[:, :inputs], "w_hh": w[:, inputs:], "b_ih": bias, "b_hh": g.zeros(4 * hidden)}
        x = layers.stream.recurrent(x, cells.lstm, weights, [layers.take(hidden), layers.take(hidden)])
    return layers.conv(hidden, count(config, "out_channels", 1))(x)


def _wavenet(layers: _Layers, config: Json, x: g.Array, condition: g.Array) -> g.Array:
    """Each array of layers hands on its last layer's output, and the sum of what every layer gave to the head."""
    head = None
    for array in config["layers"]:
        x = layers.conv(count(array, "input_size"), count(array, "channels"), bias=False)(x)
        for index in range(len(array["dilations"])):
            x, skip = _layer(layers, array, index, x, condition)
            head = skip if head is None else head + skip
        if head is None:
            raise ValueError("it has an array of no layers")
        own = array.get("head") or {"out_channels": array["head_size"], "kernel_size": 1, "bias": array["head_bias"]}
        sizes = count(own, "out_channels"), count(own, "kernel_size"), count(own, "head_dilation", 1)
        head = layers.conv(head.shape[1], *sizes, bias=own["bias"])(head)
    if head is None:
        raise ValueError("it has no layers")
    last, convs, inputs = config.get("head") or {"kernel_sizes": []}, [], head.shape[1]
    for number, taps in enumerate(last["kernel_sizes"], 1):
        outputs = count(last, "out_channels" if number == len(last["kernel_sizes"]) else "channels")
        convs.append(layers.conv(inputs, outputs, whole(taps, "a kernel size")))
        inputs = outputs
    y = head * layers.take()
    for conv in convs:
        y = conv(_activated(last["activation"], y))
    return y


def _layer(layers: _Layers, array: Json, index: int, x: g.Array, condition: g.Array) -> tuple[g.Array, g.Array]:
    """Gives the next layer's input, and its part of the head's."""

    def own(key: str, default: object = None) -> object:
        """A setting is one for all of the array's layers, or a list."""
        value = array.get(key) or default
        return value[index] if isinstance(value, list) else value

    channels, controls = x.shape[1], count(array, "condition_size")
    narrow, gating = count(array, "bottleneck", channels), own("gating_mode", "gated" if array.get("gated") else "none")
    if gating not in ("none", "gated", "blended"):
        raise ValueError(f"its gating_mode is {gating!r}; expected none, gated or blended")
    wide = narrow if gating == "none" else 2 * narrow
    taps = whole(own("kernel_sizes", array.get("kernel_size")), "a kernel size")
    conv = layers.conv(channels, wide, taps, whole(own("dilations"), "a dilation"), count(array, "groups_input", 1))
    mixin = layers.conv(controls, wide, groups=count(array, "groups_input_mixin", 1), bias=False)
    residual, head = array.get("layer1x1", {"active": True}), array.get("head1x1", {"active": False})
    to_next = residual["active"] and layers.conv(narrow, channels, groups=count(residual, "groups", 1))
    skips = count(head, "out_channels") if head["active"] else narrow
    to_head = head["active"] and layers.conv(narrow, skips, groups=count(head, "groups", 1))
    widths = (channels, wide, controls, wide, wide, narrow, channels, skips)
    before_conv, after_conv, before_mixin, after_mixin, before_activation, after_activation, after_next, after_head = (
        layers.film(array.get(key), condition, width) for key, width in zip(_FILMS, widths, strict=True)
    )

    total = before_activation(after_conv(conv(before_conv(x))) + after_mixin(mixin(before_mixin(condition))))
    z = _activated(own("activation"), total[:, :narrow])
    if gating != "none":
        gate = _activated(own("secondary_activation", "Sigmoid"), total[:, narrow:])
        z = z * gate if gating == "gated" else gate * z + (1 - gate) * total[:, :narrow]
    z = after_activation(z)
    if to_next:  # NAM's player applies this modulation in blended layers only
        x = x + (after_next(to_next(z)) if gating == "blended" else to_next(z))
    return x, after_head(to_head(z)) if to_head else z


def _activated(config: object, x: g.Array) -> g.Array:
    settings: Json = config if isinstance(config, dict) else {"type": config}
    match settings["type"]:
        case "Tanh":
            return g.tanh(x)
        case "Sigmoid":
            return g.sigmoid(x)
        case "SiLU":
            return x * g.sigmoid(x)
        case "Softsign":
            return x / (1 + abs(x))
        case "ReLU":
            return g.maximum(x, 0)
        case "LeakyReLU" | "PReLU":
            slopes = settings.get("negative_slope", settings.get("negative_slopes", 0.01))
            return leaky_relu(x, g.asarray(numbers(slopes, "negative_slope")))
        case "Hardtanh":
            return g.clip(x, -1, 1)
        case "Hardswish":
            return x * g.clip(x + 3, 0, 6) / 6
        case "LeakyHardtanh" | "LeakyHardTanh":
            inside = g.clip(x, settings.get("min_val", -1.0), settings.get("max_val", 1.0))
            below, above = (float(settings.get(key, 0.01)) for key in ("min_slope", "max_slope"))
            return inside + g.where(x < inside, (x - inside) * below, (x - inside) * above)
    raise ValueError(f"it has an activation {settings['type']!r}, which tilestep does not know")
