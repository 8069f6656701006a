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
    dot, count = dot_of(statement)[1], 4 // weights.itemsize
    a, last = statement.buffers[dot.scalars], dot.axes[-1]
    if not is_dense_along(a, last) or any(n % count != 0 for n in (statement.sizes[last], *a.strides[:last])):
        return in_words(program, *_with_one_depth(program, statement, weights, count))
    sizes = (*statement.sizes[:last], statement.sizes[last] // count)
    buffers = [buffer._replace(shape=sizes) for buffer in statement.buffers]
    strides = [stride if is_zero(stride) else stride // count for stride in a.strides[:last]]
    buffers[dot.scalars] = a._replace(dtype=ts.int32, shape=sizes, strides=(*strides, 1))
    buffers[dot.vectors] = buffers[dot.vectors]._replace(dtype=ts.int32)
    return replace(statement, sizes=sizes, buffers=buffers), np.ascontiguousarray(weights).view(ts.int32)


def _with_one_depth(program: Program, statement: Statement, weights: Array, count: int) -> tuple[Statement, Array]:
    """Copies each row to where its whole depth is one run, with zeros up to a multiple of `count`."""
    (number, dot), kept = dot_of(statement), statement.sizes[: len(statement.kept)]
    a, depth = statement.buffers[dot.scalars], statement.size(dot.axes)
    rows, padding = [axis for axis in statement.axes_of(a) if axis not in dot.axes], -depth % count
    copy = program.temporary([*[kept[axis] for axis in rows], depth + padding], a.dtype)
    filled, rest = (copy.view(*[slice(None)] * len(rows), part) for part in (slice(depth), slice(depth, None)))
    add_copy(program, a.transpose(*rows, *dot.axes), filled.split(len(rows), *a.shape[len(kept) :]), statement.label)
    add_loops(program, Statement(rest, rest.shape, [Literal(0, a.dtype)]))

    sizes = (*kept, depth + padding)
    buffers = [buffer._replace(shape=sizes, strides=buffer.strides[: len(sizes)]) for buffer in statement.buffers]
    strides = [copy.strides[rows.index(axis)] if axis in rows else 0 for axis in statement.kept]
    buffers[dot.scalars] = copy._replace(shape=sizes, strides=(*strides, 1))
    terms = [*statement.terms[:number], replace(dot, axes=dot.axes[:1]), *statement.terms[number + 1 :]]
    weights = np.pad(weights.reshape(*weights.shape[: len(kept)], depth), [(0, 0)] * len(kept) + [(0, padding)])
    return replace(statement, sizes=sizes, buffers=buffers, terms=terms), weights
