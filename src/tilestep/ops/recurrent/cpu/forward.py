"""The forward recurrence, for any cell: a hoisted input product, then a hidden product and the cell for each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Results
from tilestep.ops.recurrent.core.step import fed
from tilestep.ops.recurrent.core.tape import Tape
from tilestep.ops.recurrent.cpu.matrices import Matrices, Product, product_shape
from tilestep.ops.recurrent.cpu.schedule import Tiling
from tilestep.ops.recurrent.cpu.worker import Common, Count, Worker, whole
from tilestep.runtime.kernel import kernel


class Exchange(NamedTuple, Generic[A]):
    """What the shares of a step pass each other; every array is [directions, groups, 2, ...]."""

    state: A | None = None  # the first state
    from_input: A | None = None  # or, if the cell is replicated, the two products
    from_hidden: A | None = None


@kernel(checked=False, flush_subnormals=True, elastic=True)
def recurrence(
    common: Common[ts.Tensor, ts.Tile],
    x: ts.Tensor,
    w_ih: Matrices[ts.Tensor],
    w_hh: Matrices[ts.Tensor] | None,
    initial: Sequence[ts.Tensor | None],
    results: Results[ts.Tensor],
    tape: Tape[ts.Tensor] | None,
    exchange: Exchange[ts.Tensor],
    *,
    cell: SizedCell,
    tiling: Tiling,
) -> None:
    """With `common.starts`, the tape has only this launch's live rows."""
    for tensor in ts.leaves((w_ih, w_hh)):  # each new static size restarts the trace, so ask early
        tensor.static_size(-1), tensor.static_size(-2)
    x.static_size(2)
    directions = [0, 1] if tiling.paired else [ts.worker(1)]
    workers = [_Forward(cell, tiling, common, ts.arithmetic_type(x.dtype), direction) for direction in directions]
    for worker in workers:
        worker.begin(x, w_ih, w_hh, initial, results)
    start, stop, chunk = workers[0].first, workers[0].end, workers[0].chunk
    for number in ts.range(ts.cdiv(stop - start, chunk)):
        first = start + number * chunk
        end = ts.minimum(first + chunk, stop)
        from_inputs = [worker.multiply_inputs(number, first, end, exchange) for worker in workers]
        counts = [ts.var(0) for _ in workers]
        for iteration in ts.range(first, end):
            for worker, from_input, done in zip(workers, from_inputs, counts, strict=True):
                done += worker.take_step(iteration, from_input, done.get(), tape, exchange)
    for worker in workers:
        with worker.once():
            for state, final, width in zip(worker.states, results.states, worker.widths, strict=True):
                worker.store_rows(state, final, width)


class _Forward(Worker):
    def begin(
        self,
        x: ts.Tensor,
        w_ih: Matrices[ts.Tensor],
        w_hh: Matrices[ts.Tensor] | None,
        initial: Sequence[ts.Tensor | None],
        results: Results[ts.Tensor],
    ) -> None:
        self.x, self.results, self.depth = x, results, x.static_size(2)
        cell, tiling = self.cell, self.tiling
        self.chunk = ts.maximum(1, tiling.chunk_rows // self.group.count)  # iterations
        self.load_states(initial)
        self.inputs = self.scratch(tiling.input_rows, self.depth)
        self.fed = self.states[0] if self.extras.keep is None else self.scratch(tiling.capacity, cell.output)

        def product(which: int, matrix: Matrices[ts.Tensor], rows: ts.Tensor, depth: int) -> Product:
            return Product(
                matrix, self.direction, rows, depth, tiling.units, tiling.codings[which], tiling.strips[which]
            )

        self.input = product(0, w_ih, self.inputs, self.depth)
        self.hidden = None if w_hh is None else product(1, w_hh, self.fed, cell.output)
        self.from_input = ts.scratch(
            product_shape(tiling.input_rows, cell.gates, cell.hidden, tiling.units), self.dtype
        )
        # A cell that only wants the sums of its two products gets them in one scratch, which leaves more of the cache.
        self.sums = sum(cell.summed) == cell.gates and not self.replicated and tiling.capacity > 1
        shape = product_shape(tiling.capacity, cell.hidden_gates, cell.hidden, tiling.units)
        self.from_hidden = self.from_input if self.sums else ts.scratch(shape, self.dtype)

    def multiply_inputs(
        self, number: ts.Tile, first: ts.Tile, end: ts.Tile, exchange: Exchange[ts.Tensor]
    ) -> ts.Tensor:
        """Gathers the live rows of these iterations, so that padding is never read, and multiplies them all at once."""
        count = ts.var(0)
        for iteration in ts.range(first, end):
            step = self.step_at(iteration)
            for rows in self.each_row(0, self.group.live(step)):
                self.inputs[ts.span(count, 1, 1), : self.depth] = self.x[self.group.at(step, rows)]
                count += 1
        out = self.from_input if exchange.from_input is None else self.half_of(exchange.from_input, number)
        self.input.compute(count, partial(self.blocks_of, self.input), out)
        return out

    def take_step(
        self,
        iteration: ts.Tile,
        from_input: ts.Tensor,
        done: ts.Tile,
        tape: Tape[ts.Tensor] | None,
        exchange: Exchange[ts.Tensor],
    ) -> Count:
        """Gives the number of live rows. Their input gates follow the first `done` rows of `from_input`."""
        step = self.step_at(iteration)
        live = self.group.live(step)
        shared = exchange.from_hidden
        from_hidden = self.from_hidden if shared is None else self.half_of(shared, iteration)
        self.reset_states(step, live)
        if self.tiling.capacity > 1 or tape is not None:
            self.prefetch(iteration + self.ahead, self.results, tape if self.starts is None else None)
            for later, rows in self.worth_prefetching(iteration + self.chunk, self.depth):
                self.x.prefetch((*self.group.at(later, rows), whole(self.depth)))
        self.multiply_hidden(iteration, step, live, from_hidden, done if self.sums else None)
        if self.replicated:
            ts.barrier(axis=0)
        outgoing = None if exchange.state is None else self.half_of(exchange.state, iteration)
        for rows in self.each_row(0, live, self.tiling.tile_rows):
            for units in self.own_units():
                place = self.place(step, rows, units)
                own, in_chunk = place.columns(self.cell.hidden), ts.span(done + rows.start, rows.size, rows.valid)
                x_gates = self.input.gates(from_input, in_chunk, own)
                if self.sums:
                    u_gates = [ts.full(gate.shape, -0.0, self.dtype) for gate in x_gates]
                else:
                    u_gates = self.hidden.gates(from_hidden, rows, own) if self.hidden else []
                parts = [place.columns(width) for width in self.widths]
                old = [state[rows, part] for state, part in zip(self.states, parts, strict=True)]
                on_tape = None if self.starts is None else self.in_segment(iteration, rows)
                new = self.forward(place, x_gates, u_gates, old, self.operands(place), self.results, tape, on_tape)
                for state, part, value in zip(self.states, parts, new, strict=True):
                    state[rows, part] = value
                if outgoing is not None:
                    outgoing[rows, parts[0]] = new[0]
        self.clear_padding(step, live)
        if outgoing is not None:
            with ts.when(iteration + 1 < self.end):
                ts.barrier(axis=0)
                self.receive(outgoing, live)
        return live

    def multiply_hidden(
        self, iteration: ts.Tile, step: ts.Tile, live: Count, out: ts.Tensor, onto: ts.Tile | None
    ) -> None:
        if self.hidden is None:
            return
        if self.extras.keep is not None:
            for rows in self.each_row(0, live):
                own = rows, whole(self.cell.output)
                self.fed[own] = fed(self.states[0][own], self.keep(self.place(step, rows)))
        self.hidden.compute(live, partial(self.blocks_of, self.hidden, iteration), out, onto)

    def blocks_of(self, product: Product, iteration: ts.Tile | None = None) -> Iterator[ts.Tile]:
        for block in self.own_blocks(iteration):
            if self.tiling.streams:
                product.prefetch(block + 1 if iteration is None else block + 1 - 2 * (iteration & 1))
            yield block

    def clear_padding(self, step: ts.Tile, live: Count) -> None:
        if self.batch.lengths is not None and self.batch.offsets is None:
            for rows in self.each_row(live, self.group.count):
                for units in self.own_units():
                    for name, tensor in self.results.by_step(self.cell):
                        with self.once():
                            self.place(step, rows, units).put(tensor, self.cell.widths[name], 0)

    def receive(self, exchanged: ts.Tensor, live: Count) -> None:
        """In whole vectors, so that many cache lines cross between the cores at once."""
        for rows in self.each_row(0, live):
            own = rows, whole(self.cell.output)
            self.states[0][own] = exchanged[own]
