"""Elementwise operations, whose operands have been given the type to compute in."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.ir import types as t

Table = dict[str, Callable[..., Any]]


def scaled(x: Any, factor: Any) -> Any:
    return x if type(factor) in (int, float) and factor == 1 else x * factor


def _truncated(x: Array) -> Array:
    return g.where(x < 0, g.ceil(x), g.floor(x))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return a / b
    if t.is_float(a.dtype):
        return g.rint((a - (a % b if rounding_mode == "floor" else g.fmod(a, b))) / b)
    return a // b if rounding_mode == "floor" else (a - g.fmod(a, b)) // b


def _power(x: Any, exponent: Any) -> Array:
    if isinstance(x, Array) and type(exponent) in (int, float) and exponent in (-0.5, -1, -2):
        return 1 / g.power(x, -exponent)
    return g.power(*g.promoted(x, exponent))


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else g.where(x < min, min, x)
    return x if max is None else g.where(x > max, max, x)


def _hardtanh(x: Array, min_val: Any = -1, max_val: Any = 1) -> Array:
    return g.where(x <= min_val, min_val, g.where(x >= max_val, max_val, x))


def _softplus(x: Array, beta: Any = 1, threshold: Any = 20) -> Array:
    return g.where(scaled(x, beta) > threshold, x, scaled(g.softplus(scaled(x, beta)), 1 / beta))


def _gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + g.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + g.erf(x * math.sqrt(0.5)))


def _elu(x: Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Array:
    return scaled(g.where(x > 0, x, scaled(g.expm1(scaled(_clamp(x, max=0), input_scale)), alpha)), scale)


def _logaddexp(a: Array, b: Array) -> Array:
    return g.maximum(a, b) + g.log1p(g.exp(g.where(a == b, 0, -abs(a - b))))


def _sign(x: Array) -> Array:
    return x if x.dtype == t.bool_ else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


COMPARISONS: Table = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

ELEMENTWISE: Table = {
    **COMPARISONS,
    **{name: getattr(g, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin")},
    **{name: getattr(g, name) for name in ("cos", "floor", "ceil", "fmod", "minimum", "maximum")},
    **{
        f"{kind}_{name}": getattr(operator, f"__{name}__")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    "abs": abs,
    "add": lambda a, b, alpha=1: a + scaled(b, alpha),
    "addcdiv": lambda x, a, b, value=1: x + scaled(a, value) / b,
    "addcmul": lambda x, a, b, value=1: x + scaled(a, value) * b,
    "atan": g.arctan,
    "atan2": g.arctan2,
    "bitwise_not": operator.invert,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "clamp_min": _clamp,
    "cosh": lambda x: (g.exp(x) + g.exp(-x)) / 2,
    "div": _divide,
    "elu": _elu,
    "exp2": lambda x: _power(2.0, x),
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "gelu": _gelu,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardtanh": _hardtanh,
    "heaviside": lambda x, values: g.where(x == 0, values, (x > 0).astype(x.dtype)),
    "leaky_relu": lambda x, negative_slope=0.01: g.where(x > 0, x, x * negative_slope),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "log10": lambda x: g.log(x) / math.log(10),
    "log2": lambda x: g.log(x) / math.log(2),
    "log_sigmoid_forward": lambda x: (-g.softplus(-x), x),
    "logaddexp": _logaddexp,
    "logical_not": operator.invert,
    "mish": lambda x: x * g.tanh(g.softplus(x)),
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": _power,
    "_prelu_kernel": lambda x, weight: g.where(x > 0, x, x * weight),
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: g.where(x <= 0, 0, x),
    "remainder": operator.mod,
    "round": g.rint,
    "rsqrt": lambda x: 1 / g.sqrt(x),
    "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
    "sgn": _sign,
    "sign": _sign,
    "silu": lambda x: x * g.sigmoid(x),
    "sinh": lambda x: (g.expm1(x) - g.expm1(-x)) / 2,
    "softplus": _softplus,
    "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
    "tan": lambda x: g.sin(x) / g.cos(x),
    "threshold": lambda x, threshold, value: g.where(x <= threshold, value, x),
    "trunc": _truncated,
}
