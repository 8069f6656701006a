"""The reverse recurrence on a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import Results
from tilestep.ops.recurrent.core.step import Place, fed
from tilestep.ops.recurrent.core.tape import StepGradients, Tape
from tilestep.ops.recurrent.cuda.block import Block, Common, Iteration, prefetched
from tilestep.ops.recurrent.cuda.schedule import Tiling
from tilestep.runtime.kernel import kernel


@kernel(checked=False, flush_subnormals=True)
def reverse_recurrence(
    common: Common[ts.Tensor, ts.Tile],
    initial: Sequence[ts.Tensor | None],
    final: Sequence[ts.Tensor | None],
    tape: Tape[ts.Tensor],
    seeds: Results[ts.Tensor],
    out: StepGradients[ts.Tensor],
    *,
    cell: SizedCell,
    tiling: Tiling,
    storage: ts.DType,
) -> None:
    """The states' gradients go from `initial` to `final`. `out.params` and `out.sequence_inputs` are added to.

    With an exchange, each pass begins with the product of the one before, and the passes end at -1.
    """
    for total in out.params.values():
        total.static_size(-1)  # so that its rows share one address, and do not each take registers
    block = _Backward(cell, tiling, common, storage, cell.output)
    block.begin(initial, out)
    assert common.batch.segment
    first, end = common.batch.segment
    for iteration in ts.range(end - 1, first - 1, -1):
        now = block.at(iteration)
        # This need not wait for the other blocks; but on whole rows, it would take too many registers meanwhile.
        step = None if tiling.regroups else block.recompute(now.own, tape, seeds)
        if tiling.exchanges:
            later = block.at(iteration + 1)
            block.meet()
            block.finish(later, block.multiply(later))
        d_u, d_old = block.backward(now.own, step or block.recompute(now.own, tape, seeds), block.states, out)
        block.set_states(d_old)
        if not tiling.exchanges:
            pairs = zip(d_u, block.weights, strict=True)
            block.finish(now, [gate.astype(storage) @ weights for gate, (weights,) in pairs])
    block.store_states(final)


class _Backward(Block):
    def begin(self, initial: Sequence[ts.Tensor | None], out: StepGradients[ts.Tensor]) -> None:
        self.out, gates = out, range(self.cell.hidden_gates)
        self.load_states(initial)
        if self.tiling.on_chip:
            self.weights = [[self._weights(gate, part) for part in self.slices(self.cell.hidden)] for gate in gates]

    def _weights(self, gate: int, part: ts.Span) -> ts.Tile:
        return self.w_hh[self.direction, gate, part, self.units].filled(0)

    def add_to_parameter(self, name: str, rows: ts.Span, columns: ts.Span, piece: ts.Tile) -> None:
        """No two blocks add to the same place."""
        part = self.group * self.tiling.shares + self.share if self.tiling.regroups else self.group
        self.out.params[name].add_at((part, self.direction, rows, columns), piece)

    def add_to_sequence_input(self, name: str, place: Place, gradient: ts.Tile) -> None:
        own = self.direction, place.sequences, place.columns(self.cell.sequence_inputs[name])
        self.out.sequence_inputs[name].add_at(own, gradient)

    def multiply(self, now: Iteration) -> list[ts.Tile]:
        tiling, depth, place = self.tiling, self.cell.hidden, (*now.group_at, self.direction)
        sources = (self.out.u or self.out.x)[: self.cell.hidden_gates]
        total = ts.var(ts.zeros((tiling.rows, tiling.units), self.dtype))
        if tiling.on_chip:
            lefts = (source[*place, part].filled(0) for source in sources for part in self.slices(depth))
            for left, right in zip(prefetched(lefts), itertools.chain(*self.weights), strict=True):
                total += left @ right
        else:
            for gate, source in enumerate(sources):
                for inner in self.each_slice(depth):
                    total += source[*place, inner].filled(0) @ self._weights(gate, inner)
        return self.regrouped(now, [total.get()], self.cell.output)

    def finish(self, now: Iteration, products: list[ts.Tile]) -> None:
        """Takes the states' gradients back through the hidden product, and any reset before it."""
        if products:
            self.states[0] += self.confined(now.own, fed(sum(products[1:], products[0]), self.keep(now.own)))
        self.reset_states(now)
