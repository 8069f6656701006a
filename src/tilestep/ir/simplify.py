"""Target-independent clean-up: state that a loop or branch never changes, invariant work, and dead code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilestep.ir.builder import Builder, Rewrite
from tilestep.ir.nodes import READS, Block, Function, Op, Value
from tilestep.ir.table import MARKS, OPS

_UNMARKED: dict[str, Rewrite] = dict.fromkeys(MARKS, lambda builder, x, *_, **__: x)


def simplify(function: Function, rewrites: Mapping[str, Rewrite] | None = None) -> Function:
    """A tidied copy, made by a builder with these `rewrites`."""
    copier = Copier(Builder({**_UNMARKED, **(rewrites or {})}))
    for arg in function.body.args:
        copier.values[arg] = copier.builder.block.add_arg(arg.type, arg.name)
    copier.copy(function.body)
    body = copier.builder.block
    _drop_dead(body, set())
    _hoist(body, [])
    return replace(function, body=body)


class Copier:
    """Replays blocks into a builder. `values` maps what the blocks use from outside, and gains their results."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.values: dict[Value, Any] = {}
        self._origins: dict[Value, Value] = {}

    def copy(self, block: Block) -> None:
        self._find_origins(block)
        self._copy(block)

    def _copy(self, block: Block) -> None:
        for op in block.ops:
            self.builder.where = op.where
            operands = [self.values[value] for value in op.operands]
            if op.name == "for":
                self._loop(op, operands)
            elif op.name == "if":
                self._branch(op, operands[0])
            else:
                result = self.builder.emit(op.name, *operands, **op.attrs)
                self.values.update(dict.fromkeys(op.results, result))
                if not OPS[op.name].pure:
                    self.builder.block.ops[-1].source = op

    def _loop(self, op: Op, operands: list[Value]) -> None:
        (body,), (start, stop, *initial) = op.blocks, operands
        index, *state = body.args
        self.values.update(zip(state, initial, strict=True))
        until = op.attrs.get("until")
        if until is None and None not in (start.constant, stop.constant):
            passes = range(start.constant, stop.constant, op.attrs["step"])
            if not passes[1:]:
                self.values[index] = start
                if passes:
                    self._copy(body)
                self.values.update(
                    zip(op.results, [self.values[v] for v in (body.yields if passes else state)], strict=True)
                )
                return
        changing = [i for i, arg in enumerate(state) if self._origin(body.yields[i]) is not arg or i == until]
        attrs = op.attrs if until is None else op.attrs | {"until": changing.index(until)}
        block = self.builder.enter()
        for arg in (index, *(state[i] for i in changing)):
            self.values[arg] = block.add_arg(arg.type)
        self._copy(body)
        self.builder.leave([self.values[body.yields[i]] for i in changing])
        loop = self.builder.control("for", [start, stop, *(initial[i] for i in changing)], [block], op.where, **attrs)
        self.values.update(zip(op.results, initial, strict=True))
        self.values.update(zip([op.results[i] for i in changing], loop.results, strict=True))

    def _branch(self, op: Op, condition: Value) -> None:
        if condition.constant is not None:
            taken = op.blocks[0 if condition.constant else 1]
            self._copy(taken)
            self.values.update(zip(op.results, [self.values[value] for value in taken.yields], strict=True))
            return
        changing = [i for i, result in enumerate(op.results) if self._origin(result) is result]
        blocks = []
        for block in op.blocks:
            self.builder.enter()
            self._copy(block)
            blocks.append(self.builder.leave([self.values[block.yields[i]] for i in changing]))
        branch = self.builder.control("if", [condition], blocks, op.where)
        self.values.update(zip(op.results, [self.values[value] for value in op.blocks[0].yields], strict=True))
        self.values.update(zip([op.results[i] for i in changing], branch.results, strict=True))

    def _origin(self, value: Value) -> Value:
        """Follows a value back through the loops and branches that pass it on unchanged."""
        return self._origins.get(value, value)

    def _find_origins(self, block: Block) -> None:
        for op in block.ops:
            for inner in op.blocks:
                self._find_origins(inner)
            for i, result in enumerate(op.results if op.blocks else ()):
                if op.name == "for":
                    source, other = self._origin(op.operands[2 + i]), op.blocks[0].args[1 + i]
                else:
                    source = other = self._origin(op.blocks[1].yields[i])
                self._origins[result] = source if self._origin(op.blocks[0].yields[i]) is other else result


def _drop_dead(block: Block, used: set[Value]) -> None:
    used.update(block.yields)
    kept = []
    for op in reversed(block.ops):
        for inner in op.blocks:
            _drop_dead(inner, used)
        if op.blocks:
            has_effect = any(inner.ops for inner in op.blocks)
        else:
            has_effect = not OPS[op.name].pure and op.name not in (*READS, "scratch")
        if has_effect or not used.isdisjoint(op.results):
            used.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]


def _hoist(block: Block, loops: list[Block]) -> None:
    """Moves invariant tile arithmetic out of loops. `loops` are the blocks that directly enclose an unbroken nest."""
    ops, block.ops = block.ops, []
    for op in ops:
        for inner in op.blocks:
            _hoist(inner, [*loops, block] if op.name == "for" else [])
        home = block
        if OPS[op.name].pure and op.result.shape:
            depth = max((value.block.depth for value in op.operands), default=0)
            home = op.result.block = next((outer for outer in loops if outer.depth >= depth), block)
        home.ops.append(op)
