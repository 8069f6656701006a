"""One step of a recurrence, forward and backward: reset, keep, the cell, the mask, saved values and the tape.

A target's schedule says which rows and units to take when, holds the states, and does the two main products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Extras, Results
from tilestep.ops.recurrent.core.tape import StepGradients, Tape

Index = int | ts.Tile | ts.Span
Where = Callable[[Any, Any, Any], Any]


def only_where(taken: Any, value: A, otherwise: Any, where: Where = ts.where) -> A:
    """None stands for everywhere."""
    return value if taken is None else where(taken, value, otherwise)


def both(a: Any, b: Any) -> Any:
    """None stands for everywhere."""
    return a if b is None else b if a is None else a & b


def after_reset(reset: Any, states: Sequence[A], where: Where = ts.where) -> list[A]:
    """No gradient crosses a reset, so this is also its backward pass."""
    return [state if reset is None else where(reset, 0, state) for state in states]


def fed(h: Any, keep: Any) -> Any:
    """What enters the hidden product. It is linear, so this is also its backward pass."""
    return h if keep is None else h * keep


def settled(
    cell: SizedCell, named: Mapping[str, A], old: Sequence[A], taken: Any, names: Iterable[str], where: Where = ts.where
) -> tuple[list[A], dict[str, A]]:
    """A step that is not taken keeps the states, and gives zeros for the values in `names`."""
    states = [only_where(taken, named[name], before, where) for name, before in zip(cell.states, old, strict=True)]
    return states, {name: only_where(taken, named[name], 0, where) for name in names}


class Place(NamedTuple):
    """The rows and hidden units of one application of the cell."""

    step: tuple[Index, Index]  # an index into [steps, batch, ...]
    sequences: Index  # and into [batch, ...]
    direction: int | ts.Tile
    units: ts.Span | None  # None if the cell is coupled, and takes all
    live: ts.Tile | None = None  # those rows whose sequence has not ended, if any may have
    own_rows: ts.Span | None = None  # where they stand in the worker's scratch, if it has any

    def columns(self, width: int) -> ts.Span:
        """Of an axis of a tile of the cell."""
        return self.units or ts.span(0, width, width)

    def of(self, tensor: ts.Tensor, width: int, step: tuple[Index, Index] | None = None) -> ts.Tile:
        """From [steps, batch, directions, width]."""
        return tensor[*(step or self.step), self.direction, self.columns(width)]

    def put(self, tensor: ts.Tensor, width: int, tile: ts.Tile | int, step: tuple[Index, Index] | None = None) -> None:
        tensor[*(step or self.step), self.direction, self.columns(width)] = tile


class Operands(NamedTuple):
    """What a step reads besides its gates and states."""

    extras: dict[str, ts.Tile]
    taken: ts.Tile | None


class Recomputed(NamedTuple):
    x: list[ts.Tile]
    u: list[ts.Tile]
    old: list[ts.Tile]
    extras: dict[str, ts.Tile]
    new: list[ts.Tile]
    seeds: list[tuple[ts.Tile, ts.Tile]]  # each output, and its gradient
    taken: ts.Tile | None
    used: ts.Tile | None  # where the step's inputs count at all


class Step:
    """Inside a kernel. Each target's worker derives from it."""

    def __init__(
        self, cell: SizedCell, params: Mapping[str, ts.Tensor], extras: Extras[ts.Tensor], dtype: ts.DType
    ) -> None:
        """`params` have a leading axis of directions, and `dtype` is that of the arithmetic."""
        self.cell, self.params, self.extras, self.dtype = cell, params, extras, dtype
        self.widths = list(cell.states.values())
        self.hoisted: dict[str, ts.Tile] = {}
        """Those of the cell's extras that the schedule has loaded ahead of its loops."""

    def once(self) -> AbstractContextManager[None]:
        """Surrounds stores of results, for a schedule in which several workers apply the cell to the same place."""
        return nullcontext()

    def confined(self, place: Place, tile: ts.Tile) -> ts.Tile:
        """`tile`, for a schedule whose states have rows outside the place: valid only inside it."""
        return tile

    def add_to_parameter(self, name: str, rows: ts.Span, columns: ts.Span, piece: ts.Tile) -> None:
        raise NotImplementedError

    def add_to_sequence_input(self, name: str, place: Place, gradient: ts.Tile) -> None:
        raise NotImplementedError

    def load_extra(self, name: str, place: Place) -> ts.Tile:
        columns = place.columns(self.cell.extra_widths[name])
        if name in self.params:
            rows = [ts.span(0, size, size) for size in self.cell.params[name][:-1]]
            return self.params[name][place.direction, *rows, columns]
        if name in self.cell.step_inputs:
            return self.extras.step_inputs[name][*place.step, columns]
        return self.extras.sequence_inputs[name][place.sequences, columns]

    def operands(self, place: Place) -> Operands:
        tiles = {k: self.hoisted[k] if k in self.hoisted else self.load_extra(k, place) for k in self.cell.extra_widths}
        mask, taken = self.extras.mask, place.live
        if mask is not None:
            columns = ts.span(0, 1, 1) if mask.static_size(2) == 1 else place.columns(self.cell.hidden)
            taken = both(taken, mask[*place.step, columns].astype(ts.bool_))
        return Operands({name: tile.astype(self.dtype) for name, tile in tiles.items()}, taken)

    def resets(self, place: Place) -> ts.Tile | None:
        """The rows whose states are zeroed before the step."""
        reset = self.extras.reset
        return None if reset is None else both(place.live, reset[*place.step, None].astype(ts.bool_))

    def keep(self, place: Place) -> ts.Tile | None:
        keep = self.extras.keep
        return None if keep is None else keep[place.direction, place.sequences, place.columns(self.cell.output)]

    def forward(
        self,
        place: Place,
        x: Sequence[ts.Tile],
        u: Sequence[ts.Tile],
        old: Sequence[ts.Tile],
        operands: Operands,
        results: Results[ts.Tensor],
        tape: Tape[ts.Tensor] | None = None,
        on_tape: tuple[Index, Index] | None = None,
    ) -> list[ts.Tile]:
        """Applies the cell to states that have been reset, stores the step's results, and gives the next states."""
        cell, outputs = self.cell, results.by_step(self.cell)
        if tape is not None:  # first, so that the gates need not stay in registers
            with self.once():
                sums = [a + b if summed else a for a, b, summed in zip(x, u, cell.summed, strict=False)]
                gates = [(tile, cell.hidden) for tile in (*sums, *x[len(u) :], *u)]
                values = [*gates, *zip(old, self.widths, strict=True), (fed(old[0], self.keep(place)), cell.output)]
                for tensor, (tile, width) in zip((*tape.x, *tape.u, *tape.states, tape.fed), values, strict=True):
                    if tensor is not None:
                        place.put(tensor, width, only_where(place.live, tile, 0), on_tape)
        named = cell.apply(x, u, old, operands.extras)
        states, shown = settled(cell, named, old, operands.taken, [name for name, _ in outputs])
        with self.once():
            for name, tensor in outputs:
                place.put(tensor, cell.widths[name], shown[name])
        return states

    def recompute(
        self,
        place: Place,
        tape: Tape[ts.Tensor],
        seeds: Results[ts.Tensor],
        on_tape: tuple[Index, Index] | None = None,
    ) -> Recomputed:
        """The first half of `backward`, which needs nothing from later steps."""
        cell, (extras, taken) = self.cell, self.operands(place)
        # What a skipped step was given may be NaN, which a gradient of zero would not cancel.
        used = taken.any(-1, keepdims=True) if taken is not None and cell.coupled else taken

        def gate(tensor: ts.Tensor) -> ts.Tile:
            return only_where(used, place.of(tensor, cell.hidden, on_tape), 0)

        x = [gate(tensor) for tensor in tape.x]
        u = [ts.full(x[0].shape, -0.0, self.dtype) if tensor is None else gate(tensor) for tensor in tape.u]
        old = [place.of(tensor, width, on_tape) for tensor, width in zip(tape.states, self.widths, strict=True)]
        extras |= {name: only_where(used, extras[name], 0) for name in cell.step_inputs}
        named = cell.apply(x, u, old, extras)
        outputs = [(named[name], place.of(tensor, cell.widths[name])) for name, tensor in seeds.by_step(cell)]
        return Recomputed(x, u, old, extras, [named[name] for name in cell.states], outputs, taken, used)

    def backward(
        self,
        place: Place,
        step: Recomputed,
        carried: Sequence[ts.Tile],
        out: StepGradients[ts.Tensor],
        in_out: tuple[Index, Index] | None = None,
    ) -> tuple[list[ts.Tile], list[ts.Tile]]:
        """Pulls the `carried` gradients of the new states back through the cell, and stores what `out` holds.

        Gives the gradients of the hidden gates, and of the old states but for their share of the hidden product.
        """
        cell, taken, used = self.cell, step.taken, step.used
        seeds = [
            (value.astype(self.dtype), self.confined(place, only_where(taken, seed.astype(self.dtype), 0)))
            for value, seed in [*zip(step.new, carried, strict=True), *step.seeds]
        ]
        separate = [tile for tile, summed in zip(step.u, cell.summed, strict=True) if not summed]
        inputs = [*step.x, *separate, *step.old, *step.extras.values()]
        matrices = [step.extras[name] for name, use in cell.parameter_uses.items() if use.products]
        gradients = iter(ts.gradients(seeds, inputs, matrices, [step.extras[name] for name in cell.params], used))

        def dense(gradient: ts.Gradient, tile: ts.Tile) -> ts.Tile:
            return self.confined(place, only_where(used, gradient.dense(tile), 0))

        d_x = [dense(next(gradients), tile) for tile in step.x]
        d_u = [d_x[gate] if cell.summed[gate] else dense(next(gradients), tile) for gate, tile in enumerate(step.u)]
        d_old = [dense(next(gradients), tile) for tile in step.old]
        if taken is not None:
            d_old = [own + ts.where(taken, 0, passed) for own, passed in zip(d_old, carried, strict=True)]
        with self.once():
            for tensor, tile in [*zip(out.x, d_x, strict=True), *zip(out.u or (), d_u, strict=False)]:
                place.put(tensor, cell.hidden, tile, in_out)
        for (name, tile), gradient in zip(step.extras.items(), gradients, strict=True):
            width = cell.extra_widths[name]
            if name in out.step_inputs:
                own = dense(gradient, tile)
                with self.once():
                    place.put(out.step_inputs[name], width, own)
            if name in out.sequence_inputs:
                self.add_to_sequence_input(name, place, dense(gradient, tile))
            if name in out.params:
                self._add_pieces(name, place.columns(width), gradient)
            for tensors, factors in zip(out.outers.get(name, ()), gradient.outers, strict=False):
                with self.once():
                    for tensor, factor in zip(tensors, factors, strict=True):
                        place.put(tensor, factor.shape[1], only_where(used, factor, 0), in_out)
        return d_u, d_old

    def _add_pieces(self, name: str, columns: ts.Span, gradient: ts.Gradient) -> None:
        assert columns.valid is not None
        for start, piece in gradient.parts():
            (top, left), (height, width) = (0, *start)[-2:], (1, *piece.shape)[-2:]
            own = ts.span(columns.start + left, width, columns.valid - left)
            self.add_to_parameter(name, ts.span(top, height, height), own, piece)
