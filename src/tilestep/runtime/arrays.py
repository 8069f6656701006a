"""Arrays as they come: from whatever the caller has to a NumPy view that native code can address."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilestep.ir import types as t
from tilestep.runtime.threads import python_api

Array = np.ndarray[Any, Any]
_CANONICAL = {dtype: dtype for dtype in t.DTYPES}
_DL_CPU, _DL_UINT, _DL_BFLOAT = 1, 1, 4
_TYPE_CODE_AT = 20  # in a DLTensor: after its data pointer, device and rank


class OnGpu(ValueError):
    """An array is on a GPU. The calls that can run there catch this, so the others pay nothing for the choice."""


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (2, 13)  # CUDA's, or managed by it


def view_of(value: Any, name: str) -> Array:
    """`value` as an ndarray, sharing its memory if it has any."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
    if value.__dlpack_device__()[0] not in (_DL_CPU, 3):  # 3 is pinned host memory
        refusal = OnGpu if is_on_gpu(value) else ValueError
        raise refusal(f"{name} is on {getattr(value, 'device', 'another device')}; expected memory on the CPU")
    check_storage(value, name)
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if _is_lazy(value):
        value = value.clone()
    if str(getattr(value, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(_AsBits(value)).view(t.bfloat16)
    return np.from_dlpack(value)


def _is_lazy(value: Any) -> bool:
    """PyTorch negates lazily, and some of its gradients are zeros with no memory. DLPack has no word for either."""
    if not hasattr(value, "is_neg") or value.is_sparse or not value.numel():
        return False
    return value.is_neg() or value.data_ptr() == value.storage_offset() * value.itemsize


def check_storage(value: Any, name: str) -> None:
    """PyTorch lets a storage shrink under its views, and DLPack then hands out addresses that are not theirs."""
    if hasattr(value, "untyped_storage") and not value.is_sparse and value.numel():
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        needed, held = (value.storage_offset() + last + 1) * value.itemsize, value.untyped_storage().nbytes()
        if held < needed:
            raise ValueError(f"{name} needs {needed:,} bytes of its storage, which was resized to {held:,}")


class _AsBits:
    """NumPy refuses DLPack's bfloat16, so this exports the same memory as uint16."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.tensor.__dlpack__(**request)
        kind = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
        start = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(capsule, kind)
        code = ctypes.c_uint8.from_address(start + (32 if kind == b"dltensor_versioned" else 0) + _TYPE_CODE_AT)
        assert code.value == _DL_BFLOAT
        code.value = _DL_UINT
        return capsule


def addressable(array: Array) -> bool:
    """Whether it has the machine's byte order, and strides that are whole elements."""
    size = array.itemsize
    return array.dtype.isnative and not any([stride % size for stride in array.strides])


def as_array(value: Any, name: str) -> Array:
    """An array to read, of one of the language's types. It is copied only if it cannot be addressed."""
    array = view_of(value, name)
    dtype = _CANONICAL.get(array.dtype)
    if dtype is None and (dtype := _CANONICAL.get(array.dtype.newbyteorder("="))) is None:
        found = f"type {array.dtype}" if array.dtype != object else f"Python type {type(value).__name__}"
        raise TypeError(f"{name} has {found}; expected an array of bools, integers or floats")
    if not array.flags.c_contiguous or array.dtype is not dtype:
        # An unpickled dtype is equal to NumPy's own but not the same object, and plans compare addresses.
        return array.view(dtype) if addressable(array) else array.astype(dtype)
    return array


def as_target(value: Any, name: str) -> Array:
    """An array to write to. It shares the caller's memory."""
    if not isinstance(value, np.ndarray) and not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} is written to, so it must be an array, not a {type(value).__name__}")
    array = view_of(value, name)
    if _is_lazy(value):
        raise ValueError(f"{name} is written to, but its values are not those in its memory; pass {name}.clone()")
    if not array.flags.writeable:
        raise ValueError(f"{name} is written to, but it is read-only")
    return array


def aligned_empty(shape: t.Shape, dtype: t.DType) -> Array:
    """Starts on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def image(array: Array) -> tuple[Array, int]:
    """The bytes that an array spans, and where its first element is. What lies between its elements is left out."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8), 0
    low, high = byte_bounds(array)
    contents, first = np.zeros(high - low, np.uint8), array.ctypes.data - low
    np.ndarray(array.shape, array.dtype, contents, first, array.strides)[...] = array
    return contents, first
