"""Softmax and the normalisations. Each is one kernel, which computes a row's statistics and then the row."""

from __future__ import annotations

from tilestep.graph.array import Array, Axes, widened
from tilestep.graph.functions import exp, log1p, sqrt, where


def _below_greatest(x: Array, axis: Axes) -> Array:
    wide = widened(x)
    return wide - wide.max(axis, keepdims=True)


def softmax(x: Array, axis: Axes = -1) -> Array:
    powers = exp(_below_greatest(x, axis))
    return (powers * (1 / powers.sum(axis, keepdims=True))).astype(x.dtype)


def log_softmax(x: Array, axis: Axes = -1) -> Array:
    """The greatest element's 1 is kept out of the sum, so that a probability near 1 does not give 0."""
    shifted = _below_greatest(x, axis)
    ties = (shifted == 0).astype(shifted.dtype).sum(axis, keepdims=True) - 1
    others = where(shifted == 0, 0, exp(shifted)).sum(axis, keepdims=True)
    return (shifted - log1p(others + ties)).astype(x.dtype)


def standardised(x: Array, axis: Axes, epsilon: float, centred: bool = True) -> Array:
    """With mean 0 and variance 1 along the axes: layer, instance and group normalisation. Not `centred`, it is RMS."""
    wide = widened(x)
    if centred:
        wide = wide - wide.mean(axis, keepdims=True)
    return (wide * (1 / sqrt((wide * wide).mean(axis, keepdims=True) + epsilon))).astype(x.dtype)
