"""Operators that make arrays, read their shapes, or rearrange them."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import numpy as np

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.graph.arithmetic import broadcast_shapes
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.onnx.operators.signature import Ints, Number, Value, chosen, dtype_of

_CONSTANT_TYPES = {"value_float": ts.float32, "value_floats": ts.float32, "value_int": ts.int64, "value_ints": ts.int64}


def Constant(**attributes: Any) -> Array:
    ((kind, value),) = attributes.items()
    return g.asarray(np.asarray(value, _CONSTANT_TYPES.get(kind)))


def ConstantOfShape(shape: Ints, *, value: Any = None) -> Array:
    return g.zeros(shape) if value is None else g.full(shape, value, value.dtype)


def Range(start: Number, limit: Number, delta: Array, *, stash_type: int = 1) -> Array:
    step = delta.reshape(()).tolist()
    if step == 0:
        raise ValueError("its step is zero")
    count = math.ceil((limit - start) / step) if is_float(delta.dtype) else -((start - limit) // step)
    wide = widened(delta).dtype
    return (g.arange(max(count, 0)).astype(wide) * step + g.asarray(start, wide)).astype(delta.dtype)


def EyeLike(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return (g.arange(rows)[:, None] + k == g.arange(columns)).astype(dtype_of(dtype) if dtype else x.dtype)


def Shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return g.asarray(list(x.shape[start:end]), ts.int64)


def Size(x: Array) -> Array:
    return g.asarray(x.size, ts.int64)


def Identity(x: Value) -> Value:
    return x


def Dropout(
    x: Array, ratio: Array | None = None, training_mode: Number = False, *, seed: int = 0, opset: int
) -> tuple[Array, Array]:
    if training_mode:
        raise g.Unsupported("it draws random numbers")
    return x, g.full(x.shape, 1, ts.bool_ if opset >= 10 else x.dtype)


def Reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(shape)])


def Flatten(x: Array, *, axis: int = 1) -> Array:
    split = axis if axis == x.ndim else x.axis(axis)
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:]))


def Squeeze(x: Array, axes: Ints | None = None) -> Array:
    dropped = {x.axis(axis) for axis in axes} if axes else {axis for axis, size in enumerate(x.shape) if size == 1}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"axes {axes} of shape {x.shape} do not all have size 1")
    return x[tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim))]


def Unsqueeze(x: Array, axes: Ints) -> Array:
    rank = x.ndim + len(axes)
    added = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(added) != len(axes):
        raise ValueError(f"{axes} are not different axes of a result that has {rank}")
    return x[tuple(None if axis in added else slice(None) for axis in range(rank))]


def Transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(perm or ())


def Expand(x: Array, shape: Ints) -> Array:
    return g.broadcast_to(x, broadcast_shapes(x.shape, tuple(shape)))


def Tile(x: Array, repeats: Ints) -> Array:
    if len(repeats) != x.ndim:
        raise ValueError(f"it has {len(repeats)} repeats for shape {x.shape}")
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = g.broadcast_to(x[(None, slice(None)) * x.ndim], [size for pair in pairs for size in pair])
    return copies.reshape([count * size for count, size in pairs])


def Concat(*inputs: Array, axis: int) -> Array:
    # As ONNX Runtime does, it overlooks the other sizes of an empty input.
    return g.concatenate([x for x in inputs if x.size != 0] or inputs, axis)


def Split(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> tuple[Array, ...]:
    size = x.shape[x.axis(axis)]
    if not split:
        chunk = -(-size // output_count) if num_outputs else size // output_count
        split = [chunk] * (output_count - 1) + [size - chunk * (output_count - 1) if num_outputs else chunk]
    if len(split) != output_count:
        raise ValueError(f"it has {len(split)} sizes for {output_count} outputs")
    return tuple(pieces(x, split, axis))


def pieces(x: Array, sizes: Ints, axis: int) -> list[Array]:
    if sum(sizes) != x.shape[x.axis(axis)] or min(sizes, default=0) < 0:
        raise ValueError(f"axis {axis} of shape {x.shape} does not split into {sizes}")
    return [x.along(axis, slice(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def Slice(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    axes, steps = x.axes(axes or list(range(len(starts)))), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError(f"its starts {starts}, ends {ends}, axes {axes} and steps {steps} differ in number")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, ONNX moves a start that is too low to 0, where Python takes nothing.
        first = 0 if step < 0 and start < -x.shape[axis] else start
        key[axis] = slice(first, None if type(end) is int and end in _TO_THE_END else end, step)
    return x[tuple(key)]


_TO_THE_END = (2**31 - 1, 2**63 - 1)  # in either direction, for ONNX Runtime


def Pad(
    x: Array,
    pads: Ints,
    constant_value: Array | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Array:
    axes = x.axes(axes)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"it has {len(pads)} pads for {len(axes)} axes")
    widths = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    fill = value if constant_value is None or constant_value.size == 0 else constant_value
    sides = [widths.get(axis, (0, 0)) for axis in range(x.ndim)]
    if any(size + before + after < 0 for size, (before, after) in zip(x.shape, sides, strict=True)):
        raise ValueError(f"pads {pads} cut more than there is of shape {x.shape}")
    if mode == "constant":  # one end may cut into what the other adds
        x = g.pad(x, [(max(before, 0), max(after, 0)) for before, after in sides], mode, fill)
        sides = [(min(before, 0), min(after, 0)) for before, after in sides]
    return g.pad(x, sides, mode, fill)


def DepthToSpace(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if chosen({"DCR": True, "CRD": False}, mode, "mode"):
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def SpaceToDepth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = chosen({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, mode, "mode")
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize).transpose(order)
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)
