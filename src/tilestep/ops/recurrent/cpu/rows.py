"""Which sequences a worker takes, and which of them are live at each step."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.ops.recurrent.core.layer import Batch, add_packed_batch, check_length
from tilestep.ops.recurrent.core.step import Index
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_DIGIT_BITS = 8


def add_batch(
    program: Program, steps: int, size: int, lengths: Buffer | None, batch_sizes: Buffer | None, rows: int
) -> Batch[Buffer, int]:
    """Adds the launches that check the lengths, and sort by them."""
    if batch_sizes is not None:
        return add_packed_batch(program, size, batch_sizes, rows)
    if lengths is None:
        return Batch(steps, size)
    own, order = program.temporary((size,), ts.int64), program.temporary((2, size), ts.int64)
    program.launch(_sort_by_length, 1, lengths, own, order, steps, seconds=0)
    return Batch(steps, size, own, order.view(0))


@kernel
def _sort_by_length(given: ts.Tensor, lengths: ts.Tensor, order: ts.Tensor, steps: ts.Tile) -> None:
    """A stable radix sort, longest first, into `order[0]`. The checked copy is what later launches trust."""
    (size,), buckets = given.shape, 1 << _DIGIT_BITS
    digits = 1 + (steps >> ts.arange(63 // _DIGIT_BITS) * _DIGIT_BITS >= buckets).sum()
    for row in ts.range(size):
        length = given[row].astype(ts.int64)
        check_length(length, steps)
        lengths[row], order[digits % 2, row] = length, row
    starts = ts.scratch(buckets, ts.int64)
    for digit in ts.range(digits):
        source, target = order.at((digits - digit) % 2), order.at((digits - digit - 1) % 2)

        def bucket(row: ts.Tile, digit: ts.Tile = digit) -> ts.Tile:
            return (steps - lengths[row]) >> (digit * _DIGIT_BITS) & (buckets - 1)

        starts[:] = 0
        for i in ts.range(size):
            starts[bucket(source[i])] += 1
        starts[:] = starts[:].cumsum() - starts[:]
        for i in ts.range(size):
            row = source[i]
            target[starts[bucket(row)]] = row
            starts[bucket(row)] += 1


class Group:
    """Inside a kernel: the sequences that one worker takes through time. Its scratch has a row for each, longest
    first."""

    def __init__(self, batch: Batch[ts.Tensor, ts.Tile], capacity: int, number: ts.Tile, groups: ts.Tile) -> None:
        self.batch, self.capacity, self._number, self._groups = batch, capacity, number, groups
        if batch.lengths is None:
            self._first = number * batch.size // groups
            self.count: int | ts.Tile = 1 if capacity == 1 else (number + 1) * batch.size // groups - self._first
            return
        # Dealt out like cards, so that each group gets its share of long and short ones.
        self.count = ts.cdiv(batch.size - number, groups)
        self._ids, self._lengths = ts.scratch(capacity, ts.int64), ts.scratch(capacity, ts.int64)
        for row in ts.range(self.count):
            rank = row * groups + number
            sequence = rank if batch.order is None else batch.order[rank]
            self._ids[row], self._lengths[row] = sequence, batch.lengths[sequence]

    def live(self, step: ts.Tile) -> int | ts.Tile:
        """How many of the leading rows have this step."""
        if self.batch.lengths is None:
            return self.count
        return (self._lengths[ts.span(0, self.capacity, self.count)] > step).sum()

    def sequences(self, rows: ts.Span) -> ts.Span | ts.Tile:
        """An index for these rows in a tensor over the batch."""
        if self.batch.lengths is None:
            return ts.span(self._first + rows.start, rows.size, rows.valid)
        return ts.span(self._ids[rows.start], 1, 1) if rows.size == 1 else self._ids[rows]

    def at(self, step: ts.Tile, rows: ts.Span) -> tuple[Index, ts.Span | ts.Tile]:
        """An index for these rows at one step, in a tensor over steps and the batch."""
        if self.batch.offsets is None:
            return step, self.sequences(rows)
        first = self.batch.offsets[step] + rows.start * self._groups + self._number
        if rows.size == 1:
            return 0, ts.span(first, 1, 1)
        return 0, (first + ts.arange(rows.size) * self._groups).with_valid(rows.valid)
