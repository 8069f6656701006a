"""Weight matrices as the recurrence multiplies by them.

A product's columns are ordered by block of hidden units, then gate, then unit. So a block's gates are one panel of
registers, and any range of blocks is a share of the step that needs no other. A packed matrix holds those panels,
[directions, blocks, depth, gates * units]. A plain one is the caller's own, seen as [gates, hidden, depth].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple

import tilestep.language as ts
from tilestep.backends import Target
from tilestep.ops.recurrent.core.layer import ALL, A
from tilestep.ops.recurrent.cpu.quantization import Coding, encode_row, joined, weight_factors
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

PLAIN_ROWS = 4  # multiplied by a plain matrix at once
_PACK_DEPTH = 64
_PACK_SECONDS_PER_BYTE = 1e-10

Allocate = Callable[[ts.Shape, ts.DType], Buffer]


def block_units(target: Target, gates: int, hidden: int, dtype: ts.DType) -> int:
    """Hidden units in a block: whole vectors, about four to a panel, unless there are fewer units than that."""
    lanes = target.vector_bytes // ts.arithmetic_type(dtype).itemsize
    fills = lanes // math.gcd(gates, lanes)  # the fewest units whose gates, side by side, fill whole vectors
    together = ts.cdiv(hidden, fills) * fills
    if lanes < hidden < 4 * lanes and together % lanes:
        return together  # one block, with less padding than whole vectors for each gate
    units = lanes * (4 if gates == 1 else 2 if gates == 2 else 1)
    while units > lanes and -hidden % units >= lanes and hidden < 8 * units:
        units //= 2
    if gates % 4 == 0 and lanes >= 16 and 4 * lanes < hidden < 16 * lanes and 0 < hidden % lanes <= lanes // 2:
        return lanes // 2  # the gates together still fill vectors, and the last block wastes less
    return min(units, 1 << (hidden - 1).bit_length())


class Matrix(NamedTuple, Generic[A]):
    weights: A
    bias: A | None  # [directions, blocks, 1, gates * units] if packed, [gates, hidden] if plain
    scales: A | None = None  # of an integer coding, [directions, blocks, 2, gates * units]: each column's step and sum


Matrices = Matrix[A] | list[Matrix[A]]  # packed, or a plain one for each direction


def plain(weights: Buffer, bias: Buffer | None, hidden: int) -> Matrix[Buffer]:
    gates = weights.shape[0] // hidden
    return Matrix(weights.split(0, gates, hidden), bias and bias.split(0, gates, hidden))


def strips_for(rows: Any, strip: int) -> Any:
    """A strip that is nearly full is quicker than inner products."""
    return (rows + strip // 4) // strip


def _strip(number: ts.Tile, strip: int, count: int | ts.Tile) -> ts.Span:
    return ts.span(number * strip, strip, count - number * strip)


def packed(
    program: Program,
    parts: Sequence[tuple[Buffer, Buffer | None]],
    hidden: int,
    units: int,
    coding: Coding | None,
    dtype: ts.DType,
    allocate: Allocate,
) -> Matrix[Buffer]:
    """Adds the launches that pack each direction's (weights, bias), in a coding or else as `dtype`."""
    (weights, bias), blocks = parts[0], ts.cdiv(hidden, units)
    gates, depth = int(weights.shape[0]) // hidden, int(weights.shape[1])

    def panels(rows: int, dtype: ts.DType) -> Buffer:
        return allocate((len(parts), blocks, rows, gates * units), dtype)

    matrix = Matrix(
        panels(coding.words(depth), ts.int32) if coding else panels(depth, dtype),
        bias and panels(1, ts.arithmetic_type(bias.dtype)),
        panels(2, ts.float32) if coding and coding.scaled else None,
    )
    for d, part in enumerate(parts):
        source = plain(*part, hidden)
        target = ts.rebuilt(matrix, (buffer.view(d).split(2, gates, units) for buffer in ts.leaves(matrix)))
        seconds = weights.size * weights.dtype.itemsize * _PACK_SECONDS_PER_BYTE
        program.launch(_pack, blocks, source, target, constants={"coding": coding}, seconds=seconds)
    return matrix


@kernel(checked=False)
def _pack(source: Matrix[ts.Tensor], target: Matrix[ts.Tensor], *, coding: Coding | None) -> None:
    block, units, depth = ts.worker(), target.weights.static_size(3), source.weights.shape[2]
    own = ts.span(block * units, units)
    for gate in ts.range(source.weights.shape[0]):
        rows = source.weights.at(gate)

        def pieces(rows: ts.Tensor = rows) -> Iterator[ts.Tile]:
            for first in ts.range(0, depth, _PACK_DEPTH):
                yield rows[own, ts.span(first, _PACK_DEPTH)].astype(ts.float32).filled(0)

        factors: Any = 1
        if coding and target.scales is not None:
            largest, squares, sums = (ts.var(ts.zeros((units, 1))) for _ in range(3))
            for piece in pieces():
                largest.set(ts.maximum(largest, abs(piece).max(1, keepdims=True)))
            for piece in pieces():
                squares += ((piece / ts.maximum(largest, 1e-30)) ** 2).sum(1, keepdims=True)
            factors = weight_factors(coding, largest, ts.sqrt(squares))
            for piece in pieces():  # of the rounded weights, so that their error is not multiplied by a row's offset
                sums += ts.rint(piece * factors).sum(1, keepdims=True) / factors
            target.scales[block, 0, gate, :], target.scales[block, 1, gate, :] = 1 / factors[:, 0], sums[:, 0]
        count = target.weights.shape[1]
        for first in ts.range(0, count, _PACK_DEPTH):
            starts = [first + part * count for part in range(coding.parts if coding else 1)]
            tiles = [rows[own, ts.span(start, _PACK_DEPTH)].filled(0) for start in starts]
            tile = joined([tile.astype(ts.float32) * factors for tile in tiles], coding.weights) if coding else tiles[0]
            target.weights[block, ts.span(first, _PACK_DEPTH), gate, :] = tile.T
        if source.bias is not None and target.bias is not None:
            target.bias[block, 0, gate, :] = source.bias[gate, own].filled(0)


def cut_columns(program: Program, source: Buffer, panels: Buffer, coding: Coding | None) -> None:
    """Adds a launch that copies `source`, [depth, width], into `panels`, [count, depth or words, width of each]."""
    seconds, workers = (
        panels.size * panels.dtype.itemsize * _PACK_SECONDS_PER_BYTE,
        ts.cdiv(panels.shape[1], _PACK_DEPTH),
    )
    program.launch(_cut_columns, workers, source, panels, constants={"coding": coding}, seconds=seconds)


@kernel(checked=False)
def _cut_columns(source: ts.Tensor, panels: ts.Tensor, *, coding: Coding | None) -> None:
    first, count, width = ts.worker() * _PACK_DEPTH, panels.shape[1], panels.static_size(2)
    for panel in ts.range(panels.shape[0]):
        columns = ts.span(panel * width, width)
        tile = source[ts.span(first, _PACK_DEPTH), columns]
        if coding:
            tile = joined([tile, source[ts.span(first + count, _PACK_DEPTH), columns].filled(0)], coding.weights)
        panels[panel, ts.span(first, _PACK_DEPTH), :] = tile


def product_shape(rows: int, gates: int, hidden: int, units: int) -> ts.Shape:
    """Of what a `Product` writes. An odd number of blocks keeps the rows out of each other's cache sets."""
    return rows, ts.cdiv(hidden, units) | 1, max(1, gates) * units


class Product:
    """Inside a kernel: `rows[:, :depth] @ matrix.T + bias`, for scratch `rows`.

    A plain matrix takes `strip` rows at a time, if that is not 0 and there are nearly as many left.
    """

    def __init__(
        self,
        matrix: Matrices[ts.Tensor],
        direction: int | ts.Tile,
        rows: ts.Tensor,
        depth: int,
        units: int,
        coding: Coding | None,
        strip: int,
    ) -> None:
        self.matrix, self.direction, self.rows, self.depth, self.coding = matrix, direction, rows, depth, coding
        self.units, self.capacity, self.strip = units, rows.shape[0], strip
        if coding:
            self.words = ts.scratch((self.capacity, (ts.cdiv(coding.words(depth), 16) | 1) * 16), ts.int32)
            self.factors = ts.scratch((self.capacity, 2), ts.float32)
        if strip:
            self.columns = ts.scratch((ts.cdiv(self.capacity, strip), depth, strip), rows.dtype)

    def compute(
        self, count: int | ts.Tile, blocks: Callable[[], Iterator[ts.Tile]], out: ts.Tensor, onto: ts.Tile | None = None
    ) -> None:
        """For the first `count` rows. With `onto`, they are added to the rows of `out` from there on."""

        def put(rows: ts.Span, block: ts.Tile, columns: ts.Span | slice, product: ts.Tile) -> None:
            if onto is None:
                out[rows, block, columns] = product
            else:
                out[ts.span(onto + rows.start, rows.size, rows.valid), block, columns] += product

        if not isinstance(self.matrix, Matrix):
            return self._in_place(self.matrix, count, blocks, put)
        if self.coding:
            for row in ts.range(count):
                encode_row(self.coding, self.rows.at(row), self.depth, self.words.at(row), self.factors.at(row))
        for block in blocks():
            live = ts.span(0, self.capacity, count)
            put(live, block, ALL, self._by_panel(self.matrix, live, block))

    def prefetch(self, block: ts.Tile) -> None:
        if isinstance(self.matrix, Matrix):
            self.matrix.weights.prefetch((self.direction, block, ALL, ALL))

    def _by_panel(self, matrix: Matrix[ts.Tensor], live: ts.Span, block: ts.Tile) -> ts.Tile:
        (weights, bias, scales), coding, panel = matrix, self.coding, (self.direction, block)
        if coding:
            product = ts.dot_packed(self.words[live, : coding.words(self.depth)], weights[panel], *coding)
        else:
            product = self.rows[live, : self.depth] @ weights[panel]
        if coding and scales is not None:
            product = product.astype(ts.float32) * scales[*panel, 0] * self.factors[live, :1]
            if coding.weights == ts.int8:
                product = ts.fma(self.factors[live, 1:2], scales[*panel, 1], product)
        return product if bias is None else product + bias[panel]

    def _in_place(
        self,
        matrices: list[Matrix[ts.Tensor]],
        count: int | ts.Tile,
        blocks: Callable[[], Iterator[ts.Tile]],
        put: Callable[[ts.Span, ts.Tile, ts.Span, ts.Tile], None],
    ) -> None:
        strip, units = self.strip, self.units
        strips = strips_for(count, strip) if strip else 0
        for number in ts.range(strips) if strip else ():
            self.columns[number] = self.rows[_strip(number, strip, count), : self.depth].filled(0).T
        for direction, (weights, bias, _) in enumerate(matrices):
            with ts.when(self.direction == direction) if len(matrices) > 1 else nullcontext():
                for block in blocks():
                    own = ts.span(block * units, units, None if weights.static_size(1) % units else units)
                    for gate in ts.range(weights.static_size(0)):
                        for some, product in self._products(weights.at(gate), own, strips, count):
                            product = product if bias is None else product + bias[gate, own]
                            put(some, block, ts.span(gate * units, units, units), product.filled(0))

    def _products(
        self, weights: ts.Tensor, own: ts.Span, strips: int | ts.Tile, count: int | ts.Tile
    ) -> Iterator[tuple[ts.Span, ts.Tile]]:
        """A strip gives the transposed product, whose scalars are the weights. The other rows give inner products."""
        if self.strip:
            scalars = weights[own, : self.depth].astype(self.rows.dtype)
            for number in ts.range(strips):
                yield _strip(number, self.strip, count), (scalars @ self.columns[number]).T
        for first in ts.range(strips * self.strip, count, PLAIN_ROWS):
            some = ts.span(first, min(self.capacity, PLAIN_ROWS), 1 if self.capacity == 1 else count - first)
            yield some, self.rows[some, : self.depth] @ weights[own, : self.depth].T

    def gates(self, out: ts.Tensor, rows: ts.Span, own: ts.Span) -> list[ts.Tile]:
        """Each gate's `own` units, out of what `compute` wrote."""
        units, blocks = self.units, ts.cdiv(own.size, self.units)
        chosen = ts.span(own.start // units, blocks, blocks)
        tiles = [out[rows, chosen, start : start + units] for start in range(0, out.static_size(2), units)]
        return [tile.reshape(rows.size, blocks * units)[:, : own.size] for tile in tiles]
