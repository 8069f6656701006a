"""Keras's `Masking` layer, around a stack."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_BLOCK = 64


def _steps_first(buffer: Buffer, batch_first: bool, batched: bool) -> Buffer:
    if not batched:
        return buffer.view(slice(None), None)
    return buffer.transpose(1, 0, *range(2, len(buffer.shape))) if batch_first else buffer


def add_mask(program: Program, x: Buffer, mask_value: float) -> Buffer:
    """True for each step at which any input differs from `mask_value`."""
    mask = program.temporary(x.shape[:-1], ts.bool_)
    views = (_steps_first(buffer, False, len(x.shape) == 3) for buffer in (x, mask))
    program.launch(_find_mask, 1, *views, constants={"mask_value": mask_value}, seconds=0)
    return mask


def add_repeats(program: Program, y: Buffer, mask: Buffer, directions: int, batch_first: bool) -> None:
    """Where a stack outputs zero for a masked step, Keras repeats each direction's previous output."""
    y, mask = (_steps_first(buffer, batch_first, len(y.shape) == 3) for buffer in (y, mask))
    y = y.split(2, directions, y.shape[2] // directions)
    for d in range(directions):
        order = slice(None, None, -1 if d else 1)
        program.launch(_repeat_outputs, 1, y.view(order, slice(None), d), mask.view(order), seconds=0)


@kernel
def _find_mask(x: ts.Tensor, mask: ts.Tensor, *, mask_value: float) -> None:
    for step in ts.range(x.shape[0]):
        for row in ts.range(x.shape[1]):
            differs = ts.var(False)
            for first in ts.range(0, x.shape[2], _BLOCK):
                differs |= (x[step, row, ts.span(first, _BLOCK)] != mask_value).any()
            mask[step, row] = differs


@kernel
def _repeat_outputs(y: ts.Tensor, mask: ts.Tensor) -> None:
    for step in ts.range(1, y.shape[0]):
        for row in ts.range(y.shape[1]):
            with ts.when(~mask[step, row]):
                for first in ts.range(0, y.shape[2], _BLOCK):
                    y[step, row, ts.span(first, _BLOCK)] = y[step - 1, row, ts.span(first, _BLOCK)]
