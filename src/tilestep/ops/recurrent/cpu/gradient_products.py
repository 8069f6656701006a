"""The large products that turn a segment's gradients of the gates into those of the weights and the input.

Those gradients are a plain matrix, with a row for each live sequence at each iteration, so padding costs nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import tilestep.language as ts
from tilestep.ops.recurrent.core.layer import A, Batch, Layer
from tilestep.ops.recurrent.cpu.quantization import Coding, joined
from tilestep.ops.recurrent.cpu.rows import Group
from tilestep.ops.recurrent.cpu.schedule import Schedule, product_seconds
from tilestep.ops.recurrent.cpu.worker import padded_scratch, whole
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.system import caches

_DEPTH = 96  # of a product at a time: a panel of one operand and two lines' width of the other stay in L1
_SUMMED_ROWS = 16  # in the gates' own type; those sums are added in float64
_TALL, _WIDE = 384, 256  # the most that a worker takes of a result
_SHARE_OF_L2 = 3 / 8  # that this may fill. The operands take the rest, and so do the next ones as they arrive
_WORTH_CODING = 32  # uses of each element
_FEW_ROWS, _FEWEST_ROWS = 4, 24  # so few get a kernel of their own; no more are divided


class Table(NamedTuple, Generic[A]):
    """Which row of a segment's matrices is which. The first axis is the direction."""

    starts: A  # [directions, groups, iterations]: the first row of each. A group's rows lie together
    places: A  # [directions, rows, 2]: each row's index into the caller's [steps, batch]
    length: A  # [directions, 1]: the number of rows


def add_table(program: Program, segment: Layer, schedule: Schedule, iterations: int, rows: int) -> Table[Buffer]:
    shapes = (schedule.grid(segment.batch.size)[2], iterations), (rows, 2), (1,)
    table = Table(*(program.temporary((segment.directions, *shape), ts.int64) for shape in shapes))
    arguments, constants = (table, segment.batch, segment.reverse), {"capacity": schedule.tiling.capacity}
    program.launch(_list_rows, segment.directions, *arguments, constants=constants, seconds=0)
    return table


@kernel(checked=False)
def _list_rows(table: Table[ts.Tensor], batch: Batch[ts.Tensor, ts.Tile], reverse: ts.Tile, *, capacity: int) -> None:
    assert batch.segment
    direction, count, (first, end), groups = ts.worker(), ts.var(0), batch.segment, table.starts.shape[1]
    for number in ts.range(groups):
        group = Group(batch, capacity, number, groups)
        for iteration in ts.range(first, end):
            step = ts.where(reverse | (direction == 1), batch.steps - 1 - iteration, iteration)
            table.starts[direction, number, iteration - first] = count
            for row in ts.range(group.live(step)):
                leading, sequence = group.at(step, ts.span(row, 1, 1))
                assert isinstance(sequence, ts.Span)
                table.places[direction, count, 0], table.places[direction, count, 1] = leading, sequence.start
                count += 1
    table.length[direction, 0] = count


class Factor(NamedTuple, Generic[A]):
    """What the weights met in the forward pass, and where their gradient goes."""

    source: A  # has the table's rows, or else is [steps, batch, width] as the caller's arrays are
    out: A  # [parts, height, width]: each part of the rows has a total of its own


class _Block(NamedTuple):
    """The most that one worker takes of a result."""

    tall: int
    wide: int
    coding: Coding | None  # both operands are rounded to it, as h is in the forward pass

    @property
    def depth(self) -> int:
        return _DEPTH * (self.coding.parts if self.coding else 1)

    def deep(self, first: int | ts.Tile, end: int | ts.Tile) -> list[ts.Span]:
        """One product's stretch of the shared axis, in as many parts as a word holds numbers."""
        parts = self.depth // _DEPTH
        words = ts.cdiv(ts.minimum(end - first, self.depth), parts)  # so that a short stretch fills its words too
        return [ts.span(first + n * words, _DEPTH, ts.minimum(words, end - first - n * words)) for n in range(parts)]

    def operand(self, parts: Sequence[ts.Tile]) -> ts.Tile:
        first, *others = parts
        if not self.coding:
            return first
        words = padded_scratch(first.shape[0], first.shape[1], ts.int32)
        region = tuple(ts.span(0, size, valid) for size, valid in zip(first.shape, first.valid, strict=True))
        words[region] = joined([first, *(part.filled(0) for part in others)], self.coding.weights)
        return words[region]

    def product(self, left: ts.Tile, right: ts.Tile) -> ts.Tile:
        return ts.dot_packed(left, right, *self.coding) if self.coding else left @ right


def _divided(
    program: Program, height: int, width: int, dtype: ts.DType, coding: Coding | None, parts: int = 1
) -> tuple[tuple[int, int], _Block]:
    """A grid of workers, (across, down), whose number the threads divide if the result is large enough."""
    vector = program.target.vector_bytes // dtype.itemsize
    across = ts.cdiv(width, _WIDE * 5 // 4)
    wide = min(width, ts.cdiv(width, across * vector) * vector)
    tall = min(_TALL, int(caches().l2 * _SHARE_OF_L2) // (max(wide, _WIDE) * dtype.itemsize))
    tall = _FEW_ROWS if height <= _FEW_ROWS else tall
    block = _Block(tall, wide, coding if min(tall, wide) >= _WORTH_CODING else None)
    down = ts.cdiv(height, block.tall)
    while across * down * parts % program.threads and down < height // _FEWEST_ROWS:
        down += 1
    return (across, down), block


def _own_range(count: ts.Tile, axis: int) -> tuple[ts.Tile, ts.Tile]:
    return count * ts.worker(axis) // ts.workers(axis), count * (ts.worker(axis) + 1) // ts.workers(axis)


def _put(tensor: ts.Tensor, place: tuple[ts.Span, ...], tile: ts.Tile, accumulate: ts.Tile) -> None:
    with ts.when(accumulate):
        tensor[place] += tile
    with ts.otherwise():
        tensor[place] = tile


def add_weight_gradients(
    program: Program,
    table: Table[Buffer],
    gates: Buffer,
    factors: Sequence[Factor[Buffer]],
    mask: Buffer | None,
    sums: Sequence[Buffer],
    accumulate: bool,
    coding: Coding | None,
) -> None:
    """For each factor, `out` (+)= gates.T @ source. Each of `sums` (+)= the column sums of gates."""
    (rows, height), widths = gates.shape, tuple(int(factor.out.shape[2]) for factor in factors)
    parts = (factors[0].out if factors else sums[0]).shape[0]
    grid, block = _divided(program, height, max(1, sum(widths)), gates.dtype, coding, parts)
    seconds = product_seconds(program.target, (rows + _SUMMED_ROWS) * height * sum(widths))
    arguments, constants = (table, gates, factors, mask, sums, accumulate), {"widths": widths, "block": block}
    program.launch(_weight_gradients, (*grid, parts), *arguments, constants=constants, seconds=seconds)


@kernel(checked=False, flush_subnormals=True)
def _weight_gradients(
    table: Table[ts.Tensor],
    gates: ts.Tensor,
    factors: Sequence[Factor[ts.Tensor]],
    mask: ts.Tensor | None,
    sums: Sequence[ts.Tensor],
    accumulate: ts.Tile,
    *,
    widths: tuple[int, ...],
    block: _Block,
) -> None:
    """The sources stand side by side, as one matrix, so that the gates are read once for all."""
    left, part, wide = ts.worker(0) * block.wide, ts.worker(2), whole(block.wide)
    (top, bottom), (begin, end) = _own_range(gates.shape[1], 1), _own_range(table.length[0], 2)
    own, tall = ts.span(top, block.tall, bottom - top), ts.span(0, block.tall, bottom - top)
    gathered, total = (padded_scratch(height, block.wide, gates.dtype) for height in (block.depth, block.tall))
    column_sums, overlaps = ts.var(ts.zeros(block.tall, ts.float64)), list(_overlaps(widths, left, block.wide))

    def sources(first: ts.Tile) -> Iterator[tuple[ts.Tile, tuple[ts.Tile, ts.Tile], list[ts.Tensor]]]:
        for row in ts.range(first, ts.minimum(first + block.depth, end)):
            place = table.places[row, 0], table.places[row, 1]
            yield row, place, [source.at(row) if source.ndim == 2 else source.at(*place) for source, _ in factors]

    total[tall, wide] = 0
    gathered[ts.span(0, block.depth, end - begin), wide] = 0
    for first in ts.range(begin, end, block.depth):
        for row, place, lines in sources(first):
            taken = mask is None or mask[place].any()  # what a skipped step was given may be NaN
            for line, (columns, in_block) in zip(lines, overlaps, strict=True):
                gathered[row - first, in_block] = ts.where(taken, line[columns], 0)
        for _, _, lines in sources(first + block.depth):
            for line, (columns, _) in zip(lines, overlaps, strict=True):
                line.prefetch(columns)
        with ts.when(first + block.depth >= end):
            for factor, (columns, _) in zip(factors, overlaps, strict=True):
                factor.out.prefetch((part, own, columns))
        with ts.when(left == 0 if sums else False):
            for row in ts.range(first, ts.minimum(first + block.depth, end), _SUMMED_ROWS):
                column_sums += gates[ts.span(row, _SUMMED_ROWS, end - row), own].sum(0)
        by_gate = block.operand([gates[deep, own] for deep in block.deep(first, end)])
        by_source = block.operand([gathered[deep, wide] for deep in block.deep(0, end - first)])
        total[tall, wide] += block.product(by_gate.T, by_source)
    for factor, (columns, in_block) in zip(factors, overlaps, strict=True):
        _put(factor.out.at(part), (own, columns), total[tall, in_block], accumulate)
    for out in sums:
        with ts.when(left == 0):
            _put(out.at(part), (own,), column_sums, accumulate)


def _overlaps(widths: Sequence[int], left: ts.Tile, wide: int) -> Iterator[tuple[ts.Span, ts.Span]]:
    """Of matrices side by side with a block of columns: where that is in each matrix, and in the block."""
    for start, stop in itertools.pairwise(itertools.accumulate(widths, initial=0)):
        first, size = ts.maximum(left, start), max(1, min(stop - start, wide))
        count = ts.minimum(left + wide, stop) - first
        yield ts.span(first - start, size, count), ts.span(first - left, size, count)


def add_input_gradient(
    program: Program,
    table: Table[Buffer],
    gates: Buffer,
    weights: Buffer,
    out: Buffer,
    accumulate: bool,
    coding: Coding | None,
) -> None:
    """`out` (+)= gates @ weights, at the table's places."""
    grid, block = _divided(program, gates.shape[0], int(out.shape[2]), gates.dtype, coding)
    seconds = product_seconds(program.target, (gates.shape[0] + _SUMMED_ROWS) * weights.size)
    arguments = table, gates, weights, out, accumulate
    program.launch(_input_gradient, grid, *arguments, constants={"block": block}, seconds=seconds)


@kernel(checked=False, flush_subnormals=True)
def _input_gradient(
    table: Table[ts.Tensor], gates: ts.Tensor, weights: ts.Tensor, out: ts.Tensor, accumulate: ts.Tile, *, block: _Block
) -> None:
    """The last worker across overlaps its neighbour, so that the width of the product is known."""
    (top, bottom), (depth, width), left = _own_range(table.length[0], 1), weights.shape, ts.worker(0) * block.wide
    own, tall = ts.span(top, block.tall, bottom - top), ts.span(0, block.tall, bottom - top)
    columns, wide = ts.span(ts.minimum(left, width - block.wide), block.wide, block.wide), whole(block.wide)
    written = ts.span(left, block.wide)
    total = padded_scratch(block.tall, block.wide, gates.dtype)

    def out_rows() -> Iterator[tuple[ts.Tile, ts.Tensor]]:
        for row in ts.range(top, bottom):
            yield row - top, out.at(table.places[row, 0], table.places[row, 1])

    total[tall, wide] = 0
    for first in ts.range(0, depth, block.depth):
        following = ts.span(first + block.depth, block.depth, depth - first - block.depth)
        with ts.when(first + block.depth < depth):
            weights.prefetch((following, columns))
            gates.prefetch((own, following))
        with ts.otherwise():
            for _, line in out_rows():
                line.prefetch(written)
        by_gate = block.operand([gates[own, deep] for deep in block.deep(first, depth)])
        by_weight = block.operand([weights[deep, columns] for deep in block.deep(first, depth)])
        total[tall, wide] += block.product(by_gate, by_weight)
    for row, line in out_rows():
        _put(line, (written,), total[row, ts.span(left - columns.start, block.wide, width - left)], accumulate)
