"""Adds a layer's forward and backward passes to a program for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tilestep.language as ts
from tilestep.ops.copying import add_copy, add_sum
from tilestep.ops.gpu_products import add_column_sums, add_product, tile_size
from tilestep.ops.recurrent.backward import Flows, Seeds
from tilestep.ops.recurrent.forward import Results, Tape
from tilestep.ops.recurrent.gpu.backward import reverse_recurrence
from tilestep.ops.recurrent.gpu.block import Shared, conjunction
from tilestep.ops.recurrent.gpu.forward import recurrence
from tilestep.ops.recurrent.gpu.schedule import Choice, Schedule
from tilestep.ops.recurrent.layer import Direction
from tilestep.ops.recurrent.training import Gradients, Training
from tilestep.runtime.cuda import CudaProgram
from tilestep.runtime.kernel import Kernel, kernel
from tilestep.runtime.program import Buffer

_ALL = slice(None)
_COPIED = 2048  # elements, by one block at a time


def _matrix(buffer: Buffer) -> Buffer | None:
    """[steps, batch, width] as [rows, width], if its strides allow."""
    (steps, batch, width), (outer, inner, last) = buffer.shape, buffer.strides
    if steps > 1 and batch > 1 and outer != batch * inner:
        return None
    return buffer._replace(shape=(steps * batch, width), strides=(inner if batch > 1 else outer, last))


def _side(buffer: Buffer, direction: int) -> Buffer:
    """One direction of a dense [steps, batch, directions, width], as a matrix."""
    matrix = _matrix(buffer.view(_ALL, _ALL, direction))
    assert matrix
    return matrix


class Passes(Training):
    """One layer's arguments. The tape is laid out as on the CPU."""

    program: CudaProgram

    @property
    def _weights(self) -> list[Direction]:
        return [direction for direction in self.layer.weights if isinstance(direction, Direction)]

    def _by_step(self, width: int, dtype: Any = None) -> Buffer:
        return self._temporary((*self.x.shape[:2], self.directions, width), dtype)

    def _stacked(self, parts: Sequence[Buffer]) -> Buffer:
        if len(parts) == 1:
            return parts[0].view(None)
        whole = self._temporary((len(parts), *parts[0].shape), parts[0].dtype)
        for d, part in enumerate(parts):
            add_copy(self.program, part, whole.view(d))
        return whole

    def _by_gate(self, parts: Sequence[Any]) -> Buffer | None:
        return parts[0] and self._stacked(parts).split(1, self.cell.hidden_gates, self.sizes.hidden)

    def _input_rows(self, cleared: bool) -> Buffer:
        """x as a matrix. If `cleared`, skipped steps are zero, whatever they held."""
        lengths, mask = (self.rows.lengths, self.extras.mask) if cleared else (None, None)
        if not lengths and not mask and (matrix := _matrix(self.x)):
            return matrix
        (steps, batch, inputs), copy = self.x.shape, self._temporary(self.x.shape, self.x.dtype)
        width = tile_size(inputs, 256)
        height = max(1, _COPIED // tile_size(max(width, mask.shape[2] if mask else 1), _COPIED))
        grid, constants = (ts.cdiv(batch, height), steps), {"tile": (height, width)}
        self.program.launch(_copy_taken, grid, self.x, lengths, mask, copy, constants=constants)
        return copy.reshape(steps * batch, inputs)

    def _schedule(self, backward: bool) -> Schedule:
        problem = self.cell, self.sizes, self.x.dtype, self.rows.batch, self.directions
        schedule = Choice(self.program.gpu, *problem, backward).best()
        self.program.note(f"{self.cell}{', backward' * backward}. {schedule.why}")
        return schedule

    def _add_steps(
        self, steps: Kernel, schedule: Schedule, initial: Sequence[Any], final: Sequence[Any], *rest: Any
    ) -> None:
        program, layout, backward = self.program, schedule.layout, steps is reverse_recurrence
        widths = [self.sizes.output] if backward else [self.sizes.hidden] * self.cell.hidden_gates
        trade = [self._temporary((self.directions, self.rows.batch, width)) for width in widths * layout.regroups]
        params = {name: self._stacked([own.params[name] for own in self._weights]) for name in self.cell.params}
        w_hh = self._by_gate([own.w_hh for own in self._weights])
        shared = Shared(w_hh, params, self.rows, self.extras, self.layer.reverse, trade)

        def launch(first: int, end: int, before: Sequence[Any], after: Sequence[Any]) -> None:
            for group in range(0, schedule.groups, schedule.wave):
                grid = layout.shares, min(schedule.wave, schedule.groups - group), self.directions
                own = shared._replace(rows=self.rows._replace(turns=(first, end)), first_group=group)
                program.launch(steps, grid, own, before, after, *rest, constants={"layout": layout})

        turns = range(-1 if layout.exchanges else 0, self.rows.steps)
        if not layout.stepwise:
            launch(turns.start, turns.stop, initial, final)
            return
        carried, spare = self._states(), self._states()
        for given, state in zip(initial, carried, strict=True):
            add_copy(program, given, state)
        for turn in reversed(turns) if backward else turns:
            launch(turn, turn + 1, carried, spare)
            carried, spare = spare, carried
        for state, target in zip(carried, final, strict=True):
            if target:
                add_copy(program, state, target)

    def add_forward(self, results: Results, tape: Buffer | None) -> None:
        program, cell, hidden = self.program, self.cell, self.sizes.hidden
        if not self.rows.batch or not self.rows.steps:
            for given, final in zip(self.initial, results.states, strict=True):
                add_copy(program, given, final)
            return
        schedule, x, gates = self._schedule(False), self._input_rows(False), self._by_step(cell.gates * hidden)
        for d, own in enumerate(self._weights):
            add_product(program, x, own.w_ih.transpose(1, 0), _side(gates, d), own.b_ih)
        exchange = None
        if schedule.layout.exchanges:
            exchange = self._temporary((2, self.directions, self.rows.batch, self.sizes.output), x.dtype)
        b_hh, outputs = self._by_gate([own.b_hh for own in self._weights]), results._replace(states=None)
        rest = gates.split(3, cell.gates, hidden), b_hh, outputs._replace(tape=tape and self._carved(tape)), exchange
        self._add_steps(recurrence, schedule, self.initial, results.states, *rest)

    def add_backward(self, tape: Buffer, seeds: Seeds, wanted: Gradients) -> None:
        if not self.rows.batch or not self.rows.steps:
            super().add_backward(tape, seeds, wanted)
            return
        program, hidden, schedule, kept = self.program, self.sizes.hidden, self._schedule(True), self._carved(tape)
        flows = self._new_flows(wanted, schedule)

        def per_gate(whole: Buffer) -> list[Buffer]:
            return [whole.view(_ALL, _ALL, _ALL, slice(at, at + hidden)) for at in range(0, whole.shape[3], hidden)]

        rest = kept, seeds._replace(states=None), flows._replace(x=per_gate(flows.x), u=flows.u and per_gate(flows.u))
        self._add_steps(reverse_recurrence, schedule, seeds.states, wanted.initial, *rest)
        x = self._input_rows(True) if any(own.w_ih for own in wanted.weights) else None
        for d, own in enumerate(wanted.weights):
            self._add_weight_products(x, kept, flows, d, own)
        if wanted.x:
            count, inputs = flows.x.shape[0] * flows.x.shape[1], wanted.x.shape[2]
            w_ih = self._stacked([own.w_ih for own in self._weights])
            w_ih = w_ih.view(0) if self.directions == 1 else w_ih.reshape(w_ih.size // inputs, inputs)
            out = _matrix(wanted.x) or self._temporary((count, inputs), wanted.x.dtype)
            add_product(program, flows.x.reshape(count, w_ih.shape[0]), w_ih, out)
            if out.allocation is not wanted.x.allocation:
                add_copy(program, out.reshape(*wanted.x.shape), wanted.x)
        for name, terms in flows.step_inputs.items():
            add_sum(program, terms.transpose(2, 0, 1, 3), wanted.step_inputs[name])
        for name, terms in flows.sequence_inputs.items():
            add_sum(program, terms, wanted.sequence_inputs[name])

    def _new_flows(self, wanted: Gradients, schedule: Schedule) -> Flows:
        cell, hidden, storage, uses = self.cell, self.sizes.hidden, self.x.dtype, self.cell.parameter_uses(self.sizes)
        names = [name for name in cell.params if any(own.params[name] for own in wanted.weights)]
        shapes = {name: (1, *map(self.sizes.of, cell.params[name]))[-2:] for name in names}
        slots = schedule.groups * (schedule.layout.shares if schedule.layout.regroups else 1)
        separate = not all(self.traits.summed[: cell.hidden_gates])
        flows = Flows(
            self._by_step(cell.gates * hidden, storage),
            self._by_step(cell.hidden_gates * hidden, storage) if separate else None,
            {k: [[self._by_step(n, storage) for n in shapes[k]] for _ in range(uses[k].products)] for k in names},
            None,
            {name: self._temporary((slots, self.directions, *shapes[name])) for name in names if uses[name].otherwise},
            {name: self._by_step(gradient.shape[2]) for name, gradient in wanted.step_inputs.items()},
            {name: self._temporary((self.directions, *g.shape)) for name, g in wanted.sequence_inputs.items()},
        )
        for total in (*flows.params.values(), *flows.sequence_inputs.values()):
            add_copy(self.program, None, total.reshape(total.size // total.shape[-1], total.shape[-1]))
        return flows

    def _add_weight_products(self, x: Buffer | None, tape: Tape, flows: Flows, d: int, wanted: Direction) -> None:
        program, d_x = self.program, _side(flows.x, d)
        d_u = _side(flows.u or flows.x, d).view(_ALL, slice(self.cell.hidden_gates * self.sizes.hidden))
        fed = _side(tape.fed or tape.states[0], d)
        for gates, source, weight, bias in [(d_x, x, wanted.w_ih, wanted.b_ih), (d_u, fed, wanted.w_hh, wanted.b_hh)]:
            if weight and source:
                add_product(program, gates.transpose(1, 0), source, weight)
            if bias:
                add_column_sums(program, gates, bias)
        for name, total in wanted.params.items():
            if total:
                total = total.view(None) if len(total.shape) == 1 else total
                terms = self._temporary((len(flows.outers[name]) + (name in flows.params), *total.shape))
                for i, (left, right) in enumerate(flows.outers[name]):
                    add_product(program, _side(left, d).transpose(1, 0), _side(right, d), terms.view(i))
                if name in flows.params:
                    add_sum(program, flows.params[name].view(_ALL, d), terms.view(-1))
                add_sum(program, terms, total)


@kernel(checked=False)
def _copy_taken(
    x: ts.Tensor, lengths: ts.Tensor | None, mask: ts.Tensor | None, out: ts.Tensor, *, tile: tuple[int, int]
) -> None:
    step, rows = ts.worker(1), ts.span(ts.worker(0) * tile[0], tile[0])
    taken = None if lengths is None else step < lengths[rows][:, None]
    if mask is not None:
        taken = conjunction(taken, mask[step, rows].any(-1, keepdims=True))
    for first in ts.range(0, x.shape[2], tile[1]):
        place = step, rows, ts.span(first, tile[1])
        out[place] = x[place] if taken is None else ts.where(taken, x[place], 0)
