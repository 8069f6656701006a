"""`take`: picking a tile's elements by run-time indices, with byte shuffles if the tile fits a register."""

from __future__ import annotations

from tilestep.backends.cpu.elementwise import STORED
from tilestep.backends.cpu.emit import Code, Local, Reg
from tilestep.backends.cpu.nest import Cursor, Index, packed, unpacked
from tilestep.backends.cpu.target import Target
from tilestep.backends.cpu.tiles import VECTORS, Memo, Tiles, lowers
from tilestep.ir.nodes import Op, Value

_NARROWEST = 16  # bytes in a shuffle


@lowers(VECTORS, "take")
def _take(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    code, target, (x, index) = tiles.code, tiles.target, op.operands
    (size,), itemsize = x.shape, x.dtype.itemsize
    # Lanes outside the index's valid region are undefined, and must still land inside the tile.
    picks = code.frozen(tiles.evaluate(index, cursor, memo))
    if size * itemsize > target.vector_bytes or not target.isa.shuffled_bytes:
        return _lane_by_lane(tiles, x, code.resize(picks, "i64", index.dtype.kind == "i") & (size - 1))
    table = code.cast("bitcast", packed(tiles.evaluate(x, Cursor((Index(0),), size), memo)), "i8")
    picks = code.resize(picks, f"i{8 * itemsize}") & (size - 1)
    spread, ramp = (int.from_bytes(bytes(part), "little") for part in ([itemsize] * itemsize, range(itemsize)))
    picks = code.cast("bitcast", picks * spread + ramp, "i8")
    width = min(picks.lanes, target.vector_bytes, target.isa.vector_bytes)
    parts = [code.shuffle(picks, None, range(at, at + width)) for at in range(0, picks.lanes, width)]
    found = code.concatenate([_shuffled(code, target, table, part) for part in parts])
    return unpacked(code.cast("bitcast", found, STORED[x.dtype]), x.dtype)


def _shuffled(code: Code, target: Target, table: Reg, picks: Reg) -> Reg:
    """`table[picks]`, for bytes. `picks` fits a register."""
    span = target.isa.shuffled_bytes if table.lanes > _NARROWEST else _NARROWEST
    wide = code.widen(picks, max(picks.lanes, span))
    found = wide.like(None)
    for start in range(0, table.lanes, span):
        group = code.shuffle(table, None, [(start + lane % span) % table.lanes for lane in range(wide.lanes)])
        part = target.isa.shuffle_bytes(code, group, wide)
        found = code.select(wide >= start, part, found) if start else part
    return code.shuffle(found, None, range(picks.lanes))


def _lane_by_lane(tiles: Tiles, x: Value, picks: Reg) -> Reg:
    code, element = tiles.code, STORED[x.dtype]
    positions, found = Local(code, picks), Local(code, code.constant(0, element, picks.lanes))
    with code.loop(0, picks.lanes) as lane:
        at = Index(code.load(code.offset(positions.address, lane)), frozenset(x.shape))
        code.store(packed(tiles.evaluate(x, Cursor((at,), 1), {})), code.offset(found.address, lane, element))
    return unpacked(found.get(), x.dtype)
