"""The gradient of `repeat_interleave`: the sum over each row's copies."""

from __future__ import annotations

from typing import Any

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import Runs, offsets_of, share_of, single_count, workers_for
from tilestep.ops.repeat_interleave.schedule import folded
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_BLOCK = 256  # tiles that are summed apart, which keeps the rounding error of a long run small


def add_gradient(program: Program, grad: Buffer, counts: int | Buffer, axis: int | None, out: Buffer) -> None:
    """Adds launches that fill `out`, shaped like x, from the gradient of the result. Both are dense, of a float type.

    `counts` and `axis` are as for `add_repeat`.
    """
    (outer, rows, width), total = folded(out.shape, axis), folded(grad.shape, axis)[1]
    count = single_count(program, counts, rows, total)
    runs = Runs(count, offsets_of(program, counts, total) if count is None and isinstance(counts, Buffer) else None)
    lanes = program.target.lanes * (1 if width < 2 * program.target.lanes else 4)
    across = "copies" if width == 1 else "columns"
    program.notes.append(f"schedule: sums with {lanes} {across} to a tile, because a row has {width:,} element(s)")
    if out.size:
        workers = workers_for(program, (grad.size + out.size) * out.dtype.itemsize)
        grid = (workers, 1) if outer * rows < 8 * workers and width >= 2 * workers * lanes else (1, workers)
        columns = () if width == 1 else (width,)
        args = grad.reshape(outer, total, *columns), out.reshape(outer, rows, width), runs
        seconds = grad.size * 1e-10 + outer * rows * 1e-9
        program.launch(_sum_copies, grid, *args, constants={"lanes": lanes}, seconds=seconds)


@kernel(checked=False)
def _sum_copies(grad: ts.Tensor, out: ts.Tensor, runs: Runs, *, lanes: int) -> None:
    """If `grad` has no axis of columns, a tile lies along the copies."""
    outer, rows, width = out.shape
    (left, right), (begin, end) = share_of(width, 0), share_of(outer * rows, 1)
    wide, step = ts.float64 if out.dtype == ts.float64 else ts.float32, lanes if grad.ndim == 2 else 1

    def sums(slab: ts.Tile, row: ts.Tile, columns: Any = None) -> ts.Tile:
        first, stop = runs.start(row), runs.start(row + 1)

        def load(copy: ts.Tile) -> ts.Tile:
            tile = grad[slab, copy, columns] if columns else grad[slab, ts.span(copy, lanes, stop - copy)]
            return tile.astype(wide).filled(0)

        # A short run of single numbers needs no loop, whose end would be hard to predict.
        total = ts.var(ts.zeros(lanes, wide) if columns else load(first))
        for block in ts.range(first if columns else first + step, stop, _BLOCK * step):
            part = ts.var(ts.zeros(lanes, wide))
            for copy in ts.range(block, ts.minimum(block + _BLOCK * step, stop), step):
                part += load(copy)
            total += part
        return total.get()

    for slab in ts.range(begin // rows, ts.cdiv(end, rows)):
        for row in ts.range(ts.maximum(begin - slab * rows, 0), ts.minimum(end - slab * rows, rows)):
            if grad.ndim == 2:
                out[slab, row, 0] = sums(slab, row).sum().astype(out.dtype)
            else:
                for column in ts.range(left, right, lanes):
                    columns = ts.span(column, lanes, right - column)
                    out[slab, row, columns] = sums(slab, row, columns).astype(out.dtype)
