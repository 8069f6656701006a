"""Checks of what callers feed, as strict as ONNX Runtime's."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnxruntime import OrtValue
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tilestep.onnx.graph import shape_of
from tilestep.runtime.arrays import Array, as_array

Values = dict[str, Any]


class InvalidInput(InvalidArgument, ValueError):
    """Code that catches ONNX Runtime's error catches this too."""


def conformed(value: Any, name: str, declared: onnx.TypeProto | None) -> Array:
    """`value` as an array, which must have the type and the fixed sizes that are `declared`, if any are."""
    if isinstance(value, OrtValue):
        value = value.numpy()
    if declared is None:
        return as_array(value, name)
    dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type), shape_of(declared)
    array = as_array(np.array(value, dtype) if isinstance(value, list) else value, name)
    if array.dtype != dtype:
        raise InvalidInput(f"input {name!r} has type {array.dtype}; expected {dtype}")
    if shape and (len(shape) != array.ndim or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True))):
        expected = ", ".join("any" if n is None else str(n) for n in shape)
        raise InvalidInput(f"input {name!r} has shape {array.shape}; expected ({expected})")
    return array
