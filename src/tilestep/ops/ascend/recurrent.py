"""Any cell on an NPU: one large input product, and then steps that alternate between the cube and vector cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.ops.recurrent.arguments import Batch, explain_failure, gathered, packed_batch
from tilestep.ops.recurrent.call import Call, Form, Operation
from tilestep.ops.recurrent.definition import CellDefinition, Sizes
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.layer import Direction, Layer
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.stack import Stack, read_layers
from tilestep.ops.recurrent.worker import Extras, only_where
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_ROWS = 16  # sequences in a group: the matrix unit's smallest tile
_UNITS = 64  # hidden units in one application of the cell: a vector instruction's 256 bytes
_BLOCK = 128  # along each axis of a product's tile


class Tiling(NamedTuple):
    cell: CellDefinition
    sizes: Sizes
    rows: int
    units: int  # all of them, if the cell couples them
    reverse: bool


class Work(NamedTuple):
    """Temporaries, by which the cube and vector cores talk."""

    x: Any  # [steps, batch, gates, hidden]: the input product
    u: Any  # [batch, hidden gates, hidden]: one step's hidden product
    fed: Any  # [2, batch, output]: what enters it, on even and odd steps, in the weights' type
    states: Any  # each [batch, width], in float32


class _Operation(Operation):
    def add_inference(self) -> None:
        rows = _unsorted(self.program, self.batch)
        _add_layer(self.program, self.layer, self.batch.x, rows, self.initial, self._results(), self.extras)


def add_call(program: Program, call: Call) -> None:
    arrays = gathered(call.given)
    if "x" not in arrays:
        raise TypeError("x is None; expected an array")
    for name, array in arrays.items():
        program.input(name, array.shape, array.dtype)
    operation = _Operation(program, Form(call.cell, call.reverse, call.save), packed_batch(arrays))
    explain_failure(arrays, len(arrays["x"]))
    operation.add_inference()


def add_stack(program: Program, stack: Stack) -> None:
    """On the program's inputs. The outputs are y and then the states, with the shapes of `torch.nn.LSTM`."""
    if stack.precision:
        raise ValueError(f"precision is {stack.precision!r}; on an NPU the products are in the weights' own type")
    weights = {name: program.constant(np.ascontiguousarray(array)) for name, array in stack.weights().items()}
    layers = read_layers(stack.cell, weights)
    (cell, sizes, *_), directions = layers[0], layers[0].directions
    buffers = {buffer.allocation.name: buffer for buffer in program.inputs}
    batch = Batch(program, buffers, stack.input_size, stack.dtype, None, stack.batch_first)
    depth, states = len(layers) * directions, list(zip(cell.states, cell.widths(sizes), strict=True))
    initial = [batch.per_sequence(f"{name}0", depth, width) for name, width in states]
    x, y, rows = batch.x, batch.output("y", directions, sizes.output), _unsorted(program, batch)
    final, extras = [batch.state_output(name, depth, width) for name, width in states], batch.extras(cell, sizes, depth)
    between = [program.temporary(y.shape, y.dtype) for _ in layers[1:3]]
    for number, layer in enumerate(layers):
        own = slice(number * directions, (number + 1) * directions)
        out = y if layer is layers[-1] else between[number % 2]
        first, last = ([state and state.view(own) for state in group] for group in (initial, final))
        _add_layer(
            program,
            layer,
            x,
            rows,
            first,
            Results(out, last),
            extras._replace(keep=extras.keep and extras.keep.view(own)),
        )
        if out is not y:
            x = out.reshape(*x.shape[:2], directions * sizes.output)


def _unsorted(program: Program, batch: Batch) -> Rows:
    """Each sequence keeps its place here, so the sort by length gives way to a check."""
    if batch.rows.order is None:
        return batch.rows
    program.launches.pop()
    program.launch(_check_lengths, 1, batch.buffers["lengths"], batch.rows.steps)
    return Rows(batch.rows.steps, batch.rows.batch, batch.buffers["lengths"])


@kernel(checked=False)
def _check_lengths(lengths: ts.Tensor, steps: ts.Tile) -> None:
    for row in ts.range(lengths.shape[0]):
        ts.check((lengths[row] >= 0) & (lengths[row] <= steps), "a length is not between 0 and the steps", ValueError)


def _fitted(size: int, most: int) -> int:
    return max(1, min(size, most))


def _add_layer(
    program: Program,
    layer: Layer,
    x: Buffer,
    rows: Rows,
    initial: Sequence[Buffer | None],
    results: Results,
    extras: Extras,
) -> None:
    cell, sizes, batch = layer.cell, layer.sizes, rows.batch
    if x.dtype == ts.float64:
        raise TypeError("x has type float64, which an NPU lacks; expected float16, bfloat16 or float32")
    if rows.offsets is not None:
        rows = rows._replace(lengths=None)  # the offsets say how many rows are live
    coupled, groups = cell.traits(sizes).coupled, ts.cdiv(batch, _ROWS)
    units = sizes.hidden if coupled else min(sizes.hidden, _UNITS)
    # Groups never wait for each other. Shares meet at every step, which pays only while most cores would be idle.
    shares = min(ts.cdiv(sizes.hidden, units), program.threads) if cell.hidden_gates else 1
    shares = shares if shares > 2 * groups else 1
    program.note(
        f"schedule: {groups} group(s) of up to {_ROWS} sequences, in tiles of {units} hidden units, "
        + (f"with each step shared among {shares} cores" if shares > 1 else "each on one core")
    )
    with program.reusing_temporaries() as free:
        work = Work(
            program.temporary((*x.shape[:2], cell.gates, sizes.hidden), ts.float32),
            program.temporary((batch, cell.hidden_gates, sizes.hidden), ts.float32),
            program.temporary((2, batch, sizes.output), x.dtype),
            [program.temporary((batch, width), ts.float32) for width in cell.widths(sizes)],
        )
        assert isinstance(layer.weights, list)
        for number, (w_ih, w_hh, b_ih, b_hh, params) in enumerate(layer.weights):
            _add_input_product(program, x, w_ih, work.x)
            by_gate = [
                part and part.split(0, part.shape[0] // sizes.hidden, sizes.hidden) for part in (w_hh, b_ih, b_hh)
            ]
            saved = {cell.states[0]: results.y}, results.saved or {}
            program.launch(
                _recurrence,
                (shares, groups),
                rows,
                Direction(None, *by_gate, params),  # type: ignore[call-arg]
                [state and state.view(number) for state in initial],
                [state.view(number) for state in results.states],
                [{name: out.view(slice(None), slice(None), number) for name, out in part.items()} for part in saved],
                extras._replace(keep=extras.keep and extras.keep.view(number)),
                work,
                constants={"tiling": Tiling(cell, sizes, _fitted(batch, _ROWS), units, layer.reverse or number == 1)},
            )
        free()


def _add_input_product(program: Program, x: Buffer, w_ih: Buffer, out: Buffer) -> None:
    out = out.reshape(*x.shape[:2], w_ih.shape[0])
    if x.is_dense:
        x, out = (part.reshape(1, x.shape[0] * x.shape[1], part.shape[2]) for part in (x, out))
    elif x.shape[0] > x.shape[1]:
        x, out = x.transpose(1, 0, 2), out.transpose(1, 0, 2)
    tile = tuple(_fitted(size, _BLOCK) for size in (x.shape[1], *w_ih.shape))
    grid = ts.cdiv(w_ih.shape[0], tile[1]), ts.cdiv(x.shape[1], tile[0]), x.shape[0]
    program.launch(_input_product, grid, x, w_ih, out, constants={"tile": tile})


def _times_transposed(a: ts.Tensor, rows: Any, b: ts.Tensor, columns: Any, depth: int) -> ts.Tile:
    total = ts.var(ts.zeros((rows.size, columns.size)))
    for start in ts.range(0, b.shape[1], depth):
        inner = ts.span(start, depth)
        total += a[rows, inner] @ b[columns, inner].T
    return total.get()


@kernel(checked=False)
def _input_product(x: ts.Tensor, w_ih: ts.Tensor, out: ts.Tensor, *, tile: tuple[int, int, int]) -> None:
    rows, columns = ts.span(ts.worker(1) * tile[0], tile[0]), ts.span(ts.worker(0) * tile[1], tile[1])
    out[ts.worker(2), rows, columns] = _times_transposed(x.at(ts.worker(2)), rows, w_ih, columns, tile[2])


@kernel(checked=False, elastic=True)
def _recurrence(
    rows: Rows,
    weights: Direction,
    initial: Sequence[ts.Tensor | None],
    final: Sequence[ts.Tensor],
    outputs: Sequence[dict[str, ts.Tensor]],
    extras: Extras,
    work: Work,
    *,
    tiling: Tiling,
) -> None:
    """The grid is (shares of the hidden units, groups of sequences)."""
    share = _Share(tiling, rows, weights, extras, work)
    share.copy_states(initial, work.states)
    for turn in ts.range(rows.steps):
        now = share.at(rows.steps - 1 - turn if tiling.reverse else turn)
        if tiling.cell.hidden_gates:
            # With two copies, a share that runs ahead cannot overwrite what another is still multiplying.
            fed = work.fed.at(turn & 1)
            share.feed(now, fed)
            ts.barrier(axis=0)
            share.multiply(fed)
        share.apply_cell(now, outputs)
    share.copy_states(work.states, final)


class _Now(NamedTuple):
    step: ts.Tile
    place: tuple[Any, Any]  # of the group's live rows, in a tensor over steps and the batch


class _Share:
    def __init__(self, tiling: Tiling, rows: Rows, weights: Direction, extras: Extras, work: Work) -> None:
        self.tiling, self.rows, self.weights, self.extras, self.work = tiling, rows, weights, extras, work
        self.cell, self.sizes = tiling.cell, tiling.sizes
        self.group = ts.span(ts.worker(1) * tiling.rows, tiling.rows)
        self.coupled = self.cell.traits(self.sizes).coupled

    def blocks(self, units: int) -> Iterator[Any]:
        """This share's hidden units, in tiles."""
        count = ts.cdiv(self.sizes.hidden, units)
        for block in ts.range(count * ts.worker(0) // ts.workers(0), count * (ts.worker(0) + 1) // ts.workers(0)):
            yield ts.span(block * units, units)

    def own_columns(self) -> Iterator[Any]:
        return iter([slice(None)]) if self.coupled else self.blocks(self.tiling.units)

    def at(self, step: ts.Tile) -> _Now:
        if self.rows.offsets is None:
            return _Now(step, (step, self.group))
        first = self.rows.offsets[step] + self.group.start
        return _Now(step, (0, ts.span(first, self.group.size, self.rows.offsets[step + 1] - first)))

    def copy_states(self, sources: Sequence[ts.Tensor | None], targets: Sequence[ts.Tensor]) -> None:
        for columns in self.own_columns():
            for source, target in zip(sources, targets, strict=True):
                target[self.group, columns] = 0 if source is None else source[self.group, columns]

    def state(self, now: _Now, number: int, columns: Any) -> ts.Tile:
        state = self.work.states[number][self.group, columns]
        if self.extras.reset is None:
            return state
        return ts.where(self.taken(now, self.extras.reset[*now.place, None].astype(ts.bool_)), 0, state)

    def taken(self, now: _Now, also: ts.Tile | None) -> Any:
        """Where the sequence has this step, and `also` holds. None stands for everywhere."""
        if self.rows.lengths is None:
            return also
        live = self.rows.lengths[self.group, None] > now.step
        return live if also is None else live & also

    def feed(self, now: _Now, fed: ts.Tensor) -> None:
        for columns in self.own_columns():
            state, keep = self.state(now, 0, columns), self.extras.keep
            state = state if self.rows.offsets is None or self.extras.reset is None else state.filled(0)
            fed[self.group, columns] = state if keep is None else state * keep[self.group, columns]

    def multiply(self, fed: ts.Tensor) -> None:
        depth = _fitted(self.sizes.output, 2 * _BLOCK)
        for units in self.blocks(min(self.tiling.units, _BLOCK)):
            for gate in ts.range(self.cell.hidden_gates):
                product = _times_transposed(fed, self.group, self.weights.w_hh.at(gate), units, depth)
                self.work.u[self.group, gate, units] = product

    def apply_cell(self, now: _Now, outputs: Sequence[dict[str, ts.Tensor]]) -> None:
        cell, extras, weights, work = self.cell, self.extras, self.weights, self.work
        for columns in self.own_columns():

            def biased(product: ts.Tile, bias: ts.Tensor | None, gate: int, columns: Any = columns) -> ts.Tile:
                return product if bias is None else product + bias[gate, columns].astype(ts.float32)

            x = [biased(work.x[*now.place, gate, columns], weights.b_ih, gate) for gate in range(cell.gates)]
            u = [biased(work.u[self.group, gate, columns], weights.b_hh, gate) for gate in range(cell.hidden_gates)]
            given = {name: tensor[..., columns] for name, tensor in weights.params.items()}
            given |= {name: tensor[*now.place, columns] for name, tensor in extras.step_inputs.items()}
            given |= {name: tensor[self.group, columns] for name, tensor in extras.sequence_inputs.items()}
            old = [self.state(now, number, columns) for number in range(len(cell.states))]
            new, exposed = cell.step(x, u, old, {name: tile.astype(ts.float32) for name, tile in given.items()})
            mask = extras.mask
            if mask is not None:
                mask = mask[*now.place, slice(None) if mask.static_size(2) == 1 else columns].astype(ts.bool_)
            taken, named = self.taken(now, mask), exposed | dict(zip(cell.states, new, strict=True))
            for name, tensor in (item for part in outputs for item in part.items()):
                tensor[*now.place, columns] = only_where(taken, named[name], 0)
            live = (
                self.group
                if self.rows.offsets is None
                else ts.span(self.group.start, self.group.size, now.place[1].valid)
            )
            for tensor, value, before in zip(work.states, new, old, strict=True):
                tensor[live, columns] = only_where(taken, value, before)
