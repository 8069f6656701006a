"""A product's matrix as its kernel reads it: in panels of a few vectors of columns, each one run of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ops.dense.constants import interned, regrouped
from tilestep.ops.dense.loops import share
from tilestep.ops.dense.nest import Arguments, Nest, Place, describe
from tilestep.ops.dense.statement import copying
from tilestep.runtime.arrays import Array, aligned_empty
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import is_symbol

_PACKED_AT_ONCE = 64  # of the depth
_SECONDS_PER_BYTE = 3e-11


def panel_width(columns: int, lanes: int, is_packed: bool, least: int = 1) -> int:
    """Three to five vectors, whichever wastes least."""
    if is_symbol(columns):
        return 4 * lanes
    vectors = ts.cdiv(columns, lanes)
    if vectors > 5:
        return lanes * min((4, 5, 3), key=lambda n: ts.cdiv(vectors, n) * n * (1 if n == 4 else 1.02))
    if not is_packed:
        return columns
    return vectors * lanes if columns > lanes else max(least, ts.next_power_of_two(columns))


def packed(weights: Array, axes: Sequence[int], lane: int, width: int) -> Array:
    """With these axes, in this order. That numbered `lane` is cut into panels, whose columns go last."""
    columns = np.moveaxis(regrouped(weights, [[axis] for axis in axes]), lane, -1)
    *others, count = columns.shape
    panels = aligned_empty((*others[:lane], ts.cdiv(count, width), *others[lane:], width), weights.dtype)
    for number, panel in enumerate(np.moveaxis(panels, lane, 0)):  # one at a time, so that there is no second copy
        part = columns[..., number * width : (number + 1) * width]
        panel[..., : part.shape[-1]], panel[..., part.shape[-1] :] = part, 0
    return interned(panels)


def add_packing(program: Program, source: Buffer, lane: int, width: int, label: str | None) -> Buffer:
    """As `packed`, for a matrix that is known only at run time. Its last axis is the depth."""
    shape, depth = source.shape, len(source.shape) - 1
    panels = program.temporary([*shape[:lane], ts.cdiv(shape[lane], width), *shape[lane + 1 :], width], source.dtype)
    statement, seconds = copying(source, source), source.size * source.dtype.itemsize * _SECONDS_PER_BYTE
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
        arguments.out[in_panels(place, range(len(nest.sizes)))] = place.term().filled(arguments.out.dtype.type(0))

    Place.outside(nest, arguments).each_shared(lambda place: place.each(nest.outer, panel))


def in_panels(place: Place, axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(
        [place.at[axis].start // place.at[axis].size if axis == place.lane else place.at[axis] for axis in axes]
    )
