"""For weights that are given at run time: the launches that depend on nothing else, and so need run only once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable

from tilestep.ir.printer import show
from tilestep.ir.symbols import Symbol
from tilestep.runtime.encoding import arguments
from tilestep.runtime.program import Allocation, Buffer, Jump, Launch, Program


def hoisted(program: Program) -> list[int]:
    """Their numbers. Afterwards, exactly the weights and what these launches write are `steady`."""
    if not any(buffer.allocation.steady for buffer in program.inputs):
        return []
    steps = program.steps
    edges = sorted(edge for at, step in enumerate(steps) if isinstance(step, Jump) for edge in (at + 1, step.target))
    launches = [(at, step, *_uses(step)) for at, step in enumerate(steps) if isinstance(step, Launch)]
    varying = {buffer.allocation for buffer in program.inputs + program.outputs if not buffer.allocation.steady}
    was_read: set[Allocation] = set()
    for at, launch, reads, writes in launches:
        numbers = [*launch.grid, *(word.number for word in arguments(launch)), *(a.nbytes for a in writes)]
        # A write in another block than the temporary's own may be skipped or repeated.
        is_conditional = any(bisect_right(edges, a.made_at) != bisect_right(edges, at) for a in writes)
        if is_conditional or writes & was_read or any(type(number) is Symbol for number in numbers):
            varying |= writes
        was_read |= reads
    known = -1
    while known < (known := len(varying)):  # a later write to a temporary can spoil what was made from it earlier
        for _, _, reads, writes in launches:
            if not varying.isdisjoint(reads | writes):
                varying |= writes
    for _, _, _, writes in launches:
        for allocation in writes:
            allocation.steady = allocation not in varying
    return [number for number, (_, _, _, writes) in enumerate(launches) if writes and not writes & varying]


def contents(program: Program, numbers: list[int]) -> dict[Allocation, Hashable]:
    """For each steady allocation, a value that is equal for those that hold the same, in other programs too."""
    known: dict[Allocation, Hashable] = {b.allocation: b.allocation.name for b in program.inputs if b.allocation.steady}
    for launch in (program.launches[number] for number in numbers):
        words = [(number, _identity(base, known)) for number, base in arguments(launch)]
        for position, arg in enumerate(launch.args):
            if type(arg) is Buffer and arg.allocation in _uses(launch)[1]:
                known[arg.allocation] = show(launch.function), launch.grid, *words, position, arg.allocation.nbytes
    return known


def _identity(base: object, known: dict[Allocation, Hashable]) -> Hashable:
    if not isinstance(base, Allocation):
        return None
    return known.get(base) if base.array is None else (base.array.strides, base.array.tobytes())


def _uses(launch: Launch) -> tuple[set[Allocation], set[Allocation]]:
    """What it only reads, and what it writes."""
    written, pairs = launch.function.written(), zip(launch.function.body.args, launch.args, strict=True)
    buffers = [(parameter in written, arg.allocation) for parameter, arg in pairs if type(arg) is Buffer]
    writes = {allocation for is_written, allocation in buffers if is_written}
    return {allocation for _, allocation in buffers} - writes, writes
