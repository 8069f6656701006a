"""Constants as kernels read them. The plans for different shapes share one copy."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

import tilestep.language as ts
from tilestep.runtime.arrays import Array, aligned_empty
from tilestep.runtime.program import Buffer
from tilestep.runtime.sizes import is_symbol

_copies: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def fingerprint(array: Array) -> Hashable:
    return (
        array.dtype,
        array.shape,
        hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest(),
    )


def shared_copy(array: Array) -> Array:
    """Dense and aligned."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return _copies.setdefault(fingerprint(copy), copy)


def contents(buffer: Buffer) -> Any:
    """The array that a buffer stands for, with one position along each axis that it does not move along; or None."""
    shape = tuple(
        [size if is_symbol(stride) or stride else 1 for size, stride in zip(buffer.shape, buffer.strides, strict=True)]
    )
    if buffer.allocation.kind != "constant" or any(map(is_symbol, (*shape, *buffer.strides, buffer.offset))):
        return None
    array = buffer.allocation.array
    assert array is not None
    return restrided(array, shape, [stride * array.itemsize for stride in buffer.strides], buffer.offset)


def restrided(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """Another view of the same memory. The strides and the offset count bytes."""
    bits = array.view(np.uint16) if array.dtype == ts.bfloat16 else array  # the array interface has no bfloat16
    first = as_strided(bits, (2, 1), (offset, 0))[1]
    return as_strided(first, shape, strides).view(array.dtype)
