"""The step of a scan."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilestep.graph.arithmetic import Map, Product
from tilestep.graph.blocks import depending_on, readers_in
from tilestep.graph.nodes import Block, Node, Value
from tilestep.graph.views import unviewed
from tilestep.ir.symbols import recorded
from tilestep.laziness import cached_property

T = TypeVar("T")
_ALWAYS_SMALL = 1024  # elements
_SMALL_MULTIPLE = 4


def is_reused(factor: Value) -> bool:
    """Whether each of its elements meets several of the other factor. That in `(state * A).sum(-1)` meets one."""
    return bool(recorded(unviewed(factor)[1].size) < recorded(factor.size))


@dataclass(frozen=True, eq=False)
class Body:
    """Its block captures nothing.

    It takes the carry, a step of each of xs, and the fixed arrays, which are the same at every step. It gives the next
    carry, the ys and, if it `stops`, a bool that is true when this step was the last.
    """

    block: Block
    carried: int
    scanned: int
    stops: bool = False

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """One thing for each argument, as those of the carry, of xs and of the fixed arrays."""
        end = self.carried + self.scanned
        return list(inputs[: self.carried]), list(inputs[self.carried : end]), list(inputs[end:])

    @property
    def carry(self) -> list[Value]:
        return self.split(self.block.arguments)[0]

    @property
    def xs(self) -> list[Value]:
        return self.split(self.block.arguments)[1]

    @property
    def fixed(self) -> list[Value]:
        return self.split(self.block.arguments)[2]

    @property
    def following(self) -> list[Value]:
        return list(self.block.results[: self.carried])

    @property
    def ys(self) -> list[Value]:
        return list(self.block.results[self.carried : len(self.block.results) - self.stops])

    @cached_property
    def changing(self) -> set[Value]:
        """The values that differ from step to step."""
        return depending_on(self.block, [*self.carry, *self.xs])

    @cached_property
    def state(self) -> list[Value]:
        """The carry, without the totals that the step only adds to, unless it has nothing else."""
        readers = readers_in(self.block)
        return [
            old
            for old, new in zip(self.carry, self.following, strict=True)
            if not (new.operator == Map(operator.add) and readers[old] == [new.node] and readers[new] == [None])
        ] or self.carry

    def uses_weights(self, node: Node) -> bool:
        """Whether it is a product with a fixed operand, which for many steps at once is one large product."""
        changing = [value for value in node.inputs if value in self.changing]
        return isinstance(node.operator, Product) and len(changing) < 2 and all(map(is_reused, changing))

    @cached_property
    def _largest_small(self) -> int:
        products = [node for node in self.block.nodes if self.uses_weights(node)]
        vectors = [*self.xs, *self.ys, *[value for node in products for value in (*node.inputs, *node.outputs)]]
        sizes = [recorded(unviewed(value)[0].size) for value in vectors if value in self.changing]
        return max(_ALWAYS_SMALL, _SMALL_MULTIPLE * max(sizes, default=0))

    def is_small(self, value: Value) -> bool:
        """Whether keeping it for every step costs about as much as the step's inputs and outputs do."""
        return bool(recorded(unviewed(value)[0].size) <= self._largest_small)
