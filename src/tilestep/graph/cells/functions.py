"""Recurrent layers on the graph's arrays. A single step is fused like other work."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import tilestep.language as ts
from tilestep.graph.array import Array, asarray, elementwise
from tilestep.graph.cells import scanned
from tilestep.graph.functions import matmul, stack, zeros
from tilestep.graph.gated import Gated, gated
from tilestep.ops.recurrent import CellDefinition, Description, Signature, layers, runs_as_scan, torch_name
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import is_symbol


class _Layers(Gated):
    def schedules(self, program: Program, signature: Signature) -> ModuleType:
        return scanned if not self.precision and runs_as_scan(signature, program.threads) else layers


def recurrent(call: Description, arrays: Mapping[str, Any], precision: str | None = None) -> list[Array]:
    """The call's `results`, for arguments with the names that it gives them."""
    given = {name: asarray(x) for name, x in arrays.items() if x is not None}
    if (signature := call.check(given)).cell.is_gated:
        return gated(call, given, precision, _Layers)
    return scanned.ScannedCall(signature, given, differentiated=False).results()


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
