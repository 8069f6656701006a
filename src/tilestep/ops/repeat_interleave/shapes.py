"""The shape rule, and the view that every schedule takes of an array: [outer, rows, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilestep.runtime.program import Buffer

_WORTH_STRIDES = 64  # bytes in a row; shorter ones are quicker to pack together first


def repeated_shape(shape: Sequence[int], axis: int | None, total: int) -> tuple[int, ...]:
    return (total,) if axis is None else (*shape[:axis], total, *shape[axis + 1 :])


def folded(shape: Sequence[int], axis: int | None) -> tuple[int, int, int]:
    """The sizes before, along and after the axis."""
    if axis is None:
        return 1, math.prod(shape), 1
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def row_strides(
    shape: Sequence[int], strides: Sequence[int], axis: int | None, itemsize: int
) -> tuple[int, int] | None:
    """The strides of [outer, rows], in bytes like those given; None unless that is a view, and each row is dense."""
    start, stop = (0, len(shape)) if axis is None else (axis, axis + 1)
    merged = []
    for part in (slice(start), slice(start, stop), slice(stop, None)):
        long = [(size, stride) for size, stride in zip(shape[part], strides[part], strict=True) if size > 1]
        if any(long[i - 1][1] != long[i][0] * long[i][1] for i in range(1, len(long))):
            return None
        merged.append(long[-1][1] if long else itemsize)
    return (merged[0], merged[1]) if merged[2] == itemsize else None


def reads_in_place(shape: Sequence[int], strides: Sequence[int], axis: int | None, unit: int, itemsize: int) -> bool:
    """Whether strided rows are worth repeating where they lie. `unit` is the stride of dense elements."""
    return folded(shape, axis)[2] * itemsize > _WORTH_STRIDES and row_strides(shape, strides, axis, unit) is not None


def as_rows(buffer: Buffer, axis: int | None) -> Buffer:
    shape = folded(buffer.shape, axis)
    if buffer.is_dense:
        return buffer.reshape(*shape)
    if (strides := row_strides(buffer.shape, buffer.strides, axis, 1)) is None:
        raise ValueError(f"x has strides {buffer.strides}; expected dense rows, evenly spaced")
    return buffer._replace(shape=shape, strides=(*strides, 1))
