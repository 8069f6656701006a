"""What `repeat_interleave` and its gradient mean, in plain NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilestep.runtime.arrays import Array


def _sources(repeats: Any, rows: int) -> Array:
    """For each row of the output, the row of the input that it is a copy of."""
    ends = np.cumsum(np.broadcast_to(repeats, rows), dtype=np.int64)
    return np.searchsorted(ends, np.arange(ends[-1] if rows else 0), side="right")


def repeat_interleave(x: Array, repeats: Any = None, axis: int | None = None) -> Array:
    if repeats is None:
        return _sources(x, x.size)
    return np.take(x, _sources(repeats, x.size if axis is None else x.shape[axis]), axis)


def repeat_interleave_gradient(grad: Array, repeats: Any, shape: tuple[int, ...], axis: int | None = None) -> Array:
    """In float64, or complex128."""
    result = np.zeros(shape, np.complex128 if grad.dtype.kind == "c" else np.float64)
    rows = result.reshape(-1) if axis is None else np.moveaxis(result, axis, 0)
    np.add.at(rows, _sources(repeats, len(rows)), np.moveaxis(grad, axis or 0, 0).astype(result.dtype))
    return result
