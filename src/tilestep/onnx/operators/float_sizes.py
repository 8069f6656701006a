"""Sizes that a model casts to floats.

tf2onnx does so to compare them, and PyTorch to divide and round them. A float is planned for one value only, so these
are kept as exact fractions for as long as possible, and one plan serves every length.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.ir.types import DType, is_float
from tilestep.onnx.model import Node
from tilestep.onnx.operators.signature import dtype_of

_EXACT = 1 << 22  # below this, float32 gives the same comparisons and whole parts as the fraction
_MOVES = ("Identity", "Slice", "Gather", "Concat", "Squeeze", "Unsqueeze", "Reshape")
_LINEAR = (*_MOVES, "Add", "Sub", "Neg", "Min", "Max")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True)
class FloatSizes:
    numerators: Array  # a constant that holds symbols
    denominator: int
    dtype: DType

    def pinned(self) -> Array:
        return self.numerators.astype(self.dtype) / self.denominator


def pinned(value: Any) -> Any:
    return value.pinned() if isinstance(value, FloatSizes) else value


def apply(node: Node, inputs: list[Any], operator: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
    """`operator(inputs)`, where the inputs or the result may be `FloatSizes`."""
    if (
        node.op_type == "Cast"
        and _holds_symbols(inputs[0])
        and dtype_of(node.attributes["to"]) in (ts.float32, ts.float64)
    ):
        return [_exact(inputs[0].astype(ts.int64), 1, dtype_of(node.attributes["to"]))]
    sizes = [x for x in inputs if isinstance(x, FloatSizes)]
    if not sizes:
        return operator(inputs)
    if (result := _exactly(node, inputs, sizes[0], operator)) is not None:
        return [result]
    data = next((x for x in inputs if isinstance(x, Array) and x.constant is None), None)
    if node.op_type in (*_ARITHMETIC, *_COMPARISONS) and data is not None:  # such as a sum over its count
        converted = g.elementwise(_at_run_time, sizes[0].numerators, data) / sizes[0].denominator
        return operator([converted if x is sizes[0] else x for x in inputs])
    return operator(list(map(pinned, inputs)))


def _exactly(node: Node, inputs: list[Any], first: FloatSizes, operator: Callable[[list[Any]], Sequence[Any]]) -> Any:
    op, (numerators, denominator, dtype) = node.op_type, (first.numerators, first.denominator, first.dtype)
    if op in ("Floor", "Ceil"):
        return _exact(numerators // denominator if op == "Floor" else -(-numerators // denominator), 1, dtype)
    if op == "Cast":
        if (wanted := dtype_of(node.attributes["to"])) == dtype:
            return first
        truncated = g.where(numerators < 0, -(-numerators // denominator), numerators // denominator)
        return truncated.astype(wanted) if wanted in (ts.int32, ts.int64) else None
    if op in ("Add", "Sub") and denominator != 1 and all(isinstance(x, FloatSizes) for x in inputs):
        return None  # in floats, two rounded fractions may just miss a whole number
    if op in (*_LINEAR, *_COMPARISONS) or (op in ("Mul", "Div") and denominator == 1):
        scaled = [numerators_over(x, denominator) for x in inputs]
        if any(x is None and given is not None for x, given in zip(scaled, inputs, strict=True)):
            return None
        if op == "Div":
            divisor = scaled[1]
            is_fixed = not _holds_symbols(divisor) and divisor.size == 1 and divisor.ndim <= scaled[0].ndim
            return _exact(scaled[0], divisor.constant.item(), dtype) if is_fixed and divisor.constant > 0 else None
        (result,) = operator(scaled)
        return result if op in _COMPARISONS else _exact(result, denominator, dtype)
    return None


def numerators_over(x: Any, denominator: int) -> Any:
    """The numerators of a constant over this denominator, or None. Integers are indices, and stay as they are."""
    if isinstance(x, FloatSizes):
        return x.numerators if x.denominator == denominator else None
    if not isinstance(x, Array) or x.constant is None:
        return None
    if not is_float(x.dtype):
        return x
    is_whole = (x.constant == np.floor(x.constant)) & (abs(x.constant) < _EXACT)
    return x.astype(ts.int64) * denominator if is_whole.all() else None


def _exact(numerators: Array, denominator: int, dtype: DType) -> FloatSizes | Array:
    sizes = FloatSizes(numerators, denominator, dtype)
    is_small = all(-_EXACT < size < _EXACT for size in numerators.reshape(-1).tolist())
    return sizes if is_small and _holds_symbols(numerators) else sizes.pinned()


def _holds_symbols(x: Any) -> bool:
    return isinstance(x, Array) and x.constant is not None and x.constant.dtype == object


def _at_run_time(size: ts.Tile, data: ts.Tile) -> ts.Tile:
    return size.astype(data.dtype)
