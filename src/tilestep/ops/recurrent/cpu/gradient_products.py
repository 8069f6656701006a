"""The large products that turn a segment's gradients of the gates into those of the weights and the input.

Those gradients are a plain matrix, with a row for each live sequence at each iteration, so padding costs nothing.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.layer import A, Batch, Layer
from tilestep.ops.recurrent.cpu.schedule import product_seconds
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_DEPTH = 128  # of a product at a time: one panel of it stays in L1
_SUMMED_ROWS = 16  # in the gates' own type; those sums are added in float64
_TALL, _WIDE = 240, 256  # a worker's tile of a result
_PANEL_VECTORS = 4
_GATHERED_ROWS = 32  # by a worker
_GATHER_SECONDS_PER_BYTE = 2e-10


class Table(NamedTuple, Generic[A]):
    """Which row of a segment's matrices is which. The first axis is the direction."""

    starts: A  # [directions, iterations + 1]: each iteration's first row. Its sequences follow, longest first
    places: A  # [directions, rows, 2]: each row's index into the caller's [steps, batch]
    length: A  # [directions, 1]: the number of rows


def add_table(program: Program, segment: Layer, iterations: int, rows: int) -> Table[Buffer]:
    shapes = (iterations + 1,), (rows, 2), (1,)
    table = Table(*(program.temporary((segment.directions, *shape), ts.int64) for shape in shapes))
    program.launch(_list_rows, segment.directions, table, segment.batch, segment.reverse, seconds=0)
    return table


@kernel(checked=False)
def _list_rows(table: Table[ts.Tensor], batch: Batch[ts.Tensor, ts.Tile], reverse: ts.Tile) -> None:
    assert batch.segment
    direction, count, (first, end) = ts.worker(), ts.var(0), batch.segment
    for iteration in ts.range(first, end):
        step = ts.where(reverse | (direction == 1), batch.steps - 1 - iteration, iteration)
        table.starts[direction, iteration - first] = count
        for rank in ts.range(batch.size if batch.offsets is None else batch.offsets[step + 1] - batch.offsets[step]):
            sequence = rank if batch.order is None else batch.order[rank]
            place = (step, sequence) if batch.offsets is None else (0, batch.offsets[step] + sequence)
            with ts.when(True if batch.lengths is None else step < batch.lengths[sequence]):
                table.places[direction, count, 0], table.places[direction, count, 1] = place
                count += 1
    table.length[direction, 0] = count


def _panel_widths(program: Program, width: int, dtype: ts.DType) -> tuple[int, int]:
    """Of all but the last panel of a matrix, and of the last. That is whole vectors, and not just one after others."""
    vector = program.target.vector_bytes // dtype.itemsize
    vectors = ts.cdiv(int(width), vector)
    choices = [n for n in (_PANEL_VECTORS, _PANEL_VECTORS + 1, _PANEL_VECTORS - 1) if vectors % n != 1]
    panel = vectors if vectors <= _PANEL_VECTORS + 1 else next(iter(choices), _PANEL_VECTORS)
    return panel * vector, (vectors % panel or panel) * vector


def add_weight_gradient(
    program: Program,
    table: Table[Buffer],
    gates: Buffer,
    source: Buffer,
    mask: Buffer | None,
    out: Buffer,
    sums: Buffer | None,
    accumulate: bool,
) -> None:
    """`out` (+)= gates.T @ source, and `sums` (+)= the column sums of gates.

    `source` has the table's rows, or else is [steps, batch, width] as the caller's arrays are.
    """
    (rows, height), width = gates.shape, source.shape[-1]
    lanes, last = _panel_widths(program, width, gates.dtype)
    panels = program.temporary((ts.cdiv(width, lanes), rows, lanes), gates.dtype)
    seconds = panels.size * panels.dtype.itemsize * _GATHER_SECONDS_PER_BYTE
    program.launch(_gather, ts.cdiv(rows, _GATHERED_ROWS), table, source, mask, panels, seconds=seconds)
    across, down = ts.cdiv(width, _WIDE), ts.cdiv(height, _TALL)
    while across * down % program.threads and across * down < 4 * program.threads and height >= 24 * (down + 1):
        down += 1
    across = min(max(across, program.threads // down), panels.shape[0])
    seconds = product_seconds(program.target, (rows + _SUMMED_ROWS) * out.size)
    arguments = table.length, gates, panels, out, sums, accumulate
    program.launch(_weight_gradient, (across, down), *arguments, constants={"last": last}, seconds=seconds)


@kernel(checked=False)
def _gather(table: Table[ts.Tensor], source: ts.Tensor, mask: ts.Tensor | None, panels: ts.Tensor) -> None:
    """What a skipped step was given may be NaN, so its row is zero."""
    lanes, first = panels.static_size(2), ts.worker() * _GATHERED_ROWS
    for row in ts.range(first, ts.minimum(first + _GATHERED_ROWS, table.length[0])):
        place = table.places[row, 0], table.places[row, 1]
        own, taken = source.at(row) if source.ndim == 2 else source.at(*place), mask is None or mask[place].any()
        for panel in ts.range(panels.shape[0]):
            panels[panel, row, :] = ts.where(taken, own[ts.span(panel * lanes, lanes)].filled(0), 0)


def _own_range(count: ts.Tile, axis: int) -> tuple[ts.Tile, ts.Tile]:
    return count * ts.worker(axis) // ts.workers(axis), count * (ts.worker(axis) + 1) // ts.workers(axis)


@kernel(checked=False, flush_subnormals=True)
def _weight_gradient(
    length: ts.Tensor,
    gates: ts.Tensor,
    panels: ts.Tensor,
    out: ts.Tensor,
    sums: ts.Tensor | None,
    accumulate: ts.Tile,
    *,
    last: int,
) -> None:
    lanes, rows = panels.static_size(2), length[0]
    (first, end), (top, bottom) = _own_range(panels.shape[0], 0), _own_range(gates.shape[1], 1)
    own, tall = ts.span(top, _TALL, bottom - top), ts.span(0, _TALL, bottom - top)
    total, column_sums = ts.scratch((_TALL, lanes), gates.dtype), ts.var(ts.zeros(_TALL, ts.float64))

    def multiply(panel: ts.Tile, width: int) -> None:
        total[tall, :] = 0
        for start in ts.range(0, rows, _DEPTH):
            deep = ts.span(start, _DEPTH, rows - start)
            total[tall, :width] += gates[deep, own].T @ panels[panel, deep, :width]
        _put(out, (own, ts.span(panel * lanes, width)), total[tall, :width], accumulate)

    for panel in ts.range(first, end if last == lanes else ts.minimum(end, panels.shape[0] - 1)):
        multiply(panel, lanes)
    if last < lanes:
        with ts.when(end == panels.shape[0]):
            multiply(end - 1, last)
    if sums is not None:
        with ts.when(first == 0):
            for start in ts.range(0, rows, _SUMMED_ROWS):
                column_sums += gates[ts.span(start, _SUMMED_ROWS, rows - start), own].sum(0)
            _put(sums, (own,), column_sums, accumulate)


def _put(tensor: ts.Tensor, place: tuple[ts.Span, ...], tile: ts.Tile, accumulate: ts.Tile) -> None:
    with ts.when(accumulate):
        tensor[place] += tile
    with ts.otherwise():
        tensor[place] = tile


def add_input_gradient(
    program: Program, table: Table[Buffer], gates: Buffer, weights: Buffer, out: Buffer, accumulate: bool
) -> None:
    """`out` (+)= gates @ weights, at the table's places."""
    rows, width = gates.shape[0], int(out.shape[2])
    vector = program.target.vector_bytes // gates.dtype.itemsize
    columns = ts.cdiv(width, ts.cdiv(width, 3 * _WIDE // 2) * vector) * vector
    across, tall = ts.cdiv(width, columns), 4 if rows <= 4 else _TALL
    down = ts.cdiv(rows, tall)
    while across * down % program.threads and down < rows // 24:
        down += 1
    seconds = product_seconds(program.target, (rows + _SUMMED_ROWS) * weights.size)
    arguments, constants = (table, gates, weights, out, accumulate), {"tall": tall, "width": columns}
    program.launch(_input_gradient, (across, down), *arguments, constants=constants, seconds=seconds)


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
    (top, bottom), columns = _own_range(table.length[0], 1), ts.span(ts.worker(0) * width, width)
    own, live, wide = ts.span(top, tall, bottom - top), ts.span(0, tall, bottom - top), ts.span(0, width)
    total = ts.scratch((tall, (ts.cdiv(width, 16) | 1) * 16), gates.dtype)
    total[live, wide] = 0
    for start in ts.range(0, weights.shape[0], _DEPTH):
        deep = ts.span(start, _DEPTH, weights.shape[0] - start)
        total[live, wide] += gates[own, deep] @ weights[deep, columns]
    for row in ts.range(top, bottom):
        _put(out.at(table.places[row, 0], table.places[row, 1]), (columns,), total[row - top, wide], accumulate)
