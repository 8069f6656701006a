"""The operator that runs a step along axis 0 of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.graph.array import Array, asarray
from tilestep.graph.blocks import Replay, bound
from tilestep.graph.control import loop
from tilestep.graph.graph import trace
from tilestep.graph.indexing import take
from tilestep.graph.nodes import NDArray, Operator, Value, types_of
from tilestep.graph.scan.body import Body
from tilestep.graph.scan.schedule import add_fused
from tilestep.graph.training import add_block
from tilestep.ir.types import TileType, int64
from tilestep.runtime.program import Buffer, Program


@dataclass(frozen=True)
class Scan(Operator):
    """Its inputs are the first carry, xs and the fixed arrays. Its outputs are the last carry and the stacked ys.

    If the body stops, the number of steps made is a further output, and the other rows of ys hold anything.
    """

    body: Body
    length: int
    reverse: bool = False

    def types(self, *inputs: Value) -> Sequence[TileType]:
        carry = types_of(self.body.carry)
        stacks = [TileType(y.dtype, (self.length, *y.shape)) for y in self.body.ys]
        return [*carry, *stacks, *[TileType(int64)] * self.body.stops]

    def reference(self, *inputs: NDArray) -> Sequence[Any]:
        body, made = self.body, 0
        carry, xs, fixed = body.split(list(map(asarray, inputs)))
        stacks = [np.zeros((self.length, *y.shape), y.dtype) for y in body.ys]
        while made < self.length:
            time = -1 - made if self.reverse else made
            results = Replay(body.block, bound(body.block, [*carry, *[x[time] for x in xs], *fixed])).results
            carry = results[: body.carried]
            for stack, y in zip(stacks, results[body.carried :], strict=False):
                stack[time] = y.constant
            made += 1
            if body.stops and results[-1].constant:
                break
        return [*[x.constant for x in carry], *stacks, *[made] * body.stops]

    def multiply_adds(self, *inputs: Value) -> int:
        return self.length * sum(node.operator.multiply_adds(*node.inputs) for node in self.body.block.nodes)

    def add_to(self, program: Program, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        if self.reverse:
            inputs = _flipped(inputs, self.body.carried, self.body.scanned)
            outputs = _flipped(outputs, self.body.carried, len(self.body.ys))
        if not add_fused(program, self.body, self.length, inputs, outputs):
            add_function(program, self._as_loop, inputs, outputs)

    def _as_loop(self, inputs: Sequence[Array]) -> list[Array]:
        body = self.body
        first, xs, fixed = body.split(inputs)

        def step(number: Array, carry: list[Array]) -> tuple[Any, list[Array], list[Array]]:
            results = Replay(body.block, bound(body.block, [*carry, *[take(x, number, 0) for x in xs], *fixed])).results
            go_on = ~results.pop() if body.stops else True
            return go_on, results[: body.carried], results[body.carried :]

        carry, stacks, made = loop(step, first, self.length)
        return [*carry, *stacks, *[made] * body.stops]


def add_function(
    program: Program,
    function: Callable[[list[Array]], list[Array]],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> None:
    def named(arrays: Sequence[Any]) -> dict[str, Any]:
        return {str(number): x for number, x in enumerate(arrays)}

    graph = trace(lambda arrays: named(function([*arrays.values()])), named(inputs))
    add_block(program, graph.block, inputs, outputs)


def _flipped(buffers: Sequence[Buffer], first: int, count: int) -> list[Buffer]:
    return [x.view(slice(None, None, -1)) if 0 <= place - first < count else x for place, x in enumerate(buffers)]
