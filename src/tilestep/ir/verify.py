"""Checks that a function is well formed, which the tracer and every pass must keep it."""

from __future__ import annotations

from tilestep.ir.nodes import Block, Function, Op, Value
from tilestep.ir.source import KernelError
from tilestep.ir.table import OPS


def verify(function: Function) -> None:
    _verify_block(function.body, set())


def _verify_block(block: Block, defined: set[Value]) -> None:
    defined.update(block.args)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise KernelError(f"malformed IR: {op.name} uses a value before it is defined", op.where)
        for inner in op.blocks:
            _verify_block(inner, defined)
        if any(types != [value.type for value in op.results] for types in _result_types(op)):
            raise KernelError(f"malformed IR: the results of {op.name} have the wrong types", op.where)
        defined.update(op.results)
    if not defined.issuperset(block.yields):
        raise KernelError("malformed IR: a block yields a value that it cannot see")
    defined.difference_update(block.args, *(op.results for op in block.ops))


def _result_types(op: Op) -> list[list[object]]:
    """Everything that says what the results' types are."""
    if infer := OPS[op.name].infer:
        type = infer(*(value.type for value in op.operands), **op.attrs)
        return [[] if type is None else [type]]
    groups = [block.yields for block in op.blocks]
    if op.name == "for":
        groups += [list(op.operands[2:]), op.blocks[0].args[1:]]
    return [[value.type for value in group] for group in groups]
