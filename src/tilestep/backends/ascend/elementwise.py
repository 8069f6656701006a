"""The elementwise rows: on the vector unit where both chip families have the instruction, else on the scalar unit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilestep.backends.ascend.chips import rounded_up
from tilestep.backends.ascend.code import Spare, View
from tilestep.backends.ascend.emit import Emitter
from tilestep.backends.ascend.scalars import Scalar, compute, scalar
from tilestep.backends.ascend.tiles import broadcast, converted
from tilestep.backends.expansions import EXPANSIONS, as_rewrite
from tilestep.ir import types as t
from tilestep.ir.nodes import Op, Value
from tilestep.language import exp

_ARITHMETIC = (t.float32, t.int32, t.int16)
_LOGICAL = (t.bool_, t.int8, t.uint8, t.int16, t.uint16, t.int32, t.uint32)
_BINARY = {
    "add": ("TADD", _ARITHMETIC),
    "subtract": ("TSUB", _ARITHMETIC),
    "multiply": ("TMUL", _ARITHMETIC),
    "minimum": ("TMIN", _ARITHMETIC),
    "maximum": ("TMAX", _ARITHMETIC),
    "divide": ("TDIV", (t.float32,)),
    "bitwise_and": ("TAND", _LOGICAL),
    "bitwise_or": ("TOR", _LOGICAL),
    "bitwise_xor": ("TXOR", _LOGICAL),
}
_WITH_SCALAR = ("TADD", "TMUL", "TMIN", "TMAX")
_UNARY = {
    "exp": ("TEXP",),
    "log": ("TLOG",),
    "sqrt": ("TSQRT",),
    "absolute": ("TABS",),
    "floor": ("TCVT", "RoundMode::CAST_FLOOR"),
    "rint": ("TCVT", "RoundMode::CAST_RINT"),
}
_MISSING = ("remainder", "sin", "cos", "power")  # for floats; their expansions need float64
_SHIFTS = {"left_shift": "TSHLS", "right_shift": "TSHRS"}
_MODES = {"equal": "CmpMode::EQ", "not_equal": "CmpMode::NE", "less": "CmpMode::LT", "less_equal": "CmpMode::LE"}


def _uniform(e: Emitter, value: Value) -> Scalar | None:
    """The scalar that fills a value."""
    while (op := value.made_by("broadcast")) is not None:
        value = op.operands[0]
    return None if value.shape else e.values[value]


def _on_scalar_unit(e: Emitter, op: Op) -> Any:
    types = {op.result.dtype, *(value.dtype for value in op.operands)}
    if op.name in _MISSING and t.is_float(op.result.dtype):
        raise e.refusal(f"{op.name} of floats")
    if op.name == "convert" and t.uint64 in types and any(map(t.is_float, types)):
        raise e.refusal("conversion between uint64 and floats")

    def element(index: list[Scalar]) -> Scalar:
        return compute(op.name, *[e.element(value, index) for value in op.operands], **op.attrs)

    return e.tabulate(op.result.dtype, op.result.shape, element) if op.result.shape else element([])


def _binary(e: Emitter, op: Op) -> View | None:
    (name, dtypes), shape = _BINARY[op.name], op.result.shape
    if op.result.dtype not in dtypes:
        return None
    for tile, other in (op.operands, op.operands[::-1]):
        if name in _WITH_SCALAR and (number := _uniform(e, other)):
            source = broadcast(e, tile, shape)
            return e.issue(name + "S", e.like(source), source, number)
    a, b = (broadcast(e, value, shape) for value in op.operands)
    return e.issue(name, e.like(a), a, b, *([Spare(*e.like(a))] if name == "TXOR" else []))


def _unary(e: Emitter, op: Op) -> Any:
    if op.result.dtype != t.float32:
        return None
    (name, *mode), source = _UNARY[op.name], broadcast(e, op.operands[0], op.result.shape or (1,))
    result = e.issue(name, e.like(source), source, *mode)
    return result if op.result.shape else e.get(result, t.float32)


def _negative(e: Emitter, op: Op) -> View | None:
    source = e.values[op.operands[0]]
    return e.issue("TMULS", e.like(source), source, scalar(-1, source.dtype)) if source.dtype in _ARITHMETIC else None


def _shift(e: Emitter, op: Op) -> View | None:
    dtype, count = op.result.dtype, _uniform(e, op.operands[1])
    if dtype.itemsize not in (2, 4) or not count or count.range[0] < 0 or count.range[1] >= 8 * dtype.itemsize:
        return None
    source = broadcast(e, op.operands[0], op.result.shape)
    return e.issue(_SHIFTS[op.name], e.like(source), source, count)


def _in_bytes(view: View) -> View:
    """With as many columns as whole bytes of a mask describe. The padding has room for them."""
    return view.valid(columns=rounded_up(int(view.columns.constant), 8))


def _mask(e: Emitter, a: View, b: View, mode: str) -> View:
    """A bit for each element."""
    mask = e.new(t.uint8, (a.height, int(_in_bytes(a).columns.constant) // 8))
    return e.issue("TCMP", mask, _in_bytes(a), _in_bytes(b), mode)


def _pick(e: Emitter, mask: View, a: View, b: View) -> View:
    result, spare = e.like(a), Spare(*e.new(t.uint32, (16,)))
    e.issue("TSEL", _in_bytes(result), mask, _in_bytes(a), _in_bytes(b), spare)
    return result


def _compared(e: Emitter, op: Op, shape: t.Shape) -> View | None:
    if op.operands[0].dtype != t.float32:  # A2 and A3 test integers for equality only
        return None
    a, b = (broadcast(e, value, shape) for value in op.operands)
    return _mask(e, a, b, _MODES[op.name])


def _compare(e: Emitter, op: Op) -> View | None:
    if (mask := _compared(e, op, op.result.shape)) is None:
        return None
    one, zero = (e.splat(scalar(n, t.float16), op.result.shape) for n in (1, 0))
    return converted(e, _pick(e, mask, one, zero), t.uint8)


def _select(e: Emitter, op: Op) -> View | None:
    (condition, *choices), shape = op.operands, op.result.shape
    if op.result.dtype.itemsize not in (2, 4):
        return None
    comparison = condition.made_by(*_MODES) if condition.shape else None
    mask = _compared(e, comparison, shape) if comparison else None
    if mask is None:
        truths = converted(e, broadcast(e, condition, shape), t.float16)
        mask = _mask(e, truths, e.splat(scalar(0, t.float16), shape), _MODES["not_equal"])
    return _pick(e, mask, *[broadcast(e, value, shape) for value in choices])


_EXACT_CONVERSIONS = {
    *((a, b) for half in t.HALVES for a, b in ((half, t.float32), (t.float32, half))),
    *((small, t.float16) for small in (t.uint8, t.int8)),
    *((integer, t.float32) for integer in (t.int16, t.int32)),
}


def _convert(e: Emitter, op: Op) -> View | None:
    """Floats become integers on the scalar unit, since the vector unit's saturation depends on the chip."""
    source, dtype = e.values[op.operands[0]], op.result.dtype
    if source.dtype.itemsize == 1 and dtype == t.float32:
        source = converted(e, source, t.float16)
    return converted(e, source, dtype) if (source.dtype, dtype) in _EXACT_CONVERSIONS else None


def _bitcast(e: Emitter, op: Op) -> View:
    return e.values[op.operands[0]].seen_as(op.result.dtype)


def _lowering(vector: Callable[[Emitter, Op], Any] | None = None, scalars_too: bool = False) -> Callable[..., Any]:
    def lower(e: Emitter, op: Op) -> Any:
        result = vector(e, op) if vector and (op.result.shape or scalars_too) else None
        return _on_scalar_unit(e, op) if result is None else result

    return lower


LOWERINGS = {
    **dict.fromkeys(_BINARY, _lowering(_binary)),
    **{name: _lowering(_unary, scalars_too=name != "absolute") for name in _UNARY},
    **dict.fromkeys(_SHIFTS, _lowering(_shift)),
    **dict.fromkeys(_MODES, _lowering(_compare)),
    **dict.fromkeys(("floor_divide", *_MISSING), _lowering()),
    "negative": _lowering(_negative),
    "select": _lowering(_select),
    "convert": _lowering(_convert),
    "bitcast": _lowering(_bitcast),
}


REWRITES = {name: rewrite for name, rewrite in EXPANSIONS.items() if name not in LOWERINGS} | {
    "sigmoid": as_rewrite(lambda x: 1 / (exp(-x) + 1)),
    "tanh": as_rewrite(lambda x: -2 / (exp(x + x) + 1) + 1),  # which saturates exactly
    "fma": as_rewrite(lambda a, b, c: a * b + c),
}
"""Rows that become other rows before lowering."""
