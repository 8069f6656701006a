"""NumPy's rules for the type of a mixed operation, extended to bfloat16."""

from __future__ import annotations

from functools import cache

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.types import DType


def category(dtype: DType) -> int:
    """Bools, then integers, then floats."""
    return 2 if t.is_float(dtype) else int(dtype.kind != "b")


@cache
def promote(*operands: tuple[DType, bool]) -> DType:
    """Each operand is (type, weak). A weak one, like a Python number, adopts the others' type if its kind allows."""
    strong = {dtype for dtype, weak in operands if not weak}
    widest_weak = max((dtype for dtype, weak in operands if weak), key=category, default=t.bool_)
    if not strong:
        return widest_weak
    if strong.issuperset(t.HALVES):
        strong = {t.arithmetic_type(dtype) for dtype in strong}
    result = np.result_type(*(t.float16 if dtype == t.bfloat16 else dtype for dtype in strong))
    if result == t.float16 and t.bfloat16 in strong:
        result = t.bfloat16
    return widest_weak if category(widest_weak) > category(result) else result


def inexact(dtype: DType) -> DType:
    """The type that `sqrt` and the like give for an argument of `dtype`."""
    return dtype if t.is_float(dtype) else np.result_type(dtype, t.float16)


def accumulated(dtype: DType) -> DType:
    """The type of a sum."""
    return dtype if t.is_float(dtype) else t.uint64 if dtype.kind == "u" else t.int64
