"""Products, on the cube core. Whatever passes between it and a vector core goes through global memory."""

from __future__ import annotations

from typing import NamedTuple

from tilestep.backends.ascend.chips import FRACTAL, MAX_MATRIX_STRIDE, Pipe, rounded_up
from tilestep.backends.ascend.code import View, Window
from tilestep.backends.ascend.emit import Emitter, Sum
from tilestep.backends.ascend.memory import is_written, is_zeros, terms, tile_strides, transfer
from tilestep.backends.ascend.scalars import TRUE, Scalar, scalar
from tilestep.backends.ascend.tiles import converted
from tilestep.ir import types as t
from tilestep.ir.nodes import WRITES, Access, Op, Value


class Accumulation(NamedTuple):
    """A loop's state that starts at zero, and that each pass only adds a product to."""

    dot: Op
    extents: tuple[Value, ...] | None  # outside these, it stays zero


def accumulation(e: Emitter, loop: Op, position: int) -> Accumulation | None:
    (body,) = loop.blocks
    state, new, extents = body.args[1 + position], body.yields[position], None
    if (fill := new.made_by("fill")) is not None and fill.operands[1] is state and e.uses[new] == 1:
        new, extents = fill.operands[0], fill.operands[2:]
    add = new.made_by("add")
    if add is None or state not in add.operands or not is_zeros(loop.operands[2 + position]):
        return None
    term = add.operands[add.operands[0] is state]
    alone = e.uses[state] == 1 + bool(extents) and e.uses[new] == e.uses[term] == 1
    fixed = all(extent.block is not body for extent in extents or ())
    if term.op and term.made_by("dot") and term.block is body and term.shape == state.shape and alone and fixed:
        return Accumulation(term.op, extents)
    return None


def accumulator(e: Emitter, shape: t.Shape) -> View:
    return e.allocate("L0C", t.float32, rounded_up(shape[0], FRACTAL), rounded_up(shape[1], FRACTAL))


def _unchanged_since(e: Emitter, load: Op, dot: Op) -> bool:
    if not is_written(e, e.values[load.operands[0]]):
        return True
    if load.result.block is not dot.result.block:
        return False
    ops = load.result.block.ops
    return not any(op.blocks or op.name in (*WRITES, "barrier") for op in ops[ops.index(load) : ops.index(dot)])


def _source(e: Emitter, dot: Op, value: Value, dtype: t.DType) -> Window:
    """Where the cube core finds an operand: where it was loaded from, or else where the vector core now puts it."""
    if (op := value.made_by("transpose")) is not None:
        window = _source(e, dot, op.operands[0], dtype)
        return window._replace(strides=window.strides[::-1], transposed=not window.transposed)
    if (op := value.made_by("load")) is not None and value.dtype == dtype and _unchanged_since(e, op, dot):
        access = Access.of(op)
        tensor, strides = e.values[access.tensor], tile_strides(e, access)
        if min(strides) == 1 and max(strides) <= MAX_MATRIX_STRIDE:
            at = terms(tensor, [e.values[start] for start in access.index])
            return Window(tensor, at, strides=tuple(strides), transposed=strides[1] != 1)
    window = _staging(e, dtype, value.shape)
    transfer(e, "TSTORE", window, converted(e, e.values[value], dtype), Pipe.MTE3)
    return window


def _staging(e: Emitter, dtype: t.DType, shape: t.Shape) -> Window:
    return Window(e.private("staged", dtype, shape), (), tuple(map(scalar, shape)), (shape[1], 1))


def _in_l1(e: Emitter, dot: Op, value: Value, dtype: t.DType, valid: tuple[Scalar, Scalar]) -> View:
    """Padded with zeros, so that the product can always run on whole tiles."""
    window = _source(e, dot, value, dtype)._replace(shape=valid)
    rows, columns = (rounded_up(size, FRACTAL) for size in value.shape)
    tile = e.allocate("L1", dtype, rows, columns, window.transposed)
    e.issue("TEXPANDS", tile, scalar(0, dtype), pipe=Pipe.CUBE_MTE2, guard=(valid[0] < rows) | (valid[1] < columns))
    transfer(e, "TLOAD", tile.valid(*valid), window, Pipe.CUBE_MTE2)
    return tile


def multiply(e: Emitter, dot: Op, total: View | None = None, fresh: Scalar = TRUE) -> View:
    """Adds the product to `total`, or if `fresh` puts it there."""
    a, b, *extents = dot.operands
    if dot.attrs.get("parts"):
        raise e.refusal("product of packed words; its matrix unit takes float16, bfloat16 and float32 tiles")
    if not t.is_float(a.dtype):
        raise e.refusal(f"product of {a.dtype} tiles; its matrix unit takes float16, bfloat16 and float32")
    dtype = a.dtype if a.dtype == b.dtype else t.float32
    rows, depth, columns = (e.values[extent] for extent in extents)
    left, right = _in_l1(e, dot, a, dtype, (rows, depth)), _in_l1(e, dot, b, dtype, (depth, columns))
    total = total or accumulator(e, dot.result.shape)
    # Slices of the shared axis, of which two fit L0A and L0B: one is filled while the other is multiplied.
    most = e.chip.capacities["L0A"] // (2 * dtype.itemsize * max(left.height, right.pitch))
    step = max((n for n in range(FRACTAL, most + 1, FRACTAL) if right.height % n == 0), default=FRACTAL)
    with e.loop(0, right.height, step) as at:
        first = e.allocate("L0A", dtype, left.height, step)
        second = e.allocate("L0B", dtype, step, right.pitch)
        e.issue("TEXTRACT", first, left, scalar(0), at, pipe=Pipe.MTE1)
        e.issue("TEXTRACT", second, right, at, scalar(0), pipe=Pipe.MTE1)
        starting = e.named(fresh & (at <= 0))
        e.issue("TMATMUL", total, first, second, pipe=Pipe.M, guard=starting)
        e.issue("TMATMUL_ACC", total, total, first, second, pipe=Pipe.M, guard=~starting)
    return total


def handed_over(e: Emitter, total: View, shape: t.Shape) -> View:
    """An accumulator as a vector tile."""
    window = _staging(e, t.float32, shape)
    transfer(e, "TSTORE", window, total.valid(*shape), Pipe.FIX)
    tile = e.new(t.float32, shape)
    transfer(e, "TLOAD", tile, window, Pipe.MTE2)
    return tile


def lower_dot(e: Emitter, op: Op) -> View:
    e.sums[op.result] = Sum(multiply(e, op))
    return handed_over(e, e.sums[op.result].view, op.result.shape)
