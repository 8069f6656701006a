"""Adds recurrent layers to a program. Everything here takes buffers whose shapes have been checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ir.types import DType, Shape, arithmetic_type
from tilestep.language.definition import leaves, rebuilt
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent import matrices
from tilestep.ops.recurrent.cell import CellDefinition, Sizes
from tilestep.ops.recurrent.forward import Results, Weights, recurrence
from tilestep.ops.recurrent.matrices import Matrix
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import Machine, Problem, Schedule, choose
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

    @property
    def directions(self) -> int:
        return self.weights.input.weights.shape[0] if isinstance(self.weights, Weights) else len(self.weights)


def problem_of(layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Problem:
    first, end = rows.turns or (0, rows.steps)
    return Problem(layer.cell, layer.sizes, x.shape[2], x.dtype, layer.directions, end - first, rows.batch, backward)


def schedule_for(program: Program, layer: Layer, x: Buffer, rows: Rows, backward: bool = False) -> Schedule:
    return choose(problem_of(layer, x, rows, backward), Machine(program.target, caches(), program.threads))


def prepared(program: Program, layer: Layer, x: Buffer, rows: Rows) -> Layer:
    """The layer with packed weights, unless the call is too brief for packing to pay."""
    if isinstance(layer.weights, Weights) or problem_of(layer, x, rows).brief:
        return layer
    program.note(f"{layer.cell}: the weights are packed on each call.")
    return layer._replace(weights=add_packing(program, layer, program.temporary))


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
    exchange = None
    if schedule.layout.shared:
        shape = (
            layer.directions,
            schedule.groups,
            2,
            ts.cdiv(rows.batch, schedule.groups),
            ts.cdiv(layer.sizes.output, 2 * PADDING) * 2 * PADDING,
        )
        exchange = program.temporary(shape, arithmetic_type(x.dtype))
    arguments = x, weights, tuple(initial), rows, extras, layer.reverse, results, exchange
    constants = {"layout": schedule.layout, "plain": plain}
    program.launch(recurrence, schedule.grid, *arguments, constants=constants, seconds=schedule.seconds)
    program.note(f"{layer.cell}{', on the weights where they lie' * plain}. {schedule.why}")


def _direction_of(tree: Any, direction: int, axis: int) -> Any:
    key = (*[slice(None)] * axis, slice(direction, direction + 1))
    return rebuilt(tree, (leaf.view(*key) if isinstance(leaf, Buffer) else leaf for leaf in leaves(tree)))


def _results_of_direction(results: Results, direction: int) -> Results:
    per_step = _direction_of(results._replace(states=None), direction, 2)
    return per_step._replace(states=_direction_of(results.states, direction, 0))


def _plain(direction: Direction, hidden: int) -> Weights:
    def matrix(*parts: Buffer | None) -> Matrix:
        return Matrix(*(part and part.split(0, 1, part.shape[0] // hidden, hidden) for part in parts))

    params = {name: buffer.view(None) for name, buffer in direction.params.items()}
    return Weights(
        matrix(direction.w_ih, direction.b_ih), direction.w_hh and matrix(direction.w_hh, direction.b_hh), params
    )


def add_packing(program: Program, layer: Layer, allocate: Callable[[Shape, DType], Buffer]) -> Weights:
    """Adds the launches that pack a layer's weights into buffers from `allocate`."""
    directions, hidden = [d for d in layer.weights if isinstance(d, Direction)], layer.sizes.hidden
    units = matrices.block_units(program.target, layer.cell.gates, hidden, directions[0].w_ih.dtype)

    def packed(parts: list[Any]) -> Buffer | None:
        if parts[0] is None:
            return None
        sources = [part.split(0, part.shape[0] // hidden, hidden) for part in parts]
        sources = [
            source if len(source.shape) == 3 else source.view(slice(None), slice(None), None) for source in sources
        ]
        gates, _, depth = sources[0].shape
        target = allocate((len(parts), ts.cdiv(hidden, units), depth, gates * units), parts[0].dtype)
        for d, source in enumerate(sources):
            matrices.pack(program, source, target.view(d), units)
        return target

    w_ih, w_hh, b_ih, b_hh = (packed([direction[i] for direction in directions]) for i in range(4))
    return Weights(Matrix(w_ih, b_ih), w_hh and Matrix(w_hh, b_hh), packed_params(program, layer, allocate))


def packed_params(program: Program, layer: Layer, allocate: Callable[[Shape, DType], Buffer]) -> dict[str, Buffer]:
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
