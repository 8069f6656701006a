"""The derivative of an elementwise function, as another. The language derives it from its op table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import tilestep.language as ts
from tilestep.graph.arithmetic import Map
from tilestep.graph.array import Array, elementwise
from tilestep.graph.nodes import Node
from tilestep.ir.table import MARKS
from tilestep.ir.types import DType
from tilestep.language.tile import combined


class Slope:
    """One operand's share of the result's gradient.

    It reads as few of (gradient, result, *operands) as it can, for what it does not read need not be kept.
    """

    def __init__(self, operator: Map, dtypes: Sequence[DType], position: int) -> None:
        def share() -> tuple[list[ts.Tile], ts.Tile | None]:
            tiles = [ts.sample((), dtype) for dtype in dtypes]
            result = operator.function(*tiles, *operator.options)
            g = ts.sample((), result.dtype)
            return [g, result, *tiles], ts.gradients([(result, g)], [tiles[position]])[0].whole

        formula = ts.Formula(share)
        given, self._share = formula.result
        values = [tile.value for tile in given]
        needed = {self._share.value} if self._share is not None else set()
        self._operations: list[ts.Op] = []
        for op in reversed(formula.operations):
            if op.result in needed and op.result not in values:
                needed.update(op.operands)
                self._operations.insert(0, op)
        self._reads = {value: values.index(value) for value in values if value in needed}
        self.exists = self._share is not None

    def of(self, g: Array, result: Array, operands: Sequence[Array]) -> Array:
        arrays = [(g, result, *operands)[place] for place in self._reads.values()]
        return elementwise(self, *arrays) if self._operations else arrays[0]

    def __call__(self, *tiles: ts.Tile) -> ts.Tile:
        known = dict(zip(self._reads, tiles, strict=True))
        for op in self._operations:
            known[op.result] = _again(op.name, **op.attrs)(*[known[value] for value in op.operands])
        return known[self._share.value]


def _again(name: str, **attributes: Any) -> Callable[..., ts.Tile]:
    """An operation that was traced on scalars, for tiles."""
    if name == "const":
        return lambda: ts.full((), attributes["value"], attributes["value"].dtype)
    if name in ("convert", "bitcast"):
        return lambda x: (x.astype if name == "convert" else x.view)(attributes["dtype"])
    if name in ("broadcast", *MARKS):
        return lambda x, *_: x
    return lambda *tiles: combined(name, list(tiles))


_slope = lru_cache(1024)(Slope)


def slope(node: Node, position: int) -> Slope:
    return _slope(node.operator, tuple([x.dtype for x in node.inputs]), position)
