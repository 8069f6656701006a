"""Operators that compute. The compiler fuses them, so they have references but no launches of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.graph.formulas import formula
from tilestep.graph.index_map import IndexMap, Step, splitting
from tilestep.graph.nodes import NDArray, Operator, Value, apply, unbroadcast
from tilestep.graph.views import Reshape, reshape, unviewed, view
from tilestep.ir.types import Shape, TileType, arithmetic_type, int32, int64, is_float
from tilestep.language import Tile
from tilestep.ops.dense.nest import identity


@dataclass(frozen=True)
class Map(Operator):
    """`function(*elements, *options)` at each position of inputs that have one shape."""

    function: Callable[..., Tile]
    options: tuple[Any, ...] = ()
    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(formula(self.function, tuple([x.dtype for x in inputs]), self.options).dtype, inputs[0].shape)]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        dtypes = tuple([int64 if x.dtype == object else x.dtype for x in inputs])
        # What is broadcast is computed once, so that a large fill stays as small as its value.
        distinct = formula(self.function, dtypes, self.options)(*map(unbroadcast, inputs))
        return [np.broadcast_to(distinct, inputs[0].shape)]


@dataclass(frozen=True)
class Iota(Operator):
    size: int

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(int64, (self.size,))]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return [np.arange(self.size)]


@dataclass(frozen=True)
class Reduce(Operator):
    """Along the last `count` axes."""

    combine: str  # "add", "multiply", "minimum" or "maximum"
    count: int
    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return [TileType(inputs[0].dtype, inputs[0].shape[: -self.count])]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        (x,), axes = inputs, tuple(range(-self.count, 0))
        if x.dtype == object:
            return [getattr(np, self.combine).reduce(x.reshape(*x.shape[: -self.count], -1), -1)]
        wide = np.dtype(np.float64) if is_float(x.dtype) else x.dtype
        return [getattr(np, self.combine).reduce(x, axes, wide, initial=identity(self.combine, wide))]


@dataclass(frozen=True)
class Product(Operator):
    """`(a * b).sum` along the last `count` axes. Each input is broadcast along some axes of the other.

    16-bit floats give float32, and narrower integers than int32 give that.
    """

    count: int

    def types(self, *inputs: Value) -> Sequence[TileType]:
        dtype = inputs[0].dtype
        dtype = arithmetic_type(dtype) if is_float(dtype) or dtype.itemsize > 2 else int32
        return [TileType(dtype, inputs[0].shape[: -self.count])]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        shape, wide = inputs[0].shape, np.float64 if is_float(inputs[0].dtype) else np.int64
        operands: list[Any] = []
        for x in inputs:
            axes = [axis for axis, stride in enumerate(x.strides) if stride]
            operands += [x[(*[slice(None) if stride else 0 for stride in x.strides], ...)].astype(wide), axes]
        for axis, size in enumerate(shape):
            if not any(x.strides[axis] for x in inputs):
                operands += [np.ones(size, wide), [axis]]
        return [np.einsum(*operands, list(range(len(shape) - self.count)), optimize=True)]

    def multiply_adds(self, *inputs: Value) -> int:
        return inputs[0].size


@dataclass(frozen=True)
class Gather(Operator):
    """`x[*indices]`, for indices of one shape. Negative ones count from the end."""

    takes_symbols = True

    def types(self, *inputs: Value) -> Sequence[TileType]:
        x, *indices = inputs
        return [TileType(x.dtype, indices[0].shape + x.shape[len(indices) :])]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        x, *indices = inputs
        return [x[tuple([index.astype(int64) for index in indices])]]


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size is result[axis] or size == 1:
                continue
            if result[axis] != 1 and result[axis] != size:
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
            if result[axis] == 1 or type(size) is int:
                result[axis] = size
    return tuple(result)


def broadcast(x: Value, shape: Shape) -> Value:
    new = len(shape) - len(x.shape)
    if new < 0 or any(n != 1 and n != size for n, size in zip(x.shape, shape[new:], strict=True)):
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}")
    steps = [None] * new + [None if size == 1 else Step(axis) for axis, size in enumerate(x.shape)]
    return view(x, IndexMap(shape, tuple(steps), (0,) * len(x.shape)))


def mapped(operator: Map, *operands: Value) -> Value:
    shape = broadcast_shapes(*[x.shape for x in operands])
    # A reshape that merges axes would stand between a kernel and the elementwise work after it, so it goes last.
    for x in operands:
        source = x.inputs[0] if isinstance(x.operator, Reshape) and _has_shape(x, shape) else None
        if source and (split := splitting(shape, source.shape)) and _is_computed(source):
            parts = [source if other is x else _split(other, shape, split) for other in operands]
            return reshape(apply(operator, *parts)[0], shape)
    return apply(operator, *[x if _has_shape(x, shape) else broadcast(x, shape) for x in operands])[0]


def _has_shape(x: Value, shape: Shape) -> bool:
    """Tuples compare their items before their lengths, which would leave guards on sizes that are unrelated."""
    return len(x.shape) == len(shape) and x.shape == shape


def _is_computed(x: Value) -> bool:
    return isinstance(unviewed(x)[0].operator, Map | Reduce | Product)


def _split(x: Value, shape: Shape, split: IndexMap) -> Value:
    return reshape(x, split.shape) if math.prod(shape) == x.size else view(broadcast(x, shape), split)
