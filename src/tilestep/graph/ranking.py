"""The greatest or least few along an axis. A kernel finds their positions; a gather then has values and gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.graph.array import Array, elementwise
from tilestep.graph.functions import moveaxis, zeros
from tilestep.graph.indexing import gather, indices_along
from tilestep.graph.nodes import NDArray, Operator, Value, apply
from tilestep.ir.types import TileType, is_float
from tilestep.ops.dense import add_top_k
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class TopK(Operator):
    """The positions of the greatest `k` in each row of integers, in order."""

    k: int

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(ts.int64, (inputs[0].shape[0], self.k))]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return [np.argsort(~inputs[0], kind="stable")[:, : self.k]]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        add_top_k(program, inputs[0], outputs[0])


def _key(x: ts.Tile) -> ts.Tile:
    """Integers in the same order. NaN is the greatest, and the two zeros are equal."""
    if not is_float(x.dtype):
        return x.astype(ts.uint8) if x.dtype == ts.bool_ else x
    x = x.astype(ts.arithmetic_type(x.dtype))
    bits = x.view(ts.int64 if x.dtype == ts.float64 else ts.int32)
    greatest = np.iinfo(bits.dtype).max
    return ts.where(ts.isnan(x), greatest, ts.where(bits < 0, -(bits & greatest), bits))


def top_k(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """Values and positions, the best first. Equal values keep their order, and NaN counts as the greatest."""
    axis = x.axis(axis)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, but the axis has {x.shape[axis]} elements")
    keys = elementwise(_key, moveaxis(x, axis, -1))
    *others, count = keys.shape
    if k == 0:
        positions = zeros((*others, 0), ts.int64)
    else:
        rows = (keys if largest else ~keys).reshape(math.prod(others), count)
        positions = Array(apply(TopK(k), rows.value)[0]).reshape(*others, k)
    positions = moveaxis(positions, -1, axis)
    return gather(x, indices_along(positions, axis)), positions
