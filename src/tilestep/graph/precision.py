"""Products in integers. Each row of activations and each column of weights has a scale of its own.

- int16 scales rows to a Euclidean length below 2^15, and columns below 2^16. By the Cauchy-Schwarz inequality no sum
  can then leave int32.
- int8 maps the range of a row onto 0..255, and a column onto -127..127.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tilestep.language as ts
from tilestep.graph.arithmetic import Product, broadcast
from tilestep.graph.array import Array, elementwise
from tilestep.graph.nodes import apply
from tilestep.graph.views import unviewed

_SHALLOWEST, _DEEPEST, _FEWEST_COLUMNS = 64, 1 << 16, 32
_ROW_LENGTH, _COLUMN_LENGTH = 32_500, 65_000  # with room for rounding, at any depth allowed
_TINY = 1e-30


def in_integers(a: Array, b: Array, count: int, precision: str) -> Array | None:
    """The `Product` of two float arrays, if one is constant and it is large enough to gain."""
    x, weights = (a, b) if a.constant is None else (b, a)
    if x.constant is not None or weights.constant is None or x.dtype == ts.float64:
        return None
    depth, axes, rank = math.prod(a.shape[-count:]), range(-count, 0), a.ndim - count
    moving = unviewed(x.value)[1].axes
    # Each row and column is taken once, but with its whole depth, even where that is broadcast.
    x = x[tuple([slice(None if axis in moving else 1) for axis in range(rank)])].astype(ts.float32)
    strides = weights.constant.strides[:rank]
    weights = weights[tuple([slice(None if stride else 1) for stride in strides])].astype(ts.float32)
    if not _SHALLOWEST <= depth <= _DEEPEST or weights.size < depth * _FEWEST_COLUMNS:
        return None

    def product(left: Array, right: Array) -> Array:
        (result,) = apply(Product(count), broadcast(left.value, a.shape), broadcast(right.value, a.shape))
        return Array(result).astype(ts.float32)

    def dropped(scale: Array) -> Array:
        return scale[(..., *[0] * count)]

    if precision == "int16":
        x_step, step = _step_for_length(x, axes, _ROW_LENGTH), _step_for_length(weights, axes, _COLUMN_LENGTH)
        total = product(_rounded(x * (1 / x_step), ts.int16), _rounded(weights / step, ts.int16))
        return total * dropped(step) * dropped(x_step)
    low, high = elementwise(ts.minimum, x.min(axes, True), options=(0,)), _at_least(x.max(axes, True), 0)
    x_step = _at_least(high / 254 - low / 254, _TINY)
    zero = elementwise(ts.rint, 0.5 - low / x_step)  # so that zero has a code of its own
    step = _at_least(abs(weights).max(axes, True), _TINY) / 127
    codes = _rounded(weights / step, ts.int8)
    total = product(_rounded(x * (1 / x_step) + zero, ts.uint8), codes)
    return (total - dropped(zero) * codes.astype(ts.float32).sum(axes)) * dropped(step) * dropped(x_step)


def _at_least(x: Array, least: float) -> Array:
    return elementwise(ts.maximum, x, options=(least,))


def _step_for_length(x: Array, axes: Sequence[int], length: int) -> Array:
    peak = _at_least(abs(x).max(axes, True), _TINY)  # so that squaring neither overflows nor vanishes
    relative = x * (1 / peak)
    steps = elementwise(ts.sqrt, (relative * relative).sum(axes, True)) / length
    return peak * _at_least(steps, 1 / 32_767)


def _rounded(x: Array, dtype: ts.DType) -> Array:
    return elementwise(ts.rint, x).astype(dtype)
