"""The gradient of `repeat_interleave`: the sum over each row's copies."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import Runs, offsets_of, share_of, single_count, workers_for
from tilestep.ops.repeat_interleave.schedule import folded
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_BLOCK = 256  # copies that are summed apart, which keeps the rounding error of a long run small


def add_gradient(program: Program, grad: Buffer, counts: int | Buffer, axis: int | None, out: Buffer) -> None:
    """Adds launches that fill `out`, shaped like x, from the gradient of the result. Both are dense, of a float type.

    `counts` and `axis` are as for `add_repeat`.
    """
    (outer, rows, width), total = folded(out.shape, axis), folded(grad.shape, axis)[1]
    count = single_count(program, counts, rows, total)
    runs = Runs(count, offsets_of(program, counts, total) if count is None and isinstance(counts, Buffer) else None)
    lanes = 1 if width == 1 else program.target.lanes * (1 if width < 2 * program.target.lanes else 4)
    program.notes.append(f"schedule: sums over each row's copies, {lanes} column(s) at a time, as a row has {width:,}")
    if out.size:
        workers = workers_for(program, (grad.size + out.size) * out.dtype.itemsize)
        grid = (workers, 1) if outer * rows < 8 * workers and width >= 2 * workers * lanes else (1, workers)
        args = grad.reshape(outer, total, width), out.reshape(outer, rows, width), runs
        seconds = (grad.size + out.size) * (1e-10 + 5e-10 / width)
        program.launch(_sum_copies, grid, *args, constants={"lanes": lanes}, seconds=seconds)


@kernel(checked=False)
def _sum_copies(grad: ts.Tensor, out: ts.Tensor, runs: Runs, *, lanes: int) -> None:
    outer, rows, width = out.shape
    (left, right), (begin, end) = share_of(width, 0), share_of(outer * rows, 1)
    zeros = ts.zeros(lanes, ts.float64 if out.dtype == ts.float64 else ts.float32)

    def block_sum(slab: ts.Tile, first: ts.Tile, stop: ts.Tile, columns: object) -> ts.Tile:
        part = ts.var(zeros)
        for copy in ts.range(first, ts.minimum(first + _BLOCK, stop)):
            part += grad[slab, copy, columns].filled(0)
        return part.get()

    def sum_columns(slab: ts.Tile, row: ts.Tile, columns: object) -> None:
        first, stop = runs.start(row), runs.start(row + 1)
        total = ts.var(block_sum(slab, first, stop, columns))
        for block in ts.range(first + _BLOCK, stop, _BLOCK):
            total += block_sum(slab, block, stop, columns)
        out[slab, row, columns] = total.astype(out.dtype)

    for slab in ts.range(begin // rows, ts.cdiv(end, rows)):
        for row in ts.range(ts.maximum(begin - slab * rows, 0), ts.minimum(end - slab * rows, rows)):
            if lanes == 1:
                sum_columns(slab, row, ts.span(0, 1, 1))
            else:
                for column in ts.range(left, right, lanes):
                    sum_columns(slab, row, ts.span(column, lanes, right - column))
