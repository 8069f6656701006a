"""The forward recurrence on a GPU, after the input's product."""

from __future__ import annotations

from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import Results
from tilestep.ops.recurrent.core.step import fed
from tilestep.ops.recurrent.core.tape import Tape
from tilestep.ops.recurrent.cuda.block import Block, Common, Iteration, prefetched
from tilestep.ops.recurrent.cuda.schedule import Tiling
from tilestep.runtime.kernel import kernel


@kernel(checked=False, flush_subnormals=True)
def recurrence(
    common: Common[ts.Tensor, ts.Tile],
    initial: Sequence[ts.Tensor | None],
    final: Sequence[ts.Tensor | None],
    gates: ts.Tensor,
    b_hh: ts.Tensor | None,
    results: Results[ts.Tensor],
    tape: Tape[ts.Tensor] | None,
    exchange: ts.Tensor | None,
    *,
    cell: SizedCell,
    tiling: Tiling,
    storage: ts.DType,
) -> None:
    """`gates` is [steps, batch, directions, gates, hidden], and `exchange` [2, directions, batch, output].

    With an exchange, each pass ends by handing over the next one's state, and the passes begin at -1. So any segment
    of them can be a launch.
    """
    block = _Forward(cell, tiling, common, storage, cell.hidden)
    block.begin(initial)
    units = block.home.columns(cell.hidden)
    biases = [] if b_hh is None else [b_hh[block.direction, gate, units] for gate in range(cell.hidden_gates)]
    assert common.batch.segment
    for iteration in ts.range(*common.batch.segment):
        now = block.at(iteration)
        # Asked for first, so that they arrive while the block waits.
        x = [gates[*now.own.step, block.direction, gate, units] for gate in range(cell.gates)]
        operands = block.operands(now.own)
        if exchange is None:
            block.reset_states(now)
            u = [block.fed().astype(storage) @ weights.T for (weights,) in block.weights]
        else:
            block.meet()
            u = block.multiply(now, exchange.at(iteration & 1, block.direction))
        u = [product + bias for product, bias in zip(u, biases, strict=True)] if biases else u
        new = block.forward(now.own, x, u, [state.get() for state in block.states], operands, results, tape)
        block.set_states([block.confined(now.own, value) for value in new])
        if exchange is not None:
            following = block.at(iteration + 1)
            block.reset_states(following)
            own = following.own.sequences, following.own.columns(cell.output)
            exchange[(iteration + 1) & 1, block.direction, *own] = block.fed()
    block.store_states(final)


class _Forward(Block):
    def begin(self, initial: Sequence[ts.Tensor | None]) -> None:
        self.load_states(initial)
        self.firsts = range(0, self.cell.hidden_gates, self.tiling.joined)  # the first gate of each product
        if self.tiling.on_chip:
            self.weights = [[self._weights(gate, k) for k in self.slices(self.cell.output)] for gate in self.firsts]

    def _weights(self, gate: int, part: ts.Span) -> ts.Tile:
        joined = self.tiling.joined
        gates = gate if joined == 1 else ts.span(gate, joined, joined)
        return self.w_hh[self.direction, gates, self.units, part].filled(0).reshape(-1, part.size)

    def fed(self) -> ts.Tile:
        return fed(self.states[0], self.keep(self.home))

    def multiply(self, now: Iteration, source: ts.Tensor) -> list[ts.Tile]:
        tiling, depth = self.tiling, self.cell.output
        totals = [ts.var(ts.zeros((tiling.rows, tiling.joined * tiling.units), self.dtype)) for _ in self.firsts]
        if tiling.on_chip:
            for number, left in enumerate(prefetched(source[now.group, k].filled(0) for k in self.slices(depth))):
                for weights, total in zip(self.weights, totals, strict=True):
                    total += left @ weights[number].T
        else:
            for inner in self.each_slice(depth):
                left = source[now.group, inner].filled(0)
                for gate, total in zip(self.firsts, totals, strict=True):
                    total += left @ self._weights(gate, inner).T
        u = [total[:, at : at + tiling.units] for total in totals for at in range(0, total.shape[1], tiling.units)]
        return self.regrouped(now, u, self.cell.hidden)
