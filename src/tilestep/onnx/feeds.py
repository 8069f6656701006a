"""What a model declares of its inputs, and checks of a feed that are as strict as ONNX Runtime's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnxruntime import OrtValue

from tilestep.ir.types import DType
from tilestep.onnx.errors import InvalidInput
from tilestep.runtime.arrays import Array

Feed = Mapping[str, Any]


class Declared(NamedTuple):
    dtype: DType | None  # None unless it is known to be a tensor
    shape: tuple[int | str | None, ...] | None  # a free size is its name, or None if it has none
    optional: bool = False


def conformed(feed: Feed, inputs: Mapping[str, Declared], overridable: Mapping[str, Declared]) -> dict[str, Any]:
    """The feed in the model's order, with its tensors as dense arrays. ONNX Runtime skips a value of None."""
    feed = {name: value for name, value in feed.items() if value is not None}
    if missing := [name for name, declared in inputs.items() if name not in feed and not declared.optional]:
        raise InvalidInput(f"the feed lacks the inputs {missing}")
    if unknown := [name for name in feed if name not in inputs and name not in overridable]:
        raise InvalidInput(f"there is no input {unknown[0]!r}; the model takes {list(inputs)}")
    given = inputs if len(feed) == len(inputs) and not overridable else {**inputs, **overridable}
    return {name: _conformed(feed[name], name, declared) for name, declared in given.items() if name in feed}


def _conformed(value: Any, name: str, declared: Declared) -> Any:
    dtype, shape, _ = declared
    if dtype is None or dtype.kind == "O":
        return value
    if isinstance(value, OrtValue):
        value = value.numpy()
    elif isinstance(value, list):
        value = np.array(value, dtype)
    array: Array = np.asarray(value, order="C")
    if array.dtype.newbyteorder("=") != dtype:
        raise InvalidInput(f"input {name!r} has type {array.dtype}; expected {dtype}")
    # ONNX Runtime takes a shape with no axes for one that is not known.
    if shape and (
        len(shape) != array.ndim or any(type(n) is int and n != m for n, m in zip(shape, array.shape, strict=True))
    ):
        expected = ", ".join(str(size) if type(size) is int else "any" for size in shape)
        raise InvalidInput(f"input {name!r} has shape {array.shape}; expected ({expected})")
    return array.astype(dtype, copy=False)
