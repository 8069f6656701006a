"""Chooses how a layer is divided among a GPU's blocks. The costs are estimates: none has been measured."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tilestep.backends.cuda.emit import power_of_two
from tilestep.backends.cuda.rewrites import OPERAND_BYTES
from tilestep.backends.cuda.target import Gpu
from tilestep.ir.types import HALVES, DType, arithmetic_type, float32
from tilestep.language import cdiv
from tilestep.ops.gpu_products import tile_size
from tilestep.ops.recurrent.cell import CellDefinition, Sizes

_ROWS, _UNITS = (16, 32, 64), (8, 16, 32, 64)
_FOUR_WARPS = 512  # elements of a product; in a smaller one, warps repeat each other
_TILE_BYTES = 8 << 10  # of one gate's tile; the cell keeps a dozen such in registers
_STAGING_BYTES = 28 << 10  # of shared memory, for the states on their way into a product
_SLICE_BYTES = 8 << 10


class Layout(NamedTuple):
    """A block takes `rows` sequences, and `units` of the columns of the hidden product."""

    cell: CellDefinition
    sizes: Sizes
    rows: int
    units: int
    shares: int  # blocks that work on the same sequences
    depth: int  # of a slice of the product
    on_chip: bool  # the weights are loaded once
    stepwise: bool = False  # a launch for each step stands in for the barrier

    @property
    def exchanges(self) -> bool:
        """Whether the product reads its left side from memory."""
        return self.cell.hidden_gates > 0 and (self.shares > 1 or not self.on_chip)

    @property
    def meets(self) -> bool:
        return self.exchanges and self.shares > 1 and not self.stepwise

    @property
    def regroups(self) -> bool:
        """The cell needs whole rows, so after the product the blocks trade their columns for rows."""
        return self.shares > 1 and self.cell.traits(self.sizes).coupled


class Schedule(NamedTuple):
    layout: Layout
    groups: int  # of sequences
    wave: int  # groups in one launch
    why: str


def choose(
    gpu: Gpu, cell: CellDefinition, sizes: Sizes, dtype: DType, batch: int, directions: int, backward: bool
) -> Schedule:
    width, depth = reversed(sizes) if backward else sizes
    gates, coupled = cell.hidden_gates, cell.traits(sizes).coupled
    matrix_units = dtype in HALVES or (gpu.tf32 and dtype == float32)
    most_elements = _TILE_BYTES // arithmetic_type(dtype).itemsize
    room = gpu.shared_bytes - _STAGING_BYTES - _own_matrices(cell, sizes, dtype)

    def blocks(layout: Layout) -> int:
        return layout.shares * cdiv(batch, layout.rows) * directions

    def schedule(layout: Layout, name: str, why: str) -> Schedule:
        groups = cdiv(batch, layout.rows)
        wave = gpu.processors // (layout.shares * directions) if layout.meets else groups
        size = f"{blocks(layout)} block(s) of {layout.rows} sequence(s) by {layout.units} unit(s)"
        return Schedule(layout, groups, wave, f"schedule: {name}, {size}: {why}")

    def divided(rows: int, units: int, on_chip: bool) -> Layout:
        widest = rows if on_chip else max(rows, gates * units // 2)
        most = max(16, min(256 if matrix_units else 32, power_of_two(_SLICE_BYTES // (widest * dtype.itemsize))))
        return Layout(cell, sizes, rows, units, cdiv(width, units), tile_size(depth, most), on_chip)

    def cycles(layout: Layout) -> float:
        """For one step: the block's arithmetic, what it reads through L2, and its turn at the barrier."""
        tile = layout.rows * layout.units
        arithmetic = tile + gates * depth * (max(tile, _FOUR_WARPS) / 1024 if matrix_units else tile / 64)
        read = layout.rows * (gates if backward else 1) + (0 if layout.on_chip else gates * layout.units)
        return (arithmetic + read * depth * dtype.itemsize / 32 + 8 * layout.shares) * cdiv(
            blocks(layout), gpu.processors
        )

    rows = 16 if matrix_units and gates else tile_size(cdiv(batch * directions, gpu.processors), 4, 1)
    if not gates:
        units = width if coupled else min(width, 128)
        return schedule(Layout(cell, sizes, rows, units, cdiv(width, units), 0, True), "resident", "no hidden product")
    matrix = power_of_two(width) * power_of_two(depth) * dtype.itemsize
    if gates * matrix <= room and matrix <= OPERAND_BYTES and rows * max(sizes) <= most_elements:
        return schedule(Layout(cell, sizes, rows, width, 1, depth, True), "resident", "the weights fit in one block")

    tiles = [(r, u) for r, u in itertools.product(_ROWS, _UNITS) if r * u <= most_elements]
    kept = [divided(*tile, on_chip=True) for tile in tiles]
    kept = [k for k in kept if gates * k.units * cdiv(depth, k.depth) * k.depth * dtype.itemsize <= room]
    if fitting := [layout for layout in kept if blocks(layout) <= gpu.processors]:
        return schedule(
            min(fitting, key=cycles), "shared", "each keeps its part of the weights, and they meet every step"
        )
    streamed = [divided(*tile, on_chip=False) for tile in tiles]
    if fitting := [layout for layout in streamed if blocks(layout) <= gpu.processors]:
        return schedule(min(fitting, key=cycles), "streamed", "the weights do not fit on the chip, but the blocks do")
    if not coupled:
        layout = min(streamed, key=cycles)._replace(stepwise=True)
        return schedule(layout, "stepwise", "more than can run at once, so each step is a launch")
    fitting = [layout for layout in kept + streamed if layout.shares * directions <= gpu.processors]
    if not fitting:
        most = gpu.processors // directions * max(units for _, units in tiles)
        raise ValueError(f"{cell.name} mixes its hidden units, so on this GPU it can have {most} at most, not {width}")
    return schedule(min(fitting, key=cycles), "in waves", "more than can run at once, so the batch is divided")


def _own_matrices(cell: CellDefinition, sizes: Sizes, dtype: DType) -> int:
    """The shared memory that the cell's own products may take. The backward pass holds each matrix both ways round."""
    products = {name: use.products for name, use in cell.parameter_uses(sizes).items()}
    elements = [math.prod(power_of_two(sizes.of(n)) for n in cell.params[name]) for name in products if products[name]]
    return sum(2 * min(OPERAND_BYTES, count * arithmetic_type(dtype).itemsize) for count in elements)
