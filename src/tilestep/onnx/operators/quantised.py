"""Quantisation, and products of 8-bit integers. Less their zero points these fit in 16 bits, so sums are exact."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.onnx.operators import windows
from tilestep.onnx.operators.signature import along_axis, dtype_of


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point for the whole of `x`, for each position along an axis, or for each block along it."""
    if block_size:
        return g.take(parameter, g.arange(x.shape[x.axis(axis)]) // block_size, axis)
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.shape != (x.shape[x.axis(axis)],):
        raise ValueError(f"a scale or zero point of shape {parameter.shape} does not fit axis {axis} of {x.shape}")
    return along_axis(parameter, axis, x.ndim)


def centred(x: Array, zero_point: Array | None) -> Array:
    dtype = ts.int16 if x.dtype.itemsize == 1 else ts.int32
    return x.astype(dtype) if zero_point is None else x.astype(dtype) - zero_point.astype(dtype)


def saturated(steps: Array, zero_point: Array | None, dtype: ts.DType) -> Array:
    """`steps` are real numbers, in units of the scale."""
    whole = g.rint(steps) if zero_point is None else g.rint(steps) + zero_point.astype(steps.dtype)
    return g.clip(whole, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)).astype(dtype)


def QuantizeLinear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else ts.uint8
    exact = dtype_of(precision) if precision else scale.dtype
    steps = widened(x.astype(exact) / _spread(scale, x, axis, block_size).astype(exact))
    return saturated(steps, None if zero_point is None else _spread(zero_point, x, axis, block_size), dtype)


def DequantizeLinear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    steps = centred(x, None if zero_point is None else _spread(zero_point, x, axis, block_size))
    real = steps.astype(ts.float32) * _spread(scale, x, axis, block_size).astype(ts.float32)
    return real.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


def DynamicQuantizeLinear(x: Array) -> tuple[Array, Array, Array]:
    low, high = g.minimum(x.min(), 0), g.maximum(x.max(), 0)
    scale = g.where(high == low, 1, (high - low) / 255)
    zero_point = saturated(-low / scale, None, ts.uint8)
    return saturated(x / scale, zero_point, ts.uint8), scale, zero_point


def of_rows(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None] if parameter.ndim == 1 else parameter


def of_columns(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def MatMulInteger(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    a = centred(a, None if a_zero is None else of_rows(a_zero))
    return g.matmul(a, centred(b, None if b_zero is None else of_columns(b_zero)))


def ConvInteger(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    x = centred(x, None if x_zero is None else x_zero.reshape(()))
    return windows.Conv(x, centred(w, None if w_zero is None else _spread(w_zero, w, 0)), **attributes)


def QLinearMatMul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    gain = widened(of_rows(a_scale)) * of_columns(b_scale) / of_rows(y_scale)
    return saturated(MatMulInteger(a, b, a_zero, b_zero).astype(gain.dtype) * gain, of_rows(y_zero), y_zero.dtype)


def QLinearConv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = ConvInteger(x, w, x_zero, w_zero, **attributes)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    gain = x_scale.reshape(()) * _spread(w_scale, sums, 1) / y_scale.reshape(())
    return saturated(sums.astype(gain.dtype) * gain, y_zero.reshape(()), y_zero.dtype)
