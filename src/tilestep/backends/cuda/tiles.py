"""Rows that make, rearrange, reduce and multiply tiles."""

from __future__ import annotations

import math

from tilestep.backends.cuda.elementwise import Lowering, converted
from tilestep.backends.cuda.emit import Emitter, padded, spelled
from tilestep.ir import types as t
from tilestep.ir.nodes import READS, Access, Op, Value
from tilestep.ir.table import identity

LEAST_DEPTH = 16  # of a tl.dot
# tl.sum and tl.max are built on these. Unlike them, tl.reduce is interpreted without TRITON_INTERPRET being set.
_COMBINE = {
    "add": "tl.standard._sum_combine",
    "minimum": "tl.standard._elementwise_min",
    "maximum": "tl.standard._elementwise_max",
}


def _gathered(x: str, dtype: t.DType, index: str, axis: int) -> str:
    if dtype == t.bool_:
        return f"(tl.gather({x}.to(tl.int8), {index}, {axis}) != 0)"
    return f"tl.gather({x}, {index}, {axis})"


def _picked(e: Emitter, x: Value, index: str, shape: t.Shape) -> str:
    """The elements at these places in the padded, flattened `x`."""
    flat = f"tl.reshape({e[x]}, ({math.prod(padded(x.shape))},))"
    index = f"tl.reshape({e.spread(index, shape)}, ({math.prod(padded(shape))},))"
    return f"tl.reshape({_gathered(flat, x.dtype, index, 0)}, {padded(shape)})"


def _gaps(shape: t.Shape) -> list[tuple[int, int]]:
    """Where padding interrupts the elements: after every so many, up to so many."""
    whole = math.prod(shape)
    inner = [(math.prod(shape[axis:]), math.prod(padded(shape[axis:]))) for axis in range(len(shape))]
    return [sizes for sizes, n in zip(inner, shape, strict=True) if n & (n - 1) and sizes[0] < whole]


def _reshape(e: Emitter, op: Op, x: str) -> str:
    source, shape = op.operands[0].shape, op.result.shape
    if not source:
        return e.spread(x, shape)
    if _gaps(source) == _gaps(shape) and math.prod(padded(source)) == math.prod(padded(shape)):
        return f"tl.reshape({x}, {padded(shape)})"
    position = e.let(" + ".join(f"{e.lanes(shape, axis)} * {n}" for axis, n in enumerate(t.dense_strides(shape))))
    axes = zip(source, t.dense_strides(source), t.dense_strides(padded(source)), strict=True)
    place = " + ".join(f"{position} // {inner} % {size} * {stride}" for size, inner, stride in axes)
    return _picked(e, op.operands[0], place, shape)


def _slice(e: Emitter, op: Op, x: str) -> str:
    shape = list(op.operands[0].shape)
    for axis, (start, size) in enumerate(zip(op.attrs["start"], op.result.shape, strict=True)):
        last, before = shape[axis] - 1, padded(shape)
        shape[axis] = size
        if start or padded(shape) != before:
            index = e.spread(f"tl.minimum({e.lanes(shape, axis)} + {start}, {last})", shape)
            x = e.let(_gathered(x, op.result.dtype, index, axis))
    return x


def _take(e: Emitter, op: Op, x: str, index: str) -> str:
    return _picked(e, op.operands[0], f"{index}.to(tl.int32) & {op.operands[0].shape[0] - 1}", op.result.shape)


def _is_zero(value: Value) -> bool:
    known = (op.operands[0] if (op := value.made_by("broadcast")) else value).constant
    return known is not None and not any(known.tobytes())


def _zero_past(value: Value, axis: int, extent: Value) -> bool:
    """Whether a load or a fill has already put zeros from `extent` on, in the padding too."""
    if op := value.made_by("transpose"):
        return _zero_past(op.operands[0], op.attrs["axes"][axis], extent)
    if op := value.made_by("convert"):
        return _zero_past(op.operands[0], axis, extent)
    if (op := value.made_by("fill")) and _is_zero(op.operands[1]):
        return extent is op.operands[2 + axis] or extent.constant == value.shape[axis]
    op = value.made_by(*READS)
    return op is not None and (extent is Access.of(op).valid[axis] or extent.constant == value.shape[axis])


def _fill(e: Emitter, op: Op, x: str, outside: str, *names: str) -> str:
    value, other, *valid = op.operands
    if _is_zero(other) and all(_zero_past(value, axis, extent) for axis, extent in enumerate(valid)):
        return x
    inside = e.region(value.shape, valid)
    return f"tl.where({inside}, {x}, {outside})" if inside else x


def reduced(x: str, combine: str, axis: int) -> str:
    return f"tl.reduce({x}, {axis}, {_COMBINE[combine]}, keep_dims=True)"


def _reduce(e: Emitter, op: Op, x: str, valid: str) -> str:
    dtype, combine, axis = op.result.dtype, op.attrs["combine"], op.attrs["axis"]
    if inside := e.within(op.operands[0].shape, axis, op.operands[1]):
        x = e.let(f"tl.where({inside}, {x}, {e.constant(identity(combine, dtype), dtype)})")
    if dtype.itemsize < 4:
        return converted(e, reduced(f"{x}.to(tl.int32)", combine, axis), t.int32, dtype)
    if combine == "add" or not t.is_float(dtype):
        return reduced(x, combine, axis)
    any_nan = reduced(f"({x} != {x}).to(tl.int32)", "maximum", axis)
    return f"tl.where({any_nan} != 0, {e.constant(math.nan, dtype)}, {reduced(x, combine, axis)})"


def _rounded_to_tf32(e: Emitter, x: str) -> str:
    """A tensor core drops the low 13 bits, which would shrink a recurrent state a little at every step."""
    nearest = f"({x}.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)"
    return e.let(f"tl.where(tl.abs({x}) < {e.constant(math.inf, t.float32)}, {nearest}, {x})")


def _dot(e: Emitter, op: Op, *names: str) -> str:
    (a, b, _, depth, _), dtype = op.operands, op.result.dtype
    native = t.is_float(dtype) and padded(a.shape)[1] >= LEAST_DEPTH
    factors = []
    for value, axis in ((a, 1), (b, 0)):
        x = e[value]
        if not _zero_past(value, axis, depth) and (inside := e.within(value.shape, axis, depth)):
            x = e.let(f"tl.where({inside}, {x}, {e.constant(0, value.dtype)})")
        factors.append(x if native and a.dtype == b.dtype else e.let(converted(e, x, value.dtype, dtype)))
    left, right = factors
    if not native:
        # Summed over the middle axis, Triton would make a dot of this, at a precision of its own choosing.
        return f"tl.reduce({left}[:, None, :] * tl.permute({right}, (1, 0))[None, :, :], 2, {_COMBINE['add']})"
    precision = "tf32" if e.gpu.tf32 and dtype == t.float32 else "ieee"
    if precision == "tf32":
        left, right = _rounded_to_tf32(e, left), _rounded_to_tf32(e, right)
    return f"tl.dot({left}, {right}, input_precision={precision!r}, out_dtype={spelled(dtype)})"


LOWERINGS: dict[str, Lowering] = {
    "const": lambda e, op: e.constant(op.attrs["value"], op.result.dtype),
    "arange": lambda e, op: e.lanes(op.result.shape, 0, op.result.dtype),
    "broadcast": lambda e, op, x: e.spread(x, op.result.shape),
    "reshape": _reshape,
    "transpose": lambda e, op, x: f"tl.permute({x}, {op.attrs['axes']})",
    "slice": _slice,
    "take": _take,
    "fill": _fill,
    "reduce": _reduce,
    "cumsum": lambda e, op, x: f"tl.associative_scan({x}, {op.attrs['axis']}, {_COMBINE['add']})",
    "dot": _dot,
}
