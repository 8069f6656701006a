"""Loads, stores, gathers and scatters."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from tilestep.backends.cpu.block_copy import copied_as_block
from tilestep.backends.cpu.elementwise import STORED
from tilestep.backends.cpu.emit import Code, Int, Local, Reg
from tilestep.backends.cpu.line_queue import prefetch_line
from tilestep.backends.cpu.nest import Cursor, Storage, packed, power_of_two_below, unpacked
from tilestep.backends.cpu.tiles import STATEMENTS, VECTORS, Memo, Tiles, lowers
from tilestep.ir.nodes import READS, Access, Op
from tilestep.ir.types import dense_strides
from tilestep.language import next_power_of_two

_SMALL_SCRATCH = 32  # vectors


def _has_masks(tiles: Tiles, vector: Reg) -> bool:
    return vector.lanes > 1 and tiles.target.isa.has_masks(vector.bits)


def _whole_or_part(tiles: Tiles, room: Reg, lanes: int) -> Iterator[bool]:
    """AVX-512's masks are free. AVX2's slow a copy down even with every lane set, so whole vectors go round them."""
    return iter([False]) if lanes > 1 and tiles.target.isa.has_free_masks else tiles.code.either(room >= lanes)


def _copy_lanes(code: Code, source: Reg, destination: Reg, count: Reg, element: str) -> None:
    with code.loop(0, count) as lane:
        code.store(code.load(code.offset(source, lane, element), element), code.offset(destination, lane, element))


def load_some(tiles: Tiles, address: Reg, element: str, lanes: int, room: Int | None) -> Reg:
    """The first `room` lanes, and zeros after them. Memory beyond is not touched."""
    code, zeros = tiles.code, tiles.code.constant(0, element, lanes)
    if room is None or (isinstance(room, int) and room >= lanes):
        return code.load(address, element, lanes)
    if isinstance(room, int):
        return code.widen(code.load(address, element, room), lanes) if room > 0 else zeros
    result = Local(code, zeros)
    for whole in _whole_or_part(tiles, room, lanes):
        if whole:
            result.set(code.load(address, element, lanes))
        elif _has_masks(tiles, zeros):
            mask = code.first_lanes(room, lanes)
            result.set(code.call(f"llvm.masked.load.{zeros.suffix}.p0", element, address, mask, zeros, lanes=lanes))
        elif lanes > 1:
            staged = Local(code, zeros)
            _copy_lanes(code, address, staged.address, room, element)
            result.set(staged.get())
    return result.get()


def store_some(tiles: Tiles, vector: Reg, address: Reg, room: Int | None) -> None:
    code, lanes = tiles.code, vector.lanes
    if room is None or isinstance(room, int):
        if room is None or room > 0:
            code.store(code.shuffle(vector, None, range(min(room or lanes, lanes))), address)
        return
    for whole in _whole_or_part(tiles, room, lanes):
        if whole:
            code.store(vector, address)
        elif _has_masks(tiles, vector):
            code.call(f"llvm.masked.store.{vector.suffix}.p0", "void", vector, address, code.first_lanes(room, lanes))
        elif lanes > 1:
            _copy_lanes(code, Local(code, vector).address, address, room, vector.element)


def check_bounds(tiles: Tiles, op: Op) -> None:
    """For the axes with a scalar index. Index tiles are checked as they are used."""
    code, access = tiles.code, Access.of(op)
    if not tiles.function.options.checked or op not in tiles.statuses:  # an expansion's own accesses are in bounds
        return
    faults = []
    for index, step, size in zip(access.index, access.steps, tiles.storage[access.tensor].shape, strict=True):
        reach = 1 if step is None else access.shape[step]
        fits = isinstance(size, int) and index.constant is not None and 0 <= index.constant <= size - reach
        if not index.shape and not fits:
            start = tiles.scalars[index]
            faults.append(code.compare("uge", start, size))
            if step is not None:
                faults.append(tiles.scalars[access.valid[step]] > size - start)
    if faults:
        touched = [tiles.scalars[extent] > 0 for extent in access.valid if not extent.constant]
        tiles.fail_if(reduce(operator.and_, touched, reduce(operator.or_, faults)), op)


def locate(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> tuple[Reg, Int | None]:
    """The address of the first lane if the lanes are adjacent, else of each; and how many of them to touch."""
    code, access = tiles.code, Access.of(op)
    tensor, lanes, last = tiles.storage[access.tensor], cursor.lanes, len(access.shape) - 1
    room = tiles.nests.room(cursor, tiles.limited(access.shape, access.valid))
    first: list[Int] = []
    spread: list[Reg] = []
    for index, step, size, stride in zip(access.index, access.steps, tensor.shape, tensor.strides, strict=True):
        varies = index.shape[-1:] > (1,)
        at = tiles.evaluate(index, Cursor(cursor.index, lanes if varies else 1), memo)
        if index.shape and tiles.function.options.checked:
            outside = code.compare("uge", at, code.splat(code.integer(size), at.lanes))
            if room is not None:
                outside = code.select(code.first_lanes(room, at.lanes), outside, False)
            tiles.fail_if(code.any(outside), op)
        if at.lanes > 1:
            spread.append(at * code.splat(code.integer(stride), lanes))
            first.append(0)
            continue
        known = at if index.constant is None else int(index.constant)
        first.append(known if step is None else known + cursor.index[step].at)
        if step == last and lanes > 1 and not (isinstance(stride, int) and stride == 1):
            spread.append(code.splat(code.integer(stride), lanes) * list(range(lanes)))
    address = tensor.address(first)
    if spread:
        address = code.offset(address, sum(spread[1:], spread[0]), STORED[tensor.dtype])
    return address, room


def prefetch(tiles: Tiles, load: Op, cursor: Cursor) -> None:
    """Starts fetching what a load would read at the cursor, which may lie outside the tensor."""
    prefetch_line(tiles.code, locate(tiles, load, cursor, {})[0])


def _mask(code: Code, room: Int | None, lanes: int) -> Reg:
    return code.first_lanes(lanes if room is None else room, lanes)


def _small_stride(tiles: Tiles, op: Op, cursor: Cursor) -> int | None:
    """The distance between lanes, if they are not adjacent but are near enough for whole vectors and a shuffle."""
    access = Access.of(op)
    if op.name not in ("load", "store") or cursor.lanes == 1:
        return None
    stride = tiles.storage[access.tensor].strides[access.steps.index(len(access.shape) - 1)]
    is_near = isinstance(stride, int) and stride != 1 and abs(stride) <= max(4, tiles.target.lanes // 2)
    return stride if is_near else None  # type: ignore[return-value]


def _known_counts(tiles: Tiles, room: Int | None, lanes: int) -> Iterator[int | None]:
    """Branches on how many lanes to touch: a number that is known now, or None for any other."""
    if isinstance(room, Reg):
        return (lanes if whole else None for whole in tiles.code.either(room >= lanes))
    return iter([lanes if room is None else min(room, lanes) if room > 0 else None])


def _cover(count: int, stride: int) -> tuple[list[int], int]:
    """Equal vectors that cover exactly what `count` lanes span: their offsets from the first lane, and their size."""
    low, span = min(0, (count - 1) * stride), (count - 1) * abs(stride) + 1
    size = min(power_of_two_below(span), next_power_of_two(count))
    return [low + min(start, span - size) for start in range(0, span, size)], size


def _known_offset(op: Op, cursor: Cursor) -> int | None:
    """Of the first lane, for a load of adjacent elements from a place in scratch that is known now."""
    access = Access.of(op)
    if op.name != "load" or not access.tensor.made_by("scratch") or access.steps[-1] != len(access.shape) - 1:
        return None
    offset = 0
    for index, step, stride in zip(access.index, access.steps, dense_strides(access.tensor.shape), strict=True):
        move = 0 if step is None else cursor.index[step].at
        if index.constant is None or not isinstance(move, int):
            return None
        offset += (int(index.constant) + move) * stride
    return offset


def _from_aligned_vectors(tiles: Tiles, op: Op, cursor: Cursor, room: Int | None) -> Reg | None:
    """For a small scratch. A load that straddles two recent stores would wait for both to retire."""
    code, tensor, unit = tiles.code, op.operands[0], tiles.nests.unit
    if cursor.lanes == 1 or isinstance(room, Reg) or (first := _known_offset(op, cursor)) is None:
        return None
    count = cursor.lanes if room is None else min(room, cursor.lanes)
    if tensor.size % unit or not 0 <= first < first + count <= tensor.size <= _SMALL_SCRATCH * unit:
        return None
    element, pointer, lowest = STORED[tensor.dtype], tiles.storage[tensor].pointer, first // unit * unit
    parts = [code.load(code.offset(pointer, at, element), element, unit) for at in range(lowest, first + count, unit)]
    return _picked(code, parts, range(first - lowest, first - lowest + count), cursor.lanes)


def _picked(code: Code, parts: list[Reg], picks: Sequence[int], lanes: int) -> Reg:
    """These lanes of `parts` side by side, and then zeros."""
    whole = code.concatenate(parts + parts[-1:] * (next_power_of_two(len(parts)) - len(parts)))
    return code.shuffle(whole, whole.like(0), [*picks, *[whole.lanes] * (lanes - len(picks))])


@lowers(VECTORS, *READS)
def _read(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    code, element, lanes = tiles.code, STORED[op.result.dtype], cursor.lanes
    address, room = locate(tiles, op, cursor, memo)
    if (vector := _from_aligned_vectors(tiles, op, cursor, room)) is not None:
        return unpacked(vector, op.result.dtype)
    if address.lanes == 1:
        return unpacked(load_some(tiles, address, element, lanes, room), op.result.dtype)
    zeros, stride = code.constant(0, element, lanes), _small_stride(tiles, op, cursor)
    result = Local(code, zeros)
    for count in [None] if stride is None else _known_counts(tiles, room, lanes):
        if count is None or stride is None:
            name = f"llvm.masked.gather.{zeros.suffix}.{address.suffix}"
            result.set(code.call(name, element, address, _mask(code, room, lanes), zeros, lanes=lanes))
            continue
        first, _ = locate(tiles, op, cursor._replace(lanes=1), memo)
        starts, size = _cover(count, stride)
        parts = [code.load(code.offset(first, start, element), element, size) for start in starts]
        offsets = [start + at for start in starts for at in range(size)]
        result.set(_picked(code, parts, [offsets.index(lane * stride) for lane in range(count)], lanes))
    return unpacked(result.get(), op.result.dtype)


def _scatter(tiles: Tiles, op: Op, cursor: Cursor, vector: Reg, address: Reg, room: Int | None) -> None:
    code, stride = tiles.code, _small_stride(tiles, op, cursor)
    shuffles = stride == -1 or (stride and tiles.target.isa.has_free_masks)
    for count in _known_counts(tiles, room, cursor.lanes) if shuffles else [None]:
        if count is None or stride is None:
            name = f"llvm.masked.scatter.{vector.suffix}.{address.suffix}"
            code.call(name, "void", vector, address, _mask(code, room, cursor.lanes))
            continue
        first, _ = locate(tiles, op, cursor._replace(lanes=1), {})
        starts, size = _cover(count, stride)
        for start in starts:
            picks = [-1 if offset % stride else offset // stride for offset in range(start, start + size)]
            part, each = code.shuffle(vector, None, picks), code.offset(first, start, vector.element)
            if min(picks) >= 0:
                code.store(part, each)
            else:
                mask = code.constant([pick >= 0 for pick in picks], "i1", size)
                code.call(f"llvm.masked.store.{part.suffix}.p0", "void", part, each, mask)


@lowers(STATEMENTS, "store", "scatter")
def _write(tiles: Tiles, op: Op) -> None:
    if copied_as_block(tiles, op):
        return
    access = Access.of(op)

    def sink(cursor: Cursor, memo: Memo) -> None:
        vector = packed(tiles.evaluate(op.operands[-1], cursor, memo))
        address, room = locate(tiles, op, cursor, memo)
        if address.lanes == 1:
            store_some(tiles, vector, address, room)
        else:
            _scatter(tiles, op, cursor, vector, address, room)

    width = tiles.width(access.tensor.dtype) if op.name == "store" or access.steps[-1] is not None else tiles.nests.unit
    tiles.run(op, tiles.limited(access.shape, access.valid), width, sink)


@lowers(STATEMENTS, "scatter_add")
def _scatter_add(tiles: Tiles, op: Op) -> None:
    code, access = tiles.code, Access.of(op)
    region = tiles.limited(access.shape, access.valid)
    for index in tiles.nests.rows(region):
        cursor, memo = Cursor(index, 1), Memo()
        address, _ = locate(tiles, op, cursor, memo)
        value = tiles.evaluate(op.operands[-1], cursor, memo)
        if access.tensor.made_by("scratch") or not tiles.target.isa.has_threads:
            code.store(code.load(address, value.element) + value, address)
        else:
            code.value(f"atomicrmw {'f' * value.is_float}add {address}, {value} monotonic", value.element)


@lowers(STATEMENTS, "scratch")
def _scratch(tiles: Tiles, op: Op) -> None:
    dtype, shape = op.result.dtype, op.result.shape
    pointer = tiles.reserve(op.result.size * dtype.itemsize)
    tiles.storage[op.result] = Storage(pointer, dtype, shape, dense_strides(shape))


@lowers(VECTORS, "extent")
def _extent(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    return tiles.code.integer(tiles.storage[op.operands[0]].shape[op.attrs["axis"]])
