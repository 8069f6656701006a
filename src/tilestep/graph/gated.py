"""The layers of a gated cell as a node. Constant weights are packed at plan time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import tilestep.language as ts
from tilestep.graph.array import Array
from tilestep.graph.nodes import NDArray, Operator, Value, apply, current_precision
from tilestep.ir.types import TileType
from tilestep.ops.dense import add_copy
from tilestep.ops.dense.constants import contents, share_constants
from tilestep.ops.recurrent import (
    TORCH_NAMES,
    Description,
    FrozenWeights,
    Signature,
    layers,
    reference,
    torch_name,
)
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class Gated(Operator):
    call: Description
    names: tuple[str, ...]
    precision: str | None

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, inputs, strict=True))

    def weight_names(self) -> dict[str, str]:
        """The call's name for each weight, and PyTorch's."""
        call, parts = self.call, [*TORCH_NAMES, *self.call.cell.params]
        places = [(part, layer, d) for part in parts for layer in range(call.layers) for d in range(call.directions)]
        return {name: torch_name(*place) for place in places if (name := call.weight_name(*place)) in self.names}

    def types(self, *inputs: Value) -> Sequence[TileType]:
        signature = self.call.check(self.named(inputs))
        return [TileType(signature.dtype, shape) for shape in signature.shapes.values()]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return reference.run(self.call, self.named(inputs))

    def multiply_adds(self, *inputs: Value) -> int:
        named = self.named(inputs)
        return sum(named[name].size for name in self.weight_names()) * named["x"].size // named["x"].shape[-1]

    def schedules(self, program: Program, signature: Signature) -> ModuleType:
        return layers

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        named, frozen, first = self.named(inputs), None, len(program.launches)
        known = {own: contents(named[name], whole=True) for name, own in self.weight_names().items()}
        weights = {name: array for name, array in known.items() if array is not None}
        if len(weights) == len(known):
            precision = None if named["x"].dtype == ts.float64 else self.precision
            frozen = FrozenWeights(self.call.cell, weights, precision)
            named = {name: buffer for name, buffer in named.items() if name not in self.weight_names()}
        if (x := named["x"]).shape[-1] > 1 and x.strides[-1] != 1:  # a tiled transpose is quicker than gathering rows
            named["x"] = program.temporary(x.shape, x.dtype)
            add_copy(program, x, named["x"])
        signature, results = self.call.check(named, frozen), dict(zip(self.call.results, outputs, strict=True))
        self.schedules(program, signature).add_forward(program, signature, named, results, frozen)
        share_constants(program.launches[first:])


def gated(
    call: Description, arrays: Mapping[str, Array], precision: str | None = None, kind: type[Gated] = Gated
) -> list[Array]:
    """The call's `results`, for arguments with the names that it gives them."""
    layer = kind(call, tuple(arrays), precision or current_precision())
    return list(map(Array, apply(layer, *[x.value for x in arrays.values()])))
