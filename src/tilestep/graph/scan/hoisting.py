"""Divides a step's work three ways: before the loop, in it, and after it.

A product with weights runs far faster for all steps at once. It goes before the loop if it does not depend on the
carry, and after it if the carry does not depend on it. Nothing leaves the loop that would then be kept for every step
at a size far beyond that of the step's inputs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tilestep.graph import views
from tilestep.graph.arithmetic import Gather, Map, Product, Reduce
from tilestep.graph.array import Array
from tilestep.graph.blocks import Replay, bound, depending_on, needed_for, readers_in, reapplied, traced
from tilestep.graph.functions import broadcast_to, zeros
from tilestep.graph.indexing import Scatter, scatter
from tilestep.graph.linear import is_zero, summed_product
from tilestep.graph.nodes import Node, Value, apply, label
from tilestep.graph.scan.body import Body, is_reused
from tilestep.graph.scan.layout import orders
from tilestep.graph.scan.operator import Scan
from tilestep.graph.scan.over_time import VECTORISED, over_time
from tilestep.graph.views import unviewed
from tilestep.ir.symbols import recorded
from tilestep.ir.types import arithmetic_type

_FEW = 8  # elements, which fill vectors only when the steps lie side by side


def _before(body: Body) -> set[Node]:
    block, on_carry = body.block, depending_on(body.block, body.carry)
    able: set[Value] = set(body.xs)
    for node in block.nodes:
        changing = [value for value in node.inputs if value in body.changing]
        if changing and able.issuperset(changing) and isinstance(node.operator, VECTORISED) and not _grows(body, node):
            able.update(node.outputs)
    in_loop = needed_for(block, [value for value in block.results if value in on_carry or value in body.following])

    def pays(node: Node) -> bool:
        (value,) = node.outputs
        return isinstance(node.operator, Product | Reduce) or recorded(value.size) < _FEW or value not in in_loop

    nodes = [node for node in block.nodes if node.outputs[0] in able]
    chosen = needed_for(block, [node.outputs[0] for node in nodes if pays(node)]) & able
    readers = readers_in(block)
    for node in nodes:  # elementwise work goes too where it only replaces what would be stored
        sources = [unviewed(value)[0] for value in node.inputs]
        if isinstance(node.operator, Map) and any(x.node and x in chosen and readers[x] == [node] for x in sources):
            chosen.update(node.outputs)
    chosen = needed_for(block, chosen) & able
    return {node for node in nodes if node.outputs[0] in chosen}


def _grows(body: Body, node: Node) -> bool:
    if not body.is_small(node.outputs[0]):
        return True
    if body.uses_weights(node) or isinstance(node.operator, views.View | views.Assemble | Gather):
        return False
    sources = [recorded(unviewed(value)[0].size) for value in node.inputs if value in body.changing]
    return bool(recorded(node.outputs[0].size) > max(sources))


def _after(body: Body, before: set[Node]) -> set[Node]:
    in_loop = needed_for(body.block, body.following)
    for node in reversed(body.block.nodes):
        is_movable = isinstance(node.operator, VECTORISED) and all(
            body.is_small(value) for value in (*node.inputs, *node.outputs) if value in body.changing
        )
        if not is_movable or not in_loop.isdisjoint(node.outputs):
            in_loop.update((*node.inputs, *node.outputs))
    free = [node for node in body.block.nodes if node.outputs[0] not in in_loop and node not in before]
    results = depending_on(body.block, [node.outputs[0] for node in free if body.uses_weights(node)])
    return {node for node in free if node.outputs[0] in results}


class Division:
    """A scan of the body, but that its last `summed` ys are added up over the steps.

    Unless it `hoists`, all products stay in the loop.
    """

    def __init__(
        self, body: Body, inputs: Sequence[Array], length: int, reverse: bool, summed: int, hoists: bool = True
    ) -> None:
        self.body, self.length, self.reverse, self.hoists = body, length, reverse, hoists
        self.first, xs, self.fixed = body.split(inputs)
        is_short = not hoists or body.stops or (type(length) is int and length == 1)  # most steps may never be made
        self.before = set() if is_short else _before(body)
        self.outside = set() if is_short else self.before | _after(body, self.before)
        self.whole = dict(zip([*body.xs, *body.fixed], [x.value for x in (*xs, *self.fixed)], strict=True))
        self.stacked: dict[Value, None] = {}
        self.totals: dict[Value, Array] = {}  # of what the loop adds up itself
        self.contractions: set[Node] = set()  # that are summed over all steps at once
        stacks = len(body.ys) - summed
        for _ in range(2):  # what one sum stacks, another need not add up
            self.totals.clear()
            self.wanted = [*map(self._stack, body.ys[:stacks]), *map(self._sum, body.ys[stacks:])]

    def outputs(self) -> list[Array]:
        self._vectorise(self.before)
        carry, made = self._loop()
        self._vectorise(self.outside)
        return [*carry, *[result() for result in self.wanted], *made]

    def _stack(self, value: Value) -> Callable[[], Array]:
        """Arranges for the value at every step to be known after the loop."""
        pending, seen = [value], set()
        while pending:
            each = pending.pop()
            if each in seen or each in self.whole or each not in self.body.changing:
                continue
            seen.add(each)
            if each.node and (each.node in self.outside or self._is_free(each)):
                self.outside.add(each.node)
                pending += each.inputs
            else:
                self.stacked[each] = None
        return lambda: broadcast_to(Array(self.whole.get(value, value)), (self.length, *value.shape))

    def _is_free(self, value: Value) -> bool:
        """Whether it is a view that costs no more to take after the loop."""
        if not isinstance(value.operator, views.View | views.Reshape):
            return False
        (source,) = value.inputs
        return source in self.whole or source.node in self.outside or recorded(source.size) <= recorded(value.size)

    def _sum(self, value: Value) -> Callable[[], Array]:
        """Arranges for the value's sum over the steps. It is taken inside whatever is linear, as early as can be."""
        node, body = value.node, self.body
        if is_zero(value):
            return lambda: zeros(value.shape, value.dtype)
        if node and value in body.changing and value not in self.stacked:
            if _is_linear(node) and not self._reduces_in_loop(node):
                parts = list(map(self._sum, node.inputs))
                return lambda: Array(reapplied(node, [part().value for part in parts])[0])
            if self.hoists and _is_contraction(node) and all(map(body.is_small, node.inputs)):
                self.contractions.add(node)
                factors = list(map(self._stack, node.inputs))
                kept = range(1, 1 + len(value.shape))
                return lambda: summed_product([factor() for factor in factors], kept).astype(value.dtype)
            if node.operator == Scatter("add") and is_zero(node.inputs[0]):
                updates, *indices = map(self._stack, node.inputs[1:])
                return lambda: scatter(zeros(value.shape, value.dtype), [each() for each in indices], updates(), "add")
        if value in self.stacked or value in self.whole or node in self.outside or value not in body.changing:
            stack = self._stack(value)
            return lambda: stack().sum(0)
        self.totals[value] = zeros(value.shape, arithmetic_type(value.dtype))
        return lambda: self.totals[value].astype(value.dtype)

    def _reduces_in_loop(self, node: Node) -> bool:
        """Whether it adds up rows of whole vectors, which costs less than a total for each row."""
        if not isinstance(node.operator, Reduce):
            return False
        source = unviewed(node.inputs[0])[0]
        is_in_loop = source.node and source.node not in self.outside and source not in self.stacked
        is_elementwise = is_in_loop and isinstance(source.operator, Map) and not _is_contraction(source)
        return not self.hoists or (bool(is_elementwise) and recorded(node.outputs[0].size) >= 4 * _FEW)

    def _vectorise(self, nodes: set[Node]) -> None:
        for node in self.body.block.nodes:
            inputs, (value, *_) = [self.whole.get(each, each) for each in node.inputs], node.outputs
            if value in self.whole:
                continue
            with label(node.label):
                if value not in self.body.changing:
                    self.whole.update(zip(node.outputs, reapplied(node, inputs), strict=True))
                elif node in nodes:
                    self.whole[value] = over_time(node, inputs, self.length)

    def _loop(self) -> tuple[list[Array], list[Array]]:
        """The last carry, and the number of steps made if the body stops."""
        body, block = self.body, self.body.block
        results = [*body.following, *self.totals, *self.stacked, *block.results[len(block.results) - body.stops :]]
        given = {*body.xs, *[node.outputs[0] for node in self.before if not isinstance(node.operator, views.View)]}
        needed = set(results)
        for node in reversed(block.nodes):
            if not needed.isdisjoint(node.outputs) and node.outputs[0] not in given:
                needed.update(node.inputs)
        xs = [value for value in self.whole if value in given and value in needed]
        carry, order_of = [*body.carry, *self.totals], orders(body)

        def stored(x: Array, like: Value) -> Array:
            extra = x.ndim - len(like.shape)
            return x.transpose([*range(extra), *[extra + axis for axis in order_of(like)]])

        def restored(x: Array, like: Value) -> Array:
            extra, order = x.ndim - len(like.shape), order_of(like)
            return x.transpose([*range(extra), *[extra + order.index(axis) for axis in range(len(order))]])

        def step(*arguments: Array) -> list[Array]:
            old = list(map(restored, arguments, carry))
            known = bound(block, [*old[: body.carried], *map(Array, body.xs), *self.fixed])
            replay = Replay(block, known | dict(zip(xs, [x.value for x in arguments[len(carry) :]], strict=True)))
            found = [replay[value] for value in results]
            for place in range(body.carried, len(carry)):
                found[place] = old[place] + found[place]
            return list(map(stored, found, kept))

        if not results:
            return [], []
        first, kept = list(map(stored, [*self.first, *self.totals.values()], carry)), [*carry, *results[len(carry) :]]
        inner, fixed = traced(step, [*first, *xs])
        scan = Scan(Body(inner, len(carry), len(xs), body.stops), self.length, self.reverse)
        outputs = apply(scan, *[x.value for x in first], *[self.whole[x] for x in xs], *[x.value for x in fixed])
        arrays = list(map(restored, map(Array, outputs), kept))
        self.totals.update(zip(self.totals, arrays[body.carried : len(carry)], strict=True))
        self.whole.update(zip(self.stacked, [x.value for x in arrays[len(carry) :]], strict=False))
        return arrays[: body.carried], arrays[len(carry) + len(self.stacked) :]


def _is_linear(node: Node) -> bool:
    match node.operator:
        case views.View() | views.Reshape() | views.Assemble() | Reduce("add"):
            return True
        case Map(function):
            return function in (operator.add, operator.sub, operator.neg)
    return False


def _is_contraction(node: Node | Value) -> bool:
    """A product, or an outer product."""
    is_product = isinstance(node.operator, Product) or node.operator == Map(operator.mul)
    return is_product and all(map(is_reused, node.inputs))
