"""Adds recurrent layers to a program. Everything here takes buffers whose shapes have been checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType, arithmetic_type
from tilestep.language.definition import leaves, rebuilt
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent import matrices
from tilestep.ops.recurrent.cell import CellDefinition, Sizes
from tilestep.ops.recurrent.forward import Exchange, Results, Weights, recurrence
from tilestep.ops.recurrent.matrices import Allocate
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import CHUNK_ROWS, Machine, Problem, Schedule, choose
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
    weights: Weights | Sequence[Direction]  # packed already, or as the caller holds them
    reverse: bool = False  # for a single direction; of two, the second is the reversed one
    codings: tuple[Coding | None, Coding | None] = (None, None)  # of packed weights: the input's, and the hidden ones

    @property
    def directions(self) -> int:
        return self.weights.input.weights.shape[0] if isinstance(self.weights, Weights) else len(self.weights)


def _typical(steps: int, batch: int) -> int:
    """Runs between two powers of two share a schedule, unless they may be brief."""
    return int(steps) if steps < 4 or steps * batch < 48 else 3 << (steps.bit_length() - 2)


def problem_of(layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Problem:
    first, end = rows.turns or (0, rows.steps)
    plain = not backward and not isinstance(layer.weights, Weights)
    shape = layer.directions, _typical(end - first, rows.batch), rows.batch
    return Problem(layer.cell, layer.sizes, x.shape[2], x.dtype, *shape, backward, plain, layer.codings)


def schedule_for(program: Program, layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Schedule:
    return choose(problem_of(layer, x, rows, backward), Machine(program.target, caches(), program.threads))


def prepared(program: Program, layer: Layer, x: Buffer, rows: Rows) -> Layer:
    """The layer with packed weights, unless the call is too brief for packing to pay."""
    if isinstance(layer.weights, Weights) or problem_of(layer, x, rows).brief:
        return layer
    program.note(f"{layer.cell}: the weights are packed on each call.")
    return add_packing(program, layer, program.temporary)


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
) -> None:
    """`x` is [steps, batch, inputs], and each initial state [directions, batch, width] or None for zeros."""
    if not rows.batch:
        return
    layer = prepared(program, layer, x, rows)
    weights, plain = layer.weights, not isinstance(layer.weights, Weights)
    if not isinstance(weights, Weights) and len(weights) > 1:  # the caller's directions lie anywhere in memory
        for d, direction in enumerate(weights):
            one, own = layer._replace(weights=[direction], reverse=d == 1), _results_of_direction(results, d)
            keep = _direction_of(extras.keep, d, 0)
            add_layer(program, one, x, rows, _direction_of(initial, d, 0), own, extras._replace(keep=keep))
        return
    if not isinstance(weights, Weights):
        weights = _plain(weights[0], layer.sizes.hidden)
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
    arguments = x, weights, tuple(initial), rows, extras, layer.reverse, results, exchange
    constants = {"layout": schedule.layout}
    program.launch(recurrence, schedule.grid, *arguments, constants=constants, seconds=schedule.seconds)
    program.note(f"{layer.cell}{', on the weights where they lie' * plain}. {schedule.why}")


def _direction_of(tree: Any, direction: int, axis: int) -> Any:
    key = (*[slice(None)] * axis, slice(direction, direction + 1))
    return rebuilt(tree, (leaf.view(*key) if isinstance(leaf, Buffer) else leaf for leaf in leaves(tree)))


def _results_of_direction(results: Results, direction: int) -> Results:
    per_step = _direction_of(results._replace(states=None), direction, 2)
    return per_step._replace(states=_direction_of(results.states, direction, 0))


def _plain(direction: Direction, hidden: int) -> Weights:
    w_ih, w_hh, b_ih, b_hh, params = direction
    views = {name: buffer.view(None) for name, buffer in params.items()}
    return Weights(matrices.plain(w_ih, b_ih, hidden), w_hh and matrices.plain(w_hh, b_hh, hidden), views)


def add_packing(program: Program, layer: Layer, allocate: Allocate, precision: str | None = None) -> Layer:
    """Adds the launches that pack a layer's weights into buffers from `allocate`."""
    directions, hidden = [d for d in layer.weights if isinstance(d, Direction)], layer.sizes.hidden
    dtype, inputs = directions[0].w_ih.dtype, directions[0].w_ih.shape[1]
    units = matrices.block_units(program.target, layer.cell.gates, hidden, dtype)
    first, second = (coding_for(program.target, precision, dtype, depth) for depth in (inputs, layer.sizes.output))
    weights = Weights(
        matrices.packed(program, [(d.w_ih, d.b_ih) for d in directions], hidden, units, first, allocate),
        directions[0].w_hh
        and matrices.packed(program, [(d.w_hh, d.b_hh) for d in directions], hidden, units, second, allocate),
        packed_params(program, layer, allocate),
    )
    return layer._replace(weights=weights, codings=(first, second))


def packed_params(program: Program, layer: Layer, allocate: Allocate) -> dict[str, Buffer]:
    """The cell's parameters, each with a leading axis of directions."""
    directions, params = [d for d in layer.weights if isinstance(d, Direction)], {}
    for name, first in directions[0].params.items():
        params[name] = allocate((len(directions), *first.shape), first.dtype)
        for d, direction in enumerate(directions):
            add_copy(program, direction.params[name], params[name].view(d))
    return params


def add_stack(
    program: Program,
    layers: Sequence[Layer],
    x: Buffer,
    rows: Rows,
    initial: Sequence[Buffer | None],
    y: Buffer,
    final: Sequence[Buffer],
    extras: Extras = NO_EXTRAS,
) -> None:
    """Layers one after another. `y` is [steps, batch, directions, output]; states and `extras.keep` hold each layer's
    directions in turn along their first axis."""
    widest = max((layer.directions * layer.sizes.output for layer in layers[:-1]), default=0)
    between = [program.temporary((*x.shape[:2], widest), x.dtype) for _ in layers[1:3]]
    first = 0
    with program.reusing_temporaries() as free:
        for number, layer in enumerate(layers):
            free()
            own, width = slice(first, first + layer.directions), layer.sizes.output
            out = y
            if number < len(layers) - 1:
                out = between[number % 2].reshape(*x.shape[:2], layer.directions, width)
            results, keep = Results(out, [state.view(own) for state in final]), extras.keep and extras.keep.view(own)
            states = [state and state.view(own) for state in initial]
            add_layer(program, layer, x, rows, states, results, extras._replace(keep=keep))
            if out is not y:
                x, first = out.reshape(*x.shape[:2], layer.directions * width), own.stop
