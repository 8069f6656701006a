"""The nodes that exporters put around recurrent ones, which only rearrange values or compute shapes.

They run while a plan is made. A value is then an array if it is known already, as constants and shapes are, or else a
buffer of the program, and most moves of a buffer are views that cost nothing when the plan runs. An array of sizes
holds Python objects, as a length among them may be a symbol.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from onnx import TensorProto

from tilestep.ir.types import DType, Shape, dense_strides
from tilestep.onnx.graph import Node, Scope
from tilestep.ops.copying import add_copy
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Allocation, Buffer, Program

Value = Any  # an Array or a Buffer
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64)


def settled(value: Value) -> Value:
    """With sizes as the int64 that ONNX gives them."""
    return value.astype(np.int64) if value.dtype == object else value


class Memory:
    """Gives values their buffers: the one in `homes`, or else a temporary. A `dry` one adds no launches."""

    def __init__(self, program: Program, homes: dict[str, Buffer], dry: bool) -> None:
        self.program, self.homes, self.dry = program, homes, dry
        self.allocated: dict[Allocation, tuple[str, Buffer]] = {}

    def allocate(self, name: str, shape: Shape, dtype: DType) -> Buffer:
        buffer = self.homes.get(name) or self.program.temporary(shape, dtype)
        self.allocated[buffer.allocation] = name, buffer
        return buffer

    def buffer(self, value: Value) -> Buffer:
        return value if isinstance(value, Buffer) else self.program.constant(settled(value))

    def copy(self, source: Value, target: Buffer) -> None:
        source = self.buffer(source)
        if self.dry or not target.size or _spread(source) == _spread(target):
            return
        source, target = _spread(source), _spread(target)
        if len(target.shape) <= 3:
            add_copy(self.program, source, target)
            return
        axis = target.shape.index(min(target.shape))
        for index in range(target.shape[axis]):
            self.copy(*(buffer.view(*[slice(None)] * axis, index) for buffer in (source, target)))


def _spread(buffer: Buffer) -> Buffer:
    """Without its axes of size 1."""
    return buffer.view(*(0 if size == 1 else slice(None) for size in buffer.shape))


def viewed_as(buffer: Buffer, shape: Shape) -> Buffer | None:
    """A reshaped view, if the strides allow one."""
    if not buffer.size:
        return buffer._replace(shape=shape, strides=dense_strides(shape))
    spread, strides = _spread(buffer), []
    axes, left, stride = list(zip(spread.shape, spread.strides, strict=True)), 1, 1
    for size in reversed(shape):
        while left % size:
            outer_size, outer_stride = axes.pop()
            if left == 1:
                stride = outer_stride
            elif outer_stride != left * stride:
                return None
            left *= outer_size
        strides.append(stride)
        left, stride = left // size, stride * size
    return buffer._replace(shape=shape, strides=tuple(reversed(strides)))


class Move:
    """One node. A method for each operator takes its inputs and attributes, by the names that ONNX gives them."""

    def __init__(self, node: Node, scope: Scope) -> None:
        self.output, self.op, self.attributes = node.outputs[0], node.op, node.attributes
        formal = [entry.name for entry in onnx.defs.get_schema(node.op, scope.opset).inputs]
        count = len(node.inputs) if node.op in ("Concat", "Mul") else 1
        self.data = node.inputs[:count]
        self.parameters = {key: name for key, name in zip(formal[count:], node.inputs[count:], strict=False) if name}

    def __call__(self, memory: Memory, values: dict[str, Value]) -> None:
        parameters = {key: values[name].tolist() for key, name in self.parameters.items()}
        place = _Place(memory, self.output)
        result = _MOVES[self.op](place, *(values[name] for name in self.data), **self.attributes, **parameters)
        values[self.output] = (
            result if isinstance(result, Buffer) else np.asarray(result, getattr(result, "dtype", object))
        )


class _Place:
    """Where a result goes if it cannot be a view."""

    def __init__(self, memory: Memory, name: str) -> None:
        self.memory, self.name = memory, name

    def reshaped(self, data: Value, shape: Sequence[int]) -> Value:
        if not isinstance(data, Buffer):
            return data.reshape(shape)
        rest = -math.prod(shape)
        resolved = tuple(data.size // rest if n == -1 and rest > 0 else n for n in shape)
        if sum(n < 0 for n in shape) > 1 or min(resolved, default=0) < 0 or math.prod(resolved) != data.size:
            raise ValueError(f"cannot reshape a value of shape {data.shape} into {tuple(shape)}")
        shape = resolved
        if view := viewed_as(data, shape):
            return view
        target = self.memory.allocate(self.name, data.shape, data.dtype)
        if not target.is_dense:
            target = self.memory.program.temporary(data.shape, data.dtype)
        self.memory.copy(data, target)
        return target.reshape(*shape)


def _indexed(data: Value, key: Sequence[int | slice]) -> Value:
    return data.view(*key) if isinstance(data, Buffer) else data[tuple(key)]


def _transpose(place: _Place, data: Value, perm: Sequence[int] | None = None) -> Value:
    rank = len(data.shape)
    if perm is not None and sorted(perm) != list(range(rank)):
        raise ValueError(f"perm is {perm}, for a value of shape {data.shape}")
    return data.transpose(*(range(rank)[::-1] if perm is None else perm))


def _reshape(place: _Place, data: Value, shape: Sequence[int], allowzero: int = 0) -> Value:
    return place.reshaped(data, [n if n or allowzero else data.shape[axis] for axis, n in enumerate(shape)])


def _squeeze(place: _Place, data: Value, axes: Sequence[int] = ()) -> Value:
    ones = [axis for axis, n in enumerate(data.shape) if n == 1]
    dropped = normalize_axis_tuple(axes, len(data.shape)) or ones
    if not set(dropped) <= set(ones):
        raise ValueError(f"axes is {axes}, for a value of shape {data.shape}; expected axes of size 1")
    return place.reshaped(data, [n for axis, n in enumerate(data.shape) if axis not in dropped])


def _unsqueeze(place: _Place, data: Value, axes: Sequence[int]) -> Value:
    shape = list(data.shape)
    for axis in sorted(normalize_axis_tuple(axes, len(shape) + np.size(axes))):
        shape.insert(axis, 1)
    return place.reshaped(data, shape)


def _slice(
    place: _Place,
    data: Value,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Value:
    key = [slice(None)] * len(data.shape)
    chosen = normalize_axis_tuple(range(len(starts)) if axes is None else axes, len(key))
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts), strict=True):
        size = max(data.shape[axis], 1)
        # A start before the first element is moved to it. ONNX Runtime reads the largest integers as "to the end".
        stop = None if end in (2**31 - 1, 2**63 - 1) else end
        key[axis] = slice(max(start, -size), stop, min(max(step, -size), size))
    return _indexed(data, key)


def _gather(place: _Place, data: Value, indices: Any, axis: int = 0) -> Value:
    if not isinstance(data, Buffer):
        return np.take(data, np.array(indices, np.int64), axis)
    return data.view(*[slice(None)] * normalize_axis_index(axis, len(data.shape)), indices)


def _concat(place: _Place, *parts: Value, axis: int = 1) -> Value:
    if not any(isinstance(part, Buffer) for part in parts):
        return np.concatenate(parts, axis)
    if len(parts) == 1:
        return parts[0]
    parts = tuple(settled(part) for part in parts if math.prod(part.shape) or len(part.shape) > 1) or parts
    axis = normalize_axis_index(axis, len(parts[0].shape))
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any(part.dtype != parts[0].dtype or part.shape != (*before, part.shape[axis], *after) for part in parts):
        raise ValueError(f"values of shapes {[part.shape for part in parts]} cannot be joined along axis {axis}")
    whole = place.memory.allocate(place.name, (*before, sum(p.shape[axis] for p in parts), *after), parts[0].dtype)
    first = 0
    for part in parts:
        place.memory.copy(part, whole.view(*[slice(None)] * axis, slice(first, first := first + part.shape[axis])))
    return whole


def _constant_of_shape(place: _Place, shape: Array, value: TensorProto | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else onnx.numpy_helper.to_array(value).reshape(()), shape)


def _cast(place: _Place, data: Array, to: int, **float8_only: Any) -> Array:
    if data.dtype == object and to == TensorProto.INT64:
        return data
    return settled(data).astype(onnx.helper.tensor_dtype_to_np_dtype(to))


_MOVES: dict[str, Callable[..., Value]] = {
    "Identity": lambda place, data: data,
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Gather": _gather,
    "Concat": _concat,
    "Shape": lambda place, data, start=0, end=None: np.array(data.shape[start:end], object),
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda place, data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, shape)),
    "Cast": _cast,
    "Mul": lambda place, a, b: a * b,
}
_OF_KNOWN_VALUES_ONLY = ("ConstantOfShape", "Expand", "Cast", "Mul")


def find_moves(scope: Scope) -> tuple[dict[Node, Move], set[str]]:
    """The nodes of one graph that can run while a plan is made, and the values that are known by then."""
    moves, known = {}, set(scope.constants)
    for node in scope.nodes:
        if node.op not in _MOVES or scope.opset < 7 or scope.is_constant(node):
            continue
        if not all(scope.element_type(name) in (*_PLAIN_TYPES, TensorProto.BFLOAT16) for name in node.reads):
            continue
        move = Move(node, scope)
        if node.op == "Shape" or known.issuperset(node.reads):
            if node.op in ("Cast", "ConstantOfShape") and scope.element_type(move.output) not in _PLAIN_TYPES:
                continue
            known.add(move.output)
        elif (
            node.op in _OF_KNOWN_VALUES_ONLY
            or not known.issuperset(move.parameters.values())
            or (node.op == "Gather" and scope.shape(node.inputs[1]) != [])
        ):
            continue
        moves[node] = move
    return moves, known
