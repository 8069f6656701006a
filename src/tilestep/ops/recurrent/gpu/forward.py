"""The forward recurrence on a GPU, after the input's product."""

from __future__ import annotations

from typing import Any

import tilestep.language as ts
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.gpu.block import Block, Shared, Turn, prefetched
from tilestep.ops.recurrent.gpu.schedule import Layout
from tilestep.ops.recurrent.worker import only_where
from tilestep.runtime.kernel import kernel


@kernel(checked=False, flush_subnormals=True)
def recurrence(
    shared: Shared,
    initial: tuple[ts.Tensor | None, ...],
    final: tuple[ts.Tensor, ...],
    gates: ts.Tensor,
    b_hh: ts.Tensor | None,
    results: Results,
    exchange: ts.Tensor | None,
    *,
    layout: Layout,
) -> None:
    """`gates` is [steps, batch, directions, gates, hidden], and `exchange` [2, directions, batch, output].

    With an exchange, each pass ends by handing over the next one's state, and the passes begin at -1. So any stretch
    of them can be a launch.
    """
    block = _Forward(layout, shared, results.y.dtype, layout.sizes.hidden)
    block.begin(initial, b_hh)
    for turn in ts.range(*shared.rows.turns):
        now = block.at(turn)
        # Asked for first, so that they arrive while the block waits.
        x = [gates[*now.own_at, block.direction, gate, block.columns("H")] for gate in range(layout.cell.gates)]
        extras, taken = block.cell_extras(now), block.taken(now)
        if exchange is None:
            block.apply_reset(now, block.states)
            u = [block.fed().astype(block.storage) @ weights.T for (weights,) in block.weights]
        else:
            block.meet()
            u = block.multiply(now, exchange.at(turn & 1, block.direction))
        block.apply_cell(now, x, u, extras, taken, results)
        if exchange is not None:
            following = block.at(turn + 1)
            block.apply_reset(following, block.states)
            exchange[(turn + 1) & 1, block.direction, following.own, block.columns("P")] = block.fed()
    block.store_states(block.states, final)


class _Forward(Block):
    def begin(self, initial: tuple[ts.Tensor | None, ...], b_hh: ts.Tensor | None) -> None:
        gates = range(self.cell.hidden_gates)
        self.firsts = gates[:: self.layout.joined]  # the first gate of each product
        self.states = [ts.var(self.of_sequences(*pair)) for pair in zip(initial, self.widths, strict=True)]
        self.biases = [] if b_hh is None else [b_hh[self.direction, gate, self.columns("H")] for gate in gates]
        if self.layout.on_chip:
            self.weights = [[self._weights(gate, k) for k in self.slices(self.sizes.output)] for gate in self.firsts]

    def _weights(self, gate: int, part: Any) -> ts.Tile:
        joined = self.layout.joined
        gates = gate if joined == 1 else ts.span(gate, joined, joined)
        return self.shared.w_hh[self.direction, gates, self.units, part].filled(0).reshape(-1, part.size)

    def fed(self) -> ts.Tile:
        return self.states[0] if self.keep is None else self.states[0] * self.keep

    def multiply(self, now: Turn, source: ts.Tensor) -> list[ts.Tile]:
        layout, depth = self.layout, self.sizes.output
        totals = [ts.var(ts.zeros((layout.rows, layout.joined * layout.units), self.dtype)) for _ in self.firsts]
        if layout.on_chip:
            for number, left in enumerate(prefetched(source[now.group, k].filled(0) for k in self.slices(depth))):
                for weights, total in zip(self.weights, totals, strict=True):
                    total += left @ weights[number].T
        else:
            for inner in self.each_slice(depth):
                left = source[now.group, inner].filled(0)
                for gate, total in zip(self.firsts, totals, strict=True):
                    total += left @ self._weights(gate, inner).T
        u = [total[:, at : at + layout.units] for total in totals for at in range(0, total.shape[1], layout.units)]
        return self.regrouped(now, u, self.sizes.hidden)

    def apply_cell(
        self,
        now: Turn,
        x: list[ts.Tile],
        u: list[ts.Tile],
        extras: dict[str, ts.Tile],
        taken: ts.Tile | None,
        results: Results,
    ) -> None:
        cell, place, old = self.cell, (*now.own_at, self.direction), [state.get() for state in self.states]
        u = [product + bias for product, bias in zip(u, self.biases, strict=True)] if self.biases else u
        new, exposed = cell.step(x, u, old, extras)
        if tape := results.tape:
            values = [a + u[gate] if self.traits.summed[gate] else a for gate, a in enumerate(x)] + u + old
            widths = [self.sizes.hidden] * len(x + u) + self.widths + [self.sizes.output]
            tensors = (*tape.x, *tape.u, *tape.states, tape.fed)
            for tensor, value, width in zip(tensors, [*values, self.fed()], widths, strict=True):
                if tensor is not None:
                    tensor[*place, self.columns(width)] = only_where(now.live, value, 0)
        named = exposed | dict(zip(cell.states, new, strict=True))
        for name, tensor in [(cell.states[0], results.y), *(results.saved or {}).items()]:
            tensor[*place, self.columns(self.traits.exposed[name])] = only_where(taken, named[name], 0)
        for state, value in zip(self.states, new, strict=True):
            state.set(self.only_in(now, only_where(taken, value, state)))
