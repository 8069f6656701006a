"""Loop nests over a tile, and the memory that tiles are kept in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tilestep.backends.cpu.elementwise import STORED
from tilestep.backends.cpu.emit import Code, Int, Local, Reg
from tilestep.ir import types as t
from tilestep.ir.nodes import Value
from tilestep.language import next_power_of_two

Bound: TypeAlias = "int | Value"
Bounds: TypeAlias = "frozenset[Bound]"  # an extent: the least of these

UNROLLED_VECTORS = 8  # a tile of at most this many lives in registers
MOST_BOUNDS = 12
_TERMS_IN_BLOCK = 256


def bounds_of(value: Value) -> Bounds:
    """A scalar as the minimum of simpler ones."""
    pending, seen = [value], {value}
    bounds: set[Bound] = set()
    while pending:
        if (op := (value := pending.pop()).made_by("minimum")) and len(seen) < 2 * MOST_BOUNDS:
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
        else:
            bounds.add(value if value.constant is None else int(value.constant))
    return frozenset(bounds)


def static_part(bounds: Bounds) -> int:
    return min(bound for bound in bounds if isinstance(bound, int))


class Index(NamedTuple):
    """A position along one axis, with what is known about it: the elements addressed all lie below `within`."""

    at: Int
    within: Bounds = frozenset()

    def lies_below(self, bound: Bound, lanes: int) -> bool:
        if not isinstance(bound, int):
            return bound in self.within
        if isinstance(self.at, int):
            return self.at + lanes <= bound
        return any(isinstance(known, int) and known <= bound for known in self.within)


class Cursor(NamedTuple):
    """`lanes` consecutive elements along a tile's last axis. The first is at a multiple of `lanes`, as a rule."""

    index: tuple[Index, ...]  # type: ignore[assignment]
    lanes: int

    def moved(self, axis: int, index: Index) -> Cursor:
        return Cursor((*self.index[:axis], index, *self.index[axis + 1 :]), self.lanes)


class Storage(NamedTuple):
    """Strided memory."""

    pointer: Reg
    dtype: t.DType
    shape: Sequence[Int]
    strides: Sequence[Int]

    def address(self, position: Sequence[Int]) -> Reg:
        offset: Int = 0
        for at, stride in zip(position, self.strides, strict=True):
            if not (isinstance(at, int) and at == 0):
                offset = offset + at * stride
        return self.pointer.code.offset(self.pointer, offset, STORED[self.dtype])

    def read(self, cursor: Cursor) -> Reg:
        """From a tile's own storage, whose rows are padded to whole vectors."""
        address = self.address([index.at for index in cursor.index])
        return unpacked(self.pointer.code.load(address, STORED[self.dtype], cursor.lanes), self.dtype)

    def write(self, cursor: Cursor, vector: Reg) -> None:
        self.pointer.code.store(packed(vector), self.address([index.at for index in cursor.index]))


def unpacked(vector: Reg, dtype: t.DType) -> Reg:
    return vector.differs(0) if dtype == t.bool_ else vector


def packed(vector: Reg) -> Reg:
    return vector.code.cast("zext", vector, "i8") if vector.element == "i1" else vector


def power_of_two_below(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit if size > unit else next_power_of_two(size)


class Nests:
    """Writes loops. `unit` is the lane count that rows are padded to, and `scalars` has the run-time extents."""

    def __init__(self, code: Code, unit: int, scalars: dict[Value, Reg]) -> None:
        self.code, self.unit, self.scalars = code, unit, scalars

    def least(self, bounds: Bounds) -> Int:
        dynamic = sorted((self.scalars[bound] for bound in bounds if isinstance(bound, Value)), key=str)
        result: Int = static_part(bounds)
        for bound in dynamic:
            result = self.code.minimum(result, bound)
        return result

    def room(self, cursor: Cursor, valid: Sequence[Bounds]) -> Int | None:
        """How many of the cursor's lanes lie in the region (perhaps more than it has, or negative); None for all."""
        code, room = self.code, None
        for axis in reversed(range(len(valid))):
            index, lanes = cursor.index[axis], cursor.lanes if axis == len(valid) - 1 else 1
            open_bounds = {bound for bound in valid[axis] if not index.lies_below(bound, lanes)}
            if not open_bounds:
                continue
            left = self.least(frozenset({static_part(valid[axis]), *open_bounds})) - index.at
            if axis == len(valid) - 1:
                room = left
            elif isinstance(left, int):
                return 0
            else:
                room = code.select(left > 0, cursor.lanes if room is None else room, 0)
        return room

    def is_small(self, region: Sequence[Bounds]) -> bool:
        sizes = [static_part(bounds) for bounds in region]
        return math.prod(sizes[:-1]) * -(-sizes[-1] // self.unit) <= UNROLLED_VECTORS

    def along(self, bounds: Bounds, unroll: int = 1) -> Iterator[Index]:
        for at in self.code.steps(0, self.least(bounds), unroll=unroll):
            yield Index(at, bounds)

    def summed_in_blocks(self, sums: list[Local], stop: Int, longest: int, step: int = 1) -> Iterator[tuple[Int, Int]]:
        """Cuts the range up to `stop` into blocks, after each of which `sums` start again from zero.

        The rounding error of one long sum of floats grows with its length.
        """
        size = _TERMS_IN_BLOCK * step
        if longest <= 4 * size or not sums[0].sample.is_float:
            yield 0, stop
            return
        totals = [Local(self.code, each.sample.like(0)) for each in sums]
        for start in self.code.steps(0, stop, size):
            yield start, self.code.minimum(start + size, stop)
            for total, each in zip(totals, sums, strict=True):
                total.set(total.get() + each.get())
                each.set(0)
        for total, each in zip(totals, sums, strict=True):
            each.set(total.get())

    def rows(self, region: Sequence[Bounds], unroll: int = 1) -> Iterator[tuple[Index, ...]]:
        if not region:
            yield ()
            return
        for first in self.along(region[0], unroll):
            for rest in self.rows(region[1:], unroll):
                yield (first, *rest)

    def chunks(self, bounds: Bounds, width: int) -> Iterator[tuple[Index, int]]:
        """Covers an axis with vectors of `width` lanes, and narrower ones at its end."""
        size, stop = static_part(bounds), self.least(bounds)
        unit = min(self.unit, width)
        if isinstance(stop, int) or size <= width:
            known = bounds if isinstance(stop, int) else frozenset([size])
            whole = size // width * width
            for at in self.code.steps(0, whole, width, unroll=max(1, UNROLLED_VECTORS * self.unit // width // 2 * 2)):
                yield Index(at, known), width
            end = whole + (padded(size - whole, unit) if size > whole else 0)
            while whole < end:
                lanes = power_of_two_below(end - whole)
                yield Index(whole), lanes
                whole += lanes
            return
        covered = stop & -width
        for at in self.code.steps(0, covered, width):
            yield Index(at, bounds), width
        if width > 1:
            for at in self.code.steps(covered, stop, unit):
                yield Index(at, frozenset([padded(size, unit)])), unit

    def cursors(self, region: Sequence[Bounds], width: int) -> Iterator[Cursor]:
        if not region:
            yield Cursor((), 1)
            return
        for row in self.rows(region[:-1], UNROLLED_VECTORS if self.is_small(region) and width > 1 else 1):
            for index, lanes in self.chunks(region[-1], width):
                yield Cursor((*row, index), lanes)
