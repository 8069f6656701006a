"""Adds a layer's forward and backward passes to a program for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.copying import add_copy, add_sum
from tilestep.ops.gpu_products import add_column_sums, add_offsets, add_product, tile_size
from tilestep.ops.recurrent.core.layer import ALL, Batch, Direction, Gradients, Layer, check_length
from tilestep.ops.recurrent.core.step import both
from tilestep.ops.recurrent.core.tape import StepGradients, Tape, joined, new_step_gradients, side, tape_parts
from tilestep.ops.recurrent.core.weights import FrozenWeights
from tilestep.ops.recurrent.cuda.backward import reverse_recurrence
from tilestep.ops.recurrent.cuda.block import Common
from tilestep.ops.recurrent.cuda.forward import recurrence
from tilestep.ops.recurrent.cuda.schedule import Choice
from tilestep.runtime.cuda import CudaProgram
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer

_COPIED = 2048  # elements, by one block at a time
_CHECKED_AT_ONCE = 256


def add_batch(
    program: CudaProgram, steps: int, size: int, lengths: Buffer | None, batch_sizes: Buffer | None, rows: int
) -> Batch[Buffer, int]:
    """Each sequence keeps its place."""
    if batch_sizes is not None:
        offsets = add_offsets(program, batch_sizes, rows, "batch_sizes must add up to the number of rows of x")
        return Batch(steps, size, offsets=offsets)
    if lengths is not None:
        program.launch(_check_lengths, ts.cdiv(size, _CHECKED_AT_ONCE), lengths, steps)
    return Batch(steps, size, lengths)


@kernel(checked=False)
def _check_lengths(lengths: ts.Tensor, steps: ts.Tile) -> None:
    check_length(lengths[ts.span(ts.worker() * _CHECKED_AT_ONCE, _CHECKED_AT_ONCE)].astype(ts.int64), steps)


def add_forward(program: CudaProgram, layers: Sequence[Layer], recompute: bool, frozen: FrozenWeights | None) -> None:
    for layer in layers:
        if layer.batch.size and layer.batch.steps:
            _Pass(program, layer, backward=False).add_forward()
            continue
        for given, final in zip(layer.initial, layer.results.states, strict=True):
            if final:
                add_copy(program, given, final)


def add_backward(program: CudaProgram, layer: Layer, wanted: Gradients, recompute: bool) -> None:
    _Pass(program, layer, backward=True).add_backward(wanted)


def _matrix(buffer: Buffer) -> Buffer | None:
    """[steps, batch, width] as [rows, width], if its strides allow."""
    (steps, batch, width), (outer, inner, last) = buffer.shape, buffer.strides
    if steps > 1 and batch > 1 and outer != batch * inner:
        return None
    return buffer._replace(shape=(steps * batch, width), strides=(inner if batch > 1 else outer, last))


def _rows_of(buffer: Buffer, direction: int) -> Buffer:
    """One direction of a [steps, batch, directions, width] that this file laid out, as a matrix."""
    matrix = _matrix(side(buffer, direction))
    assert matrix
    return matrix


class _Pass:
    def __init__(self, program: CudaProgram, layer: Layer, backward: bool) -> None:
        self.program, self.layer, self.cell, self.backward = program, layer, layer.cell, backward
        self.storage = layer.x.dtype
        self.schedule = Choice(
            program.gpu, layer.cell, self.storage, layer.batch.size, layer.directions, backward
        ).best()
        program.note(f"{layer.cell}{', backward' * backward}. {self.schedule.why}")

    def _by_step(self, width: int, dtype: ts.DType) -> Buffer:
        return self.program.temporary((*self.layer.x.shape[:2], self.layer.directions, width), dtype)

    def _stacked(self, parts: Sequence[Buffer]) -> Buffer:
        if len(parts) == 1:
            return parts[0].view(None)
        whole = self.program.temporary((len(parts), *parts[0].shape), parts[0].dtype)
        for d, part in enumerate(parts):
            add_copy(self.program, part, whole.view(d))
        return whole

    def _by_gate(self, parts: Sequence[Buffer | None]) -> Buffer | None:
        given = [part for part in parts if part]
        return self._stacked(given).split(1, self.cell.hidden_gates, self.cell.hidden) if given else None

    def _input_rows(self, cleared: bool) -> Buffer:
        """x as a matrix. If `cleared`, skipped steps are zero, whatever they held."""
        x = self.layer.x
        lengths, mask = (self.layer.batch.lengths, self.layer.extras.mask) if cleared else (None, None)
        if not lengths and not mask and (matrix := _matrix(x)):
            return matrix
        (steps, batch, inputs), copy = x.shape, self.program.temporary(x.shape, x.dtype)
        width = tile_size(inputs, 256)
        height = max(1, _COPIED // tile_size(max(width, mask.shape[2] if mask else 1), _COPIED))
        grid, constants = (ts.cdiv(batch, height), steps), {"tile": (height, width)}
        self.program.launch(_copy_taken, grid, x, lengths, mask, copy, constants=constants)
        return copy.reshape(steps * batch, inputs)

    def _add_steps(self, initial: Sequence[Buffer | None], final: Sequence[Buffer | None], *rest: object) -> None:
        program, layer, cell, (tiling, groups, wave, _) = self.program, self.layer, self.cell, self.schedule
        widths = ([cell.output] if self.backward else [cell.hidden] * cell.hidden_gates) * tiling.regroups
        products = [program.temporary((layer.directions, layer.batch.size, n), layer.arithmetic) for n in widths]
        params = {name: self._stacked([own.params[name] for own in layer.weights]) for name in cell.params}
        w_hh = self._by_gate([own.w_hh for own in layer.weights])
        steps = cell.own(reverse_recurrence if self.backward else recurrence)
        constants = {"cell": cell, "tiling": tiling, "storage": self.storage}

        def launch(first: int, end: int, before: Sequence[Buffer | None], after: Sequence[Buffer | None]) -> None:
            for group in range(0, groups, wave):
                grid = tiling.shares, min(wave, groups - group), layer.directions
                common = Common(
                    w_hh, params, layer.over(first, end).batch, layer.extras, layer.reverse, products, group
                )
                program.launch(steps, grid, common, before, after, *rest, constants=constants)

        passes = range(-1 if tiling.exchanges else 0, layer.batch.steps)
        if not tiling.stepwise:
            return launch(passes.start, passes.stop, initial, final)
        carried, spare = layer.new_states(program), layer.new_states(program)
        for given, state in zip(initial, carried, strict=True):
            add_copy(program, given, state)
        for iteration in reversed(passes) if self.backward else passes:
            launch(iteration, iteration + 1, carried, spare)
            carried, spare = spare, carried
        for state, target in zip(carried, final, strict=True):
            if target:
                add_copy(program, state, target)

    def add_forward(self) -> None:
        program, layer, cell = self.program, self.layer, self.cell
        x, gates = self._input_rows(cleared=False), self._by_step(cell.gates * cell.hidden, layer.arithmetic)
        for d, own in enumerate(layer.weights):
            add_product(program, x, own.w_ih.transpose(1, 0), _rows_of(gates, d), own.b_ih)
        exchange = None
        if self.schedule.tiling.exchanges:
            exchange = program.temporary((2, layer.directions, layer.batch.size, cell.output), self.storage)
        b_hh, tape = self._by_gate([own.b_hh for own in layer.weights]), layer.tape and tape_parts(layer, layer.tape)
        rest = gates.split(3, cell.gates, cell.hidden), b_hh, layer.results._replace(states=()), tape, exchange
        self._add_steps(layer.initial, layer.results.states, *rest)

    def add_backward(self, wanted: Gradients) -> None:
        program, layer, (tiling, groups, *_) = self.program, self.layer, self.schedule
        assert layer.tape
        tape, parts = tape_parts(layer, layer.tape), groups * (tiling.shares if tiling.regroups else 1)
        out = new_step_gradients(
            program, layer, wanted, lambda n: self._by_step(n, self.storage), parts, layer.arithmetic
        )
        for total in out.params.values():
            add_copy(program, None, total.reshape(total.size // total.shape[-1], total.shape[-1]))
        self._add_steps(layer.results.states, wanted.initial, tape, layer.results._replace(states=()), out)
        x = self._input_rows(cleared=True) if any(own.w_ih for own in wanted.weights) else None
        for d, own in enumerate(wanted.weights):
            self._add_weight_products(x, tape, out, d, own)
        if wanted.x:
            count, inputs = wanted.x.shape[0] * wanted.x.shape[1], wanted.x.shape[2]
            w_ih = self._stacked([own.w_ih for own in layer.weights])
            w_ih = w_ih.view(0) if layer.directions == 1 else w_ih.reshape(w_ih.size // inputs, inputs)
            product = _matrix(wanted.x) or program.temporary((count, inputs), wanted.x.dtype)
            add_product(program, joined(out.x).reshape(count, w_ih.shape[0]), w_ih, product)
            if product.allocation is not wanted.x.allocation:
                add_copy(program, product.reshape(*wanted.x.shape), wanted.x)

    def _add_weight_products(
        self, x: Buffer | None, tape: Tape[Buffer], out: StepGradients[Buffer], d: int, wanted: Direction[Buffer | None]
    ) -> None:
        program, fed = self.program, _rows_of(tape.fed or tape.states[0], d)
        hidden = (out.u or out.x)[: self.cell.hidden_gates]
        for gates, source, weight, bias in [
            (out.x, x, wanted.w_ih, wanted.b_ih),
            (hidden, fed, wanted.w_hh, wanted.b_hh),
        ]:
            if weight and source:
                add_product(program, _rows_of(joined(gates), d).transpose(1, 0), source, weight)
            if bias:
                add_column_sums(program, _rows_of(joined(gates), d), bias)
        for name, total in wanted.params.items():
            if total:
                total = total.view(None) if len(total.shape) == 1 else total
                count = len(out.outers[name]) + (name in out.params)
                terms = program.temporary((count, *total.shape), self.layer.arithmetic)
                for i, (left, right) in enumerate(out.outers[name]):
                    add_product(program, _rows_of(left, d).transpose(1, 0), _rows_of(right, d), terms.view(i))
                if name in out.params:
                    add_sum(program, out.params[name].view(ALL, d), terms.view(-1))
                add_sum(program, terms, total)


@kernel(checked=False)
def _copy_taken(
    x: ts.Tensor, lengths: ts.Tensor | None, mask: ts.Tensor | None, out: ts.Tensor, *, tile: tuple[int, int]
) -> None:
    step, rows = ts.worker(1), ts.span(ts.worker(0) * tile[0], tile[0])
    taken = None if lengths is None else step < lengths[rows][:, None]
    if mask is not None:
        taken = both(taken, mask[step, rows].any(-1, keepdims=True))
    for first in ts.range(0, x.shape[2], tile[1]):
        place = step, rows, ts.span(first, tile[1])
        out[place] = x[place] if taken is None else ts.where(taken, x[place], 0)
