"""Counts: checking them, and turning them into the positions where each row's copies begin."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.runtime.arrays import Array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import maximum, minimum

_BLOCK = 1024  # counts that are added up between checks; that many sizes of real arrays cannot overflow
_MOST_ROWS = 1 << 52  # more than any memory holds
_SMALLEST_SHARE, _LONG_SHARE = 32 << 10, 16 << 20  # bytes
BAD_COUNTS = "repeats must not be negative, and must add up to the size of the output"


class Runs(NamedTuple):
    """Where the copies of each row lie along the output's axis. One of the fields is None."""

    count: Any
    offsets: Any

    def start(self, row: Any) -> Any:
        return row * self.count if self.offsets is None else self.offsets[row]

    def row_at(self, position: Any) -> Any:
        """The row that is copied to `position`."""
        if self.offsets is None:
            return position // self.count
        low, high = ts.var(0), ts.var(self.offsets.shape[0] - 1)
        for _ in ts.range(60):
            with ts.when(high - low > 1):
                middle = (low + high) >> 1
                before = self.offsets[middle] <= position
                low.set(ts.where(before, middle, low))
                high.set(ts.where(before, high, middle))
        return low.get()


def single_count(program: Program, counts: int | Buffer, rows: int, total: int) -> int | None:
    """The count that all rows share, if there is one. A buffer that holds it is checked at run time."""
    if not isinstance(counts, Buffer):
        return counts
    if counts.size != 1:
        return None
    if not rows:
        program.launch(_check_sign, 1, counts, seconds=0)
        return 0
    offsets_of(program, counts, total // rows)
    return total // rows


def check_total(counts: int | Buffer, rows: int, total: int) -> None:
    """What the sizes alone can show. A program serves all calls whose sizes compare as its own do."""
    if isinstance(counts, Buffer):
        agrees = counts.size == rows or (counts.size == 1 and total == (rows and total // rows * rows))
    else:
        agrees = total == rows * counts
    if not agrees:
        raise ValueError(BAD_COUNTS)


def add_total(program: Program, counts: Buffer, rows: int, total: Buffer) -> None:
    """Adds the launch that checks the counts of so many rows, and puts the number of their copies in `total`."""
    if counts.size not in (1, rows):
        raise ValueError(BAD_COUNTS)
    times = rows if counts.size == 1 else 1
    program.launch(_add_up, 1, counts, total.view(None), times, seconds=counts.size * 1.5e-10)


def offsets_of(program: Program, counts: Buffer, total: int, slabs: int = 1) -> Buffer:
    """Adds the launch that checks `counts` and sums them up, `slabs` times in a row. The result can be trusted."""
    offsets = program.temporary((slabs * counts.size + 1,), ts.int64)
    program.launch(_prefix_sums, 1, counts, offsets, total, seconds=counts.size * 5e-10)
    return offsets


def share_offsets_of(program: Program, counts: Buffer, total: int, workers: int) -> Buffer:
    """The same for the first row of each worker's share only, in parallel. `total` is the size of a real array."""
    sums = program.temporary((workers,), ts.int64)
    program.launch(_share_sums, workers, counts, sums, total, seconds=counts.size * 1.5e-10)
    return offsets_of(program, sums, total)


def workers_for(program: Program, size: int) -> int:
    """How many shares to cut `size` bytes of output into.

    One long share a thread is much the quickest: threads then fault in different pages, and keep to their own caches.
    """
    threads = maximum(1, minimum(program.threads, size // _SMALLEST_SHARE))
    return threads * maximum(1, size // (program.threads * _LONG_SHARE))


def share_of(size: Any, axis: int) -> tuple[ts.Tile, ts.Tile]:
    """This worker's part of range(size), split along an axis of the grid."""
    each, rest = size // ts.workers(axis), size % ts.workers(axis)
    first = ts.worker(axis) * each + ts.minimum(ts.worker(axis), rest)
    return first, first + each + (ts.worker(axis) < rest)


def at_most(x: Any, limit: Any) -> ts.Tile:
    """0 <= x <= limit, in one comparison."""
    return x.astype(ts.uint64) <= limit.astype(ts.uint64)


@kernel(checked=False)
def _check_sign(counts: ts.Tensor) -> None:
    ts.check(counts[0] >= 0, BAD_COUNTS, ValueError)


@kernel(checked=False)
def _prefix_sums(counts: ts.Tensor, offsets: ts.Tensor, total: ts.Tile) -> None:
    so_far = ts.var(0)
    offsets[0] = 0
    for row in ts.range(counts.shape[0]):
        count = counts[row].astype(ts.int64)
        ts.check(at_most(count, total - so_far), BAD_COUNTS, ValueError)
        so_far += count
        offsets[row + 1] = so_far
    ts.check(so_far == total, BAD_COUNTS, ValueError)
    for row in ts.range(counts.shape[0] + 1, offsets.shape[0]):
        offsets[row] = offsets[row - counts.shape[0]] + total


@kernel(checked=False)
def _share_sums(counts: ts.Tensor, sums: ts.Tensor, total: ts.Tile) -> None:
    sums[ts.worker()] = _checked_sum(counts, *share_of(counts.shape[0], 0), total)


@kernel(checked=False)
def _add_up(counts: ts.Tensor, total: ts.Tensor, times: ts.Tile) -> None:
    total[0] = _checked_sum(counts, 0, counts.shape[0], _MOST_ROWS // ts.maximum(times, 1)) * times


def _checked_sum(counts: ts.Tensor, first: Any, last: Any, most: ts.Tile) -> ts.Tile:
    so_far = ts.var(0)
    for block in ts.range(first, last, _BLOCK):
        some = counts[ts.span(block, _BLOCK, last - block)].astype(ts.int64)
        so_far += some.sum()
        ts.check(at_most(some.astype(ts.uint64).max(), most) & at_most(so_far, most), BAD_COUNTS, ValueError)
    return so_far.get()


def exact_sum(counts: Array, name: str) -> int:
    """What the kernels above check, with the offending value named. The sum cannot overflow."""
    if (wrong := np.flatnonzero(counts < 0)).size:
        raise ValueError(f"{name}[{wrong[0]}] is {counts.flat[wrong[0]]}; expected a count of 0 or more") from None
    safe = int(counts.max(initial=0)) * counts.size < 1 << 63
    return int(counts.sum(dtype=np.int64 if safe else object))
