"""Constants as kernels read them. The plans for different shapes share one copy."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

import tilestep.language as ts
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Buffer, Launch
from tilestep.runtime.sizes import is_symbol, is_zero

_copies: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def _fingerprint(array: Array) -> Hashable:
    return array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()


def interned(array: Array) -> Array:
    """An equal dense array that another plan holds, or else this one."""
    return _copies.setdefault(_fingerprint(array), array)


def share_constants(launches: Iterable[Launch]) -> None:
    """Replaces each dense constant of these launches by an equal one that another plan holds, if there is one."""
    for allocation in {arg.allocation for launch in launches for arg in launch.args if type(arg) is Buffer}:
        if (array := allocation.array) is not None and array.flags.c_contiguous:
            allocation.array = interned(array)


def contents(buffer: Buffer, whole: bool = False) -> Array | None:
    """A constant's elements. Unless `whole`, there is one position along each axis that it does not move along."""
    shape = tuple(
        [size if whole or not is_zero(stride) else 1 for size, stride in zip(buffer.shape, buffer.strides, strict=True)]
    )
    if buffer.allocation.kind != "constant" or any(map(is_symbol, (*shape, *buffer.strides, buffer.offset))):
        return None
    array = buffer.allocation.array
    assert array is not None
    return restrided(array, shape, [stride * array.itemsize for stride in buffer.strides], buffer.offset)


def regrouped(weights: Array, groups: Sequence[Sequence[int]]) -> Array:
    """With an axis for each group of axes. The others have one position."""
    used = [axis for group in groups for axis in group]
    ordered = weights.transpose(*used, *[axis for axis in range(weights.ndim) if axis not in used])
    return ordered.reshape([math.prod(weights.shape[axis] for axis in group) for group in groups])


def restrided(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """Another view of the same memory. The strides and the offset count bytes."""
    bits = array.view(np.uint16) if array.dtype == ts.bfloat16 else array  # the array interface has no bfloat16
    first = as_strided(bits, (2, 1), (offset, 0))[1]
    return as_strided(first, shape, strides).view(array.dtype)
