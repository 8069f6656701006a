"""Elementwise functions. Each is written once, on tiles; its trace gives its type and its NumPy meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.graph.nodes import NDArray
from tilestep.ir.types import DType

_ON_SYMBOLS = {"add", "subtract", "multiply", "floor_divide", "remainder", "negative", "minimum", "maximum", "select"}
_ON_SYMBOLS |= {"equal", "not_equal", "less", "less_equal"}


class Formula:
    def __init__(self, function: Callable[..., ts.Tile], dtypes: Sequence[DType], options: Sequence[Any]) -> None:
        try:
            self._traced = ts.Formula(lambda: function(*[ts.sample((), dtype) for dtype in dtypes], *options))
        except ts.KernelError as error:
            raise TypeError(error.message) from None
        self.dtype = self._traced.result.dtype

    def __call__(self, *arrays: NDArray) -> NDArray:
        """On integers, the arrays may hold symbols, which arithmetic keeps and anything else turns into numbers."""
        known: dict[ts.Value, Any] = dict(zip(self._traced.inputs, arrays, strict=True))
        for op in self._traced.operations:
            operands = [known[value] for value in op.operands]
            if any(x.dtype == object for x in operands):
                if op.name == "convert" and op.result.dtype.kind == "i" and op.result.dtype.itemsize >= 4:
                    known[op.result] = operands[0]
                    continue
                if op.name not in _ON_SYMBOLS:
                    operands = [x.astype(value.dtype) for x, value in zip(operands, op.operands, strict=True)]
            result = np.asarray(ts.MEANINGS[op.name](*operands, **op.attrs))
            known[op.result] = result.astype(bool) if op.result.dtype == bool else result
        return known[self._traced.result.value]


formula = lru_cache(1024)(Formula)
