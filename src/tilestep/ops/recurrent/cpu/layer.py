"""Adds one layer's forward pass to a program, with its weights packed or where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.backends import Target
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import A, Direction, Layer
from tilestep.ops.recurrent.core.tape import Tape
from tilestep.ops.recurrent.core.weights import FrozenWeights
from tilestep.ops.recurrent.cpu import matrices
from tilestep.ops.recurrent.cpu.forward import Exchange, recurrence
from tilestep.ops.recurrent.cpu.matrices import Allocate, Matrices, Matrix
from tilestep.ops.recurrent.cpu.quantization import Coding, coding_for
from tilestep.ops.recurrent.cpu.schedule import CellCost, Machine, Problem, Schedule, choose, stored_as, worth_packing
from tilestep.ops.recurrent.cpu.worker import PADDING, Common
from tilestep.runtime.arrays import Array, aligned_empty
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import advice
from tilestep.runtime.system import caches


class Weights(NamedTuple, Generic[A]):
    """A layer's weights as the kernel takes them, for all of its directions."""

    input: Matrices[A]
    hidden: Matrices[A] | None
    params: dict[str, A]  # each with a leading axis of directions


class Prepared(NamedTuple, Generic[A]):
    weights: Weights[A]
    codings: tuple[Coding | None, Coding | None]  # of the input's weights, and the hidden ones


def _typical(steps: int, batch: int) -> tuple[int, int]:
    """Sizes near each other share a schedule, so that a program is not built again for each."""
    unit = 1 << max(0, batch.bit_length() - 3)
    return int(steps) if steps < 4 else 3 << (steps.bit_length() - 2), int(ts.cdiv(batch, unit)) * unit


def problem_of(layer: Layer, prepared: Prepared[Buffer] | None = None, backward: bool = False) -> Problem:
    first, end = layer.batch.segment or (0, layer.batch.steps)
    steps, batch = advice(_typical, end - first, layer.batch.size)
    cost, inputs = CellCost.of(layer.cell), int(layer.x.shape[2])
    plain, trained = (not backward, not backward), layer.tape is not None
    problem = Problem(cost, inputs, layer.x.dtype, layer.directions, steps, batch, backward, plain, trained=trained)
    if prepared is None:
        return problem
    (w_ih, w_hh, _), codings = prepared
    if isinstance(w_hh, Matrix) and not codings[1]:
        problem = problem._replace(dtype=w_hh.weights.dtype)
    return problem._replace(plain=(not isinstance(w_ih, Matrix), not isinstance(w_hh, Matrix)), codings=codings)


def machine_of(program: Program, threads: int | None = None) -> Machine:
    return Machine(program.target, caches(), threads or program.threads)


def prepare(program: Program, layer: Layer, threads: int | None = None) -> Prepared[Buffer]:
    """Packs each of the caller's matrices if that pays within this call. The others are read where they lie."""
    problem = problem_of(layer)
    pays = worth_packing(problem, machine_of(program, threads))
    kinds = [d.w_ih for d in layer.weights], [d.w_hh for d in layer.weights if d.w_hh]

    def must_pack(w: Buffer) -> bool:
        """Exported code packs steady weights only once. Rows that are not dense would be gathered for each product."""
        return w.allocation.steady or (not problem.brief and w.strides[1] != 1)

    packs = pays[0] or any(map(must_pack, kinds[0])), pays[1] or any(map(must_pack, kinds[1]))
    ways = ["packed on each call" if packed else "read where they lie" for packed in packs]
    program.note(f"{layer.cell}: the input's weights are {ways[0]}, and the hidden ones are {ways[1]}.")
    return _add_packing(program, layer.cell, layer.weights, program.temporary, None, packs)


def frozen_layers(program: Program, frozen: FrozenWeights) -> list[Prepared[Buffer]]:
    """As the program's constants."""
    if program.target not in frozen.packed:
        frozen.packed[program.target] = [_pack_now(frozen, number, program.target) for number in range(frozen.layers)]
    return [
        Prepared(ts.rebuilt(weights, map(program.constant, ts.leaves(weights))), codings)
        for weights, codings in frozen.packed[program.target]
    ]


def _pack_now(frozen: FrozenWeights, number: int, target: Target) -> Prepared[Array]:
    program, directions = Program(target=target), [frozen.direction(number, d) for d in range(frozen.directions)]
    buffers = ts.rebuilt(directions, (program.input_like("weights", array) for array in ts.leaves(directions)))
    packed: dict[Buffer, Array] = {}

    def allocate(shape: ts.Shape, dtype: ts.DType) -> Buffer:
        buffer = program.output("packed", shape, dtype)
        packed[buffer] = aligned_empty(shape, dtype)
        return buffer

    cell = frozen.cell.sized(frozen.sizes)
    weights, codings = _add_packing(program, cell, buffers, allocate, frozen.precision, (True, True))
    Plan(program)(*ts.leaves(directions), out=list(packed.values()))
    return Prepared(ts.rebuilt(weights, (packed[buffer] for buffer in ts.leaves(weights))), codings)


def _add_packing(
    program: Program,
    cell: SizedCell,
    directions: Sequence[Direction[Buffer]],
    allocate: Allocate,
    precision: str | None,
    packs: tuple[bool, bool],
) -> Prepared[Buffer]:
    """Adds the launches that pack a layer's input weights and its hidden ones into buffers from `allocate`."""
    dtype = directions[0].w_ih.dtype
    units = matrices.block_units(program.target, cell.gates, cell.hidden, dtype)
    packed_type = stored_as(CellCost.of(cell), dtype, machine_of(program))

    def matrix(parts: list[tuple[Buffer, Buffer | None]], pack: bool) -> tuple[Matrices[Buffer], Coding | None]:
        if not pack:
            return [matrices.plain(*part, cell.hidden) for part in parts], None
        coding = coding_for(program.target, precision, dtype, parts[0][0].shape[1])
        return matrices.packed(program, parts, cell.hidden, units, coding, packed_type, allocate), coding

    w_ih, input_coding = matrix([(d.w_ih, d.b_ih) for d in directions], packs[0])
    hidden_parts = [(d.w_hh, d.b_hh) for d in directions if d.w_hh]
    w_hh, hidden_coding = matrix(hidden_parts, packs[1]) if hidden_parts else (None, None)
    params = stacked_params(program, directions, allocate, copy=any(packs))
    return Prepared(Weights(w_ih, w_hh, params), (input_coding, hidden_coding))


def stacked_params(
    program: Program, directions: Sequence[Direction[Buffer]], allocate: Allocate, copy: bool = True
) -> dict[str, Buffer]:
    """The cell's parameters, each with a leading axis of directions."""
    if len(directions) == 1 and not copy:
        return {name: buffer.view(None) for name, buffer in directions[0].params.items()}
    params = {name: allocate((len(directions), *p.shape), p.dtype) for name, p in directions[0].params.items()}
    for name, stacked in params.items():
        for d, direction in enumerate(directions):
            add_copy(program, direction.params[name], stacked.view(d))
    return params


def exchange_buffer(program: Program, layer: Layer, schedule: Schedule, *shape: int) -> Buffer:
    """By default for the first state."""
    shape = shape or (schedule.tiling.capacity, ts.cdiv(layer.cell.output, 2 * PADDING) * 2 * PADDING)
    return program.temporary((layer.directions, schedule.grid(layer.batch.size)[2], 2, *shape), layer.arithmetic)


def add_layer(
    program: Program,
    layer: Layer,
    prepared: Prepared[Buffer],
    tape: Tape[Buffer] | None = None,
    starts: Buffer | None = None,
    threads: int | None = None,
    alongside: bool = False,
    groups: int | None = None,
) -> None:
    problem = problem_of(layer, prepared)._replace(groups=groups)
    cell, schedule = layer.cell, choose(problem, machine_of(program, threads))
    tiling, (w_ih, w_hh, params) = schedule.tiling, prepared.weights
    exchange = Exchange[Buffer]()
    if tiling.shared and cell.coupled:
        kinds = (tiling.input_rows, cell.gates), (tiling.capacity, cell.hidden_gates)
        shapes = [matrices.product_shape(rows, gates, cell.hidden, tiling.units) for rows, gates in kinds]
        exchange = Exchange(None, *(exchange_buffer(program, layer, schedule, *shape) for shape in shapes))
    elif tiling.shared:
        exchange = Exchange(exchange_buffer(program, layer, schedule))
    program.launch(
        cell.own(recurrence),
        schedule.grid(layer.batch.size),
        Common(layer.batch, layer.extras, params, layer.reverse, starts),
        *(layer.x, w_ih, w_hh, layer.initial, layer.results, tape, exchange),
        constants={"cell": cell, "tiling": tiling},
        seconds=schedule.seconds,
        alongside=alongside,
    )
    program.note(f"{cell}. {schedule.why}")
