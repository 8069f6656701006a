"""Recurrent layers as nodes. Constant weights are packed at plan time, and a single step is fused like other work."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilestep.language as ts
from tilestep.graph.array import Array, asarray, elementwise
from tilestep.graph.functions import matmul, stack, zeros
from tilestep.graph.nodes import NDArray, Operator, Value, apply, current_precision
from tilestep.ir.types import TileType
from tilestep.ops.dense import add_copy
from tilestep.ops.dense.constants import contents, share_constants
from tilestep.ops.recurrent import (
    TORCH_NAMES,
    CellDefinition,
    Description,
    FrozenWeights,
    layers,
    reference,
    torch_name,
)
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_symbol


@dataclass(frozen=True)
class Recurrent(Operator):
    call: Description
    names: tuple[str, ...]
    precision: str | None

    def _named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, inputs, strict=True))

    def _weight_names(self) -> dict[str, str]:
        """The call's name for each weight, and PyTorch's."""
        call, parts = self.call, [*TORCH_NAMES, *self.call.cell.params]
        places = [(part, layer, d) for part in parts for layer in range(call.layers) for d in range(call.directions)]
        return {name: torch_name(*place) for place in places if (name := call.weight_name(*place)) in self.names}

    def types(self, *inputs: Value) -> Sequence[TileType]:
        signature = self.call.check(self._named(inputs))
        return [TileType(signature.dtype, shape) for shape in signature.shapes.values()]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return reference.run(self.call, self._named(inputs))

    def multiply_adds(self, *inputs: Value) -> int:
        named = self._named(inputs)
        return sum(named[name].size for name in self._weight_names()) * named["x"].size // named["x"].shape[-1]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        named, frozen, first = self._named(inputs), None, len(program.launches)
        known = {own: contents(named[name], whole=True) for name, own in self._weight_names().items()}
        weights = {name: array for name, array in known.items() if array is not None}
        if len(weights) == len(known):
            precision = None if named["x"].dtype == ts.float64 else self.precision
            frozen = FrozenWeights(self.call.cell, weights, precision)
            named = {name: buffer for name, buffer in named.items() if name not in self._weight_names()}
        if (x := named["x"]).shape[-1] > 1 and x.strides[-1] != 1:  # a tiled transpose is quicker than gathering rows
            named["x"] = program.temporary(x.shape, x.dtype)
            add_copy(program, x, named["x"])
        results = dict(zip(self.call.results, outputs, strict=True))
        layers.add_forward(program, self.call.check(named, frozen), named, results, frozen)
        share_constants(program.launches[first:])


def recurrent(call: Description, arrays: Mapping[str, Any], precision: str | None = None) -> list[Array]:
    """The call's `results`, for arguments with the names that it gives them."""
    given = {name: asarray(x).value for name, x in arrays.items() if x is not None}
    return list(map(Array, apply(Recurrent(call, tuple(given), precision or current_precision()), *given.values())))


def recurrence(
    cell: CellDefinition,
    x: Array,
    weights: Sequence[Mapping[str, Any]],
    states: Sequence[Array | None],
    lengths: Array | None = None,
    reverse: bool = False,
    precision: str | None = None,
) -> list[Array]:
    """One layer, with "w_ih" and so on for each direction. x is [steps, batch, inputs].

    Gives y, [steps, batch, directions, width], and the final states, each [directions, batch, width] like the initial.
    """
    call = Description(cell, "stack", 1, len(weights), reverse)
    arrays = {
        torch_name(part, 0, d): asarray(w) for d, own in enumerate(weights) for part, w in own.items() if w is not None
    }
    arrays |= {f"{name}0": state for name, state in zip(cell.states, states, strict=True) if state is not None}
    arrays |= {"x": x} | ({} if lengths is None else {"lengths": lengths})
    sized = call.check(arrays).cell
    is_plain = lengths is None and not (sized.coupled or sized.extra_widths or precision) and x.dtype.itemsize >= 4
    if is_plain and not is_symbol(x.shape[0]) and x.shape[0] == 1:
        news = [
            _step(cell, x[0], own, [state if state is None else state[d] for state in states])
            for d, own in enumerate(weights)
        ]
        return [stack([new[0] for new in news], 1)[None], *map(stack, zip(*news, strict=True))]
    y, *finals = recurrent(call, arrays, precision)
    return [y.reshape(*x.shape[:2], len(weights), sized.output), *finals]


def _step(cell: CellDefinition, x: Array, weights: Mapping[str, Any], states: Sequence[Array | None]) -> list[Array]:
    hidden = weights["w_ih"].shape[0] // cell.gates
    old = [zeros((x.shape[0], hidden), x.dtype) if state is None else state for state in states]

    def gates(rows: Array, kind: str) -> list[Array]:
        if weights.get(f"w_{kind}") is None:
            return []
        parts = matmul(rows, weights[f"w_{kind}"].T), weights.get(f"b_{kind}")
        total = functools.reduce(operator.add, [part for part in parts if part is not None])
        return [total[:, first : first + hidden] for first in range(0, total.shape[1], hidden)]

    operands = [*gates(x, "ih"), *gates(old[0], "hh"), *old]
    return [elementwise(_new_state, *operands, options=(cell, number)) for number in range(len(old))]


def _new_state(*arguments: Any) -> ts.Tile:
    *tiles, cell, number = arguments
    x, u, states = tiles[: cell.gates], tiles[cell.gates : -len(cell.states)], tiles[-len(cell.states) :]
    new = cell.body(tuple(x), tuple(u), *states, **cell.options)
    return (new[number] if isinstance(new, tuple | list) else new).astype(states[0].dtype)
