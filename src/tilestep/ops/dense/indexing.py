"""Scatters and running sums, in which each element may depend on those before it."""

from __future__ import annotations

from collections.abc import Sequence

import tilestep.language as ts
from tilestep.ops.dense.nest import COMBINE, checked_index
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_COLUMNS = 256
_SECONDS_PER_ELEMENT = 3e-10


def add_scatter(program: Program, indices: Sequence[Buffer], updates: Buffer, out: Buffer, combine: str | None) -> None:
    """Puts the rows of `updates`, in order, where the indices say in `out`, which is [*indexed, columns]."""
    constants, seconds = {"combine": combine}, updates.size * _SECONDS_PER_ELEMENT
    workers = ts.cdiv(out.shape[-1], _COLUMNS)
    program.launch(scatter, workers, out, list(indices), updates, constants=constants, seconds=seconds)


@kernel(checked=False)
def scatter(out: ts.Tensor, indices: Sequence[ts.Tensor], updates: ts.Tensor, *, combine: str | None) -> None:
    columns = ts.span(ts.worker() * _COLUMNS, _COLUMNS)
    for row in ts.range(updates.shape[0]):
        place = *[checked_index(index[row], size) for index, size in zip(indices, out.shape, strict=False)], columns
        out[place] = COMBINE[combine](out[place], updates[row, columns]) if combine else updates[row, columns]


def add_cumsum(program: Program, x: Buffer, out: Buffer) -> None:
    """Along the second of three axes."""
    seconds = x.size * _SECONDS_PER_ELEMENT
    if x.shape[2] == 1:
        program.launch(cumsum_along, x.shape[0], x.transpose(0, 1), out.transpose(0, 1), seconds=seconds)
    else:
        program.launch(cumsum_across, (ts.cdiv(x.shape[2], _COLUMNS), x.shape[0]), x, out, seconds=seconds)


def _total_type(x: ts.Tensor) -> ts.DType:
    """Each rounding error of a running sum stays in all that follow, so floats are summed in float64, as in PyTorch."""
    return ts.float64 if x.dtype in ts.FLOATS else x.dtype


@kernel(checked=False)
def cumsum_along(x: ts.Tensor, out: ts.Tensor) -> None:
    dtype = _total_type(x)
    total = ts.var(0, dtype)
    for first in ts.range(0, x.shape[1], _COLUMNS):
        part = ts.worker(), ts.span(first, _COLUMNS)
        out[part] = x[part].cumsum(dtype=dtype) + total
        total.set(total + x[part].astype(dtype).sum().astype(dtype))


@kernel(checked=False)
def cumsum_across(x: ts.Tensor, out: ts.Tensor) -> None:
    columns = ts.span(ts.worker(0) * _COLUMNS, _COLUMNS)
    total = ts.var(ts.zeros(_COLUMNS, _total_type(x)))
    for step in ts.range(x.shape[1]):
        total += x[ts.worker(1), step, columns]
        out[ts.worker(1), step, columns] = total
