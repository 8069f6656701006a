"""What the scalar unit computes: expressions over the op table's rows, folded by their ranges as they are built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.table import OPS

_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_NEUTRAL = {"add": 0, "multiply": 1, "bitwise_or": 0}
Range = tuple[int, int]


@dataclass(eq=False)
class Scalar:
    """A "const" with its `value`, a "var" with its name there, or a row of the op table on `args`."""

    op: str
    dtype: t.DType
    args: tuple[Scalar, ...] = ()
    value: Any = None
    known: Range | None = None

    @property
    def range(self) -> Range:
        """The least and the greatest value of an integer or a bool."""
        return self.known or _limits(self.dtype)

    @property
    def constant(self) -> Any:
        return self.value if self.op == "const" else None

    @property
    def depth(self) -> int:
        return max((arg.depth + 1 for arg in self.args), default=0)

    def variables(self) -> Iterator[Scalar]:
        if self.op == "var":
            yield self
        for arg in self.args:
            yield from arg.variables()

    def evaluate(self, variables: Mapping[Scalar, Any]) -> Any:
        if not self.args:
            return self.value if self.op == "const" else variables[self]
        return _apply(self.op, [arg.evaluate(variables) for arg in self.args], self.dtype)

    def __add__(self, other: Any) -> Scalar:
        return compute("add", self, other)

    def __sub__(self, other: Any) -> Scalar:
        return compute("subtract", self, other)

    def __mul__(self, other: Any) -> Scalar:
        return compute("multiply", self, other)

    def __floordiv__(self, other: Any) -> Scalar:
        return compute("floor_divide", self, other)

    def __mod__(self, other: Any) -> Scalar:
        return compute("remainder", self, other)

    def __lt__(self, other: Any) -> Scalar:
        return compute("less", self, other)

    def __le__(self, other: Any) -> Scalar:
        return compute("less_equal", self, other)

    def __gt__(self, other: Any) -> Scalar:
        return compute("less", other, self)

    def __ge__(self, other: Any) -> Scalar:
        return compute("less_equal", other, self)

    def __and__(self, other: Any) -> Scalar:
        return compute("bitwise_and", self, other)

    def __or__(self, other: Any) -> Scalar:
        return compute("bitwise_or", self, other)

    def __invert__(self) -> Scalar:
        return compute("equal", self, False)


def _limits(dtype: t.DType) -> Range:
    return (0, 1) if dtype == t.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _apply(op: str, values: list[Any], dtype: t.DType) -> Any:
    meaning: Any = OPS[op].meaning
    result = meaning(*values, dtype=dtype) if op in ("convert", "bitcast") else meaning(*values)
    return result[()] if type(result) is np.ndarray else result


def scalar(value: Any, dtype: t.DType = t.int64) -> Scalar:
    """A constant, unless it is a scalar already. A Python int has type `dtype`."""
    if isinstance(value, Scalar):
        return value
    value = value if isinstance(value, np.generic) else np.bool_(value) if type(value) is bool else dtype.type(value)
    return Scalar("const", value.dtype, value=value, known=None if t.is_float(value.dtype) else (int(value),) * 2)


TRUE = scalar(True)


def compute(op: str, *operands: Any, dtype: t.DType | None = None) -> Scalar:
    """A row on scalars and numbers. Only "convert" and "bitcast" take `dtype`."""
    own = next((x.dtype for x in operands[op == "select" :] if type(x) is not int and type(x) is not bool), t.int64)
    args = tuple(scalar(x, own) for x in operands)
    if dtype == args[0].dtype:
        return args[0]
    dtype = dtype if dtype is not None else t.bool_ if op in _COMPARISONS else args[-1].dtype
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return scalar(_apply(op, [arg.value for arg in args], dtype))
    if op == "select" and args[0].op == "const":
        return args[1 if args[0].value else 2]
    if t.is_float(dtype) or any(t.is_float(arg.dtype) for arg in args):
        return Scalar(op, dtype, args)
    if len(args) == 2 and (same := _unchanged(op, *args)):
        return same
    known, limits = _range(op, *[arg.range for arg in args]), _limits(dtype)
    if known is None or known[0] < limits[0] or known[1] > limits[1]:  # it may wrap around
        return Scalar(op, dtype, args)
    return scalar(known[0], dtype) if known[0] == known[1] else Scalar(op, dtype, args, known=known)


def _unchanged(op: str, a: Scalar, b: Scalar) -> Scalar | None:
    """The operand that the result always equals."""
    neutral = 1 if op == "bitwise_and" and a.dtype == t.bool_ else _NEUTRAL.get(op)
    for x, y in ((a, b), (b, a)):
        if neutral is not None and y.constant == neutral:
            return x
        if op in ("minimum", "maximum") and x.range[1] <= y.range[0]:
            return x if op == "minimum" else y
    if (op, b.constant) in (("subtract", 0), ("floor_divide", 1)):
        return a
    return a if op == "remainder" and 0 <= a.range[0] <= a.range[1] < b.range[0] else None


def _range(op: str, a: Range, b: Range = (0, 0), c: Range = (0, 0)) -> Range | None:
    if op in ("add", "subtract", "multiply") or (op == "floor_divide" and b[0] > 0):
        corners = [
            x + y if op == "add" else x - y if op == "subtract" else x * y if op == "multiply" else x // y
            for x in a
            for y in b
        ]
        return min(corners), max(corners)
    if op in ("minimum", "maximum"):
        pick = min if op == "minimum" else max
        return pick(a[0], b[0]), pick(a[1], b[1])
    if op == "less":
        return int(a[1] < b[0]), int(a[0] < b[1])
    if op == "less_equal":
        return int(a[1] <= b[0]), int(a[0] <= b[1])
    if op == "remainder" and b[0] > 0:
        return 0, b[1] - 1
    if op == "bitwise_and" and b[0] >= 0:
        return 0, min(a[1], b[1]) if a[0] >= 0 else b[1]
    if op == "bitwise_or" and min(a[0], b[0]) >= 0 and max(a[1], b[1]) == 1:
        return max(a[0], b[0]), 1
    if op == "select":
        return min(b[0], c[0]), max(b[1], c[1])
    return a if op == "convert" else None


def every(*conditions: Scalar) -> Scalar:
    result = TRUE
    for condition in conditions:
        result = result & condition
    return result
