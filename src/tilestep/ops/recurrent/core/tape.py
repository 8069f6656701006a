"""What the forward pass keeps for the backward one, and what that keeps for the products that follow it.

A layer's tape is [directions, steps, batch, width]. With `recompute` it holds only *checkpoints*, the states between
segments of the steps: [segments, directions, batch, width].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import ALL, A, Gradients, Layer
from tilestep.runtime.program import Buffer, Program


class Tape(NamedTuple, Generic[A]):
    """Every array is [steps, batch, directions, width]."""

    x: Sequence[A]  # for each gate, the input's pre-activation, or the sum of both if the cell uses only that
    u: Sequence[A | None]  # the hidden pre-activation, unless it is in that sum
    states: Sequence[A]  # before the step, and after any reset
    fed: A | None  # what the hidden product saw, if dropout makes that differ from the first state


def _widths(cell: SizedCell, keeps: bool) -> Tape[int]:
    u = [None if summed else cell.hidden for summed in cell.summed]
    return Tape([cell.hidden] * cell.gates, u, list(cell.states.values()), cell.output if keeps else None)


def tape_width(cell: SizedCell, keeps: bool) -> int:
    """The elements that one step of one sequence takes, in one direction."""
    return sum(ts.leaves(_widths(cell, keeps)))


def checkpoint_count(steps: int) -> int:
    """Between the root of the steps and twice that, as a step on the tape takes several times the room of a state."""
    return max(1, min(steps, 1 << (steps.bit_length() + 1) // 2))


def side_by_side(buffer: Buffer, widths: Sequence[int]) -> list[Buffer]:
    """Cuts the last axis into parts."""
    before = [ALL] * (len(buffer.shape) - 1)
    return [buffer.view(*before, slice(end - n, end)) for end, n in zip(accumulate(widths), widths, strict=True)]


def tape_parts(layer: Layer, whole: Buffer) -> Tape[Buffer]:
    widths = _widths(layer.cell, layer.extras.keep is not None)
    return ts.rebuilt(widths, side_by_side(whole.transpose(1, 2, 0, 3), ts.leaves(widths)))


class StepGradients(NamedTuple, Generic[A]):
    """What the backward steps leave. The first three are [steps, batch, directions, width]."""

    x: Sequence[A]  # of each of the input's gates
    u: Sequence[A] | None  # of each hidden gate; None if they are the same as the input's
    outers: dict[str, list[list[A]]]  # both factors of the weight gradient of each of the cell's own products
    params: dict[str, A]  # partial sums of the parameters' other gradients: [parts, directions, rows, width]
    step_inputs: dict[str, A]  # as in `Gradients`
    sequence_inputs: dict[str, A]


def new_step_gradients(
    program: Program, layer: Layer, wanted: Gradients, by_step: Callable[[int], Buffer], parts: int, sums: ts.DType
) -> StepGradients[Buffer]:
    """`by_step` allocates an array of the given width. The `parts` partial sums have type `sums`."""
    cell, uses = layer.cell, layer.cell.parameter_uses

    def by_gate(gates: int) -> list[Buffer]:
        return side_by_side(by_step(gates * cell.hidden), [cell.hidden] * gates)

    trained = [name for name in cell.params if any(direction.params[name] for direction in wanted.weights)]
    shapes = {name: (1, *cell.params[name])[-2:] for name in trained}
    return StepGradients(
        by_gate(cell.gates),
        None if all(cell.summed) else by_gate(cell.hidden_gates),
        {name: [[by_step(n) for n in shapes[name]] for _ in range(uses[name].products)] for name in trained},
        {k: program.temporary((parts, layer.directions, *shapes[k]), sums) for k in trained if uses[k].otherwise},
        wanted.step_inputs,
        wanted.sequence_inputs,
    )


def joined(gates: Sequence[Buffer]) -> Buffer:
    """Undoes `side_by_side`."""
    return gates[0]._replace(shape=(*gates[0].shape[:-1], sum(gate.shape[-1] for gate in gates)))


def side(buffer: Buffer, direction: int) -> Buffer:
    """One direction of [steps, batch, directions, width]."""
    return buffer.view(ALL, ALL, direction)
