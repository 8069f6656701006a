"""The reverse recurrence, for any cell: each step recomputes it from the tape, and pulls gradients back through it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import Results
from tilestep.ops.recurrent.core.step import Place, fed
from tilestep.ops.recurrent.core.tape import StepGradients, Tape
from tilestep.ops.recurrent.cpu.quantization import encode_row
from tilestep.ops.recurrent.cpu.schedule import Tiling
from tilestep.ops.recurrent.cpu.worker import Common, Count, Worker, whole
from tilestep.runtime.kernel import kernel


@kernel(checked=False, flush_subnormals=True, elastic=True)
def reverse_recurrence(
    common: Common[ts.Tensor, ts.Tile],
    w_hh: ts.Tensor | None,
    tape: Tape[ts.Tensor],
    seeds: Results[ts.Tensor],
    out: StepGradients[ts.Tensor],
    d_hidden: ts.Tensor,
    before: Sequence[ts.Tensor],
    exchange: ts.Tensor | None,
    *,
    cell: SizedCell,
    tiling: Tiling,
    recomputed_tape: bool,
) -> None:
    """One segment, after which `before` has the gradients of the states as they stood before it.

    `w_hh` is [directions, panels, gates * hidden, width]: its columns, cut into panels, and perhaps coded.
    `d_hidden` is the hidden gates of `out`, side by side. Replicas of a cell pass each other their shares of the
    product through `exchange`.
    """
    if w_hh is not None:  # each new static size restarts the trace, so ask early
        w_hh.static_size(2), w_hh.static_size(3)
    worker = _Backward(cell, tiling, common, out.x[0].dtype, ts.worker(1))
    worker.begin(seeds, out)
    for iteration in ts.range(worker.end - 1, worker.first - 1, -1):
        step = worker.step_at(iteration)
        live = worker.group.live(step)
        for rows in worker.each_row(0, live, tiling.tile_rows):
            for units in worker.own_units():
                place = worker.place(step, rows, units)
                in_segment = worker.in_segment(iteration, rows)
                recomputed = worker.recompute(place, tape, seeds, in_segment if recomputed_tape else None)
                parts = [place.columns(width) for width in worker.widths]
                carried = [state[rows, part] for state, part in zip(worker.states, parts, strict=True)]
                _, d_old = worker.backward(place, recomputed, carried, out, in_segment)
                for state, part, value in zip(worker.states, parts, d_old, strict=True):
                    state[rows, part] = value
        if w_hh is not None and tiling.shared:
            ts.barrier(axis=0)
        worker.prefetch(iteration - 1 - worker.ahead, seeds, None if recomputed_tape else tape)
        worker.prefetch_gradients(iteration - 1 - worker.ahead)
        if w_hh is not None:
            shared = None if exchange is None else worker.half_of(exchange, iteration)
            worker.pull_through_product(d_hidden, w_hh, iteration, live, shared)
            if shared is not None:
                ts.barrier(axis=0)
                worker.add_products(shared, live)
        worker.reset_states(step, live)
    with worker.once():
        worker.store_totals(before)


class _Backward(Worker):
    def begin(self, seeds: Results[ts.Tensor], out: StepGradients[ts.Tensor]) -> None:
        cell, capacity, self.out = self.cell, self.tiling.capacity, out
        self.load_states(seeds.states)
        self.totals = {
            name: self.scratch(math.prod(cell.params[name][:-1]), cell.extra_widths[name], partial.dtype)
            for name, partial in out.params.items()
        }
        self.totals |= {name: self.scratch(capacity, cell.sequence_inputs[name]) for name in out.sequence_inputs}
        for total in self.totals.values():
            for row in ts.range(total.shape[0]):
                total[row, :] = 0

    def add_to_parameter(self, name: str, rows: ts.Span, columns: ts.Span, piece: ts.Tile) -> None:
        self.totals[name][rows, columns] += piece

    def add_to_sequence_input(self, name: str, place: Place, gradient: ts.Tile) -> None:
        self.totals[name][place.own_rows, place.columns(self.cell.sequence_inputs[name])] += gradient

    def prefetch_gradients(self, iteration: ts.Tile) -> None:
        """The last segment's products may have taken their place to another core's cache."""
        for _, rows in self.worth_prefetching(iteration, self.cell.gates * self.cell.hidden):
            for gates in filter(None, (self.out.x, self.out.u)):
                self.prefetch_own(gates[0], self.in_segment(iteration, rows), len(gates) * self.cell.hidden)

    def pull_through_product(
        self, d_hidden: ts.Tensor, w_hh: ts.Tensor, iteration: ts.Tile, live: Count, out: ts.Tensor | None
    ) -> None:
        """Adds it to the gradient of the first state, unless there is an `out`."""
        depth, coding = self.cell.hidden_gates * self.cell.hidden, self.tiling.codings[1]
        rows, gates = ts.span(0, self.tiling.capacity, live), d_hidden.at(0)
        _, in_segment = self.in_segment(iteration, rows)
        if coding:
            words = self.scratch(self.tiling.capacity, coding.words(depth), ts.int32)
            for row in ts.range(live):
                encode_row(coding, gates.at(in_segment.start + row, self.direction), depth, words.at(row))
        for number, part in self.own_panels(self.cell.output, iteration):
            panel = w_hh[self.direction, number, :, : part.size]
            if coding:
                product = ts.dot_packed(words[rows, : coding.words(depth)], panel, *coding)
            else:
                product = gates[in_segment, self.direction, :depth] @ panel
            product = fed(product, self.keep(Place((0, 0), self.group.sequences(rows), self.direction, part)))
            if out is None:
                self.states[0][rows, part] += product
            else:
                out[rows, part] = product

    def add_products(self, exchanged: ts.Tensor, live: Count) -> None:
        for rows in self.each_row(0, live):
            own = rows, whole(self.cell.output)
            self.states[0][own] += exchanged[own]

    def store_totals(self, before: Sequence[ts.Tensor]) -> None:
        for state, target, width in zip(self.states, before, self.widths, strict=True):
            self.store_rows(state, target, width)
        for name, target in self.out.sequence_inputs.items():
            self.store_rows(self.totals[name], target, self.cell.sequence_inputs[name])
        for name, target in self.out.params.items():
            for units in self.own_units():
                part = units or whole(self.cell.extra_widths[name])
                for row in ts.range(self.totals[name].shape[0]):
                    target[ts.worker(2), self.direction, row, part] = self.totals[name][row, part]
