"""The rows that touch global memory. As much of a tile as one transfer can take goes at once; loops do the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilestep.backends.ascend.chips import Pipe
from tilestep.backends.ascend.code import Tensor, View, Window
from tilestep.backends.ascend.emit import Emitter, row_of
from tilestep.backends.ascend.scalars import Scalar, every, scalar
from tilestep.backends.ascend.tiles import some_rows
from tilestep.ir import types as t
from tilestep.ir.nodes import Access, Op, Value

_MOST_AXES = 5
_LONGEST_REACH = 1 << 31  # bytes; a transfer steps through memory in 32 bits


def is_written(e: Emitter, tensor: Tensor) -> bool:
    targets = [e.values[value] for value in e.function.written() if value.op is None]
    return tensor.home is None or any(map(tensor.overlaps, targets))


def tile_strides(e: Emitter, access: Access) -> list[int]:
    """The elements between neighbours along each axis of the tile."""
    pairs = list(zip(access.steps, e.values[access.tensor].strides, strict=True))
    return [sum(stride for step, stride in pairs if step == axis) for axis in range(len(access.shape))]


def starts(e: Emitter, access: Access, index: Sequence[Scalar]) -> list[Scalar]:
    """Where the tile's element `index` lies along each axis of the tensor."""
    return [
        e.element(start, index) + (0 if step is None else index[step])
        for start, step in zip(access.index, access.steps, strict=True)
    ]


def terms(tensor: Tensor, at: Sequence[Scalar]) -> tuple[tuple[Scalar, int], ...]:
    return tuple((index, n) for index, n in zip(at, tensor.strides, strict=True) if n and index.constant != 0)


def transfer(e: Emitter, name: str, target: Any, source: Any, pipe: Pipe) -> None:
    window = target if isinstance(target, Window) else source
    e.issue(name, target, source, pipe=pipe, guard=every(*[size > 0 for size in window.shape], e.unfailed))


def _stops_at_edge(extent: Value, start: Value, size: int) -> bool:
    """Whether `extent` is at most max(size - start, 0), as it is for a span with no count of its own."""
    if (op := extent.made_by("minimum")) is not None:
        return any(_stops_at_edge(value, start, size) for value in op.operands)
    op = extent.made_by("maximum")
    room = op.operands[0].made_by("subtract") if op and op.operands[1].constant == 0 else None
    return room is not None and room.operands[0].constant == size and room.operands[1] is start


def _check_bounds(e: Emitter, access: Access, at: Sequence[Scalar], looped: int) -> None:
    if not e.function.options.checked:
        return
    inside = []
    for first, start, step, size in zip(at, access.index, access.steps, e.values[access.tensor].shape, strict=True):
        inside.append(first >= 0)
        if step is None or not _stops_at_edge(access.valid[step], start, size):
            inside.append(
                first <= scalar(size) - (1 if step is None or step < looped else e.values[access.valid[step]])
            )
    holds = every(*inside)
    for extent in access.valid[looped:]:
        holds = holds | (e.values[extent] <= 0)
    e.check(holds)


def _looped_axes(e: Emitter, access: Access) -> int:
    """How many leading axes one transfer cannot cover."""
    shape, strides, itemsize = access.shape, tile_strides(e, access), access.tensor.dtype.itemsize
    first, reach, taken = len(shape), 0, 0
    for axis in reversed(range(len(shape))):
        size, last = shape[axis], axis == len(shape) - 1
        reach, taken = reach + size * strides[axis] * itemsize * (size > 1), taken + 1
        gathered = any(index.shape and index.shape[axis] > 1 for index in access.index)
        steps_well = size == 1 or (strides[axis] == 1 if last else strides[axis] >= shape[-1])
        if gathered or not steps_well or reach >= _LONGEST_REACH or taken > _MOST_AXES:
            break
        first = axis
        if not last and e.values[access.valid[axis]].constant != size:
            break  # a transfer packs its rows, so only its outermost axis may be cut short
    return first


def _move(e: Emitter, op: Op, tile: View | None, name: str) -> Any:
    """Loads into or stores from `tile`; a scalar has none."""
    access, looped = Access.of(op), _looped_axes(e, Access.of(op))
    tensor, valid, shape = e.values[access.tensor], [e.values[extent] for extent in access.valid], access.shape
    with e.each(valid[:looped]) as leading:
        index = [*leading, *[scalar(0)] * (len(shape) - looped)]
        at = starts(e, access, index)
        _check_bounds(e, access, at, looped)
        window = Window(tensor, terms(tensor, at))
        if tile is None or looped == len(shape):
            if access.stored is not None:
                return _write(e, name, window, e.element(access.stored, index))
            value = _read(e, window)
            return value if tile is None else e.put(tile, value, row_of(index, shape), index[-1])
        sizes, strides = valid[looped:], [*tile_strides(e, access)[looped:-1], 1]
        strides = [n if size > 1 else shape[-1] for n, size in zip(strides[:-1], shape[looped:], strict=False)] + [1]
        window = window._replace(shape=(scalar(1), *sizes)[-max(2, len(sizes)) :])
        window = window._replace(strides=(shape[-1], *strides)[-len(window.shape) :])
        part = some_rows(tile, row_of(index, shape), math.prod(shape[looped:-1]))
        part = part.valid(math.prod(sizes[:-1], start=scalar(1)), sizes[-1])
        if access.stored is None:
            return transfer(e, name, part, window, Pipe.MTE2)
        return transfer(e, name, window, part, Pipe.MTE3)


def _read(e: Emitter, window: Window) -> Scalar:
    """The scalar unit's cache does not see this launch's stores, so what they may touch comes by way of a tile."""
    dtype = window.tensor.dtype
    if not is_written(e, window.tensor):
        return e.issue("read", e.variable(dtype), window, pipe=None, guard=e.unfailed)
    cell = e.new(dtype, (1,))
    transfer(e, "TLOAD", cell, window, Pipe.MTE2)
    return e.get(cell, dtype)


def _write(e: Emitter, name: str, window: Window, value: Scalar) -> None:
    """By way of a tile: the scalar unit writes whole cache lines, over what other cores put there."""
    cell = e.new(value.dtype, (1,))
    e.put(cell, value)
    transfer(e, name, window, cell, Pipe.MTE3)


def _load(e: Emitter, op: Op) -> Any:
    tile = e.new(op.result.dtype, op.result.shape) if op.result.shape else None
    value = _move(e, op, tile, "TLOAD")
    return value if tile is None else tile


def _accumulator_for(e: Emitter, value: Value, valid: tuple[Value, ...]) -> View | None:
    """The accumulator that equals `value` within `valid`, if there is one."""
    if (found := e.sums.get(value)) is not None:
        return found.view if found.extents in (None, valid) else None
    if (op := value.made_by("fill")) is not None and op.operands[2:] == valid:
        return _accumulator_for(e, op.operands[0], valid)
    if (op := value.made_by("add")) is not None and is_zeros(op.operands[0]) and op.operands[1].shape == value.shape:
        return _accumulator_for(e, op.operands[1], valid)
    return None


def is_zeros(value: Value) -> bool:
    op = value.made_by("broadcast")
    return op is not None and op.operands[0].constant == 0


def _store(e: Emitter, op: Op) -> None:
    access = Access.of(op)
    assert access.stored is not None
    total = _accumulator_for(e, access.stored, access.valid)
    if total is None or op.name != "store" or _looped_axes(e, access):
        _move(e, op, e.values[access.stored] if access.shape else None, "TSTORE")
        return
    tensor, valid = e.values[access.tensor], tuple(e.values[extent] for extent in access.valid)
    at = [e.values[start] for start in access.index]
    _check_bounds(e, access, at, 0)
    strides = max(tile_strides(e, access)[0], access.shape[1]), 1
    transfer(e, "TSTORE", Window(tensor, terms(tensor, at), valid, strides), total.valid(*valid), Pipe.FIX)


def _scatter_add(e: Emitter, op: Op) -> None:
    access = Access.of(op)
    if access.tensor.dtype not in (t.float32, t.int32):
        raise e.refusal(f"atomic addition of {access.tensor.dtype}, only of float32 and int32")
    _move(e, op, e.values[op.operands[-1]] if access.shape else None, "TSTORE_ADD")


LOWERINGS = {
    "load": _load,
    "gather": _load,
    "store": _store,
    "scatter": _store,
    "scatter_add": _scatter_add,
    "scratch": lambda e, op: e.private("scratch", op.result.dtype, op.result.shape),
}
