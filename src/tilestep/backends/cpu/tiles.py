"""The state of lowering one kernel, and the evaluation of deferred tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tilestep.backends.cpu.elementwise import ARITHMETIC, ELEMENT, convert, literal, rounded
from tilestep.backends.cpu.emit import Code, Int, Local, Reg
from tilestep.backends.cpu.fusion import Fusion, only_unit_axes_change
from tilestep.backends.cpu.line_queue import QUEUE_BYTES, LineQueue, queued
from tilestep.backends.cpu.nest import (
    MOST_BOUNDS,
    Bounds,
    Cursor,
    Index,
    Nests,
    Storage,
    bounds_of,
    padded,
    static_part,
)
from tilestep.backends.cpu.target import Target
from tilestep.ir import types as t
from tilestep.ir.nodes import READS, Access, Function, Op, Value
from tilestep.ir.table import OPS

_STACK_TILE_BYTES = 2048
_STACK_BYTES = 48 * 1024  # threads may have small stacks; the rest goes to the worker's arena

Memo = dict[tuple[Value, Cursor], Reg]
Sink = Callable[[Cursor, Memo], None]

VECTORS: dict[str, Callable[[Tiles, Op, Cursor, Memo], Reg]] = {}
"""Lowerings that give one vector of the result."""
STATEMENTS: dict[str, Callable[[Tiles, Op], None]] = {}
"""Lowerings that write their own loops or control flow."""


def lowers(table: dict, *names: str) -> Callable:
    def register(function: Callable) -> Callable:
        table.update(dict.fromkeys(names, function))
        return function

    return register


class Tiles:
    def __init__(self, function: Function, target: Target, code: Code, context: Reg, arena: Reg) -> None:
        self.function, self.target, self.code, self.context = function, target, code, context
        self.fusion = Fusion(function)
        self.scalars: dict[Value, Reg] = {}
        self.storage: dict[Value, Storage] = {}
        self.nests = Nests(code, target.lanes, self.scalars)
        self.statuses: dict[Op, int] = {}  # what the kernel returns when each fallible operation fails
        self.status = Local(code, code.constant(0, "i32"))
        self.budget = Local(code, 0)  # of work, until the next look for Ctrl-C
        self.exit = code.label()
        self.parts: list[range] = []  # lines that become functions of their own
        self.arena_bytes = 0
        self._arena, self._arena_top, self._stack_bytes = arena, 0, 0
        self._regions: dict[Value, tuple[Bounds, ...]] = {}
        self.queues = self._line_queues() if target.isa.prefetches else {}

    def _line_queues(self) -> dict[Op, LineQueue]:
        """For each prefetch that waits. Those of the tensors that the kernel writes share one, and so do the others."""
        written = self.function.written()
        intents = {op: op.operands[0] in written for op in queued(self.function.body)}
        queues = {writes: LineQueue(self.reserve(QUEUE_BYTES), writes) for writes in sorted(set(intents.values()))}
        return {op: queues[writes] for op, writes in intents.items()}

    def leave_if(self, condition: Reg, status: int) -> None:
        with self.code.when(condition, rare=True):
            self.status.set(status)
            self.code.jump(self.exit)

    def fail_if(self, condition: Reg, op: Op) -> None:
        self.leave_if(condition, self.statuses[op])

    def reserve(self, size: int) -> Reg:
        size = -(-size // 64) * 64
        if size <= _STACK_TILE_BYTES and self._stack_bytes + size <= _STACK_BYTES:
            self._stack_bytes += size
            return self.code.allocate(f"[{size} x i8]")
        self._arena_top += size
        self.arena_bytes = max(self.arena_bytes, self._arena_top)
        return self.code.offset(self._arena, self._arena_top - size, "i8")

    def new_tile(self, dtype: t.DType, shape: t.Shape) -> Storage:
        """Rows are padded to whole vectors, and a vector may be read from any element."""
        roomy = (*shape[:-1], padded(shape[-1], self.nests.unit))
        pointer = self.reserve((math.prod(roomy) + self.nests.unit) * dtype.itemsize)
        return Storage(pointer, dtype, shape, t.dense_strides(roomy))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The arena memory reserved inside is free again afterwards."""
        top = self._arena_top
        yield
        self._arena_top = top

    def width(self, dtype: t.DType) -> int:
        """Lanes for a nest: several registers' worth, so that independent chains of work interleave."""
        return max(self.nests.unit, self.target.registers // 8 * self.target.vector_bytes // max(dtype.itemsize, 2))

    def limited(self, shape: t.Shape, valid: Sequence[Value]) -> tuple[Bounds, ...]:
        return tuple(bounds_of(extent) | {size} for size, extent in zip(shape, valid, strict=True))

    def region(self, value: Value) -> tuple[Bounds, ...]:
        """Outside this, nothing specifies the tile, so nothing need compute it."""
        return self._regions.get(value) or tuple(frozenset([size]) for size in value.shape)

    def infer_region(self, op: Op) -> None:
        value, region = op.result, list(self.region(op.result))
        if op.name in READS:
            region = list(self.limited(value.shape, Access.of(op).valid))
        elif op.name == "dot":
            region = list(self.limited(value.shape, op.operands[2::2]))
        elif op.name == "transpose":
            region = [self.region(op.operands[0])[axis] for axis in op.attrs["axes"]]
        elif op.name == "reshape" and only_unit_axes_change(op):
            long = iter(
                [bounds for bounds, n in zip(self.region(op.operands[0]), op.operands[0].shape, strict=True) if n > 1]
            )
            region = [next(long) if n > 1 else bounds for bounds, n in zip(region, value.shape, strict=True)]
        elif OPS[op.name].accepts or op.name in ("broadcast", "reduce", "cumsum"):
            for operand in op.operands:
                for axis, bounds in enumerate(self.region(operand)):
                    if operand.shape[axis] == value.shape[axis] > 1:
                        region[axis] |= bounds
        # A region may always be overstated, and a long list of bounds costs more than it saves.
        self._regions[value] = tuple(b if len(b) <= MOST_BOUNDS else frozenset([static_part(b)]) for b in region)

    def key(self, value: Value, cursor: Cursor) -> tuple[Value, Cursor]:
        """The cursor as `value` sees it: axes that it is broadcast along stay at 0, which is below any bound."""
        if 1 not in value.shape:
            return value, cursor
        index = [i if n > 1 else Index(0, i.within) for i, n in zip(cursor.index, value.shape, strict=True)]
        return value, Cursor(tuple(index), cursor.lanes if value.shape[-1] > 1 else 1)

    def evaluate(self, value: Value, cursor: Cursor, memo: Memo) -> Reg:
        """One vector of `value`, which is broadcast to the cursor if need be."""
        if not value.shape:
            return self.code.splat(self.scalars[value], cursor.lanes)
        _, own = self.key(value, cursor)
        if (value, own) not in memo:
            if value in self.storage:
                memo[value, own] = self.storage[value].read(own)
            else:
                assert value.op
                memo[value, own] = VECTORS[value.op.name](self, value.op, own, memo)
        return self.code.splat(memo[value, own], cursor.lanes)

    def run(self, root: Hashable, region: Sequence[Bounds], width: int, sink: Sink) -> None:
        """Calls `sink` for each vector of a root's region."""
        if product := self.fusion.product_of.get(root):
            DRIVERS[product.name](self, product, region, sink)
        else:
            for cursor in self.nests.cursors(region, width):
                sink(cursor, {})

    def copy(self, value: Value, into: Storage, root: Hashable = None) -> None:
        def sink(cursor: Cursor, memo: Memo) -> None:
            into.write(cursor, self.evaluate(value, cursor, memo))

        if value.op and value.op is root and value.op.name in DRIVERS:
            DRIVERS[value.op.name](self, value.op, self.region(value), sink)
        else:
            self.run(root, self.region(value), self.width(value.dtype), sink)


DRIVERS: dict[str, Callable[[Tiles, Op, Sequence[Bounds], Sink], None]] = {}
"""Lowerings that visit a region in their own order, and hand each vector of the result to a sink in its memo."""


@lowers(VECTORS, *ARITHMETIC)
def _arithmetic(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    operands = [tiles.evaluate(value, cursor, memo) for value in op.operands]
    return ARITHMETIC[op.name](tiles.code, op.operands[-1].dtype, *operands)


@lowers(VECTORS, "floor", "rint")
def _round(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    return rounded(tiles.code, tiles.target, op.name, tiles.evaluate(op.operands[0], cursor, memo))


@lowers(VECTORS, "convert")
def _convert(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    (x,) = op.operands
    return convert(tiles.code, tiles.target, tiles.evaluate(x, cursor, memo), x.dtype, op.result.dtype)


@lowers(VECTORS, "bitcast")
def _bitcast(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    return tiles.code.cast("bitcast", tiles.evaluate(op.operands[0], cursor, memo), ELEMENT[op.result.dtype])


@lowers(VECTORS, "const")
def _const(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    return literal(tiles.code, op.attrs["value"])


@lowers(VECTORS, "arange")
def _arange(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    code = tiles.code
    first = code.resize(code.integer(cursor.index[0].at), ELEMENT[op.result.dtype])
    return code.splat(first, cursor.lanes) + list(range(cursor.lanes))


@lowers(VECTORS, "broadcast")
def _broadcast(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    return tiles.evaluate(op.operands[0], cursor, memo)


@lowers(VECTORS, "fill")
def _fill(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    x, outside, *valid = op.operands
    inside, room = tiles.evaluate(x, cursor, memo), tiles.nests.room(cursor, tiles.limited(x.shape, valid))
    if room is None:
        return inside
    return tiles.code.select(tiles.code.first_lanes(room, cursor.lanes), inside, tiles.evaluate(outside, cursor, memo))


@lowers(VECTORS, "slice")
def _slice(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    index = [
        Index(i.at + start, frozenset(bound + start for bound in i.within if isinstance(bound, int))) if start else i
        for i, start in zip(cursor.index, op.attrs["start"], strict=True)
    ]
    return tiles.evaluate(op.operands[0], Cursor(tuple(index), cursor.lanes), memo)


@lowers(VECTORS, "transpose")
def _transpose(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    """For a single lane, or an order that keeps the last axis."""
    axes = op.attrs["axes"]
    index = tuple(cursor.index[axes.index(axis)] for axis in range(len(axes)))
    return tiles.evaluate(op.operands[0], Cursor(index, cursor.lanes), memo)


@lowers(VECTORS, "reshape")
def _reshape(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    code, (source,), shape = tiles.code, op.operands, op.result.shape
    if source.size == 1:
        return tiles.evaluate(source, Cursor((Index(0),) * len(source.shape), 1), memo)
    if only_unit_axes_change(op):
        long = iter([i for i, n in zip(cursor.index, shape, strict=True) if n > 1])
        return tiles.evaluate(
            source, Cursor(tuple(next(long) if n > 1 else Index(0) for n in source.shape), cursor.lanes), memo
        )
    flat: Int = 0
    for index, stride in zip(cursor.index, t.dense_strides(shape), strict=True):
        flat = flat + index.at * stride
    kept = tiles.storage.get(source)
    if kept is not None and kept.strides == t.dense_strides(source.shape):
        return kept._replace(strides=[1]).read(Cursor((Index(flat),), cursor.lanes))
    # In pieces that do not straddle the source's rows.
    piece = math.gcd(cursor.lanes, source.shape[-1], shape[-1], *tiles.fusion.slice_starts(op.result))
    parts = []
    for lane in range(0, cursor.lanes, piece):
        at = flat + lane
        if not cursor.index[-1].lies_below(shape[-1], cursor.lanes):
            at = code.minimum(at, source.size - piece)
        position = zip(t.dense_strides(source.shape), source.shape, strict=True)
        within = tuple(Index(at // stride % size, frozenset([size])) for stride, size in position)
        parts.append(tiles.evaluate(source, Cursor(within, piece), memo))
    return code.concatenate(parts)
