"""How a compiled kernel is called: `i32 kernel(i64 *arguments, i64 *context)`, once for each worker.

A scalar argument takes one word. A tensor takes its address, then its shape, then its strides in elements.
The result is 0, `INTERRUPTED`, or one more than the position in `fallible` of the operation that failed.
"""

from enum import IntEnum

from tilestep.ir.nodes import READS, WRITES, Function, Op

INTERRUPTED = -1


class Context(IntEnum):
    """The words of a worker's context."""

    WORKER = 0  # three: its position in the grid
    WORKERS = 3  # three: the grid
    ARENA = 6  # its private memory, aligned to 64 bytes
    BARRIER = 7  # i32 (*)(context): waits for the other workers; not 0 if the launch has been abandoned
    POLL = 8  # i32 (*)(context): not 0 if the launch has been abandoned
    SIZE = 9


def fallible(function: Function) -> list[Op]:
    return function.ops("check", *READS, *WRITES)
