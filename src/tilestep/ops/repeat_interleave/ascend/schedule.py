"""`repeat_interleave` on an NPU. Long rows are copied by the transfer engines, and short ones gathered in vectors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.backends.ascend.chips import VECTOR_CORES
from tilestep.ops.repeat_interleave.arguments import Repeats, index_type
from tilestep.ops.repeat_interleave.counts import Runs, offsets_of, share_of, share_offsets_of, single_count
from tilestep.runtime.arrays import as_array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_WORDS = {1: ts.uint8, 2: ts.int16, 4: ts.int32}
_TILE_BYTES = 16 << 10
_SHORT_ROW = 32  # bytes; a transfer moves nothing smaller at full speed
_PICKS = 4096  # elements that one gather gives
_MOST_COPIES = 64  # of one row, in one transfer
_MANY_ROWS = 256  # for each core, to make a parallel prefix sum pay


def add_call(program: Program, x: Any, repeats: Any = None, axis: Any = None, *, output_size: Any = None) -> None:
    """Takes what `ts.repeat_interleave` does."""
    source = None if repeats is None else as_array(x, "x")
    how = Repeats(x, None, axis, output_size) if source is None else Repeats(repeats, source.shape, axis, output_size)
    how.explain()
    if source is None:
        dtype = index_type(how.arrays[0].dtype, how.rows)
        counts, out = how.declare(program), program.output("y", how.shape, dtype)
        add_repeat(program, None, counts, how.rows, out.reshape(1, how.total, 1))
        return
    rows = program.input("x", source.shape, source.dtype).reshape(how.outer, how.rows, how.inner)
    counts, out = how.declare(program), program.output("y", how.shape, source.dtype)
    add_repeat(program, rows, counts, how.rows, out.reshape(how.outer, how.total, how.inner))


def add_repeat(program: Program, x: Buffer | None, counts: int | Buffer, rows: int, out: Buffer) -> None:
    """`x` and `out` are dense [outer, rows, width]. With no `x`, each row is its own index."""
    if x is not None:
        word = _WORDS[math.gcd(4, x.dtype.itemsize)]
        x, out = (b.reshape(*b.shape[:2], b.shape[2] * b.dtype.itemsize // word.itemsize, dtype=word) for b in (x, out))
    outer, total, width = out.shape
    short, workers = width * out.dtype.itemsize < _SHORT_ROW, VECTOR_CORES * program.threads
    count = single_count(program, counts, rows, total)

    def note(name: str, reason: str) -> None:
        program.note(f"schedule: {name}, because {reason}")

    if not out.size:
        note("nothing", "the output is empty")
        if count is None and isinstance(counts, Buffer):
            offsets_of(program, counts, total)
    elif count is not None and x is not None and short and count * width <= _PICKS // 8:
        note("one count, by shuffles", "the copies of a row are short, and their pattern is periodic")
        period = min(_PICKS // (count * width), outer * rows)
        targets = np.arange(period * count * width, dtype=np.int32)
        _add_shuffle(
            program, x, out, program.constant(targets // (count * width) * width + targets % width), period * width
        )
    elif count is not None and x is not None and count <= outer * rows:
        note("one count, by rows", "a block of rows can be stored once for each copy")
        tile = _tile(outer * rows, width, out.dtype)
        grid = ts.cdiv(width, tile[1]), ts.cdiv(outer * rows, tile[0])
        views = x.reshape(outer * rows, width), out.reshape(outer * rows, count, width)
        program.launch(_store_blocks, grid, *views, constants={"tile": tile})
    elif count is not None:
        note("one count, by rows", "there are few rows")
        _add_copies(program, x, out, Runs(count, None), workers)
    elif isinstance(counts, Buffer) and x is not None and short and outer > 2 and max(rows, total) * width <= _PICKS:
        note("a count per row, by shuffles", "rows are tiny, and many slabs share one table of shuffles")
        picks = program.temporary((total * width,), ts.int32)
        program.launch(_list_picks, 1, offsets_of(program, counts, total), picks, constants={"width": width})
        _add_shuffle(program, x, out, picks, rows * width)
    elif isinstance(counts, Buffer) and rows >= _MANY_ROWS * VECTOR_CORES:
        note("many counts, by a parallel prefix sum", "one core would take long to add them up")
        workers = min(workers, rows // _MANY_ROWS)
        tile, starts = (
            _tile(min(ts.cdiv(2 * total, rows), _MOST_COPIES), width, out.dtype),
            share_offsets_of(program, counts, total, workers),
        )
        program.launch(_spread_rows, (workers, outer), x, out, counts, starts, constants={"tile": tile})
    elif isinstance(counts, Buffer):
        note("a count per row, by rows", "each core can take an equal share of the output")
        _add_copies(program, x, out, Runs(None, offsets_of(program, counts, total)), workers)


def _tile(rows: int, width: int, dtype: ts.DType) -> tuple[int, int]:
    columns = min(width, _TILE_BYTES // dtype.itemsize)
    return max(1, min(rows, _TILE_BYTES // max(_SHORT_ROW, columns * dtype.itemsize))), columns


def _add_shuffle(program: Program, x: Buffer, out: Buffer, picks: Buffer, period: int) -> None:
    """Each `period` elements of `x` give `picks.size` of `out`."""
    workers = min(VECTOR_CORES * program.threads, ts.cdiv(x.size, period))
    program.launch(_shuffle, workers, x.reshape(x.size), out.reshape(out.size), picks, constants={"period": period})


def _add_copies(program: Program, x: Buffer | None, out: Buffer, runs: Runs, workers: int) -> None:
    outer, total, width = out.shape
    tile = _tile(min(ts.cdiv(2 * total, x.shape[1] if x else total), _MOST_COPIES), width, out.dtype)
    program.launch(_copy_rows, (min(total, ts.cdiv(workers, outer)), outer), x, out, runs, constants={"tile": tile})


@kernel(checked=False)
def _store_blocks(x: ts.Tensor, out: ts.Tensor, *, tile: tuple[int, int]) -> None:
    """`out` is [rows, copies, width]."""
    rows, columns = ts.span(ts.worker(1) * tile[0], tile[0]), ts.span(ts.worker(0) * tile[1], tile[1])
    block = x[rows, columns]
    for copy in ts.range(out.shape[1]):
        out[rows, copy, columns] = block


@kernel(checked=False)
def _shuffle(x: ts.Tensor, out: ts.Tensor, picks: ts.Tensor, *, period: int) -> None:
    pattern, window = picks[:], 1 << (period - 1).bit_length()
    for slab in ts.range(*share_of(ts.cdiv(x.shape[0], period), 0)):
        first, size = slab * period, pattern.shape[0]
        out[ts.span(slab * size, size)] = ts.take(x[ts.span(first, window)], pattern)


@kernel(checked=False)
def _list_picks(offsets: ts.Tensor, picks: ts.Tensor, *, width: int) -> None:
    lanes = ts.arange(width, ts.int32)
    for row in ts.range(offsets.shape[0] - 1):
        own = lanes + row * width
        for copy in ts.range(offsets[row], offsets[row + 1]):
            picks[ts.span(copy * width, width, width)] = own


def _write_copies(x: ts.Tensor | None, out: ts.Tensor, row: Any, first: Any, end: Any, tile: tuple[int, int]) -> None:
    """Fills rows `first` to `end` of this worker's slab with one row of x."""
    with ts.when(first < end):
        for column in ts.range(0, out.shape[2], tile[1]):
            columns = ts.span(column, tile[1])
            copies = (
                ts.full(tile, row, out.dtype) if x is None else ts.broadcast_to(x[ts.worker(1), row, columns], tile)
            )
            for at in ts.range(first, end, tile[0]):
                out[ts.worker(1), ts.span(at, tile[0], end - at), columns] = copies


@kernel(checked=False)
def _copy_rows(x: ts.Tensor | None, out: ts.Tensor, runs: Runs, *, tile: tuple[int, int]) -> None:
    first, end = share_of(out.shape[1], 0)
    for row in ts.range(runs.row_at(first), runs.row_at(end - 1) + 1):
        _write_copies(x, out, row, ts.maximum(runs.start(row), first), ts.minimum(runs.start(row + 1), end), tile)


@kernel(checked=False)
def _spread_rows(
    x: ts.Tensor | None, out: ts.Tensor, counts: ts.Tensor, starts: ts.Tensor, *, tile: tuple[int, int]
) -> None:
    at = ts.var(starts[ts.worker(0)])
    for row in ts.range(*share_of(counts.shape[0], 0)):
        end = at + counts[row].astype(ts.int64)
        _write_copies(x, out, row, at.get(), end, tile)
        at.set(end)
