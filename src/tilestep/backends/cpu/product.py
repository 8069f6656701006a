"""The matrix product: blocks of the result stay in registers while the loop runs along the shared axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilestep.backends.cpu.elementwise import ELEMENT, convert
from tilestep.backends.cpu.emit import Code, Int, Local, Reg
from tilestep.backends.cpu.fusion import moves_last_axis
from tilestep.backends.cpu.line_queue import LINE_BYTES
from tilestep.backends.cpu.memory import prefetch
from tilestep.backends.cpu.nest import (
    Bounds,
    Cursor,
    Index,
    padded,
    power_of_two_below,
    static_part,
)
from tilestep.backends.cpu.packed_product import multiply_add, pieces
from tilestep.backends.cpu.prefetching import paced
from tilestep.backends.cpu.target import Target
from tilestep.backends.cpu.tiles import DRIVERS, Sink, Tiles, lowers
from tilestep.ir.nodes import Op
from tilestep.language import next_power_of_two

_LATENCY = 4  # cycles of a multiply-add: each pipe needs as many independent sums
_MAX_HEIGHT = 8  # each row's address may take a register
_MAX_HEIGHT_OF_NARROW = {1: 16, 2: 12}  # by vectors across: these need more rows to hide latency and loads
_MOST_IN_ONE_ROW = 12  # vectors
_ROWS_WORTH_PACKING = 24
_SUMS_WORTH_PREFETCHING = 10  # a smaller block has no slot to spare
_ROWS_AHEAD = 8


class Blocking(NamedTuple):
    height: int  # rows
    vectors: int  # in each row


def blocking(target: Target, rows: int, vectors: int, pieces: int) -> Blocking:
    """The register block with the fewest cycles for a product of this size. See `packed_product.pieces`."""

    def height(across: int) -> int:
        operands = across * pieces + 2 * pieces if pieces else across + target.isa.spare_registers
        room = max(1, (target.registers - operands) // across)
        return min(rows, _MAX_HEIGHT_OF_NARROW.get(across, _MAX_HEIGHT), room)

    if rows == 1 and vectors <= min(_MOST_IN_ONE_ROW, target.registers // max(1, pieces) - 4):
        return Blocking(1, vectors)  # nothing is used twice, so only the sums take registers

    def cycles(across: int) -> float:
        blocks = -(-rows // height(across))
        tall = rows / blocks
        widths = [across] * (vectors // across) + [vectors % across] * (vectors % across > 0)
        return blocks * sum(max(tall * n, tall + n) + 0.25 * (tall + n) + 1 for n in widths)

    across = min(range(1, min(vectors, 8, target.registers // 3) + 1), key=cycles)
    return Blocking(height(across), across)


class _Product:
    def __init__(self, tiles: Tiles, op: Op, region: Sequence[Bounds], sink: Sink) -> None:
        self.tiles, self.code, self.nests, self.op, self.sink = tiles, tiles.code, tiles.nests, op, sink
        self.a, self.b = op.operands[:2]
        rows, self.depth, columns = tiles.limited((*self.a.shape, self.b.shape[1]), op.operands[2:])
        self.rows, self.columns = rows | region[0], columns | region[1]
        self.b_load = self.b.made_by("load") if self.b in tiles.fusion.deferred else None
        self.columns_load = self.transposed_argument()
        self.dtype = op.result.dtype
        self.chains = _LATENCY * tiles.target.isa.multiply_add_pipes
        self.lanes = min(tiles.target.vector_bytes // self.dtype.itemsize, tiles.nests.unit)

    def transposed_argument(self) -> Op | None:
        """The load, if `a` is an argument's tile that is read by columns where it lies."""
        deferred, transpose = self.tiles.fusion.deferred, self.a.made_by("transpose")
        if not transpose or not deferred >= {self.a, transpose.operands[0]}:
            return None
        load = transpose.operands[0].made_by("load")
        return load if load and load.operands[0].op is None else None

    def zeros(self, lanes: int) -> Local:
        return Local(self.code, self.code.constant(0, ELEMENT[self.dtype], lanes))

    def widened(self, vector: Reg) -> Reg:
        return convert(self.code, self.tiles.target, vector, self.b.dtype, self.a.dtype)

    def accumulate(self, total: Local, a: Reg, b: Reg) -> None:
        if parts := self.op.attrs.get("parts"):
            total.set(multiply_add(self.code, self.tiles.target, total.get(), a, b, *parts))
        else:
            total.set(self.code.intrinsic("fmuladd", a, b, total.get()) if a.is_float else total.get() + a * b)

    def finish(self, row: Index, column: Index, vector: Reg) -> None:
        cursor = Cursor((row, column), vector.lanes)
        self.sink(cursor, {self.tiles.key(self.op.result, cursor): vector})

    # By outer products: each scalar of `a` meets vectors from a row of `b`.

    def by_panels(self) -> None:
        code, size, stop = self.code, static_part(self.columns), self.nests.least(self.columns)
        lanes = self.lanes = min(self.lanes, next_power_of_two(size))
        target, parts = self.tiles.target, self.op.attrs.get("parts")
        spread = pieces(target, parts[0]) if parts else 0
        height, vectors = blocking(target, static_part(self.rows), -(-size // lanes), spread)
        width = vectors * lanes
        if isinstance(stop, int):
            for left in code.steps(0, size // width * width, width):
                self.panel([Index(left + i, self.columns) for i in range(0, width, lanes)], height)
            if size % width:
                self.panel([Index(i) for i in range(size // width * width, size, lanes)], height)
            return
        # A run-time width: one body for every panel, with masks.
        known = frozenset([padded(size, lanes)])
        for left in code.steps(0, stop, width):
            self.panel(
                [Index(left + i, known if size % width == 0 else frozenset()) for i in range(0, width, lanes)], height
            )

    def panel(self, columns: list[Index], height: int) -> None:
        tiles, lanes = self.tiles, self.lanes
        # Half a panel is every other cache line, which the CPU does not fetch far enough ahead. AVX-512 takes it whole.
        streams = self.b_load is not None and self.b_load.operands[0].op is None and height > 1
        prefetches = streams and tiles.target.vector_bytes == 32

        def from_operand(k: Index, i: int) -> Reg:
            column = columns[i]
            if not column.within:  # a short last panel reads its last vector again, not what lies beyond
                column = Index(self.code.minimum(column.at, (static_part(self.columns) - 1) // lanes * lanes))
            if self.b_load and prefetches and i * lanes * self.b.dtype.itemsize % LINE_BYTES == 0:
                prefetch(tiles, self.b_load, Cursor((Index(k.at + _ROWS_AHEAD), column), 1))
            return self.widened(tiles.evaluate(self.b, Cursor((k, column), lanes), {}))

        def from_copy(k: Index, i: int) -> Reg:
            return copy.read(Cursor((k, Index(i * lanes)), lanes))

        for packs in self.whether_to_pack(len(columns) * lanes, height):
            with tiles.scope():
                if packs:
                    copy = tiles.new_tile(self.a.dtype, (static_part(self.depth), len(columns) * lanes))
                    for k in self.nests.along(self.depth):
                        for i in range(len(columns)):
                            copy.write(Cursor((k, Index(i * lanes)), lanes), from_operand(k, i))
                for top, tall in self.row_blocks(height):
                    rows = [Index(top + i, self.rows) for i in range(tall)]
                    self.block(rows, columns, from_copy if packs else from_operand)

    def whether_to_pack(self, width: int, height: int) -> Iterator[bool]:
        """With few registers a block is short, and widening `b` again for each block costs as much as the products."""
        far_apart, rows = self.is_far_apart(width), self.nests.least(self.rows)
        widens = self.b.dtype != self.a.dtype and self.tiles.target.registers < 32
        if far_apart or not widens or static_part(self.rows) <= height:
            return iter([far_apart])
        return self.code.either(rows > height) if isinstance(rows, Reg) else iter([True])

    def is_far_apart(self, width: int) -> bool:
        """Rows of `b` would then evict each other, unless an odd number of lines spreads them over the cache sets."""
        if static_part(self.rows) < _ROWS_WORTH_PACKING:
            return False
        load = self.b_load
        pitch = load.operands[0].strides[load.attrs["steps"].index(0)] if load and 0 in load.attrs["steps"] else None
        pitch = self.b.shape[1] if self.b in self.tiles.storage else pitch
        spreads = pitch and pitch * self.b.dtype.itemsize % (2 * LINE_BYTES) == LINE_BYTES
        return pitch is None or (pitch > 2 * width and not spreads)

    def row_blocks(self, height: int) -> Iterator[tuple[Int, int]]:
        """Covers the rows with blocks as nearly equal as can be, so that none is too short to run at full speed."""
        code, rows = self.code, self.nests.least(self.rows)
        blocks = (rows + (height - 1)) // height
        if isinstance(rows, int):
            if rows:
                assert isinstance(blocks, int)
                short, taller = divmod(rows, blocks)
                for top in code.steps(0, taller * (short + 1), short + 1):
                    yield top, short + 1
                for top in code.steps(taller * (short + 1), rows, short):
                    yield top, short
            return
        done = Local(code, 0)
        with code.loop(blocks, 0, -1) as remaining:
            top, after = done.get(), code.label()
            left = rows - top
            for tall in range(height, 0, -1):
                with code.when(left > remaining * (tall - 1)):
                    done.set(top + tall)
                    yield top, tall
                    code.jump(after)
            code.place(after)

    def block(self, rows: list[Index], columns: list[Index], right: Callable[[Index, int], Reg]) -> None:
        code, lanes, depth = self.code, self.lanes, self.nests.least(self.depth)
        count = len(rows) * len(columns)
        # A lone row would leave the pipes waiting. One that is left over from others adds in their order.
        doubles = static_part(self.rows) == 1 and count < self.chains and 4 * count <= self.tiles.target.registers
        chains = power_of_two_below(max(1 + doubles, self.chains // count))
        chains = max(1, min(chains, static_part(self.depth) // 4))
        totals = [[[self.zeros(lanes) for _ in columns] for _ in rows] for _ in range(chains)]

        fetches = count >= _SUMS_WORTH_PREFETCHING

        def step(k: Int, chain: list[list[Local]]) -> None:
            at = Index(k, self.depth)
            vectors = [right(at, i) for i in range(len(columns))]
            if fetches and self.columns_load:  # each step reads another line, which the CPU does not foresee
                ahead = Index(rows[-1].at + LINE_BYTES // self.a.dtype.itemsize)
                prefetch(self.tiles, self.columns_load, Cursor((Index(k), ahead), 1))
            for row, sums in zip(rows, chain, strict=True):
                scalar = code.splat(self.tiles.evaluate(self.a, Cursor((row, at), 1), {}), lanes)
                for total, vector in zip(sums, vectors, strict=True):
                    self.accumulate(total, scalar, vector)

        whole = depth // chains * chains
        every_sum = [total for chain in totals for sums in chain for total in sums]
        for start, stop in self.nests.summed_in_blocks(every_sum, whole, static_part(self.depth), chains):
            for first, end in paced(self.tiles, start, stop) if fetches else [(start, stop)]:
                for k in code.steps(first, end, chains, unroll=12 if len(rows) == 1 else 1):
                    for i, chain in enumerate(totals):
                        step(k + i, chain)
        if chains > 1:
            for k in code.steps(whole, depth, unroll=chains):
                step(k, totals[0])
        for j, column in enumerate(columns):
            for _ in self.if_inside(column):
                for i, row in enumerate(rows):
                    # Or LLVM repeats the last pass at the width that is stored, and spills its operands in every pass.
                    first, *others = (code.frozen(chain[i][j].get()) for chain in totals)
                    self.finish(row, column, sum(others, first))

    def if_inside(self, column: Index) -> Iterator[None]:
        if column.within or (isinstance(column.at, int) and column.at < static_part(self.columns)):
            yield
        else:
            with self.code.when(self.code.integer(column.at) < static_part(self.columns)):
                yield

    # By inner products: `b` is a transposed tile, whose own rows run along the shared axis as those of `a` do.

    def along_depth(self) -> None:
        tiles, code, nests = self.tiles, self.code, self.nests
        assert self.b.op
        (source,), height, size = self.b.op.operands, static_part(self.rows), static_part(self.columns)
        count = min(self.lanes, self.chains, power_of_two_below(tiles.target.registers * 3 // 4 // height))
        count = min(count, next_power_of_two(size))
        stop, filled = nests.least(self.columns), nests.least(self.rows)
        exact = isinstance(stop, int) and stop % count == 0
        for left in code.steps(0, code.select(filled > 0, stop, 0) if isinstance(filled, Reg) else stop, count):
            columns = [
                Index(left + i if exact else code.minimum(left + i, stop - 1), self.columns) for i in range(count)
            ]
            rows = [Index(code.minimum(i, filled - 1), self.rows) for i in range(height)]
            totals = [[self.zeros(self.lanes) for _ in columns] for _ in rows]
            for k, lanes in nests.chunks(self.depth, self.lanes):
                room = nests.room(Cursor((k,), lanes), [self.depth])
                a = [self.masked(tiles.evaluate(self.a, Cursor((row, k), lanes), {}), room) for row in rows]
                for j, column in enumerate(columns):
                    b = self.masked(self.widened(tiles.evaluate(source, Cursor((column, k), lanes), {})), room)
                    for i in range(height):
                        self.accumulate(totals[i][j], a[i], b)
            column = Index(left, self.columns if exact else frozenset([padded(size, count)]))
            for i, sums in enumerate(totals):
                with code.when(code.integer(filled) > i):
                    self.finish(Index(i, self.rows), column, _sum_each(code, [total.get() for total in sums]))

    def masked(self, vector: Reg, room: Int | None) -> Reg:
        inside = vector if room is None else self.code.select(self.code.first_lanes(room, vector.lanes), vector, 0)
        return self.code.widen(inside, self.lanes)


def _sum_each(code: Code, vectors: list[Reg]) -> Reg:
    """Lane i is the sum of the lanes of vectors[i]. Each round adds neighbours, in two vectors at once."""
    count = len(vectors)
    while vectors[0].lanes * len(vectors) > count:
        pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [(vectors[0], None)]
        total = vectors[0].lanes * min(2, len(vectors))
        vectors = [code.shuffle(a, b, range(0, total, 2)) + code.shuffle(a, b, range(1, total, 2)) for a, b in pairs]
    return vectors[0]


@lowers(DRIVERS, "dot")
def _dot(tiles: Tiles, op: Op, region: Sequence[Bounds], sink: Sink) -> None:
    product, b = _Product(tiles, op, region, sink), op.operands[1]
    if 0 in (static_part(product.rows), static_part(product.columns)):
        return
    if b in tiles.fusion.deferred and b.op and moves_last_axis(b.op):
        product.along_depth()
    else:
        product.by_panels()
