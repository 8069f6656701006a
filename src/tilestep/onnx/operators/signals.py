"""Fourier transforms."""

from __future__ import annotations

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.onnx.operators.signature import Number


def _fitted(x: Array, axis: int, length: int) -> Array:
    return g.pad(x, [(0, length - size if each == axis else 0) for each, size in enumerate(x.shape)])


def DFT(
    x: Array,
    length: Number | None = None,
    axis: Number | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Array:
    axis, wide = x.axis((1 if opset < 20 else -2) if axis is None else axis), widened(x)
    if not (inverse and onesided):
        length = x.shape[axis] if length is None else length
        bins = length // 2 + 1 if onesided else length
        return g.dft(_fitted(wide, axis, length), axis, bool(inverse), bins).astype(x.dtype)
    # A real signal, from the first half of its spectrum
    length = 2 * (x.shape[axis] - 1) if length is None else length
    half = _fitted(wide, axis, length // 2 + 1)
    mirrored = half.along(axis, slice((length - 1) // 2, 0, -1)) * g.asarray([1, -1], wide.dtype)
    return g.dft(g.concatenate([half, mirrored], axis), axis, inverse=True)[..., :1].astype(x.dtype)


def STFT(
    signal: Array, step: Number, window: Array | None = None, length: Number | None = None, *, onesided: int = 1
) -> Array:
    length = window.shape[0] if length is None and window is not None else length
    if length is None or (window is not None and window.shape != (length,)):
        raise ValueError("it needs a window or a frame length, and if it has both they must agree")
    parts_first = widened(signal[..., None] if signal.ndim == 2 else signal).transpose(0, 2, 1)
    frames = g.windows(parts_first, [length], [step], [1], [(0, 0)])
    frames = g.moveaxis(frames if window is None else frames * window, 1, -1)
    return g.dft(frames, 2, bins=length // 2 + 1 if onesided else length).astype(signal.dtype)
