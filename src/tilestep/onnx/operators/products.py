"""Matrix products."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.ir.types import is_float


def MatMul(a: Array, b: Array) -> Array:
    return g.matmul(a, b)


def Gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError(f"B has shape {b.shape}; expected a matrix")
    y = scaled(g.matmul(g.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    return y if c is None or beta == 0 else y + g.broadcast_to(scaled(c, beta), y.shape)


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * (factor if is_float(x.dtype) else int(factor))


def Einsum(*operands: Array, equation: str) -> Array:
    if len(operands) > 2:
        raise g.Unsupported("it has more than two operands")
    return g.einsum(equation, *operands)
