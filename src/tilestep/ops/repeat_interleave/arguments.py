"""Checks the arguments that say how to repeat, and works out the output's size."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ops.repeat_interleave.counts import exact_sum
from tilestep.ops.repeat_interleave.shapes import folded, repeated_shape
from tilestep.runtime.arrays import Array, as_array, view_of
from tilestep.runtime.program import Buffer, Program

_MAX_SIZE = 1 << 59
_SUSPICIOUS_SIZE = 1 << 28  # from here on, the counts are checked before the output is allocated


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None


def _counts(repeats: Any, name: str) -> Array:
    counts = view_of(repeats, name)
    if not counts.size and isinstance(repeats, list | tuple):
        counts = counts.astype(np.int64)
    if counts.dtype.kind not in "iub":
        raise TypeError(f"{name} has type {counts.dtype}; expected integers of at most 64 bits")
    if counts.ndim > 1:
        raise ValueError(f"{name} has shape {counts.shape}; expected one axis at most")
    return as_array(np.ascontiguousarray(counts), name)


class Repeats:
    """The counts and the axis, for an input of `shape`. With no shape, the input is the counts' own indices."""

    def __init__(self, repeats: Any, shape: tuple[int, ...] | None, axis: Any, output_size: Any) -> None:
        self.name = name = "x" if shape is None else "repeats"
        self.count = int(repeats) if isinstance(repeats, int | np.integer) and shape is not None else None
        self.arrays = [] if self.count is not None else [_counts(repeats, name)]
        shape = self.arrays[0].shape if shape is None else shape
        self.axis = self.given_axis = None if axis is None else integer(axis, "axis")
        if self.axis is not None:
            rank = max(1, len(shape))
            if not -rank <= self.axis < rank:
                raise np.exceptions.AxisError(self.axis, len(shape))
            self.axis = self.axis % rank if shape else None
        self.outer, self.rows, self.inner = folded(shape, self.axis)
        if self.count is not None and self.count < 0:
            raise ValueError(f"repeats is {self.count}; expected a count of 0 or more")
        if self.arrays and self.arrays[0].size not in (1, self.rows):
            raise ValueError(f"repeats has {self.arrays[0].size} counts; expected 1, or {self.rows}: one for each row")

        self.vary = bool(self.arrays) and self.arrays[0].size != 1

        # A wrong total is found natively, and `explain` then says why; so this sum may wrap around.
        if output_size is not None:
            self.total = integer(output_size, "output_size")
        elif self.vary:
            self.total = int(np.add.reduce(self.arrays[0], dtype=np.int64))
        else:
            self.total = self.exact_total()
        size = self.total * max(1, self.outer) * max(1, self.inner)
        if not 0 <= size < _SUSPICIOUS_SIZE or not self.vary:
            self.explain()
        if size >= _MAX_SIZE:
            raise ValueError(f"{name} would give {size} elements, which no array can hold")
        self.shape = repeated_shape(shape, self.axis, self.total)

    def declare(self, program: Program) -> int | Buffer:
        """The counts as a schedule takes them."""
        if self.count is not None:
            return self.count if self.total else 0
        return program.input(self.name, self.arrays[0].shape, self.arrays[0].dtype)

    def exact_total(self) -> int:
        if self.count is not None:
            return self.count * self.rows
        return exact_sum(self.arrays[0], self.name) * (1 if self.vary else self.rows)

    def explain(self) -> None:
        """Raises the error that the counts deserve, if any."""
        total = self.exact_total()
        if total >= _MAX_SIZE:
            raise ValueError(f"{self.name} would give {total} rows, which no array can hold") from None
        if total != self.total:
            raise ValueError(f"output_size is {self.total}; expected {total}, the sum of the counts") from None


def index_type(counts: ts.DType, rows: int) -> ts.DType:
    """Of the result, when the counts are given alone."""
    return ts.int32 if counts == ts.int32 and rows <= 1 << 31 else ts.int64


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple([integer(size, "a size in shape") for size in (shape if np.iterable(shape) else [shape])])
    if min(sizes, default=0) < 0 or math.prod(sizes) >= _MAX_SIZE:
        raise ValueError(f"shape is {sizes}, which no array can have")
    return sizes
