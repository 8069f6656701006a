"""Reverse-mode differentiation of the graph's operators."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tilestep.language as ts
from tilestep.graph.arithmetic import Gather, Map, Product, Reduce
from tilestep.graph.array import Array, elementwise
from tilestep.graph.blocks import Function, Replay, bound, reapplied, traced
from tilestep.graph.functions import broadcast_to, where, zeros
from tilestep.graph.index_map import IndexMap
from tilestep.graph.indexing import CumSum, Scatter, cumsum, gather, scatter
from tilestep.graph.linear import Box, product_transposed, total, view_transposed
from tilestep.graph.nodes import Block, NDArray, Node, Operator, Unsupported, Value, apply, label, types_of
from tilestep.graph.slopes import slope
from tilestep.graph.views import Assemble, Reshape, View, unviewed
from tilestep.ir.types import TileType, is_float
from tilestep.ops.dense import add_copy
from tilestep.runtime.program import Buffer, Program

Gradients = list[Array | None]  # None stands for zeros
Pullback = Callable[[Sequence[Array | None]], Gradients]


def vjp(function: Function, *arrays: Array) -> tuple[list[Array], Pullback]:
    """`function(*arrays)`, and a function from the gradients of its results to those of the arrays."""
    block, fixed = traced(function, arrays)
    results, pull = linearised(block, [*arrays, *fixed], block.arguments[: len(arrays)])
    return results.results, lambda seeds: pull(seeds)[: len(arrays)]


def stop_gradient(x: Array) -> Array:
    return elementwise(ts.stop_gradient, x) if is_float(x.dtype) else x


def custom_gradient(
    results: Sequence[Array], arrays: Sequence[Array], rule: Function, beside: Array | None = None
) -> list[Array]:
    """The results, whose gradients `rule` turns into one for each of the arrays. It may close over anything.

    It stays in the loop that `beside` changes in, for a rule need not be linear: it may clip each step's gradient.
    """
    block, fixed = traced(rule, results)
    inputs = [x.value for x in (*results, *arrays, *fixed)]
    if beside is not None and all(value.scope is not beside.value.scope for value in inputs):
        inputs.append(beside.value)
    return list(map(Array, apply(Custom(block, len(results)), *inputs)))


@dataclass(frozen=True)
class Custom(Operator):
    """Gives its first `count` inputs. Then come those that get gradients, and then what the rule closed over."""

    rule: Block
    count: int

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return types_of(inputs[: self.count])

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        return inputs[: self.count]

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        for source, target in zip(inputs, outputs, strict=False):
            add_copy(program, source, target)


@functools.singledispatch
def linearise(kind: Operator, inputs: list[Array], wanted: list[bool]) -> tuple[list[Array], Pullback] | None:
    """The outputs and their pullback, for an operator whose forward pass changes when it is differentiated."""
    return None


@linearise.register
def _custom(custom: Custom, inputs: list[Array], wanted: list[bool]) -> tuple[list[Array], Pullback]:
    results, fixed = inputs[: custom.count], inputs[custom.count + len(custom.rule.results) :]

    def pull(seeds: Sequence[Array | None]) -> Gradients:
        arguments = [*or_zeros(seeds, results), *fixed][: len(custom.rule.arguments)]
        shares = Replay(custom.rule, bound(custom.rule, arguments)).results
        return [*[None] * len(results), *shares, *[None] * len(fixed)]

    return results, pull


def or_zeros(gradients: Sequence[Array | None], like: Sequence[Any]) -> list[Array]:
    return [zeros(x.shape, x.dtype) if g is None else g for g, x in zip(gradients, like, strict=True)]


def differentiable(block: Block, sources: Iterable[Value]) -> set[Value]:
    """The values whose gradients reach the sources."""
    found = {value for value in sources if is_float(value.dtype)}
    for node in block.nodes:
        places = [place for place, value in enumerate(node.inputs) if value in found]
        if any(not isinstance(node.operator, Map) or slope(node, place).exists for place in places):
            found.update(value for value in node.outputs if is_float(value.dtype))
    return found


def linearised(
    block: Block, arguments: Sequence[Array], wanted: Iterable[Value], kept: Mapping[Value, Value] | None = None
) -> tuple[Replay, Pullback]:
    """The block on these arguments, and the pullback to the `wanted` ones. What is `kept` is not computed again."""
    active, pullbacks = differentiable(block, wanted), dict[Node, Pullback]()

    def rewrite(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if own := linearise(node.operator, list(map(Array, inputs)), [value in active for value in node.inputs]):
            outputs, pullbacks[node] = own
            return [x.value for x in outputs]
        return reapplied(node, inputs)

    replay = Replay(block, {**bound(block, arguments), **(kept or {})}, rewrite)

    def pull(seeds: Sequence[Array | None]) -> Gradients:
        boxes: dict[Value, list[Box]] = defaultdict(list)

        def summed(values: Sequence[Value]) -> Gradients:
            return [total(boxes[value], value.shape) if boxes[value] else None for value in values]

        for value, seed in zip(block.results, seeds, strict=True):
            if seed is not None and value in active:
                boxes[value].append(_whole(seed))
        for node in reversed(block.nodes):
            if not any(boxes[value] for value in node.outputs):
                continue
            with label(node.label):
                gradients = summed(node.outputs)
                shares = pullbacks[node](gradients) if node in pullbacks else [None] * len(node.inputs)
                for place, (value, share) in enumerate(zip(node.inputs, shares, strict=True)):
                    if value in active and value.size != 0 and share is not None:
                        boxes[value].append(_whole(share))
                    elif value in active and value.size != 0 and node not in pullbacks:
                        source = unviewed(value)[0] if _is_product(node, value) else value
                        boxes[source] += _shares(node, place, replay, *gradients)
        return summed(block.arguments)

    return replay, pull


def _whole(x: Array) -> Box:
    return Box((0,) * x.ndim, x)


def _is_product(node: Node, operand: Value) -> bool:
    """Whether the operand's gradient is a sum of products."""
    index = unviewed(operand)[1]
    is_spread = any(not step and size != 1 for step, size in zip(index.steps, index.shape, strict=True))
    return isinstance(node.operator, Product) or (node.operator == Map(operator.mul) and is_spread)


def _shares(node: Node, place: int, replay: Replay, g: Any, *_: Any) -> Iterator[Box]:
    """The gradient of one input; for a product, that of what the input is a view of."""
    inputs, y = [replay[value] for value in node.inputs], replay[node.outputs[0]]
    x = inputs[place]
    match node.operator:
        case View(index):
            yield from view_transposed(g, index)
        case _ if _is_product(node, node.inputs[place]):
            other = inputs[1 - place]
            yield from product_transposed(g.astype(x.dtype), other, node.inputs[place])
        case Reshape():
            yield _whole(g.reshape(x.shape))
        case Assemble(_, starts):
            yield _whole(g.viewed(IndexMap.box(starts[place], x.shape)))
        case Map(operator.mul):  # as plain operations, which are known to be linear
            yield _whole(g * inputs[1 - place])
        case Map(operator.neg) | Map(operator.sub) if place == len(inputs) - 1:
            yield _whole(-g)
        case Map(ts.where):
            yield _whole(where(inputs[0], g, 0) if place == 1 else where(inputs[0], 0, g))
        case Map(ts.Tile.astype):
            yield _whole(g.astype(x.dtype))
        case Map():
            if (own := slope(node, place)).exists:
                yield _whole(own.of(g, y, inputs))
        case Reduce(combine, count):
            yield _whole(_reduction_share(combine, count, g, y, x))
        case Gather():
            yield _whole(scatter(zeros(x.shape, x.dtype), inputs[1:], g, "add"))
        case CumSum():
            yield _whole(cumsum(g[:, ::-1], 1)[:, ::-1])
        case Scatter(None | "add") if place:
            yield _whole(gather(g, inputs[2:]))
        case Scatter(None):
            yield _whole(scatter(g, inputs[2:], zeros((), g.dtype)))
        case Scatter("add"):
            yield _whole(g)
        case other_operator:
            raise Unsupported(f"{type(other_operator).__name__} has no derivative")


def _reduction_share(combine: str, count: int, g: Array, y: Array, x: Array) -> Array:
    axes, spread = range(x.ndim - count, x.ndim), (..., *[None] * count)
    if combine == "add":
        return broadcast_to(g[spread], x.shape)
    if combine == "multiply":  # the product of the others, with no division by zero
        is_zero = x == 0
        nonzero, other_zeros = where(is_zero, 1, x), is_zero.astype(x.dtype).sum(axes, keepdims=True) - is_zero
        return where(other_zeros == 0, g[spread] * nonzero.prod(axes, keepdims=True) / nonzero, 0)
    chosen = (x == y[spread]).astype(x.dtype)
    return chosen * (g / chosen.sum(axes))[spread]
