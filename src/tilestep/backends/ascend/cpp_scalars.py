"""Scalars as C++ expressions. A 16-bit float is held as its bits, since the scalar unit cannot compute with it."""

from __future__ import annotations

import numpy as np

from tilestep.backends.ascend.scalars import Scalar
from tilestep.ir import types as t

ELEMENT_TYPES = {dtype: f"{dtype.name}_t" for dtype in t.INTEGERS}
ELEMENT_TYPES |= {t.bool_: "uint8_t", t.float16: "half", t.bfloat16: "bfloat16_t", t.float32: "float"}
SCALAR_TYPES = ELEMENT_TYPES | {t.bool_: "bool"} | dict.fromkeys(t.HALVES, "uint16_t")
# Each operator, and how tightly it binds.
_INFIX = {"multiply": ("*", 5), "divide": ("/", 5), "add": ("+", 4), "subtract": ("-", 4), "less": ("<", 3)}
_INFIX |= {"less_equal": ("<=", 3), "equal": ("==", 3), "not_equal": ("!=", 3)}
_INFIX |= {"bitwise_and": ("&", 0), "bitwise_or": ("|", 0), "bitwise_xor": ("^", 0)}
_LOGICAL = {"bitwise_and": ("&&", 2), "bitwise_or": ("||", 0)}
_NATURAL = {"floor_divide": ("/", 5), "remainder": ("%", 5)}
TIGHTEST = 6

HELPERS = {
    "minimum": "template <class T> AICORE inline T minimum(T a, T b) { return a < b || a != a ? a : b; }",
    "maximum": "template <class T> AICORE inline T maximum(T a, T b) { return a > b || a != a ? a : b; }",
    "absolute": "template <class T> AICORE inline T absolute(T x) { return x < 0 ? T(-x) : T(x + 0); }",
    "floor_divide": """template <class T> AICORE inline T floor_divide(T a, T b)
{
    if (b == 0) return 0;
    return b < 0 && b == T(-1) ? T(-a) : T(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}""",
    "floor_remainder": """template <class T> AICORE inline T floor_remainder(T a, T b)
{
    if (b == 0 || (b < 0 && b == T(-1))) return 0;
    return a % b != 0 && (a < 0) != (b < 0) ? T(a % b + b) : T(a % b);
}""",
    "left_shift": """template <class T> AICORE inline T left_shift(T x, T n)
{
    return uint64_t(n) < 8 * sizeof(T) ? T(uint64_t(x) << n) : T(0);
}""",
    "right_shift": """template <class T> AICORE inline T right_shift(T x, T n)
{
    return uint64_t(n) < 8 * sizeof(T) ? T(x >> n) : T(x < 0 ? -1 : 0);
}""",
    "saturated": """template <class T> AICORE inline T saturated(float x, T low, T high)
{
    return x != x ? T(0) : x <= float(int64_t(low)) ? low : x >= float(int64_t(high)) ? high : T(int64_t(x));
}""",
    "to_bfloat16": """AICORE inline uint16_t to_bfloat16(float x)
{
    const uint32_t all = bits_as<uint32_t>(x);
    return x != x ? all >> 16 | 0x40 : (all + 0x7FFF + (all >> 16 & 1)) >> 16;
}""",
}
"""Each is printed only if it is called."""


def _literal(value: np.generic) -> str:
    dtype = value.dtype
    if dtype == t.bool_:
        return str(bool(value)).lower()
    if dtype in t.HALVES:
        return f"uint16_t({int(value.view(t.uint16)):#x})"
    if dtype == t.float32:
        return f"{value!s}f" if np.isfinite(value) else f"bits_as<float>({int(value.view(t.uint32)):#x}u)"
    number = int(value.item())
    if abs(number) < 1 << 31:
        return str(number) if dtype in (t.int32, t.int64) else f"{SCALAR_TYPES[dtype]}({number})"
    return f"{SCALAR_TYPES[dtype]}({number % (1 << 64):#x}ull)"


def _conversion(x: Scalar, dtype: t.DType) -> str:
    text, name = expression(x), SCALAR_TYPES[dtype]
    if x.dtype in t.HALVES:
        text = f"float(bits_as<half>({text}))" if x.dtype == t.float16 else f"bits_as<float>(uint32_t({text}) << 16)"
    elif t.is_float(dtype) and x.dtype != t.float32:
        text = f"float({text})" if x.dtype in (t.int32, t.int64) else f"float(int64_t({text}))"
    if t.is_float(dtype):
        return {t.float16: f"bits_as<uint16_t>(half({text}))", t.bfloat16: f"to_bfloat16({text})"}.get(dtype, text)
    if not t.is_float(x.dtype):
        return f"{name}({text})"
    if dtype == t.bool_:
        return f"({text} != 0.0f)"
    low, high = (_literal(dtype.type(limit)) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return f"saturated<{name}>({text}, {low}, {high})"


def expression(x: Scalar, context: int = 0) -> str:
    """In brackets unless it binds at least as tightly as `context`."""
    if not x.args:
        return _literal(x.value) if x.op == "const" else x.value
    name, (a, *rest) = SCALAR_TYPES[x.dtype], x.args
    infix = (_LOGICAL.get(x.op) if x.dtype == t.bool_ else None) or _INFIX.get(x.op)
    if x.op in _NATURAL and a.range[0] >= 0 and rest[0].range[0] > 0:
        infix = _NATURAL[x.op]
    if x.op == "equal" and a.dtype == t.bool_ and rest[0].constant == 0:
        return f"!{expression(a, TIGHTEST)}"
    if x.op == "select":
        choices = [
            f"int64_t({v.value})"
            if v.op == "const" and v.dtype == t.int64 and abs(int(v.value)) < 1 << 31
            else expression(v, 1)
            for v in rest
        ]
        text, binds = f"{expression(a, 1)} ? {choices[0]} : {choices[1]}", 0
    elif x.op == "negative":
        text, binds = f"-{expression(a, TIGHTEST)}", 0
    elif infix:
        (symbol, binds), b = infix, rest[0]
        left, right = (TIGHTEST, TIGHTEST) if not binds else (binds + (binds == 3), binds + 1)
        if binds == 3 and a.op == "const":  # `n > 0` reads better than `0 < n`
            a, b, symbol = b, a, symbol.replace("<", ">")
        text = f"{expression(a, left)} {symbol} {expression(b, right)}"
    elif x.op == "convert":
        return _conversion(a, x.dtype)
    elif x.op == "bitcast":
        return f"bits_as<{name}>({SCALAR_TYPES[a.dtype]}({expression(a)}))"
    else:
        return f"{x.op.replace('remainder', 'floor_remainder')}<{name}>({', '.join(map(expression, x.args))})"
    if x.dtype.kind in "iu" and x.dtype.itemsize < 4:  # C++ computes these as int
        return f"{name}({text})"
    return text if binds >= context else f"({text})"
