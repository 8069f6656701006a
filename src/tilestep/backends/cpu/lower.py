"""Lowers a kernel to one LLVM function, with the calling convention of `interface`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

from tilestep.backends.cpu import memory, permute, product, reductions  # noqa: F401 (they register their lowerings)
from tilestep.backends.cpu.elementwise import STORED
from tilestep.backends.cpu.emit import Int, Local, Module, Reg
from tilestep.backends.cpu.fusion import moves_last_axis, partial_update
from tilestep.backends.cpu.interface import INTERRUPTED, Context, fallible
from tilestep.backends.cpu.nest import Cursor, Storage, packed, unpacked
from tilestep.backends.cpu.splitting import split
from tilestep.backends.cpu.target import Target
from tilestep.backends.cpu.tiles import DRIVERS, STATEMENTS, VECTORS, Memo, Tiles, lowers
from tilestep.backends.expansions import EXPANSIONS, as_rewrite
from tilestep.backends.transcendental import flushed_exp
from tilestep.ir import types as t
from tilestep.ir.builder import Builder
from tilestep.ir.nodes import READS, WRITES, Block, Function, Op, Value
from tilestep.ir.simplify import simplify

_WORK_BETWEEN_POLLS = 1 << 25  # in elements: some milliseconds
_WORK_WITHOUT_POLL = 1 << 22
_MOST_BULK, _BULK_OF_PART = 4000, 500


def _widen_left(builder: Builder, a: Value, *rest: Value, **attrs: Any) -> Value:
    """A product reads its left operand by scalars, many times over; convert that once."""
    return builder.emit("dot", builder.emit("convert", a, dtype=t.arithmetic_type(a.dtype)), *rest, **attrs)


def lower(function: Function, target: Target, module: Module, name: str, linkage: str = "") -> int:
    """Adds the kernel to `module`, and returns the bytes of arena that each worker needs."""
    statuses = {op: status for status, op in enumerate(fallible(function), 1)}
    flushed = {"exp": as_rewrite(flushed_exp)} if function.options.flush_subnormals else {}
    function = simplify(function, {**EXPANSIONS, **flushed, "dot": _widen_left})
    traits = f'"min-legal-vector-width"="{8 * target.vector_bytes}" "prefer-vector-width"="{8 * target.vector_bytes}"'
    traits += f' "target-cpu"="{target.cpu}" "target-features"="{target.features}"'  # a module may hold several
    code = module.function(name, "i32", ["ptr noalias readonly", "ptr"], linkage, traits + " noinline")
    code.is_aligned = target.isa.needs_alignment
    arguments, context = code.params
    tiles = Tiles(function, target, code, context, code.load(code.offset(context, Context.ARENA), "ptr"))
    tiles.statuses = {op: statuses[op.source] for op in fallible(function) if op.source}
    _unpack(tiles, arguments)
    tiles.budget.set(_WORK_BETWEEN_POLLS)
    with target.isa.subnormals_flushed(code) if function.options.flush_subnormals else nullcontext():
        _block(tiles, function.body)
        code.place(tiles.exit)
    code.give(tiles.status.get())
    if not tiles.parts:
        return tiles.arena_bytes
    frame = [
        f"%arena.word = getelementptr i64, {context}, i64 {int(Context.ARENA)}",
        "%arena = load ptr, ptr %arena.word",
        f"%frame = getelementptr i8, ptr %arena, i64 {tiles.arena_bytes}",
    ]
    return tiles.arena_bytes + split(code, tiles.parts, tiles.exit, frame)


def _unpack(tiles: Tiles, arguments: Reg) -> None:
    code = tiles.code
    words = (code.offset(arguments, i) for i in range(1 << 20))

    def numbers(known: tuple[int | None, ...]) -> list[Int]:
        return [code.load(next(words)) if number is None else number for number in known]

    for arg in tiles.function.body.args:
        if isinstance(arg.type, t.TensorType):
            pointer = code.load(next(words), "ptr")
            tiles.storage[arg] = Storage(pointer, arg.dtype, numbers(arg.type.shape), numbers(arg.strides))
        else:
            tiles.scalars[arg] = unpacked(code.load(next(words), STORED[arg.dtype]), arg.dtype)


def _block(tiles: Tiles, block: Block) -> None:
    is_long, start, bulk = sum(map(_bulk, block.ops)) > _MOST_BULK, len(tiles.code.lines), 0
    for op in block.ops:
        _statement(tiles, op)
        bulk += _bulk(op) if is_long else 0
        if bulk > _BULK_OF_PART and start < len(tiles.code.lines):
            tiles.parts.append(range(start, len(tiles.code.lines)))
            start, bulk = len(tiles.code.lines), 0


def _bulk(op: Op) -> int:
    """Roughly the code that it adds to its function. A long block has functions of its own."""
    inner = [sum(map(_bulk, block.ops)) for block in op.blocks]
    return (1 if op.is_formula else 8) + sum(bulk if bulk <= _MOST_BULK else _BULK_OF_PART for bulk in inner)


def _statement(tiles: Tiles, op: Op) -> None:
    if op.name in READS + WRITES:
        memory.check_bounds(tiles, op)
    makes_tile = not op.blocks and op.results and isinstance(op.result.type, t.TileType) and op.result.shape
    if makes_tile:
        tiles.infer_region(op)
    if op.name in STATEMENTS:
        STATEMENTS[op.name](tiles, op)
    elif not makes_tile:
        tiles.scalars[op.result] = VECTORS[op.name](tiles, op, Cursor((), 1), {})
    elif op.result not in tiles.fusion.deferred:
        _keep(tiles, op)


def _keep(tiles: Tiles, op: Op) -> None:
    if moves_last_axis(op):
        return reductions.transpose(tiles, op)
    storage = tiles.new_tile(op.result.dtype, op.result.shape)
    tiles.copy(op.result, storage, op)
    tiles.storage[op.result] = storage


class _State:
    """Where a loop or branch keeps one of its results."""

    def __init__(self, tiles: Tiles, value: Value) -> None:
        self.tiles = tiles
        zero = tiles.code.constant(0, STORED[value.dtype])
        self.home: Storage | Local = (
            tiles.new_tile(value.dtype, value.shape) if value.shape else Local(tiles.code, zero)
        )

    def assign(self, value: Value, root: Hashable) -> None:
        if isinstance(self.home, Storage):
            self.tiles.copy(value, self.home, root)
        else:
            self.home.set(packed(self.tiles.scalars[value]))

    def bind(self, value: Value) -> None:
        if isinstance(self.home, Storage):
            self.tiles.storage[value] = self.home
        else:
            self.tiles.scalars[value] = unpacked(self.home.get(), value.dtype)


@lowers(STATEMENTS, "for")
def _for(tiles: Tiles, op: Op) -> None:
    code, (body,), (start, stop, *initial) = tiles.code, op.blocks, op.operands
    states = [_State(tiles, value) for value in initial]
    for state, value in zip(states, initial, strict=True):
        state.assign(value, None)
    after = code.label()
    with tiles.scope(), code.loop(tiles.scalars[start], tiles.scalars[stop], op.attrs["step"], any_stop=True) as index:
        if _work(op) is None:
            _poll(tiles, body)
        tiles.scalars[body.args[0]] = index
        for state, arg in zip(states, body.args[1:], strict=True):
            state.bind(arg)
        if "until" in op.attrs:
            code.jump_if(tiles.scalars[body.args[1 + op.attrs["until"]]], after)
        _block(tiles, body)
        _advance(tiles, body, states)
    code.place(after)
    for state, result in zip(states, op.results, strict=True):
        state.bind(result)


def _advance(tiles: Tiles, body: Block, states: list[_State]) -> None:
    """Replaces the loop's state. A tile that another's new value depends on is replaced last, from a copy."""
    staged = {}
    for i, value in enumerate(body.yields):
        if value.shape and not tiles.fusion.updates_in_place(body, i):
            staged[i] = _State(tiles, value)
            if partial_update(body, i):
                staged[i].assign(body.args[1 + i], None)
    for i, value in enumerate(body.yields):
        state = staged.get(i, states[i])
        if (fill := partial_update(body, i)) and isinstance(state.home, Storage):
            _update_part(tiles, fill, state.home, (body, i))
        else:
            state.assign(value, (body, i))
    for i, state in staged.items():
        copy = Value(body.yields[i].type, body)
        state.bind(copy)
        states[i].assign(copy, None)


def _update_part(tiles: Tiles, fill: Op, home: Storage, root: Hashable) -> None:
    new, _, *valid = fill.operands
    region = tiles.limited(new.shape, valid)

    def sink(cursor: Cursor, memo: Memo) -> None:
        vector, room = tiles.evaluate(new, cursor, memo), tiles.nests.room(cursor, region)
        if room is not None:
            vector = tiles.code.select(tiles.code.first_lanes(room, cursor.lanes), vector, home.read(cursor))
        home.write(cursor, vector)

    tiles.run(root, region, tiles.width(new.dtype), sink)


def _work(op: Op) -> int | None:
    """In elements; None for a loop that may be long, and so counts its own."""
    if op.name == "dot":
        return op.result.size * op.operands[0].shape[1] // 8
    if not op.blocks:
        return op.result.size // 8 if op.is_formula else math.prod(op.attrs.get("shape", ()))
    inner = [_work(each) for block in op.blocks for each in block.ops]
    total = 8 + sum(filter(None, inner))
    if op.name == "if":
        return total
    start, stop = (bound.constant for bound in op.operands[:2])
    if start is None or stop is None:
        return None
    total *= max(0, -((int(start) - int(stop)) // op.attrs["step"]))
    return total if total <= _WORK_WITHOUT_POLL else None


def _poll(tiles: Tiles, body: Block) -> None:
    """Lets the runtime look for Ctrl-C now and then."""
    left = tiles.budget.get() - (8 + sum(filter(None, map(_work, body.ops))))
    tiles.budget.set(left)
    with tiles.code.when(left < 0, rare=True):
        tiles.budget.set(_WORK_BETWEEN_POLLS)
        _call_runtime(tiles, Context.POLL)


def _call_runtime(tiles: Tiles, service: Context) -> None:
    code = tiles.code
    ended = code.call(code.load(code.offset(tiles.context, service), "ptr"), "i32", tiles.context)
    tiles.leave_if(ended.differs(0), INTERRUPTED)


@lowers(STATEMENTS, "if")
def _if(tiles: Tiles, op: Op) -> None:
    states = [_State(tiles, result) for result in op.results]
    for taken in tiles.code.either(tiles.scalars[op.operands[0]]):
        block = op.blocks[0 if taken else 1]
        with tiles.scope():
            _block(tiles, block)
            for i, (state, value) in enumerate(zip(states, block.yields, strict=True)):
                state.assign(value, (block, i))
    for state, result in zip(states, op.results, strict=True):
        state.bind(result)


@lowers(STATEMENTS, "barrier")
def _barrier(tiles: Tiles, op: Op) -> None:
    _call_runtime(tiles, Context.BARRIER)


@lowers(STATEMENTS, "check")
def _check(tiles: Tiles, op: Op) -> None:
    tiles.fail_if(~tiles.scalars[op.operands[0]], op)


@lowers(VECTORS, "worker", "workers")
def _grid(tiles: Tiles, op: Op, cursor: Cursor, memo: Memo) -> Reg:
    first = Context.WORKER if op.name == "worker" else Context.WORKERS
    return tiles.code.load(tiles.code.offset(tiles.context, first + op.attrs["axis"]))


LOWERED = {*VECTORS, *STATEMENTS, *DRIVERS, *EXPANSIONS}
