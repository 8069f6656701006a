"""Resize, one axis at a time. Each output is a weighted sum of a few inputs, which are found at plan time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tilestep.graph as g
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.onnx.operators.signature import Floats, Ints, along_axis, chosen
from tilestep.runtime.arrays import Array as NDArray

_ROUNDINGS = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_CROP = "tf_crop_and_resize"


class _Method(NamedTuple):
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0

    @property
    def repeats_evenly(self) -> bool:
        """Whether a whole scale only repeats each element."""
        if self.coordinate_transformation_mode == "asymmetric":
            return self.mode == "nearest" and self.nearest_mode == "floor"
        is_centred = self.coordinate_transformation_mode == "half_pixel"
        return self.mode == "nearest" and is_centred and self.nearest_mode.startswith("round")

    def coordinates(self, old: int, new: int, scale: float, crop: tuple[float, float]) -> NDArray:
        """Where each output lies in the input. In float32, as ONNX Runtime has it, so that ties round alike."""
        x, factor, (low, high) = np.arange(new, dtype=np.float32), np.float32(scale), crop
        centred = (x + 0.5) / factor - 0.5
        fractions = x * (old - 1) / max(new - 1, 1)
        by_mode = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
            "pytorch_half_pixel": centred * (new > 1),
            "tf_half_pixel_for_nn": (x + 0.5) / factor,
            "asymmetric": x / factor,
            "align_corners": fractions,
            _CROP: low * (old - 1) + fractions * (high - low) if new > 1 else x + (low + high) * (old - 1) / 2,
        }
        return chosen(by_mode, self.coordinate_transformation_mode, "coordinate_transformation_mode")

    def taps(self, coordinates: NDArray, old: int, scale: float) -> tuple[NDArray, NDArray]:
        """Positions and weights, each [taps, outputs]."""
        stretch = min(scale, 1.0) if self.antialias else 1.0
        reach = math.ceil(_RADII[self.mode] / stretch)
        positions = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance, a = abs(positions - coordinates) * stretch, self.cubic_coeff_a
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if self.exclude_outside:
            weights *= (positions >= 0) & (positions < old)
        totals = weights.sum(0)
        return positions.clip(0, old - 1), weights / np.where(totals == 0, 1, totals)


def _repeated(x: Array, axis: int, count: int) -> Array:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = g.broadcast_to(x.along(axis + 1, None), (*before, count, *after))
    return copies.reshape(*before[:-1], before[-1] * count, *after)


def _resized(
    x: Array, axis: int, new: int, scale: float, crop: tuple[float, float], method: _Method, fill: float
) -> Array:
    old = int(x.shape[axis])
    coordinates = method.coordinates(old, new, scale, crop)
    if method.mode == "nearest":
        rounded = chosen(_ROUNDINGS, method.nearest_mode, "nearest_mode")(coordinates)
        y = g.take(x, rounded.astype(np.int64).clip(0, old - 1), axis)
    else:
        positions, weights = method.taps(coordinates, old, scale)
        terms = [
            g.take(x, where, axis) * along_axis(g.asarray(weight, x.dtype), axis, x.ndim)
            for where, weight in zip(positions, weights, strict=True)
        ]
        y = sum(terms[1:], terms[0])
    if method.coordinate_transformation_mode == _CROP:
        inside = along_axis(g.asarray((coordinates >= 0) & (coordinates <= old - 1)), axis, x.ndim)
        y = g.where(inside, y, g.asarray(fill, x.dtype))
    return y


def _scaled(size: int, scale: float) -> int:
    return int(np.float32(scale) * np.float32(int(size)))


def _keeps_shape(x: Array, axes: Sequence[int], scales: Floats | None, sizes: Ints | None) -> bool:
    old = [x.shape[axis] for axis in axes]
    if sizes:
        return sizes == old
    pairs = [(size, scale) for size, scale in zip(old, scales or (), strict=True) if scale != 1]
    return all(1 < scale < 2 and _scaled(size, scale) == size for size, scale in pairs)


def Resize(
    x: Array,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    axes: Ints | None = None,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
    **attributes: Any,
) -> Array:
    if opset < 11:
        return Upsample(x, roi or [], **attributes)
    method, axes = _Method(**attributes), x.axes(axes)
    if chosen(_RADII, method.mode, "mode") and not is_float(x.dtype):
        raise g.Unsupported("it interpolates integers")
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(axes):
        raise ValueError(f"it needs either scales or sizes, one for each of {len(axes)} axes")
    is_cropped = method.coordinate_transformation_mode == _CROP
    crops = roi if roi and is_cropped else [0.0] * len(axes) + [1.0] * len(axes)
    if sizes and (
        pick := chosen({"stretch": None, "not_larger": min, "not_smaller": max}, keep_aspect_ratio_policy, "its policy")
    ):
        scale = pick(int(size) / int(x.shape[axis]) for size, axis in zip(sizes, axes, strict=True))
        scales, sizes = [scale] * len(axes), [int(scale * int(x.shape[axis]) + 0.5) for axis in axes]
    if _keeps_shape(x, axes, scales, sizes) and not is_cropped:  # ONNX Runtime then copies, whatever the scales
        return x
    y = x if method.mode == "nearest" else widened(x)
    for place, axis in enumerate(axes):
        old, crop = x.shape[axis], (crops[place], crops[place + len(axes)])
        if scales:
            scale = scales[place]
        else:
            assert sizes
            scale = int(sizes[place] // old) if sizes[place] % old == 0 else int(sizes[place]) / int(old)
        if not scale > 0:
            raise ValueError(f"axis {axis} has a scale of {scale}")
        if scale == 1 and crop == (0, 1):
            continue
        if scale % 1 == 0 and method.repeats_evenly:  # a length that is a symbol stays free
            y = _repeated(y, axis, int(scale))
        else:
            new = int(sizes[place]) if sizes else _scaled(old, scale)
            y = _resized(y, axis, new, scale, crop, method, extrapolation_value)
    return y.astype(x.dtype)


def Upsample(x: Array, scales: Floats, *, mode: str = "nearest") -> Array:
    if mode == "nearest" and min(scales) < 1 < max(scales):
        x = Upsample(x, [min(scale, 1.0) for scale in scales])
        scales = [max(scale, 1.0) for scale in scales]
    rounding = "ceil" if min(scales) < 1 else "floor"  # as in ONNX Runtime
    return Resize(
        x, None, scales, opset=11, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
    )
