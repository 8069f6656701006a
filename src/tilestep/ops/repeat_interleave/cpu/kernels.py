"""The kernels that write the output.

They move bytes, so that one kernel serves every element type. Short pieces are written as whole vectors, each over
the excess of the one before; only at the `end` of a worker's share is a vector cut short. Where `x` is None, row i
is the one number i, and `out` has that number's type.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import BAD_COUNTS, Runs, at_most, share_of
from tilestep.runtime.kernel import kernel

LONG_ROW = 16 << 10  # bytes, from which a row is copied as one tile
_BAND = 256 << 10  # bytes of a long row that are copied at once, so that they stay in the cache for the next copy
_BLOCK = 64  # tiny rows whose counts are checked together
_SUMMED_APART = 256  # tiles of a gradient, which keeps the rounding error of a long run small


class Sizes(NamedTuple):
    """[outer, rows, width] becomes [outer, total, width]."""

    outer: Any
    rows: Any
    total: Any
    width: Any


class Steps(NamedTuple):
    """A recipe for one slab of output. Step s shuffles the vector at `sources[s]` into the one at `targets[s]`."""

    sources: Any
    targets: Any
    picks: Any  # for each byte of the slab, its place in the source vector
    count: Any  # one element: the number of steps


def _whole(start: Any, lanes: int) -> Any:
    return ts.span(start, lanes, lanes)


def _passes(size: Any, step: Any) -> ts.Tile:
    """`ts.cdiv`, without the work for negative numbers."""
    return ((size + step - 1).astype(ts.uint64) // ts.var(step, ts.uint64)).astype(ts.int64)


def _fill(out: ts.Tensor, at: Any, size: Any, end: Any, vector: ts.Tile, step: Any) -> None:
    """Covers `size` elements with a vector that repeats after `step`."""
    (lanes,) = vector.shape
    passes = _passes(size, step)
    with ts.when(at + size + lanes <= end):
        for i in ts.range(passes):
            out[_whole(at + i * step, lanes)] = vector
    with ts.otherwise():
        for i in ts.range(passes):
            out[ts.span(at + i * step, lanes, end - at - i * step)] = vector


class _Copier:
    """Writes the copies of one row. Rows within a vector come with `cycle`, the picks that fill a vector with one."""

    def __init__(self, out: ts.Tensor, end: Any, width: Any, cycle: ts.Tensor | None, lanes: int, long: bool) -> None:
        self.out, self.end, self.width, self.lanes, self.long = out, end, width, lanes, long
        self.picks = None if cycle is None else cycle[_whole(0, lanes)] % lanes
        self.step = lanes - lanes % width

    def write(self, x: ts.Tensor | None, start: Any, low: Any, high: Any, columns: tuple[Any, Any]) -> None:
        """The row that begins at `start` goes to rows `low` to `high`. Only a long row is split by `columns`."""
        out, end, width, lanes = self.out, self.end, self.width, self.lanes
        if x is None:
            _fill(out, low, high - low, end, ts.full(lanes, start, out.dtype), lanes)
        elif self.picks is not None:
            vector = ts.take(x[ts.span(start, lanes, width)], self.picks)
            _fill(out, low * width, (high - low) * width, end * width, vector, self.step)
        elif self.long:
            for band in ts.range(*columns, _BAND):
                for copy in ts.range(low, high):
                    out[ts.span(copy * width + band, _BAND)] = x[ts.span(start + band, _BAND, columns[1] - band)]
        else:
            for copy in ts.range(low, high):
                for column in ts.range(0, width - lanes, lanes):
                    out[_whole(copy * width + column, lanes)] = x[_whole(start + column, lanes)]
                out[_whole((copy + 1) * width - lanes, lanes)] = x[_whole(start + width - lanes, lanes)]


@kernel(checked=False)
def copy_rows(
    x: ts.Tensor | None, out: ts.Tensor, runs: Runs, sizes: Sizes, cycle: ts.Tensor | None, *, lanes: int, long: bool
) -> None:
    """Each worker writes a share of the output's rows, or of their columns."""
    outer, rows, total, width = sizes
    (begin, end), columns = share_of(outer * total, 1), share_of(width, 0)
    first_slab, last_slab = begin // total, (end - 1) // total
    first_row, last_row = runs.row_at(begin - first_slab * total), runs.row_at(end - 1 - last_slab * total)
    copier = _Copier(out, end, width, cycle, lanes, long)
    for slab in ts.range(first_slab, last_slab + 1):
        stop = ts.where(slab == last_slab, last_row + 1, rows)
        for row in ts.range(ts.where(slab == first_slab, first_row, 0), stop):
            low = ts.maximum(slab * total + runs.start(row), begin)
            high = ts.minimum(slab * total + runs.start(row + 1), end)
            copier.write(x and x.at(slab, row), row if x is None else 0, low, high, columns)


@kernel(checked=False)
def spread_rows(
    x: ts.Tensor | None,
    out: ts.Tensor,
    counts: ts.Tensor,
    offsets: ts.Tensor,
    sizes: Sizes,
    cycle: ts.Tensor | None,
    *,
    lanes: int,
    window: int,
    stores: int,
) -> None:
    """Each worker takes a share of tiny rows. Most get `stores` stores whatever their count, to spare a branch."""
    _, rows, total, width = sizes
    slab, (first, last) = ts.worker(1), share_of(rows, 0)
    at = ts.var((slab * total + offsets[ts.worker()]) * width)
    end = (slab * total + offsets[ts.worker() + 1]) * width
    step, spare_rows = lanes - lanes % width, (window - 1) // width
    picks = None if cycle is None else cycle[_whole(0, lanes)] % window

    def vector(row: ts.Tile, valid: Any) -> ts.Tile:
        if x is None:
            return ts.full(lanes, row, out.dtype)
        return ts.take(x[ts.span((slab * rows + row) * width, window, valid)], picks)

    # Another thread may have changed the counts since they were checked, so a private copy is checked again.
    own = ts.scratch(_BLOCK, ts.int64)
    for block in ts.range(first, last, _BLOCK):
        own[:] = counts[ts.span(block, _BLOCK, last - block)].astype(ts.int64).filled(0)
        ts.check(at_most(own[:].astype(ts.uint64).max(), total), BAD_COUNTS, ValueError)
        room = end - at - own[:].sum() * width
        ts.check(room >= 0, BAD_COUNTS, ValueError)
        with ts.when((room >= stores * lanes) & (block + _BLOCK + spare_rows <= last)):
            for i in ts.range(_BLOCK):
                size, copies = own[i] * width, vector(block + i, window)
                for store in range(stores):
                    out[_whole(at + store * step, lanes)] = copies
                with ts.when(size > stores * step):
                    for more in ts.range(stores, _passes(size, step)):
                        out[_whole(at + more * step, lanes)] = copies
                at += size
        with ts.otherwise():
            for i in ts.range(ts.minimum(_BLOCK, last - block)):
                _fill(out, at, own[i] * width, end, vector(block + i, width), step)
                at += own[i] * width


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
    steps.count[0] = count


@kernel(checked=False)
def shuffle(x: ts.Tensor, out: ts.Tensor, steps: Steps, sizes: Sizes, *, lanes: int) -> None:
    """Each worker follows the steps for its share of the slabs. The last slab may be cut short."""
    outer, rows, total, width = sizes
    first, last = share_of(outer, 0)
    count, end = steps.count[0], ts.minimum(last * total * width, out.shape[0])
    for slab in ts.range(first, last):
        source, target = slab * rows * width, slab * total * width
        with ts.when((source + rows * width + lanes <= x.shape[0]) & (target + total * width + lanes <= end)):
            for step in ts.range(count):
                at, to = source + steps.sources[step], steps.targets[step]
                out[_whole(target + to, lanes)] = ts.take(x[_whole(at, lanes)], steps.picks[_whole(to, lanes)])
        with ts.otherwise():
            for step in ts.range(count):
                at, to = source + steps.sources[step], steps.targets[step]
                with ts.when(target + to < end):
                    copies = ts.take(x[ts.span(at, lanes)], steps.picks[_whole(to, lanes)])
                    out[ts.span(target + to, lanes, end - target - to)] = copies


@kernel(checked=False)
def sum_few_copies(grad: ts.Tensor, out: ts.Tensor) -> None:
    """`grad` is [rows, copies], and dense."""
    (first, last), wide = share_of(out.shape[0], 0), ts.arithmetic_type(out.dtype)
    for start in ts.range(first, last, _BLOCK):
        rows = ts.span(start, _BLOCK, last - start)
        one, *others = [grad[rows, copy].astype(wide) for copy in range(grad.static_size(1))]
        out[rows] = sum(others, one).astype(out.dtype)


@kernel(checked=False)
def sum_copies(grad: ts.Tensor, out: ts.Tensor, runs: Runs, *, lanes: int) -> None:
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
        for block in ts.range(first if columns else first + step, stop, _SUMMED_APART * step):
            part = ts.var(ts.zeros(lanes, wide))
            for copy in ts.range(block, ts.minimum(block + _SUMMED_APART * step, stop), step):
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
