"""Copies, fills and sums between a program's buffers."""

from __future__ import annotations

import tilestep.language as ts
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program

_WIDTH = 256
_SECONDS_PER_BYTE = 3e-11


def add_sum(program: Program, terms: Buffer | None, target: Buffer, accumulate: bool = False) -> None:
    """`target` (+)= `terms.sum(axis=0)`, converted to its type. It has up to three axes. No terms give zeros."""
    leading = (None,) * (3 - len(target.shape))
    terms, target = terms and terms.view(slice(None), *leading), target.view(*leading)
    seconds = (terms or target).size * target.dtype.itemsize * _SECONDS_PER_BYTE
    program.launch(_sum, target.shape[1::-1], terms, target, accumulate, seconds=seconds)


def add_copy(program: Program, source: Buffer | None, target: Buffer) -> None:
    add_sum(program, source and source.view(None), target)


@kernel(checked=False)
def _sum(terms: ts.Tensor | None, target: ts.Tensor, accumulate: ts.Tile) -> None:
    for first in ts.range(0, target.shape[2], _WIDTH):
        place = ts.worker(1), ts.worker(0), ts.span(first, _WIDTH)
        if terms is None:
            target[place] = 0
            continue
        total = ts.var(terms[0, *place], ts.arithmetic_type(terms.dtype))
        for term in ts.range(1, terms.shape[0]):
            total += terms[term, *place]
        with ts.when(accumulate):
            total += target[place]
        target[place] = total
