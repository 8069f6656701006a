"""The kernels of one direction of a layer on an NPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Batch, Extras, Results
from tilestep.ops.recurrent.core.step import Place, Step, after_reset, fed
from tilestep.runtime.kernel import kernel

BLOCK = 128  # along each axis of a product's tile


class Tiling(NamedTuple):
    rows: int
    units: int  # all of them, if the cell couples them
    direction: int
    reverse: bool


class Work(NamedTuple, Generic[A]):
    """Temporaries, by which the cube and vector cores talk."""

    x: A  # [steps, batch, gates, hidden]: the input product
    u: A  # [batch, hidden gates, hidden]: one step's hidden product
    fed: A  # [2, batch, output]: what enters it, on even and odd steps, in the weights' type
    states: Sequence[A]  # each [batch, width], in float32


def fitted(size: int, most: int) -> int:
    return max(1, min(size, most))


def _times_transposed(a: ts.Tensor, rows: ts.Span, b: ts.Tensor, columns: ts.Span, depth: int) -> ts.Tile:
    total = ts.var(ts.zeros((rows.size, columns.size)))
    for start in ts.range(0, b.shape[1], depth):
        inner = ts.span(start, depth)
        total += a[rows, inner] @ b[columns, inner].T
    return total.get()


@kernel(checked=False)
def input_product(x: ts.Tensor, w_ih: ts.Tensor, out: ts.Tensor, *, tile: tuple[int, int, int]) -> None:
    rows, columns = ts.span(ts.worker(1) * tile[0], tile[0]), ts.span(ts.worker(0) * tile[1], tile[1])
    out[ts.worker(2), rows, columns] = _times_transposed(x.at(ts.worker(2)), rows, w_ih, columns, tile[2])


@kernel(checked=False, elastic=True)
def recurrence(
    batch: Batch[ts.Tensor, ts.Tile],
    w_hh: ts.Tensor | None,
    b_ih: ts.Tensor | None,
    b_hh: ts.Tensor | None,
    params: dict[str, ts.Tensor],
    initial: Sequence[ts.Tensor | None],
    results: Results[ts.Tensor],
    extras: Extras[ts.Tensor],
    work: Work[ts.Tensor],
    *,
    cell: SizedCell,
    tiling: Tiling,
) -> None:
    """The grid is (shares of the hidden units, groups of sequences). The weights have a leading axis of gates."""
    share = _Share(cell, params, extras, ts.float32)
    share.begin(tiling, batch, work)
    share.copy_states([state and state.at(tiling.direction) for state in initial], work.states)
    for iteration in ts.range(batch.steps):
        step = batch.steps - 1 - iteration if tiling.reverse else iteration
        if w_hh is not None:
            # With two copies, a share that runs ahead cannot overwrite what another is still multiplying.
            source = work.fed.at(iteration & 1)
            share.feed(step, source)
            ts.barrier(axis=0)
            share.multiply(source, w_hh)
        share.apply_cell(step, b_ih, b_hh, results)
    share.copy_states(work.states, [state and state.at(tiling.direction) for state in results.states])


class _Share(Step):
    def begin(self, tiling: Tiling, batch: Batch[ts.Tensor, ts.Tile], work: Work[ts.Tensor]) -> None:
        self.tiling, self.batch, self.work = tiling, batch, work
        self.group = ts.span(ts.worker(1) * tiling.rows, tiling.rows)

    def blocks(self, units: int) -> Iterator[ts.Span]:
        """This share's hidden units, in tiles."""
        count = ts.cdiv(self.cell.hidden, units)
        for block in ts.range(count * ts.worker(0) // ts.workers(0), count * (ts.worker(0) + 1) // ts.workers(0)):
            yield ts.span(block * units, units)

    def own_units(self) -> Iterator[ts.Span | None]:
        return iter([None]) if self.cell.coupled else self.blocks(self.tiling.units)

    def place(self, step: ts.Tile, units: ts.Span | None) -> Place:
        batch, group, direction = self.batch, self.group, self.tiling.direction
        if batch.offsets is None:
            live = None if batch.lengths is None else batch.lengths[group, None] > step
            return Place((step, group), group, direction, units, live)
        first = batch.offsets[step] + group.start
        count = batch.offsets[step + 1] - first
        return Place((0, ts.span(first, group.size, count)), ts.span(group.start, group.size, count), direction, units)

    def copy_states(self, sources: Sequence[ts.Tensor | None], targets: Sequence[ts.Tensor | None]) -> None:
        for units in self.own_units():
            for source, target, width in zip(sources, targets, self.widths, strict=True):
                own = self.group, units or ts.span(0, width, width)
                if target is not None:
                    target[own] = 0 if source is None else source[own]

    def old_states(self, place: Place) -> list[ts.Tile]:
        pairs = zip(self.work.states, self.widths, strict=True)
        return after_reset(self.resets(place), [state[self.group, place.columns(width)] for state, width in pairs])

    def feed(self, step: ts.Tile, target: ts.Tensor) -> None:
        for units in self.own_units():
            place = self.place(step, units)
            h = fed(self.old_states(place)[0], self.keep(place._replace(sequences=self.group)))
            # The product takes the whole group, also packed rows that have ended.
            narrowed = self.batch.offsets is not None and self.extras.reset is not None
            target[self.group, place.columns(self.cell.output)] = h.filled(0) if narrowed else h

    def multiply(self, source: ts.Tensor, w_hh: ts.Tensor) -> None:
        depth = fitted(self.cell.output, 2 * BLOCK)
        for units in self.blocks(min(self.tiling.units, BLOCK)):
            for gate in ts.range(self.cell.hidden_gates):
                self.work.u[self.group, gate, units] = _times_transposed(
                    source, self.group, w_hh.at(gate), units, depth
                )

    def apply_cell(
        self, step: ts.Tile, b_ih: ts.Tensor | None, b_hh: ts.Tensor | None, results: Results[ts.Tensor]
    ) -> None:
        cell, work = self.cell, self.work
        for units in self.own_units():
            place = self.place(step, units)
            own = place.columns(cell.hidden)
            x = [_biased(work.x[*place.step, gate, own], b_ih, gate, own) for gate in range(cell.gates)]
            u = [_biased(work.u[self.group, gate, own], b_hh, gate, own) for gate in range(cell.hidden_gates)]
            new = self.forward(place, x, u, self.old_states(place), self.operands(place), results)
            for state, value, width in zip(work.states, new, self.widths, strict=True):
                state[place.sequences, place.columns(width)] = value


def _biased(product: ts.Tile, bias: ts.Tensor | None, gate: int, units: ts.Span) -> ts.Tile:
    return product if bias is None else product + bias[gate, units].astype(ts.float32)
