"""Filters of three taps by Winograd's F(2, 3): four products give two outputs, where the plain way takes six.

Along two axes that is 16 products for 36. The transforms only add, subtract and halve, so they cost little accuracy.
They do make NaN of an infinity, so outputs that are not finite are computed again, the plain way.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import tilestep.language as ts
from tilestep.ops.dense.constants import contents, regrouped
from tilestep.ops.dense.loops import share
from tilestep.ops.dense.nest import Arguments, Nest, Place, describe, is_dense_along
from tilestep.ops.dense.panels import packed, panel_width
from tilestep.ops.dense.statement import Position, Statement, dot_of, free_axes
from tilestep.runtime.arrays import Array
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_symbol, is_zero, recorded

_TAPS_TO_POINTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_WIDEST_DILATION = 16
_FEWEST_OUTPUTS = 128  # positions; with fewer, reading the larger weights takes longer than the products that are saved
_LEAST_WORK = {1: 32, 2: 10}  # channels * columns / (channels + columns), to pay for the transforms along so many axes
_SAME_CACHE_SET = 4096  # bytes apart
_PATCHES = 24  # multiplied at once
_SECONDS = 1e-11  # for each multiply-add of the plain way


class Slide(NamedTuple):
    """Three taps, `gap` positions apart, that move along an axis of the result."""

    taps: int
    axis: int
    gap: int


@dataclass(frozen=True)
class Patches:
    """What the kernel is compiled for. A patch is two outputs along each slide, and the four inputs under them."""

    term: int
    axes: tuple[int, ...]  # that number the patches
    taps: tuple[int, ...]
    outputs: tuple[int, ...]  # within a patch
    channels: int
    lanes: int


def slides_of(statement: Statement, fixed_only: bool) -> list[Slide]:
    """Empty unless this is a convolution that gains. Along a free size, each remainder needs a program of its own."""
    dot, sizes = dot_of(statement)[1], statement.sizes
    a, b = statement.buffers[dot.scalars], statement.buffers[dot.vectors]
    rows, columns = free_axes(sizes, a.strides, b.strides), free_axes(sizes, b.strides, a.strides)
    if contents(b) is None or a.dtype not in (ts.float32, ts.float64) or len(columns) != 1:
        return []
    slides: list[Slide] = []
    for taps in [axis for axis in dot.axes if recorded(sizes[axis]) == 3 and not is_dense_along(a, axis)]:
        free = [axis for axis in rows if all(axis != slide.axis for slide in slides)]
        free = [axis for axis in free if not (fixed_only and is_symbol(sizes[axis]))]
        for gap, axis in itertools.product(range(1, _WIDEST_DILATION + 1), free):
            fits = recorded(a.strides[taps]) == gap * recorded(a.strides[axis]) and recorded(sizes[axis]) >= 4 * gap
            if fits and a.strides[taps] == gap * a.strides[axis]:
                slides.append(Slide(taps, axis, gap))
                break
    depth = [axis for axis in dot.axes if all(axis != slide.taps for slide in slides)]
    has_other_axes = any(sizes[axis] != 1 for axis in statement.kept if axis not in rows + columns)  # such as groups
    if len(slides) not in _LEAST_WORK or len(depth) != 1 or not is_dense_along(a, depth[0]) or has_other_axes:
        return []
    if recorded(statement.out.strides[columns[0]]) * statement.out.dtype.itemsize % _SAME_CACHE_SET == 0:
        return []  # each vector of outputs would be scattered over lines that evict each other
    channels, width = sizes[depth[0]], sizes[columns[0]]
    gains = channels * width >= _LEAST_WORK[len(slides)] * (channels + width)
    counts = any(isinstance(term, Position) for term in statement.terms)
    return slides if gains and recorded(statement.size(rows)) >= _FEWEST_OUTPUTS and not counts else []


def cut(statement: Statement, slides: Sequence[Slide]) -> tuple[Statement, list[Statement]]:
    """The part that is whole patches, and the edges that are left over."""
    edges = []
    for _, axis, gap in slides:
        size = statement.sizes[axis]
        rest = int(size % (2 * gap))
        edges.append(statement.part(axis, size - rest, rest))
        statement = statement.part(axis, 0, size - rest)
    return statement, edges


def add_winograd(program: Program, statement: Statement, slides: Sequence[Slide]) -> None:
    if statement.out.size == 0:
        return
    number, dot = dot_of(statement)
    a, b, sizes = statement.buffers[dot.scalars], statement.buffers[dot.vectors], statement.sizes
    rows, (lane,) = free_axes(sizes, a.strides, b.strides), free_axes(sizes, b.strides, a.strides)
    taps = [slide.taps for slide in slides]
    (channels,) = [axis for axis in dot.axes if axis not in taps]
    lanes = program.target.vector_bytes // a.dtype.itemsize
    weights = _transformed(contents(b), taps, lane, channels, panel_width(sizes[lane], lanes, True, lanes))
    seconds = statement.size(range(len(sizes))) * _SECONDS / 1.5 ** len(slides)
    rows.sort(key=lambda axis: -abs(recorded(a.strides[axis])))

    statement = replace(
        statement, out=statement.out._replace(shape=sizes, strides=(*statement.out.strides, *[0] * len(dot.axes)))
    )
    outputs = []
    for slide in slides:
        outputs.append(len(statement.sizes))
        rows += [outputs[-1] + 1] * (slide.gap > 1)
        statement = _in_patches(statement, slide)
    blocks = tuple([lanes if axis == lane else None for axis in range(len(statement.sizes))])
    shared, workers = share(program, statement, rows, blocks, seconds)
    orders = {dot.scalars: [*rows, *taps, channels]}
    arguments, nest = describe(statement, orders, blocks=blocks, row=None, lane=lane, shared=shared)
    arguments.tensors[dot.vectors] = program.constant(weights)
    constants = {"nest": nest, "patches": Patches(number, tuple(rows), tuple(taps), tuple(outputs), channels, lanes)}
    program.launch(winograd, workers, arguments, constants=constants, seconds=seconds, label=statement.label)


def _transformed(weights: Array | None, taps: Sequence[int], lane: int, channels: int, width: int) -> Array:
    """[panels, points, channels, columns]."""
    assert weights is not None
    points = regrouped(weights, [[axis] for axis in (lane, *taps, channels)]).astype(np.float64)
    for axis in range(1, 1 + len(taps)):
        points = np.moveaxis(np.tensordot(_TAPS_TO_POINTS, points, (1, axis)), 0, axis)
    return packed(points.reshape(len(points), -1, points.shape[-1]).astype(weights.dtype), range(3), 0, width)


def _in_patches(statement: Statement, slide: Slide) -> Statement:
    """The slide's axis counts patches. Two new ones give the output within a patch, and the phase of a dilation."""
    (taps, axis, gap), sizes = slide, list(statement.sizes)
    sizes[axis], sizes[taps] = sizes[axis] // (2 * gap), 4
    sizes += [2, gap]

    def split(buffer: Buffer) -> Buffer:
        strides, stride = list(buffer.strides), buffer.strides[axis]
        if is_zero(stride):
            return buffer._replace(shape=tuple(sizes), strides=(*strides, 0, 0))
        strides[axis] = stride * 2 * gap
        return buffer._replace(shape=tuple(sizes), strides=(*strides, stride * gap, stride if gap > 1 else 0))

    return replace(statement, sizes=tuple(sizes), out=split(statement.out), buffers=list(map(split, statement.buffers)))


def _along_each(transform: Callable[..., list[ts.Tile]], tiles: list[ts.Tile], axes: int) -> list[ts.Tile]:
    """`tiles` has four positions along each axis, in order."""
    for _ in range(axes):  # each round takes the first axis, and makes it the last
        count = len(tiles) // 4
        tiles = [new for first in range(count) for new in transform(*tiles[first::count])]
    return tiles


def _to_points(a: ts.Tile, b: ts.Tile, c: ts.Tile, d: ts.Tile) -> list[ts.Tile]:
    return [a - c, b + c, c - b, b - d]


def _from_points(a: ts.Tile, b: ts.Tile, c: ts.Tile, d: ts.Tile) -> list[ts.Tile]:
    return [a + b + c, b - c - d]


def _to_taps(a: ts.Tile, b: ts.Tile, c: ts.Tile, d: ts.Tile) -> list[ts.Tile]:
    """Undoes `_TAPS_TO_POINTS`."""
    return [a, b - c, d]


def _vectors(size: int, lanes: int) -> Iterator[ts.Span]:
    for first in ts.range(0, size // lanes * lanes, lanes):
        yield ts.span(first, lanes, lanes)
    if rest := size % lanes:
        yield ts.span(size - rest, rest, rest)


@kernel(checked=False, static=True)
def winograd(arguments: Arguments, *, nest: Nest, patches: Patches) -> None:
    dot, outside, rank = nest.terms[patches.term], Place.outside(nest, arguments), len(patches.taps)
    x, weights = arguments.tensors[dot.scalars], arguments.tensors[dot.vectors]  # type: ignore[union-attr]
    panels, points, channels, width = weights.shape
    # An odd number of vectors keeps the points of a patch out of each other's cache sets.
    inputs, sums = (
        ts.scratch((points, _PATCHES | 1, (ts.cdiv(n, patches.lanes) | 1) * patches.lanes), x.dtype)
        for n in (channels, width)
    )

    def transform_input(place: Place, row: ts.Tile) -> None:
        patch = x.at(*[place.at[axis] for axis in patches.axes])
        for part in _vectors(channels, patches.lanes):
            under = [patch[(*taps, part)] for taps in itertools.product(range(4), repeat=rank)]
            for point, tile in enumerate(_along_each(_to_points, under, rank)):
                inputs[point, row, part] = tile

    def add_plainly(outputs: Sequence[ts.Var], place: Place, panel: ts.Tile, part: ts.Span) -> None:
        patch = x.at(*[place.at[axis] for axis in patches.axes])
        for channel in ts.range(channels):
            taps = _along_each(_to_taps, [weights[None, panel, point, channel, part] for point in range(points)], rank)
            for within, output in zip(itertools.product(range(2), repeat=rank), outputs, strict=True):
                for at, tap in zip(itertools.product(range(3), repeat=rank), taps, strict=True):
                    output += patch[(*map(operator.add, within, at), channel)] * tap

    def store_outputs(place: Place, row: ts.Tile, panel: ts.Tile) -> None:
        across = width // patches.lanes
        assert nest.lane is not None
        for vector in ts.range(ts.minimum(across, place.passes(nest.lane) - panel * across)):
            part = ts.span(vector * patches.lanes, patches.lanes, patches.lanes)
            own = place.opened(nest.lane, panel * across + vector)
            tiles = _along_each(_from_points, [sums[None, point, row, part] for point in range(points)], rank)
            total, results = sum(tiles[1:], tiles[0]), [*map(ts.var, tiles)]
            with ts.when((total - total != 0).any()):
                for result in results:
                    result.set(0)
                add_plainly(results, place, panel, part)
            for within, result in zip(itertools.product(range(2), repeat=rank), results, strict=True):
                output = replace(
                    own, at=own.at | dict(zip(patches.outputs, within, strict=True)), known={patches.term: result.get()}
                )
                output.store(output.term())

    start, stop = outside.own_range(patches.axes)
    rounds = ts.cdiv(stop - start, _PATCHES)
    for turn in ts.range(rounds):
        first = start + turn * (stop - start) // rounds
        count = start + (turn + 1) * (stop - start) // rounds - first
        for row in ts.range(count):
            transform_input(outside.decoded(patches.axes, first + row), row)
        for panel in ts.range(panels):
            rows = ts.span(0, _PATCHES, count)
            for point in ts.range(points):
                sums[point, rows, :width] = inputs[point, rows, :channels] @ weights[panel, point]
            for row in ts.range(count):
                store_outputs(outside.decoded(patches.axes, first + row), row, panel)
