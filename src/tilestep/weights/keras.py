"""Keras's recurrent layers, from `.h5`, `.weights.h5` and `.keras` files."""

from __future__ import annotations

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from tilestep.ops.recurrent import torch_name
from tilestep.recurrent import ACTIVATIONS
from tilestep.runtime.arrays import Array
from tilestep.weights.candidates import KINDS, Candidate, Contents
from tilestep.weights.gates import reordered
from tilestep.weights.keras_config import SUMMED, Config, Layer, Names, layers_of
from tilestep.weights.keras_hdf5 import Store, StoredCell

_CLASSES = ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU")
_DEFAULTS = {"activation": "tanh", "recurrent_activation": "sigmoid"}


def read(path: Path) -> Contents:
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            version = file.attrs.get("keras_version", "3")
            config = json.loads(file.attrs.get("model_config", "null"))
            return _contents(Store(file), config, version.decode() if isinstance(version, bytes) else version)
    with zipfile.ZipFile(path) as archive, h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
        config, metadata = (json.loads(archive.read(name)) for name in ("config.json", "metadata.json"))
        return _contents(Store(file), config, metadata["keras_version"])


def _contents(store: Store, config: Config | None, version: str) -> Contents:
    layers = list(layers_of(config)) if config else []
    stored: defaultdict[Names, list[StoredCell]] = defaultdict(list)
    for cell in store.cells():
        stored[cell.layer].append(cell)
    placed: list[tuple[int, Candidate]] = []
    for path, cells in stored.items():
        position = _position(store, path, layers)
        name = "/".join(dict.fromkeys(path)) if position is None else layers[position].name
        candidates = _candidates(name, cells)
        for depth, candidate in enumerate(candidates):
            candidate.parts = {name}
            if position is not None:
                _configure(candidate, layers[position], depth, version)
            elif layers:
                candidate.refusal = "it is part of a custom layer, whose settings the file does not record"
            else:
                _assume_defaults(candidate, store, version, _is_cudnn(cells[0]))
                candidate.parts |= {path[0]}
            placed.append((len(layers) if position is None else position, candidate))
    parts = [layer.name for layer in layers] or list(dict.fromkeys(folder[0] for folder in store.datasets if folder))
    return Contents([candidate for _, candidate in sorted(placed, key=lambda pair: pair[0])], parts)


def _position(store: Store, path: Names, layers: Sequence[Layer]) -> int | None:
    """Of the layer whose weights lie at `path`."""
    if store.by_class:
        keys = store.keys(path)
        return next((position for position, layer in enumerate(layers) if layer.keys == keys), None)

    def within(names: Names) -> bool:
        rest = iter(path)  # it repeats some names, and has the model's own among them
        parts = "/".join(names).split("/")  # before Keras 3, a name could have slashes
        return parts[0] == path[0] and all(part in rest for part in parts)

    matches = [position for position, layer in enumerate(layers) if within(layer.names)]
    return max(matches, key=lambda position: len(layers[position].names), default=None)


def _candidates(name: str, cells: Sequence[StoredCell]) -> list[Candidate]:
    """One for each of the layer's stacked cells; most layers have one."""
    directions = [side for backward in (False, True) if (side := [c for c in cells if c.backward == backward])]
    kinds = {KINDS.get(c.weights[1].shape[1] / len(c.weights[1])) for c in cells}
    if len(kinds) > 1 or len(directions[0]) != len(directions[-1]):
        return [Candidate(name, None, refusal="its cells are of several kinds")]
    (kind,), candidates = kinds, list[Candidate]()
    for depth, sides in enumerate(zip(*directions, strict=True)):
        candidate = Candidate(f"{name}/{depth}" if directions[0][1:] else name, kind, batch_first=True)
        candidate.follows = candidates[-1].name if depth else None
        for d, cell in enumerate(sides):
            parts = _converted(candidate, cell)
            if parts and depth and len(sides) == 2:  # each direction reads only its own half of the layer below
                below = parts["w_ih"].shape[1]
                parts["w_ih"] = np.pad(parts["w_ih"], [(0, 0), (below * d, below * (1 - d))])
            candidate.weights |= {torch_name(part, 0, d): array for part, array in parts.items()}
        candidates.append(candidate)
    return candidates


def _is_cudnn(cell: StoredCell) -> bool:
    return [bias.shape for bias in cell.weights[2:]] == [(2 * cell.weights[1].shape[1],)]


def _converted(candidate: Candidate, cell: StoredCell) -> dict[str, Array]:
    kernel, recurrent, *bias = cell.weights
    hidden, columns = recurrent.shape
    shapes = [array.shape for array in bias]
    if not (candidate.kind and cell.is_plain and (_is_cudnn(cell) or shapes in ([], [(columns,)], [(2, 3 * hidden)]))):
        candidate.refusal = "its weights are not those of Keras's LSTM, GRU or SimpleRNN"
        return {}
    parts = {"w_ih": kernel.T, "w_hh": recurrent.T}
    if _is_cudnn(cell):  # each gate's block holds cuDNN's [hidden, inputs] matrix
        for part, matrix in (("w_ih", kernel), ("w_hh", recurrent)):
            parts[part] = np.concatenate([block.reshape(hidden, -1) for block in np.hsplit(matrix, columns // hidden)])
    biases = list(bias[0].reshape(-1, columns)) if bias else []
    if biases:
        parts |= {"b_ih": biases[0], "b_hh": biases[1] if len(biases) == 2 else np.zeros_like(biases[0])}
    if candidate.kind != "GRU":
        return parts
    candidate.options["reset_after"] = len(biases) == 2
    return {part: reordered(array, (1, 0, 2)) for part, array in parts.items()}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _assume_defaults(candidate: Candidate, store: Store, version: str, is_cudnn: bool) -> None:
    """For a file of weights alone, those of the Keras that wrote it."""
    if candidate.kind == "GRU" and "bias_ih_l0" not in candidate.weights:
        candidate.unrecorded["reset_after"] = "does not say which form this GRU without biases has"
    if any(re.fullmatch(r"masking(_\d+)?", group[-1]) for group in store.groups):
        candidate.unrecorded["mask_value"] = "has a Masking layer, but not its value or its place (None leaves it out)"
    candidate.zero_output_for_mask = False if _repeats_in_both_directions(version) else None
    if candidate.kind == "RNN" or is_cudnn:
        return
    if version == "2.2.4-tf":
        candidate.unrecorded["recurrent_activation"] = (
            "is from TensorFlow 1, whose gates are 'keras2_hard_sigmoid', or from 2.0 or 2.1, whose gates are 'sigmoid'"
        )
    elif _release(version) < (2, 3):
        candidate.options["recurrent_activation"] = "keras2_hard_sigmoid"


def _repeats_in_both_directions(version: str) -> bool:
    """Whether `Bidirectional` repeats the previous output at a masked step. In TensorFlow's Keras it gives zeros."""
    return _release(version) < (2, 4) and version not in ("2.2.4-tf", "2.3.0-tf")


def _loses_mask(layer: Layer, version: str) -> bool:
    """From Keras 3.16, a recurrent layer does not hand its mask on, whereas a stack masks every layer."""
    return _release(version) >= (3, 16) and layer.source is not None and layer.source.class_name == "Masking"


def _configure(candidate: Candidate, layer: Layer, depth: int, version: str) -> None:
    sides: list[Config] = [{"class_name": layer.class_name, "config": layer.config}]
    candidate.zero_output_for_mask = bool(layer.config.get("zero_output_for_mask"))
    if layer.class_name == "Bidirectional":
        sides = [layer.config[key] for key in ("layer", "backward_layer") if layer.config.get(key)]
        candidate.zero_output_for_mask = not _repeats_in_both_directions(version)
    candidate.batch_first = not sides[0]["config"].get("time_major")
    stacks = [_cells(side) for side in sides]
    if depth + 1 == len(stacks[0]):
        candidate.summed = SUMMED.get(layer.config.get("merge_mode", "concat"))
    if not depth and layer.source and layer.source.class_name == "Masking":
        candidate.mask_value = float(layer.source.config["mask_value"])
        candidate.parts.add(layer.source.name)
    elif not depth and layer.source and not _loses_mask(layer.source, version):
        below = len(_cells({"class_name": layer.source.class_name, "config": layer.source.config}))
        candidate.follows = layer.source.name + (f"/{below - 1}" if below > 1 else "")

    cells = [stack[min(depth, len(stack) - 1)] for stack in stacks]
    settings = [{key: cell["config"].get(key, default) for key, default in _DEFAULTS.items()} for cell in cells]
    reset_after = [bool(cell["config"].get("reset_after", cell["class_name"] == "CuDNNGRU")) for cell in cells]
    if candidate.kind == "GRU":
        candidate.options["reset_after"] = reset_after[0]
    classes = [cell["class_name"] for stack in stacks for cell in stack]
    if strangers := [name for name in classes if name.removesuffix("Cell") not in _CLASSES]:
        candidate.refusal = f"it is a {strangers[0]}, not Keras's LSTM, GRU or SimpleRNN"
    elif sides[0]["config"].get("go_backwards"):
        candidate.refusal = "it sets go_backwards"
    elif settings[0] != settings[-1] or reset_after[0] != reset_after[-1]:
        candidate.refusal = "its two directions have different cells"
    for key, value in settings[0].items():
        if not isinstance(value, str) or value not in ACTIVATIONS:
            candidate.refusal = f"its {key} is {value!r}; expected one of {', '.join(ACTIVATIONS)}"
        elif value != _DEFAULTS[key]:
            value = "keras2_hard_sigmoid" if value == "hard_sigmoid" and _release(version) < (3,) else value
            candidate.options["nonlinearity" if candidate.kind == "RNN" else key] = value


def _cells(entry: Config) -> list[Config]:
    """The entries of a layer's cells, in one direction. A layer such as `LSTM` stands for its own cell."""
    if inner := {"Bidirectional": "layer", "RNN": "cell"}.get(entry["class_name"]):
        return _cells(entry["config"][inner])
    return entry["config"]["cells"] if entry["class_name"] == "StackedRNNCells" else [entry]
