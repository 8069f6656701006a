"""Tensors: a kernel's view of memory. Indexing one loads a tile, and assigning to it stores one."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from tilestep.ir import types as t
from tilestep.ir.nodes import Value
from tilestep.ir.source import KernelError
from tilestep.ir.table import broadcast_shapes
from tilestep.language.tile import (
    Extents,
    Tile,
    as_shape,
    as_tile,
    clamped,
    common_extents,
    expand_ellipsis,
    extent_values,
    fitted,
    narrowest,
    with_rank,
)
from tilestep.language.trace import emit

MAX_SCRATCH_BYTES = 1 << 31


@dataclass(frozen=True, eq=False)
class Span:
    start: int | Tile
    size: int
    valid: int | Tile | None


def span(start: Any, size: int, valid: Any = None) -> Span:
    """Indexes `size` consecutive elements from `start`.

    The span stops at the tensor's edge. With `valid`, exactly the first `valid` elements are touched instead (no more
    than `size`), and those must lie inside the tensor.
    """
    start, valid = (Tile(x.value) if isinstance(x, Tile) else x for x in (start, valid))  # a ts.var may change later
    return Span(start, as_shape(size)[0], valid)


class NeedsStaticExtent(BaseException):
    """Asks for the kernel to be traced again, specialised on this extent. It must pass the author's `except`."""

    def __init__(self, tensor: Value, axis: int) -> None:
        self.tensor, self.axis = tensor, axis


class _Reach(NamedTuple):
    index: list[Value]  # type: ignore[assignment]
    steps: tuple[int | None, ...]
    shape: t.Shape
    extents: Extents

    @property
    def scattered(self) -> bool:
        return any(index.shape for index in self.index)


class Tensor:
    """A strided array in memory: an argument of the kernel, or scratch."""

    def __init__(self, value: Value, prefix: tuple[Tile, ...] = ()) -> None:
        self.value = value
        self._prefix = prefix

    @property
    def dtype(self) -> t.DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.value.shape) - len(self._prefix)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Run-time scalars, or Python ints along the axes that the kernel is specialised on."""
        return tuple(self._extent(axis) for axis in range(len(self._prefix), len(self.value.shape)))

    def static_size(self, axis: int) -> int:
        """The size along `axis` as a Python int. The kernel is compiled anew for each such size."""
        if not -self.ndim <= axis < self.ndim:
            raise KernelError(f"axis {axis} is out of range for a tensor with {self.ndim} axes")
        axis = len(self._prefix) + axis % self.ndim
        if self.value.shape[axis] is None:
            raise NeedsStaticExtent(self.value, axis)
        return self.value.shape[axis]

    def at(self, *index: Any) -> Tensor:
        """The part of the tensor at these leading scalar indices. Nothing is loaded."""
        expand_ellipsis(index, self.ndim)
        fixed = [self._position(item, len(self._prefix) + axis) for axis, item in enumerate(index)]
        if any(position.shape for position in fixed):
            raise KernelError(".at takes scalar indices")
        return Tensor(self.value, (*self._prefix, *(Tile(position.value) for position in fixed)))

    def __repr__(self) -> str:
        return f"Tensor({self.value.type})"

    def __iter__(self) -> Any:
        raise KernelError("a tensor cannot be iterated over; loop with ts.range and index it")

    def __getitem__(self, key: Any) -> Tile:
        reach = self.reach(key)
        return Tile(self._access("gather" if reach.scattered else "load", reach, reach.extents), reach.extents)

    def __setitem__(self, key: Any, value: Any) -> None:
        reach = self.reach(key)
        self._write("scatter" if reach.scattered else "store", reach, value)

    def add_at(self, key: Any, value: Any) -> None:
        """Adds `value` at `key` like `numpy.add.at`: repeated indices all count, those of other workers too."""
        if self.dtype == t.bool_ or self.dtype in t.HALVES:
            raise KernelError(f"add_at is not defined for {self.dtype}")
        self._write("scatter_add", self.reach(key), value)

    def prefetch(self, key: Any) -> None:
        """A hint that these elements are needed after the next products, during which a CPU then fetches them.

        It is ignored unless the last axis is dense. Nothing is read, so they may be out of bounds.
        """
        reach = self.reach(key)
        if not reach.scattered:
            self._access("prefetch", reach, reach.extents)

    def _write(self, name: str, reach: _Reach, value: Any) -> None:
        tile = fitted(value, self.dtype, reach.shape)
        self._access(name, reach, tuple(map(narrowest, reach.extents, tile.extents)), tile.value)

    def _access(self, name: str, reach: _Reach, extents: Extents, *stored: Value) -> Any:
        valid = extent_values(extents, reach.shape)
        return emit(name, self.value, *reach.index, *valid, *stored, steps=reach.steps, shape=reach.shape)

    def reach(self, key: Any) -> _Reach:
        """The elements that `key` selects. Index tiles broadcast together, and their axes go where the first stands."""
        items = [*self._prefix, *expand_ellipsis(key, self.ndim)]
        gathers = [item for item in items if isinstance(item, Tile) and item.shape]
        together = broadcast_shapes(*(tile.shape for tile in gathers))
        gathered_at = None
        index: list[Tile] = []
        steps: list[int | None] = []
        shape: list[int] = []
        extents: list[Value | None] = []
        for item in items:
            axis = len(index)
            if item is None:
                shape.append(1)
                extents.append(None)
                continue
            if isinstance(item, slice):
                item = self._sliced(item, axis)
            if isinstance(item, Span):
                start = self._integer(item.start)
                if start.shape:
                    raise KernelError("a span starts at a scalar")
                index.append(start)
                steps.append(len(shape))
                shape.append(item.size)
                first = item.start if type(item.start) is int else start
                extents.append(clamped(self._extent(axis) - first if item.valid is None else item.valid, item.size))
                continue
            index.append(self._position(item, axis))
            steps.append(None)
            if index[-1].shape and gathered_at is None:
                gathered_at = len(shape)
                shape += together
                extents += common_extents([with_rank(tile, len(together)) for tile in gathers], together)
        after = len(shape) - (gathered_at or 0) - len(together)
        placed = [with_rank(i.reshape(i.shape + (1,) * after), len(shape)) if i.shape else i for i in index]
        return _Reach([i.value for i in placed], tuple(steps), tuple(shape), tuple(extents))

    def _sliced(self, item: slice, axis: int) -> Span:
        if any(isinstance(part, Tile) for part in (item.start, item.stop)) or item.step not in (None, 1):
            raise KernelError("a slice takes Python ints and no step; use ts.span(start, size), or an index tile")
        start = operator.index(item.start or 0)
        if start >= 0 and item.stop is not None and item.stop >= 0:
            return span(start, item.stop - start) if item.stop > start else span(start, 1, 0)
        chosen = range(self.static_size(axis - len(self._prefix)))[item]
        return span(chosen.start, max(1, len(chosen)), len(chosen))

    def _position(self, item: Any, axis: int) -> Tile:
        return self._integer(self._extent(axis) + int(item) if isinstance(item, Integral) and item < 0 else item)

    def _integer(self, item: Any) -> Tile:
        tile = as_tile(item)
        if tile.dtype.kind not in "iu":
            raise KernelError(f"an index must be an integer, not {tile.dtype}")
        return as_tile(tile, t.int64)

    def _extent(self, axis: int) -> Any:
        size = self.value.shape[axis]
        return Tile(emit("extent", self.value, axis=axis), weak=True) if size is None else size


def scratch(shape: Any, dtype: Any = t.float32) -> Tensor:
    """Memory private to this worker. It starts unwritten, and lasts to the end of the enclosing loop pass or branch."""
    type = t.TileType(t.as_dtype(dtype), as_shape(shape))
    if type.size * type.dtype.itemsize > MAX_SCRATCH_BYTES:
        raise KernelError(f"a scratch tensor takes {MAX_SCRATCH_BYTES:,} bytes at most, and {type} needs more")
    return Tensor(emit("scratch", shape=type.shape, dtype=type.dtype))
