"""The kernels that write the output.

They move bytes, so that one kernel serves every element type. Short pieces are written as whole vectors, each over
the excess of the one before; only at the `end` of a worker's share is a vector cut short. Where `x` is None, row i
is the one number i, and `out` has that number's type.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import BAD_COUNTS, Runs, at_most
from tilestep.runtime.kernel import kernel


class Sizes(NamedTuple):
    """[outer, rows, width] becomes [outer, total, width]."""

    outer: Any
    rows: Any
    total: Any
    width: Any


class Steps(NamedTuple):
    """A recipe for one slab of output. Step s shuffles the vector at `sources[s]` into the one at `targets[s]`."""

    sources: Any
    targets: Any  # and last, the size of a slab
    picks: Any  # for each byte of the slab, its place in the source vector
    count: Any  # one element: the number of steps


def _whole(start: Any, lanes: int) -> Any:
    return ts.span(start, lanes, lanes)


def _fill(out: ts.Tensor, at: Any, size: Any, end: Any, vector: ts.Tile, step: Any) -> None:
    """Covers `size` elements with a vector that repeats after `step`."""
    (lanes,) = vector.shape
    for i in ts.range(ts.cdiv(size, step)):
        to = at + i * step
        with ts.when(to + lanes <= end):
            out[_whole(to, lanes)] = vector
        with ts.otherwise():
            out[ts.span(to, lanes, end - to)] = vector


@kernel(checked=False)
def copy_rows(
    x: ts.Tensor | None,
    out: ts.Tensor,
    runs: Runs,
    sizes: Sizes,
    share: ts.Tile,
    cycle: ts.Tensor | None,
    *,
    lanes: int,
) -> None:
    """Each worker writes `share` rows of output, or a band of their columns. Rows within a vector come with `cycle`."""
    outer, rows, total, width = sizes
    begin = ts.worker(1) * share
    end = ts.minimum(begin + share, outer * total)
    first_slab, last_slab = begin // total, (end - 1) // total
    first_row, last_row = runs.row_at(begin - first_slab * total), runs.row_at(end - 1 - last_slab * total)
    band = width // ts.workers() & -lanes
    left = ts.worker() * band
    right = ts.where(ts.worker() + 1 == ts.workers(), width, left + band)
    step = lanes - lanes % width
    for slab in ts.range(first_slab, last_slab + 1):
        for row in ts.range(
            ts.where(slab == first_slab, first_row, 0), ts.where(slab == last_slab, last_row + 1, rows)
        ):
            low = ts.maximum(slab * total + runs.start(row), begin)
            high = ts.minimum(slab * total + runs.start(row + 1), end)
            if x is None:
                _fill(out, low, high - low, end, ts.full(lanes, row, out.dtype), lanes)
            elif cycle is not None:
                vector = ts.take(x[slab, row, ts.span(0, lanes)], cycle[_whole(0, lanes)])
                _fill(out, low * width, (high - low) * width, end * width, vector, step)
            else:
                _copy_band(x.at(slab, row), out, low, high, width, left, right - lanes, lanes)


def _copy_band(
    row: ts.Tensor, out: ts.Tensor, low: Any, high: Any, width: Any, left: Any, last: Any, lanes: int
) -> None:
    for copy in ts.range(low, high):
        for column in ts.range(left, last, lanes):
            out[_whole(copy * width + column, lanes)] = row[_whole(column, lanes)]
        out[_whole(copy * width + last, lanes)] = row[_whole(last, lanes)]


@kernel(checked=False)
def spread_rows(
    x: ts.Tensor | None,
    out: ts.Tensor,
    counts: ts.Tensor,
    offsets: ts.Tensor,
    sizes: Sizes,
    chunk: ts.Tile,
    cycle: ts.Tensor | None,
    *,
    lanes: int,
    window: int,
    stores: int,
) -> None:
    """Each worker takes a chunk of tiny rows. It makes `stores` stores whatever the count, so no branch depends on it."""
    _, rows, total, width = sizes
    slab, first = ts.worker(1), ts.worker() * chunk
    at = ts.var((slab * total + offsets[ts.worker()]) * width)
    end = (slab * total + offsets[ts.worker() + 1]) * width
    step, most = lanes - lanes % width, lanes // width * stores
    last = ts.minimum(first + chunk, rows)
    picks = None if cycle is None else cycle[_whole(0, lanes)]

    def vector(row: ts.Tile, valid: Any) -> ts.Tile:
        if x is None:
            return ts.full(lanes, row, out.dtype)
        return ts.take(x[ts.span((slab * rows + row) * width, window, valid)], picks)

    def carefully(row: ts.Tile, count: ts.Tile) -> None:
        # Another thread may have changed the counts since they were checked.
        ts.check(at_most(count, (end - at) // width), BAD_COUNTS, ValueError)
        _fill(out, at, count * width, end, vector(row, width), step)

    roomy_rows = ts.maximum(first, last - (window - 1) // width)
    roomy_end = end - stores * lanes
    for row in ts.range(first, roomy_rows):
        count = counts[row].astype(ts.int64)
        with ts.when(at_most(count, most) & (at <= roomy_end)):
            for i in range(stores):
                out[_whole(at + i * step, lanes)] = vector(row, window)
        with ts.otherwise():
            carefully(row, count)
        at += count * width
    for row in ts.range(roomy_rows, last):
        count = counts[row].astype(ts.int64)
        carefully(row, count)
        at += count * width


@kernel(checked=False)
def list_steps(offsets: ts.Tensor, steps: Steps, sizes: Sizes, cycle: ts.Tensor, *, lanes: int) -> None:
    """Takes the rows a vector at a time, and lists the steps that write their copies."""
    _, rows, total, width = sizes
    together, count = lanes // width, ts.var(0)
    for group in ts.range(ts.cdiv(rows, together)):
        first, last = group * together, ts.minimum((group + 1) * together, rows)
        for row in ts.range(first, last):
            picks = cycle[_whole(0, lanes)] + ((row - first) * width).astype(ts.uint8)
            at, stop = ts.var(offsets[row] * width), offsets[row + 1] * width
            steps.picks[_whole(at, lanes)] = picks
            with ts.when(stop - at > lanes):
                _fill(steps.picks, at, stop - at, stop, picks, together * width)
        for target in ts.range(offsets[first] * width, offsets[last] * width, lanes):
            steps.sources[count], steps.targets[count] = first * width, target
            count += 1
    steps.picks[_whole(total * width, lanes)] = 0
    steps.targets[count], steps.count[0] = total * width, count


@kernel(checked=False)
def shuffle(x: ts.Tensor, out: ts.Tensor, steps: Steps, sizes: Sizes, share: ts.Tile, *, lanes: int) -> None:
    """Each worker follows the steps, or a part of them, for `share` slabs. The last slab may be cut short."""
    outer, rows, total, width = sizes
    first, last = (steps.count[0] * (ts.worker() + i) // ts.workers() for i in (0, 1))
    stop = ts.minimum((ts.worker(1) + 1) * share, outer)
    for slab in ts.range(ts.worker(1) * share, stop):
        final = ts.where(ts.workers() == 1, stop - 1, slab)
        end = ts.minimum(final * total * width + steps.targets[last], out.shape[0])
        source, target = slab * rows * width, slab * total * width
        source_room, target_room = x.shape[0] - lanes - source, end - lanes - target
        for step in ts.range(first, last):
            at, to = steps.sources[step], steps.targets[step]
            picks = steps.picks[_whole(to, lanes)]
            with ts.when((at <= source_room) & (to <= target_room)):
                out[_whole(target + to, lanes)] = ts.take(x[_whole(source + at, lanes)], picks)
            with ts.otherwise():
                out[ts.span(target + to, lanes, end - target - to)] = ts.take(x[ts.span(source + at, lanes)], picks)
