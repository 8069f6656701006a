"""Weight matrices as the recurrence multiplies by them.

A product's columns are ordered by block of hidden units, then gate, then unit. So a block's gates are one panel of
registers, and any range of blocks is a share of the step that needs no other. A packed matrix holds those panels,
[directions, blocks, depth, gates * units]. A plain one is the caller's own, seen as [1, gates, hidden, depth].
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.backends.cpu.target import Target
from tilestep.ir.types import DType, arithmetic_type
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

PLAIN_ROWS = 4  # multiplied by a plain matrix at once
_PACK_DEPTH = 64
_PACK_SECONDS_PER_BYTE = 1e-10


def block_units(target: Target, gates: int, hidden: int, dtype: DType) -> int:
    """Hidden units in a block: whole vectors, about four to a panel, unless there are fewer units than that."""
    lanes = target.vector_bytes // arithmetic_type(dtype).itemsize
    units = lanes * (4 if gates == 1 else 2 if gates == 2 else 1)
    while units > lanes and -hidden % units >= lanes and hidden < 8 * units:
        units //= 2
    return min(units, 1 << (hidden - 1).bit_length())


class Matrix(NamedTuple):
    weights: Any
    bias: Any  # [directions, blocks, 1, gates * units] if packed, [1, gates, hidden] if plain; or None


def pack(program: Program, source: Buffer, target: Buffer, units: int) -> None:
    """Adds a launch that turns `source`, [gates, hidden, depth], into one direction of a packed matrix."""
    panels = target.split(2, source.shape[0], units)
    seconds = target.size * target.dtype.itemsize * _PACK_SECONDS_PER_BYTE
    program.launch(_pack, target.shape[0], source, panels, seconds=seconds)


@kernel(checked=False)
def _pack(source: ts.Tensor, panels: ts.Tensor) -> None:
    block, units = ts.worker(), panels.static_size(3)
    for first in ts.range(0, source.shape[2], _PACK_DEPTH):
        depth = ts.span(first, _PACK_DEPTH)
        for gate in ts.range(source.shape[0]):
            panels[block, depth, gate, :] = source[gate, ts.span(block * units, units), depth].filled(0).T


def cut_columns(program: Program, source: Buffer, panels: Buffer) -> None:
    """Adds a launch that copies `source`, [depth, width], into `panels`, [count, depth, width of each]."""
    seconds = panels.size * panels.dtype.itemsize * _PACK_SECONDS_PER_BYTE
    program.launch(_cut_columns, ts.cdiv(source.shape[0], _PACK_DEPTH), source, panels, seconds=seconds)


@kernel(checked=False)
def _cut_columns(source: ts.Tensor, panels: ts.Tensor) -> None:
    depth, width = ts.span(ts.worker() * _PACK_DEPTH, _PACK_DEPTH), panels.static_size(2)
    for panel in ts.range(panels.shape[0]):
        panels[panel, depth, :] = source[depth, ts.span(panel * width, width)]


def multiply(
    matrix: Matrix,
    direction: ts.Tile,
    block: ts.Tile,
    rows: ts.Tensor,
    count: Any,
    out: ts.Tensor,
    *,
    depth: int,
    plain: bool,
) -> None:
    """Inside a kernel: one block of `rows[:count] @ matrix.T + bias`, into `out`, [rows, blocks, gates * units]."""
    capacity, width, inner = rows.shape[0], out.shape[2], ts.span(0, depth)
    if not plain:
        live = ts.span(0, capacity, count)
        product = rows[live, inner] @ matrix.weights[direction, block, :, :]
        out[live, block, :] = product if matrix.bias is None else product + matrix.bias[direction, block, :, :]
        return
    gates, hidden = matrix.weights.static_size(1), matrix.weights.static_size(2)
    units = width // gates
    own = ts.span(block * units, units, None if hidden % units else units)
    for gate in ts.range(gates):
        for first in ts.range(0, count, PLAIN_ROWS):
            live = ts.span(first, min(capacity, PLAIN_ROWS), 1 if capacity == 1 else count - first)
            product = rows[live, inner] @ matrix.weights[0, gate, own, :].T
            product = product if matrix.bias is None else product + matrix.bias[0, gate, own]
            if hidden % units:
                out[live, block, ts.span(gate * units, units, units)] = 0
            out[live, block, ts.span(gate * units, units, units)] = product


def gates_of(products: ts.Tensor, slots: Any, first_block: Any, width: int, units: int) -> list[ts.Tile]:
    """Inside a kernel: each gate's `width` units from `first_block` on, out of what `multiply` wrote."""
    blocks = ts.cdiv(width, units)
    chosen = ts.span(first_block, blocks, blocks)
    tiles = [products[slots, chosen, first : first + units] for first in range(0, products.shape[2], units)]
    return [tile.reshape(slots.size, blocks * units)[:, :width] for tile in tiles]
