"""Adds a layer's forward pass with a tape, and its backward pass, to programs.

The backward pass goes through time in stretches, so that the gates' gradients take little memory. With `recompute`,
the tape holds only the states between stretches, and each stretch is run forward again when its turn comes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilestep.ir.types import DType, Shape, arithmetic_type, int64
from tilestep.language import cdiv
from tilestep.language.definition import leaves, rebuilt
from tilestep.ops.copying import add_copy, add_sum
from tilestep.ops.recurrent import matrices
from tilestep.ops.recurrent.backward import Flows, Seeds, reverse_recurrence
from tilestep.ops.recurrent.forward import Results, Tape
from tilestep.ops.recurrent.gradient_products import Factor, Table, add_input_gradient, add_table, add_weight_gradient
from tilestep.ops.recurrent.layer import (
    Direction,
    Layer,
    add_layer,
    packed_params,
    prepared,
    schedule_for,
    state_mailboxes,
)
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.worker import Extras
from tilestep.runtime.program import Buffer, Program

_STRETCH_ROWS = 768  # at least, so that adding to the weight gradients is a small part of making them
_STRETCH_BYTES = 2 << 20
_LINE = 16  # elements that each part of the tape is aligned to


class Gradients(NamedTuple):
    """Where to put the gradient of each argument; None, or no entry, if it is not wanted."""

    x: Buffer | None
    weights: Sequence[Direction]
    initial: Sequence[Buffer | None]
    step_inputs: dict[str, Buffer]
    sequence_inputs: dict[str, Buffer]


class Training:
    """One layer's arguments, the same in its forward program and its backward one."""

    def __init__(
        self,
        program: Program,
        layer: Layer,
        x: Buffer,
        rows: Rows,
        initial: Sequence[Buffer | None],
        extras: Extras,
        recompute: bool,
    ) -> None:
        self.program, self.layer, self.x, self.rows = program, layer, x, rows
        self.initial, self.extras = initial, extras
        self.cell, self.sizes, self.directions = layer.cell, layer.sizes, layer.directions
        self.traits, self.widths = self.cell.traits(self.sizes), self.cell.widths(self.sizes)
        self.dtype = arithmetic_type(x.dtype)
        row_bytes = self.directions * self.cell.gates * self.sizes.hidden * self.dtype.itemsize
        live = cdiv(x.shape[0] * x.shape[1], max(1, rows.steps))
        turns = cdiv(max(_STRETCH_ROWS, _STRETCH_BYTES // row_bytes), max(1, live, rows.batch // 4))
        count = max(1, rows.steps // turns)
        if recompute:  # a step on the tape takes several times the room of a state
            count = max(1, min(rows.steps, 2 * math.isqrt(rows.steps)))
        count = int(count)
        self.stretches = [(rows.steps * i // count, rows.steps * (i + 1) // count) for i in range(count)]
        self.turns, self.recompute = cdiv(rows.steps, count), recompute

    @property
    def tape_size(self) -> int:
        """In elements of `self.dtype`."""
        sizes: list[int] = []
        self._kept(lambda shape: sizes.append(cdiv(math.prod(shape), _LINE) * _LINE))
        return sum(sizes) + _LINE

    def _kept(self, allocate: Callable[[Shape], Any]) -> Any:
        """What passes from the forward program to the backward one."""
        if self.recompute:
            return [allocate((len(self.stretches), self.directions, self.rows.batch, width)) for width in self.widths]
        return self._tape(allocate, self.x.shape[:2], None)

    def _tape(self, allocate: Callable[[Shape], Any], leading: Shape, origin: int | None) -> Tape:
        def part(width: int) -> Any:  # directions outermost: they are written by different threads
            whole = allocate((self.directions, *leading, width))
            return whole and whole.transpose(1, 2, 0, 3)

        hidden, summed = self.sizes.hidden, self.traits.summed
        x = [part(hidden) for _ in summed]
        u = [None if summed[gate] else part(hidden) for gate in range(self.cell.hidden_gates)]
        return Tape(x, u, [part(width) for width in self.widths], self.extras.keep and part(self.sizes.output), origin)

    def _carved(self, tape: Buffer) -> Any:
        used = 0

        def allocate(shape: Shape) -> Buffer:
            nonlocal used
            start, used = used, used + cdiv(math.prod(shape), _LINE) * _LINE
            return tape.view(slice(start, used)).reshape(*shape)

        return self._kept(allocate)

    def _temporary(self, shape: Shape, dtype: DType | None = None) -> Buffer:
        return self.program.temporary(shape, self.dtype if dtype is None else dtype)

    def _by_turn(self, width: int) -> Buffer:
        return self._temporary((self.directions, self.turns, self.rows.batch, width)).transpose(1, 2, 0, 3)

    def _states(self) -> list[Buffer]:
        return [self._temporary((self.directions, self.rows.batch, width)) for width in self.widths]

    def add_forward(self, results: Results, tape: Buffer) -> None:
        program, kept = self.program, self._carved(tape)
        if not self.recompute:
            add_layer(program, self.layer, self.x, self.rows, self.initial, results._replace(tape=kept), self.extras)
            return
        layer, last = prepared(program, self.layer, self.x, self.rows), self._states()
        for given, checkpoints in zip(self.initial, kept, strict=True):
            add_copy(program, given, checkpoints.view(0))
        with program.reusing_temporaries() as again:
            for i, stretch in enumerate(self.stretches):
                again()
                after = [checkpoints.view(i + 1) for checkpoints in kept] if i + 1 < len(self.stretches) else last
                before, rows = [checkpoints.view(i) for checkpoints in kept], self.rows._replace(turns=stretch)
                add_layer(program, layer, self.x, rows, before, results._replace(states=after), self.extras)
        for state, final in zip(last, results.states, strict=True):
            add_copy(program, state, final)

    def add_backward(self, tape: Buffer, seeds: Seeds, wanted: Gradients) -> None:
        program, rows = self.program, self.rows
        if not rows.batch or not rows.steps:
            for gradient in leaves(wanted._replace(initial=())):
                add_copy(program, None, gradient)
            for seed, gradient in zip(seeds.states, wanted.initial, strict=True):
                if gradient:
                    add_copy(program, seed, gradient)
            return
        narrow = leaves(wanted) if self.x.dtype != self.dtype else []
        totals = rebuilt(wanted, (self._temporary(buffer.shape) for buffer in narrow)) if narrow else wanted
        self._add_stretches(self._carved(tape), seeds, totals)
        for total, gradient in zip(leaves(totals), narrow, strict=False):
            add_copy(program, total, gradient)

    def _add_stretches(self, kept: Any, seeds: Seeds, totals: Gradients) -> None:
        program, rows, extras = self.program, self.rows, self.extras
        schedule = schedule_for(program, self.layer, self.x, rows._replace(turns=(0, self.turns)), backward=True)
        program.note(f"{self.cell}, backward in {len(self.stretches)} stretch(es). {schedule.why}")
        w_hh, params = (
            self._transposed(schedule.layout.tile_units),
            packed_params(program, self.layer, program.temporary),
        )
        flows, carries = self._flows(totals, schedule.groups), [self._states(), self._states()]
        table = Table(self._temporary((self.turns * rows.batch, 4), int64), self._temporary((1,), int64))
        tape, layer, constants = kept, self.layer, {"layout": schedule.layout}
        if self.recompute:
            tape = self._tape(self._temporary, (self.turns, rows.batch), 0)
            layer = prepared(program, layer, self.x, rows)
        exchange = state_mailboxes(program, schedule, self.dtype) if schedule.replicated else None
        x_is_cleared = self._clear_what_is_skipped(totals, flows)
        for given, carry in zip(seeds.states, carries[len(self.stretches) % 2], strict=True):
            add_copy(program, given, carry)
        with program.reusing_temporaries() as again:
            for i, stretch in reversed(list(enumerate(self.stretches))):
                again()
                part, later = rows._replace(turns=stretch), i + 1 < len(self.stretches)
                if self.recompute:
                    tape, before = tape._replace(origin=stretch[0]), [checkpoints.view(i) for checkpoints in kept]
                    add_layer(program, layer, self.x, part, before, Results(None, carries[i % 2], tape=tape), extras)
                incoming, outgoing = seeds._replace(states=carries[1 - i % 2]), flows._replace(states=carries[i % 2])
                arguments = w_hh, params, tape, part, extras, self.layer.reverse, incoming, outgoing, exchange
                program.launch(
                    reverse_recurrence, schedule.grid, *arguments, constants=constants, seconds=schedule.seconds
                )
                for d, direction in enumerate(self.layer.weights):
                    assert isinstance(direction, Direction)
                    add_table(program, table, part, extras.mask, self.layer.reverse or d == 1)
                    self._add_weight_gradients(table, tape, flows, d, totals.weights[d], later)
                    if totals.x:
                        add_input_gradient(
                            program, table, _side(flows.x, d), direction.w_ih, totals.x, x_is_cleared or d > 0
                        )
                for name, terms in flows.sequence_inputs.items():
                    add_sum(program, terms, totals.sequence_inputs[name], later)
        for carry, gradient in zip(carries[0], totals.initial, strict=True):
            if gradient:
                add_copy(program, carry, gradient)
        for name, terms in flows.step_inputs.items():
            add_sum(program, terms.transpose(2, 0, 1, 3), totals.step_inputs[name])

    def _clear_what_is_skipped(self, totals: Gradients, flows: Flows) -> bool:
        """The first launch to write a gradient sets it, if it covers all of it. Gives whether that of x is cleared."""
        padded = bool(self.rows.lengths and not self.rows.offsets)
        if padded:
            for terms in flows.step_inputs.values():
                for d in range(self.directions):
                    add_copy(self.program, None, _side(terms, d))
        clears_x = padded or bool(self.extras.mask) or (self.directions > 1 and len(self.stretches) > 1)
        if clears_x and totals.x:
            add_copy(self.program, None, totals.x)
        return clears_x

    def _transposed(self, panel: int) -> Buffer | None:
        """The hidden weights, with their columns cut into panels."""
        sources = [direction.w_hh for direction in self.layer.weights if isinstance(direction, Direction)]
        if sources[0] is None:
            return None
        depth, width = sources[0].shape
        if len(sources) == 1 and self.rows.steps <= 2 and width % panel == 0:
            return sources[0].split(1, width // panel, panel).transpose(1, 0, 2).view(None)
        packed = self._temporary((len(sources), cdiv(width, panel), depth, panel), self.x.dtype)
        for d, source in enumerate(sources):
            matrices.cut_columns(self.program, source, packed.view(d))
        return packed

    def _flows(self, totals: Gradients, groups: int) -> Flows:
        cell, hidden, directions = self.cell, self.sizes.hidden, self.directions
        names = [name for name in cell.params if any(direction.params[name] for direction in totals.weights)]
        uses = cell.parameter_uses(self.sizes)
        shapes = {name: (1, *map(self.sizes.of, cell.params[name]))[-2:] for name in names}
        separate = not all(self.traits.summed[: cell.hidden_gates])
        return Flows(
            self._by_turn(cell.gates * hidden),
            self._by_turn(cell.hidden_gates * hidden) if separate else None,
            {name: [[self._by_turn(n) for n in shapes[name]] for _ in range(uses[name].products)] for name in names},
            None,
            {name: self._temporary((groups, directions, *shapes[name])) for name in names if uses[name].otherwise},
            {name: self._temporary((*g.shape[:2], directions, g.shape[2])) for name, g in totals.step_inputs.items()},
            {name: self._temporary((directions, *g.shape)) for name, g in totals.sequence_inputs.items()},
        )

    def _add_weight_gradients(
        self, table: Table, tape: Tape, flows: Flows, d: int, wanted: Direction, later: bool
    ) -> None:
        def add(left: Buffer, right: Factor, out: Buffer | None, sums: Buffer | None, accumulate: bool) -> None:
            if sums and not out:  # only the bias is trained: a product with one column brings its sums
                right = right._replace(buffer=right.buffer.view(slice(None), slice(None), slice(1)))
                out = self._temporary((left.shape[2], 1))
                add_copy(self.program, None, out)
            if out:
                add_weight_gradient(self.program, table, Factor(left, True), right, out, sums, accumulate)

        depth = self.cell.hidden_gates * self.sizes.hidden
        gates = _side(flows.u or flows.x, d).view(slice(None), slice(None), slice(depth))
        fed = Factor(_side(tape.fed or tape.states[0], d), tape.origin is not None)
        add(_side(flows.x, d), Factor(self.x, False), wanted.w_ih, wanted.b_ih, later)
        add(gates, fed, wanted.w_hh, wanted.b_hh, later)
        for name, total in wanted.params.items():
            if total and name in flows.params:
                matrix = total.view(None) if len(total.shape) == 1 else total
                add_sum(self.program, flows.params[name].view(slice(None), d), matrix, later)
            for i, (left, right) in enumerate(flows.outers[name] if total else []):
                add(_side(left, d), Factor(_side(right, d), True), total, None, later or i > 0 or name in flows.params)


def _side(buffer: Buffer, direction: int) -> Buffer:
    return buffer.view(slice(None), slice(None), direction)
