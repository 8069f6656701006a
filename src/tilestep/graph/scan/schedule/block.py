"""The step for one block of the state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilestep.graph import views
from tilestep.graph.arithmetic import Map, Product, Reduce, broadcast
from tilestep.graph.array import Array
from tilestep.graph.blocks import traced
from tilestep.graph.gradients import Custom
from tilestep.graph.index_map import IndexMap
from tilestep.graph.nodes import Node, Value, apply
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.schedule.axes import Axes, Axis, Use, body_of, distinct_shape, inputs_of, moving, results_of
from tilestep.graph.views import unviewed
from tilestep.ir.types import Shape, TileType


class Run(NamedTuple):
    """Blocks of one size, side by side along an axis. `start` and `width` count that axis's units."""

    start: int
    blocks: int
    width: int
    number: int = 0  # of its first block, among all along the axis


class Read(NamedTuple):
    """An array that the step reads from memory, with None for each axis that it is broadcast along."""

    value: Value
    axes: tuple[Axis | None, ...]


@dataclass(eq=False)
class Blocked:
    """Every value is cut to the runs' widths, and has the axis `lane` last, so that it lies in the vector lanes."""

    axes: Axes
    runs: Mapping[Axis, Run]
    lane: Axis | None

    def __post_init__(self) -> None:
        axes, body = self.axes, self.axes.body
        uses = [use for node in axes.nodes for use in inputs_of(node)]
        uses += [use for each in (body, *filter(None, map(body_of, axes.nodes))) for use in results_of(each)]
        reads = dict.fromkeys(self._read(use) for use in uses if axes.is_read(use.value))
        # A constant that is the same for every block stays one, so that it can be folded or packed at plan time.
        given = [read for read in reads if unviewed(read.value)[0].constant is None or self.runs.keys() & read.axes]
        self.xs = [read for read in given if unviewed(read.value)[0] in body.xs]
        self.fixed = [read for read in given if read not in self.xs]

    def _read(self, use: Use) -> Read:
        value, cut = use.value, {*self.runs, self.lane}
        moves = moving(value)
        return Read(
            value, tuple([a if m and a in cut else None for a, m in zip(self.axes.of(use), moves, strict=True)])
        )

    def shape(self, shape: Shape, axes: Sequence[Axis | None]) -> Shape:
        def cut(size: int, axis: Axis | None) -> int:
            return self.runs[axis].width * multiple(size, axis) if axis and axis in self.runs else size

        return tuple([cut(size, axis) for size, axis in zip(shape, axes, strict=True)])

    def order(self, axes: Sequence[Axis | None]) -> list[int]:
        return sorted(range(len(axes)), key=lambda place: self.lane is not None and axes[place] is self.lane)

    def _type(self, value: Value, axes: Sequence[Axis | None], shape: Shape | None = None) -> TileType:
        shape = self.shape(value.shape if shape is None else shape, axes)
        return TileType(value.dtype, tuple([shape[place] for place in self.order(axes)]))

    def _turned(self, x: Value, axes: Sequence[Axis | None]) -> Array:
        return Array(x).transpose([*self.order(axes), *range(len(axes), len(x.shape))])

    def _back(self, x: Array, axes: Sequence[Axis | None]) -> Value:
        return x.transpose(np.argsort(self.order(axes)).tolist()).value

    def body(self) -> Body:
        """It takes the carry, and then `xs` and `fixed`. If it stops, it also carries a count of its steps."""
        whole, reads = self.axes.body, [*self.xs, *self.fixed]
        keys: list[Any] = [*whole.carry, *reads]
        like = [self._type(value, self.axes.of(value)) for value in whole.carry]
        like += [self._type(read.value, read.axes, distinct_shape(read.value)) for read in reads]

        def step(*arguments: Array) -> list[Array]:
            results = self._results(whole, keys, arguments[whole.stops :], {})
            return [arguments[0] + 1, *results] if whole.stops else results

        block, _ = traced(step, [TileType(np.dtype(np.int64))] * whole.stops + like)
        return Body(block, whole.carried + whole.stops, len(self.xs), whole.stops)

    def _results(
        self, body: Body, keys: Sequence[Value | Read], arguments: Sequence[Array], around: Mapping[Any, Value]
    ) -> list[Array]:
        known = dict(around)
        for key, x in zip(keys, arguments, strict=True):
            known[key] = self._back(x, key.axes if isinstance(key, Read) else self.axes.of(key))
        for node in body.block.nodes:
            if not self.axes.is_read(node.outputs[0]):
                known.update(zip(node.outputs, self._outputs(node, known), strict=True))
        return [self._turned(self._operand(use, known), self.axes.of(use)) for use in results_of(body)]

    def _operand(self, use: Use, known: Mapping[Any, Value]) -> Value:
        if not self.axes.is_read(use.value):
            return known[use.value]
        shape = self.shape(use.value.shape, self.axes.of(use))
        if (read := self._read(use)) in known:
            return broadcast(known[read], shape)
        return broadcast(views.view(use.value, IndexMap.identity(distinct_shape(use.value))), shape)

    def _outputs(self, node: Node, known: Mapping[Any, Value]) -> Sequence[Value]:
        inputs, axes = [self._operand(use, known) for use in inputs_of(node)], self.axes.of(node.outputs[0])
        shape = self.shape(node.outputs[0].shape, axes)
        match node.operator:
            case views.View(index):
                return [views.view(inputs[0], IndexMap.of(shape, index.steps, index.start))]
            case views.Reshape():
                return [views.reshape(inputs[0], shape)]
            case views.Assemble(_, starts):
                return [views.assemble(shape, list(map(views.Piece, starts, inputs)))]
            case Custom(_, count):
                return inputs[:count]
            case Map() | Reduce() | Product():
                (result,) = apply(node.operator, *[self._turned(x, axes).value for x in inputs])
                return [self._back(Array(result), axes)]
        if not (body := body_of(node)):
            return apply(node.operator, *inputs)
        arguments = body.block.arguments
        like = [self._type(value, self.axes.of(value)) for value in arguments]
        block, more = traced(lambda *xs: self._results(body, arguments, xs, known), like)
        turned = [self._turned(x, self.axes.of(use)) for x, use in zip(inputs, inputs_of(node), strict=True)]
        scan = replace(node.operator, body=Body(block, body.carried, body.scanned))  # type: ignore[type-var]
        outputs = apply(scan, *[x.value for x in (*turned, *more)])
        return [self._back(Array(x), self.axes.of(value)) for x, value in zip(outputs, node.outputs, strict=True)]


def multiple(size: int, axis: Axis) -> int:
    """The positions in each unit."""
    return 1 if size == axis.units else size // axis.units
