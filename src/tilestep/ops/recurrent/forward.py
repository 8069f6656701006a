"""The forward recurrence, for any cell: a hoisted input product, then a hidden product and the cell for each step."""

from __future__ import annotations

from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import arithmetic_type
from tilestep.language.definition import leaves
from tilestep.ops.recurrent.matrices import Matrices, Product, product_shape
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import CHUNK_ROWS, Layout
from tilestep.ops.recurrent.worker import Extras, Units, Worker, only_where
from tilestep.runtime.kernel import kernel


class Weights(NamedTuple):
    """A layer's weights, for all of its directions."""

    input: Matrices
    hidden: Matrices | None
    params: dict[str, Any]  # each with a leading axis of directions


class Tape(NamedTuple):
    """What the backward pass needs of each step; every tensor is [steps, batch, directions, width]."""

    x: Any  # a tensor for each gate: the input's pre-activation, or the sum of both if the cell uses only that
    u: Any  # the hidden pre-activation, or None
    states: Any  # before the step, and after any reset
    fed: Any  # what the hidden product saw, if dropout makes that differ from the first state
    origin: Any  # if not None, the tensors are indexed by turn, counted from this one, and not by step


class Results(NamedTuple):
    y: Any  # [steps, batch, directions, output], or None
    states: Any  # each [directions, batch, width]
    saved: Any = None  # by name, each shaped like y
    tape: Tape | None = None


class Exchange(NamedTuple):
    """What the shares of a step pass each other; every tensor is [directions, groups, 2, ...]."""

    state: Any = None  # the first state
    from_input: Any = None  # or, if the cell is replicated, the two products
    from_hidden: Any = None


@kernel(checked=False, flush_subnormals=True, elastic=True)
def recurrence(
    x: ts.Tensor,
    weights: Weights,
    initial: tuple[ts.Tensor | None, ...],
    rows: Rows,
    extras: Extras,
    reverse: ts.Tile,
    results: Results,
    exchange: Exchange,
    *,
    layout: Layout,
) -> None:
    for tensor in leaves((weights.input, weights.hidden)):  # each new static size restarts the trace, so ask early
        tensor.static_size(-1), tensor.static_size(-2)
    x.static_size(2)
    layer = _Forward(layout, rows, extras, weights.params, reverse, arithmetic_type(x.dtype))
    layer.begin(x, weights, initial, results)
    turns = CHUNK_ROWS // layer.group.count
    for number in ts.range(ts.cdiv(layer.end_turn - layer.first_turn, turns)):
        first = layer.first_turn + number * turns
        chunk = first, ts.minimum(first + turns, layer.end_turn)
        from_input = layer.mailbox(exchange.from_input, number) if layer.replicated else layer.own_products[0]
        layer.multiply_inputs(*chunk, from_input)
        done = ts.var(0)
        for turn in ts.range(*chunk):
            step = layer.step_at(turn)
            live = layer.group.live(step)
            from_hidden = layer.mailbox(exchange.from_hidden, turn) if layer.replicated else layer.own_products[1]
            layer.multiply_hidden(turn, step, live, from_hidden)
            if layer.replicated:
                ts.barrier(axis=0)
            outbox = None if exchange.state is None else layer.mailbox(exchange.state, turn)
            for slots in layer.each_slot(0, live, layout.tile_rows):
                for units in layer.own_units():
                    x_gates = layer.input.gates(
                        from_input, ts.span(done + slots.start, slots.size, slots.valid), *units
                    )
                    u_gates = layer.hidden.gates(from_hidden, slots, *units) if layer.hidden else []
                    layer.apply_cell(turn, slots, units, x_gates, u_gates, outbox)
            layer.clear_padding(step, live)
            done += live
            if outbox is not None:
                with ts.when(turn + 1 < layer.end_turn):
                    ts.barrier(axis=0)
                    layer.receive(outbox, live)
    with layer.once():
        layer.store_states(layer.states, results.states)


class _Forward(Worker):
    def begin(self, x: ts.Tensor, weights: Weights, initial: tuple[ts.Tensor | None, ...], results: Results) -> None:
        self.x, self.results = x, results
        cell, layout = self.cell, self.layout
        self.inputs = self.scratch(CHUNK_ROWS, x.static_size(2))
        self.states = self.new_states(initial)
        self.fed = self.states[0] if self.extras.keep is None else self.scratch(layout.capacity, self.widths[0])
        self.input = Product(
            weights.input,
            self.direction,
            self.inputs,
            x.static_size(2),
            layout.units,
            layout.codings[0],
            layout.strips[0],
        )
        self.hidden = weights.hidden and Product(
            weights.hidden,
            self.direction,
            self.fed,
            self.sizes.output,
            layout.units,
            layout.codings[1],
            layout.strips[1],
        )
        self.own_products = [
            ts.scratch(product_shape(rows, gates, self.sizes.hidden, layout.units), self.dtype)
            for rows, gates in ((CHUNK_ROWS, cell.gates), (layout.capacity, cell.hidden_gates))
        ]

    def multiply_inputs(self, first: ts.Tile, end: ts.Tile, out: ts.Tensor) -> None:
        """Gathers the live rows of these turns, so that padding is never read, and multiplies them all at once."""
        depth, count = self.x.static_size(2), ts.var(0)
        for turn in ts.range(first, end):
            step = self.step_at(turn)
            for slots in self.each_slot(0, self.group.live(step)):
                self.inputs[ts.span(count, 1, 1), :depth] = self.x[self.group.at(step, slots)]
                count += 1
        self.input.compute(count, lambda: self.own_blocks(self.layout.units), out)

    def multiply_hidden(self, turn: ts.Tile, step: ts.Tile, live: Any, out: ts.Tensor) -> None:
        depth = self.sizes.output
        for slots in self.resets(step, live):
            for state in self.states:
                state[slots, :] = 0
        if self.extras.keep is not None:
            for slots in self.each_slot(0, live):
                keep = self.extras.keep[self.direction, self.group.sequences(slots), ts.span(0, depth, depth)]
                self.fed[slots, :depth] = self.states[0][slots, :depth] * keep
        if self.hidden:
            self.hidden.compute(live, lambda: self.own_blocks(self.layout.units, turn), out)

    def apply_cell(
        self, turn: ts.Tile, slots: Any, units: Units, x: list[ts.Tile], u: list[ts.Tile], outbox: ts.Tensor | None
    ) -> None:
        step, columns = self.step_at(turn), [self.columns(units, width) for width in self.widths]
        old = [state[slots, part] for state, part in zip(self.states, columns, strict=True)]
        taken = self.taken(step, slots, units)
        new, exposed = self.cell.step(x, u, old, self.cell_extras(step, slots, units))
        if self.results.tape:
            with self.once():
                self._record(self.results.tape, turn, slots, units, x, u, old)
        kept = [only_where(taken, after, before) for after, before in zip(new, old, strict=True)]
        for state, part, value in zip(self.states, columns, kept, strict=True):
            state[slots, part] = value
        if outbox is not None:
            outbox[slots, columns[0]] = kept[0]
        named, place = exposed | dict(zip(self.cell.states, new, strict=True)), self.group.at(step, slots)
        for name, tensor, width in self._outputs():
            with self.once():
                tensor[*place, self.direction, self.columns(units, width)] = only_where(taken, named[name], 0)

    def _record(
        self,
        tape: Tape,
        turn: ts.Tile,
        slots: Any,
        units: Units,
        x: list[ts.Tile],
        u: list[ts.Tile],
        old: list[ts.Tile],
    ) -> None:
        taped = self.on_tape(tape, turn, slots)
        gates = [a + u[gate] if self.traits.summed[gate] else a for gate, a in enumerate(x)] + u
        widths = [self.sizes.hidden] * len(gates) + self.widths
        for tensor, value, width in zip((*tape.x, *tape.u, *tape.states), gates + old, widths, strict=True):
            if tensor is not None:
                tensor[*taped, self.columns(units, width)] = value
        if tape.fed is not None:
            part = self.columns(units, self.sizes.output)
            tape.fed[*taped, part] = self.fed[slots, part]

    def _outputs(self) -> list[tuple[str, ts.Tensor, int]]:
        widths = self.traits.exposed
        tensors = [(self.cell.states[0], self.results.y), *(self.results.saved or {}).items()]
        return [(name, tensor, widths[name]) for name, tensor in tensors if tensor is not None]

    def clear_padding(self, step: ts.Tile, live: Any) -> None:
        if self.rows.lengths is not None and self.rows.offsets is None:
            for slots in self.each_slot(live, self.group.count):
                for units in self.own_units():
                    for _, tensor, width in self._outputs():
                        with self.once():
                            tensor[*self.group.at(step, slots), self.direction, self.columns(units, width)] = 0

    def receive(self, outbox: ts.Tensor, live: Any) -> None:
        """In whole vectors, so that many cache lines cross between the cores at once."""
        part = ts.span(0, self.sizes.output, self.sizes.output)
        for slots in self.each_slot(0, live):
            self.states[0][slots, part] = outbox[slots, part]
