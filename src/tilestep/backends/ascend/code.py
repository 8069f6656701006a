"""The lowered program: one stream of statements, from which the cube core and the vector core each take their own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilestep.backends.ascend.chips import Chip, Pipe
from tilestep.backends.ascend.scalars import TRUE, Scalar, scalar
from tilestep.ir.nodes import Op
from tilestep.ir.source import Location
from tilestep.ir.types import DType, Shape


@dataclass(eq=False)
class Tile:
    """Room in an on-chip buffer. `rows` and `columns` include the padding."""

    name: str
    memory: str
    dtype: DType
    rows: int
    columns: int
    where: Location
    transposed: bool = False  # in L1: filled from a column-major matrix
    address: int = -1
    parity: Scalar | None = None  # if set there are two copies, side by side, and this picks one

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    @property
    def footprint(self) -> int:
        return self.bytes * (2 if self.parity else 1)


class View(NamedTuple):
    """An operand: `height` rows of a tile from `first`, seen as `dtype`, with a valid region."""

    tile: Tile
    dtype: DType
    rows: Scalar
    columns: Scalar
    height: int
    first: Scalar = scalar(0)

    @property
    def pitch(self) -> int:
        """Elements from one row to the next."""
        return self.tile.columns * self.tile.dtype.itemsize // self.dtype.itemsize

    def valid(self, rows: Any = None, columns: Any = None) -> View:
        return self._replace(
            rows=self.rows if rows is None else scalar(rows),
            columns=self.columns if columns is None else scalar(columns),
        )

    def seen_as(self, dtype: DType) -> View:
        """The same bytes, as a type that is no wider."""
        return self._replace(dtype=dtype, columns=self.columns * (self.dtype.itemsize // dtype.itemsize))


@dataclass(eq=False)
class Tensor:
    """Global memory: `offset` bytes into `home`. With no home, it lies in each core's own part of the workspace."""

    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    home: Any
    offset: int
    low: int  # the bytes of its home that it spans
    high: int

    def overlaps(self, other: Tensor) -> bool:
        return self.home is other.home and self.low < other.high and other.low < self.high


class Window(NamedTuple):
    """A box of a tensor, with up to five axes. It starts at the sum of `terms`, each an index and a stride."""

    tensor: Tensor
    terms: tuple[tuple[Scalar, int], ...]
    shape: tuple[Scalar, ...] = (scalar(1), scalar(1))
    strides: Shape = (1, 1)
    transposed: bool = False  # its last axis but one is the dense one


@dataclass(eq=False)
class Instruction:
    """It writes its first operand and reads the others, if `guard` holds."""

    name: str
    pipe: Pipe | None  # None where each core does it for itself, at once
    operands: tuple[Any, ...]
    where: Location
    guard: Scalar = TRUE

    def accesses(self) -> Iterator[tuple[Tile | Tensor, bool]]:
        """Each piece of memory, and whether it is written."""
        for position, operand in enumerate(self.operands):
            written = position == 0 or type(operand) is Spare
            if isinstance(operand, View | Window):
                yield operand[0], written

    def scalars(self) -> Iterator[Scalar]:
        """Those that it reads."""
        yield self.guard
        for position, operand in enumerate(self.operands):
            if isinstance(operand, View):
                yield from (operand.rows, operand.columns, operand.first)
            elif isinstance(operand, Window):
                yield from (*operand.shape, *(index for index, _ in operand.terms))
            elif isinstance(operand, Scalar) and position:
                yield operand


LEAD = Scalar("var", TRUE.dtype, value="lead")
"""Whether this is the one core of a cluster that runs the vector instructions."""


class Spare(View):
    """Working room that an instruction may overwrite."""


@dataclass(eq=False)
class Assign:
    """TASSIGN: a tile's life begins."""

    view: View


@dataclass(eq=False)
class Let:
    variable: Scalar
    value: Scalar
    kind: str = "const"  # or "first" and "again", for a variable that changes


@dataclass(eq=False)
class Check:
    """Unless it holds, the core records this fault, and from then on leaves global memory alone."""

    holds: Scalar
    number: int
    fault: Scalar  # the variable that takes the number
    where: Location


@dataclass(eq=False)
class Loop:
    index: Scalar
    start: Scalar
    stop: Scalar
    step: int
    parity: Scalar  # 0 and 1 on alternate passes
    where: Location
    stride: Scalar | None = None  # a run-time step, in place of `step`
    proceed: Scalar = TRUE
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    condition: Scalar
    where: Location
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Flag:
    """`source` sets it when all of its earlier work is done; `target` waits for it before any later work."""

    sets: bool
    source: Pipe
    target: Pipe
    event: int
    parity: Scalar | None = None  # added to the event

    @property
    def crosses_cores(self) -> bool:
        return self.source.on_cube != self.target.on_cube


@dataclass(eq=False)
class Fence:
    """A pipeline finishes its earlier work before it starts more."""

    pipe: Pipe


@dataclass(eq=False)
class Meet:
    """All cores finish their work and wait for each other."""

    where: Location


Statement = Instruction | Assign | Let | Check | Loop | Branch | Flag | Fence | Meet


def blocks_of(statement: Statement) -> list[list[Statement]]:
    if isinstance(statement, Branch):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, Loop) else []


def walk(block: list[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)


def instructions(block: list[Statement]) -> list[Instruction]:
    return [statement for statement in walk(block) if isinstance(statement, Instruction)]


def variables_read(statement: Statement) -> Iterator[Scalar]:
    scalars: Any = ()
    match statement:
        case Instruction():
            scalars = statement.scalars()
        case Loop():
            scalars = statement.start, statement.stop
        case Let(value=value) | Check(holds=value) | Branch(condition=value):
            scalars = (value,)
    return (variable for value in scalars for variable in value.variables())


def result_of(statement: Statement) -> Any:
    match statement:
        case Instruction(operands=(first, *_)):
            return first if isinstance(first, Scalar) else first[0]
        case Let():
            return statement.variable
    return statement.view.tile if isinstance(statement, Assign) else None


@dataclass(eq=False)
class Kernel:
    """One launch. Core `core` of `cores` takes every `cores`-th worker."""

    name: str
    chip: Chip
    grid: Shape
    tensors: list[Tensor]  # the arguments
    core: Scalar
    cores: Scalar
    fault: Scalar
    gang: int = 1  # cores that meet at barriers
    body: list[Statement] = field(default_factory=list)
    private: list[Tensor] = field(default_factory=list)
    faults: list[Op] = field(default_factory=list)  # fault n comes from `faults[n - 1]`
    slow: list[Location] = field(default_factory=list)  # lines whose tiles the scalar unit fills

    @property
    def fault_variables(self) -> list[Scalar]:
        checks = [statement for statement in walk(self.body) if isinstance(statement, Check)]
        return list(dict.fromkeys([self.fault, *(check.fault for check in checks)]))

    @property
    def workers(self) -> int:
        return math.prod(self.grid)

    @property
    def private_bytes(self) -> int:
        return max((tensor.high for tensor in self.private), default=0)

    @property
    def mixed(self) -> bool:
        """Whether it needs whole clusters, and not just vector cores."""
        return self.gang > 1 or any(i.pipe is not None and i.pipe.on_cube for i in instructions(self.body))

    @property
    def offset_bits(self) -> int:
        longest = max(((x.high - x.low) // x.dtype.itemsize for x in self.tensors + self.private), default=0)
        return 32 if longest < 1 << 31 else 64

    def tiles(self) -> list[Tile]:
        return [statement.view.tile for statement in walk(self.body) if isinstance(statement, Assign)]
