"""The reverse recurrence on a GPU: each step recomputes the cell from the tape, and pulls gradients back through it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.language.derivatives import Gradient, pull_back
from tilestep.ops.recurrent.backward import Flows, Seeds
from tilestep.ops.recurrent.forward import Tape
from tilestep.ops.recurrent.gpu.block import Block, Shared, Turn, prefetched
from tilestep.ops.recurrent.gpu.schedule import Layout
from tilestep.ops.recurrent.worker import only_where
from tilestep.runtime.kernel import kernel


@kernel(checked=False, flush_subnormals=True)
def reverse_recurrence(
    shared: Shared,
    initial: tuple[ts.Tensor | None, ...],
    final: tuple[ts.Tensor | None, ...],
    tape: Tape,
    seeds: Seeds,
    flows: Flows,
    *,
    layout: Layout,
) -> None:
    """The states' gradients go from `initial` to `final`. `flows` is by step, with a tensor for each gate, and its
    `params` and `sequence_inputs` are added to.

    With an exchange, each pass begins with the product of the one before, and the passes end at -1.
    """
    block = _Backward(layout, shared, flows.x[0].dtype, layout.sizes.output)
    block.begin(initial, tape, seeds, flows)
    first, end = shared.rows.turns
    for turn in ts.range(end - 1, first - 1, -1):
        now = block.at(turn)
        # This need not wait for the other blocks; but on whole rows, it would take too many registers meanwhile.
        step = None if layout.regroups else block.recompute(now)
        if layout.exchanges:
            later = block.at(turn + 1)
            block.meet()
            block.finish(later, block.multiply(later))
        d_u = block.pull_through_cell(now, step or block.recompute(now))
        if not layout.exchanges:
            pairs = zip(d_u, block.weights, strict=True)
            block.finish(now, [gate.astype(block.storage) @ weights for gate, (weights,) in pairs])
    block.store_states(block.states, final)


class _Step(NamedTuple):
    x: list[ts.Tile]
    u: list[ts.Tile]
    old: list[ts.Tile]
    extras: dict[str, ts.Tile]
    new: list[ts.Tile]
    seeds: list[tuple[ts.Tile, ts.Tile]]  # each output, and its gradient
    taken: ts.Tile | None
    used: ts.Tile | None  # where the step's inputs count at all


class _Backward(Block):
    def begin(self, initial: tuple[ts.Tensor | None, ...], tape: Tape, seeds: Seeds, flows: Flows) -> None:
        self.tape, self.seeds, self.flows, gates = tape, seeds, flows, range(self.cell.hidden_gates)
        for total in flows.params.values():
            total.static_size(-1)  # so that its rows share one address, and do not each take registers
        self.states = [ts.var(self.of_sequences(*pair)) for pair in zip(initial, self.widths, strict=True)]
        if self.layout.on_chip:
            self.weights = [[self._weights(gate, part) for part in self.slices(self.sizes.hidden)] for gate in gates]

    def _weights(self, gate: int, part: Any) -> ts.Tile:
        return self.shared.w_hh[self.direction, gate, part, self.units].filled(0)

    def multiply(self, turn: Turn) -> list[ts.Tile]:
        layout, depth, place = self.layout, self.sizes.hidden, (*turn.group_at, self.direction)
        sources = (self.flows.u or self.flows.x)[: self.cell.hidden_gates]
        total = ts.var(ts.zeros((layout.rows, layout.units), self.dtype))
        if layout.on_chip:
            lefts = (source[*place, part].filled(0) for source in sources for part in self.slices(depth))
            for left, right in zip(prefetched(lefts), itertools.chain(*self.weights), strict=True):
                total += left @ right
        else:
            for gate, source in enumerate(sources):
                for inner in self.each_slice(depth):
                    total += source[*place, inner].filled(0) @ self._weights(gate, inner)
        return self.regrouped(turn, [total.get()], self.sizes.output)

    def finish(self, turn: Turn, products: list[ts.Tile]) -> None:
        """Takes the states' gradients back through the hidden product, and any reset before it."""
        if products:
            total = sum(products[1:], products[0])
            self.states[0] += self.only_in(turn, total if self.keep is None else total * self.keep)
        self.apply_reset(turn, self.states)

    def recompute(self, now: Turn) -> _Step:
        cell, tape, place, hidden = self.cell, self.tape, (*now.own_at, self.direction), self.columns("H")
        taken = self.taken(now)
        # What a skipped step was given may be NaN, which a gradient of zero would not cancel.
        used = taken.any(-1, keepdims=True) if taken is not None and self.traits.coupled else taken
        x = [only_where(used, tensor[*place, hidden], 0) for tensor in tape.x]
        u = [
            ts.full(x[0].shape, -0.0, self.dtype) if t is None else only_where(used, t[*place, hidden], 0)
            for t in tape.u
        ]
        old = [tensor[*place, self.columns(width)] for tensor, width in zip(tape.states, self.widths, strict=True)]
        extras = self.cell_extras(now)
        extras |= {name: only_where(used, extras[name], 0) for name in cell.step_inputs}
        new, exposed = cell.step(x, u, old, extras)
        named = exposed | dict(zip(cell.states, new, strict=True))
        outputs = [
            (name, t) for name, t in [(cell.states[0], self.seeds.y), *self.seeds.saved.items()] if t is not None
        ]
        seeds = [(named[name], tensor[*place, self.columns(self.traits.exposed[name])]) for name, tensor in outputs]
        return _Step(x, u, old, extras, new, seeds, taken, used)

    def pull_through_cell(self, now: Turn, step: _Step) -> list[ts.Tile]:
        """Gives the gradients of the hidden gates."""
        x, u, old, extras, new, seeds, taken, used = step
        flows, summed, place = self.flows, self.traits.summed, (*now.own_at, self.direction)
        seeds = [
            (value.astype(self.dtype), self.only_in(now, only_where(taken, seed.astype(self.dtype), 0)))
            for value, seed in [*zip(new, self.states, strict=True), *seeds]
        ]
        separate = [tile for tile, joint in zip(u, summed, strict=False) if not joint]
        inputs = [*x, *separate, *old, *extras.values()]
        matrices = [extras[name] for name, use in self.cell.parameter_uses(self.sizes).items() if use.products]
        gradients = iter(pull_back(seeds, inputs, matrices, [extras[name] for name in self.cell.params], used))

        def gradient_of(tile: ts.Tile) -> ts.Tile:
            return self.only_in(now, only_where(used, next(gradients).dense(tile), 0))

        d_x = [gradient_of(tile) for tile in x]
        d_u = [d_x[gate] if summed[gate] else gradient_of(tile) for gate, tile in enumerate(u)]
        for tensor, value in [*zip(flows.x, d_x, strict=True), *zip(flows.u or (), d_u, strict=False)]:
            tensor[*place, self.columns("H")] = value
        for state, tile in zip(self.states, old, strict=True):
            through = gradient_of(tile)
            state.set(through if taken is None else through + ts.where(taken, 0, state))
        for (name, tile), gradient in zip(extras.items(), gradients, strict=True):
            self._collect(now, name, tile, gradient, used)
        return d_u

    def _collect(self, now: Turn, name: str, tile: ts.Tile, gradient: Gradient, used: ts.Tile | None) -> None:
        """Keeps the gradient of one of the cell's extras, if it is wanted. No two blocks add to the same place."""
        cell, flows, place = self.cell, self.flows, (*now.own_at, self.direction)
        part = self.columns(
            cell.params[name][-1] if name in cell.params else (cell.step_inputs | cell.sequence_inputs)[name]
        )
        if name in flows.step_inputs:
            flows.step_inputs[name][*place, part] = only_where(used, gradient.dense(tile), 0)
        if name in flows.sequence_inputs:
            own = self.direction, now.own, part
            flows.sequence_inputs[name].add_at(own, only_where(used, gradient.dense(tile), 0))
        if name in flows.params:
            slot = self.group * self.layout.shares + self.share if self.layout.regroups else self.group
            for start, piece in gradient.parts():
                (top, left), (height, width) = (0, *start)[-2:], (1, *piece.shape)[-2:]
                columns = ts.span(part.start + left, width, part.valid - left)
                flows.params[name].add_at((slot, self.direction, ts.span(top, height, height), columns), piece)
        if name in flows.outers:
            for tensors, factors in zip(flows.outers[name], gradient.outers, strict=True):
                for tensor, factor in zip(tensors, factors, strict=True):
                    tensor[*place, ts.span(0, factor.shape[1], factor.shape[1])] = only_where(used, factor, 0)
