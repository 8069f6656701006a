"""The layers in a Keras model's configuration, and which feeds which."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator
from typing import Any, NamedTuple

Config = dict[str, Any]
Names = tuple[str, ...]
SUMMED = {"sum": 1.0, "ave": 0.5}  # the merge modes that add the two directions, and the factor
IDLE = ("InputLayer", "Identity", "Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout", "GaussianNoise")


class Layer(NamedTuple):
    names: Names  # of the models around it, and its own. The older layout of weights goes by these
    keys: tuple[tuple[str, int], ...]  # the newer one goes by class, and by position among the layers of that class
    class_name: str
    config: Config
    source: Layer | None  # the layer whose sequence is its input, but for layers that are idle at inference

    @property
    def name(self) -> str:
        return "/".join(self.names)


def layers_of(model: Config, outer: Layer | None = None) -> Generator[Layer, None, Layer | None]:
    """Yields every layer, inside nested models too. Returns the one whose sequence is the model's output."""
    config = model["config"]
    entries = config if isinstance(config, list) else config.get("layers", [])
    names, keys, incoming = (outer.names, outer.keys, outer.source) if outer else ((), (), None)
    if sum(entry["class_name"] == "InputLayer" for entry in entries) > 1:
        incoming = None
    counts: Counter[str] = Counter()
    sequences: dict[str | None, Layer | None] = {}
    previous = incoming
    for entry in entries:
        class_name, own = entry["class_name"], entry["config"]
        name, key = own.get("name", ""), _snake_case(class_name)
        source = sequences.get(_input_of(entry["inbound_nodes"])) if entry.get("inbound_nodes") else previous
        layer = Layer((*names, name), (*keys, (key, counts[key])), class_name, own, source)
        counts[key] += 1
        if "layers" in own:
            previous = yield from layers_of(entry, layer)
        elif class_name in IDLE:
            previous = incoming if class_name == "InputLayer" else source
        else:
            yield layer
            previous = layer if own.get("merge_mode", "concat") in ("concat", *SUMMED) else None
        sequences[name] = previous
    if isinstance(config, dict) and (outputs := config.get("output_layers")):
        return sequences.get(_first_output(outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs))
    return previous


def _snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", class_name).lower()


def _input_of(calls: list[Any]) -> str | None:
    """The layer whose first output is this one's first input, if it is called once."""
    if len(calls) != 1:
        return None
    first = next(iter(calls[0]["args"] if isinstance(calls[0], dict) else calls[0]), None)
    return _first_output(first.get("config", {}).get("keras_history") if isinstance(first, dict) else first)


def _first_output(history: object) -> str | None:
    """A history is a layer's name, the number of its call, and that of its output."""
    return history[0] if isinstance(history, list) and history[1:3] == [0, 0] else None
