"""Loads and stores. Triton spreads a tile over the block's threads, and does not order their accesses to memory."""

from __future__ import annotations

import math

from tilestep.backends.cuda.elementwise import Lowering, converted
from tilestep.backends.cuda.emit import Emitter, both, in_memory, padded, spelled
from tilestep.backends.cuda.tiles import reduced
from tilestep.ir import types as t
from tilestep.ir.nodes import READS, WRITES, Access, Op, Value
from tilestep.ir.source import KernelError

ALIGNMENT = 16  # bytes: the widest access


def _size(e: Emitter, tensor: Value, role: str, axis: int) -> str:
    known = (tensor.type.shape if role == "extent" else tensor.strides)[axis]
    role = "width" if role == "extent" and axis == len(tensor.shape) - 1 else role
    return e.word(role, tensor.block.args.index(tensor), axis) if known is None else e.constant(known, t.int64)


def _memory_of(e: Emitter, op: Op) -> Value | None:
    """What an access may overlap with. None stands for all of the arguments."""
    return None if e.function.options.aliased and not op.operands[0].op else op.operands[0]


def must_wait(e: Emitter, op: Op) -> bool:
    """Whether another thread of the block may still be at an access that `op` has to follow."""
    return op.name in READS + WRITES and _memory_of(e, op) in (e.writes | e.reads if op.name in WRITES else e.writes)


def _in_bounds(e: Emitter, access: Access, inside: str | None) -> str | None:
    scalars, tiles = list[str](), list[str]()
    for axis, (index, step) in enumerate(zip(access.index, access.steps, strict=True)):
        extent, count = _size(e, access.tensor, "extent", axis), 1 if step is None else e[access.valid[step]]
        (tiles if index.shape else scalars).append(f"({e[index]} >= 0) & ({e[index]} <= {extent} - {count})")
    if tiles:
        good = f"tl.where({inside}, {both(*tiles)}, True)" if inside else both(*tiles)
        flat = f"tl.reshape({e.spread(f'({good})', access.shape)}, ({math.prod(padded(access.shape))},))"
        scalars.append(f"tl.reshape({reduced(f'{flat}.to(tl.int32)', 'minimum', 0)}, ()) != 0")
    empty = [f"({e[extent]} == 0)" for extent in access.valid if not extent.constant]
    return " | ".join([f"({both(*scalars)})", *empty]) if scalars else None


def _pointers(e: Emitter, access: Access) -> str:
    scalars, tiles = [e[access.tensor]], list[str]()
    for axis, (index, step) in enumerate(zip(access.index, access.steps, strict=True)):
        scale = "" if access.tensor.strides[axis] == 1 else f" * {_size(e, access.tensor, 'stride', axis)}"
        if index.constant != 0:
            (tiles if index.shape else scalars).append(e[index] + scale)
        if step is not None and access.shape[step] > 1:
            tiles.append(e.invariant(e.lanes(access.shape, step, t.int64) + scale))
    return e.spread(" + ".join(scalars + tiles), access.shape)


def _access(e: Emitter, op: Op, *names: str) -> str | None:
    access = Access.of(op)
    dtype, stored = access.tensor.dtype, in_memory(access.tensor.dtype)
    if must_wait(e, op):
        e.meet()
    (e.writes if op.name in WRITES else e.reads).add(_memory_of(e, op))
    inside = e.region(access.shape, access.valid)
    if e.function.options.checked and (holds := _in_bounds(e, access, inside)):
        e.fail_unless(holds, op)
    mask, pointers = both(inside, "failure == 0" if e.can_fail else None), _pointers(e, access)
    mask = mask and e.spread(mask, access.shape)
    if access.stored is None:
        other = mask and e.constant(0, stored)
        return converted(e, f"tl.load({pointers}, {mask}, {other})", stored, dtype)
    value = converted(e, e[access.stored], dtype, stored)
    if op.name != "scatter_add":
        e.line(f"tl.store({pointers}, {value}, {mask})")
    elif dtype.itemsize < 4:
        raise KernelError(f"a GPU has no atomic addition of {dtype}; add into 32 or 64 bits", op.where)
    else:
        e.line(f"tl.atomic_add({pointers}, {value}, {mask}, sem='relaxed')")
    return None


def _scratch(e: Emitter, op: Op) -> str:
    """In global memory. `arena_bytes` is defined once all of the kernel's scratch is known."""
    start, tensor = e.arena_bytes, op.result
    e.arena_bytes += -(-math.prod(tensor.shape) * tensor.dtype.itemsize // ALIGNMENT) * ALIGNMENT
    address = f"{e.word('arena', pointee=t.uint8)} + ({e.block} * arena_bytes + {start})"
    return f"({address}).to(tl.pointer_type({spelled(in_memory(tensor.dtype))}))"


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(READS + WRITES, _access),
    "scratch": _scratch,
    "extent": lambda e, op, tensor: _size(e, op.operands[0], "extent", op.attrs["axis"]),
}
