"""What a Loop's carried values do. Exporters carry weights, counters and growing lists, none of which need be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

import tilestep.graph as g
import tilestep.language as ts
from tilestep.graph import Array
from tilestep.onnx.model import Node
from tilestep.onnx.operators.signature import Rows, Subgraph, Value

_WIDE = (TensorProto.FLOAT, TensorProto.DOUBLE)


class LoopAnalysis:
    """Each carried value, by its position, is unchanged, a counter, a list that is appended to, or truly carried."""

    def __init__(self, body: Subgraph, initial: Sequence[Value]) -> None:
        self._body, self._graph, self._initial = body, body.graph, initial
        graph = body.graph
        names, results = graph.inputs[2:], [self._origin(name) for name in graph.outputs[1:]]
        self._unchanged = {name: initial[k] for k, name in enumerate(names) if results[k] == name}
        self._unchanged[graph.inputs[1]] = g.asarray(True)  # or the pass would not be made
        readers = Counter([*(name for node in graph.nodes for name in node.reads), *graph.outputs])
        self._counters: set[int] = set()
        self.appended: dict[int, str] = {}  # the name of what each pass appends
        self.carried: list[int] = []
        for k, name in enumerate(names):
            maker = graph.makers.get(results[k])
            extends = maker and len(maker.inputs) == 2 and self._origin(maker.inputs[0]) == name
            if maker and extends and maker.op_type == "Add" and self._counts(initial[k], maker.inputs[1]):
                self._counters.add(k)
            elif maker and extends and maker.op_type == "SequenceInsert" and readers[name] == readers[results[k]] == 1:
                self.appended[k] = maker.inputs[1]
            elif name not in self._unchanged:
                self.carried.append(k)

    def values_at(self, number: Array) -> list[Any]:
        """Before that pass. Only the unchanged values and the counters are right."""
        return [
            first + number.astype(first.dtype) if k in self._counters and isinstance(first, Array) else first
            for k, first in enumerate(self._initial)
        ]

    def inputs_at(self, number: Array) -> dict[str, Any]:
        values = self.values_at(number)
        counters = {self._graph.inputs[2 + k]: values[k] for k in self._counters}
        return {self._graph.inputs[0]: number, **self._unchanged, **counters}

    def passes(self, most: Array | None, begin: Array) -> tuple[Array | None, bool]:
        """The most passes that it can make, and whether it is sure to make that many."""
        limits, is_exact = self._limits(self._graph.outputs[0])
        if begin.constant is not None and not begin.reshape(()).tolist():
            return g.asarray(0, ts.int64), True
        limits += [] if most is None else [g.maximum(most.reshape(()).astype(ts.int64), 0)]
        # A limit that is known at plan time is worth more than a tighter one that is not: stacks need it.
        known = [limit for limit in limits if limit.constant is not None]
        if most is not None and most.constant is None:
            known = limits
        count = None
        for limit in known:
            count = limit if count is None else g.minimum(count, limit)
        starts = begin.constant is not None
        return count, is_exact and starts and count is not None and len(known) == len(limits)

    def _limits(self, condition: str) -> tuple[list[Array], bool]:
        """The limits on the passes that a condition sets, and whether it does nothing else."""
        if (fixed := self._invariant(condition)) is not None and fixed.constant is not None:
            return ([] if fixed.reshape(()).tolist() else [g.asarray(1, ts.int64)]), True
        maker = self._graph.makers.get(self._origin(condition))
        if maker and maker.op_type == "And":
            (first, is_first_exact), (second, is_second_exact) = map(self._limits, maker.inputs)
            return first + second, is_first_exact and is_second_exact
        if maker and maker.op_type == "Less":
            counter, limit = map(self._before_widening, maker.inputs)
            bound = self._invariant(limit) if self._steps_by_one(counter) else None
            if bound is not None and bound.size == 1 and bound.dtype.kind == "i":
                (first,) = self._body.evaluate(self.inputs_at(g.asarray(0, ts.int64)), [counter])
                remaining = bound.reshape(()).astype(ts.int64) - first.reshape(()).astype(ts.int64)
                return [g.maximum(remaining + 1, 1)], True
        return [], False

    def _before_widening(self, name: str) -> str:
        """tf2onnx compares integers as floats."""
        maker = self._graph.makers.get(self._origin(name))
        return maker.inputs[0] if maker and maker.op_type == "Cast" and maker.attributes["to"] in _WIDE else name

    def _steps_by_one(self, name: str) -> bool:
        name = self._origin(name)
        maker = self._graph.makers.get(name)
        if maker and maker.op_type == "Add" and self._invariant(maker.inputs[1]) is not None:
            return self._steps_by_one(maker.inputs[0])
        return name == self._graph.inputs[0] or any(name == self._graph.inputs[2 + k] for k in self._counters)

    def _counts(self, first: Value, step: str) -> bool:
        if not isinstance(first, Array) or first.dtype.kind != "i" or (size := self._invariant(step)) is None:
            return False
        return size.constant is not None and size.size == 1 and size.ndim <= first.ndim and size.constant.item() == 1

    def _invariant(self, name: str) -> Array | None:
        """The value, if it is the same in every pass."""
        reads = {name, *(read for node in self._graph.ancestors([name]) for read in node.reads)}
        if any(each in reads and each not in self._unchanged for each in self._graph.inputs):
            return None
        (value,) = self._body.evaluate(self._unchanged, [name])
        return None if isinstance(value, Rows | list) else value

    def _origin(self, name: str) -> str:
        maker: Node | None
        while (maker := self._graph.makers.get(name)) and maker.op_type == "Identity":
            name = maker.inputs[0]
        return name
