"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.language import Tile
from tilestep.onnx.model import Node
from tilestep.onnx.operators.signature import chosen, dtype_of


def _in_float(formula: Callable[..., Tile], x: Array, *options: Any) -> Array:
    wide = widened(x) if is_float(x.dtype) else x.astype(ts.float64)
    return g.elementwise(formula, wide, options=options).astype(x.dtype)


def _real(formula: Callable[[Tile], Tile]) -> Callable[[Array], Array]:
    return lambda x: _in_float(formula, x)


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda first, *others: reduce(function, others, first)


def _with_sign_of(x: Tile, magnitude: Tile) -> Tile:
    return ts.where(x < 0, -magnitude, magnitude)


def _sinh(x: Tile) -> Tile:
    half = ts.expm1(abs(x) / 2)  # of half the argument, which cannot overflow before the result does
    return _with_sign_of(x, half * (0.5 + 0.5 / (half + 1)) * (half + 1 + 1 / (half + 1)))


def _cosh(x: Tile) -> Tile:
    root = ts.exp(abs(x) / 2)
    return 0.5 * root * root + 0.5 / root / root


def _asinh(x: Tile) -> Tile:
    size = abs(x)
    near = ts.log1p(size + size * size / (1 + ts.sqrt(1 + size * size)))
    return _with_sign_of(x, ts.where(size > 1e9, ts.log(size) + math.log(2), near))


def _acosh(x: Tile) -> Tile:
    return ts.where(x > 1e9, ts.log(x) + math.log(2), ts.log1p(x - 1 + ts.sqrt(x - 1) * ts.sqrt(x + 1)))


Add, Sub, Mul = map(_binary, (operator.add, operator.sub, operator.mul))
Equal, Less, LessOrEqual = map(_binary, (operator.eq, operator.lt, operator.le))
Greater, GreaterOrEqual = map(_binary, (operator.gt, operator.ge))
And = BitwiseAnd = _binary(operator.and_)
Or = BitwiseOr = _binary(operator.or_)
Xor = BitwiseXor = _binary(operator.xor)
Not = BitwiseNot = _unary(operator.invert)
Sum, Max, Min = map(_variadic, (operator.add, g.maximum, g.minimum))
Neg, Abs = _unary(operator.neg), _unary(abs)
Floor, Ceil, IsNaN = map(_unary, (g.floor, g.ceil, g.isnan))
Round, Sqrt, Exp, Expm1, Log, Log1p = map(_real, (ts.rint, ts.sqrt, ts.exp, ts.expm1, ts.log, ts.log1p))
Sin, Cos, Atan, Erf = map(_real, (ts.sin, ts.cos, ts.arctan, ts.erf))
Sinh, Cosh, Tanh, Asinh, Acosh = map(_real, (_sinh, _cosh, ts.tanh, _asinh, _acosh))
Sigmoid, Softplus = map(_real, (ts.sigmoid, ts.softplus))
Reciprocal = _real(lambda x: 1 / x)
Tan = _real(lambda x: ts.sin(x) / ts.cos(x))
Asin = _real(lambda x: ts.arctan2(x, ts.sqrt((1 - x) * (1 + x))))
Acos = _real(lambda x: ts.arctan2(ts.sqrt((1 - x) * (1 + x)), x))
Atanh = _real(lambda x: (ts.log1p(x) - ts.log1p(-x)) / 2)
Softsign = _real(lambda x: x / (1 + abs(x)))
Mish = _real(lambda x: x * ts.tanh(ts.softplus(x)))
HardSwish = _real(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5))


def _truncated_quotient(a: Tile, b: Tile) -> Tile:
    """It tests signs and not the remainder, so that a length which is a symbol stays free."""
    if a.dtype.kind == "u":
        return a // b
    return (a + ts.where((a < 0) != (b < 0), ts.where(b < 0, b + 1, b - 1), 0)) // b


def _divisor(b: Array, node: Node) -> Array:
    """An integer 0 is an error, as in ONNX Runtime. An index is what a graph checks at run time."""
    if is_float(b.dtype) or b.size == 0:
        return b
    has_zero = (b == 0).astype(ts.int32).max()
    if has_zero.constant is not None and has_zero.tolist():
        raise ZeroDivisionError("it divides integers by zero")
    with g.label(f"{node.name}, which divides integers by zero"):
        return g.take(b[None], has_zero, 0)


def Div(a: Array, b: Array, *, node: Node) -> Array:
    return a / b if is_float(a.dtype) else g.elementwise(_truncated_quotient, a, _divisor(b, node))


def Mod(a: Array, b: Array, *, fmod: int = 0, node: Node) -> Array:
    b = _divisor(b, node)
    return g.elementwise(ts.fmod, a, b) if fmod else a % b


def Pow(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return g.power(widened(x), y.astype(widened(x).dtype)).astype(x.dtype)
    if y.constant is not None and y.size == 1 and y.ndim <= x.ndim and y.constant.item() in (1, 2, 3):
        return g.power(x, y)
    exact = g.power(x.astype(ts.float64), y.astype(ts.float64))
    return g.where((y >= 0) & (y == g.floor(y)), g.rint(exact), exact).astype(x.dtype)


def Mean(*inputs: Array) -> Array:
    return (Sum(*map(widened, inputs)) / len(inputs)).astype(inputs[0].dtype)


def BitShift(x: Array, y: Array, *, direction: str) -> Array:
    return chosen({"LEFT": operator.lshift, "RIGHT": operator.rshift}, direction, "direction")(x, y)


def Sign(x: Array) -> Array:
    return g.where(x > 0, 1, x if x.dtype.kind == "u" else g.where(x < 0, -1, x))


def IsInf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


def Where(condition: Array, a: Array, b: Array) -> Array:
    return g.where(condition, a, b)


def Clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """A bound that is left out is the largest finite number, so no infinity gets through."""
    if is_float(x.dtype):
        largest = g.asarray(float(ml_dtypes.finfo(x.dtype).max), x.dtype)
        min, max = -largest if min is None else min, largest if max is None else max
    return clamped(x, min, max)


def clamped(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else g.maximum(x, low)
    return x if high is None else g.minimum(x, high)


def _cast(x: Array, dtype: ts.DType) -> Array:
    """ONNX leaves open what a float out of range gives. ONNX Runtime wraps it: -1.0 is 255 as a byte."""
    if is_float(x.dtype) and dtype.kind in "iu" and dtype not in (ts.int32, ts.int64, ts.uint64):
        x = x.astype(ts.int64 if dtype == ts.uint32 else ts.int32)
    return x.astype(dtype)


def Cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """`saturate` and `round_mode` are for 8-bit floats, which `dtype_of` refuses."""
    return _cast(x, dtype_of(to))


def CastLike(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _cast(x, like.dtype)


def BitCast(x: Array, *, to: int) -> Array:
    if ts.bool_ in (x.dtype, dtype_of(to)):
        raise g.Unsupported("tilestep does not view bools as bits")
    return g.elementwise(Tile.view, x, options=(dtype_of(to),))


def Relu(x: Array) -> Array:
    return g.maximum(x, 0)


def PRelu(x: Array, slope: Array) -> Array:
    return g.where(x < 0, x * slope, x)


def LeakyRelu(x: Array, *, alpha: float = 0.01) -> Array:
    return PRelu(widened(x), g.asarray(alpha, widened(x).dtype)).astype(x.dtype)


def ThresholdedRelu(x: Array, *, alpha: float = 1.0) -> Array:
    return g.where(x > alpha, x, 0)


def _elu(x: Tile, outer: float, inner: float, gain: float) -> Tile:
    return gain * ts.where(x < 0, outer * ts.expm1(x * inner), x)


def Elu(x: Array, *, alpha: float = 1.0) -> Array:
    return _in_float(_elu, x, alpha, 1.0, 1.0)


def Celu(x: Array, *, alpha: float = 1.0) -> Array:
    return _in_float(_elu, x, alpha, 1 / alpha, 1.0)


def Selu(x: Array, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Array:
    return _in_float(_elu, x, alpha, 1.0, gamma)


def _hard_sigmoid(x: Tile, alpha: float, beta: float) -> Tile:
    return ts.clip(alpha * x + beta, 0, 1)


def HardSigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return _in_float(_hard_sigmoid, x, alpha, beta)


def _swish(x: Tile, alpha: float) -> Tile:
    return x * ts.sigmoid(alpha * x)


def Swish(x: Array, *, alpha: float = 1.0) -> Array:
    return _in_float(_swish, x, alpha)


_GELUS = {
    "none": lambda x: 0.5 * x * (1 + ts.erf(x * math.sqrt(0.5))),
    "tanh": lambda x: x * ts.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


def Gelu(x: Array, *, approximate: str = "none") -> Array:
    return _in_float(chosen(_GELUS, approximate, "approximate"), x)
