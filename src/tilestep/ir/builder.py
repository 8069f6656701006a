"""Appends operations to blocks, folding constants and reusing equal operations as it goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.nodes import Block, Op, Value
from tilestep.ir.source import KernelError, Location, here
from tilestep.ir.table import OPS, Row

MAX_OPERATIONS = 50_000
MAX_NESTING = 32

Rewrite = Callable[..., Value]


class Builder:
    """`rewrites[name](builder, *operands, **attrs)` stands in for each operation of that name, except its own."""

    def __init__(self, rewrites: Mapping[str, Rewrite] | None = None) -> None:
        self.rewrites = dict(rewrites or {})
        self.open = [Block()]
        self.where: Location | None = None  # set by passes, which have no author's frame to look at
        self.count = 0
        self._known: dict[Hashable, Value] = {}

    @property
    def block(self) -> Block:
        return self.open[-1]

    def visible(self, value: Value) -> bool:
        depth = value.block.depth
        return depth < len(self.open) and self.open[depth] is value.block

    def enter(self) -> Block:
        if len(self.open) > MAX_NESTING:
            raise KernelError(f"loops and branches may be nested {MAX_NESTING} deep at most")
        self.open.append(Block(len(self.open)))
        return self.block

    def leave(self, yields: Sequence[Value]) -> Block:
        self.block.yields = list(yields)
        return self.open.pop()

    def constant(self, value: Any, dtype: t.DType = t.int64) -> Value:
        known = self._known.get((value, dtype)) if type(value) is int else None
        if known is None:
            with np.errstate(over="ignore"):
                known = self.emit("const", value=dtype.type(value))
            if type(value) is int:
                self._known[value, dtype] = known
        return known

    def emit(self, name: str, /, *operands: Value, **attrs: Any) -> Any:
        """Adds one operation and returns its result, if it has one."""
        if rewrite := self.rewrites.pop(name, None):
            result = rewrite(self, *operands, **attrs)
            self.rewrites[name] = rewrite
            return result
        row = OPS[name]
        assert row.infer
        if not row.pure:
            return self._append(self.block, name, operands, attrs, row.infer(*[v.type for v in operands], **attrs))
        # Bytes, because 0.0 == -0.0 and NaN != NaN.
        key = (attrs["value"].dtype, attrs["value"].tobytes()) if name == "const" else (name, operands, *attrs.values())
        known = self._known.get(key)
        if known is None or not self.visible(known):
            type = row.infer(*[v.type for v in operands], **attrs)
            known = self._fold(row, operands, attrs, type)
            if known is None:
                known = self._append(self.block if operands else self.open[0], name, operands, attrs, type)
            self._known[key] = known
        return known

    def control(
        self, name: str, operands: Sequence[Value], blocks: Sequence[Block], where: Location, **attrs: Any
    ) -> Op:
        op = Op(name, tuple(operands), attrs, where, blocks=tuple(blocks))
        op.results = tuple(Value(value.type, self.block, op) for value in blocks[0].yields)
        self.block.ops.append(op)
        return op

    def _append(self, block: Block, name: str, operands: tuple[Value, ...], attrs: dict[str, Any], type: Any) -> Any:
        self.count += 1
        if self.count > MAX_OPERATIONS and not self.where:  # a pass may expand what the author wrote
            raise KernelError(f"the kernel unrolls to over {MAX_OPERATIONS:,} operations; loop with ts.range instead")
        op = Op(name, operands, attrs, self.where or here())
        block.ops.append(op)
        if type is None:
            return None
        if isinstance(type, t.TileType) and type.size > t.MAX_TILE_ELEMENTS:
            raise KernelError(f"a tile holds {t.MAX_TILE_ELEMENTS:,} elements at most, and {type} has more")
        op.results = (Value(type, block, op),)
        return op.result

    def _fold(self, row: Row, operands: tuple[Value, ...], attrs: dict[str, Any], type: Any) -> Value | None:
        if not operands:
            return None
        name, first = row.name, operands[0]
        constants = [value.constant for value in operands]
        if row.accepts and row.meaning and all(constant is not None for constant in constants):
            with np.errstate(all="ignore"):
                return self.emit("const", value=np.asarray(row.meaning(*map(np.asarray, constants), **attrs))[()])
        if name in ("convert", "bitcast", "broadcast", "reshape", "slice", "concatenate") and first.type == type:
            return first
        if name == "reshape" and (inner := first.made_by("reshape")):
            return self.emit(name, *inner.operands, **attrs)
        if name == "transpose" and (inner := first.made_by("transpose")):
            return self.emit(name, *inner.operands, axes=tuple(inner.attrs["axes"][axis] for axis in attrs["axes"]))
        if name == "transpose" and attrs["axes"] == tuple(range(len(first.shape))):
            return first
        if name == "fill" and tuple(constants[2:]) == first.shape:
            return first
        if name == "select" and constants[0] is not None:
            chosen = operands[1 if constants[0] else 2]
            return chosen if chosen.type == type else None
        if name in ("minimum", "maximum") and first is operands[1]:
            return first
        if name in _NEUTRAL and not t.is_float(type.dtype):
            neutral, commutes = _NEUTRAL[name]
            if constants[1] == neutral:
                return first
            if commutes and constants[0] == neutral:
                return operands[1]
        return None


_NEUTRAL = {"add": (0, True), "subtract": (0, False), "multiply": (1, True), "floor_divide": (1, False)}
