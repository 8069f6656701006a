"""`repeat_interleave` and its gradient on CPU tensors, as functions that serve any sizes.

The tensors are "x", "repeats" unless there is one count, and "rows" if the result's size is known. Indices need no x.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tilestep.language as ts
from tilestep.ops.dense import add_copy
from tilestep.ops.repeat_interleave.counts import add_total, check_total
from tilestep.ops.repeat_interleave.gradient import add_gradient
from tilestep.ops.repeat_interleave.schedule import add_repeat
from tilestep.ops.repeat_interleave.shapes import folded, reads_in_place, repeated_shape
from tilestep.runtime.program import Buffer, Layout, Program
from tilestep.torch import internals
from tilestep.torch.plans import Run, Runner

MOST_INDICES = 1 << 13
_INDICES = np.arange(MOST_INDICES, dtype=np.int64)


class Form(NamedTuple):
    """What a program depends on besides its layouts. "indices" are those of x's rows, up to `MOST_INDICES`."""

    operation: Literal["repeat", "gradient", "indices", "total"]
    axis: int | None
    repeats: int | None  # if it is not in a tensor


def sized(rows: int) -> Tensor:
    """An input with no elements, whose shape brings the result's rows: the planner can then let those vary."""
    return internals.empty_strided((rows, 0), (0, 1), torch.uint8)


def _build(inputs: Mapping[str, Layout], threads: int, form: Form) -> Program:
    program, axis = Program.taking(inputs, threads=threads), form.axis
    first = program.inputs[0]
    counts = program.inputs["x" in inputs] if form.repeats is None else form.repeats
    counts = counts if isinstance(counts, int) or counts.shape else counts.view(None)
    rows = folded(first.shape, axis)[1]
    if form.operation == "total":
        assert not isinstance(counts, int)
        add_total(program, counts, rows, program.output("total", (), ts.int64))
        return program
    size = inputs["rows"].shape[0] if "rows" in inputs else rows * (form.repeats or 0)
    if form.operation == "gradient":
        check_total(counts, size, rows)
        dx = program.output("dx", repeated_shape(first.shape, axis, size), first.dtype)
        add_gradient(program, _dense(program, first), counts, axis, dx)
        return program
    check_total(counts, rows, size)
    if form.operation == "indices":
        first, axis = program.constant(_INDICES).view(slice(rows)), 0
    y = program.output("y", repeated_shape(first.shape, axis, size), first.dtype)
    if "x" not in inputs:
        add_repeat(program, None, counts, axis, y)
    elif first.is_dense or reads_in_place(first.shape, first.strides, axis, 1, first.dtype.itemsize):
        add_repeat(program, first, counts, axis, y)
    elif isinstance(counts, int):
        _add_spread(program, first, len(first.shape) if axis is None else axis + 1, counts, y)
    else:
        add_repeat(program, _dense(program, first), counts, axis, y)
    return program


def _dense(program: Program, x: Buffer) -> Buffer:
    if x.is_dense:
        return x
    _add_spread(program, x, 0, 1, copy := program.temporary(x.shape, x.dtype))
    return copy


def _add_spread(program: Program, x: Buffer, axis: int, count: int, out: Buffer) -> None:
    """Fills the dense `out` with the bits of x, along a new axis that has `count` copies."""
    # A stride that has become a symbol would make a gather of what is a broadcast, or a plain load.
    x = x._replace(strides=tuple([0 if stride == 0 else 1 if stride == 1 else stride for stride in x.strides]))
    x = x.view(*[slice(None)] * axis, None)
    shape, bits = repeated_shape(x.shape, axis, count), np.dtype(f"u{x.dtype.itemsize}")
    add_copy(program, x._replace(shape=shape, dtype=bits), out.reshape(*shape, dtype=bits))


RUNNER = Runner(_build)


def planned(given: Mapping[str, Tensor], form: Form) -> Run:
    """It gives nothing for tensors that need another plan."""
    if "rows" in given or form.repeats is not None:
        return RUNNER.plan(given, form)
    add_up = RUNNER.plan(given, form._replace(operation="total"))
    fill = RUNNER.plan({**given, "rows": sized(int(add_up([*given.values()])[0]))}, form)

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return (total := add_up(tensors)) and fill([*tensors, sized(total[0].item())])  # type: ignore[arg-type]

    return run
