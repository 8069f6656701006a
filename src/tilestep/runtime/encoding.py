"""Writes a program as the table that the native entry point runs; `native.layout` gives its records."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tilestep.ir.symbols import Symbol
from tilestep.runtime import program as p
from tilestep.runtime.compiled import compiled
from tilestep.runtime.native.layout import ALIGNMENT, FIRST_ARRAY_BASE, MOST_BUNDLED, Table
from tilestep.runtime.threads import RUNTIME

_WORTH_A_THREAD = 2e-6  # seconds
_UNKNOWN_NANOSECONDS = 1 << 40


class _Call(NamedTuple):
    """What the team does between two meetings of all its threads."""

    number: int
    launch: p.Launch  # for its grid, gang and seconds
    address: int
    arena_bytes: int
    pairs: list[int]


def encode(program: p.Program, hosted: bool) -> list[int]:
    """Compiles the kernels."""
    limit, buffers = program.threads, program.inputs + program.outputs
    bases = {buffer.allocation: FIRST_ARRAY_BASE + i for i, buffer in enumerate(buffers)}
    table = [0] * Table.SIZE
    for buffer in buffers:
        table += [id(buffer.dtype), len(buffer.shape), buffer.allocation.written, *buffer.bounds(), *buffer.shape]
        table += [stride * buffer.dtype.itemsize for stride in buffer.strides]
    arena_bytes = 0
    for number, launch, address, arena, pairs in map(_bundled, _side_by_side(program, bases)):
        threads, arena = _threads(launch, limit), -(-arena // ALIGNMENT) * ALIGNMENT
        nanoseconds = _UNKNOWN_NANOSECONDS if launch.seconds is None else math.floor(launch.seconds * 1e9)
        elastic = launch.function.options.elastic and launch.gang == launch.grid[0]  # only the first axis may shrink
        table += [address, *launch.grid, launch.gang, elastic, threads]
        table += [nanoseconds, arena, number, len(pairs) // 2, *pairs]
        table[Table.LAUNCHES] += 1
        table[Table.THREADS] = max(table[Table.THREADS], threads)
        table[Table.MOST_WORDS] = max(table[Table.MOST_WORDS], len(pairs) // 2)
        arena_bytes = max(arena_bytes, arena * threads)
    needed = program.temporary_bytes + arena_bytes
    table[Table.WORKSPACE_BYTES] = needed + ALIGNMENT if needed else 0
    table[Table.TEAM], table[Table.ARENAS_AT] = RUNTIME.team_address, program.temporary_bytes
    table[Table.INPUTS], table[Table.OUTPUTS] = len(program.inputs), len(program.outputs)
    table[Table.ALIASED], table[Table.HOSTED] = program.aliased, hosted
    return table


def _side_by_side(program: p.Program, bases: dict[p.Allocation, int]) -> Iterator[list[_Call]]:
    group: list[_Call] = []
    for number, launch in enumerate(program.launches):
        joins = launch.alongside and 0 < len(group) < MOST_BUNDLED and launch.grid == group[0].launch.grid == (1, 1, 1)
        if group and not joins:
            yield group
            group = []
        pairs = [word for arg in launch.args for word in _words(arg, bases)]
        group.append(_Call(number, launch, *compiled(launch.function), pairs))
    if group:
        yield group


def _bundled(calls: list[_Call]) -> _Call:
    if len(calls) == 1:
        return calls[0]
    starts = accumulate((1 + len(call.pairs) // 2 for call in calls[:-1]), initial=len(calls))
    pairs = [word for start in starts for word in (0, start)]
    pairs += [word for call in calls for word in (0, call.address, *call.pairs)]
    times = [call.launch.seconds for call in calls if call.launch.seconds is not None]
    launch = calls[0].launch._replace(grid=(len(calls), 1, 1), seconds=sum(times) if len(times) == len(calls) else None)
    return _Call(calls[0].number, launch, RUNTIME.bundle(), max(call.arena_bytes for call in calls), pairs)


def _threads(launch: p.Launch, limit: int) -> int:
    if launch.gang == 1 and launch.seconds is not None:
        limit = max(1, min(limit, math.floor(launch.seconds / _WORTH_A_THREAD)))
    return max(1, min(limit, math.prod(launch.grid)) // launch.gang) * launch.gang


def _words(arg: Any, bases: dict[p.Allocation, int]) -> list[int]:
    """A (base, addend) pair for each word of one argument."""
    if type(arg) is not p.Buffer:
        if type(arg) not in (int, Symbol):
            return [0, int.from_bytes(np.asarray(arg).tobytes(), "little", signed=True)]
        if not -(1 << 63) <= arg < 1 << 63:
            raise OverflowError(f"the argument {arg} does not fit in int64")
        return [0, arg]
    allocation = arg.allocation
    if allocation.array is not None:
        pairs = [0, allocation.array.ctypes.data + arg.offset]
    else:
        pairs = [1 if allocation.kind == "temporary" else bases[allocation], allocation.start + arg.offset]
    for number in arg.shape + arg.strides:
        pairs += (0, number)
    return pairs
