"""From blocks of nodes to the launches of a program. Kernels and layouts are chosen first, and buffers afterwards."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilestep.graph.control import Cond, Loop
from tilestep.graph.fusion import FUSED, Group, groups_of
from tilestep.graph.index_map import IndexMap, regrouped
from tilestep.graph.nodes import Block, Node, Value, pinned
from tilestep.graph.statements import Draft
from tilestep.graph.storage import Region, Storage
from tilestep.graph.views import Assemble, Reshape, View, unviewed
from tilestep.ir.types import DType, Shape, bool_, int64
from tilestep.ops import dense
from tilestep.runtime.program import Program
from tilestep.runtime.sizes import recorded

_MOST_SYMBOLS = 16  # in a constant that is needed at run time; those of a larger one are fixed at their values


class Lowering:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.regions: dict[Value, Region] = {}
        self._actions: list[Callable[[], None]] = []
        self._own: set[Storage] = set()  # made by the block that is being lowered
        self._label: str | None = None

    def add_block(self, block: Block, targets: Sequence[Region]) -> None:
        """The regions of the block's arguments are known. Its results go to the targets."""
        self.lower(block)
        for value, target in zip(block.results, targets, strict=True):
            self.deliver(value, target)

    def later(self, action: Callable[[], None]) -> None:
        """For launches, which are added once every layout is settled."""
        self._actions.append(action)

    def finish(self) -> None:
        for action in self._actions:
            action()

    def lower(self, block: Block) -> None:
        groups = groups_of(block)
        for node in block.nodes:
            self._label = node.label or None
            if node in groups:
                self._fused(groups[node])
            elif isinstance(node.operator, Reshape):
                self.regions[node.outputs[0]] = self.reshaped(self.region(node.inputs[0]), node.operator.shape)
            elif isinstance(node.operator, Assemble):
                self._assemble(node, node.operator)
            elif isinstance(node.operator, Cond):
                self._cond(node, node.operator)
            elif isinstance(node.operator, Loop):
                self._loop(node, node.operator)
            elif not isinstance(node.operator, (View, *FUSED)):
                self._opaque(node)

    def region(self, value: Value) -> Region:
        if value in self.regions:
            return self.regions[value]
        if isinstance(view := value.operator, View):
            return self.region(value.inputs[0]).viewed(view.index)
        array = value.constant
        assert array is not None
        if array.dtype != object or array.size > _MOST_SYMBOLS:
            return self.regions.setdefault(value, Storage.of(self.program.constant(pinned(value))).whole)
        region = self.temporary(value.dtype, value.shape)
        for position in np.ndindex(array.shape):
            with self.storing(region.viewed(IndexMap((), (), position))) as draft:
                draft.number(array.item(position), value.dtype)
        return region

    def temporary(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Region:
        storage = Storage(dtype, shape, range(len(shape)) if order is None else order)
        self._own.add(storage)
        return storage.whole

    def new(self, value: Value, order: Sequence[int] | None = None) -> Region:
        self.regions[value] = self.temporary(value.dtype, value.shape, order)
        return self.regions[value]

    def _store(self, draft: Draft, target: Region) -> None:
        label = self._label
        self.later(lambda: draft.add_to_program(target, label))

    @contextmanager
    def storing(self, target: Region) -> Iterator[Draft]:
        draft = Draft(self.program, self.region)
        yield draft
        self._store(draft, target)

    def copy(self, source: Region, target: Region) -> Region:
        with self.storing(target) as draft:
            draft.load(source)
        return target

    def deliver(self, value: Value, target: Region, may_move: bool = True) -> None:
        """Has the value computed where it is wanted, or else copies it there."""
        if may_move and unviewed(value)[0].constant is None:
            region = self.region(value)
            if region.storage.root in self._own and region.move_into(target):
                return
        with self.storing(target) as draft:
            draft.read(value, IndexMap.identity(value.shape))

    def _fused(self, group: Group) -> None:
        (value,), draft = group.root.outputs, Draft(self.program, self.region, group)
        draft.read(value, group.box)
        labels = [node.label for node in sorted(group.members, key=lambda node: node.number) if node.label]
        self._label = ", ".join(dict.fromkeys(labels)) or None
        self._store(draft, self.new(value, draft.order(len(value.shape))).viewed(group.box))

    def reshaped(self, source: Region, shape: Shape) -> Region:
        if region := source.reshaped(shape):
            return region
        # The axes that merge come together, and otherwise the layout changes as little as it can.
        order, groups = source.order(len(source.shape)), [axes for axes, _ in regrouped(source.shape, shape)]
        long = [axis for axes in sorted(groups, key=lambda axes: max(map(order.index, axes))) for axis in axes]
        order = [axis for axis in order if axis not in long] + long
        if not source.rearrange(order):
            source = self.copy(source, self.temporary(source.storage.dtype, source.shape, order))
        region = source.reshaped(shape)
        assert region
        return region

    def _assemble(self, node: Node, assembly: Assemble) -> None:
        computed = [value for value in node.inputs if unviewed(value)[0].constant is None]
        largest = max(computed, key=lambda value: recorded(value.size), default=None)
        whole = self.new(node.outputs[0], self.region(largest).order(len(assembly.shape)) if largest else None)
        for start, value in zip(assembly.starts, node.inputs, strict=True):
            self.deliver(value, whole.viewed(IndexMap.box(start, value.shape)))

    def _opaque(self, node: Node) -> None:
        inputs, program = [self.region(value) for value in node.inputs], self.program
        outputs = [self.new(value) for value in node.outputs]
        for region in outputs:
            region.storage.keeps_last_axis = True

        def add() -> None:
            first = len(program.launches)
            node.operator.add_to(program, *[[region.placed(program) for region in each] for each in (inputs, outputs)])
            program.launches[first:] = [
                launch._replace(label=node.label or None) for launch in program.launches[first:]
            ]

        self.later(add)

    @contextmanager
    def _inside(self, construct: Callable[..., Any], *flags: Region, results: Sequence[Region] = ()) -> Iterator[None]:
        """What is lowered inside goes under one of the program's branches or loops."""
        around, actions = (self._actions, self._own), list[Callable[[], None]]()
        self._actions, self._own = actions, set()
        yield
        self._actions, self._own = around

        def add() -> None:
            for region in results:  # a temporary that is made inside a loop lasts for one pass
                region.placed(self.program)
            with construct(*[flag.placed(self.program) for flag in flags]):
                for action in actions:
                    action()

        self.later(add)

    def _cond(self, node: Node, cond: Cond) -> None:
        flag, results = self.region(node.inputs[0]), [self.new(value) for value in node.outputs]
        with self._inside(self.program.when, flag):
            self.add_block(cond.blocks[0], results)
        with self._inside(self.program.otherwise):
            self.add_block(cond.blocks[1], results)

    def _loop(self, node: Node, loop: Loop) -> None:
        (most, begin, *first), body, count = node.inputs, loop.body, loop.carried
        number, *results = [self.new(value) for value in node.outputs]
        carry, stacks, flag = results[:count], results[count:], self.temporary(bool_, ())
        go_on, following, ys = body.results[0], body.results[1 : 1 + count], body.results[1 + count :]
        self.regions.update(zip(body.arguments, (number, *carry), strict=True))
        for value, region in zip(first, carry, strict=False):
            self.deliver(value, region, may_move=False)
        may_end_early = not all(value.constant is not None and value.constant for value in (begin, go_on))
        for region in (number, *stacks) if may_end_early else (number,):
            with self.storing(region) as draft:
                draft.number(0, region.storage.dtype)

        def decide(condition: Value) -> None:
            with self.storing(flag) as draft:
                scalar = IndexMap.identity(())
                is_early = draft.apply(operator.lt, draft.load(number), draft.read(most, scalar))
                draft.apply(operator.and_, is_early, draft.read(condition, scalar))

        decide(begin)
        with self._inside(self.program.repeat_while, flag, results=results):
            self.lower(body)
            for y, stack in zip(ys, stacks, strict=True):
                self._put_row(self.region(y), stack, number)
            pairs = zip(following, body.arguments[1:], carry, strict=True)
            news = [(self._apart(value, [number, *carry]), region) for value, old, region in pairs if value is not old]
            with self.storing(number) as draft:
                draft.apply(operator.add, draft.load(number), draft.number(1, int64))
            decide(go_on)
            for new, region in news:
                self.copy(new, region)

    def _apart(self, value: Value, overwritten: Sequence[Region]) -> Region:
        """The value's region, or a copy if that is a view of one of these."""
        region = self.region(value)
        if any(region.storage.root is other.storage for other in overwritten):
            return self.copy(region, self.temporary(value.dtype, value.shape))
        return region

    def _put_row(self, row: Region, stack: Region, number: Region) -> None:
        if math.prod(stack.shape) == 0:
            return
        program, size = self.program, math.prod(row.shape)
        row, stack = self.reshaped(row, (1, size)), self.reshaped(stack, (stack.shape[0], size))

        def add() -> None:
            index = number.placed(program).view(None)
            dense.add_scatter(program, [index], row.placed(program), stack.placed(program), None)

        self.later(add)
