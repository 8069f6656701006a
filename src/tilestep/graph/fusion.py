"""Divides a block's nodes into groups, each of which becomes one kernel.

A group grows from its root towards its inputs. A node joins it if nothing outside needs the node's value, and computing
it in place repeats no work. Views never stand in the way: they only change the index with which a value is read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from tilestep.graph.arithmetic import Gather, Iota, Map, Product, Reduce
from tilestep.graph.index_map import IndexMap, Step
from tilestep.graph.nodes import Block, Node, Value, is_concrete
from tilestep.graph.views import View, unviewed
from tilestep.ir.symbols import Symbol, recorded
from tilestep.ir.types import Shape

FUSED = (Map, Reduce, Product, Gather, Iota)
_MOST_TERMS = 48
_MOST_READS = 8  # of one value, each with its own index
_NEAR = 3  # elementwise operations after a reduction, such as exp(x - max), that are cheaper to repeat than to store


@dataclass(eq=False)
class Group:
    root: Node
    box: IndexMap  # the part of the root that anything reads
    sizes: list[int]  # of its loop axes: the root's, and then those that are reduced
    rows: frozenset[int] | None = None  # see `Statement`
    members: set[Node] = field(default_factory=set)
    operands: dict[tuple[Node, Hashable], list[IndexMap]] = field(default_factory=dict)  # by member and its index
    kinds: set[type] = field(default_factory=set)


@dataclass
class _Read:
    group: Group
    index: IndexMap  # from the group's loop axes
    loops: frozenset[int]  # that are open there


def index_key(index: IndexMap) -> Hashable:
    def plain(number: int) -> Hashable:
        return ("symbol", number.slot) if isinstance(number, Symbol) else number

    return *map(plain, index.start), *[(axis, s.axis, plain(s.length)) for axis, s in enumerate(index.steps) if s]


def source_of(value: Value, index: IndexMap) -> tuple[Value, IndexMap]:
    """What reading `value` with this index reads."""
    operator = value.operator
    return (value.inputs[0], index.after(operator.index)) if isinstance(operator, View) else (value, index)


def groups_of(block: Block) -> dict[Node, Group]:
    """By their roots."""
    stored: dict[Value, list[IndexMap]] = defaultdict(list)  # with the views that are read from memory

    def store(values: Iterable[Value]) -> None:
        for source, index in map(unviewed, values):
            stored[source].append(index)

    store(block.results)
    reads: dict[Value, dict[Hashable, _Read]] = defaultdict(dict)
    distances = _distances_from_reductions(block)
    groups = {}
    for node in reversed(block.nodes):
        if isinstance(node.operator, View):
            continue
        if not isinstance(node.operator, FUSED):
            store(node.inputs)
            continue
        (value,) = node.outputs
        own = list(reads.pop(value, {}).values())
        if isinstance(node.operator, Iota) and value not in stored:
            for read in own:
                read.group.members.add(node)
            continue
        if value in stored or not _joins(node, own, distances.get(value, _NEAR + 1)):
            index = _box_around([*stored[value], *[read.index for read in own]], value.shape)
            group = groups[node] = Group(node, index, list(index.shape))
            own = [_Read(group, index, index.axes)]
        for read in own:
            for position, (operand, inner) in enumerate(zip(node.inputs, _enter(node, read), strict=True)):
                source, index = source_of(operand, inner.index)
                if isinstance(node.operator, Product) or (isinstance(node.operator, Gather) and not position):
                    store([operand])
                else:
                    reads[source].setdefault((read.group, index_key(index)), replace(inner, index=index))
    return groups


def _box_around(indices: list[IndexMap], shape: Shape) -> IndexMap:
    """The least box that holds these views. It has all of any axis along which a symbol decides what is read."""
    start, sizes = [0] * len(shape), list(shape)
    for axis, size in enumerate(shape):
        ends = [end for index in indices for end in index.ends(axis)]
        if is_concrete([size, *ends]) and size > 0:
            start[axis], sizes[axis] = min(ends), max(ends) + 1 - min(ends)
    return IndexMap.box(start, sizes)


def _distances_from_reductions(block: Block) -> dict[Value, int]:
    """0 for a reduction and the statistics made from it, 1 for what they are broadcast to, and so on."""
    distances: dict[Value, int] = {}
    for node in block.nodes:
        if isinstance(node.operator, Reduce):
            distances[node.outputs[0]] = 0
        elif isinstance(node.operator, Map):
            size, sources = recorded(node.outputs[0].size), [unviewed(value)[0] for value in node.inputs]
            steps = [distances[x] + (distances[x] > 0 or recorded(x.size) < size) for x in sources if x in distances]
            if steps:
                distances[node.outputs[0]] = min(steps)
    return distances


def _joins(node: Node, reads: list[_Read], distance: int) -> bool:
    group, size, kind = reads[0].group, recorded(node.outputs[0].size), type(node.operator)
    if any(read.group is not group for read in reads) or len(reads) > _MOST_READS:
        return False
    if len(group.operands) + len(reads) > _MOST_TERMS:
        return False
    if kind is Product:
        is_whole = len(reads) == 1 and reads[0].index.inverse(node.outputs[0].shape)
        return bool(is_whole) and group.kinds == {Map} and group.rows is None
    if Product in group.kinds and kind is not Map:
        return False
    if sum(recorded(read.index.size) for read in reads) > size and not (kind is Map and 0 < distance <= _NEAR):
        return False
    rows = group.rows
    for read in reads:
        if read.index.axes != read.loops:  # it is broadcast, so it must be computed outside the loops that repeat it
            is_row = max(read.index.axes, default=-1) < len(group.root.outputs[0].shape)
            if distance or Product in group.kinds or not is_row or rows not in (None, read.index.axes):
                return False
            rows = read.index.axes
    group.rows = rows
    return True


def _enter(node: Node, read: _Read) -> list[_Read]:
    """Makes the node a member, and gives the read of each of its inputs."""
    group, index, operator = read.group, read.index, node.operator
    loops = index.axes
    if isinstance(operator, Reduce | Product):
        shape, first = node.inputs[0].shape, len(group.sizes)
        group.sizes += shape[-operator.count :]
        unused = (None,) * (first - len(index.steps))
        steps = [Step(axis) for axis in range(len(shape) - operator.count, len(shape))]
        index = IndexMap(tuple(group.sizes), (*index.steps, *unused, *steps), (*index.start, *[0] * operator.count))
        loops = index.axes
    indices = [index] * len(node.inputs)
    if isinstance(operator, Gather):
        rank, count = len(node.inputs[1].shape), len(node.inputs) - 1
        leading = [step if step and step.axis < rank else None for step in index.steps]
        trailing = [
            Step(step.axis - rank + count, step.length) if step and step.axis >= rank else None for step in index.steps
        ]
        indices = [IndexMap(index.shape, tuple(leading), index.start[:rank])] * len(node.inputs)
        indices[0] = IndexMap(index.shape, tuple(trailing), (*[0] * count, *index.start[rank:]))
    group.members.add(node)
    group.kinds.add(type(operator))
    group.operands[node, index_key(read.index)] = indices
    return [_Read(group, each, loops) for each in indices]
