"""What a Loop's carried values do. Exporters carry weights, counters and growing lists, none of which need be."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.onnx.model import Node
from tilestep.onnx.operators.counters import Counter, Passes, as_counter
from tilestep.onnx.operators.signature import Subgraph, Value


class LoopAnalysis:
    """Each carried value, by its position, is unchanged, a counter, a list that is appended to, or truly carried."""

    def __init__(self, body: Subgraph, initial: Sequence[Value]) -> None:
        self._body, self._graph, self._initial, self._studied = body, body.graph, initial, Passes()
        graph, names = body.graph, body.graph.inputs[2:]
        self._unchanged: dict[str, Any] = {}
        results = [self._origin(name) for name in graph.outputs[1:]]
        self._unchanged = {name: initial[k] for k, name in enumerate(names) if results[k] == name}
        self._unchanged[graph.inputs[1]] = g.asarray(True)  # or the pass would not be made
        self._counters = self._find_counters()
        readers = collections.Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs])
        self.appended: dict[int, str] = {}  # the name of what each pass appends
        self.carried: list[int] = []
        for k, name in enumerate(names):
            insert = self._maker(results[k], "SequenceInsert")
            if insert and insert.inputs[:-1] == [name] and readers[name] == readers[results[k]] == 1:
                self.appended[k] = insert.inputs[1]
            elif name not in self._unchanged and name not in self._counters:
                self.carried.append(k)

    def inputs_in(self, passes: Passes) -> dict[str, Any]:
        """The body's inputs that are unchanged or counters."""
        return self._unchanged | {name: replace(counter, passes=passes) for name, counter in self._counters.items()}

    def values_after(self, count: Array) -> list[Any]:
        """Only the unchanged values and the counters are right."""
        counters = [self._counters.get(name) for name in self._graph.inputs[2:]]
        pairs = zip(counters, self._initial, strict=True)
        return [replace(counter, passes=Passes(count)).array() if counter else first for counter, first in pairs]

    def passes(self, most: Array | None, begin: Array) -> tuple[Array | None, bool]:
        """The most passes that it can make, and whether it is sure to make that many."""
        if begin.constant is not None and not begin.reshape(()).tolist():
            return g.asarray(0, ts.int64), True
        limits, is_exact = self._limits(self._graph.outputs[0])
        limits += [] if most is None else [g.maximum(most.reshape(()).astype(ts.int64), 0)]
        return (reduce(g.minimum, limits), is_exact and begin.constant is not None) if limits else (None, False)

    def _find_counters(self) -> dict[str, Counter]:
        """The first pass suggests each one's step. Those for which it does not hold in general are dropped in turn."""
        number, _, *names = self._graph.inputs
        outputs = dict(zip(names, self._graph.outputs[1:], strict=False))
        given = {name: x for name, x in zip(names, self._initial, strict=True) if name not in self._unchanged}
        firsts = {name: x for name, x in given.items() if isinstance(x, Array) and x.size == 1 and x.dtype.kind == "i"}
        firsts = {name: x for name, x in firsts.items() if x.constant is not None}
        zero, counters = g.asarray(0, ts.int64), {}
        for name, first in firsts.items():
            second = self._counter(outputs[name], firsts | {number: zero})
            if (counter := as_counter(first, self._studied)) and second and second.first.shape == first.shape:
                counters[name] = replace(counter, step=second.first - counter.first)
        numbering = {number: Counter(zero, zero + 1, ts.int64, self._studied)}

        def holds(name: str) -> bool:
            now, after = counters[name], self._counter(outputs[name], numbering | counters)
            return bool(after and _equal(after.step, now.step) and _equal(after.first, now.first + now.step))

        while wrong := [name for name in counters if not holds(name)]:
            counters = {name: counter for name, counter in counters.items() if name not in wrong}
        return numbering | counters

    def _limits(self, condition: str) -> tuple[list[Array], bool]:
        """The limits on the passes that a condition sets, and whether it does nothing else."""
        if isinstance(fixed := self._value(condition, {}), Array) and fixed.constant is not None:
            return ([] if fixed.reshape(()).tolist() else [g.asarray(1, ts.int64)]), True
        maker = self._graph.makers.get(self._origin(condition))
        if maker and (maker.op_type == "Cast" or self._adds_zero(maker)):  # a bool may pass through integers
            return self._limits(maker.inputs[0])
        if maker and maker.op_type == "And":
            (first, is_first_exact), (second, is_second_exact) = map(self._limits, maker.inputs)
            return first + second, is_first_exact and is_second_exact
        if maker and maker.op_type == "Less":
            counter, bound = (self._counter(name, self._counters) for name in maker.inputs)
            if counter and bound and counter.first.size == bound.first.size == 1:
                gap, step = (bound.first - counter.first).reshape(()), (counter.step - bound.step).reshape(())
                if step.tolist() > 0:
                    return [g.maximum(-(-gap // step), 0) + 1], True
        return [], False

    def _counter(self, name: str, inputs: Mapping[str, Any]) -> Counter | None:
        return as_counter(self._value(name, inputs), self._studied)

    def _value(self, name: str, inputs: Mapping[str, Any]) -> Any:
        """None if it needs more than these inputs and the unchanged ones."""
        known = {**self._unchanged, **inputs}
        reads = {name, *(read for node in self._graph.ancestors([name]) for read in node.reads)}
        if any(each in reads and each not in known for each in self._graph.inputs):
            return None
        try:
            return self._body.evaluate(known, [name])[0]
        except (g.Unsupported, ValueError):
            return None

    def _origin(self, name: str) -> str:
        """Before any copies. Paddle2ONNX writes one as Unsqueeze, an Add of zero, and Squeeze."""
        while True:
            squeeze = self._maker(name, "Squeeze")
            add = squeeze and self._maker(squeeze.inputs[0], "Add")
            unsqueeze = add and self._adds_zero(add) and self._maker(add.inputs[0], "Unsqueeze")
            is_copy = squeeze and unsqueeze and self._axes(squeeze) == self._axes(unsqueeze) == [0]
            if not (copy := unsqueeze if is_copy else self._maker(name, "Identity")):
                return name
            name = copy.inputs[0]

    def _maker(self, name: str, op_type: str) -> Node | None:
        maker = self._graph.makers.get(name)
        return maker if maker and maker.op_type == op_type else None

    def _numbers(self, name: str) -> list[Any] | None:
        value = self._value(name, {})
        return value.reshape(-1).tolist() if isinstance(value, Array) and value.constant is not None else None

    def _axes(self, node: Node) -> list[int] | None:
        return self._numbers(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")

    def _adds_zero(self, node: Node) -> bool:
        return node.op_type == "Add" and self._numbers(node.inputs[1]) == [0]


def _equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.tolist() == b.tolist()
