"""`repeat_interleave` and its gradient on a GPU. Each block fills a fixed tile of the result, whatever the counts."""

from __future__ import annotations

import math
from typing import Any

import tilestep.language as ts
from tilestep.ops.gpu_products import add_offsets, tile_size
from tilestep.ops.repeat_interleave.counts import BAD_COUNTS, Runs
from tilestep.runtime.cuda import CudaProgram
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer

_TILE = 2048  # elements
_BLOCK = 256  # copies that are summed apart, which keeps the rounding error of a long run small


def _runs(program: CudaProgram, counts: int | Buffer, rows: int, total: int) -> Runs:
    """Counts in a buffer are checked on the GPU. If they are bad, no later launch runs."""
    if isinstance(counts, int):
        return Runs(counts, None)
    if counts.size != 1 or not rows:
        return Runs(None, add_offsets(program, counts, total, BAD_COUNTS) if rows else None)
    add_offsets(program, counts, total // rows, BAD_COUNTS)
    return Runs(total // rows, None)


def _launch(program: CudaProgram, body: Any, source: Buffer | None, out: Buffer, *rest: Any, **constants: Any) -> None:
    """`out` is [outer, rows, width]."""
    tile: list[int] = []
    for size in reversed(out.shape):
        tile.insert(0, tile_size(size, _TILE // math.prod(tile), 1))
    grid = [ts.cdiv(size, step) for size, step in zip(out.shape, tile, strict=True)][::-1]
    program.note(f"schedule: blocks of {' x '.join(map(str, tile))} elements of the result")
    program.launch(body, grid, source, out, *rest, constants={"tile": tuple(tile), **constants})


def _own(tile: tuple[int, ...]) -> list[Any]:
    return [ts.span(ts.worker(2 - axis) * size, size) for axis, size in enumerate(tile)]


def add_repeat(program: CudaProgram, x: Buffer | None, counts: int | Buffer, rows: int, out: Buffer) -> None:
    """`x` is [outer, rows, width], or None for each row's own index."""
    runs = _runs(program, counts, rows, out.shape[1])
    if out.size:
        # Dividing takes far longer in 64 bits.
        _launch(program, _repeat, x, out, runs, rows.bit_length(), narrow=out.shape[1] + _TILE < 1 << 31)


@kernel(checked=False)
def _repeat(
    x: ts.Tensor | None, out: ts.Tensor, runs: Runs, halvings: ts.Tile, *, tile: tuple[int, ...], narrow: bool
) -> None:
    slabs, copies, columns = _own(tile)
    position = ts.minimum(copies.start + ts.arange(copies.size), out.shape[1] - 1)
    if runs.offsets is None:
        dtype = ts.uint32 if narrow else ts.int64
        row = position.astype(dtype) // runs.count.astype(dtype)
    else:  # the last row that begins at or before each position
        row = found = ts.var(ts.zeros(copies.size, ts.int64))
        for bit in ts.range(halvings - 1, -1, -1):
            further = ts.minimum(found + (1 << bit), runs.offsets.shape[0] - 1)
            found.set(ts.where(runs.offsets[further] <= position, further, found))
    out[slabs, copies, columns] = row[None, :, None].astype(out.dtype) if x is None else x[slabs, row, columns]


def add_gradient(program: CudaProgram, grad: Buffer, counts: int | Buffer, rows: int, out: Buffer) -> None:
    """Both are [outer, rows, width]."""
    runs = _runs(program, counts, rows, grad.shape[1])
    if out.size:
        _launch(program, _sum_copies, grad, out, runs)


@kernel(checked=False)
def _sum_copies(grad: ts.Tensor, out: ts.Tensor, runs: Runs, *, tile: tuple[int, ...]) -> None:
    slabs, rows, columns = _own(tile)
    row = ts.minimum(rows.start + ts.arange(rows.size), out.shape[1] - 1)
    first, zeros = runs.start(row), ts.zeros(tile, ts.arithmetic_type(out.dtype))
    count = runs.start(row + 1) - first
    total, most = ts.var(zeros), count.max()
    for block in ts.range(0, most, _BLOCK):
        part = ts.var(zeros)
        for copy in ts.range(block, ts.minimum(block + _BLOCK, most)):
            term = grad[slabs, ts.minimum(first + copy, grad.shape[1] - 1), columns]
            part += ts.where((copy < count)[None, :, None], term, 0).filled(0)
        total += part
    out[slabs, rows, columns] = total
