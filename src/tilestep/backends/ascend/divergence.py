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


def _dependents(kernel: Kernel, name: str) -> dict[Statement, Statement]:
    """Each statement that depends on a number from instruction `name`, with the outermost such one around it."""
    numbers: set[Scalar] = set()
    found: dict[Statement, Statement] = {}

    def spread(block: list[Statement], cause: Statement | None) -> None:
        for statement in block:
            reads = getattr(statement, "name", "") == name or not numbers.isdisjoint(code.variables_read(statement))
            if because := cause or (statement if reads else None):
                found[statement] = because
                if isinstance(result := code.result_of(statement), Scalar):
                    numbers.add(result)
            for inner in code.blocks_of(statement):
                spread(inner, because)

    before = -1
    while before < len(numbers):
        before = len(numbers)
        spread(kernel.body, None)
    return found


def keep_barriers_in_step(kernel: Kernel) -> None:
    """A core whose check has failed reads zeros from then on, and must still reach each barrier that the others do."""
    if not any(isinstance(s, code.Check) and s.fault is kernel.fault for s in code.walk(kernel.body)):
        return
    for statement, cause in _dependents(kernel, "read").items():
        if isinstance(statement, code.Meet):
            raise KernelError(
                "a barrier depends on a number from memory, in a kernel with checks, and a core whose check failed "
                "would leave the others waiting; pass that number as an argument, or move the checks to an earlier "
                "launch and use checked=False",
                cause.where,  # type: ignore[union-attr]
            )


def keep_cores_in_step(kernel: Kernel) -> None:
    own = _dependents(kernel, "GetValue")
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
