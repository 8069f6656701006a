"""Runs a program on the checking interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilestep.backends.interpreter import Memory, interpret
from tilestep.ir.table import poison
from tilestep.ir.types import TileType
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Allocation, Buffer, Jump, Program


def run(program: Program, *given: Any) -> tuple[Array, ...] | None:
    """Takes and gives what the native entry point does, but raises its errors."""
    memory, buffers = Memory(), program.inputs + program.outputs
    arrays: list[Any] = [*given, *[None] * len(buffers)][: len(buffers)]
    for i, buffer in enumerate(buffers):
        if arrays[i] is None and i >= len(program.inputs):
            arrays[i] = poison(TileType(buffer.dtype, buffer.shape))
            memory.add_fresh(arrays[i])
        elif not buffer.fits(arrays[i]):
            return None
    for i, buffer in enumerate(buffers):
        others = arrays[:i] + arrays[i + 1 :] if buffer.allocation.written and not program.aliased else []
        if any(np.may_share_memory(arrays[i], other) for other in others):
            return None
    homes = {buffer.allocation: array for buffer, array in zip(buffers, arrays, strict=True)}
    steps, position = program.steps, 0
    while position < len(steps):
        step = steps[position]
        position += 1
        if not isinstance(step, Jump):
            interpret(step.function, step.grid, _resolved(step.args, homes, memory), memory)
        elif step.flag is None or not _resolved([step.flag], homes, memory)[0].item():
            position = step.target
    return tuple(arrays[len(program.inputs) :])


def _resolved(args: Sequence[Any], homes: dict[Allocation, Array], memory: Memory) -> list[Any]:
    """With an array for each buffer. Temporaries share no memory here, so that a read of an unwritten one shows."""
    for arg in args:
        if type(arg) is Buffer and (allocation := arg.allocation) not in homes:
            if allocation.array is None:
                homes[allocation] = np.full(allocation.nbytes, 0xFF, np.uint8)
                memory.add_fresh(homes[allocation])
            else:
                homes[allocation] = allocation.array
    return [_view(arg, homes[arg.allocation]) if type(arg) is Buffer else arg for arg in args]


def _view(buffer: Buffer, home: Array) -> Array:
    if not buffer.size:
        return np.empty(buffer.shape, buffer.dtype)
    first = home[(slice(1),) * home.ndim + (None,)].reshape(1).view(np.uint8)
    start = as_strided(first, (2, buffer.dtype.itemsize), (buffer.offset, 1))[1]
    strides = [stride * buffer.dtype.itemsize for stride in buffer.strides]
    return as_strided(start, (*buffer.shape, buffer.dtype.itemsize), (*strides, 1)).view(buffer.dtype)[..., 0]
