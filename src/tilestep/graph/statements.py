"""Writes a group of nodes as a statement, and chooses the layout of its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tilestep.language as ts
from tilestep.graph.arithmetic import Gather, Iota, Map, Product, Reduce
from tilestep.graph.fusion import Group, index_key, source_of
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import Node, Value
from tilestep.graph.storage import Region
from tilestep.ir.types import DType, int64, is_float
from tilestep.ops import dense
from tilestep.ops.dense import statement as terms
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import is_symbol, is_zero, recorded

_LITERAL_FLOATS = (0, 1, -1, 2)  # other floats are loaded, so that layers which differ only in them share a kernel


class Draft:
    """A statement whose buffers are still regions."""

    def __init__(self, program: Program, region_of: Callable[[Value], Region], group: Group | None = None) -> None:
        self.program, self.region_of, self.group = program, region_of, group
        self.terms: list[terms.Term] = []
        self.regions: list[tuple[Region, int]] = []  # each with the number of its storage's axes that are gathered
        self.numbers: list[int] = []
        self.in_lanes: list[int] | None = None  # the axes along which a product makes vectors
        self._scalars: Region | None = None  # a product's other operand
        self._known: dict[Hashable, int] = {}

    def _add(self, term: terms.Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1

    def _buffer(self, region: Region, gathered: int = 0) -> int:
        self.regions.append((region, gathered))
        return len(self.regions) - 1

    def load(self, region: Region) -> int:
        return self._add(terms.Load(self._buffer(region)))

    def apply(self, function: Callable[..., Any], *operands: int, options: tuple[Any, ...] = ()) -> int:
        return self._add(terms.Apply(function, options, operands))

    def number(self, number: int, dtype: DType = int64) -> int:
        if not is_symbol(number):
            return self._add(terms.Literal(int(number), dtype))
        self.numbers.append(number)
        return self.apply(ts.Tile.astype, self._add(terms.Number(len(self.numbers) - 1)), options=(dtype,))

    def read(self, value: Value, index: IndexMap) -> int:
        value, index = source_of(value, index)
        key = value, index_key(index)
        if key not in self._known:
            self._known[key] = self._term(value, index)
        return self._known[key]

    def _term(self, value: Value, index: IndexMap) -> int:
        node, array = value.node, value.constant
        if array is not None and array.size and (array.size == 1 or not any(array.strides)):
            number = array.flat[0]
            if not is_float(value.dtype) or (number in _LITERAL_FLOATS and str(float(number)) != "-0.0"):
                return self.number(number, value.dtype)
        if not (node and self.group and node in self.group.members):
            return self.load(self.region_of(value).viewed(index))
        if isinstance(node.operator, Iota):
            return self._position(index)
        indices = self.group.operands[node, index_key(index)]
        reduced = tuple([axis for axis, step in enumerate(indices[0].steps) if step and step.axis >= len(value.shape)])
        match node.operator:
            case Map(function, options):
                return self.apply(function, *map(self.read, node.inputs, indices), options=options)
            case Reduce(combine):
                operand = self.read(node.inputs[0], indices[0])
                return self._add(terms.Reduction(combine, value.dtype, reduced, (operand,)))
            case Product():
                return self._product(node, indices[0], reduced)
        assert isinstance(node.operator, Gather)
        x = self.region_of(node.inputs[0])
        operands = tuple(map(self.read, node.inputs[1:], indices[1:]))
        table = self._buffer(_with_gathered_axes(x, indices[0], len(operands)), len(operands))
        return self._add(terms.Gathered(table, operands))

    def _position(self, index: IndexMap) -> int:
        total = None if is_zero(index.start[0]) and index.axes else self.number(index.start[0])
        for axis, step in enumerate(index.steps):
            if step:
                part = self.apply(operator.mul, self._add(terms.Position(axis)), self.number(step.length))
                total = part if total is None else self.apply(operator.add, total, part)
        assert total is not None
        return total

    def _product(self, node: Node, index: IndexMap, depth: tuple[int, ...]) -> int:
        a, b = regions = [self.region_of(value).viewed(index) for value in node.inputs]
        lanes = self.program.target.vector_bytes // node.outputs[0].dtype.itemsize

        def cost(pair: tuple[Region, Region]) -> tuple[float, list[int]]:
            scalars, vectors = pair
            strides = scalars.strides, vectors.strides
            return dense.cost_in_vectors(lanes, index.shape, depth, *strides, vectors.is_constant)

        scalars, vectors = min((a, b), (b, a), key=lambda pair: cost(pair)[0])
        _, in_lanes = cost((scalars, vectors))
        if in_lanes and not any(is_zero(region.strides[axis]) for region in regions for axis in depth):
            self.in_lanes, self._scalars = in_lanes, scalars
            return self._add(terms.Dot(self._buffer(scalars), self._buffer(vectors), depth))
        dtype = node.outputs[0].dtype
        factors = [self.apply(ts.Tile.astype, self.load(region), options=(dtype,)) for region in regions]
        return self._add(terms.Reduction("add", dtype, depth, (self.apply(operator.mul, *factors),)))

    def order(self, rank: int) -> Sequence[int]:
        """For the result's axes: that of the largest input, or what a product gives."""
        if self.in_lanes and self._scalars:
            moving = self._scalars.index.axes
            others = [axis for axis in self._scalars.order(rank) if axis not in self.in_lanes]
            return [*sorted(others, key=lambda axis: axis not in moving), *self.in_lanes]
        if not self.regions:
            return range(rank)
        region, _ = max(self.regions, key=lambda each: (recorded(each[0].index.size), not each[0].is_constant))
        has_every_axis = all(axis in region.index.axes or region.shape[axis] == 1 for axis in range(rank))
        return region.order(rank) if has_every_axis else range(rank)

    def add_to_program(self, target: Region, label: str | None) -> None:
        sizes = tuple(self.group.sizes) if self.group else target.shape
        buffers = []
        for region, gathered in self.regions:
            buffer, own = region.placed(self.program), len(region.shape) - gathered
            strides = (*buffer.strides[:own], *[0] * (len(sizes) - own), *buffer.strides[own:])
            buffers.append(buffer._replace(shape=(*sizes, *buffer.shape[own:]), strides=strides))
        rows = self.group.rows if self.group else None
        statement = terms.Statement(target.placed(self.program), sizes, self.terms, buffers, self.numbers, rows, label)
        (dense.add_product if self.in_lanes else dense.add_loops)(self.program, statement)


def _with_gathered_axes(x: Region, index: IndexMap, count: int) -> Region:
    """After the loop axes come the first `count` of x's own."""
    return x.viewed(IndexMap((*index.shape, *x.shape[:count]), (*index.steps, *map(Step, range(count))), index.start))
