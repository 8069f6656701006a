"""Statements with a product: matrix products and convolutions, with the elementwise work that follows them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tilestep.language as ts
from tilestep.ops.dense.constants import contents, regrouped
from tilestep.ops.dense.integers import PACKED_TYPES, in_words
from tilestep.ops.dense.loops import add_copy, block_for, share
from tilestep.ops.dense.nest import Arguments, Nest, Place, describe, is_dense_along
from tilestep.ops.dense.panels import add_packing, in_panels, packed, panel_width
from tilestep.ops.dense.statement import Dot, Statement, dot_of, free_axes, tidied
from tilestep.ops.dense.winograd import add_winograd, cut, slides_of
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import is_symbol, is_zero, recorded

_ROWS = 96  # that meet a panel while it is in the nearest caches
_VECTORS_PER_SECOND = 6e9  # of multiply-adds
_SECONDS_PER_BYTE = 1.5e-11
_SHALLOW, _DEEPEST_GATHERED = 12, 512
_FEW_ROWS = 4
_COPYING = 6  # a vector, in the time of multiplying one


@dataclass(frozen=True)
class Depth:
    """How a kernel sums: one axis inside its tiles, and the others in loops around them."""

    term: int
    axis: int
    is_packed: bool  # the second operand is [..., panels, depth, lanes]
    gathers: bool  # the axis is short, so a block of the first operand is copied to where its whole depth is one
    parts: tuple[ts.DType, ts.DType] | None  # the operands are words that each hold several of these


def cost_in_vectors(
    lanes: int, sizes: ts.Shape, depth: Sequence[int], scalars: ts.Shape, vectors: ts.Shape, is_constant: bool
) -> tuple[float, list[int]]:
    """The time for each multiply-add with this choice of operands, by their strides; and the axes in the lanes.

    There are none if this is better done as a sum of elementwise products.
    """
    sizes, vectors = tuple(map(recorded, sizes)), tuple(map(recorded, vectors))
    columns = sorted(free_axes(sizes, vectors, scalars), key=lambda axis: -abs(vectors[axis]))
    if not columns:
        return math.inf, []
    run = [axis for axis in columns if vectors[axis] == 1][:1]
    while run and (above := [axis for axis in columns if vectors[axis] == vectors[run[0]] * sizes[run[0]]]):
        run.insert(0, above[0])
    copies = not is_constant and not run
    if copies:
        run = [max(reversed(columns), key=lambda axis: sizes[axis])]
    elif is_constant:  # it is packed, so all of its columns become one run
        run = sorted(columns, key=lambda axis: sizes[axis])
    width = math.prod(sizes[axis] for axis in run)
    rows = math.prod(sizes[axis] for axis in free_axes(sizes, scalars, vectors))
    has_inner_products = any(vectors[axis] == 1 and sizes[axis] >= lanes for axis in depth)
    if copies and rows == 1 and not has_inner_products:
        return math.inf, []  # the copy would be read once, as that of a depthwise convolution's windows would
    across = ts.cdiv(width, lanes)
    loads = 1 / min(across, 4) + 1 / min(rows, 8)
    return across / width * (max(1, loads) + copies * _COPYING / rows + 0.05 * (not is_constant)), run


def add_product(program: Program, statement: Statement) -> None:
    edges = [statement]
    if slides := slides_of(statement, program.is_exported):
        patches, edges = cut(statement, slides)
        add_winograd(program, patches, slides)
    for edge in edges:
        _add_plain(program, edge)


def _add_plain(program: Program, statement: Statement) -> None:
    if statement.out.size == 0:
        return
    _, dot = dot_of(statement)
    weights, parts = contents(statement.buffers[dot.vectors]), None
    if weights is None:
        statement = _with_one_depth(program, statement)
    statement = tidied(statement, None if weights is None else dot.vectors)
    if weights is not None:
        weights = regrouped(weights, statement.merged)
        if (types := (statement.buffers[dot.scalars].dtype, weights.dtype)) in PACKED_TYPES:
            (statement, weights), parts = in_words(program, statement, weights), types
    number, dot = dot_of(statement)
    a, b, sizes = statement.buffers[dot.scalars], statement.buffers[dot.vectors], statement.sizes
    columns = free_axes(sizes, b.strides, a.strides)
    is_reused = weights is not None or b.allocation.steady
    in_place = [] if is_reused else [n for n in columns if is_dense_along(b, n)]
    lane, depth = _longest(statement, in_place or columns), _longest(statement, dot.axes)
    rows, total = free_axes(sizes, a.strides, b.strides), statement.size(dot.axes)
    may_gather = weights is not None and bool(rows) and len(dot.axes) > 1 and not is_symbol(total)
    gathers = may_gather and sizes[depth] < _SHALLOW and total <= _DEEPEST_GATHERED
    copied_whole = [n for n in rows if gathers and is_dense_along(a, n) and recorded(sizes[n]) >= _SHALLOW]
    row = _longest(statement, copied_whole or rows) if rows else None
    # With few rows, a matrix that runs along the depth is cheaper to read in inner products than to transpose.
    is_few = row is None or (not is_symbol(sizes[row]) and sizes[row] <= _FEW_ROWS)
    if is_few and not is_reused and is_dense_along(a, depth) and is_dense_along(b, depth):
        in_place = in_place or [lane]
    lanes = program.target.vector_bytes // max(4, b.dtype.itemsize)
    width = panel_width(sizes[lane], lanes, not in_place)
    blocks: list[int | None] = [None] * len(sizes)
    blocks[lane], blocks[depth] = width, block_for(sizes[depth], 512 if is_symbol(sizes[depth]) else 2048)
    if row is not None:
        blocks[row] = _row_block(sizes[row], _ROWS if len(dot.axes) == 1 or gathers else _ROWS // 2)
    # The panels change fastest, so that a block of rows is read from memory once.
    order = sorted(statement.kept, key=lambda axis: (axis == lane, axis in columns, axis != row))
    seconds = statement.size(range(len(sizes))) / (lanes * _VECTORS_PER_SECOND)
    seconds = seconds + statement.size(statement.axes_of(b)) * b.dtype.itemsize * _SECONDS_PER_BYTE
    shared, workers = share(program, statement, order, blocks, seconds)

    tiled = [depth] if row is None else [depth, row] if copied_whole else [row, depth]
    left = [*[axis for axis in statement.axes_of(a) if axis not in tiled], *tiled]
    batch = [axis for axis in order if not is_zero(b.strides[axis]) and axis != lane]
    taps = [axis for axis in dot.axes if axis != depth]
    right = [*batch, *taps, depth, lane] if in_place and is_dense_along(b, lane) else [*batch, lane, *taps, depth]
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
        panels = packed(weights, right, len(batch), width)
        arguments.tensors[dot.vectors] = program.constant(
            panels.reshape(*panels.shape[: len(batch) + 1], -1, width) if gathers else panels
        )
    elif not in_place:
        arguments.tensors[dot.vectors] = add_packing(program, b.transpose(*right), len(batch), width, statement.label)
    constants = {"nest": nest, "depth": Depth(number, depth, not in_place, gathers, parts)}
    program.launch(product, workers, arguments, constants=constants, seconds=seconds, label=statement.label)


def _with_one_depth(program: Program, statement: Statement) -> Statement:
    """Copies the second operand if many rows meet it, and only its strides keep the summed axes from merging."""
    _, dot = dot_of(statement)
    a, b = statement.buffers[dot.scalars], statement.buffers[dot.vectors]
    if len(dot.axes) < 2 or recorded(statement.size(free_axes(statement.sizes, a.strides, b.strides))) < _ROWS // 2:
        return statement
    bound, loose = (len(dot_of(tidied(statement, each))[1].axes) for each in (None, dot.vectors))
    if bound == loose:
        return statement
    depth = [axis for axis in statement.axes_of(a) if axis in dot.axes]
    columns = [axis for axis in statement.axes_of(b) if is_zero(a.strides[axis])]
    order = [*[axis for axis in statement.axes_of(b) if axis not in depth + columns], *depth, *columns]
    copy = program.temporary([statement.sizes[axis] for axis in order], b.dtype)
    add_copy(program, b.transpose(*order), copy, statement.label)
    strides = [copy.strides[order.index(axis)] if axis in order else 0 for axis in range(len(b.shape))]
    buffers = list(statement.buffers)
    buffers[dot.vectors] = copy._replace(shape=b.shape, strides=tuple(strides))
    return replace(statement, buffers=buffers)


def _longest(statement: Statement, axes: Sequence[int]) -> int:
    return max(reversed(axes), key=lambda axis: recorded(statement.sizes[axis]))


def _row_block(rows: int, usual: int) -> int:
    """One that divides the rows, if there is one of a good size: its code is a sixth as long."""
    if is_symbol(rows) or rows <= usual * 3 // 2:
        return block_for(rows, usual)
    return next((n for n in range(usual * 3 // 2, usual // 2, -1) if not rows % n), usual)


@kernel(checked=False, static=True)
def product(arguments: Arguments, *, nest: Nest, depth: Depth, backwards: ts.Tile | None = None) -> None:
    """A kernel that this is part of may have it take its blocks `backwards`."""
    dot = nest.terms[depth.term]
    assert isinstance(dot, Dot)

    def multiplied(place: Place) -> ts.Tile:
        left = [place.at[axis] for axis in nest.axes[dot.scalars]]
        a = arguments.tensors[dot.scalars][(*[None] * (nest.row is None), *left)]
        axes = nest.axes[dot.vectors]
        b = arguments.tensors[dot.vectors][
            in_panels(place, axes) if depth.is_packed else tuple([place.at[axis] for axis in axes])
        ]
        return times(a, b if depth.is_packed or axes[-1] == nest.lane else b.T)

    def times(a: ts.Tile, b: ts.Tile) -> ts.Tile:
        return ts.dot_packed(a, b, *depth.parts) if depth.parts else a @ b

    def gathered(place: Place) -> ts.Tile:
        assert nest.row is not None
        x, weights, axes = arguments.tensors[dot.scalars], arguments.tensors[dot.vectors], nest.axes[dot.scalars]
        rows, is_turned = place.at[nest.row], axes[-1] == nest.row
        taps = [axis for axis in dot.axes if axis != depth.axis]
        shape, live = (weights.shape[-2], rows.size), ts.span(0, rows.size, rows.valid)
        copy, length = ts.scratch(shape if is_turned else shape[::-1], x.dtype), place.size(depth.axis)

        def copy_tap(place: Place) -> None:
            tap = functools.reduce(lambda number, axis: number * place.size(axis) + place.at[axis], taps, 0)
            run = ts.span(tap * length, length, length)
            copy[(run, live) if is_turned else (live, run)] = x[tuple([place.at[axis] for axis in axes])]

        place.each([*taps, depth.axis], copy_tap)
        panel = weights[in_panels(place, nest.axes[dot.vectors][: -len(dot.axes)])]
        return times(copy[:, live].T if is_turned else copy[live, :], panel)

    def block(place: Place) -> None:
        if depth.gathers:
            place.known[depth.term] = gathered(place)
        elif all(type(count := place.passes(axis)) is int and count == 1 for axis in dot.axes):
            place.known[depth.term] = multiplied(place.opened(depth.axis, 0))
        else:
            dtype = ts.arithmetic_type(arguments.tensors[dot.scalars].dtype)
            dtype = ts.int32 if dtype.itemsize < 4 else dtype
            total = ts.var(place.filled(dtype.type(0), (nest.row, nest.lane) if nest.row is not None else (nest.lane,)))
            place.each(dot.axes, lambda place: total.set(total + multiplied(place)))
            place.known[depth.term] = total.get()
        place.store(place.term())

    outside, axes = Place.outside(nest, arguments), (*nest.shared, *nest.outer)
    if backwards is None:
        return outside.each_shared(lambda place: place.each(nest.outer, block))
    start, stop = outside.own_range(axes)
    for number in ts.range(start, stop):
        block(outside.decoded(axes, ts.where(backwards, start + stop - 1 - number, number)))
