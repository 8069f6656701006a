"""Run-time control flow: variables, loops, branches, and the grid of workers."""

from __future__ import annotations

import builtins
import gc
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tilestep.ir import types as t
from tilestep.ir.nodes import GRID_AXES, Block
from tilestep.ir.source import KernelError, author_frame, here
from tilestep.ir.table import OPS
from tilestep.language.promotion import category
from tilestep.language.side_effects import Bindings, refuse_difference, refuse_jumps
from tilestep.language.tile import Tile, as_tile, extent_values, fitted
from tilestep.language.trace import Trace, current, emit

_MAX_REHEARSALS = 8


def _in_place(combine: Callable[[Any, Any], Any]) -> Callable[[Var, Any], Var]:
    def update(self: Var, other: Any) -> Var:
        # A weak variable must not shrink to the other side's type: a total of int8s would wrap.
        narrower = self.weak and isinstance(other, Tile) and category(other.dtype) <= category(self.dtype)
        self.set(combine(self, other.astype(self.dtype) if narrower else other))
        return self

    return update


class Var(Tile):
    """A tile that can be reassigned, and so carries state through loops and out of branches."""

    __slots__ = ()

    def set(self, value: Any) -> None:
        """Assigns where `value` is valid; the other elements keep what they had."""
        new = fitted(value, self.dtype, self.shape)
        self.value = emit("fill", new.value, self.value, *extent_values(new.extents, new.shape))

    def get(self) -> Tile:
        """The present value, which later assignments do not change."""
        return self._copy()

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __iand__, __ior__, __ixor__ = _in_place(operator.and_), _in_place(operator.or_), _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)


def var(first: Any, dtype: Any = None) -> Var:
    """A variable with the shape, type and valid region of `first`."""
    tile = as_tile(first, None if dtype is None else t.as_dtype(dtype))
    variable = Var(current().see(tile.value), tile.extents, tile.weak and dtype is None)
    current().variables.append(variable)
    return variable


class _Scope:
    """Tracing the body of a loop or branch."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.where = here()
        self.variables = list(trace.variables)
        self.before = [variable.value for variable in self.variables]

    def enter(self) -> Block:
        self.trace.opened_at.append(self.where)
        self.block = self.trace.builder.enter()
        return self.block

    def leave(self) -> Block:
        refuse_unfinished(self.trace, self.block)
        self.trace.opened_at.pop()
        del self.trace.variables[len(self.variables) :]
        return self.trace.builder.leave([variable.value for variable in self.variables])

    def assign(self, values: Any) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.value = value


def refuse_unfinished(trace: Trace, expected: Block) -> None:
    if trace.builder.block is not expected:
        raise KernelError(
            "`break` and `return` cannot leave a ts.range loop; use its `until`, or ts.when", trace.opened_at[-1]
        )


def range(start: Any, stop: Any = None, step: int = 1, *, until: Var | None = None) -> Iterator[Tile]:
    """A run-time loop: `for i in ts.range(n)`. The bounds may be run-time integers; the step is a Python int.

    `until` is a variable that holds one bool. No pass begins once it is true.
    """
    trace, frame = current(), author_frame()
    if isinstance(step, Tile) or operator.index(step) == 0:
        raise KernelError("a loop's step is a Python int other than 0; for a run-time step, multiply the index by it")
    bounds = [as_tile(bound) for bound in ((0, start) if stop is None else (start, stop))]
    if any(bound.shape or bound.dtype.kind not in "iu" for bound in bounds):
        raise KernelError(f"a loop's bounds are integer scalars, not {bounds[0].value.type} and {bounds[1].value.type}")
    limits = [bound.astype(t.int64).value for bound in bounds]
    scope, bindings, first_tile = _Scope(trace), Bindings(frame), len(trace.tiles)
    attrs = {"step": int(step)}
    if until is not None:
        places = [i for i, variable in enumerate(scope.variables) if variable is until]
        if not places or until.value.type != t.TileType(t.bool_):
            raise KernelError("`until` takes a variable that holds one bool, such as `done = ts.var(False)`")
        attrs["until"] = places[0]

    def begin_pass() -> Tile:
        block = scope.enter()
        index = Tile(block.add_arg(t.TileType(t.int64)), weak=True)
        scope.assign([block.add_arg(value.type) for value in scope.before])
        return index

    yield begin_pass()
    body = scope.leave()

    # The body runs again, and is thrown away, to find anything that Python carried from one pass to the next.
    # A delay line shows only after several passes, so go on while tiles of the first are still held.
    if not trace.finished_passes:
        count, made = trace.builder.count, trace.tiles[first_tile:]

        def still_held() -> bool:
            tiles = [tile for reference in made if (tile := reference()) is not None]
            return any(not trace.builder.visible(tile.value) for tile in tiles)

        trace.finished_passes.add(body)
        for _ in builtins.range(_MAX_REHEARSALS):
            yield begin_pass()
            again = scope.leave()
            refuse_difference(body, again, {}, scope.where)
            trace.finished_passes.add(again)
            trace.builder.count = count
            if not still_held():
                break
        else:
            # Before Python 3.13, a debugger leaves each frame with a copy of its old locals, until they are next read.
            for caller, _ in traceback.walk_stack(frame):
                caller.f_locals  # noqa: B018
            gc.collect()
            if still_held():
                raise KernelError(
                    "Python keeps tiles from this loop's earlier passes, but the body is compiled only once; "
                    "keep them in a ts.var or in ts.scratch",
                    scope.where,
                )
        trace.finished_passes.clear()
    bindings.refuse_changes(trace, scope.where)
    scope.assign(trace.builder.control("for", limits + scope.before, [body], scope.where, **attrs).results)


class _Branch:
    def __enter__(self) -> None:
        self.scope, self.bindings = _Scope(current()), Bindings(author_frame())
        self.begin()
        self.scope.enter()

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None:
            scope = self.scope
            block = scope.leave()
            self.bindings.refuse_changes(scope.trace, scope.where)
            refuse_jumps(scope.where, is_empty=not block.ops and block.yields == scope.before)
            self.end(block)

    def begin(self) -> None:
        pass

    def end(self, block: Block) -> None:
        raise NotImplementedError


class when(_Branch):
    """A run-time branch: `with ts.when(i < n):`."""

    def __init__(self, condition: Any) -> None:
        tile = as_tile(condition, t.bool_)
        if tile.shape:
            raise KernelError(f"a branch takes a scalar, not a tile of shape {tile.shape}; use ts.where, .any or .all")
        self.condition = current().see(tile.value)

    def end(self, block: Block) -> None:
        scope = self.scope
        skipped = Block(block.depth, yields=scope.before)
        scope.trace.last_branch = scope.trace.builder.control("if", [self.condition], [block, skipped], scope.where)
        scope.assign(scope.trace.last_branch.results)


class otherwise(_Branch):
    """The other side of the `ts.when` that has just ended."""

    def begin(self) -> None:
        scope = self.scope
        branch, ops = scope.trace.last_branch, reversed(scope.trace.builder.block.ops)
        latest = next((op for op in ops if op.operands or not OPS[op.name].pure), None)
        if not branch or latest is not branch or list(branch.results) != scope.before:
            raise KernelError("`with ts.otherwise()` must directly follow a `with ts.when(...)` block")
        self.branch = branch
        scope.trace.builder.block.ops.remove(branch)  # constants that this side needs go ahead of it
        scope.before = branch.blocks[1].yields
        scope.assign(scope.before)

    def end(self, block: Block) -> None:
        self.branch.blocks = (self.branch.blocks[0], block)
        self.scope.trace.builder.block.ops.append(self.branch)
        self.scope.trace.last_branch = None
        self.scope.assign(self.branch.results)


def _grid_axis(axis: int) -> int:
    if operator.index(axis) not in builtins.range(GRID_AXES):
        raise KernelError(f"the grid has axes 0, 1 and 2, not {axis}")
    return axis


def worker(axis: int = 0) -> Tile:
    """This worker's position along an axis of the grid."""
    return Tile(emit("worker", axis=_grid_axis(axis)), weak=True)


def workers(axis: int = 0) -> Tile:
    """The grid's size along an axis."""
    return Tile(emit("workers", axis=_grid_axis(axis)), weak=True)


def barrier(axis: int | None = None) -> None:
    """Waits for every worker, and makes their stores visible. With `axis=0`, only for those along the first axis."""
    if axis not in (None, 0):
        raise KernelError("a barrier joins the whole grid, or with axis=0 the workers along its first axis")
    emit("barrier", axis=axis)


def check(holds: Any, message: str, error: type[Exception] = KernelError) -> None:
    """Ends the launch with `error(message)` unless `holds` is true throughout its valid region."""
    emit("check", as_tile(holds).all().value, message=str(message), error=error)
