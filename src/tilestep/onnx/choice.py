"""Which of a model's recurrent nodes are taken, and why."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from onnx import TensorProto

from tilestep.onnx.costs import crossing, is_outnumbered, saving
from tilestep.onnx.graph import Node, Scope, analyse
from tilestep.onnx.layers import Recurrent
from tilestep.onnx.operators import OPERATORS, Recurrence, Unsupported
from tilestep.onnx.region import Region
from tilestep.onnx.route import Route
from tilestep.onnx.stage import Host, Stage

RECURRENT = (*OPERATORS, "DynamicQuantizeLSTM", "AttnLSTM")
_LAST_NUMPY_TYPE = TensorProto.COMPLEX128


class NodeReport(NamedTuple):
    name: str  # of the node, or of its first output if it has none
    op_type: str
    taken: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.op_type} {self.name}: {'taken' if self.taken else 'left'}: {self.reason}"


class Choice:
    """`route` is None if nothing is taken. If `weighed`, it pays only on calls that are large enough."""

    def __init__(self, host: Host, take_all: bool, obstacle: str | None, overridden: Collection[str] = ()) -> None:
        self.host, self.scope = host, analyse(host.model, overridden)
        self._taken: dict[Node, Recurrence] = {}
        self._left: dict[Node, str] = {}
        found = [entry for entry in self.scope.walk() if entry[0].proto.op_type in RECURRENT]
        for node, scope, around in found:
            try:
                recurrence = _read(node, scope, around)
                if not (take_all or recurrence.only_here):
                    _refuse_if_outnumbered(recurrence, scope, host.threads)
                self._taken[node] = recurrence
            except Unsupported as reason:
                self._left[node] = str(reason)
        self.forced = take_all or any(recurrence.only_here for recurrence in self._taken.values())
        if obstacle and not self.forced:
            self._leave(list(self._taken), obstacle)
        self.route = self._settle(take_all)
        steps = list(self.route.leaves()) if self.route else []
        self.weighed = not self.forced and any(isinstance(step, Stage) for step in steps)
        company = {node: len(nodes) for step in steps for nodes in [_recurrent_nodes(step)] for node in nodes}
        self._leave([node for node in self._taken if node not in company], "no output of the model depends on it")
        self.report = [
            NodeReport(node.name, node.proto.op_type, node in company, self._reason(node, company.get(node, 0)))
            for node, _, _ in found
        ]

    def _leave(self, nodes: list[Node], reason: str) -> None:
        for node in nodes:
            del self._taken[node]
            self._left[node] = reason

    def _settle(self, take_all: bool) -> Route | None:
        """Divides the graph, leaves what turns out not to be worth it, and starts again."""
        while self._taken:
            route, before = Route(self.host, self.scope, self._taken), len(self._taken)
            steps = list(route.leaves())
            stages = [step for step in steps if isinstance(step, Stage)]
            if awkward := [name for s in stages for name in s.inputs + s.outputs if not _can_cross(s.scope, name)]:
                self._leave(list(self._taken), f"ONNX Runtime cannot hand over {awkward[0]!r}, for its type")
            elif stages and not take_all:
                cost = crossing(2, 0, self.host.threads)
                for step in steps:
                    nodes = _recurrent_nodes(step)
                    savings = [self._fixed_saving(self._taken[node], step.scope) for node in nodes]
                    if nodes and sum(savings) < cost:
                        self._leave(nodes, unprofitable(sum(savings), cost))
            if len(self._taken) == before:
                return route
        return None

    def _fixed_saving(self, recurrence: Recurrence, scope: Scope) -> float:
        """Infinite if there is no choice, or if it depends on the call."""
        shape = scope.shape(recurrence.inputs["X"]) or []
        sizes = [size for size in shape if size is not None]
        if recurrence.only_here or not recurrence.hidden or not len(shape) == len(sizes) == 3:
            return float("inf")
        steps, batch, inputs = sizes
        gates = recurrence.cells[0].gates
        return saving(gates, recurrence.directions, steps, batch, inputs, recurrence.hidden, self.host.threads)

    def _reason(self, node: Node, company: int) -> str:
        if not company:
            return self._left[node]
        recurrence, precision = self._taken[node], self.host.precision
        parts = (
            [f"ONNX Runtime does not run it as specified, for {recurrence.only_here}"] if recurrence.only_here else []
        )
        if recurrence.frozen:
            parts.append("its constant weights are packed once" + (f", as {precision}" if precision else ""))
        else:
            parts.append("its weights are read on every call" + (", at full precision" if precision else ""))
        if self.weighed:
            parts.append("calls too small to repay crossing over stay on ONNX Runtime")
        if company > 1:
            parts.append(f"it shares one call with {company - 1} other recurrent node(s)")
        return "; ".join(parts)


def unprofitable(saved: float, spent: float) -> str:
    return f"crossing over would cost about {spent * 1e6:,.0f} us and save about {saved * 1e6:,.0f} us"


def _read(node: Node, scope: Scope, around: tuple[Node, ...]) -> Recurrence:
    if node.op not in OPERATORS:
        raise Unsupported(f"{node.op} is not a standard ONNX operator")
    if loop := next((outer for outer in around if outer.op != "If"), None):
        raise Unsupported(f"it is inside the {loop.op} node {loop.name}")
    return Recurrence(node, scope)


def _refuse_if_outnumbered(recurrence: Recurrence, scope: Scope, threads: int) -> None:
    """Sizes that are not fixed count as the worst: many steps, of one sequence."""
    shape = scope.shape(recurrence.inputs["X"]) or []
    steps, batch, *_ = [*shape, None, None]
    cell, sequences = recurrence.cells[0], (batch or 1) * recurrence.directions
    if cell.hidden_gates < cell.gates and is_outnumbered(sequences, steps == 1, recurrence.hidden or 0, threads):
        raise Unsupported("without linear_before_reset, ONNX Runtime can put more threads on one sequence")


def _recurrent_nodes(step: Stage | Region) -> list[Node]:
    parts = step.parts if isinstance(step, Region) else ()
    return [part.recurrence.node for part in parts if isinstance(part, Recurrent)]


def _can_cross(scope: Scope, name: str) -> bool:
    """Between sessions, a value is a NumPy array or a list of them."""
    is_own = name in scope.inputs or name in scope.outputs
    kind = scope.types[name].WhichOneof("value") if name in scope.types else "tensor_type"
    return is_own or (kind in ("tensor_type", "sequence_type") and scope.element_type(name) <= _LAST_NUMPY_TYPE)
