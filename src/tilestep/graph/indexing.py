"""Gathers, scatters and running sums. Constant indices that step evenly become views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.graph.arithmetic import Gather, broadcast_shapes
from tilestep.graph.array import Array, asarray
from tilestep.graph.functions import arange, broadcast_to, moveaxis, update
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import NDArray, Operator, Value, apply, pinned, unbroadcast
from tilestep.ir.types import TileType, bool_, float64, int64, is_float
from tilestep.ops.dense import add_copy, add_cumsum, add_scatter
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class Scatter(Operator):
    """From x [*indexed, columns], updates [rows, columns] and indices [rows]; the rows are taken in order."""

    combine: str | None

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, inputs[0].shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        x, updates, *indices = inputs
        result = x.copy()
        if self.combine:
            getattr(np, self.combine).at(result, tuple(indices), updates)
        else:
            result[tuple(indices)] = updates
        return [result]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        x, updates, *indices = inputs
        add_copy(program, x, outputs[0])
        add_scatter(program, indices, updates, outputs[0], self.combine)


@dataclass(frozen=True)
class CumSum(Operator):
    """Along the second of three axes."""

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, inputs[0].shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return [x.cumsum(1, float64 if is_float(x.dtype) else x.dtype) for x in inputs]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        add_cumsum(program, inputs[0], outputs[0])


def cumsum(x: Array, axis: int) -> Array:
    axis = x.axis(axis)
    if x.size == 0:
        return x
    if x.dtype == bool_:  # whose sum is their "or"
        return cumsum(x.astype(int64), axis) != 0
    three = x.reshape(-1, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return Array(apply(CumSum(), three.value)[0]).reshape(x.shape)


def _checked(x: Array, indices: Sequence[Any]) -> list[Array]:
    """Indices for the leading axes, with one shape. Those that are constant are in range, and not negative."""
    arrays = [asarray(index) for index in indices]
    if len(arrays) > x.ndim or any(index.dtype.kind not in "iu" for index in arrays):
        raise ValueError(f"an array of shape {x.shape} takes up to {x.ndim} indices, all integers")
    shape = broadcast_shapes(*[index.shape for index in arrays])
    for axis, (index, size) in enumerate(zip(arrays, x.shape, strict=False)):
        if index.constant is not None and index.size:
            known = pinned(index.value).astype(int64)
            low, high = int(known.min()), int(known.max())
            if low < -size or high >= size:
                raise IndexError(f"index {low if low < -size else high} is out of range for an axis of size {size}")
            arrays[axis] = asarray(np.where(known < 0, known + int(size), known) if low < 0 else known)
    return [broadcast_to(index, shape) for index in arrays]


def _as_view(x: Array, indices: Sequence[Array]) -> IndexMap | None:
    """The same elements as `x[*indices]`, if the indices are constants that step evenly."""
    shape = indices[0].shape
    constants = [index.constant for index in indices if index.constant is not None and index.size]
    if len(constants) < len(indices):
        return None
    steps: list[Step | None] = [None] * len(shape)
    for source_axis, known in enumerate(map(unbroadcast, constants)):
        for axis in range(len(shape)):
            differences = np.diff(known, axis=axis)
            if differences.any():
                if steps[axis] or differences.min() != differences.max():
                    return None
                steps[axis] = Step(source_axis, int(differences.flat[0]))
    start = [int(known.flat[0]) for known in constants]
    rest = range(len(indices), x.ndim)
    return IndexMap.of((*shape, *x.shape[len(indices) :]), [*steps, *map(Step, rest)], [*start, *[0] * len(rest)])


def gather(x: Array, indices: Sequence[Any]) -> Array:
    """`x[*indices]`. Negative indices count from the end, and any that is out of range raises IndexError."""
    arrays = _checked(x, indices)
    if index := _as_view(x, arrays):
        return x.viewed(index)
    return Array(apply(Gather(), x.value, *[index.value for index in arrays])[0])


def take(x: Array, index: Any, axis: int) -> Array:
    axis, index = x.axis(axis), asarray(index)
    if index.constant is not None and not index.ndim:
        return x.along(axis, index.tolist())
    taken = gather(moveaxis(x, axis, 0), [index])
    new = list(range(index.ndim))
    return taken.transpose([*range(index.ndim, index.ndim + axis), *new, *range(index.ndim + axis, taken.ndim)])


def indices_along(index: Array, axis: int) -> list[Array]:
    """For `gather` and `scatter`: `index` along one axis, and each element's own position along the others."""
    own = [arange(size)[(..., *[None] * (index.ndim - 1 - each))] for each, size in enumerate(index.shape)]
    own[index.axis(axis)] = index
    return own


def scatter(x: Array, indices: Sequence[Any], updates: Array, combine: str | None = None) -> Array:
    """`x` after `x[*indices] = updates`, or with "add", "multiply", "minimum" or "maximum" of the old and the new."""
    arrays = _checked(x, indices)
    indexed, rest = x.shape[: len(arrays)], x.shape[len(arrays) :]
    updates = broadcast_to(updates.astype(x.dtype), arrays[0].shape + rest)
    if updates.size == 0:
        return x
    if not combine and (index := _as_view(x, arrays)):
        box = [1] * x.ndim
        for size, step in zip(index.shape, index.steps, strict=True):
            if step:
                box[step.axis] = size
        if back := index.inverse(tuple(box)):
            return update(x, index.start, updates.viewed(back))
    columns = math.prod(rest)
    inputs = [x.reshape(*indexed, columns), updates.reshape(-1, columns), *[index.reshape(-1) for index in arrays]]
    return Array(apply(Scatter(combine), *[each.value for each in inputs])[0]).reshape(x.shape)
