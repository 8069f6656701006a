"""Statements with a product: matrix products and convolutions, with the elementwise work that follows them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ops.dense.constants import contents, shared_copy
from tilestep.ops.dense.loops import add_copy, add_loops, block_for, share
from tilestep.ops.dense.nest import Arguments, Nest, Place, describe, is_dense_along
from tilestep.ops.dense.statement import Dot, Literal, Statement, copying, tidied
from tilestep.runtime.arrays import Array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_symbol, is_zero, recorded

_PACKED_AT_ONCE = 64  # of the depth
_ROWS = 96  # that meet a panel while it is in the nearest caches
_VECTORS_PER_SECOND = 6e9  # of multiply-adds
_SECONDS_PER_BYTE = 1.5e-11
_PACKED_TYPES = ((ts.int16, ts.int16), (ts.uint8, ts.int8))
_COPYING = 6  # a vector, in the time of multiplying one


@dataclass(frozen=True)
class Depth:
    """How a kernel sums: one axis inside its tiles, and the others in loops around them."""

    term: int
    axis: int
    is_packed: bool  # the second operand is [..., panels, depth, lanes]
    parts: tuple[ts.DType, ts.DType] | None  # the operands are words that each hold several of these


def free_axes(sizes: ts.Shape, own: ts.Shape, other: ts.Shape) -> list[int]:
    """The axes along which only the operand with the strides `own` moves."""
    return [axis for axis in range(len(sizes)) if not is_zero(own[axis]) and is_zero(other[axis])]


def cost_in_vectors(
    lanes: int, sizes: ts.Shape, scalars: ts.Shape, vectors: ts.Shape, is_constant: bool
) -> tuple[float, list[int]]:
    """The time for each multiply-add with this choice of operands, by their strides; and the axes in the lanes."""
    sizes, vectors = tuple(map(recorded, sizes)), tuple(map(recorded, vectors))
    columns = sorted(free_axes(sizes, vectors, scalars), key=lambda axis: -abs(vectors[axis]))
    if not columns:
        return math.inf, []
    run = [axis for axis in columns if vectors[axis] == 1][:1]
    while run and (above := [axis for axis in columns if vectors[axis] == vectors[run[0]] * sizes[run[0]]]):
        run.insert(0, above[0])
    copies = not is_constant and not run
    run = sorted(columns, key=sizes.__getitem__)[-1 if copies else 0 :] if is_constant or copies else run
    width, rows = (
        math.prod(sizes[axis] for axis in run),
        math.prod(sizes[a] for a in free_axes(sizes, scalars, vectors)),
    )
    across = ts.cdiv(width, lanes)
    loads = 1 / min(across, 4) + 1 / min(rows, 8)
    return across / width * (max(1, loads) + copies * _COPYING / rows + 0.05 * (not is_constant)), run


def add_product(program: Program, statement: Statement) -> None:
    if statement.out.size == 0:
        return
    _, dot = _dot_of(statement)
    weights, parts = contents(statement.buffers[dot.vectors]), None
    statement = tidied(statement, None if weights is None else dot.vectors)
    if weights is not None:
        weights = _regrouped(weights, statement.merged)
        if (types := (statement.buffers[dot.scalars].dtype, weights.dtype)) in _PACKED_TYPES:
            (statement, weights), parts = _in_words(program, statement, weights), types
    number, dot = _dot_of(statement)
    a, b, sizes = statement.buffers[dot.scalars], statement.buffers[dot.vectors], statement.sizes

    def longest(axes: Sequence[int]) -> Any:
        return max(reversed(axes), key=lambda axis: recorded(sizes[axis]), default=None)

    columns = free_axes(sizes, b.strides, a.strides)
    in_place = [] if weights is not None or b.allocation.steady else [n for n in columns if is_dense_along(b, n)]
    lane, row, depth = longest(in_place or columns), longest(free_axes(sizes, a.strides, b.strides)), longest(dot.axes)
    lanes = program.target.vector_bytes // max(4, b.dtype.itemsize)
    width = _panel_width(sizes[lane], lanes, not in_place)
    blocks: list[int | None] = [None] * len(sizes)
    blocks[lane], blocks[depth] = width, block_for(sizes[depth], 512 if is_symbol(sizes[depth]) else 2048)
    if row is not None:
        blocks[row] = _row_block(sizes[row], _ROWS if len(dot.axes) == 1 else _ROWS // 2)
    # The panels change fastest, so that a block of rows is read from memory once.
    order = sorted(statement.kept, key=lambda axis: (axis == lane, axis in columns, axis != row))
    seconds = statement.size(range(len(sizes))) / (lanes * _VECTORS_PER_SECOND)
    seconds = seconds + statement.size(statement.axes_of(b)) * b.dtype.itemsize * _SECONDS_PER_BYTE
    shared, workers = share(program, statement, order, blocks, seconds)

    left = [*[axis for axis in statement.axes_of(a) if axis not in (row, depth)], *[row] * (row is not None), depth]
    batch = [axis for axis in order if not is_zero(b.strides[axis]) and axis != lane]
    taps = [axis for axis in dot.axes if axis != depth]
    right = [*batch, *taps, depth, lane] if in_place else [*batch, lane, *taps, depth]
    arguments, nest = describe(
        statement,
        {dot.scalars: left, dot.vectors: right},
        blocks=tuple(blocks),
        row=row,
        lane=lane,
        shared=shared,
        outer=tuple(order[len(shared) :]),
    )
    if weights is not None:
        arguments.tensors[dot.vectors] = program.constant(_packed(weights, right, len(batch), width))
    elif not in_place:
        arguments.tensors[dot.vectors] = _add_packing(program, b.transpose(*right), len(batch), width, statement.label)
    constants = {"nest": nest, "depth": Depth(number, depth, not in_place, parts)}
    program.launch(product, workers, arguments, constants=constants, seconds=seconds, label=statement.label)


def _add_packing(program: Program, source: Buffer, lane: int, width: int, label: str | None) -> Buffer:
    """As `_packed`, for a matrix that is known only at run time. Its last axis is the depth."""
    shape, depth = source.shape, len(source.shape) - 1
    panels = program.temporary([*shape[:lane], ts.cdiv(shape[lane], width), *shape[lane + 1 :], width], source.dtype)
    statement, seconds = copying(source, source), 2 * source.size * source.dtype.itemsize * _SECONDS_PER_BYTE
    blocks = tuple([width if axis == lane else _PACKED_AT_ONCE if axis == depth else None for axis in statement.kept])
    shared, workers = share(program, statement, statement.kept, blocks, seconds)
    outer = tuple(statement.kept[len(shared) :])
    arguments, nest = describe(statement, blocks=blocks, row=depth, lane=lane, shared=shared, outer=outer)
    program.launch(
        pack, workers, arguments._replace(out=panels), constants={"nest": nest}, seconds=seconds, label=label
    )
    return panels


@kernel(checked=False, static=True)
def pack(arguments: Arguments, *, nest: Nest) -> None:
    def panel(place: Place) -> None:
        arguments.out[_in_panels(place, range(len(nest.sizes)))] = place.term().filled(0)

    Place.outside(nest, arguments).each_shared(lambda place: place.each(nest.outer, panel))


def _in_panels(place: Place, axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(
        [place.at[axis].start // place.at[axis].size if axis == place.lane else place.at[axis] for axis in axes]
    )


def _panel_width(columns: int, lanes: int, is_packed: bool) -> int:
    """Three to five vectors, whichever wastes least."""
    if is_symbol(columns):
        return 4 * lanes
    vectors = ts.cdiv(columns, lanes)
    if vectors <= 5:
        return columns if not is_packed else vectors * lanes if columns > lanes else ts.next_power_of_two(columns)
    return lanes * min((4, 5, 3), key=lambda n: ts.cdiv(vectors, n) * n * (1 if n == 4 else 1.02))


def _row_block(rows: int, usual: int) -> int:
    """One that divides the rows, if there is one of a good size: its code is a sixth as long."""
    if is_symbol(rows) or rows <= usual * 3 // 2:
        return block_for(rows, usual)
    return next((n for n in range(usual * 3 // 2, usual // 2, -1) if not rows % n), usual)


def _dot_of(statement: Statement) -> tuple[int, Dot]:
    return next((number, term) for number, term in enumerate(statement.terms) if isinstance(term, Dot))


def _regrouped(weights: Array, groups: Sequence[Sequence[int]]) -> Array:
    """With an axis for each group of axes. The others have one position."""
    used = [axis for group in groups for axis in group]
    ordered = weights.transpose(*used, *[axis for axis in range(weights.ndim) if axis not in used])
    return ordered.reshape([math.prod(weights.shape[axis] for axis in group) for group in groups])


def _in_words(program: Program, statement: Statement, weights: Array) -> tuple[Statement, Array]:
    """The same product of narrow integers, on 32-bit words that hold neighbours along the last axis of its depth."""
    (number, dot), sizes = _dot_of(statement), list(statement.sizes)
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


def _packed(weights: Array, axes: Sequence[int], lane: int, width: int) -> Array:
    """With these axes, in this order. That numbered `lane` is cut into panels, whose columns go last."""
    merged = _regrouped(weights, [[axis] for axis in axes])
    padded = np.pad(merged, [(0, -size % width if axis == lane else 0) for axis, size in enumerate(merged.shape)])
    panels = padded.reshape(*merged.shape[:lane], -1, width, *merged.shape[lane + 1 :])
    return shared_copy(np.moveaxis(panels, lane + 1, -1))


@kernel(checked=False, static=True)
def product(arguments: Arguments, *, nest: Nest, depth: Depth) -> None:
    dot = nest.terms[depth.term]
    assert isinstance(dot, Dot)

    def multiplied(place: Place) -> ts.Tile:
        left = [place.at[axis] for axis in nest.axes[dot.scalars]]
        a = arguments.tensors[dot.scalars][(*[None] * (nest.row is None), *left)]
        axes = nest.axes[dot.vectors]
        b = arguments.tensors[dot.vectors][
            _in_panels(place, axes) if depth.is_packed else tuple([place.at[axis] for axis in axes])
        ]
        return ts.dot_packed(a, b, *depth.parts) if depth.parts else a @ b

    def block(place: Place) -> None:
        if all(type(count := place.passes(axis)) is int and count == 1 for axis in dot.axes):
            place.known[depth.term] = multiplied(place.opened(depth.axis, 0))
        else:
            dtype = ts.arithmetic_type(arguments.tensors[dot.scalars].dtype)
            dtype = ts.int32 if dtype.itemsize < 4 else dtype
            total = ts.var(place.filled(dtype.type(0), (nest.row, nest.lane) if nest.row is not None else (nest.lane,)))
            place.each(dot.axes, lambda place: total.set(total + multiplied(place)))
            place.known[depth.term] = total.get()
        place.store(place.term())

    Place.outside(nest, arguments).each_shared(lambda place: place.each(nest.outer, block))
