"""Functions on tiles, named as in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.source import KernelError
from tilestep.language.promotion import inexact, promote
from tilestep.language.tile import Axes, Tile, apply, as_shape, as_tile, broadcast, narrowest, product, select
from tilestep.language.trace import emit

_WRAPPING = (Tile, np.generic, np.ndarray)  # numbers of a fixed width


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


def concatenate(tiles: Sequence[Any], axis: int = 0) -> Tile:
    """Only the last tile's valid region may end early along `axis`."""
    parts = [as_tile(tile) for tile in tiles]
    if not parts:
        raise KernelError("there is nothing to concatenate")
    axis, dtype = parts[0]._axis(axis), promote(*[(part.dtype, False) for part in parts])
    value = emit("concatenate", *[part.astype(dtype).value for part in parts], axis=axis)
    if any(part.extents[axis] is not None for part in parts[:-1]):
        raise KernelError("this would leave a gap in the valid region; call .filled(...) on all but the last tile")
    extents = [functools.reduce(narrowest, each) for each in zip(*[part.extents for part in parts], strict=True)]
    if (last := extents[axis]) is not None:
        extents[axis] = (Tile(last) + (value.shape[axis] - parts[-1].shape[axis])).value
    return Tile(value, tuple(extents))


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
    return apply("floor", x) if t.is_float(as_tile(x).dtype) else as_tile(x)._copy()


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


def expm1(x: Any) -> Tile:
    return apply("expm1", x)


def log1p(x: Any) -> Tile:
    return apply("log1p", x)


def erf(x: Any) -> Tile:
    return apply("erf", x)


def sin(x: Any) -> Tile:
    return apply("sin", x)


def cos(x: Any) -> Tile:
    return apply("cos", x)


def arctan(x: Any) -> Tile:
    return apply("arctan2", x, 1)


def arctan2(y: Any, x: Any) -> Tile:
    return apply("arctan2", y, x)


def fmod(a: Any, b: Any) -> Tile:
    """The remainder with the sign of `a`, as in C. That of `a % b` has the sign of `b`."""
    rest = apply("remainder", a, b)
    if t.is_float(rest.dtype):
        sign = where(a < 0, -1, 1).astype(rest.dtype)
        return sign * (sign * a % abs(as_tile(b, rest.dtype)))
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - as_tile(b, rest.dtype), rest)


def _widened(x: Any) -> tuple[Tile, t.DType]:
    """A tile in the type to compute in, and the type to round the result to."""
    dtype = inexact(as_tile(x).dtype)
    return as_tile(x, t.arithmetic_type(dtype)), dtype


def softplus(x: Any) -> Tile:
    """log(1 + exp(x)), with no overflow."""
    x, dtype = _widened(x)
    return (maximum(x, 0) + log1p(exp(-abs(x)))).astype(dtype)


def silu(x: Any) -> Tile:
    """x * sigmoid(x)."""
    x, dtype = _widened(x)
    return (x * sigmoid(x)).astype(dtype)


def softmax(x: Any, axis: Axes = -1) -> Tile:
    x, dtype = _widened(x)
    grown = exp(x - stop_gradient(x.max(axis, keepdims=True)))
    return (grown / grown.sum(axis, keepdims=True)).astype(dtype)


def stop_gradient(x: Any) -> Tile:
    """`x`, as a constant for differentiation."""
    x = as_tile(x)
    return Tile(emit("stop_gradient", x.value), x.extents, x.weak)


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Tile]], Callable[..., Tile]]:
    """Decorates a function of tiles, whose derivative is then `rule(gradient, result, *tiles)`.

    The rule gives a gradient, or None, for each tile passed by position. Keyword arguments go to both functions.
    """

    def decorate(function: Callable[..., Tile]) -> Callable[..., Tile]:
        @functools.cache  # equal calls must trace to equal operations
        def rule_with(**options: Any) -> Callable[..., Sequence[Any]]:
            def gradients(gradient: Tile, result: Tile, *tiles: Tile) -> Sequence[Any]:
                found = rule(gradient, result, *tiles, **options)
                found = found if isinstance(found, tuple | list) else [found]
                if len(found) != len(tiles):
                    raise KernelError(f"a custom gradient gave {len(found)} gradients for {len(tiles)} arguments")
                return found

            return gradients

        @functools.wraps(function)
        def marked(*args: Any, **options: Any) -> Tile:
            result, values = as_tile(function(*args, **options)), [as_tile(arg).value for arg in args]
            return Tile(emit("custom_gradient", result.value, *values, rule=rule_with(**options)), result.extents)

        return marked

    return decorate


def dot_packed(a: Tile, b: Tile, left: Any, right: Any) -> Tile:
    """`a @ b` on int32 words that each hold two or four numbers of the shared axis, the first in the low bits.

    `left` by `right` is int16 by int16, uint8 by int8 or int8 by int8, summed in int32; or bfloat16 by bfloat16,
    summed in float32, where subnormals may count as zero.
    """
    return product(as_tile(a), as_tile(b), parts=(t.as_dtype(left), t.as_dtype(right)))


def cdiv(a: Any, b: Any) -> Any:
    """a / b rounded up, for Python ints or run-time integers."""
    if isinstance(a, _WRAPPING) or isinstance(b, _WRAPPING):
        return a // b + (a % b != 0)
    return -(-a // b)


def next_power_of_two(size: int) -> int:
    """The least that is `size` or more."""
    return 1 << max(size - 1, 0).bit_length()
