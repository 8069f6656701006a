"""Which rows of a batch are live at each step, and where they lie in memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.runtime.arrays import Array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_DIGIT_BITS = 8


class Rows(NamedTuple):
    """A batch of sequences. Tensors over it are [steps, batch, ...], or [1, rows, ...] if it is packed."""

    steps: Any
    batch: Any
    lengths: Any = None  # of each sequence; None if all are whole
    order: Any = None  # the sequences from longest to shortest; None if that is how they stand
    offsets: Any = None  # where each step's rows begin, and where the last one's end, if packed
    turns: Any = None  # (first, end), to take only a stretch of the steps, counted in the order they are taken


def padded_rows(program: Program, steps: int, batch: int, lengths: Buffer | None) -> Rows:
    """Adds the launches that check and sort `lengths`."""
    if lengths is None:
        return Rows(steps, batch)
    own, order = program.temporary((batch,), ts.int64), program.temporary((2, batch), ts.int64)
    digits = max(1, -(-steps.bit_length() // _DIGIT_BITS))
    program.launch(_sort_by_length, 1, lengths, own, order, steps, digits, seconds=0)
    return Rows(steps, batch, own, order.view(digits % 2))


def packed_rows(program: Program, total: int, batch: int, batch_sizes: Buffer) -> Rows:
    """Adds the launch that checks `batch_sizes` and derives the lengths from it."""
    (steps,) = batch_sizes.shape
    lengths, offsets = program.temporary((batch,), ts.int64), program.temporary((steps + 1,), ts.int64)
    program.launch(_unpack_sizes, 1, batch_sizes, lengths, offsets, total, seconds=0)
    return Rows(steps, batch, lengths, None, offsets)


@kernel
def _sort_by_length(given: ts.Tensor, lengths: ts.Tensor, order: ts.Tensor, steps: ts.Tile, digits: ts.Tile) -> None:
    """A stable radix sort, longest first. The checked copy is what later launches trust."""
    (batch,), buckets = given.shape, 1 << _DIGIT_BITS
    for row in ts.range(batch):
        length = given[row].astype(ts.int64)
        ts.check((length >= 0) & (length <= steps), "lengths must lie between 0 and the number of steps", ValueError)
        lengths[row], order[0, row] = length, row
    starts = ts.scratch(buckets, ts.int64)
    for digit in ts.range(digits):
        source, target = order.at(digit % 2), order.at(1 - digit % 2)

        def bucket(row: ts.Tile, digit: ts.Tile = digit) -> ts.Tile:
            return (steps - lengths[row]) >> (digit * _DIGIT_BITS) & (buckets - 1)

        starts[:] = 0
        for i in ts.range(batch):
            starts[bucket(source[i])] += 1
        starts[:] = starts[:].cumsum() - starts[:]
        for i in ts.range(batch):
            row = source[i]
            target[starts[bucket(row)]] = row
            starts[bucket(row)] += 1


@kernel
def _unpack_sizes(batch_sizes: ts.Tensor, lengths: ts.Tensor, offsets: ts.Tensor, total: ts.Tile) -> None:
    (steps,), (batch,) = batch_sizes.shape, lengths.shape
    live, offset = ts.var(batch), ts.var(0)
    for step in ts.range(steps):
        size = batch_sizes[step].astype(ts.int64)
        falls = (size >= 0) & ts.where(step == 0, size == live, size <= live)
        ts.check(falls, "batch_sizes must start at the batch size, never rise, and not be negative", ValueError)
        for row in ts.range(size, live):
            lengths[row] = step
        offsets[step] = offset
        offset += size
        live.set(size)
    for row in ts.range(live):
        lengths[row] = steps
    offsets[steps] = offset
    ts.check(offset == total, "batch_sizes must add up to the number of rows of x", ValueError)


def check_lengths(lengths: Array, steps: int) -> None:
    """What the kernels above check, with the offending value named."""
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
        raise ValueError(f"lengths[{wrong[0]}] is {lengths[wrong[0]]}; expected 0 to {steps}, the number of steps")


def check_batch_sizes(batch_sizes: Array, total: int) -> None:
    ceiling = np.concatenate([batch_sizes[:1], batch_sizes[:-1]])
    if (wrong := np.flatnonzero((batch_sizes < 0) | (batch_sizes > ceiling))).size:
        raise ValueError(
            f"batch_sizes[{wrong[0]}] is {batch_sizes[wrong[0]]}; expected sizes that never rise, none negative"
        )
    if (found := int(batch_sizes.sum(dtype=np.float64))) != total:
        raise ValueError(f"batch_sizes adds up to {found}; expected {total}, the number of rows of x")


class Group:
    """Inside a kernel: the sequences that one worker takes through time, longest first."""

    def __init__(self, rows: Rows, capacity: int, number: ts.Tile, groups: ts.Tile) -> None:
        self.rows, self.capacity = rows, capacity
        if rows.lengths is None:
            self._first = number * rows.batch // groups
            self.count: Any = 1 if capacity == 1 else (number + 1) * rows.batch // groups - self._first
            return
        # Dealt out in turn, so that each group gets its share of long and short ones.
        self.count = ts.cdiv(rows.batch - number, groups)
        self._ids, self._lengths = ts.scratch(capacity, ts.int64), ts.scratch(capacity, ts.int64)
        for slot in ts.range(self.count):
            rank = slot * groups + number
            row = rank if rows.order is None else rows.order[rank]
            self._ids[slot], self._lengths[slot] = row, rows.lengths[row]

    def live(self, step: ts.Tile) -> Any:
        """How many of the leading slots have this step."""
        if self.rows.lengths is None:
            return self.count
        return (self._lengths[ts.span(0, self.capacity, self.count)] > step).sum()

    def slots(self, first: Any, size: int, stop: Any) -> Any:
        """An index for up to `size` slots of the worker's own scratch."""
        return ts.span(first, size, 1 if size == 1 else stop - first)

    def sequences(self, slots: Any) -> Any:
        """An index for the same rows in a tensor over the batch."""
        if self.rows.lengths is None:
            return ts.span(self._first + slots.start, slots.size, slots.valid)
        return ts.span(self._ids[slots.start], 1, 1) if slots.size == 1 else self._ids[slots]

    def at(self, step: ts.Tile, slots: Any) -> tuple[Any, Any]:
        """An index for the same rows at one step, in a tensor over steps and the batch."""
        rows = self.sequences(slots)
        if self.rows.offsets is None:
            return step, rows
        offset = self.rows.offsets[step]
        return 0, rows + offset if isinstance(rows, ts.Tile) else ts.span(rows.start + offset, 1, 1)
