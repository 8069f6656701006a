"""Operators that pick or replace elements by their positions."""

from __future__ import annotations

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.graph.array import widened
from tilestep.ir.types import is_float
from tilestep.onnx.operators.signature import Number, along_axis, chosen

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def Gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return g.take(x, indices, axis)


def _along(x: Array, indices: Array, axis: int) -> list[Array]:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not have as many axes as shape {x.shape}")
    return g.indices_along(indices, axis)


def _coordinates(indices: Array) -> list[Array]:
    return [indices[..., axis] for axis in range(indices.shape[-1])]


def GatherElements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return g.gather(x, _along(x, indices, axis))


def GatherND(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = [along_axis(g.arange(indices.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return g.gather(x, [*batches, *_coordinates(indices)])


def _scattered(x: Array, indices: list[Array], updates: Array, shape: tuple[int, ...], reduction: str) -> Array:
    if updates.shape != shape:
        raise ValueError(f"its updates have shape {updates.shape}; expected {shape}")
    if reduction == "mean":
        wide = widened(x) if is_float(x.dtype) else x.astype(ts.int64)
        totals = g.scatter(wide, indices, updates, "add")
        counts = g.scatter(g.full(x.shape, 1, wide.dtype), indices, g.full((), 1, wide.dtype), "add")
        return (totals / counts if is_float(x.dtype) else totals // counts).astype(x.dtype)
    return g.scatter(x, indices, updates, chosen(_REDUCTIONS, reduction, "reduction"))


def ScatterElements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return _scattered(x, _along(x, indices, axis), updates, indices.shape, reduction)


Scatter = ScatterElements


def ScatterND(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scattered(x, _coordinates(indices), updates, indices.shape[:-1] + x.shape[indices.shape[-1] :], reduction)


def OneHot(indices: Array, depth: Number, values: Array, *, axis: int = -1) -> Array:
    depth = int(depth) if type(depth) is float else depth
    positions = indices.astype(ts.int64)[..., None]
    hot = g.where(positions < 0, positions + depth, positions) == g.arange(depth)
    return g.moveaxis(g.where(hot, values[1], values[0]), -1, axis)


def Trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    diagonals = g.arange(x.shape[-1]) - g.arange(x.shape[-2])[:, None]
    edge = 0 if k is None else k.reshape(())
    return g.where(diagonals >= edge if upper else diagonals <= edge, x, g.zeros((), x.dtype))


def ReverseSequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if sorted((batch_axis, time_axis)) != [0, 1] or lengths.shape != x.shape[batch_axis : batch_axis + 1]:
        raise ValueError(f"lengths of shape {lengths.shape} do not fit axis {batch_axis} of shape {x.shape}")
    x = g.moveaxis(x, time_axis, 0)
    steps = g.arange(x.shape[0])[:, None]
    # A negative length points past the end, so that it is refused as one that is too long is.
    sources = g.where(lengths < 0, x.shape[0], g.where(steps < lengths, lengths - 1 - steps, steps))
    return g.moveaxis(g.gather(x, [sources, g.arange(x.shape[1])]), 0, time_axis)
