"""Elementwise rows, with NumPy's meaning where Triton's differs."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilestep.backends.cuda.emit import Emitter, spelled, unsigned
from tilestep.ir import types as t
from tilestep.ir.nodes import Op
from tilestep.ir.source import KernelError

Lowering = Callable[..., "str | None"]
"""From the emitter, the operation and its operands' names to an expression for the result."""

_LOG2_E = 1 / math.log(2)
_TANH_SERIES = (62 / 2835, -17 / 315, 2 / 15, -1 / 3)


def _formula(text: str) -> Lowering:
    return lambda e, op, *operands: text.format(*operands)


def _extreme(function: str, on_bools: str) -> Lowering:
    def lower(e: Emitter, op: Op, a: str, b: str) -> str:
        if op.result.dtype == t.bool_:
            return f"{a} {on_bools} {b}"
        return f"tl.{function}({a}, {b}{', tl.PropagateNan.ALL' * t.is_float(op.result.dtype)})"

    return lower


def _divide_integers(e: Emitter, op: Op, a: str, b: str) -> str:
    """Only magnitudes are divided: Triton's signed `//` and `%` assume that a range has no negative numbers."""
    dtype, known, quotient = op.result.dtype, op.operands[1].constant, op.name == "floor_divide"
    if t.is_float(dtype):
        raise KernelError("a GPU has no exact remainder of floats; use a - ts.floor(a / b) * b", op.where)
    if known is not None and known > 0 and int(known).bit_count() == 1:
        amount = e.constant(int(known).bit_length() - 1 if quotient else known - 1, dtype)
        return f"{a} {'>>' if quotient else '&'} {amount}"
    zero = e.constant(0, dtype)
    divisor = b if known else e.let(f"tl.where({b} == 0, {e.constant(1, dtype)}, {b})")
    whole = f"({a} // {divisor})"
    if dtype.kind == "i":  # with opposite signs, the floor is ~((|a| - 1) // |b|)
        flip = e.let(f"tl.where((({a} ^ {divisor}) < 0) & ({a} != 0), {e.constant(-1, dtype)}, {zero})")
        above, below = (
            f"({x}).to({spelled(unsigned(dtype))})" for x in (f"tl.abs({a}) + {flip}", f"tl.abs({divisor})")
        )
        whole = f"(({above} // {below}).to({spelled(dtype)}) ^ {flip})"
    if not quotient:
        return f"{a} - {whole} * {divisor}"
    return whole if known else f"tl.where({b} == 0, {zero}, {whole})"


def _shift(e: Emitter, op: Op, x: str, count: str) -> str:
    """A count that is negative or too large shifts everything out."""
    dtype, known = op.result.dtype, op.operands[1].constant
    bits, sign = 8 * dtype.itemsize, "<<" if op.name == "left_shift" else ">>"
    if known is not None and 0 <= known < bits:
        return f"{x} {sign} {count}"
    fits = e.let(f"{count}.to({spelled(unsigned(dtype))}) < {bits}")
    shifted = f"{x} {sign} tl.where({fits}, {count}, {e.constant(bits - 1, dtype)})"
    return shifted if sign == ">>" and dtype.kind == "i" else f"tl.where({fits}, {shifted}, {e.constant(0, dtype)})"


def _negative(e: Emitter, op: Op, x: str) -> str:
    dtype = op.result.dtype
    return f"{x} * {e.constant(-1, dtype)}" if t.is_float(dtype) else f"{e.constant(0, dtype)} - {x}"


def _with_sign_of(e: Emitter, size: str, x: str, dtype: t.DType) -> str:
    bits = spelled(unsigned(dtype))
    sign = f"{x}.to({bits}, bitcast=True) & {e.constant(1 << 8 * dtype.itemsize - 1, unsigned(dtype))}"
    return f"(({size}).to({bits}, bitcast=True) | ({sign})).to({spelled(dtype)}, bitcast=True)"


def _rint(e: Emitter, op: Op, x: str) -> str:
    dtype, size = op.result.dtype, e.let(f"tl.abs({x})")
    whole = e.constant(2.0 ** np.finfo(dtype).nmant, dtype)  # adding it rounds to an integer
    return _with_sign_of(e, f"tl.where({size} < {whole}, ({size} + {whole}) - {whole}, {size})", x, dtype)


def _tanh(e: Emitter, op: Op, x: str) -> str:
    size, square = e.let(f"tl.abs({x})"), e.let(f"{x} * {x}")
    decay = e.let(f"tl.exp2({size} * {-2 * _LOG2_E})")
    series, *rest = (e.constant(coefficient, t.float32) for coefficient in _TANH_SERIES)
    for coefficient in rest:
        series = _fma(e, op, series, square, coefficient)
    near_zero = _fma(e, op, series, f"{square} * {size}", size)  # where 1 - decay would cancel
    return _with_sign_of(e, f"tl.where({size} < 0.25, {near_zero}, (1.0 - {decay}) / (1.0 + {decay}))", x, t.float32)


def _fma(e: Emitter, op: Op, *operands: str) -> str:
    return f"tl.fma({', '.join(e.spread(operand, op.result.shape) for operand in operands)})"


def converted(e: Emitter, x: str, source: t.DType, target: t.DType) -> str:
    if source == target:
        return x
    if source in t.HALVES or (target == t.bfloat16 and source != t.float32):
        return converted(e, e.let(f"{x}.to(tl.float32)"), t.float32, target)
    if target == t.bool_:
        return f"{x} != {e.constant(0, source)}"
    if not (t.is_float(source) and target.kind in "iu"):
        return f"{x}.to({spelled(target)})"
    limits = np.iinfo(target)
    low, high = e.constant(limits.min, source), e.constant(float(limits.max + 1), source)
    inside = f"tl.where(({x} > {low}) & ({x} < {high}), {x}, {e.constant(0, source)}).to({spelled(target)})"
    least, most = e.constant(limits.min, target), e.constant(limits.max, target)
    return f"tl.where({x} >= {high}, {most}, tl.where({x} <= {low}, {least}, {inside}))"


def _rounded(single: str, double: str) -> Lowering:
    """Triton's plain float32 quotient and root are approximate."""
    return lambda e, op, *operands: (single if op.result.dtype == t.float32 else double).format(*operands)


LOWERINGS: dict[str, Lowering] = {
    "add": _formula("{} + {}"),
    "subtract": _formula("{} - {}"),
    "multiply": _formula("{} * {}"),
    "divide": _rounded("tl.div_rn({}, {})", "{} / {}"),
    "floor_divide": _divide_integers,
    "remainder": _divide_integers,
    "fma": _fma,
    "negative": _negative,
    "absolute": _formula("tl.abs({})"),
    "minimum": _extreme("minimum", "&"),
    "maximum": _extreme("maximum", "|"),
    "floor": _formula("tl.floor({})"),
    "rint": _rint,
    "sqrt": _rounded("tl.sqrt_rn({})", "tl.sqrt({})"),
    # These two are for float32, on the special function unit. float64 is expanded beforehand.
    "tanh": _tanh,
    "sigmoid": _formula(f"1.0 / (1.0 + tl.exp2({{}} * {-_LOG2_E}))"),
    "bitwise_and": _formula("{} & {}"),
    "bitwise_or": _formula("{} | {}"),
    "bitwise_xor": _formula("{} ^ {}"),
    "left_shift": _shift,
    "right_shift": _shift,
    "equal": _formula("{} == {}"),
    "not_equal": _formula("{} != {}"),
    "less": _formula("{} < {}"),
    "less_equal": _formula("{} <= {}"),
    "select": _formula("tl.where({}, {}, {})"),
    "convert": lambda e, op, x: converted(e, x, op.operands[0].dtype, op.result.dtype),
    "bitcast": lambda e, op, x: f"{x}.to({spelled(op.result.dtype)}, bitcast=True)",
}
