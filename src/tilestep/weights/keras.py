"""Keras's recurrent layers, in the HDF5 layouts of `.h5`, `.weights.h5` and `.keras` files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilestep.ops.recurrent import ACTIVATIONS, torch_name
from tilestep.runtime.arrays import Array
from tilestep.weights.found import KINDS, Found
from tilestep.weights.onnx import reordered

Parts = tuple[str, ...]
_CLASSES = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "simple_rnn", "RNN": "rnn", "Bidirectional": "bidirectional"}
_IDLE_AT_INFERENCE = ("Dropout", "SpatialDropout1D", "GaussianDropout", "GaussianNoise", "AlphaDropout", "Identity")
_DEFAULTS = {"activation": "tanh", "recurrent_activation": "sigmoid"}
_SUMMED = {"sum": 1.0, "ave": 0.5}
_OLD_NAMES = ("kernel", "recurrent_kernel", "bias")


class _Layer(NamedTuple):
    """An entry of the model's configuration."""

    names: Parts  # of the models around it, and its own. The older layout goes by these
    keys: Parts  # the newer one goes by class, and by number within the class
    class_name: str
    config: dict[str, Any]
    follows: Parts | None


def read(file: Any, config: dict[str, Any] | None, version: str | bytes | None) -> list[Found]:
    layers = [] if config is None else list(_configured(config, (), ()))
    major = (version.decode() if isinstance(version, bytes) else version or "3").partition(".")[0]
    found = []
    for (path, by_class), directions in _stored(file).items():
        matches = [layer for layer in layers if (layer.keys == path if by_class else _within(layer.names, path))]
        layer = max(matches, key=lambda layer: len(layer.names), default=None)
        name = "/".join(layer.names if layer else dict.fromkeys(path))
        one = _converted(name, [directions[d] for d in sorted(directions)])
        if layer:
            _configure(one, layer, int(major))
        elif layers:
            one.refusal = "it is part of a custom layer, whose settings the file does not record"
        found.append((layers.index(layer) if layer else len(layers), one))
    return [one for _, one in sorted(found, key=lambda pair: pair[0])]


def _within(names: Parts, path: Parts) -> bool:
    """The older layout repeats some names, and puts the model's own among them."""
    rest = iter(path)
    return names[0] == path[0] and all(name in rest for name in names)


def _stored(file: Any) -> dict[tuple[Parts, bool], dict[int, list[Array]]]:
    """The kernel, recurrent kernel and any bias of each direction of each layer."""
    paths: list[str] = []
    file.visit(paths.append)
    stored: dict[tuple[Parts, bool], dict[int, list[Array]]] = {}
    for path in paths:
        folder, _, leaf = path.rpartition("/")
        parts = re.split(r"[/\\]", folder)
        by_class = parts[-2:] == ["cell", "vars"] and leaf == "1"
        if by_class:
            parts, names = [part for part in parts[:-2] if part != "layers"], sorted(file[folder])
        elif leaf.partition(":")[0] == "recurrent_kernel" and parts[0] != "optimizer_weights":
            parts = parts[parts[0] == "model_weights" :]
            parts = parts[:-1] if len(parts) > 2 and "cell" in parts[-1] else parts
            names = [name for old in _OLD_NAMES for name in file[folder] if name.partition(":")[0] == old]
            names += [name for name in file[folder] if name not in names]
        else:
            continue
        side = re.match("(forward|backward)_", parts[-1]) if len(parts) > 1 and parts[-1] not in parts[:-1] else None
        if file[path].ndim == 2:  # a convolutional LSTM has more axes
            layer = stored.setdefault((tuple(parts[:-1] if side else parts), by_class), {})
            layer[bool(side and side[1] == "backward")] = [_array(file[folder][name]) for name in names]
    return stored


def _array(dataset: Any) -> Array:
    array = np.asarray(dataset)
    return array.view(ml_dtypes.bfloat16) if dataset.attrs.get("dtype") == "bfloat16" else array


def _converted(name: str, directions: list[list[Array]]) -> Found:
    hidden, columns = directions[0][1].shape
    found = Found(name, KINDS.get(columns // hidden) if columns % hidden == 0 else None, batch_first=True)
    for d, (kernel, recurrent, *bias) in enumerate(directions):
        shapes = [array.shape for array in bias]
        if not found.kind or shapes not in ([], [(columns,)], [(2, 3 * hidden)]):
            found.refusal = "its weights are not those of Keras's LSTM, GRU or SimpleRNN"
            break
        biases = list(np.atleast_2d(bias[0])) if bias else []
        parts = {"w_ih": kernel.T, "w_hh": recurrent.T} | dict(zip(("b_ih", "b_hh"), biases, strict=False))
        if len(biases) == 1:
            parts["b_hh"] = np.zeros_like(parts["b_ih"])
        if found.kind == "GRU":
            parts = {part: reordered(array, (1, 0, 2)) for part, array in parts.items()}
            found.options["reset_after"] = len(biases) == 2 if bias else None
        found.weights |= {torch_name(part, 0, d): array for part, array in parts.items()}
    return found


def _configured(model: dict[str, Any], names: Parts, keys: Parts) -> Iterator[_Layer]:
    config = model["config"]
    entries = config if isinstance(config, list) else config.get("layers", [])
    counts: Counter[str] = Counter()
    carried: dict[str | None, Parts | None] = {}  # the layer whose sequence each layer hands on
    previous = None
    for entry in entries:
        class_name, own = entry["class_name"], entry["config"]
        name = own.get("name", "")
        key = _CLASSES.get(class_name, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", class_name).lower())
        place = (*names, name), (*keys, f"{key}_{counts[key]}" if counts[key] else key)
        counts[key] += 1
        follows = carried.get(_source(entry) if "inbound_nodes" in entry else previous)
        if "layers" in own:
            yield from _configured(entry, *place)
        else:
            yield _Layer(*place, class_name, own, follows)
        joinable = own.get("merge_mode", "concat") in ("concat", *_SUMMED)
        carried[name], previous = follows if class_name in _IDLE_AT_INFERENCE else place[0] if joinable else None, name


def _source(entry: dict[str, Any]) -> str | None:
    """The layer whose first output is this one's first input, if it is called once."""
    if len(entry["inbound_nodes"]) != 1:
        return None
    (node,) = entry["inbound_nodes"]
    first = next(iter(node["args"] if isinstance(node, dict) else node), None)
    history = first.get("config", {}).get("keras_history") if isinstance(first, dict) else first
    return history[0] if isinstance(history, list) and history[1:3] == [0, 0] else None


def _configure(found: Found, layer: _Layer, major: int) -> None:
    sides: list[dict[str, Any]] = [{"class_name": layer.class_name, "config": layer.config}]
    if layer.class_name == "Bidirectional":
        sides = [layer.config[key] for key in ("layer", "backward_layer") if layer.config.get(key)]
        found.summed = _SUMMED.get(layer.config.get("merge_mode", "concat"))
    found.follows = "/".join(layer.follows) if layer.follows else None
    found.batch_first = not sides[0]["config"].get("time_major")
    cells = [side["config"]["cell"] if side["class_name"] == "RNN" else side for side in sides]
    settings = [{key: cell["config"].get(key, default) for key, default in _DEFAULTS.items()} for cell in cells]
    if found.kind == "GRU":
        found.options["reset_after"] = bool(cells[0]["config"].get("reset_after"))
    if strangers := [cell for cell in cells if cell["class_name"].removesuffix("Cell") not in _CLASSES]:
        found.refusal = f"it is a {strangers[0]['class_name']}, not Keras's LSTM, GRU or SimpleRNN"
    elif sides[0]["config"].get("go_backwards"):
        found.refusal = "it sets go_backwards"
    elif settings[0] != settings[-1] or cells[0]["config"].get("reset_after") != cells[-1]["config"].get("reset_after"):
        found.refusal = "its two directions have different cells"
    for key, value in settings[0].items():
        if not isinstance(value, str) or value not in ACTIVATIONS:
            found.refusal = f"its {key} is {value!r}; expected one of {', '.join(ACTIVATIONS)}"
        elif value != _DEFAULTS[key]:
            value = "keras2_hard_sigmoid" if value == "hard_sigmoid" and major < 3 else value
            found.options["nonlinearity" if found.kind == "RNN" else key] = value
