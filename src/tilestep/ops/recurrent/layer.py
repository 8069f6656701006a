"""Adds recurrent layers to a program. Everything here takes buffers whose shapes have been checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType, arithmetic_type
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent import matrices
from tilestep.ops.recurrent.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.forward import Exchange, Results, Weights, recurrence
from tilestep.ops.recurrent.matrices import Allocate, Matrix
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import CHUNK_ROWS, Machine, Problem, Schedule, choose, worth_packing
from tilestep.ops.recurrent.words import Coding, coding_for
from tilestep.ops.recurrent.worker import PADDING, Extras
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.system import caches

NO_EXTRAS = Extras()


class Direction(NamedTuple):
    """The weights of one direction of a layer, in PyTorch's layout. They may be arrays or buffers."""

    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any
    params: dict[str, Any]

    def sizes(self, cell: CellDefinition) -> Sizes:
        hidden = self.w_ih.shape[0] // cell.gates
        widths = [
            size
            for name, shape in cell.params.items()
            for n, size in zip(shape, self.params[name].shape, strict=False)
            if n == "P"
        ]
        return Sizes(hidden, hidden if not cell.projected else widths[0] if self.w_hh is None else self.w_hh.shape[-1])


class Layer(NamedTuple):
    cell: CellDefinition
    sizes: Sizes
    weights: Weights | Sequence[Direction]  # ready for the kernel, or as the caller holds them
    reverse: bool = False  # for a single direction; of two, the second is the reversed one
    codings: tuple[Coding | None, Coding | None] = (None, None)  # of packed weights: the input's, and the hidden ones

    @property
    def directions(self) -> int:
        whole = self.weights.input if isinstance(self.weights, Weights) else self.weights
        return whole.weights.shape[0] if isinstance(whole, Matrix) else len(whole)

    @property
    def plain(self) -> tuple[bool, bool]:
        """Whether the input's weights, and the hidden ones, are still where the caller has them."""
        if not isinstance(self.weights, Weights):
            return True, True
        return not isinstance(self.weights.input, Matrix), not isinstance(self.weights.hidden, Matrix)


def _typical(steps: int, batch: int) -> int:
    """Runs between two powers of two share a schedule, unless they may be brief."""
    return int(steps) if steps < 4 or steps * batch < 48 else 3 << (steps.bit_length() - 2)


def problem_of(layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Problem:
    first, end = rows.turns or (0, rows.steps)
    plain = (False, False) if backward else layer.plain
    shape = layer.directions, _typical(end - first, rows.batch), rows.batch
    return Problem(layer.cell, layer.sizes, x.shape[2], x.dtype, *shape, backward, plain, layer.codings)


def _machine(program: Program) -> Machine:
    return Machine(program.target, caches(), program.threads)


def schedule_for(program: Program, layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Schedule:
    return choose(problem_of(layer, x, rows, backward), _machine(program))


def prepared(program: Program, layer: Layer, x: Buffer, rows: Rows) -> Layer:
    """The layer with `Weights`: each matrix is packed if that pays within this call, and else read where it lies."""
    if isinstance(layer.weights, Weights) or not rows.batch:
        return layer
    problem = problem_of(layer, x, rows)
    pays = worth_packing(problem, _machine(program))
    # A matrix whose rows are not dense would have to be gathered for every product.
    kinds = zip(*[(d.w_ih, d.w_hh) for d in layer.weights], strict=True)
    scattered = [not problem.brief and any(w and w.strides[1] != 1 for w in kind) for kind in kinds]
    packs = pays[0] or scattered[0], pays[1] or scattered[1]
    ways = ["packed on each call" if packed else "read where they lie" for packed in packs]
    program.note(f"{layer.cell}: the input's weights are {ways[0]}, and the hidden ones are {ways[1]}.")
    return add_packing(program, layer, program.temporary, packs=packs)


def mailboxes(program: Program, schedule: Schedule, dtype: DType, *shape: int) -> Buffer:
    return program.temporary((schedule.directions, schedule.groups, 2, *shape), arithmetic_type(dtype))


def state_mailboxes(program: Program, schedule: Schedule, dtype: DType) -> Buffer:
    width = ts.cdiv(schedule.layout.sizes.output, 2 * PADDING) * 2 * PADDING
    return mailboxes(program, schedule, dtype, schedule.layout.capacity, width)


def add_layer(
    program: Program,
    layer: Layer,
    x: Buffer,
    rows: Rows,
    initial: Sequence[Buffer | None],
    results: Results,
    extras: Extras = NO_EXTRAS,
    alongside: bool = False,
) -> None:
    """`x` is [steps, batch, inputs], and each initial state [directions, batch, width] or None for zeros."""
    if not rows.batch:
        return
    layer = prepared(program, layer, x, rows)
    schedule = schedule_for(program, layer, x, rows)
    exchange, (cell, sizes, units, *_) = Exchange(), schedule.layout
    if schedule.replicated:
        shapes = [(CHUNK_ROWS, cell.gates), (schedule.layout.capacity, cell.hidden_gates)]
        products = [
            mailboxes(program, schedule, x.dtype, *matrices.product_shape(*shape, sizes.hidden, units))
            for shape in shapes
        ]
        exchange = Exchange(None, *products)
    elif schedule.layout.shared:
        exchange = Exchange(state_mailboxes(program, schedule, x.dtype))
    arguments = x, layer.weights, tuple(initial), rows, extras, layer.reverse, results, exchange
    constants = {"layout": schedule.layout}
    program.launch(
        recurrence, schedule.grid, *arguments, constants=constants, seconds=schedule.seconds, alongside=alongside
    )
    program.note(f"{layer.cell}. {schedule.why}")


def add_packing(
    program: Program,
    layer: Layer,
    allocate: Allocate,
    precision: str | None = None,
    packs: tuple[bool, bool] = (True, True),
) -> Layer:
    """Adds the launches that pack a layer's input weights and its hidden ones into buffers from `allocate`."""
    directions, hidden = [d for d in layer.weights if isinstance(d, Direction)], layer.sizes.hidden
    dtype = directions[0].w_ih.dtype
    units = matrices.block_units(program.target, layer.cell.gates, hidden, dtype)

    def matrix(parts: list[tuple[Any, Any]], pack: bool) -> tuple[matrices.Matrices, Coding | None]:
        if parts[0][0] is None:
            return None, None
        if not pack:
            return tuple(matrices.plain(*part, hidden) for part in parts), None
        coding = coding_for(program.target, precision, dtype, parts[0][0].shape[1])
        return matrices.packed(program, parts, hidden, units, coding, allocate), coding

    first, first_coding = matrix([(d.w_ih, d.b_ih) for d in directions], packs[0])
    second, second_coding = matrix([(d.w_hh, d.b_hh) for d in directions], packs[1])
    if len(directions) == 1 and not any(packs):
        params = {name: buffer.view(None) for name, buffer in directions[0].params.items()}
    else:
        params = packed_params(program, layer, allocate)
    return layer._replace(weights=Weights(first, second, params), codings=(first_coding, second_coding))


def packed_params(program: Program, layer: Layer, allocate: Allocate) -> dict[str, Buffer]:
    """The cell's parameters, each with a leading axis of directions."""
    directions, params = [d for d in layer.weights if isinstance(d, Direction)], {}
    for name, first in directions[0].params.items():
        params[name] = allocate((len(directions), *first.shape), first.dtype)
        for d, direction in enumerate(directions):
            add_copy(program, direction.params[name], params[name].view(d))
    return params
