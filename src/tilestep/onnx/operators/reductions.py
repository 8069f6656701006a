"""Reductions, running sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.onnx.operators.signature import Ints, Number, along_axis


def _reduction(formula: Callable[[Array, Ints], Array]) -> Callable[..., Array]:
    """`formula` keeps the axes that it reduces."""

    def reduce(x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        axes = sorted({x.axis(axis) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})
        y = formula(widened(x), axes).astype(x.dtype)
        return y if keepdims else y[tuple(0 if axis in axes else slice(None) for axis in range(x.ndim))]

    return reduce


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(ts.float64)


def _log_sum_exp(x: Array, axes: Ints) -> Array:
    greatest = _real(x).max(axes, keepdims=True)
    shift = g.where(abs(greatest) == math.inf, 0, greatest)
    return g.log(g.exp(x - shift).sum(axes, keepdims=True)) + shift


ReduceSum = _reduction(lambda x, axes: x.sum(axes, keepdims=True))
ReduceProd = _reduction(lambda x, axes: x.prod(axes, keepdims=True))
ReduceMean = _reduction(lambda x, axes: x.mean(axes, keepdims=True))
ReduceMax = _reduction(lambda x, axes: x.max(axes, keepdims=True))
ReduceMin = _reduction(lambda x, axes: x.min(axes, keepdims=True))
ReduceL1 = _reduction(lambda x, axes: abs(x).sum(axes, keepdims=True))
ReduceL2 = _reduction(lambda x, axes: g.sqrt((_real(x) * _real(x)).sum(axes, keepdims=True)))
ReduceSumSquare = _reduction(lambda x, axes: (x * x).sum(axes, keepdims=True))
ReduceLogSum = _reduction(lambda x, axes: g.log(_real(x).sum(axes, keepdims=True)))
ReduceLogSumExp = _reduction(_log_sum_exp)


def ArgMax(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return g.argmax(x, axis, bool(keepdims), bool(select_last_index))


def ArgMin(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return g.argmin(x, axis, bool(keepdims), bool(select_last_index))


def CumSum(x: Array, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    x = x.along(axis, order)
    if exclusive and x.size != 0:
        x = g.pad(x, [(1, -1) if each == x.axis(axis) else (0, 0) for each in range(x.ndim)])
    return g.cumsum(x, axis).along(axis, order)


def _softmax_axes(x: Array, axis: int | None, opset: int) -> Ints:
    """Before opset 13, every axis from this one on."""
    if opset < 13:
        return list(range(x.axis(1 if axis is None else axis), x.ndim))
    return [x.axis(-1 if axis is None else axis)]


def Softmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    return g.softmax(x, _softmax_axes(x, axis, opset))


def LogSoftmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    return g.log_softmax(x, _softmax_axes(x, axis, opset))


def Hardmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    first, *_ = axes = _softmax_axes(x, axis, opset)
    rows = x.reshape(*x.shape[:first], math.prod([x.shape[each] for each in axes]), *x.shape[axes[-1] + 1 :])
    positions = along_axis(g.arange(rows.shape[first]), first, rows.ndim)
    return (positions == g.argmax(rows, first, keepdims=True)).astype(x.dtype).reshape(x.shape)
