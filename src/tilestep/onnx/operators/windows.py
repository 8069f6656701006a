"""Convolution and pooling, along any number of axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.onnx.operators.signature import Ints, along_axis, chosen

Pads = list[tuple[int, int]]


class _Window:
    """The attributes that these operators share."""

    def __init__(
        self,
        x: Array,
        kernel_shape: Ints,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        auto_pad: str = "NOTSET",
    ) -> None:
        self.sizes, rank = x.shape[2:], x.ndim - 2
        self.taps, self.strides, self.dilations = kernel_shape, strides or [1] * rank, dilations or [1] * rank
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        counts = {len(self.taps), len(self.strides), len(self.dilations), len(pads) / 2}
        if counts != {rank} or min([*self.taps, *self.strides, *self.dilations], default=0) < 1:
            raise ValueError(f"a window of {kernel_shape}, with its strides and pads, does not fit shape {x.shape}")
        self.spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilations, strict=True)]
        self.pads: Pads = list(zip(pads[:rank], pads[rank:], strict=True))
        self.auto_pad = auto_pad
        self.is_same = chosen(dict(NOTSET=False, VALID=False, SAME_UPPER=True, SAME_LOWER=True), auto_pad, "auto_pad")
        self.axes = list(range(-rank, 0))  # of the taps, in a view of the windows

    def halves(self, total: int) -> tuple[int, int]:
        return (total // 2, total - total // 2) if self.auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)

    def padding(self) -> Pads:
        if not self.is_same:
            return self.pads
        each = zip(self.sizes, self.spans, self.strides, strict=True)
        totals = [span - 1 - (size - 1) % stride for size, span, stride in each]
        if min(totals) < -1:
            raise g.Unsupported("ONNX Runtime and ONNX differ on auto_pad where strides are longer than the window")
        return [self.halves(max(0, total)) for total in totals]

    def overhang(self, ceil_mode: int) -> Pads:
        """What a last, partial window needs beyond the padding. It must start before the padding at the end."""
        extra = []
        for size, span, stride, (before, after) in zip(
            self.sizes, self.spans, self.strides, self.padding(), strict=True
        ):
            room = before + size + after - span
            last = -(-room // stride) * stride
            extra.append((0, last - room if ceil_mode and last < before + size else 0))
        return extra

    def pooling_pads(self, ceil_mode: int) -> Pads:
        if self.is_same and max(self.dilations) > 1:
            raise g.Unsupported("ONNX Runtime and ONNX differ on auto_pad in dilated pooling")
        each = zip(self.padding(), self.overhang(ceil_mode), strict=True)
        return [(before, after + extra) for (before, after), (_, extra) in each]

    def of(self, x: Array, fill: Any, ceil_mode: int) -> Array:
        return g.windows(x, self.taps, self.strides, self.dilations, self.pooling_pads(ceil_mode), fill)

    def pooled(self, x: Array, reduce: Callable[..., Array], fill: Any, ceil_mode: int) -> Array:
        return g.pool(x, reduce, self.taps, self.strides, self.dilations, self.pooling_pads(ceil_mode), fill)


def _filter_window(x: Array, w: Array, kernel_shape: Ints | None, **attributes: Any) -> _Window:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the filters have shape {w.shape}")
    return _Window(x, list(w.shape[2:]), **attributes)


def _biased(y: Array, bias: Array | None) -> Array:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError(f"its bias has shape {bias.shape}; expected {y.shape[1:2]}")
    return y if bias is None else y + along_axis(bias, 1, y.ndim)


def Conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **attributes: Any,
) -> Array:
    window = _filter_window(x, w, kernel_shape, **attributes)
    return _biased(g.conv(x, w, window.strides, window.dilations, window.padding(), group), bias)


def ConvTranspose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **attributes: Any,
) -> Array:
    window = _filter_window(x, w, kernel_shape, **attributes)
    rank, cuts = len(window.sizes), []
    for axis, (size, span, stride) in enumerate(zip(window.sizes, window.spans, window.strides, strict=True)):
        extra = output_padding[axis] if output_padding else 0
        before, after = window.pads[axis]
        if output_shape:
            excess = (size - 1) * stride + span + extra - output_shape[axis - rank]
            before, after = window.halves(excess) if excess > 0 else (0, excess)
        elif window.is_same:
            before, after = window.halves(max(0, span + extra - stride))
        cuts.append((before, after - extra))
    return _biased(g.conv_transpose(x, w, window.strides, window.dilations, cuts, group), bias)


def MaxPool(
    x: Array, *, ceil_mode: int = 0, storage_order: int = 0, output_count: int, **attributes: Any
) -> Array | tuple[Array, Array]:
    window = _Window(x, **attributes)
    lowest = -math.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    if output_count == 1:
        return window.pooled(x, Array.max, lowest, ceil_mode)
    taps = window.of(x, lowest, ceil_mode)
    numbers = g.arange(x.size).reshape(*x.shape[:2], *(window.sizes[::-1] if storage_order else window.sizes))
    numbers = numbers.transpose(0, 1, *window.axes[::-1]) if storage_order else numbers
    shape = (*taps.shape[: x.ndim], math.prod(window.taps))
    best = g.argmax(taps.reshape(shape), -1, keepdims=True)
    positions = g.gather(window.of(numbers, -1, ceil_mode).reshape(shape), g.indices_along(best, -1))
    return taps.max(window.axes), positions[..., 0]


def AveragePool(x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any) -> Array:
    window, wide = _Window(x, **attributes), widened(x)
    totals = window.pooled(wide, Array.sum, 0, ceil_mode)
    uncounted = window.overhang(ceil_mode) + ([] if count_include_pad else window.padding())
    if not any(before or after for before, after in uncounted):
        return (totals / math.prod(window.taps)).astype(x.dtype)
    counted = g.pad(g.full(window.sizes, 1, wide.dtype), window.padding(), value=bool(count_include_pad))
    counts = g.windows(counted, window.taps, window.strides, window.dilations, window.overhang(ceil_mode))
    return (totals / counts.sum(window.axes)).astype(x.dtype)


def LpPool(x: Array, *, ceil_mode: int = 0, p: int = 2, **attributes: Any) -> Array:
    window = _Window(x, **attributes)
    totals = window.pooled(g.power(abs(widened(x)), p), Array.sum, 0, ceil_mode)
    return g.power(totals, 1 / p).astype(x.dtype)


def GlobalAveragePool(x: Array) -> Array:
    return x.mean(range(2, x.ndim), keepdims=True)


def GlobalMaxPool(x: Array) -> Array:
    return x.max(range(2, x.ndim), keepdims=True)


def GlobalLpPool(x: Array, *, p: int = 2) -> Array:
    return g.power(g.power(abs(widened(x)), p).sum(range(2, x.ndim), keepdims=True), 1 / p).astype(x.dtype)
