"""Which numbers only a cluster's working vector core knows: those read from its tiles, and all that follows from them.

The other cores compute nonsense for these, and that must have no effect. They all still take the same path to every
product, barrier and flag between cores.
"""

from __future__ import annotations

from tilestep.backends.ascend import code
from tilestep.backends.ascend.chips import Pipe
from tilestep.backends.ascend.code import Instruction, Kernel, Loop, Statement
from tilestep.backends.ascend.scalars import Scalar, compute
from tilestep.ir.source import KernelError


def _spread(
    block: list[Statement], cause: Statement | None, numbers: set[Scalar], own: dict[Statement, Statement]
) -> None:
    """`own` gains each statement that depends on such a number, with the outermost one that does so around it."""
    for statement in block:
        reads = getattr(statement, "name", "") == "GetValue" or not numbers.isdisjoint(code.variables_read(statement))
        if because := cause or (statement if reads else None):
            own[statement] = because
            if isinstance(result := code.result_of(statement), Scalar):
                numbers.add(result)
        for inner in code.blocks_of(statement):
            _spread(inner, because, numbers, own)


def keep_sides_in_step(kernel: Kernel) -> None:
    numbers: set[Scalar] = set()
    own: dict[Statement, Statement] = {}
    before = -1
    while before < len(numbers):
        before = len(numbers)
        _spread(kernel.body, None, numbers, own)
    fault = Scalar("var", kernel.fault.dtype, value="own_fault")
    for statement, cause in own.items():
        if isinstance(statement, code.Meet) or (
            isinstance(statement, Instruction) and (statement.pipe or Pipe.S).on_cube
        ):
            raise KernelError(
                "a product or a barrier depends on a number from a tile, or from memory that the kernel writes, which "
                "the cube core cannot see; compute that number in an earlier launch",
                cause.where,  # type: ignore[union-attr]
            )
        if isinstance(statement, code.Check):
            statement.fault = fault
        elif isinstance(statement, Instruction) and statement.pipe is None:
            statement.guard &= code.LEAD
        elif isinstance(statement, Loop):
            statement.proceed &= code.LEAD
    if fault in kernel.fault_variables:
        unfailed = compute("equal", fault, 0)
        for statement in code.walk(kernel.body):
            if isinstance(statement, Loop) and statement in own:
                statement.proceed &= unfailed
            elif isinstance(statement, Instruction) and (
                statement.pipe in (Pipe.MTE2, Pipe.MTE3) or (statement.pipe is None and statement in own)
            ):
                statement.guard &= unfailed
