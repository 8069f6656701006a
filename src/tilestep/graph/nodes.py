"""The graph's values, nodes and scopes. Whatever depends on constants alone is computed as it is built."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tilestep.ir.symbols import Symbol
from tilestep.ir.types import DType, Shape, TileType
from tilestep.runtime.arrays import Array as NDArray
from tilestep.runtime.program import Buffer, Program


class Unsupported(ValueError):
    """The computation has a meaning, but none that can be compiled."""


@dataclass(eq=False)
class Scope:
    """A whole graph, one side of a branch, or the body of a loop."""

    parent: Scope | None = None
    repeats: bool = False  # so whatever does not change from pass to pass belongs to the parent
    precision: str | None = None
    known: dict[Hashable, Node] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Value:
    """A constant, a result of `node`, or an argument of `scope`. A constant of type object holds symbols."""

    dtype: DType
    shape: Shape
    constant: NDArray | None = None
    node: Node | None = None
    scope: Scope | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operator(self) -> Operator | None:
        return self.node.operator if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()


@dataclass(eq=False, slots=True)
class Node:
    operator: Operator
    inputs: tuple[Value, ...]
    label: str
    number: int  # greater than those of the nodes that it depends on
    outputs: tuple[Value, ...] = ()


class Operator:
    """What a node does: a shape rule, a plain reference, and launches. Equal operators give equal results.

    `apply(operator, *values)` makes the node. Sizes, and an operator's own fields, may be symbols.
    """

    takes_symbols: ClassVar[bool] = False  # its reference works on arrays that hold symbols

    def types(self, *inputs: Value) -> Sequence[TileType]:
        """The element type and the shape of each output."""
        raise NotImplementedError

    def folds(self) -> bool:
        return True

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        """In NumPy, for constant inputs, which it must not change. The results are converted to their `types`."""
        raise NotImplementedError

    def multiply_adds(self, *inputs: Value) -> int:
        return 0

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """The buffers may have any strides, and be empty. Operators that are fused have no launches of their own."""
        raise NotImplementedError


_scope: ContextVar[Scope | None] = ContextVar("tilestep scope", default=None)
_label: ContextVar[str] = ContextVar("tilestep label", default="")
_numbers = itertools.count()


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def new_scope(repeats: bool = False, outermost: bool = False, precision: str | None = None) -> Any:
    return _setting(
        _scope, Scope(None, False, precision) if outermost else Scope(_scope.get(), repeats, current_precision())
    )


def current_precision() -> str | None:
    return scope.precision if (scope := _scope.get()) else None


def label(text: str) -> Any:
    """Names what is built inside, for run-time errors and profiles."""
    return _setting(_label, text)


def current_label() -> str:
    return _label.get()


def constant(array: Any, dtype: DType) -> Value:
    array = np.asarray(array)
    if array.dtype != object or not any(type(item) is Symbol for item in array.flat):
        array = array.astype(dtype, copy=False)
    return Value(dtype, array.shape, array)


def types_of(values: Iterable[Value]) -> list[TileType]:
    return [TileType(value.dtype, value.shape) for value in values]


def is_concrete(sizes: Iterable[Any]) -> bool:
    return not any(type(size) is Symbol for size in sizes)


def pinned(value: Value) -> NDArray:
    """A constant with numbers in place of its symbols. The plan then holds for those numbers alone."""
    array = value.constant
    assert array is not None
    if array.dtype != object:
        return array
    return np.array([int(item) for item in array.flat]).astype(value.dtype).reshape(array.shape)


def unbroadcast(array: NDArray) -> NDArray:
    """With one position along each axis that is broadcast."""
    return array[(*[slice(None if stride else 1) for stride in array.strides], ...)]


def apply(operator: Operator, *inputs: Value) -> tuple[Value, ...]:
    types = operator.types(*inputs)
    are_constant = all(value.constant is not None for value in inputs)
    if are_constant and operator.folds() and all(is_concrete(shape) for _, shape in types):
        arrays: list[Any] = [value.constant if operator.takes_symbols else pinned(value) for value in inputs]
        with np.errstate(all="ignore"):
            results = operator.reference(*arrays)
            return tuple([constant(array, dtype) for array, (dtype, _) in zip(results, types, strict=True)])
    scope = _scope.get() or Scope()
    while scope.repeats and scope.parent and not any(value.scope is scope for value in inputs):
        scope = scope.parent
    try:
        node = scope.known.get((operator, inputs))
    except TypeError:  # the operator holds a symbol
        return _new_node(operator, inputs, types, scope).outputs
    if node is None:
        node = scope.known[operator, inputs] = _new_node(operator, inputs, types, scope)
    return node.outputs


def _new_node(operator: Operator, inputs: tuple[Value, ...], types: Sequence[TileType], scope: Scope) -> Node:
    node = Node(operator, inputs, current_label(), next(_numbers))
    node.outputs = tuple([Value(dtype, tuple(shape), None, node, scope) for dtype, shape in types])
    return node


@dataclass(eq=False)
class Block:
    """The part of a scope that its results depend on."""

    arguments: Sequence[Value]
    results: Sequence[Value]
    nodes: list[Node]  # each after those that it reads
    captured: list[Value]  # what it reads from the scopes around it

    @staticmethod
    def of(scope: Scope, arguments: Sequence[Value], results: Sequence[Value]) -> Block:
        nodes: set[Node] = set()
        captured: dict[Value, None] = {}
        pending = list(results)
        while pending:
            value = pending.pop()
            if value.scope is not scope:
                if value.constant is None:
                    captured[value] = None
            elif value.node and value.node not in nodes:
                nodes.add(value.node)
                pending += value.inputs
        scope.known.clear()  # it would keep dead nodes, and their constants, alive
        return Block(arguments, results, sorted(nodes, key=lambda node: node.number), list(captured))
