"""Blocks as functions: traced once, and then applied to other arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilestep.graph import views
from tilestep.graph.array import Array, asarray
from tilestep.graph.nodes import Block, Node, Value, apply, label, new_scope

Function = Callable[..., Sequence[Any]]
Rewrite = Callable[[Node, list[Value]], Sequence[Value]]


def traced(function: Function, like: Sequence[Any]) -> tuple[Block, list[Array]]:
    """A block that captures nothing, and the arrays that `function` closed over, which are its last arguments.

    Its first arguments have the types and shapes of `like`. Whatever depends on none of them is computed outside.
    """
    open_block = _block_of(function, like, repeats=True)
    sources = list(dict.fromkeys(views.unviewed(value)[0] for value in open_block.captured))
    outside = [value for value in sources if value.constant is None]

    def closed(*arguments: Array) -> list[Array]:
        known = dict(zip([*open_block.arguments, *outside], [x.value for x in arguments], strict=True))
        for value in open_block.captured:
            source, index = views.unviewed(value)
            known[value] = views.view(known.get(source, source), index)
        return Replay(open_block, known).results

    return _block_of(closed, [*like, *outside], repeats=False), list(map(Array, outside))


def _block_of(function: Function, like: Sequence[Any], repeats: bool) -> Block:
    with new_scope(repeats) as scope:
        arguments = [Value(each.dtype, tuple(each.shape), scope=scope) for each in like]
        return Block.of(scope, arguments, [asarray(x).value for x in function(*map(Array, arguments))])


def reapplied(node: Node, inputs: list[Value]) -> Sequence[Value]:
    """The node's operator on other inputs. Views combine with those that they now stand on."""
    match node.operator:
        case views.View(index):
            return [views.view(inputs[0], index)]
        case views.Reshape(shape):
            return [views.reshape(inputs[0], shape)]
        case views.Assemble(shape, starts):
            return [views.assemble(shape, list(map(views.Piece, starts, inputs)))]
    return apply(node.operator, *inputs)


class Replay:
    """A block's nodes, made again in the present scope. `known` stands in for its arguments, and for any others."""

    def __init__(self, block: Block, known: Mapping[Value, Value], rewrite: Rewrite = reapplied) -> None:
        self.known = dict(known)
        for node in block.nodes:
            if not all(value in self.known for value in node.outputs):
                with label(node.label):
                    outputs = rewrite(node, [self.known.get(value, value) for value in node.inputs])
                for old, new in zip(node.outputs, outputs, strict=True):
                    self.known.setdefault(old, new)
        self.results = [self[value] for value in block.results]

    def __getitem__(self, value: Value) -> Array:
        return Array(self.known.get(value, value))


def bound(block: Block, arguments: Sequence[Array]) -> dict[Value, Value]:
    return dict(zip(block.arguments, [x.value for x in arguments], strict=True))


def depending_on(block: Block, sources: Iterable[Value]) -> set[Value]:
    """The sources, and all that the block computes from them."""
    found = set(sources)
    for node in block.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def needed_for(block: Block, results: Iterable[Value]) -> set[Value]:
    """The results, and all that the block computes them from."""
    found = set(results)
    for node in reversed(block.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def readers_in(block: Block) -> dict[Value, list[Node | None]]:
    """The nodes that read each value, whether or not through a view. None stands for a result."""
    readers: dict[Value, list[Node | None]] = defaultdict(list)
    for node in block.nodes:
        if not isinstance(node.operator, views.View):
            for value in dict.fromkeys(views.unviewed(value)[0] for value in node.inputs):
                readers[value].append(node)
    for value in block.results:
        readers[views.unviewed(value)[0]].append(None)
    return readers
