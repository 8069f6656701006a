"""A program as exported code runs it: on one thread, with each number a function of the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilestep.backends.cpu.interface import run_time_numbers
from tilestep.ir.nodes import Function
from tilestep.ir.types import DType
from tilestep.runtime.program import Allocation, Buffer, Launch, Program

MAX_STEPS = (1 << 31) - 1
# A program is built for each of these. Two fix a line, and the third checks it.
PROBES = (MAX_STEPS, MAX_STEPS - 1, 1_234_567_891)


class Line(NamedTuple):
    """`per_step * steps + fixed`."""

    per_step: int
    fixed: int


class Word(NamedTuple):
    """One word of a kernel's arguments: a number, or that many bytes into an allocation."""

    number: Line
    base: Allocation | None = None


class Call(NamedTuple):
    function: Function
    grid: list[Line]
    words: list[Word]


class Argument(NamedTuple):
    """An array of the caller's."""

    allocation: Allocation
    dtype: DType
    shape: list[Line]
    strides: list[Line] | None  # in elements; None if dense
    low: Line  # the bytes that it spans, from its first element
    high: Line
    is_state: bool  # an initial state: it may be NULL, or the array that receives the final one


@dataclass
class Outline:
    has_steps: bool
    aliased: bool
    arguments: list[Argument] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    temporaries: dict[Allocation, set[Line]] = field(default_factory=dict)  # where each one's views end


def outline(programs: Sequence[Program], states: Sequence[str] = ()) -> Outline:
    """Of one program, or of the same program built for each of `PROBES`."""
    first = programs[0]
    result = Outline(len(programs) > 1, first.aliased)
    for buffers in zip(*(program.inputs + program.outputs for program in programs), strict=True):
        buffer, allocation = buffers[0], buffers[0].allocation
        strides = None if buffer.is_dense else _lines([b.strides for b in buffers])
        low, high = _lines([b.bounds() for b in buffers])
        is_state = allocation.kind == "input" and allocation.name in states
        shape = _lines([b.shape for b in buffers])
        result.arguments.append(Argument(allocation, buffer.dtype, shape, strides, low, high, is_state))
    _require(
        all([a.function for a in program.launches] == [a.function for a in first.launches] for program in programs)
    )
    # A fixed program keeps its own layout, in which temporaries may take one another's place.
    workspace = None if result.has_steps else Allocation("temporary")
    for launches in zip(*(program.launches for program in programs), strict=True):
        words = []
        for i, args in enumerate(zip(*(launch.args for launch in launches), strict=True)):
            words += _words(launches[0].function.body.args[i].type, args, workspace, result.temporaries)
        result.calls.append(Call(launches[0].function, _lines([_grid(launch) for launch in launches]), words))
    return result


def _grid(launch: Launch) -> tuple[int, ...]:
    if launch.gang == 1:
        return launch.grid
    if not launch.function.options.elastic:
        raise ValueError(
            f"{launch.gang} workers meet at the barriers of {launch.function.name}, and exported code has one thread; "
            "launch it with one worker to a barrier, or mark it elastic if it gives the same result that way"
        )
    return (1, *launch.grid[1:])


def _words(
    kind: Any, args: Sequence[Any], workspace: Allocation | None, ends: dict[Allocation, set[Line]]
) -> list[Word]:
    if type(args[0]) is not Buffer:
        scalars = [np.asarray(arg, np.int64 if type(arg) is int else None) for arg in args]
        return [Word(_lines([[int.from_bytes(scalar.tobytes(), "little", signed=True)] for scalar in scalars])[0])]
    base, start = args[0].allocation, 0
    if base.kind == "temporary":
        base, start = (workspace, base.start) if workspace else (base, 0)
        ends.setdefault(base, set()).update(_lines([[start + buffer.bounds()[1]] for buffer in args]))
    address, *numbers = _lines(
        [[start + buffer.offset, *run_time_numbers(kind, buffer.shape, buffer.strides)] for buffer in args]
    )
    return [Word(address, base), *map(Word, numbers)]


def _lines(samples: Sequence[Sequence[int]]) -> list[Line]:
    """`samples` holds the same numbers from each program."""
    lines = []
    for values in zip(*samples, strict=True):
        per_step = values[0] - values[1] if len(values) > 1 else 0
        fixed = values[0] - per_step * PROBES[0]
        _require(all(value == per_step * steps + fixed for value, steps in zip(values, PROBES, strict=False)))
        lines.append(Line(per_step, fixed))
    return lines


def _require(linear: bool) -> None:
    if not linear:
        raise ValueError("this stack's schedule depends on the number of steps; export it with a fixed number")
