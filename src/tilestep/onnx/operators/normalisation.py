"""Normalisations. Statistics are taken in float32 at least, whatever `stash_type` allows."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.onnx.operators.signature import along_axis, chosen, dtype_of


def _per_channel(x: Array, *vectors: Array) -> list[Array]:
    if wrong := [vector.shape for vector in vectors if vector.shape != x.shape[1:2]]:
        raise ValueError(f"a weight has shape {wrong[0]}; expected one number for each channel of shape {x.shape}")
    return [along_axis(widened(vector), 1, x.ndim) for vector in vectors]


def BatchNormalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    output_count: int,
) -> Array:
    if training_mode or output_count > 1 or not spatial:
        raise g.Unsupported("it is in training mode, or not spatial")
    scale, bias, mean, variance = _per_channel(x, scale, bias, mean, variance)
    gain = scale / g.sqrt(variance + epsilon)
    return (widened(x) * gain + (bias - mean * gain)).astype(x.dtype)


def InstanceNormalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    scale, bias = _per_channel(x, scale, bias)
    return (g.standardised(widened(x), range(2, x.ndim), epsilon) * scale + bias).astype(x.dtype)


def GroupNormalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Array:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    # Before opset 21 the weights were those of groups, not of channels.
    shape = (num_groups, 1 if opset < 21 else groups.shape[2], *[1] * (x.ndim - 2))
    y = g.standardised(widened(groups), range(2, groups.ndim), epsilon)
    return (y * scale.reshape(shape) + bias.reshape(shape)).astype(x.dtype).reshape(x.shape)


def LayerNormalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array, Array]:
    axes, wide = range(x.axis(axis), x.ndim), widened(x)
    mean = wide.mean(axes, keepdims=True)
    inverse = 1 / g.sqrt(((wide - mean) * (wide - mean)).mean(axes, keepdims=True) + epsilon)
    y = g.standardised(wide, axes, epsilon) * g.broadcast_to(scale, x.shape)
    y = y if bias is None else y + g.broadcast_to(bias, x.shape)
    return y.astype(x.dtype), mean.astype(dtype_of(stash_type)), inverse.astype(dtype_of(stash_type))


def RMSNormalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    y = g.standardised(widened(x), range(x.axis(axis), x.ndim), epsilon, centred=False)
    return (y * g.broadcast_to(scale, x.shape)).astype(scale.dtype)


def LpNormalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    wide = widened(x)
    total = g.power(abs(wide), chosen({1: 1, 2: 2}, p, "p")).sum(axis, keepdims=True)
    return g.where(total == 0, 0, wide / g.power(total, 1 / p)).astype(x.dtype)


def LRN(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    wide = g.moveaxis(widened(x), 1, -1)
    totals = g.windows(wide * wide, [size], [1], [1], [((size - 1) // 2, size // 2)]).sum(-1)
    return g.moveaxis(wide / g.power(bias + alpha / size * totals, beta), -1, 1).astype(x.dtype)
