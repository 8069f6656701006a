"""Chooses the blocks: small enough for the nearest cache, wide enough for vectors, and as many as the threads need."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tilestep.graph.nodes import Node, Value
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.schedule.axes import Axes, Axis, bodies_in, body_of, distinct_shape, inputs_of, moving
from tilestep.graph.views import Reshape, View
from tilestep.language import cdiv
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import is_symbol, recorded

_STATE_BYTES = 8 * 1024  # of a block: a quarter of a small L1, which the step's other values pass through too
_VECTORS, _VECTORS_IF_SUMMED = 4, 8  # across a block, at least; adding up the lanes costs as much as several more
_ROWS_FOR_WEIGHTS = 64  # each block reads all of the weights
_MOST_REPEATED = 0.25  # of the work, which every block does again
_SMALLEST_ROW = 256  # bytes


class Cutting:
    def __init__(self, program: Program, axes: Axes) -> None:
        self.axes, self.vector_bytes = axes, program.target.vector_bytes
        self.carry = axes.body.state
        self.largest = max(self.carry, key=lambda value: recorded(value.size), default=None)
        working = [node for node in axes.nodes if not isinstance(node.operator, View | Reshape) and not body_of(node)]
        passes = dict(_passes(axes.body))
        work = [(recorded(node.inputs[-1].size * passes[node]), axes.of(inputs_of(node)[-1])) for node in working]
        self.work = sum(size for size, _ in work)
        self.partial = {
            axis: partial
            for axis, partial in ({} if axes.body.stops else axes.independent()).items()
            if sum(size for size, own in work if axis not in own) <= _MOST_REPEATED * self.work
        }
        weights = [
            use
            for body in bodies_in(axes.body)
            for node in filter(body.uses_weights, body.block.nodes)
            for use in inputs_of(node)
            if use.value not in body.changing
        ]
        self.weight_bytes = sum(
            recorded(math.prod(distinct_shape(use.value))) * use.value.dtype.itemsize for use in weights
        )
        self.sharing_weights = {
            axis for use in weights for axis, moves in zip(axes.of(use), moving(use.value), strict=True) if not moves
        }

    def _is_summed(self, axis: Axis) -> bool:
        return not self.partial[axis].isdisjoint(self.axes.body.ys)

    def _long_axes(self) -> dict[Axis, int]:
        """Of the largest part of the carry, with their sizes."""
        pairs = zip(self.axes.of(self.largest), self.largest.shape, strict=True) if self.largest else ()
        return {axis: recorded(size) for axis, size in pairs if size != 1}

    def _lanes(self) -> int:
        return self.vector_bytes // max(4, self.largest.dtype.itemsize if self.largest else 4)

    def other_lanes(self) -> list[Axis]:
        """The axes that may fill vectors better than the last does."""
        *others, last = (sizes := self._long_axes()) or [None]
        if last in self.partial and not self._is_summed(last) and sizes[last] >= self._lanes():
            return []
        free = [axis for axis in others if axis in self.partial and axis not in self.sharing_weights]
        return [axis for axis in free if 2 * sizes[axis] >= self._lanes()][-2:]

    def widths(self, lane: Axis | None, threads: int) -> dict[Axis, int]:
        """In units. Only the last may fail to divide its axis."""
        sizes = self._long_axes()
        lane = lane or next(reversed(sizes), None)
        widths: dict[Axis, int] = {}
        for axis in sorted(self.partial, key=lambda axis: (self._is_summed(axis), axis is lane)):
            units, state = recorded(axis.units), self._state_bytes(widths)
            blocks = math.prod([recorded(each.units) // recorded(width) for each, width in widths.items()])
            grain = cdiv(self._lanes(), sizes[axis] // units) if axis is lane else 1
            if axis is lane:
                least = grain * (_VECTORS_IF_SUMMED if self._is_summed(axis) else _VECTORS)
            else:
                least = units if self._is_summed(axis) else _ROWS_FOR_WEIGHTS if axis in self.sharing_weights else 1
            pieces = max(1, min(cdiv(state, _STATE_BYTES), units // least))
            if blocks * pieces < 4 * threads and (blocks < threads or not self._is_summed(axis)):
                pieces = pieces + -pieces % (threads // math.gcd(blocks, threads))
            if pieces == 1 or units <= grain:
                continue
            if is_symbol(axis.units) and axis not in self.sharing_weights and state >= units * _SMALLEST_ROW * grain:
                widths[axis] = grain
            elif is_symbol(axis.units):
                if blocks < threads:
                    widths[axis] = cdiv(axis.units, threads * grain) * grain
                    break
            else:
                widths[axis] = _dividing(
                    units, cdiv(units, pieces * grain) * grain, grain, threads // math.gcd(blocks, threads)
                )
                if units % widths[axis]:
                    break
        return widths

    def _state_bytes(self, widths: Mapping[Axis, int]) -> int:
        def cut(value: Value) -> float:
            shares = [recorded(widths[a]) / recorded(a.units) for a in self.axes.of(value) if a in widths]
            return float(recorded(value.size) * value.dtype.itemsize * math.prod(shares))

        return math.ceil(sum(map(cut, self.carry)))


def _passes(body: Body, count: int = 1) -> Iterator[tuple[Node, int]]:
    """How often each node runs in a step."""
    for node in body.block.nodes:
        yield node, count
        if inner := body_of(node):
            yield from _passes(inner, count * node.operator.length)  # type: ignore[attr-defined]


def _dividing(units: int, width: int, grain: int, threads: int) -> int:
    """A width near this one that leaves no remainder, which would need a kernel of its own, if there is one."""
    near = [each for each in range(width, width // 3, -grain) if not units % each]
    return next((each for each in near if not units // each % threads or units // each >= 4 * threads), width)
