"""Drops what nothing needs. Lowering leans on this: it makes each value in the plain way even if a user bypasses it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tilestep.backends.ascend.code import (
    Assign,
    Branch,
    Check,
    Instruction,
    Kernel,
    Let,
    Loop,
    Meet,
    Statement,
    Tensor,
    blocks_of,
    instructions,
    walk,
)
from tilestep.backends.ascend.scalars import TRUE, Scalar
from tilestep.ir.source import KernelError


def _variables(statement: Statement) -> Iterator[Scalar]:
    """Those that it reads."""
    scalars: Any = ()
    match statement:
        case Instruction():
            scalars = statement.scalars()
        case Loop():
            scalars = statement.start, statement.stop
        case Let(value=value) | Check(holds=value) | Branch(condition=value):
            scalars = (value,)
    return (variable for value in scalars for variable in value.variables())


def _result(statement: Statement) -> Any:
    match statement:
        case Instruction(operands=(first, *_)):
            return first if isinstance(first, Scalar) else first[0]
        case Let():
            return statement.variable
    return statement.view.tile if isinstance(statement, Assign) else None


def prune(kernel: Kernel) -> None:
    makers: dict[Any, list[Statement]] = defaultdict(list)
    parents = {child: parent for parent in walk(kernel.body) for block in blocks_of(parent) for child in block}
    pending: list[Statement] = []
    for statement in walk(kernel.body):
        makers[result := _result(statement)].append(statement)
        if isinstance(statement, Check | Meet) or (isinstance(result, Tensor) and result.home is not None):
            pending.append(statement)
    needed: set[Statement] = set()
    while pending:
        if (statement := pending.pop()) not in needed:
            needed.add(statement)
            memory = [place for place, _ in statement.accesses()] if isinstance(statement, Instruction) else []
            pending += [maker for thing in (*_variables(statement), *memory) for maker in makers.pop(thing, ())]
            pending += [parents[statement]] if statement in parents else []
    for block in [kernel.body, *(block for statement in walk(kernel.body) for block in blocks_of(statement))]:
        block[:] = [statement for statement in block if statement in needed]
    _pack_private(kernel)
    if not kernel.faults:
        _forget_faults(kernel)


def _pack_private(kernel: Kernel) -> None:
    used = {place for instruction in instructions(kernel.body) for place, _ in instruction.accesses()}
    kernel.private, end = [tensor for tensor in kernel.private if tensor in used], 0
    for tensor in kernel.private:
        tensor.offset, tensor.low, tensor.high = end, end, end + tensor.high - tensor.low
        end = tensor.high


def _forget_faults(kernel: Kernel) -> None:
    """With no check to fail, guards need not ask."""
    for statement in walk(kernel.body):
        if isinstance(statement, Loop):
            statement.proceed = TRUE
        elif isinstance(statement, Instruction) and kernel.fault in statement.guard.variables():
            statement.guard = statement.guard.args[0] if statement.guard.op == "bitwise_and" else TRUE


def refuse_private_control(kernel: Kernel) -> None:
    """The cores of a cluster must take the same path, and only one of them can read a vector tile."""
    private = {i.operands[0] for i in instructions(kernel.body) if i.name == "GetValue"}
    lets = [statement for statement in walk(kernel.body) if isinstance(statement, Let)]
    while more := {let.variable for let in lets if not private.isdisjoint(_variables(let))} - private:
        private |= more
    for statement in walk(kernel.body):
        shared = isinstance(statement, Instruction) and (statement.pipe is None or statement.pipe.on_cube)
        if (shared or isinstance(statement, Loop | Branch | Check)) and not private.isdisjoint(_variables(statement)):
            raise KernelError(
                "this depends on a number from a tile, or from memory that the kernel writes, which the cube core "
                "cannot see; in a kernel with products or barriers, compute it in an earlier launch",
                statement.where,  # type: ignore[union-attr]
            )
