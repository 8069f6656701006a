"""How a compiled kernel is called: `i32 kernel(i64 *arguments, i64 *context)`, once for each worker.

A scalar argument takes one word. A tensor takes its address, and then its `run_time_numbers`.
The result is 0, `INTERRUPTED`, or one more than the position in `fallible` of the operation that failed.
"""

from collections.abc import Sequence
from enum import IntEnum

from tilestep.ir.nodes import READS, WRITES, Function, Op
from tilestep.ir.types import TensorType

INTERRUPTED = -1


class Context(IntEnum):
    """The words of a worker's context."""

    WORKER = 0  # three: its position in the grid
    WORKERS = 3  # three: the grid
    ARENA = 6  # its private memory, aligned to 64 bytes
    BARRIER = 7  # i32 (*)(context): waits for the other workers; not 0 if the launch has been abandoned
    POLL = 8  # i32 (*)(context): not 0 if the launch has been abandoned
    SIZE = 9


def run_time_numbers(type: TensorType, shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The words after a tensor's address: those sizes, then strides in elements, that its type leaves open."""
    numbers = zip((*shape, *strides), (*type.shape, *type.strides), strict=True)
    return [number for number, known in numbers if known is None]


def fallible(function: Function) -> list[Op]:
    return function.ops("check", *READS, *WRITES)
