"""Adds a layer's backward pass to a program.

It goes through time in segments, so that the gates' gradients take little memory. With `recompute`, the tape holds
only the states between segments, and each segment is run forward again when it is reached.
"""

from __future__ import annotations

import tilestep.language as ts
from tilestep.ops.copying import add_copy, add_sum
from tilestep.ops.recurrent.core.layer import ALL, Direction, Gradients, Layer, Results
from tilestep.ops.recurrent.core.tape import (
    StepGradients,
    Tape,
    joined,
    new_step_gradients,
    side,
    side_by_side,
    tape_parts,
    tape_width,
)
from tilestep.ops.recurrent.cpu.backward import reverse_recurrence
from tilestep.ops.recurrent.cpu.gradient_products import (
    Factor,
    Table,
    add_input_gradient,
    add_table,
    add_weight_gradients,
)
from tilestep.ops.recurrent.cpu.layer import (
    Prepared,
    add_layer,
    exchange_buffer,
    machine_of,
    prepare,
    problem_of,
    stacked_params,
)
from tilestep.ops.recurrent.cpu.matrices import cut_columns
from tilestep.ops.recurrent.cpu.quantization import coding_for
from tilestep.ops.recurrent.cpu.schedule import choose
from tilestep.ops.recurrent.cpu.worker import Common, padded_width
from tilestep.runtime.program import Buffer, Program

_SEGMENT_ROWS = 768  # at least, so that adding to the weight gradients is a small part of making them
_PART_ROWS = 512  # the same, for each thread's own total of them
_ROWS_WORTH_CODING = 32  # with fewer, coding the hidden weights takes longer than it saves
_SEGMENT_BYTES = 1 << 20  # for each thread, so that their launches stay long


def _cut(layer: Layer, count: int) -> list[Layer]:
    steps = layer.batch.steps
    return [layer.over(steps * i // count, steps * (i + 1) // count) for i in range(count)]


def _checkpoints(layer: Layer) -> list[list[Buffer]]:
    """The states before each segment."""
    assert layer.tape
    return [side_by_side(layer.tape.view(i), list(layer.cell.states.values())) for i in range(layer.tape.shape[0])]


def add_checkpointed(program: Program, layer: Layer, prepared: Prepared[Buffer]) -> None:
    """The forward pass, with `recompute`."""
    states = [*_checkpoints(layer), layer.new_states(program)]
    for given, first in zip(layer.initial, states[0], strict=True):
        add_copy(program, given, first)
    for i, segment in enumerate(_cut(layer, len(states) - 1)):
        results = layer.results._replace(states=states[i + 1])
        add_layer(program, segment._replace(initial=states[i], results=results), prepared)
    for last, final in zip(states[-1], layer.results.states, strict=True):
        if final:
            add_copy(program, last, final)


def add_backward(program: Program, layer: Layer, wanted: Gradients, recompute: bool) -> None:
    """Each gradient is added up in the arithmetic type, or a bias's in float64, and rounded once."""
    parts, sums = _parts(program, layer), []
    segments = _cut(layer, len(_checkpoints(layer)) if recompute else _segment_count(layer, program.threads, parts))
    of_matrices = layer.x.dtype if parts == len(segments) == 1 else layer.arithmetic  # one launch makes each whole

    def total_of(gradient: Buffer | None, parts: int = 1, dtype: ts.DType = layer.arithmetic) -> Buffer | None:
        """With a leading axis of parts."""
        if gradient is None or (parts == 1 and gradient.dtype == dtype):
            return gradient and gradient.view(None)
        sums.append((program.temporary((parts, *gradient.shape), dtype), gradient))
        return sums[-1][0]

    weights = [
        Direction(
            total_of(direction.w_ih, parts, of_matrices),
            total_of(direction.w_hh, parts, of_matrices),
            total_of(direction.b_ih, parts, ts.float64),
            total_of(direction.b_hh, parts, ts.float64),
            {name: total_of(gradient) for name, gradient in direction.params.items()},
        )
        for direction in wanted.weights
    ]
    _Backward(
        program, layer, wanted._replace(x=total_of(wanted.x), weights=weights), recompute, segments
    ).add_segments()
    for total, gradient in sums:
        add_sum(program, total, gradient)


def _parts(program: Program, layer: Layer) -> int:
    """How many totals a weight's gradient has. With one for each thread, the gates' gradients stay with their core."""
    problem = problem_of(layer, backward=True)
    groups = choose(problem, machine_of(program)).groups
    worthwhile = problem.steps * problem.batch // max(_PART_ROWS, 2 * (problem.inputs + problem.cell.output))
    return max(1, min(groups, program.threads, worthwhile))


def _segment_count(layer: Layer, threads: int, parts: int) -> int:
    batch, row_bytes = layer.batch, layer.directions * layer.cell.gates * layer.cell.hidden * layer.arithmetic.itemsize
    live = ts.cdiv(layer.x.shape[0] * layer.x.shape[1], batch.steps)
    rows = max(_SEGMENT_ROWS, parts * _PART_ROWS, threads * _SEGMENT_BYTES // row_bytes)
    return int(max(1, batch.steps // ts.cdiv(rows, max(1, live, batch.size // 4))))


class _Backward:
    def __init__(
        self, program: Program, layer: Layer, totals: Gradients, recompute: bool, segments: list[Layer]
    ) -> None:
        self.program, self.layer, self.totals, self.recompute = program, layer, totals, recompute
        self.checkpoints = _checkpoints(layer) if recompute else []
        self.segments = segments
        self.iterations = ts.cdiv(layer.batch.steps, len(self.segments))
        self.coding = coding_for(program.target, None, layer.x.dtype, layer.cell.gates * layer.cell.hidden)
        problem = problem_of(layer.over(0, self.iterations), backward=True)
        if problem.steps * problem.batch >= _ROWS_WORTH_CODING:
            problem = problem._replace(codings=(None, self.coding))
        self.schedule = choose(problem, machine_of(program))
        self.rows = self.iterations * layer.batch.size

    def _by_row(self, width: int) -> Buffer:
        """[1, rows, directions, width], for a segment. Different threads write the directions, so they lie apart."""
        shape = self.layer.directions, 1, self.rows, padded_width(width)
        padded = self.program.temporary(shape, self.layer.arithmetic)
        return padded.view(ALL, ALL, ALL, slice(width)).transpose(1, 2, 0, 3)

    def add_segments(self) -> None:
        program, layer, totals, cell, schedule = self.program, self.layer, self.totals, self.layer.cell, self.schedule
        program.note(f"{cell}, backward in {len(self.segments)} segment(s). {schedule.why}")
        grid, count = schedule.grid(layer.batch.size), len(self.segments)
        out = new_step_gradients(program, layer, totals, self._by_row, grid[2], ts.float64)
        # An elastic kernel may run twice, so it cannot add to a total itself.
        shares = {name: program.temporary(t.shape, t.dtype) for name, t in totals.sequence_inputs.items()}
        out, carried = out._replace(sequence_inputs=shares), [layer.new_states(program), layer.new_states(program)]
        w_hh, params = self._hidden_panels(), stacked_params(program, layer.weights, program.temporary)
        exchange = exchange_buffer(program, layer, schedule) if schedule.tiling.shared and cell.coupled else None
        prepared, whole = None, layer.tape
        if self.recompute:
            prepared = prepare(program, layer)
            whole = self._by_row(tape_width(cell, layer.extras.keep is not None)).transpose(2, 0, 1, 3)
        assert whole
        tape, x_is_cleared = tape_parts(layer, whole), self._clear_x()
        for given, carry in zip(layer.results.states, carried[count % 2], strict=True):
            add_copy(program, given, carry)
        for i, segment in reversed(list(enumerate(self.segments))):
            table = add_table(program, segment, schedule, self.iterations, self.rows)
            if prepared:
                nothing = Results[Buffer](None, [None] * len(cell.states), {})
                again = segment._replace(initial=self.checkpoints[i], results=nothing)
                add_layer(program, again, prepared, tape, table.starts, groups=schedule.groups)
            program.launch(
                cell.own(reverse_recurrence),
                grid,
                Common(segment.batch, layer.extras, params, layer.reverse, table.starts),
                *(w_hh, tape, layer.results._replace(states=carried[1 - i % 2]), out, joined(out.u or out.x)),
                *(carried[i % 2], exchange),
                constants={"cell": cell, "tiling": schedule.tiling, "recomputed_tape": self.recompute},
                seconds=schedule.seconds,
            )
            for d, direction in enumerate(layer.weights):
                own = Table(*(buffer.view(d) for buffer in table))
                self._add_weight_gradients(own, tape, out, d, totals.weights[d], accumulate=i + 1 < count)
                if totals.x:
                    gates = side(joined(out.x), d).view(0)
                    add_input_gradient(
                        program, own, gates, direction.w_ih, totals.x.view(0), x_is_cleared or d > 0, self.coding
                    )
            for name, share in shares.items():
                add_sum(program, share.view(None), totals.sequence_inputs[name], accumulate=True)
        for carry, gradient in zip(carried[0], totals.initial, strict=True):
            if gradient:
                add_copy(program, carry, gradient)

    def _clear_x(self) -> bool:
        """The first launch to write the gradient of x sets it, unless that would leave some of it out."""
        batch = self.layer.batch
        interleaved = self.layer.directions > 1 and len(self.segments) > 1
        clears = bool((batch.lengths and not batch.offsets) or interleaved)
        if clears and self.totals.x:
            add_copy(self.program, None, self.totals.x.view(0))
        return clears

    def _hidden_panels(self) -> Buffer | None:
        """The hidden weights, with their columns cut into panels."""
        sources = [direction.w_hh for direction in self.layer.weights if direction.w_hh]
        if not sources:
            return None
        (depth, width), panel = sources[0].shape, self.schedule.tiling.tile_units
        coding = self.schedule.tiling.codings[1]
        if len(sources) == 1 and self.layer.batch.steps <= 2 and width % panel == 0 and not coding:
            return sources[0].split(1, width // panel, panel).transpose(1, 0, 2).view(None)
        depth, dtype = (coding.words(depth), ts.int32) if coding else (depth, sources[0].dtype)
        packed = self.program.temporary((len(sources), ts.cdiv(width, panel), depth, panel), dtype)
        for d, source in enumerate(sources):
            cut_columns(self.program, source, packed.view(d), coding)
        return packed

    def _add_weight_gradients(
        self,
        table: Table[Buffer],
        tape: Tape[Buffer],
        out: StepGradients[Buffer],
        d: int,
        wanted: Direction[Buffer | None],
        accumulate: bool,
    ) -> None:
        program, layer, cell = self.program, self.layer, self.layer.cell

        def matrix(buffer: Buffer) -> Buffer:
            return side(buffer, d).view(0)

        def add(left: Buffer, pairs: list[tuple[Buffer, Buffer | None]], sums: list[Buffer | None], adds: bool) -> None:
            factors = [Factor(source, total) for source, total in pairs if total]
            if factors or any(sums):
                add_weight_gradients(
                    program, table, matrix(left), factors, layer.extras.mask, ts.leaves(sums), adds, self.coding
                )

        fed = tape.fed or tape.states[0]
        inputs, hidden = (layer.x, wanted.w_ih), (matrix(fed) if self.recompute else side(fed, d), wanted.w_hh)
        if out.u is None and cell.hidden_gates == cell.gates:
            add(joined(out.x), [hidden, inputs], [wanted.b_hh, wanted.b_ih], accumulate)
        else:
            add(joined(out.x), [inputs], [wanted.b_ih], accumulate)
            if cell.hidden_gates:
                add(joined((out.u or out.x)[: cell.hidden_gates]), [hidden], [wanted.b_hh], accumulate)
        for name, total in wanted.params.items():
            if total and name in out.params:
                rows = total.view(0, *[None] * (3 - len(total.shape)))
                add_sum(program, out.params[name].view(ALL, d), rows, accumulate)
            for i, (left, right) in enumerate(out.outers[name] if total else []):
                add(left, [(matrix(right), total)], [], accumulate or i > 0 or name in out.params)
