"""The reverse recurrence, for any cell: each step recomputes it from the tape, and pulls gradients back through it."""

from __future__ import annotations

from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.language.derivatives import Gradient, pull_back
from tilestep.ops.recurrent.forward import Tape
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import Layout
from tilestep.ops.recurrent.worker import Extras, Units, Worker, only_where
from tilestep.runtime.kernel import kernel


class Seeds(NamedTuple):
    """The gradients of a layer's results, shaped as `Results` has them. None stands for zeros."""

    y: Any
    states: Any
    saved: Any


class Flows(NamedTuple):
    """The gradients for one stretch of turns. Those by turn are [turns, batch, directions, width]."""

    x: Any  # by turn: the gradients of the input's gates
    u: Any  # by turn: those of the hidden gates, or None if they are the same
    outers: Any  # by turn: both factors of each of the cell's own products' weight gradients
    states: Any  # as they stood before the stretch
    params: Any  # by name, [groups, directions, rows, width]
    step_inputs: Any  # by name, [steps, batch, directions, width]
    sequence_inputs: Any  # by name, [directions, batch, width]


@kernel(checked=False, flush_subnormals=True, elastic=True)
def reverse_recurrence(
    w_hh: ts.Tensor | None,
    params: dict[str, ts.Tensor],
    tape: Tape,
    rows: Rows,
    extras: Extras,
    reverse: ts.Tile,
    seeds: Seeds,
    flows: Flows,
    exchange: ts.Tensor | None,
    *,
    layout: Layout,
) -> None:
    """`w_hh` is [directions, panels, gates * hidden, width]: its columns, cut into panels.

    Replicas of a cell pass each other their shares of the product through `exchange`.
    """
    layer = _Backward(layout, rows, extras, params, reverse, flows.x.dtype)
    layer.begin(tape, seeds, flows)
    for turn in ts.range(layer.end_turn - 1, layer.first_turn - 1, -1):
        step = layer.step_at(turn)
        live = layer.group.live(step)
        for slots in layer.each_slot(0, live, layout.tile_rows):
            for units in layer.own_units():
                layer.pull_through_cell(turn, step, slots, units)
        if w_hh is not None and exchange is not None:
            layer.pull_through_product(w_hh, turn, live, layer.mailbox(exchange, turn))
            ts.barrier(axis=0)
            layer.add_products(layer.mailbox(exchange, turn), live)
        elif w_hh is not None:
            if layout.shared:
                ts.barrier(axis=0)
                layer.receive(turn, live)
            layer.pull_through_product(w_hh, turn, live, None)
        for slots in layer.resets(step, live):
            for state in layer.states:
                state[slots, :] = 0
    with layer.once():
        layer.end()


class _Backward(Worker):
    def begin(self, tape: Tape, seeds: Seeds, flows: Flows) -> None:
        self.tape, self.seeds, self.flows = tape, seeds, flows
        capacity, size = self.layout.capacity, self.sizes.of
        self.states = self.new_states(seeds.states)
        self.gates = self.scratch(capacity, max(1, self.cell.hidden_gates * self.sizes.hidden))
        shapes = {name: (1, *self.cell.params[name])[-2:] for name in flows.params}
        self.totals = {name: self.scratch(*map(size, shape)) for name, shape in shapes.items()}
        self.totals |= {
            name: self.scratch(capacity, size(self.cell.sequence_inputs[name])) for name in flows.sequence_inputs
        }
        for total in self.totals.values():
            for row in ts.range(total.shape[0]):
                total[row, :] = 0

    def pull_through_cell(self, turn: ts.Tile, step: ts.Tile, slots: Any, units: Units) -> None:
        cell, tape, flows, summed = self.cell, self.tape, self.flows, self.traits.summed
        hidden, columns = self.declared(units, "H"), [self.columns(units, width) for width in self.widths]
        taped, place = self.on_tape(tape, turn, slots), (*self.group.at(step, slots), self.direction)
        by_turn = (turn - self.first_turn, self.group.sequences(slots), self.direction)
        taken = self.taken(step, slots, units)
        # What a skipped step was given may be NaN, which a gradient of zero would not cancel.
        used = taken.any(-1, keepdims=True) if taken is not None and self.coupled else taken

        x = [only_where(used, tensor[*taped, hidden], 0) for tensor in tape.x]
        u = [
            ts.full(x[0].shape, -0.0, self.dtype) if t is None else only_where(used, t[*taped, hidden], 0)
            for t in tape.u
        ]
        old = [tensor[*taped, part] for tensor, part in zip(tape.states, columns, strict=True)]
        extras = self.cell_extras(step, slots, units)
        extras |= {name: only_where(used, extras[name], 0) for name in cell.step_inputs}
        new, exposed = cell.step(x, u, old, extras)

        carried = [state[slots, part] for state, part in zip(self.states, columns, strict=True)]
        seeds = list(zip(new, carried, strict=True))
        named = exposed | dict(zip(cell.states, new, strict=True))
        for name, tensor in [(cell.states[0], self.seeds.y), *self.seeds.saved.items()]:
            if tensor is not None:
                seeds.append((named[name], tensor[*place, self.columns(units, self.traits.exposed[name])]))
        seeds = [(value.astype(self.dtype), only_where(taken, seed.astype(self.dtype), 0)) for value, seed in seeds]
        separate = [tile for tile, joint in zip(u, summed, strict=False) if not joint]
        inputs = [*x, *separate, *old, *extras.values()]
        matrices = [extras[name] for name, use in cell.parameter_uses(self.sizes).items() if use.products]
        gradients = iter(pull_back(seeds, inputs, matrices, [extras[name] for name in cell.params], used))

        d_x = [only_where(used, next(gradients).dense(tile), 0) for tile in x]
        d_u = [
            d_x[gate] if summed[gate] else only_where(used, next(gradients).dense(tile), 0)
            for gate, tile in enumerate(u)
        ]
        for gate in range(cell.gates):
            part = ts.span(gate * self.sizes.hidden + hidden.start, hidden.size, hidden.size)
            if gate < len(u):
                self.gates[slots, part] = d_u[gate]
            with self.once():
                flows.x[*by_turn, part] = d_x[gate]
                if gate < len(u) and flows.u is not None:
                    flows.u[*by_turn, part] = d_u[gate]
        for state, part, tile, passed in zip(self.states, columns, old, carried, strict=True):
            through = only_where(used, next(gradients).dense(tile), 0)
            state[slots, part] = through if taken is None else through + ts.where(taken, 0, passed)
        for (name, tile), gradient in zip(extras.items(), gradients, strict=True):
            part = self.columns(units, self._width(name))
            if name in flows.step_inputs:
                with self.once():
                    flows.step_inputs[name][*place, part] = only_where(used, gradient.dense(tile), 0)
            if name in flows.sequence_inputs:
                self.totals[name][slots, part] += only_where(used, gradient.dense(tile), 0)
            self._collect(name, gradient, part, by_turn)

    def _collect(self, name: str, gradient: Gradient, part: Any, by_turn: Any) -> None:
        """Keeps the gradient of one of the cell's parameters, if it is wanted."""
        flows = self.flows
        if name in flows.params:
            for start, piece in gradient.parts():
                (top, left), (height, width) = (0, *start)[-2:], (1, *piece.shape)[-2:]
                self.totals[name][ts.span(top, height), ts.span(part.start + left, width, width)] += piece
        if name in flows.outers:
            for tensors, factors in zip(flows.outers[name], gradient.outers, strict=True):
                for tensor, factor in zip(tensors, factors, strict=True):
                    with self.once():
                        tensor[*by_turn, ts.span(0, factor.shape[1], factor.shape[1])] = factor

    def _width(self, name: str) -> int:
        cell = self.cell
        return self.sizes.of(
            cell.params[name][-1] if name in cell.params else (cell.step_inputs | cell.sequence_inputs)[name]
        )

    def receive(self, turn: ts.Tile, live: Any) -> None:
        depth, shared = (
            self.cell.hidden_gates * self.sizes.hidden,
            self.flows.x if self.flows.u is None else self.flows.u,
        )
        for slots in self.each_slot(0, live):
            by_turn = (turn - self.first_turn, self.group.sequences(slots), self.direction)
            self.gates[slots, :depth] = shared[*by_turn, ts.span(0, depth, depth)]

    def pull_through_product(self, w_hh: ts.Tensor, turn: ts.Tile, live: Any, outbox: ts.Tensor | None) -> None:
        depth, panel, capacity = w_hh.static_size(2), w_hh.static_size(3), self.layout.capacity
        slots, keep = self.group.slots(0, capacity, live), self.extras.keep
        if capacity == 1 and self.rows.lengths is not None:
            slots = ts.span(0, 1, live)
        for number, width in self.own_panels(panel, self.sizes.output, turn):
            part = ts.span(number * panel, width, width)
            product = self.gates[slots, :depth] @ w_hh[self.direction, number, :, :width]
            if keep is not None:
                product = product * keep[self.direction, self.group.sequences(slots), part]
            if outbox is None:
                self.states[0][slots, part] += product
            else:
                outbox[slots, part] = product

    def add_products(self, outbox: ts.Tensor, live: Any) -> None:
        part = ts.span(0, self.sizes.output, self.sizes.output)
        for slots in self.each_slot(0, live):
            self.states[0][slots, part] += outbox[slots, part]

    def end(self) -> None:
        self.store_states(self.states, self.flows.states)
        for units in self.own_units():
            for name, tensor in self.flows.params.items():
                part = self.columns(units, self._width(name))
                for row in ts.range(self.totals[name].shape[0]):
                    tensor[ts.worker(1), self.direction, row, part] = self.totals[name][row, part]
            for name, tensor in self.flows.sequence_inputs.items():
                part = self.columns(units, self._width(name))
                for slots in self.each_slot(0, self.group.count):
                    tensor[self.direction, self.group.sequences(slots), part] = self.totals[name][slots, part]
