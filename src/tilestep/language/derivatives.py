"""Reverse-mode differentiation of traced tile arithmetic, by the derivatives in the op table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilestep.ir.nodes import Op, Value
from tilestep.ir.source import KernelError
from tilestep.ir.table import OPS
from tilestep.ir.types import Shape, is_float
from tilestep.language import functions as ts
from tilestep.language.tensor import scratch, span
from tilestep.language.tile import Tile, with_rank


class Piece(NamedTuple):
    """A gradient that is zero outside the box at `start`."""

    start: Shape
    tile: Tile


class Outer(NamedTuple):
    """The gradient `left.T @ right`, left for the caller to multiply once it has many rows."""

    left: Tile
    right: Tile


class Gradient:
    """A sum that is not formed until it has to be."""

    def __init__(self) -> None:
        self.whole: Tile | None = None
        self.pieces: list[Piece] = []
        self.outers: list[Outer] = []

    def add(self, tile: Tile) -> None:
        self.whole = tile if self.whole is None else self.whole + tile

    def parts(self) -> list[Piece]:
        """All but the outer products."""
        return self.pieces + ([] if self.whole is None else [Piece((0,) * self.whole.ndim, self.whole)])

    def dense(self, of: Tile) -> Tile:
        """As one tile, shaped like the input `of`."""
        assert not self.outers
        if not self.pieces:
            return ts.zeros(of.shape, of.dtype) if self.whole is None else self.whole
        total = scratch(of.shape, of.dtype)
        total[...] = 0
        for start, tile in self.parts():
            total[tuple(map(span, start, tile.shape))] += tile
        # A piece that spans an axis brings its valid extent along it.
        first = self.pieces[0].tile
        valid = [
            extent if n == size else size for extent, n, size in zip(first.valid, first.shape, of.shape, strict=True)
        ]
        return total[tuple(span(0, size, extent) for size, extent in zip(of.shape, valid, strict=True))]


def gradients(
    seeds: Sequence[tuple[Tile, Tile]],
    inputs: Sequence[Tile],
    matrices: Sequence[Tile] = (),
    shared: Sequence[Tile] = (),
    live: Tile | None = None,
) -> list[Gradient]:
    """The gradient of each of `inputs`, given (output, its gradient) pairs.

    The products with those inputs that are also among `matrices` are left as `Outer`s. The `shared` inputs serve
    every row of the others, and get nothing from where `live` is false, not even a NaN.
    """
    sources, factored = {tile.value for tile in inputs}, {tile.value for tile in matrices}
    outputs = [output.value for output, _ in seeds]
    order = _depending_on(sources, outputs)
    wanted = sources | {op.result for op in order}
    by_row = set() if live is None else sources - {tile.value for tile in shared}
    by_row |= {op.result for op in _depending_on(by_row, outputs)}

    def only_live(tile: Tile) -> Tile:
        assert live is not None
        return ts.where(live[(..., *[None] * (tile.ndim - 2))], tile, 0)

    found: dict[Value, Gradient] = defaultdict(Gradient)
    for output, seed in seeds:
        found[output.value].add(seed)
    for op in reversed(order):
        if op.result not in found:
            continue
        result, operands = Tile(op.result), [Tile(value) for value in op.operands]
        g = found[op.result].dense(result)
        if op.name == "slice":
            found[op.operands[0]].pieces.append(Piece(op.attrs["start"], g))
            continue
        derivative = OPS[op.name].derivative
        if derivative is None:
            raise KernelError(f"{op.name} has no derivative", op.where)
        leaves_rows = [op.result in by_row and value in wanted and value not in by_row for value in op.operands]
        if op.name == "dot" and leaves_rows[1]:  # its derivative sums over the rows itself
            g, operands[0], leaves_rows = only_live(g), only_live(operands[0]), [False, False]
        shares = list(derivative(ts, g, result, *operands, **op.attrs))
        if op.name == "dot":
            transposed = op.operands[1].made_by("transpose")
            matrix = transposed.operands[0] if transposed else op.operands[1]
            if matrix in factored:
                found[matrix].outers.append(Outer(g, operands[0]) if transposed else Outer(operands[0], g))
                shares.pop()
        for value, share, masked in zip(op.operands, shares, leaves_rows, strict=False):
            if share is not None and value in wanted:
                found[value].add(_unbroadcast(only_live(share) if masked else share, value.shape))
    return [found[tile.value] for tile in inputs]


def _depending_on(sources: set[Value], outputs: Sequence[Value]) -> list[Op]:
    """The operations on a path of floats from a source to an output, each after its operands."""
    depends, order = dict.fromkeys(sources, True), []
    pending = list(outputs)
    while pending:
        value = pending[-1]
        op = value.op if value.op and OPS[value.op.name].meaning and is_float(value.dtype) else None
        if value not in depends and op and (unknown := [v for v in op.operands if v not in depends]):
            pending += unknown
            continue
        pending.pop()
        if value not in depends:
            depends[value] = op is not None and any(depends[operand] for operand in op.operands)
            if op and depends[value]:
                order.append(op)
    return order


def _unbroadcast(gradient: Tile, shape: Shape) -> Tile:
    if not shape:
        return gradient.sum()
    gradient = with_rank(gradient, len(shape))
    while gradient.ndim > len(shape):
        gradient = gradient.sum(0)
    for axis, size in enumerate(shape):
        if size < gradient.shape[axis]:
            gradient = gradient.sum(axis, keepdims=True)
    return ts.broadcast_to(gradient, shape)
