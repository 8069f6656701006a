"""Element types, which are NumPy's, and the two kinds of IR value: tiles and tensors."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilestep.ir.source import KernelError

DType = np.dtype[Any]
Shape = tuple[int, ...]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
DTYPES = (bool_, *INTEGERS, *FLOATS)
_CANONICAL = {dtype: dtype for dtype in DTYPES}
NAMES = {dtype: dtype.name for dtype in DTYPES}  # `dtype.name` itself takes microseconds

MAX_TILE_ELEMENTS = 1 << 24


def as_dtype(spec: Any) -> DType:
    try:
        return _CANONICAL[np.dtype(spec)]
    except (TypeError, KeyError):
        raise KernelError(f"{spec} is not an element type; there are {', '.join(NAMES.values())}") from None


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV"  # NumPy files bfloat16 under "V"


def arithmetic_type(dtype: DType) -> DType:
    """The type that sums and products of `dtype` are computed in: the 16-bit floats are for storage only."""
    return float32 if dtype.itemsize == 2 and is_float(dtype) else dtype


class TileType(NamedTuple):
    """A value of static shape. A scalar is a tile of shape ()."""

    dtype: DType
    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return NAMES[self.dtype] + (str(list(self.shape)) if self.shape else "")


class TensorType(NamedTuple):
    """A strided view of memory. Strides count elements; None stands for a number known only at run time."""

    dtype: DType
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    def __str__(self) -> str:
        shape, strides = (str(list(part)).replace("None", "?") for part in (self.shape, self.strides))
        return f"tensor<{NAMES[self.dtype]}{shape}, strides {strides}>"


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
