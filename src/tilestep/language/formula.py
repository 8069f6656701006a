"""Tracing a function on sample tiles, outside any kernel, to see what it computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilestep.ir.nodes import Op, Value
from tilestep.ir.table import MEANINGS
from tilestep.ir.types import TileType, as_dtype
from tilestep.language.nests import leaves, rebuilt
from tilestep.language.tile import Tile, as_shape
from tilestep.language.trace import Trace, current, tracing


def sample(shape: Any, dtype: Any = "float32") -> Tile:
    """A new input of the formula that is being traced: a wholly valid tile with unknown contents."""
    return Tile(current().builder.open[0].add_arg(TileType(as_dtype(dtype), as_shape(shape))))


class Formula:
    """Calls `function()`, which makes its inputs with `ts.sample`, and records what it does with them."""

    def __init__(self, function: Callable[[], Any]) -> None:
        with tracing(Trace()) as trace:
            self.result = function()
        self.inputs: list[Value] = trace.builder.block.args
        self.operations: list[Op] = trace.builder.block.ops

    def __call__(self, *inputs: Any) -> Any:
        """The result, computed by NumPy."""
        return self.evaluate(MEANINGS, *inputs)

    def evaluate(self, meanings: Mapping[str, Callable[..., Any]], *inputs: Any) -> Any:
        """The result, a nest of tiles, with `meanings[name](*operands, **attrs)` in place of each operation."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for op in self.operations:
            values[op.result] = meanings[op.name](*[values[operand] for operand in op.operands], **op.attrs)
        return rebuilt(self.result, [values[tile.value] for tile in leaves(self.result)])
