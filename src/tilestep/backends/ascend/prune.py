"""Drops what nothing needs. Lowering leans on this: it makes each value in the plain way even if a user bypasses it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from tilestep.backends.ascend.code import (
    Check,
    Instruction,
    Kernel,
    Loop,
    Meet,
    Statement,
    Tensor,
    blocks_of,
    instructions,
    result_of,
    variables_read,
    walk,
)
from tilestep.backends.ascend.scalars import TRUE


def prune(kernel: Kernel) -> None:
    makers: dict[Any, list[Statement]] = defaultdict(list)
    parents = {child: parent for parent in walk(kernel.body) for block in blocks_of(parent) for child in block}
    pending: list[Statement] = []
    for statement in walk(kernel.body):
        makers[result := result_of(statement)].append(statement)
        if isinstance(statement, Check | Meet) or (isinstance(result, Tensor) and result.home is not None):
            pending.append(statement)
    needed: set[Statement] = set()
    while pending:
        if (statement := pending.pop()) not in needed:
            needed.add(statement)
            memory = [place for place, _ in statement.accesses()] if isinstance(statement, Instruction) else []
            pending += [maker for thing in (*variables_read(statement), *memory) for maker in makers.pop(thing, ())]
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
