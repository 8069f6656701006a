"""Branches and loops that are decided at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilestep.graph.array import Array, asarray
from tilestep.graph.nodes import Block, Operator, Unsupported, Value, apply, new_scope, types_of
from tilestep.ir.types import TileType, bool_, int64


@dataclass(frozen=True)
class Cond(Operator):
    """Its inputs are the condition, and then what its blocks capture."""

    blocks: tuple[Block, Block]

    def types(self, *inputs: Value) -> Sequence[TileType]:
        return types_of(self.blocks[0].results)


@dataclass(frozen=True)
class Loop(Operator):
    """Its inputs are the most passes, whether to begin, the first carry, and then what its body captures.

    The body takes the pass's number and the carry. It gives whether to go on, the next carry, and what to stack.
    The outputs are the number of passes made, the last carry, and the stacks.
    """

    body: Block
    rows: int  # of each stack

    @property
    def carried(self) -> int:
        return len(self.body.arguments) - 1

    def folds(self) -> bool:
        return False

    def types(self, *inputs: Value) -> Sequence[TileType]:
        stacks = [TileType(y.dtype, (self.rows, *y.shape)) for y in self.body.results[1 + self.carried :]]
        return [TileType(int64), *types_of(self.body.arguments[1:]), *stacks]


def _flag(condition: Any) -> Value:
    return asarray(condition, bool_).reshape(()).value


def _require_alike(these: Sequence[Value], those: Sequence[Value], what: str) -> None:
    if types_of(these) != types_of(those):
        first, second = (", ".join(map(str, types_of(values))) for values in (these, those))
        raise Unsupported(f"{what} must have the same types and shapes, not ({first}) and ({second})")


def cond(condition: Any, then: Callable[[], Sequence[Array]], otherwise: Callable[[], Sequence[Array]]) -> list[Array]:
    """The results of one of two functions. If the condition is a constant, the other is never called."""
    flag = _flag(condition)
    if flag.constant is not None:
        return list(then() if flag.constant else otherwise())
    blocks = []
    for branch in (then, otherwise):
        with new_scope() as scope:
            blocks.append(Block.of(scope, [], [asarray(x).value for x in branch()]))
    _require_alike(blocks[0].results, blocks[1].results, "the two sides of a branch that is decided at run time")
    return list(map(Array, apply(Cond((blocks[0], blocks[1])), flag, *blocks[0].captured, *blocks[1].captured)))


class Looped(NamedTuple):
    carry: list[Array]
    stacks: list[Array]  # each with a row for every pass that might be made; those of passes that were not are zeros
    passes: Array


Body = Callable[[Array, list[Array]], tuple[Any, Sequence[Array], Sequence[Array]]]


def loop(body: Body, carry: Sequence[Array], count: Any = None, begin: Any = True) -> Looped:
    """`go_on, carry, ys = body(i, carry)` for i from 0, while `go_on` (at first, `begin`) and `i < count`.

    Stacking ys needs a `count` that is known at plan time. What does not depend on i or the carry is computed once,
    before the loop, even if no pass follows.
    """
    first = [asarray(x).value for x in carry]
    with new_scope(repeats=True) as scope:
        number, *arguments = [Value(dtype, shape, scope=scope) for dtype, shape in (TileType(int64), *types_of(first))]
        go_on, following, ys = body(Array(number), list(map(Array, arguments)))
        results = [_flag(go_on), *[asarray(x).value for x in (*following, *ys)]]
        _require_alike(first, results[1 : 1 + len(following)], "a loop's carry before and after a pass")
        block = Block.of(scope, [number, *arguments], results)
    most = asarray((1 << 63) - 1 if count is None else count, int64).reshape(())
    if ys and (count is None or most.constant is None):
        raise Unsupported("a loop that stacks its results needs a limit on its passes that is known at plan time")
    operator = Loop(block, max(0, most.tolist()) if ys else 0)
    passes, *outputs = map(Array, apply(operator, most.value, _flag(begin), *first, *block.captured))
    return Looped(outputs[: len(first)], outputs[len(first) :], passes)
