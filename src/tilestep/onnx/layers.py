"""Adds a recurrent node to a program."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ir.types import FLOATS
from tilestep.onnx.costs import saving
from tilestep.onnx.moves import Memory, Value, settled
from tilestep.onnx.operators import WEIGHTS, Recurrence
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent import CellDefinition, FrozenWeights, expect, torch_name
from tilestep.ops.recurrent import Recurrence as Call
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer

_STATES = ("initial_h", "initial_c")


class Recurrent:
    def __init__(self, recurrence: Recurrence, precision: str | None) -> None:
        self.recurrence, self.precision = recurrence, precision
        self.output, self._packed = recurrence.node.name, dict[range, FrozenWeights]()
        first = recurrence.cells[0]
        # Directions share a layer, unless their activations differ.
        alike = all(cell is first for cell in recurrence.cells)
        self._groups = [(first, range(recurrence.directions))] if alike else []
        self._groups += [(cell, range(d, d + 1)) for d, cell in enumerate(recurrence.cells) if not alike]

    def __call__(self, memory: Memory, values: dict[str, Value]) -> float:
        """Gives the seconds that this should save over ONNX Runtime."""
        recurrence, cell = self.recurrence, self.recurrence.cells[0]
        given = {role: self._pinned(role, values[name]) for role, name in recurrence.inputs.items()}
        steps, batch, inputs, hidden = self._check(given)
        directions, dtype = recurrence.directions, given["X"].dtype

        def across(buffer: Buffer) -> Buffer:
            """Between the kernels' order of axes and the node's."""
            return buffer.transpose(1, 0, *range(2, len(buffer.shape))) if recurrence.batch_first else buffer

        y_name, *state_names = recurrence.outputs
        y = memory.allocate(y_name, (steps, batch, directions, hidden), dtype) if y_name else None
        final = [memory.allocate(name, (directions, batch, hidden), dtype) for name in state_names]
        values.update(zip(state_names, map(across, final), strict=True))
        if y is not None:
            values[y_name] = across(y) if recurrence.batch_first else y.transpose(0, 2, 1, 3)
        if memory.dry or not batch:
            return 0.0

        program, x = memory.program, across(memory.buffer(given["X"]))
        initial = [
            None if _is_zero(given.get(role)) else across(memory.buffer(given[role])) for role in _STATES[: len(final)]
        ]
        lengths = memory.buffer(given["sequence_lens"]) if "sequence_lens" in given else None
        for cell, group in self._groups:
            own, call = (
                slice(group.start, group.stop),
                Call(cell, "stack", 1, len(group), recurrence.reverse or group.start == 1),
            )
            sources = {"x": x, "lengths": lengths} | {
                f"{k}0": s and s.view(own) for k, s in zip(cell.states, initial, strict=True)
            }
            targets = {name: state.view(own) for name, state in zip(cell.states, final, strict=True)}
            targets |= {"y": y.view(slice(None), slice(None), own)} if y else {}
            if not recurrence.frozen:
                sources |= _named(cell, {k: memory.buffer(v) for k, v in self._weights(given).items()}, group, hidden)
            elif group not in self._packed:
                self._packed[group] = FrozenWeights(
                    cell, _named(cell, self._weights(given), group, hidden), self.precision
                )
            call.add_forward(program, {k: v for k, v in sources.items() if v}, targets, self._packed.get(group))
        # The operators keep the state of an empty sequence, whereas ONNX Runtime gives zeros.
        for before, after in zip(initial, final, strict=True):
            if before and not steps:
                add_copy(program, None, after)
            elif before and lengths:
                program.launch(_zero_if_empty, 1, lengths, after, seconds=0)
        return saving(cell.gates, directions, steps, batch, inputs, hidden, program.threads)

    def _pinned(self, role: str, value: Value) -> Value:
        """The schedule depends on every size but the number of steps, so no other may be a symbol."""
        if not isinstance(value, Buffer):
            return settled(value)
        steps = int(self.recurrence.batch_first) if role == "X" else None
        return value._replace(shape=tuple(n if axis == steps else int(n) for axis, n in enumerate(value.shape)))

    def _check(self, given: dict[str, Value]) -> tuple[int, int, int, int]:
        """Gives the steps, the batch size, the inputs and the hidden units."""
        recurrence, x = self.recurrence, given["X"]
        for role in "XR":
            if len(given[role].shape) != 3:
                raise ValueError(f"{role} has shape {given[role].shape}; expected three axes")
        if x.dtype not in FLOATS:
            raise ValueError(f"X has type {x.dtype}; expected floats")
        steps, batch = x.shape[1::-1] if recurrence.batch_first else x.shape[:2]
        directions, hidden = recurrence.directions, recurrence.hidden or given["R"].shape[2]
        width = recurrence.cells[0].gates * hidden
        state = (batch, directions, hidden) if recurrence.batch_first else (directions, batch, hidden)
        shapes = {
            "W": (directions, width, x.shape[2]),
            "R": (directions, width, hidden),
            "B": (directions, 2 * width),
            "P": (directions, 3 * hidden),
            "sequence_lens": (batch,),
        } | dict.fromkeys(_STATES, state)
        for role, shape in shapes.items():
            if role in given:
                expect(role, given[role], shape, f"for X of shape {x.shape} and {hidden} hidden units")
                if given[role].dtype != (wanted := np.dtype(np.int32) if role == "sequence_lens" else x.dtype):
                    raise ValueError(f"{role} has type {given[role].dtype}; expected {wanted}")
        return steps, batch, x.shape[2], hidden

    def _weights(self, given: dict[str, Value]) -> dict[str, Value]:
        weights = {role: given[role] for role in WEIGHTS if role in given}
        weights.setdefault("B", np.zeros((self.recurrence.directions, 2 * given["W"].shape[1]), given["W"].dtype))
        return weights


def _named(cell: CellDefinition, weights: dict[str, Value], group: range, hidden: int) -> dict[str, Any]:
    parts = [_direction(cell, weights, d, hidden) for d in group]
    return {torch_name(part, 0, d): value for d, own in enumerate(parts) for part, value in own.items()}


def _is_zero(state: Value | None) -> bool:
    return state is None or (not isinstance(state, Buffer) and not state.any())


def _direction(cell: CellDefinition, weights: dict[str, Value], d: int, hidden: int) -> dict[str, Value]:
    """Views of W, R, B and P, which are all arrays or all buffers."""

    def part(role: str, first: int, gates: int, as_rows: bool = False) -> Value:
        whole, key = weights[role], (d, slice(first * hidden, (first + gates) * hidden))
        if isinstance(whole, Buffer):
            return whole.view(*key).split(0, gates, hidden) if as_rows else whole.view(*key)
        return whole[key].reshape(gates, hidden) if as_rows else whole[key]

    gates, recurrent = cell.gates, cell.hidden_gates
    params = {"peepholes": part("P", 0, 3, True)} if "P" in weights else {}
    if recurrent < gates:
        params = {"weight_hn": part("R", recurrent, 1), "bias_hn": part("B", gates + recurrent, 1, True)}
    biases = {"b_ih": part("B", 0, gates), "b_hh": part("B", gates, recurrent)}
    return {"w_ih": part("W", 0, gates), "w_hh": part("R", 0, recurrent)} | biases | params


@kernel
def _zero_if_empty(lengths: ts.Tensor, state: ts.Tensor) -> None:
    for row in ts.range(state.shape[1]):
        with ts.when(lengths[row] == 0):
            for direction in ts.range(state.shape[0]):
                for unit in ts.range(state.shape[2]):
                    state[direction, row, unit] = 0
