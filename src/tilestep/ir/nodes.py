"""The IR's nodes. Values are in SSA form; `for` and `if` own blocks and pass state in and out explicitly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilestep.ir.source import Location
from tilestep.ir.table import OPS
from tilestep.ir.types import DType, TensorType, TileType

GRID_AXES = 3


class Value:
    """The result of `op`, or an argument of `block` when `op` is None."""

    __slots__ = ("block", "name", "op", "type")

    def __init__(self, type: TileType | TensorType, block: Block, op: Op | None = None, name: str = "") -> None:
        self.type = type
        self.block = block
        self.op = op
        self.name = name

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.type.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int | None, ...]:
        assert isinstance(self.type, TensorType)
        return self.type.strides

    @property
    def constant(self) -> Any:
        """The NumPy scalar that this value is known to be, or None."""
        return self.op.attrs["value"] if self.op and self.op.name == "const" else None

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op and self.op.name in names else None


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: tuple[Value, ...]
    attrs: dict[str, Any]
    where: Location
    results: tuple[Value, ...] = ()
    blocks: tuple[Block, ...] = ()
    source: Op | None = None  # the operation with an effect that a pass copied this one from

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_elementwise(self) -> bool:
        return bool(OPS[self.name].accepts)

    @property
    def is_formula(self) -> bool:
        """Whether it is a function of its operands alone, with no memory, grid or control flow."""
        return OPS[self.name].meaning is not None


@dataclass(eq=False, slots=True)
class Block:
    depth: int = 0
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def add_arg(self, type: TileType | TensorType, name: str = "") -> Value:
        self.args.append(Value(type, self, name=name))
        return self.args[-1]

    def walk(self) -> Iterator[Op]:
        """Every operation in program order, those in nested blocks too."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


class Options(NamedTuple):
    checked: bool = True  # test every memory access against the tensor's shape
    flush_subnormals: bool = False
    elastic: bool = False  # the grid's first axis may be shrunk at launch
    aliased: bool = False  # some tensor arguments share memory
    static: bool = False  # specialised on every size and stride that is not a symbol


@dataclass(eq=False)
class Function:
    """One kernel, specialised. Each worker of the grid runs `body`, whose arguments are the kernel's."""

    name: str
    body: Block
    options: Options

    def ops(self, *names: str) -> list[Op]:
        return [op for op in self.body.walk() if op.name in names]

    def written(self) -> set[Value]:
        return {op.operands[0] for op in self.ops(*WRITES)}


READS = ("load", "gather")
WRITES = ("store", "scatter", "scatter_add")


class Access(NamedTuple):
    """The operands of a memory operation.

    Tile element `p` lies at `index[k][p] + p[steps[k]]` along the tensor's axis `k`; where `steps[k]` is None, at
    `index[k][p]`. Only gathers and scatters have indices that are not scalars. Nothing outside `valid` is touched.
    """

    tensor: Value
    index: tuple[Value, ...]  # type: ignore[assignment]
    steps: tuple[int | None, ...]
    shape: tuple[int, ...]
    valid: tuple[Value, ...]
    stored: Value | None

    @staticmethod
    def of(op: Op) -> Access:
        tensor, *rest = op.operands
        stored = rest.pop() if op.name in WRITES else None
        rank = len(tensor.shape)
        return Access(tensor, tuple(rest[:rank]), op.attrs["steps"], op.attrs["shape"], tuple(rest[rank:]), stored)
