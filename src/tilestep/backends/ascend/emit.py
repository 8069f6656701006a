"""Appends statements to a kernel. A tile of any rank lies in the vector buffer as rows of its last axis."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tilestep.backends.ascend.chips import BLOCK, Pipe, rounded_up
from tilestep.backends.ascend.code import (
    Assign,
    Check,
    Instruction,
    Kernel,
    Let,
    Loop,
    Meet,
    Statement,
    Tensor,
    Tile,
    View,
    walk,
)
from tilestep.backends.ascend.scalars import TRUE, Range, Scalar, compute, scalar
from tilestep.ir import types as t
from tilestep.ir.nodes import Function, Op, Value
from tilestep.ir.source import KernelError, Location

_PRIVATE_ALIGNMENT = 512  # bytes; no two cores then share a cache line
_PREFIXES = {"UB": "v", "L1": "mat", "L0A": "left", "L0B": "right", "L0C": "acc"}
BITS = {1: t.uint8, 2: t.int16, 4: t.int32, 8: t.int64}


class Sum(NamedTuple):
    """An accumulator that holds a value: throughout, or only within `extents`."""

    view: View
    extents: tuple[Value, ...] | None = None


def flattened(shape: t.Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def row_of(index: Sequence[Scalar], shape: t.Shape) -> Scalar:
    """The row that holds an element. `shape` may be one that broadcasts to the index's own."""
    row = scalar(0)
    for at, size in zip(index[len(index) - len(shape) :], shape[:-1], strict=False):
        row = row * size + (at if size > 1 else 0)
    return row


class Emitter:
    def __init__(self, function: Function, kernel: Kernel) -> None:
        self.function, self.kernel, self.chip = function, kernel, kernel.chip
        self.block: list[Statement] = kernel.body
        self.op = Op("kernel", (), {}, next((op.where for op in function.body.ops if op.operands), Location("", 0)))
        self.values: dict[Value, Any] = {}  # a Scalar, a View or a Tensor
        self.sums: dict[Value, Sum] = {}
        self.position: list[Scalar] = []  # the worker's
        self.uses = Counter(value for op in function.body.walk() for value in _used_by(op))
        self._counts: Counter[str] = Counter()

    def refusal(self, what: str) -> KernelError:
        return KernelError(f"the Ascend {self.chip.name} has no {what}", self.op.where)

    def name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix]}"

    # Scalars and control

    def variable(self, dtype: t.DType, prefix: str = "s", known: Range | None = None) -> Scalar:
        return Scalar("var", dtype, value=self.name(prefix), known=known)

    def named(self, value: Scalar, copy: bool = False) -> Scalar:
        """`value`, computed here and once."""
        if not value.args and not copy:
            return value
        variable = self.variable(value.dtype, known=value.known)
        self.block.append(Let(variable, value))
        return variable

    def mutable(self, first: Scalar) -> Scalar:
        variable = self.variable(first.dtype, "state")
        self.block.append(Let(variable, first, "first"))
        return variable

    def update(self, variable: Scalar, value: Scalar) -> None:
        self.block.append(Let(variable, value, "again"))

    @property
    def unfailed(self) -> Scalar:
        return compute("equal", self.kernel.fault, 0)

    def check(self, holds: Scalar) -> None:
        if not holds.constant:
            self.kernel.faults.append(self.op)
            self.block.append(Check(holds, len(self.kernel.faults), self.kernel.fault, self.op.where))

    @contextmanager
    def inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1, stride: Scalar | None = None) -> Iterator[Scalar]:
        start, stop = scalar(start), self.named(scalar(stop))
        if start.op == stop.op == "const" and len(passes := range(start.value, stop.value, step)):
            if len(passes) == 1:
                yield start
                return
            low, high = sorted((passes[0], passes[-1]))
        else:
            low, high = (start.range[0], stop.range[1] - 1) if step > 0 else (stop.range[0] + 1, start.range[1])
        index = self.variable(t.int64, "worker" if stride else "i", (low, max(low, high)))
        loop = Loop(index, start, stop, step, self.variable(t.int32, "parity", (0, 1)), self.op.where, stride)
        self.block.append(loop)
        with self.inside(loop.body):
            yield index
        # After a fault, a bound may be wild. But the other cores still wait at the barriers.
        fixed = stride or start.op == stop.op == "const"
        if not fixed and not any(isinstance(statement, Meet) for statement in walk(loop.body)):
            loop.proceed = self.unfailed

    @contextmanager
    def each(self, extents: Sequence[Any]) -> Iterator[list[Scalar]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(0, extent)) for extent in extents]

    # Tiles

    def allocate(self, memory: str, dtype: t.DType, rows: int, columns: int, transposed: bool = False) -> View:
        dtype = t.uint8 if dtype == t.bool_ else dtype
        padded = rounded_up(columns, BLOCK // dtype.itemsize)
        tile = Tile(self.name(_PREFIXES[memory]), memory, dtype, rows, padded, self.op.where, transposed)
        view = View(tile, dtype, scalar(rows), scalar(columns), rows)
        self.block.append(Assign(view))
        return view

    def new(self, dtype: t.DType, shape: t.Shape) -> View:
        return self.allocate("UB", dtype, *flattened(shape))

    def like(self, view: View, dtype: t.DType | None = None) -> View:
        return self.new(view.dtype if dtype is None else dtype, (view.height, int(view.columns.constant)))

    def private(self, prefix: str, dtype: t.DType, shape: t.Shape) -> Tensor:
        start = self.kernel.private_bytes
        end = start + rounded_up(math.prod(shape) * dtype.itemsize, _PRIVATE_ALIGNMENT)
        self.kernel.private.append(
            Tensor(self.name(prefix), dtype, shape, t.dense_strides(shape), None, start, start, end)
        )
        return self.kernel.private[-1]

    def issue(self, name: str, *operands: Any, pipe: Pipe | None = Pipe.V, guard: Scalar = TRUE) -> Any:
        """Adds an instruction, and gives its first operand."""
        if guard.op != "const" or guard.value:
            self.block.append(Instruction(name, pipe, operands, self.op.where, guard))
        return operands[0]

    def copy(self, target: View, source: View, guard: Scalar = TRUE) -> View:
        bits = t.int32 if source.dtype.itemsize == 8 else source.dtype
        self.issue("TMOV", target.seen_as(bits), source.seen_as(bits), guard=guard)
        return target

    def splat(self, value: Scalar, shape: t.Shape) -> View:
        if value.dtype.itemsize == 8:
            return self.tabulate(value.dtype, shape, lambda index: value)
        result = self.new(value.dtype, shape)
        if value.dtype == t.bool_ or value.dtype in t.HALVES:
            bits = BITS[value.dtype.itemsize]
            how = "convert" if value.dtype == t.bool_ else "bitcast"
            self.issue("TEXPANDS", result.seen_as(bits), compute(how, value, dtype=bits))
        else:
            self.issue("TEXPANDS", result, value)
        return result

    # One element at a time, on the scalar unit

    def get(self, view: View, dtype: t.DType, row: Any = 0, column: Any = 0) -> Scalar:
        place = scalar(row) * view.pitch + column
        return self.issue("GetValue", self.variable(dtype), _storage(view), place, pipe=Pipe.S)

    def put(self, view: View, value: Scalar, row: Any = 0, column: Any = 0) -> None:
        self.issue("SetValue", _storage(view), scalar(row) * view.pitch + column, value, pipe=Pipe.S)

    def element(self, value: Value, index: Sequence[Scalar]) -> Scalar:
        """Of a value that broadcasts to the shape that `index` ranges over."""
        if not value.shape:
            return self.values[value]
        if (op := value.made_by("broadcast")) is not None:
            return self.element(op.operands[0], index)
        column = index[-1] if value.shape[-1] > 1 else 0
        return self.get(self.values[value], value.dtype, row_of(index, value.shape), column)

    def tabulate(self, dtype: t.DType, shape: t.Shape, element: Callable[[list[Scalar]], Scalar]) -> View:
        result = self.new(dtype, shape)
        with self.each(shape) as index:
            self.put(result, element(index), row_of(index, shape), index[-1])
        return result


def _storage(view: View) -> View:
    """The scalar unit holds 16-bit floats as their bits."""
    return view.seen_as(t.uint16) if view.dtype in t.HALVES else view


def _used_by(op: Op) -> list[Value]:
    return [*op.operands, *(value for block in op.blocks for value in block.yields)]
