"""Functions on tiles, named as in NumPy."""

from __future__ import annotations

from typing import Any

from tilestep.ir import types as t
from tilestep.language.tile import Tile, apply, as_shape, as_tile, broadcast, select
from tilestep.language.trace import emit


def full(shape: Any, value: Any, dtype: Any = t.float32) -> Tile:
    return broadcast(as_tile(value, t.as_dtype(dtype)), as_shape(shape))


def zeros(shape: Any, dtype: Any = t.float32) -> Tile:
    return full(shape, 0, dtype)


def arange(size: int, dtype: Any = t.int64) -> Tile:
    """0, 1, ..., size - 1."""
    dtype = t.as_dtype(dtype)
    return Tile(emit("arange", size=as_shape(size)[0], dtype=dtype if dtype.kind in "iu" else t.int32)).astype(dtype)


def broadcast_to(x: Any, shape: Any) -> Tile:
    return broadcast(as_tile(x), as_shape(shape))


def take(x: Any, index: Any) -> Tile:
    """`x[index % len(x)]`: a shuffle in registers. `x` has one axis, of a power of two, and is 0 where not valid."""
    picks = as_tile(index)
    return Tile(emit("take", as_tile(x).filled(False).value, picks.value), picks.extents)


def where(condition: Any, a: Any, b: Any) -> Tile:
    return select(condition, a, b)


def minimum(a: Any, b: Any) -> Tile:
    return apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Tile:
    return apply("maximum", a, b)


def clip(x: Any, low: Any, high: Any) -> Tile:
    return minimum(maximum(x, low), high)


def fma(a: Any, b: Any, c: Any) -> Tile:
    """a * b + c, rounded once where the hardware can."""
    return apply("fma", a, b, c)


def floor(x: Any) -> Tile:
    return apply("floor", x) if t.is_float(as_tile(x).dtype) else as_tile(x) ** 1


def ceil(x: Any) -> Tile:
    return -floor(-x) if t.is_float(as_tile(x).dtype) else floor(x)


def isnan(x: Any) -> Tile:
    return apply("not_equal", x, x)


def rint(x: Any) -> Tile:
    """Rounds to the nearest integer, and halves to the even one."""
    return apply("rint", x)


def sqrt(x: Any) -> Tile:
    return apply("sqrt", x)


def exp(x: Any) -> Tile:
    return apply("exp", x)


def log(x: Any) -> Tile:
    return apply("log", x)


def tanh(x: Any) -> Tile:
    return apply("tanh", x)


def sigmoid(x: Any) -> Tile:
    return apply("sigmoid", x)


def dot_packed(a: Tile, b: Tile, left: Any, right: Any) -> Tile:
    """`a @ b` on int32 words that each hold two or four numbers of the shared axis, the first in the low bits.

    `left` by `right` is int16 by int16, uint8 by int8 or int8 by int8, summed in int32; or bfloat16 by bfloat16,
    summed in float32, where subnormals may count as zero.
    """
    return as_tile(a).product(as_tile(b), parts=(t.as_dtype(left), t.as_dtype(right)))


def cdiv(a: Any, b: Any) -> Any:
    """a / b rounded up, for Python ints or run-time integers; b is positive."""
    return (a + (b - 1)) // b
