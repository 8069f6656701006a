"""A block that holds one row skips that row's padding by a branch, where others select between whole states."""

from __future__ import annotations

from collections.abc import Sequence

import tilestep.language as ts
from tilestep.graph.arithmetic import Map
from tilestep.graph.array import asarray
from tilestep.graph.blocks import Replay, bound, reapplied, traced
from tilestep.graph.functions import broadcast_to
from tilestep.graph.nodes import Block, Node, Value, unbroadcast
from tilestep.graph.scan.body import Body
from tilestep.graph.views import Reshape, View
from tilestep.ops.scan import Condition, Inlined
from tilestep.runtime.program import Buffer
from tilestep.runtime.sizes import is_symbol, recorded

_SMALLEST_STATE = 256  # elements


def branches(program: Inlined, body: Body, xs: Sequence[Buffer]) -> list[tuple[Block, Condition | None]]:
    """The step, or the step for each value of a flag among one step's xs, if one of those leaves little to do."""
    if program.threads == 1 and not body.stops and recorded(sum(x.size for x in body.carry)) >= _SMALLEST_STATE:
        pairs = zip(body.xs, xs, strict=True)
        flags = {value: x for value, x in pairs if x.dtype == ts.bool_ and not is_symbol(x.size) and x.size == 1}
        for flag in flags.values():
            same = [value for value, x in flags.items() if program.is_same(x, flag)]
            sides = [_given(body.block, same, holds) for holds in (False, True)]
            if 4 * min(map(_work, sides)) <= _work(body.block):
                return [(side, Condition(flag.transpose(), bool(holds))) for holds, side in enumerate(sides)]
    return [(body.block, None)]


def _work(block: Block) -> int:
    working = [node for node in block.nodes if not isinstance(node.operator, View | Reshape)]
    return sum(recorded(value.size) for node in working for value in node.inputs[-1:])


def _given(block: Block, flags: Sequence[Value], holds: bool) -> Block:
    known = {flag: broadcast_to(asarray(holds), flag.shape).value for flag in flags}
    return traced(lambda *xs: Replay(block, bound(block, xs) | known, _selected).results, block.arguments)[0]


def _selected(node: Node, inputs: list[Value]) -> Sequence[Value]:
    flags = inputs[0].constant if node.operator == Map(ts.where) else None
    if flags is not None and unbroadcast(flags).size == 1:
        return [inputs[1 if flags.flat[0] else 2]]
    return reapplied(node, inputs)
