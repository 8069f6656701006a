"""The large products that turn the gates' gradients into those of the weights and the input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.layer import A, Batch
from tilestep.ops.recurrent.core.step import Index
from tilestep.ops.recurrent.cpu.schedule import product_seconds
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_DEPTH = 128  # rows at a time: one panel of them stays in L1
_SUMMED_ROWS = 16  # in the gates' own type; those sums are added in float64
_TALL, _PANELS = 240, 4  # a worker's tile of a weight gradient
_PANEL_COSTS = {64: 1.0, 48: 1.02, 80: 1.03, 32: 1.1, 16: 1.5}  # by width, for each column
_INPUT_ROWS, _INPUT_WIDTH, _INPUT_DEPTH = 240, 384, 128
_BY_STEP, _BY_ITERATION = 0, 2  # where each kind of position stands in an entry of the table


class Table(NamedTuple, Generic[A]):
    """A segment's rows that took a step: each is (step, row) in the caller's tensors, then (iteration, sequence)."""

    entries: A
    length: A


class Factor(NamedTuple):
    buffer: Buffer  # [steps or iterations, batch, width]
    by_iteration: bool


def add_table(
    program: Program, table: Table[Buffer], batch: Batch[Buffer, int], mask: Buffer | None, backwards: bool
) -> None:
    program.launch(_list_rows, 1, table, batch, mask, backwards, seconds=0)


@kernel(checked=False)
def _list_rows(
    table: Table[ts.Tensor], batch: Batch[ts.Tensor, ts.Tile], mask: ts.Tensor | None, backwards: ts.Tile
) -> None:
    count, (first, end) = ts.var(0), batch.segment or (0, batch.steps)
    for iteration in ts.range(first, end):
        step = ts.where(backwards, batch.steps - 1 - iteration, iteration)
        for row in ts.range(batch.size if batch.offsets is None else batch.offsets[step + 1] - batch.offsets[step]):
            place = (step, row) if batch.offsets is None else (0, batch.offsets[step] + row)
            with ts.when(True if batch.lengths is None else step < batch.lengths[row]):
                for column, value in enumerate((*place, iteration - first, row)):
                    table.entries[count, column] = value
                count += 1 if mask is None else mask[place].any()
    table.length[0] = count


def _row(tensor: ts.Tensor, table: Table[ts.Tensor], entry: ts.Tile, by_iteration: bool) -> ts.Tensor:
    column = _BY_ITERATION if by_iteration else _BY_STEP
    return tensor.at(table.entries[entry, column], table.entries[entry, column + 1])


def _panel_for(width: int) -> tuple[int, float]:
    """The columns to multiply at once, and the cost of a product of this width over the ideal."""
    costs = {lanes: ts.cdiv(width, lanes) * lanes / width * cost for lanes, cost in _PANEL_COSTS.items()}
    best = min(costs, key=costs.__getitem__)
    return best, costs[best]


def add_weight_gradient(
    program: Program,
    table: Table[Buffer],
    left: Factor,
    right: Factor,
    out: Buffer,
    sums: Buffer | None,
    accumulate: bool,
) -> None:
    """`out` (+)= left.T @ right over the table's rows, and `sums` (+)= the column sums of left."""
    flip = _panel_for(out.shape[1])[1] > 1.05 * _panel_for(out.shape[0])[1]  # the other factor fills the lanes better
    scalars, vectors = (right, left) if flip else (left, right)
    height, width = scalars.buffer.shape[2], vectors.buffer.shape[2]
    lanes, _ = _panel_for(width)
    across, down = ts.cdiv(width, _PANELS * lanes), ts.cdiv(height, _TALL)
    if across * down < program.threads and height < width:
        across = min(program.threads, ts.cdiv(width, lanes))
    while across * down % program.threads and across * down < 4 * program.threads and height >= 24 * (down + 1):
        down += 1
    constants = {"by_iteration": (scalars.by_iteration, vectors.by_iteration), "flip": flip, "lanes": lanes}
    seconds = product_seconds(program.target, table.entries.shape[0] * out.size)
    arguments = table, scalars.buffer, vectors.buffer, out, sums, accumulate
    program.launch(_weight_gradient, (across, down), *arguments, constants=constants, seconds=seconds)


@kernel(checked=False, flush_subnormals=True)
def _weight_gradient(
    table: Table[ts.Tensor],
    scalars: ts.Tensor,
    vectors: ts.Tensor,
    out: ts.Tensor,
    sums: ts.Tensor | None,
    accumulate: ts.Tile,
    *,
    by_iteration: tuple[bool, bool],
    flip: bool,
    lanes: int,
) -> None:
    dtype, count = ts.arithmetic_type(out.dtype), table.length[0]
    top, bottom = (scalars.shape[2] * (ts.worker(1) + i) // ts.workers(1) for i in (0, 1))
    first, end = (ts.cdiv(vectors.shape[2], lanes) * (ts.worker(0) + i) // ts.workers(0) for i in (0, 1))
    tall = ts.span(0, _TALL, bottom - top)
    a, b = ts.scratch((_DEPTH, _TALL), dtype), ts.scratch((_PANELS, _DEPTH + 1, lanes), dtype)
    summed = _PANELS * lanes if flip else _TALL  # the left factor's columns
    total, column_sums = ts.scratch((_PANELS, _TALL, lanes), dtype), ts.scratch(summed, ts.float64)
    column_sums[:] = 0
    for panel in ts.range(end - first):
        total[panel, tall, :] = 0
    for start in ts.range(0, count, _DEPTH):
        deep = ts.span(0, _DEPTH, count - start)
        for i in ts.range(ts.minimum(count - start, _DEPTH)):
            a[i, tall] = _row(scalars, table, start + i, by_iteration[0])[ts.span(top, _TALL, bottom - top)]
            source = _row(vectors, table, start + i, by_iteration[1])
            for panel in ts.range(end - first):
                b[panel, i, :] = source[ts.span((first + panel) * lanes, lanes)].filled(0)
        for panel in ts.range(end - first):
            total[panel, tall, :] += a[deep, tall].T @ b[panel, deep, :]
            if sums is not None and flip:
                for few in _few_at_a_time(count - start):
                    column_sums[ts.span(panel * lanes, lanes)] += b[panel, few, :].sum(0)
        if sums is not None and not flip:
            with ts.when(ts.worker(0) == 0):
                for few in _few_at_a_time(count - start):
                    column_sums[tall] += a[few, tall].sum(0)

    own = ts.span(top, _TALL, bottom - top)
    for panel in ts.range(end - first):
        columns, tile = ts.span((first + panel) * lanes, lanes), total[panel, tall, :]
        _put(out, (columns, own) if flip else (own, columns), tile.T if flip else tile, accumulate)
    if sums is not None:
        with ts.when(ts.worker(int(flip)) == 0):
            valid = ts.minimum(end * lanes, vectors.shape[2]) - first * lanes if flip else bottom - top
            _put(sums, ts.span(first * lanes if flip else top, summed, valid), column_sums[:], accumulate)


def _few_at_a_time(left: ts.Tile) -> Iterator[ts.Span]:
    for first in ts.range(0, ts.minimum(left, _DEPTH), _SUMMED_ROWS):
        yield ts.span(first, _SUMMED_ROWS, left - first)


def _put(tensor: ts.Tensor, place: Index | tuple[Index, Index], tile: ts.Tile, accumulate: ts.Tile) -> None:
    with ts.when(accumulate):
        tensor[place] += tile
    with ts.otherwise():
        tensor[place] = tile


def add_input_gradient(
    program: Program, table: Table[Buffer], gates: Buffer, weights: Buffer, out: Buffer, accumulate: bool
) -> None:
    """`out` (+)= gates @ weights, at the table's rows."""
    (lanes, _), rows, width = _panel_for(out.shape[2]), table.entries.shape[0], out.shape[2]
    columns = width if width <= 16 else ts.cdiv(width, ts.cdiv(width, _INPUT_WIDTH) * lanes) * lanes
    across = ts.cdiv(width, columns)
    tall = 4 if rows <= 4 else _INPUT_ROWS
    down = ts.cdiv(rows, tall)
    while across * down % program.threads and down < rows // 24:
        down += 1
    seconds = product_seconds(program.target, rows * weights.size)
    program.launch(
        _input_gradient,
        (across, down),
        table,
        gates,
        weights,
        out,
        accumulate,
        constants={"tall": tall, "width": columns},
        seconds=seconds,
    )


@kernel(checked=False, flush_subnormals=True)
def _input_gradient(
    table: Table[ts.Tensor],
    gates: ts.Tensor,
    weights: ts.Tensor,
    out: ts.Tensor,
    accumulate: ts.Tile,
    *,
    tall: int,
    width: int,
) -> None:
    top, bottom = (table.length[0] * (ts.worker(1) + i) // ts.workers(1) for i in (0, 1))
    live, columns, wide = ts.span(0, tall, bottom - top), ts.span(ts.worker(0) * width, width), ts.span(0, width)
    a, total = (
        ts.scratch((tall, _INPUT_DEPTH + 16), gates.dtype),
        ts.scratch((tall, ts.cdiv(width, 32) * 32 + 16), gates.dtype),
    )
    total[live, wide] = 0
    for start in ts.range(0, weights.shape[0], _INPUT_DEPTH):
        deep = ts.span(start, _INPUT_DEPTH, weights.shape[0] - start)
        for i in ts.range(bottom - top):
            a[i, :_INPUT_DEPTH] = _row(gates, table, top + i, True)[deep]
        total[live, wide] += a[live, ts.span(0, _INPUT_DEPTH, deep.valid)] @ weights[deep, columns]
    for i in ts.range(bottom - top):
        _put(_row(out, table, top + i, False), columns, total[i, wide], accumulate)
