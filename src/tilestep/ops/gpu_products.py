"""Large plain products, column sums and prefix sums on a GPU."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.ops.copying import add_sum
from tilestep.runtime.cuda import CudaProgram
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer

_LEAST_SLICES = 16  # that are worth a block of their own
_SUM_ROWS, _SUM_COLUMNS = 32, 128
_SCAN = 2048


def tile_size(size: int, most: int, least: int = 16) -> int:
    return max(least, min(most, ts.next_power_of_two(max(1, size))))


def _splits(program: CudaProgram, blocks: int, slices: int) -> int:
    """A long sum is divided among idle processors. Its parts are added in order, so that a run can be repeated."""
    return max(1, min(2 * program.gpu.processors // blocks, slices // _LEAST_SLICES))


def add_product(program: CudaProgram, a: Buffer, b: Buffer, out: Buffer, bias: Buffer | None = None) -> None:
    """`out = a @ b + bias`, with b rounded to the type of a."""
    (height, depth), width = a.shape, b.shape[1]
    most, step = (128, 32) if program.gpu.uses_tensor_cores(a.dtype) else (64, 16)
    tile = tile_size(height, most), step, tile_size(width, most)
    grid, slices = (ts.cdiv(width, tile[2]), ts.cdiv(height, tile[0])), ts.cdiv(depth, step)
    splits = 1 if bias or not out.size else _splits(program, grid[0] * grid[1], slices)
    parts = out.view(None) if splits == 1 else program.temporary((splits, *out.shape), ts.arithmetic_type(a.dtype))
    turned = tuple(factor.strides[0] < factor.strides[1] for factor in (a, b))  # each is read along its dense axis
    factors = [factor.transpose(1, 0) if turn else factor for factor, turn in zip((a, b), turned, strict=True)]
    constants = {"tile": tile, "turned": turned}
    program.launch(_product, (*grid, splits), *factors, bias, parts, ts.cdiv(slices, splits), constants=constants)
    if splits > 1:
        add_sum(program, parts, out)


@kernel(checked=False)
def _product(
    a: ts.Tensor,
    b: ts.Tensor,
    bias: ts.Tensor | None,
    out: ts.Tensor,
    slices: ts.Tile,
    *,
    tile: tuple[int, int, int],
    turned: tuple[bool, bool],
) -> None:
    height, step, width = tile
    rows, columns = ts.span(ts.worker(1) * height, height), ts.span(ts.worker(0) * width, width)
    total = ts.var(ts.zeros((height, width), ts.arithmetic_type(a.dtype)))
    for number in ts.range(ts.worker(2) * slices, (ts.worker(2) + 1) * slices):
        inner = ts.span(number * step, step)
        left = a[inner, rows].T if turned[0] else a[rows, inner]
        right = b[columns, inner].T if turned[1] else b[inner, columns]
        total += left.filled(0) @ right.astype(a.dtype).filled(0)
    out[ts.worker(2), rows, columns] = total if bias is None else total + bias[columns]


def add_column_sums(program: CudaProgram, matrix: Buffer, out: Buffer) -> None:
    bands, slices = ts.cdiv(out.size, _SUM_COLUMNS), ts.cdiv(matrix.shape[0], _SUM_ROWS)
    splits = _splits(program, bands, slices)
    parts = out.view(None) if splits == 1 else program.temporary((splits, out.size), ts.arithmetic_type(matrix.dtype))
    program.launch(_column_sums, (bands, splits), matrix, parts, ts.cdiv(slices, splits))
    if splits > 1:
        add_sum(program, parts, out)


@kernel(checked=False)
def _column_sums(matrix: ts.Tensor, out: ts.Tensor, slices: ts.Tile) -> None:
    columns = ts.span(ts.worker(0) * _SUM_COLUMNS, _SUM_COLUMNS)
    total = ts.var(ts.zeros((_SUM_ROWS, _SUM_COLUMNS), ts.arithmetic_type(matrix.dtype)))
    for number in ts.range(ts.worker(1) * slices, (ts.worker(1) + 1) * slices):
        total += matrix[ts.span(number * _SUM_ROWS, _SUM_ROWS), columns].filled(0)
    out[ts.worker(1), columns] = total.sum(0)


def add_offsets(program: CudaProgram, counts: Buffer, total: int, complaint: str) -> Buffer:
    """The sums of the first 0, 1, ... counts. If one is negative or all do not make `total`, no later launch runs."""
    chunks, constants = max(1, ts.cdiv(counts.size, _SCAN)), {"complaint": complaint}
    offsets, starts = program.temporary((counts.size + 1,), ts.int64), None
    if chunks > 1:
        sums = program.temporary((chunks,), ts.int64)
        program.launch(_scan, chunks, counts, None, sums, None, total, constants=constants)
        starts = add_offsets(program, sums, total, complaint)
    program.launch(_scan, chunks, counts, starts, None, offsets, total, constants=constants)
    return offsets


@kernel(checked=False)
def _scan(
    counts: ts.Tensor,
    starts: ts.Tensor | None,
    sums: ts.Tensor | None,
    offsets: ts.Tensor | None,
    total: ts.Tile,
    *,
    complaint: str,
) -> None:
    first = ts.worker() * _SCAN
    own = counts[ts.span(first, _SCAN)].astype(ts.int64)
    running = own.cumsum()
    # While both stay within the total, no sum can wrap around.
    ts.check((own >= 0) & (own <= total) & (running <= total), complaint, ValueError)
    if sums is not None:
        sums[ts.worker()] = own.sum()
    if offsets is not None:
        if starts is None:
            ts.check(own.sum() == total, complaint, ValueError)
        offsets[ts.span(first + 1, _SCAN)] = running if starts is None else running + starts[ts.worker()]
        with ts.when(first == 0):
            offsets[0] = 0
