"""What is said in the language's own terms before lowering: functions with no instruction, and large products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tilestep.language as ts
from tilestep.backends.cuda.emit import padded, unsigned
from tilestep.backends.cuda.target import Gpu
from tilestep.backends.cuda.tiles import LEAST_DEPTH
from tilestep.backends.expansions import EXPANSIONS
from tilestep.ir import types as t
from tilestep.ir.builder import Builder, Rewrite
from tilestep.ir.nodes import Access, Function, Value
from tilestep.language.trace import Trace, emit, tracing

_TERMS = 1 << 14  # of a product that is formed as a sum over a broadcast


def _for_float64(name: str) -> Rewrite:
    return lambda builder, x: EXPANSIONS[name](builder, x) if x.dtype == t.float64 else builder.emit(name, x)


def _slicer(value: Value, axis: int, valid: list[Value], unchanging: set[int]) -> Callable[[ts.Tile, int], Value]:
    """Gives slices of a matrix along `axis`, at run-time places: from where it was loaded, or else through scratch."""
    if op := value.made_by("transpose"):
        turned = _slicer(op.operands[0], 1 - axis, valid[::-1], unchanging)
        return lambda start, size: emit("transpose", turned(start, size), axes=(1, 0))
    if op := value.made_by("convert"):
        narrow = _slicer(op.operands[0], axis, valid, unchanging)
        return lambda start, size: emit("convert", narrow(start, size), dtype=value.dtype)
    load = value.made_by("load")
    tensor = load and load.operands[0]
    if not load or not tensor or tensor.op or tensor.block.args.index(tensor) not in unchanging:
        copy = ts.scratch(value.shape, value.dtype)
        copy[...] = ts.Tile(value, tuple(valid))
        load = copy[...].value.op
        assert load
    access = Access.of(load)

    def part(start: ts.Tile, size: int) -> Value:
        index = [
            (ts.Tile(i) + start).value if s == axis else i for i, s in zip(access.index, access.steps, strict=True)
        ]
        shape, extents = list(access.shape), list(access.valid)
        shape[axis], extents[axis] = size, ts.clip(ts.Tile(extents[axis]) - start, 0, size).value
        return emit("load", access.tensor, *index, *extents, steps=access.steps, shape=tuple(shape))

    return part


def _unpacked(words: ts.Tile, part: t.DType) -> list[ts.Tile]:
    """The first number in each word, then the second, and so on."""
    bits = 8 * part.itemsize
    fields = [(words >> shift).astype(unsigned(part)).view(part) for shift in range(0, 32, bits)]
    return fields if t.is_float(part) else [field.astype(t.int32) for field in fields]


def _dot_in_slices(unchanging: set[int], gpu: Gpu) -> Rewrite:
    def rewrite(builder: Builder, a: Value, b: Value, *valid: Value, parts: Sequence[t.DType] | None = None) -> Value:
        if not parts:
            return product(builder, a, b, *valid)
        with tracing(Trace(builder)):
            pairs = zip(*map(_unpacked, (ts.Tile(a), ts.Tile(b)), parts), strict=True)
            first, *rest = (ts.Tile(product(builder, left.value, right.value, *valid)) for left, right in pairs)
            return sum(rest, first).value

    def product(builder: Builder, a: Value, b: Value, rows: Value, depth: Value, columns: Value) -> Value:
        (height, whole), width, dtype = padded(a.shape), padded(b.shape)[1], t.arithmetic_type(a.dtype)
        itemsize = a.dtype.itemsize if a.dtype == b.dtype else dtype.itemsize
        if t.is_float(dtype) and whole >= LEAST_DEPTH:
            size = gpu.operand_bytes // (max(height, width) * itemsize)
            size = whole if size >= whole else max(LEAST_DEPTH, size // 4)  # room for slices in flight
        else:
            size = max(1, min(whole, _TERMS // (height * width)))
        if size == whole:
            return builder.emit("dot", a, b, rows, depth, columns)
        with tracing(Trace(builder)):
            left, right = _slicer(a, 1, [rows, depth], unchanging), _slicer(b, 0, [depth, columns], unchanging)
            total = ts.var(ts.zeros((a.shape[0], b.shape[1]), dtype))
            for start in ts.range(0, ts.Tile(depth), size):
                valid = ts.minimum(ts.Tile(depth) - start, size).value
                total += ts.Tile(emit("dot", left(start, size), right(start, size), rows, valid, columns))
            return total.value

    return rewrite


def rewrites(function: Function, gpu: Gpu) -> dict[str, Rewrite]:
    written = function.written()
    shared = function.options.aliased and bool(written)
    unchanging = {i for i, arg in enumerate(function.body.args) if not shared and arg not in written}
    hardware = {name: _for_float64(name) for name in ("tanh", "sigmoid")}
    return EXPANSIONS | hardware | {"dot": _dot_in_slices(unchanging, gpu)}


def elements(value: Value) -> int:
    return math.prod(padded(value.shape))
