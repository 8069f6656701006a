"""ONNX Runtime's own operators, which its quantiser and its optimiser write into files."""

from __future__ import annotations

from typing import Any

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.onnx.model import Node
from tilestep.onnx.operators import elementwise, normalisation, products, quantised, recurrent, state_space, windows
from tilestep.onnx.operators.signature import Floats

QuantizeLinear, DequantizeLinear = quantised.QuantizeLinear, quantised.DequantizeLinear
LinearAttention, CausalConvWithState = state_space.LinearAttention, state_space.CausalConvWithState


def _plus(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


def Gelu(x: Array) -> Array:
    return elementwise.Gelu(x)


def BiasGelu(x: Array, bias: Array) -> Array:
    return elementwise.Gelu(x + bias)


def FastGelu(x: Array, bias: Array | None = None) -> Array:
    return elementwise.Gelu(_plus(x, bias), approximate="tanh")


def QuickGelu(x: Array, *, alpha: float = 1.702) -> Array:
    return elementwise.Swish(x, alpha=alpha)


def SkipLayerNormalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _plus(x + skip, bias)
    return *normalisation.LayerNormalization(total, scale, shift, epsilon=epsilon), total


_ACTIVATIONS = {  # with the names of their parameters
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(x: Array, name: str, parameters: dict[str, float]) -> Array:
    if name and name not in _ACTIVATIONS:
        raise g.Unsupported(f"its activation is {name}")
    return getattr(elementwise, name)(x, **parameters) if name else x


def FusedConv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    *,
    activation: str = "",
    activation_params: Floats | None = None,
    **attributes: Any,
) -> Array:
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params or (), strict=False))
    return _activated(_plus(windows.Conv(x, w, bias, **attributes), addend), activation, parameters)


def FusedGemm(a: Array, b: Array, c: Array | None = None, *, activation: str = "", **attributes: Any) -> Array:
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(products.Gemm(a, b, c, **attributes), activation, parameters)


def FusedMatMul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, moves_batch: int, swaps: int) -> Array:
        x = g.moveaxis(x, 0, -2) if moves_batch else x
        return g.moveaxis(x, -1, -2) if swaps and x.ndim > 1 else x

    return products.scaled(g.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)), alpha)


def MatMulIntegerToFloat(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    gain = quantised.of_rows(a_scale).astype(ts.float32) * quantised.of_columns(b_scale)
    return _plus(quantised.MatMulInteger(a, b, a_zero, b_zero).astype(ts.float32) * gain, bias).astype(b_scale.dtype)


def DynamicQuantizeMatMul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    steps, a_scale, a_zero = quantised.DynamicQuantizeLinear(a)
    return MatMulIntegerToFloat(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


def DynamicQuantizeLSTM(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    node: Node,
    **attributes: Any,
) -> tuple[Array, ...]:
    """Its weights are exact in 16 bits. The activations get 16 too, where ONNX Runtime rounds them to 8."""

    def real(weights: Array, scale: Array, zero: Array) -> Array:
        scale, zero = (each.reshape(weights.shape[0], 1, -1) for each in (scale, zero))
        return (quantised.centred(weights, zero).astype(x.dtype) * scale).transpose(0, 2, 1)

    operands = x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), bias, lengths, h, c, peepholes
    return recurrent.run(node, operands, precision="int16")


def _requantised(y: Array, scale: Array, zero: Array | None, dtype: ts.DType) -> Array:
    return quantised.saturated(y / scale.reshape(()), None if zero is None else zero.reshape(()), dtype)


def QLinearAdd(
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    total = DequantizeLinear(a, a_scale, a_zero) + DequantizeLinear(b, b_scale, b_zero)
    return _requantised(total, scale, zero, a.dtype)


def QLinearMul(
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    product = DequantizeLinear(a, a_scale, a_zero) * DequantizeLinear(b, b_scale, b_zero)
    return _requantised(product, scale, zero, a.dtype)


def QLinearSigmoid(x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None) -> Array:
    return _requantised(elementwise.Sigmoid(DequantizeLinear(x, x_scale, x_zero)), scale, zero, x.dtype)


def QLinearLeakyRelu(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None, *, alpha: float = 0.01
) -> Array:
    return _requantised(elementwise.LeakyRelu(DequantizeLinear(x, x_scale, x_zero), alpha=alpha), scale, zero, x.dtype)
