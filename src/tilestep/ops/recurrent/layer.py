"""Adds recurrent layers to a program. Everything here takes buffers whose shapes have been checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.backends.cpu.target import Target
from tilestep.ir.types import DType, Shape, arithmetic_type
from tilestep.language.definition import leaves, rebuilt
from tilestep.ops.recurrent import matrices
from tilestep.ops.recurrent.cell import CellDefinition, Sizes
from tilestep.ops.recurrent.forward import Results, Weights, recurrence
from tilestep.ops.recurrent.matrices import Matrix
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.schedule import Machine, Problem, Schedule, choose
from tilestep.ops.recurrent.worker import PADDING, Extras
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.system import caches

_COPY_WIDTH = 256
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


def schedule_for(program: Program, layer: Layer, x: Buffer, rows: Rows) -> Schedule:
    problem = Problem(layer.cell, layer.sizes, x.shape[2], x.dtype, layer.directions, rows.steps, rows.batch)
    return choose(problem, Machine(program.target, caches(), program.threads))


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
    weights, plain = layer.weights, False
    if not isinstance(weights, Weights):
        plain = Problem(layer.cell, layer.sizes, x.shape[2], x.dtype, 1, rows.steps, rows.batch).brief
        if plain and len(weights) > 1:
            for d, direction in enumerate(weights):
                one = layer._replace(weights=[direction], reverse=d == 1)
                keep = _direction_of(extras.keep, d, 0)
                add_layer(
                    program,
                    one,
                    x,
                    rows,
                    _direction_of(initial, d, 0),
                    results_of_direction(results, d),
                    extras._replace(keep=keep),
                )
            return
        weights = _plain(layer) if plain else add_packing(program, layer, program.temporary)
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
    held = "read in place" if plain else "packed ahead" if weights is layer.weights else "packed on each call"
    program.notes.append(f"{layer.cell}, weights {held}. {schedule.why}")


def _direction_of(tree: Any, direction: int, axis: int) -> Any:
    key = (*[slice(None)] * axis, slice(direction, direction + 1))
    return rebuilt(tree, (buffer.view(*key) for buffer in leaves(tree)))


def results_of_direction(results: Results, direction: int) -> Results:
    per_step = _direction_of(results._replace(states=None), direction, 2)
    return per_step._replace(states=_direction_of(results.states, direction, 0))


def _plain(layer: Layer) -> Weights:
    (direction,) = layer.weights
    assert isinstance(direction, Direction)

    def matrix(*parts: Buffer | None) -> Matrix:
        hidden = layer.sizes.hidden
        return Matrix(*(part and part.split(0, 1, part.shape[0] // hidden, hidden) for part in parts))

    params = {name: buffer.view(None) for name, buffer in direction.params.items()}
    return Weights(
        matrix(direction.w_ih, direction.b_ih), direction.w_hh and matrix(direction.w_hh, direction.b_hh), params
    )


def add_packing(program: Program, layer: Layer, allocate: Callable[[Shape, DType], Buffer]) -> Weights:
    """Adds the launches that pack a layer's weights into buffers from `allocate`."""
    directions, hidden = [d for d in layer.weights if isinstance(d, Direction)], layer.sizes.hidden
    units = block_units(program.target, layer, directions[0].w_ih.dtype)

    def packed(parts: list[Buffer]) -> Buffer | None:
        if parts[0] is None:
            return None
        sources = [part.split(0, part.shape[0] // hidden, hidden) for part in parts]
        sources = [
            source if len(source.shape) == 3 else source.view(slice(None), slice(None), None) for source in sources
        ]
        target = allocate(matrices.packed_shape(len(parts), *sources[0].shape, units), parts[0].dtype)
        for d, source in enumerate(sources):
            matrices.pack(program, source, target.view(d), units)
        return target

    w_ih, w_hh, b_ih, b_hh = (packed([direction[i] for direction in directions]) for i in range(4))
    params = {}
    for name, first in directions[0].params.items():
        params[name] = allocate((len(directions), *first.shape), first.dtype)
        for d, direction in enumerate(directions):
            add_copy(program, direction.params[name], params[name].view(d))
    return Weights(Matrix(w_ih, b_ih), w_hh and Matrix(w_hh, b_hh), params)


def block_units(target: Target, layer: Layer, dtype: DType) -> int:
    return matrices.block_units(target, layer.cell.gates, layer.sizes.hidden, dtype)


def add_copy(program: Program, source: Buffer | float, target: Buffer) -> None:
    """Between buffers of one shape, with up to three axes; or a number into every element."""
    views = [b.view(*[None] * (3 - len(b.shape))) if isinstance(b, Buffer) else b for b in (source, target)]
    assert isinstance(views[1], Buffer)
    program.launch(_copy, views[1].shape[1::-1], *views, seconds=target.size * target.dtype.itemsize * 3e-11)


@kernel(checked=False)
def _copy(source: Any, target: ts.Tensor) -> None:
    for first in ts.range(0, target.shape[2], _COPY_WIDTH):
        place = ts.worker(1), ts.worker(0), ts.span(first, _COPY_WIDTH)
        target[place] = source[place] if isinstance(source, ts.Tensor) else source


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
    for number, layer in enumerate(layers):
        own = slice(first, first + layer.directions)
        first = own.stop
        joined = (
            None
            if number == len(layers) - 1
            else between[number % 2].reshape(*x.shape[:2], layer.directions * layer.sizes.output)
        )
        results = Results(
            y if joined is None else joined.split(2, layer.directions, layer.sizes.output),
            [state.view(own) for state in final],
        )
        keep = extras.keep and extras.keep.view(own)
        add_layer(
            program,
            layer,
            x,
            rows,
            [state and state.view(own) for state in initial],
            results,
            extras._replace(keep=keep),
        )
        x = joined or x
