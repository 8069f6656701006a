"""Lowerings in which lanes meet: reductions, prefix sums and transposition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilestep.backends.cpu.elementwise import ARITHMETIC, literal
from tilestep.backends.cpu.emit import Code, Local, Reg
from tilestep.backends.cpu.nest import Bounds, Cursor, Index, padded, static_part
from tilestep.backends.cpu.tiles import STATEMENTS, Tiles, lowers
from tilestep.ir.nodes import Op
from tilestep.ir.table import identity
from tilestep.language import next_power_of_two

_ORIGIN: Bounds = frozenset([1])


def _columns(tiles: Tiles, region: Sequence[Bounds], axis: int, width: int) -> Iterator[Cursor]:
    """Each vector of the slab at position 0 of `axis`."""
    return tiles.nests.cursors([_ORIGIN if i == axis else bounds for i, bounds in enumerate(region)], width)


def fold_lanes(code: Code, vector: Reg, combine: Callable[[Reg, Reg], Reg]) -> Reg:
    while (half := vector.lanes // 2) > 0:
        vector = combine(code.shuffle(vector, None, range(half)), code.shuffle(vector, None, range(half, 2 * half)))
    return vector


@lowers(STATEMENTS, "reduce")
def _reduce(tiles: Tiles, op: Op) -> None:
    code, (x, valid), axis = tiles.code, op.operands, op.attrs["axis"]
    result = tiles.storage[op.result] = tiles.new_tile(x.dtype, op.result.shape)
    region, (bounds,) = list(tiles.region(x)), tiles.limited(x.shape[axis : axis + 1], [valid])
    region[axis] = bounds
    nothing = literal(code, identity(op.attrs["combine"], x.dtype))

    def combine(a: Reg, b: Reg) -> Reg:
        return ARITHMETIC[op.attrs["combine"]](code, x.dtype, a, b)

    width = min(tiles.width(x.dtype), next_power_of_two(x.shape[-1]))
    for cursor in _columns(tiles, region, axis, width):
        if axis < len(region) - 1:
            total = Local(code, code.splat(nothing, cursor.lanes))
            terms = static_part(bounds) if op.attrs["combine"] == "add" else 0
            for start, stop in tiles.nests.summed_in_blocks([total], tiles.nests.least(bounds), terms):
                for at in code.steps(start, stop, unroll=4):
                    total.set(combine(total.get(), tiles.evaluate(x, cursor.moved(axis, Index(at, bounds)), {})))
            result.write(cursor, total.get())
            continue
        total = Local(code, code.splat(nothing, width))
        for index, lanes in tiles.nests.chunks(bounds, width):
            vector = tiles.evaluate(x, Cursor((*cursor.index[:-1], index), lanes), {})
            room = tiles.nests.room(Cursor((index,), lanes), [bounds])
            if room is not None:
                vector = code.select(code.first_lanes(room, lanes), vector, code.splat(nothing, lanes))
            total.set(combine(total.get(), code.widen(vector, width, nothing)))
        result.write(cursor, fold_lanes(code, total.get(), combine))


@lowers(STATEMENTS, "cumsum")
def _cumsum(tiles: Tiles, op: Op) -> None:
    code, (x,), axis = tiles.code, op.operands, op.attrs["axis"]
    result = tiles.storage[op.result] = tiles.new_tile(x.dtype, x.shape)
    region, zero = tiles.region(x), literal(code, x.dtype.type(0))
    for cursor in _columns(tiles, region, axis, tiles.width(x.dtype)):
        total = Local(code, code.splat(zero, cursor.lanes))
        if axis < len(region) - 1:
            for index in tiles.nests.along(region[axis]):
                total.set(total.get() + tiles.evaluate(x, cursor.moved(axis, index), {}))
                result.write(cursor.moved(axis, index), total.get())
            continue
        for index, lanes in tiles.nests.chunks(region[axis], tiles.target.vector_bytes // max(4, x.dtype.itemsize)):
            here = Cursor((*cursor.index[:-1], index), lanes)
            vector = tiles.evaluate(x, here, {})
            for shift in (1 << i for i in range(lanes.bit_length() - 1)):
                vector += code.shuffle(vector.like(0), vector, range(lanes - shift, 2 * lanes - shift))
            result.write(here, vector + code.splat(total.get(), lanes))
            total.set(total.get() + code.shuffle(vector, None, [lanes - 1]))


def transpose(tiles: Tiles, op: Op) -> None:
    """Moves the last axis, through square blocks that are turned over in registers."""
    code, (x,), axes, nests = tiles.code, op.operands, op.attrs["axes"], tiles.nests
    result = tiles.storage[op.result] = tiles.new_tile(x.dtype, op.result.shape)
    region, across, last = list(tiles.region(x)), axes[-1], len(axes) - 1
    side = min(nests.unit, tiles.target.vector_bytes // x.dtype.itemsize)
    height, width = (min(side, next_power_of_two(x.shape[axis])) for axis in (across, last))
    others = [_ORIGIN if axis in (across, last) else bounds for axis, bounds in enumerate(region)]

    def clamped(axis: int, first: int | Reg, offset: int, step: int) -> Index:
        stop = nests.least(region[axis])
        exact = isinstance(stop, int) and stop % step == 0
        return Index(first + offset if exact else code.minimum(first + offset, stop - 1), region[axis])

    def turn_over(outer: tuple[Index, ...], top: int | Reg, left: Index) -> None:
        cursor = Cursor(outer, width).moved(last, left)
        rows = [tiles.evaluate(x, cursor.moved(across, clamped(across, top, i, height)), {}) for i in range(height)]
        is_square_of_halves = height == width > 2 and width * x.dtype.itemsize == tiles.target.vector_bytes == 32
        columns = (_transposed_by_halves if is_square_of_halves else _transposed)(code, rows)
        # Backwards: columns past the edge are written over the last real one, which must then come after them.
        for i in reversed(range(width)):
            source = cursor.moved(across, Index(top)).moved(last, clamped(last, left.at, i, width)).index
            result.write(Cursor(tuple(source[axis] for axis in axes), height), columns[i])

    for outer in nests.rows(others):
        for top in code.steps(0, nests.least(region[across]), height):
            stop = nests.least(region[last])
            exact = isinstance(stop, int) and stop % width == 0
            known = region[last] if exact else frozenset([padded(static_part(region[last]), width)])
            for left in code.steps(0, stop, width):
                turn_over(outer, top, Index(left, known))


def _zipped(code: Code, rows: list[Reg], group: int) -> list[Reg]:
    """log2(len(rows)) rounds of perfect shuffles, within each `group` of lanes."""
    height, width = len(rows), rows[0].lanes
    low = [lane // group * group + lane % group // 2 + width * (lane % 2) for lane in range(width)]
    for _ in range(height.bit_length() - 1):
        pairs = zip(rows[: height // 2], rows[height // 2 :], strict=True)
        rows = [code.shuffle(a, b, [pick + half for pick in low]) for a, b in pairs for half in (0, group // 2)]
    return rows


def _transposed_by_halves(code: Code, rows: list[Reg]) -> list[Reg]:
    """AVX2 shuffles cheaply only within a half of a register, so the halves change places first."""
    half, columns = len(rows) // 2, []
    for first in (0, half):
        picks = [first + lane % half + lane // half * 2 * half for lane in range(2 * half)]
        joined = [code.shuffle(a, b, picks) for a, b in zip(rows[:half], rows[half:], strict=True)]
        columns += _zipped(code, joined, half)
    return columns


def _transposed(code: Code, rows: list[Reg]) -> list[Reg]:
    """After the shuffles, the vectors read in order hold the columns."""
    height, width = len(rows), rows[0].lanes
    if width == 1:
        return [code.concatenate(rows)]
    rows = _zipped(code, rows, width)
    if height >= width:
        return [code.concatenate(rows[i : i + height // width]) for i in range(0, height, height // width)]
    return [code.shuffle(row, None, range(i, i + height)) for row in rows for i in range(0, width, height)]
