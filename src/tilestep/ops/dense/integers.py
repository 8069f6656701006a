"""Products of narrow integers, which CPUs multiply two or four to a word."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

import tilestep.language as ts
from tilestep.ops.dense.loops import add_copy, add_loops
from tilestep.ops.dense.nest import is_dense_along
from tilestep.ops.dense.statement import Literal, Statement, dot_of
from tilestep.runtime.arrays import Array
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import is_zero

PACKED_TYPES = ((ts.int16, ts.int16), (ts.uint8, ts.int8))


def in_words(program: Program, statement: Statement, weights: Array) -> tuple[Statement, Array]:
    """The same product of narrow integers, on 32-bit words that hold neighbours along the last axis of its depth."""
    (number, dot), sizes = dot_of(statement), list(statement.sizes)
    a, count = statement.buffers[dot.scalars], 4 // weights.itemsize
    axes, last = list(dot.axes), dot.axes[-1]
    if not is_dense_along(a, last) or any(n % count != 0 for n in (sizes[last], *a.strides[:last])):
        # Each row is copied to where its whole depth is one run of whole words.
        depth, rows = statement.size(axes), [axis for axis in statement.axes_of(a) if axis not in axes]
        copy = program.temporary([*[sizes[axis] for axis in rows], depth + -depth % count], a.dtype)
        whole, leading = len(rows), [slice(None)] * len(rows)
        add_copy(
            program,
            a.transpose(*rows, *axes),
            copy.view(*leading, slice(depth)).split(whole, *sizes[axes[0] :]),
            statement.label,
        )
        add_loops(
            program, Statement(rest := copy.view(*leading, slice(depth, None)), rest.shape, [Literal(0, a.dtype)])
        )
        a = copy._replace(
            strides=(*[copy.strides[rows.index(axis)] if axis in rows else 0 for axis in statement.kept], 1)
        )
        weights = weights.reshape(*weights.shape[: axes[0]], depth)
        weights = np.pad(weights, [(0, 0)] * axes[0] + [(0, -depth % count)])
        axes, last, sizes = axes[:1], axes[0], [*sizes[: axes[0]], copy.shape[-1]]
    sizes[last] //= count
    buffers = [each._replace(shape=tuple(sizes), strides=each.strides[: len(sizes)]) for each in statement.buffers]
    strides = [stride if is_zero(stride) else stride // count for stride in a.strides[:last]]
    buffers[dot.scalars] = a._replace(dtype=ts.int32, shape=tuple(sizes), strides=(*strides, 1))
    buffers[dot.vectors] = buffers[dot.vectors]._replace(dtype=ts.int32)
    terms = [*statement.terms[:number], replace(dot, axes=tuple(axes)), *statement.terms[number + 1 :]]
    return replace(statement, sizes=tuple(sizes), buffers=buffers, terms=terms), np.ascontiguousarray(weights).view(
        ts.int32
    )
