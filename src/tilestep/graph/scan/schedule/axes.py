"""Finds the axes along which a step is independent: sequences, heads, channels, a state's columns."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilestep.graph.arithmetic import Gather, Map, Product, Reduce
from tilestep.graph.gradients import Custom
from tilestep.graph.index_map import IndexMap, regrouped
from tilestep.graph.linear import is_zero
from tilestep.graph.nodes import Node, Value
from tilestep.graph.scan.body import Body
from tilestep.graph.views import Assemble, Reshape, View, unviewed
from tilestep.ir.types import Shape, is_float
from tilestep.language import Tile
from tilestep.runtime.sizes import is_symbol, recorded


def body_of(node: Node) -> Body | None:
    """If the node is itself a scan."""
    body = getattr(node.operator, "body", None)
    return body if isinstance(body, Body) else None


def bodies_in(body: Body) -> Iterator[Body]:
    yield body
    for inner in filter(None, map(body_of, body.block.nodes)):
        yield from bodies_in(inner)


def moving(value: Value) -> list[bool]:
    """False for each axis that it is broadcast along."""
    return list(map(bool, unviewed(value)[1].steps if value.constant is None else value.constant.strides))


def distinct_shape(value: Value) -> Shape:
    return tuple([size if moves else 1 for size, moves in zip(value.shape, moving(value), strict=True)])


@dataclass(eq=False)
class Axis:
    """Axes of several values that must be cut alike. The size of each is a multiple of `units`."""

    units: int
    is_coupled: bool = False  # a position along it needs others
    merged_into: Axis | None = None

    @property
    def root(self) -> Axis:
        axis = self
        while axis.merged_into:
            axis = axis.merged_into
        return axis


class Use(NamedTuple):
    """A node's input, or a body's result."""

    user: Node | Body
    place: int

    @property
    def value(self) -> Value:
        return (self.user.inputs if isinstance(self.user, Node) else self.user.block.results)[self.place]


def inputs_of(node: Node) -> list[Use]:
    return [Use(node, place) for place in range(len(node.inputs))]


def results_of(body: Body) -> list[Use]:
    return [Use(body, place) for place in range(len(body.block.results))]


def _join(a: Axis, b: Axis) -> None:
    a, b = sorted((a.root, b.root), key=lambda axis: (recorded(axis.units), is_symbol(axis.units)))
    if a is not b:
        b.merged_into, a.is_coupled = a, a.is_coupled or b.is_coupled
        if not is_symbol(a.units) and not is_symbol(b.units):
            a.units = math.gcd(a.units, b.units)
        elif a.units != b.units and b.units % a.units != 0:
            a.is_coupled = True


def _join_all(these: Sequence[Axis], those: Sequence[Axis]) -> None:
    for a, b in zip(these, those, strict=False):
        _join(a, b)


def _couple(axes: Sequence[Axis]) -> None:
    for axis in axes:
        axis.root.is_coupled = True


class Axes:
    """What is only read from memory can be cut in any way, so each use of it has axes of its own."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self._given = {*body.xs, *body.fixed}
        self._axes: dict[Value | Use, list[Axis]] = {}
        self.nodes = [
            node for each in bodies_in(body) for node in each.block.nodes if not self.is_read(node.outputs[0])
        ]
        for node in self.nodes:
            self._relate(node)
        for each in bodies_in(body):
            for value, result in zip(each.carry, results_of(each), strict=False):
                _join_all(self.of(value), self.of(result))

    def is_read(self, value: Value) -> bool:
        source = unviewed(value)[0]
        return source in self._given or source.constant is not None

    def of(self, what: Value | Use) -> list[Axis]:
        value = what.value if isinstance(what, Use) else what
        key = what if self.is_read(value) else value
        if key not in self._axes:
            self._axes[key] = [Axis(size, is_coupled=bool(size == 0)) for size in value.shape]
        return [axis.root for axis in self._axes[key]]

    def _relate(self, node: Node) -> None:
        inputs, result = list(map(self.of, inputs_of(node))), self.of(node.outputs[0])
        match node.operator:
            case View(index):
                _relate_view(index, node.inputs[0], inputs[0], result)
            case Reshape(shape):
                for taken, given in regrouped(node.inputs[0].shape, shape):
                    _join(inputs[0][taken[0]], result[given[0]])
                    _couple([*[inputs[0][axis] for axis in taken[1:]], *[result[axis] for axis in given[1:]]])
            case Assemble(shape):
                for value, axes in zip(node.inputs, inputs, strict=True):
                    for a, b, size, whole in zip(axes, result, value.shape, shape, strict=True):
                        _join(a, b) if size == whole else _couple([a, b])
            case Custom():
                for axes, value in zip(inputs, node.outputs, strict=False):
                    _join_all(axes, self.of(value))
            case Gather():
                for axes in inputs[1:]:
                    _join_all(axes, result)
                _couple(inputs[0][: len(inputs) - 1])
                _join_all(inputs[0][len(inputs) - 1 :], result[len(inputs[1]) :])
            case Map() | Reduce() | Product():
                for axes in inputs:
                    _join_all(axes, [*result, *inputs[0][len(result) :]])
                if isinstance(node.operator, Reduce) and node.operator.combine != "add":
                    _couple(inputs[0][len(result) :])
            case _:
                body = body_of(node)
                assert body
                outside = [*inputs, *map(self.of, node.outputs)]
                inside = [*map(self.of, body.block.arguments), *map(self.of, results_of(body))]
                for these, those in zip(outside, inside, strict=True):
                    in_time = len(these) - len(those)
                    _couple(these[:in_time])
                    _join_all(these[in_time:], those)

    def independent(self) -> dict[Axis, set[Value]]:
        """Each with the values of which a block would hold only its own part of a sum."""
        everything = [[axis.root for axis in axes] for axes in self._axes.values()]
        twice = {axis for axes in everything for axis in axes if axes.count(axis) > 1}
        carried = [axis for value in self.body.state for axis in self.of(value)]
        free = [axis for axis in dict.fromkeys(carried) if not (axis.is_coupled or axis in twice or axis.units == 1)]
        found = {axis: self._partial_sums(axis) for axis in free}
        return {axis: partial for axis, partial in found.items() if self._add_up(axis, partial)}

    def _sums_along(self, node: Node, axis: Axis) -> bool:
        operator = node.operator
        return isinstance(operator, Reduce | Product) and axis in self.of(Use(node, 0))[-operator.count :]

    def _partial_sums(self, axis: Axis) -> set[Value]:
        flows = [pair for body in bodies_in(self.body) for pair in zip(body.following, body.carry, strict=True)]
        for node in self.nodes:
            if body := body_of(node):
                flows += zip((*node.inputs, *body.block.results), (*body.block.arguments, *node.outputs), strict=True)
            else:
                flows += [(value, node.outputs[0]) for value in node.inputs]
        partial = {node.outputs[0] for node in self.nodes if self._sums_along(node, axis)}
        while reached := {target for source, target in flows if source in partial} - partial:
            partial |= reached
        return partial

    def _add_up(self, axis: Axis, partial: set[Value]) -> bool:
        """Whether all that is done with these partial sums is linear, so that they can be added at the very end."""

        def is_part(value: Value) -> bool:
            return value in partial or is_zero(value)

        for node in self.nodes:
            count = sum(value in partial for value in node.inputs)
            if body := body_of(node):
                holds = all(is_part(x) for x, own in zip(node.inputs, body.carry, strict=False) if own in partial)
            else:
                holds = not count or (count == 1 and _scales(node)) or (_adds(node) and all(map(is_part, node.inputs)))
            if not holds or (count and self._sums_along(node, axis)):
                return False
        carried = [pair for body in bodies_in(self.body) for pair in zip(body.carry, body.following, strict=True)]
        return all(is_part(new) for old, new in carried if old in partial) and not any(
            axis in self.of(value) for value in partial
        )


def _relate_view(index: IndexMap, source: Value, below: list[Axis], above: list[Axis]) -> None:
    """An axis is cut as the source's is if its positions divide that one into equal parts, which nothing leaves."""
    for axis, size in enumerate(source.shape):
        lengths = {place: step.length for place, step in enumerate(index.steps) if step and step.axis == axis}
        places = sorted(lengths, key=lambda place: -recorded(lengths[place]))
        reach = index.start[axis] + sum((index.shape[place] - 1) * lengths[place] for place in places[1:])
        is_forward = bool(places) and lengths[places[-1]] > 0
        if is_forward and reach < lengths[places[0]] and index.shape[places[0]] * lengths[places[0]] == size:
            _join(below[axis], above[places[0]])
            _couple([above[place] for place in places[1:]])
        else:
            _couple([below[axis], *[above[place] for place in places]])


def _scales(node: Node) -> bool:
    return isinstance(node.operator, Product) or node.operator == Map(operator.mul)


def _adds(node: Node) -> bool:
    match node.operator:
        case View() | Reshape() | Assemble() | Reduce("add"):
            return True
        case Map(Tile.astype):
            return all(is_float(value.dtype) for value in (*node.inputs, *node.outputs))
        case Map(function):
            return function in (operator.add, operator.sub, operator.neg)
    return False
