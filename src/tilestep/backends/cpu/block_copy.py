"""Long copies by one instruction, where the CPU has it."""

from __future__ import annotations

from tilestep.backends.cpu.emit import Reg
from tilestep.backends.cpu.tiles import Tiles
from tilestep.ir.nodes import Access, Op

_WORTH_STARTING = 64 << 10  # bytes in the tile


def copied_as_block(tiles: Tiles, store: Op) -> bool:
    """Lowers a store of a long, dense tile that is fresh from a load. False if it is any other."""
    tile, code = store.operands[-1], tiles.code
    load = tile.made_by("load")
    long = len(tile.shape) == 1 and tile.shape[0] * tile.dtype.itemsize >= _WORTH_STARTING
    isa = tiles.target.isa
    if not (isa.copies_blocks and store.name == "store" and long and load and tile in tiles.fusion.deferred):
        return False
    accesses = Access.of(store), Access.of(load)
    if not all(_is_dense(tiles, access) for access in accesses):
        return False
    count = code.minimum(*[tiles.scalars[access.valid[0]] for access in accesses])
    destination, source = (_start(tiles, access) for access in accesses)
    isa.copy_block(code, destination, source, count * tile.dtype.itemsize)
    return True


def _is_dense(tiles: Tiles, access: Access) -> bool:
    stride = tiles.storage[access.tensor].strides[access.steps.index(0)] if 0 in access.steps else None
    return isinstance(stride, int) and stride == 1


def _start(tiles: Tiles, access: Access) -> Reg:
    return tiles.storage[access.tensor].address([tiles.scalars[index] for index in access.index])
