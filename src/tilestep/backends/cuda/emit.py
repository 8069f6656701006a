"""Writes a Triton function line by line. A tile's axes are padded to powers of two; the padding holds anything."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.cuda.target import Gpu
from tilestep.ir import types as t
from tilestep.ir.nodes import Function, Op, Value
from tilestep.language import next_power_of_two


class Word(NamedTuple):
    """A parameter of the Triton function: a pointer to `pointee`, or else an int64."""

    role: str
    """Of the kernel's argument: "address", "extent", "width" (the last extent), "stride" or "bits".
    Of the launch: "grid", "arena", "counters", "status", "report" or "code"."""
    argument: int = 0
    axis: int = 0
    pointee: t.DType | None = None

    @property
    def name(self) -> str:
        return f"{self.role}_{self.argument}_{self.axis}"

    @property
    def hints_alignment(self) -> bool:
        """Whether it is worth compiling again for another power of two that divides it."""
        return self.pointee is not None or self.role in ("stride", "width")


def padded(shape: Sequence[int]) -> t.Shape:
    return tuple(map(next_power_of_two, shape))


def spelled(dtype: t.DType) -> str:
    return "tl.int1" if dtype == t.bool_ else f"tl.{t.NAMES[dtype]}"


def in_memory(dtype: t.DType) -> t.DType:
    return t.uint8 if dtype == t.bool_ else dtype


def unsigned(dtype: t.DType) -> t.DType:
    return np.dtype(f"u{dtype.itemsize}")


def both(*conditions: str | None) -> str | None:
    """None stands for true."""
    return " & ".join(f"({condition})" for condition in conditions if condition) or None


class Emitter:
    def __init__(self, function: Function, gpu: Gpu) -> None:
        self.function, self.gpu = function, gpu
        self.words: dict[Word, None] = {}
        self.fallible: list[Op] = []
        self.arena_bytes = 0
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.reads: set[Value | None] = set()  # the tensors touched since the block's threads last met
        self.writes: set[Value | None] = set()
        self.can_fail = function.options.checked or bool(function.ops("check"))
        self._names: dict[Value, str] = {}
        self._invariants: dict[str, str] = {}
        self._depth = self._count = 0

    def __getitem__(self, value: Value) -> str:
        return self._names[value]

    def __setitem__(self, value: Value, name: str) -> None:
        self._names[value] = name

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def inside(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth, before = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self._depth -= 1

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = self.fresh()
        self.line(f"{name} = {expression}")
        return name

    def invariant(self, expression: str) -> str:
        """Computed once, at the top."""
        if expression not in self._invariants:
            self._invariants[expression] = self.fresh()
            self.prologue.append(f"{self._invariants[expression]} = {expression}")
        return self._invariants[expression]

    def word(self, role: str, argument: int = 0, axis: int = 0, pointee: t.DType | None = None) -> str:
        word = Word(role, argument, axis, pointee)
        self.words[word] = None
        return word.name

    def constant(self, value: Any, dtype: t.DType) -> str:
        number = dtype.type(value)
        if not t.is_float(dtype):
            return self.invariant(f"tl.full((), {int(number)}, {spelled(dtype)})")
        if dtype not in t.HALVES and number and math.isfinite(number):
            return self.invariant(f"tl.full((), {float(number)!r}, {spelled(dtype)})")
        bits = self.constant(
            np.asarray(number).view(unsigned(dtype))[()], unsigned(dtype)
        )  # Triton drops a zero's sign
        return self.invariant(f"{bits}.to({spelled(dtype)}, bitcast=True)")

    def lanes(self, shape: Sequence[int], axis: int, dtype: t.DType = t.int32) -> str:
        """Each element's position along `axis`, ready to broadcast against a tile of `shape`."""
        key = ", ".join(":" if other == axis else "None" for other in range(len(shape)))
        return self.invariant(f"tl.arange(0, {next_power_of_two(shape[axis])}).to({spelled(dtype)})[{key}]")

    def within(self, shape: Sequence[int], axis: int, extent: Value) -> str | None:
        """Where an element lies before `extent` along `axis`."""
        if extent.constant is None:
            return self.let(f"{self.lanes(shape, axis)} < {self[extent]}.to(tl.int32)")
        if extent.constant == next_power_of_two(shape[axis]):
            return None
        return self.invariant(f"{self.lanes(shape, axis)} < {int(extent.constant)}")

    def region(self, shape: Sequence[int], valid: Sequence[Value]) -> str | None:
        return both(*(self.within(shape, axis, extent) for axis, extent in enumerate(valid)))

    def spread(self, expression: str, shape: Sequence[int]) -> str:
        return f"tl.broadcast_to({expression}, {padded(shape)})" if shape else expression

    @property
    def block(self) -> str:
        """This block's number. The grid is launched flat, since CUDA's other two axes are short."""
        return self.invariant("tl.program_id(0).to(tl.int64)")

    def fail_unless(self, holds: str, op: Op) -> None:
        """Triton cannot return from a loop, so a block that has failed goes on with every access masked off."""
        self.fallible.append(op)
        self.line(f"failure = tl.where((failure != 0) | ({holds}), failure, {len(self.fallible)})")

    def meet(self) -> None:
        self.line("tl.debug_barrier()")
        self.reads, self.writes = set(), set()
