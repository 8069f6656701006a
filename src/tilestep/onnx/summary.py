"""What a session needs to know of a model before it runs. It is kept in the compile cache, so that a model that has
been seen opens without the `onnx` package, the importer or ONNX Runtime's help."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from tilestep.onnx.feeds import Declared
from tilestep.runtime.cache import Entry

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
    inner_weights: list[str] = []  # noqa: RUF012 (those that a node or its graph holds)
    divides_narrowly: bool = False  # if a call cannot be compiled, its recurrent nodes alone are worth taking

    def as_entry(self) -> Entry:
        inputs, overridable, outputs, steering = self.interface
        facts = self._asdict() | {"interface": [_plain(inputs), _plain(overridable), outputs, steering]}
        return Entry(self.description + self.probe, facts | {"description": len(self.description), "probe": None})

    @staticmethod
    def from_entry(entry: Entry) -> Summary:
        models, facts = entry
        (inputs, overridable, outputs, steering), split = facts["interface"], facts["description"]
        return Summary(**facts)._replace(
            report=[NodeReport(*fields) for fields in facts["report"]],
            interface=Interface(_declared(inputs), _declared(overridable), outputs, steering),
            description=models[:split],
            probe=models[split:],
        )


def _plain(inputs: dict[str, Declared]) -> dict[str, Any]:
    return {name: [None if dtype is None else dtype.name, *rest] for name, (dtype, *rest) in inputs.items()}


def _declared(inputs: dict[str, Any]) -> dict[str, Declared]:
    return {
        name: Declared(dtype and np.dtype(dtype), None if shape is None else tuple(shape), optional)
        for name, (dtype, shape, optional) in inputs.items()
    }
