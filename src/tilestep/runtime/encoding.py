"""Writes a program as the table that the native entry point runs; `native.layout` gives its records."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.cpu.interface import run_time_numbers
from tilestep.ir.symbols import Record, Symbol, maximum, minimum
from tilestep.ir.types import TensorType
from tilestep.runtime.compiled import Compiled, compiled
from tilestep.runtime.native.layout import ALIGNMENT, FIRST_ARRAY_BASE, MOST_BUNDLED, WORKSPACE_BASE, Step, Table
from tilestep.runtime.placement import place
from tilestep.runtime.program import Allocation, Buffer, Jump, Launch, Program
from tilestep.runtime.template import Gaps, Launches, Template

_WORTH_A_THREAD = 2e-6  # seconds
_UNKNOWN_NANOSECONDS = 1 << 40


class Word(NamedTuple):
    """One word of a kernel's arguments: a number, or the address that many bytes into an allocation or a kernel."""

    number: int
    base: Allocation | Compiled | None = None


def arguments(launch: Launch) -> list[Word]:
    words = []
    for parameter, arg in zip(launch.function.body.args, launch.args, strict=True):
        if isinstance(parameter.type, TensorType):
            words.append(Word(arg.offset, arg.allocation))
            words += map(Word, run_time_numbers(parameter.type, arg.shape, arg.strides))
        else:
            words.append(Word(bits_of(arg)))
    return words


def bits_of(number: Any) -> int:
    """A scalar argument as a word."""
    if type(number) not in (int, Symbol):
        return int.from_bytes(np.asarray(number).tobytes(), "little", signed=True)
    if type(number) is int and not -(1 << 63) <= number < 1 << 63:
        raise OverflowError(f"the argument {number} does not fit in int64")
    return number


class _Call(NamedTuple):
    """What the team does between two meetings of all its threads."""

    position: int  # among the program's steps
    number: int  # among its launches
    launch: Launch  # for its grid, gang and seconds
    kernel: Compiled | None  # None for a bundle
    arena_bytes: int  # of each thread
    words: list[Word]


def encode(program: Program, hosted: bool, record: Record | None = None) -> Template:
    """Compiles the kernels. `record` is that of the program's symbols, if it has any."""
    buffers, launches = program.inputs + program.outputs, program.launches
    code = compiled([launch.function for launch in launches])
    steps = list(_steps(program, [kernel for kernel, _ in code]))
    calls = [step for _, step in steps if isinstance(step, _Call)]
    threads = {call.number: _threads(call.launch, program.threads) for call in calls}
    placement = place(program, {c.number: c.arena_bytes * threads[c.number] for c in calls if c.arena_bytes})
    writer = _Writer(buffers, placement.starts)
    table = writer.table
    table[Table.FIRST_STEP], records = len(table), {}
    for position, step in steps:
        records[position] = len(table)
        if isinstance(step, Jump):
            flags = [Word(step.flag.offset, step.flag.allocation)] if step.flag else []
            table += [0] * Step.WORDS
            writer.add_arguments(flags)
        else:
            writer.add_call(step, threads[step.number], placement.arenas.get(step.number, 0))
    table[Table.END] = records[len(launches) + len(program.jumps)] = len(table)
    for position, step in steps:
        if isinstance(step, Jump):
            table[records[position] + Step.TARGET] = records[step.target]
    table[Table.WORKSPACE_BYTES] = placement.nbytes + minimum(placement.nbytes, ALIGNMENT)  # room to align it
    table[Table.INPUTS], table[Table.OUTPUTS] = len(program.inputs), len(program.outputs)
    table[Table.ALIASED], table[Table.HOSTED] = program.aliased, hosted

    places = [place for place, word in enumerate(table) if type(word) is Symbol]
    sizes = Gaps(places, [table[place].slot for place in places])
    return Template(
        np.array([0 if type(word) is Symbol else word for word in table], np.int64),
        (record or Record([])).replay_of(table),
        sizes,
        list(writer.kernels),
        writer.kernel_gaps,
        [allocation.array for allocation in writer.constants if allocation.array is not None],
        writer.constant_gaps,
        [(buffer.allocation.name, buffer.dtype) for buffer in buffers],
        Launches([a.function.name for a in launches], [a.label for a in launches], [failures for _, failures in code]),
        program.notes,
    )


class _Writer:
    def __init__(self, buffers: list[Buffer], starts: dict[Allocation, int]) -> None:
        self.bases = {buffer.allocation: FIRST_ARRAY_BASE + i for i, buffer in enumerate(buffers)}
        self.starts = starts
        self.kernels: dict[Compiled | None, int] = {}
        self.constants: dict[Allocation, int] = {}
        self.kernel_gaps, self.constant_gaps = Gaps([], []), Gaps([], [])
        self.table: list[Any] = [0] * Table.SIZE
        for buffer in buffers:
            self.table += [0, len(buffer.shape), buffer.allocation.written, *buffer.bounds(), *buffer.shape]
            self.table += [stride * buffer.dtype.itemsize for stride in buffer.strides]

    def add_call(self, call: _Call, threads: int, arena: int) -> None:
        table, launch = self.table, call.launch
        nanoseconds = _UNKNOWN_NANOSECONDS if launch.seconds is None else math.floor(launch.seconds * 1e9)
        elastic = launch.function.options.elastic and launch.gang == launch.grid[0]  # only the first axis may shrink
        self._add_address(self.kernel_gaps, self.kernels, call.kernel, 0)
        table += [*launch.grid, launch.gang, elastic, threads, nanoseconds, arena, call.arena_bytes, call.number]
        self.add_arguments(call.words)
        table[Table.THREADS] = maximum(table[Table.THREADS], threads)

    def add_arguments(self, words: list[Word]) -> None:
        table = self.table
        table.append(len(words))
        table[Table.MOST_WORDS] = max(table[Table.MOST_WORDS], len(words))
        for number, base in words:
            if base is None:
                table += 0, number
            elif isinstance(base, Compiled):
                table.append(0)
                self._add_address(self.kernel_gaps, self.kernels, base, number)
            elif base.kind == "constant":
                table.append(0)
                self._add_address(self.constant_gaps, self.constants, base, number)
            elif base.kind == "temporary":
                table += WORKSPACE_BASE, self.starts[base] + number
            else:
                table += self.bases[base], number

    def _add_address(self, gaps: Gaps, known: dict[Any, int], item: Any, offset: int) -> None:
        gaps.places.append(len(self.table))
        gaps.sources.append(known.setdefault(item, len(known)))
        self.table.append(offset)


def _steps(program: Program, kernels: list[Compiled]) -> Iterator[tuple[int, _Call | Jump]]:
    """With their positions. Launches of one worker that may run side by side become one call."""
    group: list[_Call] = []
    numbered = enumerate(kernels)
    for position, step in enumerate(program.steps):
        joins = isinstance(step, Launch) and step.alongside and 0 < len(group) < MOST_BUNDLED
        if group and not (joins and isinstance(step, Launch) and step.grid == group[0].launch.grid == (1, 1, 1)):
            yield group[0].position, _bundled(group)
            group = []
        if isinstance(step, Jump):
            yield position, step
        else:
            number, kernel = next(numbered)
            arena_bytes = -(-kernel.arena_bytes // ALIGNMENT) * ALIGNMENT
            group.append(_Call(position, number, step, kernel, arena_bytes, arguments(step)))
    if group:
        yield group[0].position, _bundled(group)


def _bundled(calls: list[_Call]) -> _Call:
    if len(calls) == 1:
        return calls[0]
    words = [*map(Word, accumulate((1 + len(call.words) for call in calls[:-1]), initial=len(calls)))]
    words += [word for call in calls for word in (Word(0, call.kernel), *call.words)]
    times = [call.launch.seconds for call in calls if call.launch.seconds is not None]
    launch = calls[0].launch._replace(grid=(len(calls), 1, 1), seconds=sum(times) if len(times) == len(calls) else None)
    return calls[0]._replace(launch=launch, kernel=None, arena_bytes=max(c.arena_bytes for c in calls), words=words)


def _threads(launch: Launch, limit: int) -> int:
    if launch.gang == 1 and launch.seconds is not None:
        limit = minimum(limit, math.floor(launch.seconds / _WORTH_A_THREAD))
    return maximum(1, minimum(limit, math.prod(launch.grid)) // launch.gang) * launch.gang
