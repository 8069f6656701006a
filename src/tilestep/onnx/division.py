"""Divides a model that has operators which tilestep lacks: into regions for tilestep, and the parts between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tilestep.onnx.importer import refusal
from tilestep.onnx.model import RECURRENT, Graph, Node

_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")


class Part(NamedTuple):
    is_region: bool  # tilestep runs it
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]


def divide(graph: Graph, narrowly: bool = False) -> list[Part]:
    """The parts in the order in which they run. Each region has a recurrent node, and all else that it can hold.

    Divided `narrowly`, it holds nothing whose shape could depend on the data.
    """
    covered = {node for node in graph.live_nodes if not refusal(node) and not _uses_sequences(node)}
    shared = _shared_nodes(graph, covered)
    if narrowly:
        known = {*graph.stored, *_made_by(shared)}
        moves = {node for node in covered if node.op_type in _REARRANGING and known.issuperset(node.inputs[1:])}
        covered = moves | {node for node in covered if node.op_type in RECURRENT}
    # A node runs at the first stage that follows what it reads. Odd stages are tilestep's.
    stages: dict[int, list[Node]] = defaultdict(list)
    ready: dict[str, int] = {}
    for node in graph.live_nodes:
        stage = max((ready.get(name, 0) for name in node.reads), default=0)
        if node not in shared:
            stage += stage % 2 != (node in covered)
            stages[stage].append(node)
        ready.update(dict.fromkeys(node.outputs, stage))

    groups: list[tuple[bool, list[Node]]] = []
    for stage, nodes in sorted(stages.items()):
        is_region = stage % 2 == 1 and any(node.holds_recurrence for node in nodes)
        if groups and not is_region and not groups[-1][0]:
            groups[-1][1].extend(nodes)
        else:
            groups.append((is_region, nodes))
    return _connected(graph, groups, shared)


def _uses_sequences(node: Node) -> bool:
    """Only tensors pass in and out of a region."""
    return "Sequence" in node.op_type and node.op_type != "ReverseSequence"


def _shared_nodes(graph: Graph, covered: set[Node]) -> set[Node]:
    """Those that depend only on weights and shapes. Each part that needs one has a copy, which folds away."""
    nodes, known = set(), set(graph.stored)
    for node in graph.live_nodes:
        folds = node.op_type in ("Shape", "Size") or known.issuperset(node.reads)
        if folds and node in covered and not node.holds_recurrence:
            nodes.add(node)
            known.update(node.outputs)
    return nodes


def _connected(graph: Graph, groups: list[tuple[bool, list[Node]]], shared: set[Node]) -> list[Part]:
    """From the last part to the first, as each one's outputs are what the later ones read."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    needed = set(graph.outputs)
    leftover = [name for name in graph.outputs if name not in graph.makers or graph.makers[name] in shared]
    parts = []
    for is_region, own in reversed(groups):
        outputs = [name for name in _made_by(own) if name in needed] + leftover
        reads = [name for node in own for name in node.reads] + leftover
        nodes = sorted({*own, *graph.ancestors(reads, shared.__contains__)}, key=position.__getitem__)
        made = set(_made_by(nodes))
        read = dict.fromkeys([*(name for node in nodes for name in node.reads), *leftover])
        inputs = [name for name in read if name not in made and name not in graph.stored]
        parts.append(Part(is_region, nodes, inputs, outputs))
        needed.update(inputs)
        leftover = []
    return parts[::-1]


def _made_by(nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.outputs if name]
