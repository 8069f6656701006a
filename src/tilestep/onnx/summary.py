"""What a session needs to know of a model before it runs. It is kept in the compile cache, so that a model that has
been seen opens without the `onnx` package, the importer or ONNX Runtime's help."""

from __future__ import annotations

from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import onnxruntime

from tilestep.onnx.feeds import Declared
from tilestep.onnx.outline import read_outline
from tilestep.runtime import cache

Share = Literal["whole", "regions", "nothing"]


class NodeReport(NamedTuple):
    """Whether tilestep runs a recurrent node, and why."""

    name: str  # of the node, or of its first output if it has none
    op_type: str
    taken: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.op_type} {self.name}: {'taken' if self.taken else 'left'}: {self.reason}"


class Interface(NamedTuple):
    inputs: dict[str, Declared]
    overridable: dict[str, Declared]
    outputs: list[str]
    steering: list[str]  # inputs whose values decide a shape or a branch


class Summary(NamedTuple):
    share: Share  # how much of the model tilestep takes
    report: list[NodeReport]
    only_here: bool = False  # ONNX Runtime does not run the model as ONNX defines it
    interface: Interface = Interface({}, {}, [], [])
    description: bytes = b""  # a model with no work, whose inputs are typed as this one's inputs and outputs
    probe: bytes = b""  # a model with this one's inputs, whose outputs are its weights: empty unless from elsewhere
    weight_types: dict[str, str] = {}  # noqa: RUF012
    has_external_weights: bool = False


def summarise(file: BinaryIO, take_all: bool) -> Summary:
    """Raises ValueError if the file is not a protobuf message."""
    outline = read_outline(file)
    facts = repr(("ONNX summary", onnxruntime.__version__, take_all, outline.omitted, digest(outline.proto)))
    key = cache.key(facts, cache.EVERYTHING)
    if (entry := cache.read(key)) is None:
        from tilestep.onnx.survey import survey

        entry = _encoded(survey(outline, take_all))
        cache.write(key, entry)
    return _decoded(*entry)


def digest(*parts: Any) -> str:
    return cache.digest("ONNX", parts).hex()


def _encoded(summary: Summary) -> cache.Entry:
    inputs, overridable, *names = summary.interface
    declared = [
        {name: [None if kind.dtype is None else kind.dtype.name, *kind[1:]] for name, kind in group.items()}
        for group in (inputs, overridable)
    ]
    facts = [*summary[:3], declared, names, len(summary.description), *summary[-2:]]
    return cache.Entry(summary.description + summary.probe, facts)


def _decoded(models: bytes, facts: Any) -> Summary:
    share, report, only_here, declared, (outputs, steering), split, *weights = facts
    inputs, overridable = (
        {
            name: Declared(dtype and np.dtype(dtype), None if shape is None else tuple(shape), optional)
            for name, (dtype, shape, optional) in group.items()
        }
        for group in declared
    )
    interface, entries = Interface(inputs, overridable, outputs, steering), [NodeReport(*entry) for entry in report]
    return Summary(share, entries, only_here, interface, models[:split], models[split:], *weights)
