"""Chooses how a layer is divided among a GPU's blocks. The costs are estimates: none has been measured."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tilestep.backends import Gpu
from tilestep.backends.cuda.lower import warps_for_product
from tilestep.language import DType, arithmetic_type, cdiv, next_power_of_two
from tilestep.ops.gpu_products import tile_size
from tilestep.ops.recurrent.core.definition import SizedCell
from tilestep.ops.recurrent.core.layer import UnsupportedOnGpu

_ROWS, _UNITS = (16, 32, 64), (8, 16, 32, 64)
_TILE_BYTES = 8 << 10  # of one gate's tile; the cell keeps a dozen such in registers
_STAGING_BYTES = 32 << 10  # of shared memory, for the states on their way into a product
_SLICE_BYTES = 8 << 10
# A product with weights on the chip is unrolled. Past these limits it compiles slowly, and spills.
_MOST_UNROLLED = {True: 512, False: 1024}  # a thread's matrix instructions, or else its multiplications
_MOST_READ = 128 << 10  # bytes of the left side
_MOST_ROWS_ON_CHIP = 32


class Tiling(NamedTuple):
    """A block takes `rows` sequences, and `units` of the columns of the hidden product."""

    rows: int
    units: int
    shares: int  # blocks that work on the same sequences
    depth: int  # of a slice of the product
    on_chip: bool  # the weights are loaded once
    exchanges: bool = False  # the product's left side comes through memory, and not from the block's own registers
    joined: int = 1  # gates that lie side by side in one product, to make it wide enough for every warp
    regroups: bool = False  # the cell needs whole rows, so after the product the blocks swap their columns for rows
    stepwise: bool = False  # a launch for each step stands in for the barrier

    @property
    def meets(self) -> bool:
        return self.exchanges and self.shares > 1 and not self.stepwise


class Schedule(NamedTuple):
    tiling: Tiling
    groups: int  # of sequences
    wave: int  # groups in one launch
    why: str


class Choice:
    """The ways to run one pass of a layer."""

    def __init__(self, gpu: Gpu, cell: SizedCell, dtype: DType, batch: int, directions: int, backward: bool) -> None:
        self.gpu, self.cell, self.sizes, self.batch, self.directions = gpu, cell, cell.sizes[:2], batch, directions
        self.width, self.depth = (cell.output, cell.hidden) if backward else (cell.hidden, cell.output)
        self.gates, self.backward, self.itemsize = cell.hidden_gates, backward, dtype.itemsize
        self.tensor_cores = gpu.uses_tensor_cores(dtype)
        self.coupled = cell.coupled
        self.most_elements = _TILE_BYTES // arithmetic_type(dtype).itemsize // (2 if self.coupled else 1)
        self.room = gpu.shared_bytes - _STAGING_BYTES - _own_matrices(cell, dtype, gpu)

    def best(self) -> Schedule:
        processors = self.gpu.processors
        if tiling := self._resident():
            return self._schedule(tiling, "resident", "a block needs nothing from the others")
        kept, streamed = [tiling for tiling in self._divided(True) if self._fits(tiling)], self._divided(False)
        if fitting := [tiling for tiling in kept if self._blocks(tiling) <= processors]:
            why = "each keeps its part of the weights, and they meet at every step"
            return self._schedule(min(fitting, key=self._cycles), "shared", why)
        if fitting := [tiling for tiling in streamed if self._blocks(tiling) <= processors]:
            why = "they meet at every step, and read the weights again, which are too many to keep"
            return self._schedule(min(fitting, key=self._cycles), "streamed", why)
        if not self.coupled:
            tiling = min(streamed, key=self._cycles)._replace(stepwise=True)
            return self._schedule(tiling, "stepwise", "more than can run at once, so each step is a launch")
        if fitting := [tiling for tiling in kept + streamed if tiling.shares * self.directions <= processors]:
            why = "more than can run at once, so the batch is divided"
            return self._schedule(min(fitting, key=self._cycles), "in waves", why)
        most = processors // self.directions * max(tiling.units for tiling in streamed)
        raise UnsupportedOnGpu(f"{self.cell.name} mixes its {self.width} hidden units; on this GPU the limit is {most}")

    def _resident(self) -> Tiling | None:
        # Tensor cores take 16 rows at no extra cost. Without them, the rows are better spread over the processors.
        spread = tile_size(cdiv(self.batch * self.directions, self.gpu.processors), 4, 1)
        if not self.gates:
            units = self.width if self.coupled else min(self.width, 128)
            return Tiling(spread, units, cdiv(self.width, units), 0, True)
        rows, matrix = (
            16 if self.tensor_cores else spread,
            math.prod(map(next_power_of_two, self.sizes)) * self.itemsize,
        )
        if (
            self.gates * matrix > self.room
            or matrix > self.gpu.operand_bytes
            or rows * max(self.sizes) > self.most_elements
        ):
            return None
        return Tiling(rows, self.width, 1, self.depth, True)

    def _divided(self, on_chip: bool) -> list[Tiling]:
        tilings = []
        for rows, units, joined in itertools.product(_ROWS, _UNITS, [1] if self.backward else {1, self.gates}):
            small = rows * units * max(1, next_power_of_two(joined) // 2) <= self.most_elements
            if small and (rows <= _MOST_ROWS_ON_CHIP or not on_chip):
                widest = rows if on_chip else self._widest_streamed(rows, units)
                most = min(256 if self.tensor_cores else 32, _SLICE_BYTES // widest // self.itemsize)
                if self.backward and self.coupled:  # whole rows of the cell's gradients leave few registers
                    most = min(most, 128)
                depth = tile_size(self.depth, most)
                shares = cdiv(self.width, units)
                tilings.append(Tiling(rows, units, shares, depth, on_chip, True, joined, self.coupled))
        return tilings

    def _widest_streamed(self, rows: int, units: int) -> int:
        """The backward pass has a loop for each gate, and each keeps its addresses in registers."""
        return 2 * max(rows, units) if self.backward else max(rows, next_power_of_two(self.gates) * units)

    def _blocks(self, tiling: Tiling) -> int:
        return tiling.shares * cdiv(self.batch, tiling.rows) * self.directions

    def _columns(self, tiling: Tiling) -> tuple[int, int]:
        """The number of products, and the width of each."""
        return self.gates // tiling.joined, next_power_of_two(tiling.joined) * tiling.units

    def _fits(self, tiling: Tiling) -> bool:
        elements = math.prod(self._columns(tiling)) * cdiv(self.depth, tiling.depth) * tiling.depth
        left = tiling.rows * self.depth * (self.gates if self.backward else 1)
        short = self._instructions(tiling) <= _MOST_UNROLLED[self.tensor_cores] and left * self.itemsize <= _MOST_READ
        return elements * self.itemsize <= self.room and short

    def _instructions(self, tiling: Tiling) -> int:
        count, columns = self._columns(tiling)
        rows, warps = tiling.rows, warps_for_product(tiling.rows * columns)
        if not self.tensor_cores:
            return count * self.depth * cdiv(rows * columns, 32 * warps)
        # Triton lines up the warps of chained products along the longer axis; any that do not fit repeat work.
        tiles = cdiv(rows, 16 * warps) * columns // 8 if rows >= columns else rows // 16 * cdiv(columns, 8 * warps)
        return count * cdiv(self.depth * self.itemsize, 32) * tiles

    def _cycles(self, tiling: Tiling) -> float:
        """For one step: the block's arithmetic, what it reads through L2, and its turn at the barrier."""
        warps = warps_for_product(tiling.rows * self._columns(tiling)[1])
        arithmetic = tiling.rows * tiling.units + self._instructions(tiling) * warps * (3 if self.tensor_cores else 0.5)
        read = tiling.rows * (self.gates if self.backward else 1) + (not tiling.on_chip) * self.gates * tiling.units
        step = arithmetic + read * self.depth * self.itemsize / 32 + 8 * tiling.shares
        return step * cdiv(self._blocks(tiling), self.gpu.processors)

    def _schedule(self, tiling: Tiling, name: str, why: str) -> Schedule:
        groups = cdiv(self.batch, tiling.rows)
        wave = self.gpu.processors // (tiling.shares * self.directions) if tiling.meets else groups
        size = f"{self._blocks(tiling)} block(s) of {tiling.rows} sequence(s) by {tiling.units} unit(s)"
        return Schedule(tiling, groups, wave, f"schedule: {name}, {size}: {why}")


def _own_matrices(cell: SizedCell, dtype: DType, gpu: Gpu) -> int:
    """The shared memory that the cell's own products may take. The backward pass holds each matrix both ways round."""
    products = {name: use.products for name, use in cell.parameter_uses.items()}
    elements = [math.prod(next_power_of_two(n) for n in cell.params[name]) for name in products if products[name]]
    return sum(2 * min(gpu.operand_bytes, count * arithmetic_type(dtype).itemsize) for count in elements)
