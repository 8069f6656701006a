"""The elementwise rows of the op table, on one vector at a time. 16-bit floats travel as their bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilestep.backends.cpu.emit import Code, Local, Reg
from tilestep.backends.cpu.target import Target
from tilestep.ir import types as t
from tilestep.ir.types import DType

ELEMENT = {dtype: f"i{8 * dtype.itemsize}" for dtype in t.DTYPES} | {
    t.bool_: "i1",
    t.float32: "float",
    t.float64: "double",
}
STORED = ELEMENT | {t.bool_: "i8"}


def literal(code: Code, value: Any, lanes: int = 1) -> Reg:
    return code.constant(
        (value.view(np.uint16) if value.dtype in t.HALVES else value).item(), ELEMENT[value.dtype], lanes
    )


def _ordered(code: Code, dtype: DType, relation: str, a: Reg, b: Reg) -> Reg:
    return code.compare(("o" if a.is_float else "s" if dtype.kind == "i" else "u") + relation, a, b)


def _extreme(relation: str) -> Callable[..., Reg]:
    def lower(code: Code, dtype: DType, a: Reg, b: Reg) -> Reg:
        if not b.name.startswith("%"):
            a, b = b, a  # with a constant first, the test for NaN folds away and one instruction is left
        wins = _ordered(code, dtype, relation, a, b)
        return code.select(wins | code.compare("uno", a, a) if a.is_float else wins, a, b)

    return lower


def _divide(code: Code, dtype: DType, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Python's divmod. As in NumPy, dividing by zero gives zeros, and the lowest integer over -1 wraps."""
    a, b = code.frozen(a), code.frozen(b)
    by_zero = b.equals(0)
    if dtype.kind == "u":
        divisor = code.select(by_zero, 1, b)
        return code.select(by_zero, 0, a // divisor), a % divisor
    special = by_zero | b.equals(-1)
    divisor = code.select(special, 1, b)
    quotient, rest = code.binary("sdiv", a, divisor), code.binary("srem", a, divisor)
    rounded_up = rest.differs(0) & ((rest ^ divisor) < 0)
    quotient = code.select(special, a * b, code.select(rounded_up, quotient - 1, quotient))
    return quotient, code.select(rounded_up, rest + divisor, rest)


def _remainder(code: Code, dtype: DType, a: Reg, b: Reg) -> Reg:
    """With the sign of `b`. That of floats is exact: it comes from long division, a bit at a time."""
    if not a.is_float:
        return _divide(code, dtype, a, b)[1]
    a, b = code.frozen(a), code.frozen(b)
    size, divisor = code.intrinsic("fabs", a), code.intrinsic("fabs", b)
    rest, multiple = Local(code, code.select((size < math.inf) & (divisor > 0), size, math.nan)), Local(code, divisor)
    with code.forever() as after:
        fits = multiple.get() * 2 <= rest.get()
        code.jump_if(~code.any(fits), after)
        multiple.set(code.select(fits, multiple.get() * 2, multiple.get()))
    with code.forever() as after:
        code.jump_if(~code.any(rest.get() >= divisor), after)
        fits = (rest.get() >= multiple.get()) & (rest.get() >= divisor)
        rest.set(code.select(fits, rest.get() - multiple.get(), rest.get()))
        multiple.set(multiple.get() * 0.5)
    wraps = rest.get().differs(0) & ((a < 0) ^ (b < 0))
    return code.intrinsic("copysign", code.select(wraps, divisor - rest.get(), rest.get()), b)


def rounded(code: Code, target: Target, name: str, x: Reg) -> Reg:
    """`floor` or `rint`. Without an instruction for them, LLVM would call the C library."""
    if target.isa.rounds:
        return code.intrinsic(name, x)
    size, whole = code.intrinsic("fabs", x), 2.0 ** (23 if x.bits == 32 else 52)  # adding it rounds to an integer
    nearest = code.select(size < whole, code.intrinsic("copysign", size + whole - whole, x), x)
    return nearest if name == "rint" else code.select(nearest > x, nearest - 1.0, nearest)


def _left_shift(code: Code, dtype: DType, a: Reg, count: Reg) -> Reg:
    return code.select(code.compare("ult", count, a.bits), a << count, 0)


def _right_shift(code: Code, dtype: DType, a: Reg, count: Reg) -> Reg:
    if dtype.kind == "i":
        return code.binary("ashr", a, code.intrinsic("umin", count, a.bits - 1))
    return code.select(code.compare("ult", count, a.bits), a >> count, 0)


def _absolute(code: Code, dtype: DType, x: Reg) -> Reg:
    return code.intrinsic("fabs", x) if x.is_float else x if dtype.kind == "u" else code.select(x < 0, 0 - x, x)


# Each takes the code, the operands' element type, and the operands.
ARITHMETIC: dict[str, Any] = {
    "add": lambda code, dtype, a, b: a + b,
    "subtract": lambda code, dtype, a, b: a - b,
    "multiply": lambda code, dtype, a, b: a * b,
    "divide": lambda code, dtype, a, b: code.binary("fdiv", a, b),
    "floor_divide": lambda *args: _divide(*args)[0],
    "remainder": _remainder,
    "fma": lambda code, dtype, a, b, c: code.intrinsic("fmuladd", a, b, c),
    "negative": lambda code, dtype, x: code.value(f"fneg {x}", x.element, x.lanes) if x.is_float else 0 - x,
    "absolute": _absolute,
    "minimum": _extreme("lt"),
    "maximum": _extreme("gt"),
    "sqrt": lambda code, dtype, x: code.intrinsic("sqrt", x),
    "bitwise_and": lambda code, dtype, a, b: a & b,
    "bitwise_or": lambda code, dtype, a, b: a | b,
    "bitwise_xor": lambda code, dtype, a, b: a ^ b,
    "left_shift": _left_shift,
    "right_shift": _right_shift,
    "equal": lambda code, dtype, a, b: a.equals(b),
    "not_equal": lambda code, dtype, a, b: a.differs(b),
    "less": lambda code, dtype, a, b: _ordered(code, dtype, "lt", a, b),
    "less_equal": lambda code, dtype, a, b: _ordered(code, dtype, "le", a, b),
    "select": lambda code, dtype, condition, a, b: code.select(condition, a, b),
}


def convert(code: Code, target: Target, x: Reg, source: DType, dtype: DType) -> Reg:
    if source == dtype:
        return x
    if source in t.HALVES:
        return convert(code, target, _from_half(code, target, x, source), t.float32, dtype)
    if dtype in t.HALVES:
        single = _round_to_odd(code, x) if source == t.float64 and dtype == t.float16 else None
        return _to_half(code, target, convert(code, target, x, source, t.float32) if single is None else single, dtype)
    element, signed = ELEMENT[dtype], source.kind == "i"
    if dtype == t.bool_:
        return x.differs(0)
    if x.is_float and t.is_float(dtype):
        return code.cast("fpext" if dtype == t.float64 else "fptrunc", x, element)
    if t.is_float(dtype):
        return code.cast("sitofp" if signed else "uitofp", x, element)
    if not x.is_float:
        return code.resize(x, element, signed)
    limits = np.iinfo(dtype)
    whole = code.cast("fptosi" if dtype.kind == "i" else "fptoui", x, element)
    result = code.select(x > float(limits.min), whole, code.select(x < 0, whole.like(limits.min), 0))
    return code.select(x >= float(limits.max), limits.max, result)


def _round_to_odd(code: Code, x: Reg) -> Reg:
    """To float32, such that rounding again to fewer bits gives what rounding once would."""
    bits, dropped = code.cast("bitcast", x, "i64"), (1 << 29) - 1
    sticky = ((bits & dropped) + dropped | bits) & ~dropped
    return code.cast("fptrunc", code.cast("bitcast", sticky, "double"), "float")


def _from_half(code: Code, target: Target, x: Reg, source: DType) -> Reg:
    if source == t.float16 and target.isa.converts_float16:
        return code.cast("fpext", code.cast("bitcast", x, "half"), "float")
    bits = code.resize(x, "i32", signed=False)
    if source == t.bfloat16:
        return code.cast("bitcast", bits << 16, "float")
    size = bits & 0x7FFF
    small = code.cast("bitcast", code.cast("sitofp", size, "float") * 2.0**-24, "i32")
    rebiased = (size << 13) + code.select(size >= 0x7C00, bits.like(224 << 23), 112 << 23)
    return code.cast("bitcast", code.select(size < 0x400, small, rebiased) | (bits & 0x8000) << 16, "float")


def _to_half(code: Code, target: Target, x: Reg, dtype: DType) -> Reg:
    if dtype == t.float16 and target.isa.converts_float16:
        return code.cast("bitcast", code.cast("fptrunc", x, "half"), "i16")
    bits, nan = code.cast("bitcast", x, "i32"), code.compare("uno", x, x)
    if dtype == t.bfloat16:
        return code.resize(code.select(nan, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16), "i16")
    size = bits & 0x7FFFFFFF
    normal = code.minimum(size + 0xFFF + (size >> 13 & 1) - (112 << 23) >> 13, 0x7C00)
    small = code.cast("bitcast", code.intrinsic("fabs", x) + 0.5, "i32") - (126 << 23)
    return code.resize(
        code.select(nan, 0x7E00, code.select(size < 113 << 23, small, normal)) | bits >> 16 & 0x8000, "i16"
    )
