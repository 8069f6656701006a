"""Divides a graph into steps: stages on ONNX Runtime, regions on tilestep, and the branches that hold regions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import helper

from tilestep.onnx.costs import Ledger
from tilestep.onnx.graph import Node, Scope
from tilestep.onnx.layers import Recurrent
from tilestep.onnx.moves import find_moves
from tilestep.onnx.operators import Recurrence
from tilestep.onnx.region import Region
from tilestep.onnx.stage import Host, Stage
from tilestep.onnx.values import Values

# Steps take turns in this order, and a node joins the earliest step of its kind that follows what it reads.
_STAGE, _REGION, _BRANCH = _KINDS = range(3)


class Route:
    def __init__(self, host: Host, scope: Scope, taken: Mapping[Node, Recurrence]) -> None:
        self.outputs, nodes = list(scope.outputs), list(scope.nodes)
        made = {name for node in nodes for name in node.outputs} - scope.constants
        for index, name in enumerate(self.outputs):
            if name not in made:  # an input or a constant, of which the caller gets a copy
                self.outputs[index] = f"tilestep.output.{index}.{name}"
                nodes.append(Node(helper.make_node("Identity", [name], [self.outputs[index]])))
        self.steps = _Division(host, scope, nodes, taken).steps(self.outputs)
        last_use = {name: step for step in self.steps for name in step.inputs if name not in self.outputs}
        self._schedule = [(step.run, [n for n in step.inputs if last_use.get(n) is step]) for step in self.steps[:-1]]
        self._schedule += [(step.run, []) for step in self.steps[-1:]]

    def run(self, values: Values, run_options: Any, ledger: Ledger | None) -> list[Any]:
        for run, finished in self._schedule:
            run(values, run_options, ledger)
            for name in finished:
                del values[name]
        return [values[name] for name in self.outputs]

    def leaves(self) -> Iterator[Stage | Region]:
        for step in self.steps:
            if isinstance(step, Branch):
                for route in step.routes.values():
                    yield from route.leaves()
            else:
                yield step


class Branch:
    """An `If` with recurrent nodes inside."""

    def __init__(self, host: Host, scope: Scope, node: Node, taken: Mapping[Node, Recurrence]) -> None:
        self.host, self.scope, self.condition, self.outputs = host, scope, node.inputs[0], list(node.proto.output)
        self.inputs = [name for name in node.reads if name not in scope.constants]
        self.routes = {key == "then_branch": Route(host, inner, taken) for key, inner in node.scopes.items()}
        self._fixed = host.evaluate(scope, [self.condition] if self.condition in scope.constants else [])

    def run(self, values: Values, run_options: Any, ledger: Ledger | None) -> None:
        route = self.routes[bool(np.asarray((self._fixed or values)[self.condition]).item())]
        values.update(zip(self.outputs, route.run(dict(values), run_options, ledger), strict=True))


class _Division:
    def __init__(self, host: Host, scope: Scope, nodes: list[Node], taken: Mapping[Node, Recurrence]) -> None:
        self.host, self.scope, self.taken = host, scope, taken
        self.moves, known = find_moves(scope)
        self.kinds: dict[Node, int] = {}
        self.turns: dict[int, list[Node]] = defaultdict(list)
        ready: dict[str, int] = {}
        ours: set[str] = set()
        for node in nodes:
            if scope.is_constant(node):
                continue
            # A move of our results stays with us. Moves that lead to our nodes are copied into their region.
            if node in taken or (
                node in self.moves and set() < set(node.reads) - known <= ours and not known.issuperset(node.outputs)
            ):
                kind, reads = _REGION, self._lead_in(node.reads)[1]
                ours.update(node.outputs)
            else:
                holds_ours = any(inner in taken for s in node.scopes.values() for inner, _, _ in s.walk())
                kind, reads = _BRANCH if holds_ours else _STAGE, node.reads
            earliest = max((ready.get(name, 0) for name in reads), default=0)
            turn = earliest + (kind - earliest) % len(_KINDS)
            self.kinds[node] = kind
            self.turns[turn].append(node)
            ready.update(dict.fromkeys(node.outputs, turn))

    def _lead_in(self, names: list[str]) -> tuple[list[Node], list[str]]:
        return self.scope.closure(names, lambda node: node in self.moves and self.kinds[node] == _STAGE)

    def steps(self, results: list[str]) -> list[Stage | Region | Branch]:
        """Built from the last to the first, leaving out what nothing needs."""
        steps: list[Stage | Region | Branch] = []
        needed = set(results)
        for turn in sorted(self.turns, reverse=True):
            if turn % len(_KINDS) == _BRANCH:
                for node in reversed(self.turns[turn]):
                    if not needed.isdisjoint(node.outputs):
                        steps.append(Branch(self.host, self.scope, node, self.taken))
                        needed.update(steps[-1].inputs)
            elif outputs := [name for node in self.turns[turn] for name in node.outputs if name in needed]:
                build = self._region if turn % len(_KINDS) == _REGION else self._stage
                steps.append(build(self.turns[turn], outputs))
                needed.update(steps[-1].inputs)
        return steps[::-1]

    def _region(self, nodes: list[Node], outputs: list[str]) -> Region:
        own = set(nodes)
        used, sources = self.scope.closure(
            outputs, lambda node: node in own or (node in self.moves and self.kinds[node] == _STAGE)
        )
        parts = [Recurrent(self.taken[n], self.host.precision) if n in self.taken else self.moves[n] for n in used]
        return Region(self.host, self.scope, parts, sources, outputs)

    def _stage(self, nodes: list[Node], outputs: list[str]) -> Stage:
        used, needed = [], set(outputs)
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                used.append(node)
                needed.update(node.reads)
        inputs = needed - self.scope.constants - {name for node in used for name in node.outputs}
        return Stage(self.host, self.scope, used[::-1], sorted(inputs), outputs)
