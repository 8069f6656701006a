"""From a function of the IR to the source of a Triton kernel: control flow, the grid and its barriers."""

from __future__ import annotations

import re
from typing import NamedTuple

from tilestep.backends.cuda import elementwise, memory, tiles
from tilestep.backends.cuda.elementwise import Lowering
from tilestep.backends.cuda.emit import Emitter, Word, in_memory, spelled, unsigned
from tilestep.backends.cuda.rewrites import elements, rewrites
from tilestep.backends.cuda.target import Gpu
from tilestep.ir import types as t
from tilestep.ir.nodes import GRID_AXES, READS, WRITES, Block, Function, Op, Value
from tilestep.ir.simplify import simplify
from tilestep.ir.source import KernelError

MAX_TILE_ELEMENTS = 1 << 20  # Triton's limit, padding included
COUNTER_WORDS = 16  # each gang's counter has a cache line to itself
SPIN = "pass  # other blocks run"
_STAGES, _MOST_WARPS = 3, 8


class Lowered(NamedTuple):
    name: str
    source: str
    words: tuple[Word, ...]
    warps: int
    arena_bytes: int  # for each block
    fallible: list[Op]  # a failure at the n-th, counted from 1, stores the word "code" plus n in "status" and "report"
    cooperative: bool
    flush_subnormals: bool


def _block(e: Emitter, block: Block) -> None:
    for op in block.ops:
        for value in op.results:
            if isinstance(value.type, t.TileType) and elements(value) > MAX_TILE_ELEMENTS:
                raise KernelError(
                    f"on a GPU a tile holds {MAX_TILE_ELEMENTS:,} elements at most, with each axis rounded up to a "
                    f"power of two, and {value.type} has more",
                    op.where,
                )
        expression = LOWERINGS[op.name](e, op, *[e[value] for value in op.operands])
        if expression is not None:
            e[op.result] = e.let(expression)


def _assign(e: Emitter, names: list[str], values: list[Value]) -> None:
    if names:
        e.line(f"{', '.join(names)} = {', '.join(e[value] for value in values)}")


def _for(e: Emitter, op: Op, start: str, stop: str, *initial: str) -> None:
    (body,), counter = op.blocks, e.fresh()
    carried = [e.fresh() for _ in initial]
    for name, first in zip(carried, initial, strict=True):
        # Triton carries what one trial pass changes, so it would miss `a, b = b, c` if a and b began as one value.
        e.line(f"{name} = tl.where(True, {first}, {first})")
    if e.can_fail:
        stop = e.let(f"tl.where(failure == 0, {stop}, {start})")
    # Loads may run ahead of their pass only in a loop that changes no memory.
    inner = {each.name for each in body.walk()}
    ahead = "dot" in inner and inner.isdisjoint((*WRITES, "barrier", "for", "if")) and not e.can_fail
    reads, writes = set(e.reads), set(e.writes)
    if any(memory.must_wait(e, each) for each in body.walk()):
        e.meet()
        reads, writes = set(), set()
    step = op.attrs["step"]
    header = f"for {counter} in tl.range({start}, {stop}, {step}{f', num_stages={_STAGES}' * ahead}):"
    if "until" in op.attrs:
        e.line(f"{counter} = tl.where(True, {start}, {start})")
        going = f"({counter} {'<' if step > 0 else '>'} {stop}) & ({carried[op.attrs['until']]} == 0)"
        header = f"while {going}{' & (failure == 0)' * e.can_fail}:"
    with e.inside(header):
        e[body.args[0]] = e.let(f"tl.cast({counter}, tl.int64)")
        for arg, name in zip(body.args[1:], carried, strict=True):
            e[arg] = name
        _block(e, body)
        _assign(e, carried, body.yields)
        if "until" in op.attrs:
            e.line(f"{counter} += {step}")
        if any(memory.must_wait(e, each) for each in body.walk()):
            e.meet()
    e.reads |= reads  # there may be no pass at all
    e.writes |= writes
    for result, name in zip(op.results, carried, strict=True):
        e[result] = name


def _if(e: Emitter, op: Op, condition: str) -> None:
    names, before, after = [e.fresh() for _ in op.results], (e.reads, e.writes), []
    for header, block in zip((f"if {condition}:", "else:"), op.blocks, strict=True):
        e.reads, e.writes = map(set, before)
        with e.inside(header):
            _block(e, block)
            _assign(e, names, block.yields)
        after.append((e.reads, e.writes))
    e.reads, e.writes = (first | second for first, second in zip(*after, strict=True))
    for result, name in zip(op.results, names, strict=True):
        e[result] = name


def _workers(e: Emitter, axis: int) -> str:
    return e.word("grid", axis=axis)


def _worker(e: Emitter, op: Op) -> str:
    axis = op.attrs["axis"]
    sizes = [f"{_workers(e, each)}.to(tl.int32)" for each in range(GRID_AXES)]
    return e.invariant(f"({' // '.join(['tl.program_id(0)', *sizes[:axis]])} % {sizes[axis]}).to(tl.int64)")


def _report_failure(e: Emitter) -> None:
    for role in ("status", "report"):
        e.line(f"tl.store({e.word(role, pointee=t.int64)}, {e.word('code')} + failure, failure > 0)")


def _barrier(e: Emitter, op: Op) -> None:
    """Each gang has a counter that only grows. One thread of a block does a scalar atomic, for all of them."""
    gang = e.invariant(" * ".join(_workers(e, axis) for axis in range(1 if op.attrs["axis"] == 0 else GRID_AXES)))
    counter = e.invariant(f"{e.word('counters', pointee=t.int64)} + {e.block} // {gang} * {COUNTER_WORDS}")
    waiting = f"(tl.atomic_add({counter}, 0, sem='acquire') < arrivals)"
    if e.can_fail:  # a block that has failed may never arrive
        _report_failure(e)
        sound = f"(tl.atomic_add({e.word('status', pointee=t.int64)}, 0, sem='relaxed') == 0)"
        waiting += f" & {sound}"
    e.meet()
    e.line(f"tl.atomic_add({counter}, 1, sem='release')")
    e.line(f"arrivals += {gang}")
    with e.inside(f"while {waiting}:"):
        e.line(SPIN)
    if e.can_fail:
        e.line(f"failure = tl.where({sound}, failure, -1)")
    e.meet()


LOWERINGS: dict[str, Lowering] = {
    **elementwise.LOWERINGS,
    **tiles.LOWERINGS,
    **memory.LOWERINGS,
    "worker": _worker,
    "workers": lambda e, op: _workers(e, op.attrs["axis"]),
    "barrier": _barrier,
    "prefetch": lambda *_: None,
    "check": lambda e, op, holds: e.fail_unless(holds, op),
    "for": _for,
    "if": _if,
}


def _argument(e: Emitter, position: int, arg: Value) -> str:
    if isinstance(arg.type, t.TensorType):
        return e.word("address", position, pointee=in_memory(arg.dtype))
    bits = e.word("bits", position)
    if arg.dtype == t.bool_:
        return e.invariant(f"{bits} != 0")
    if not t.is_float(arg.dtype):
        return bits if arg.dtype == t.int64 else e.invariant(f"{bits}.to({spelled(arg.dtype)})")
    return e.invariant(f"{bits}.to({spelled(unsigned(arg.dtype))}).to({spelled(arg.dtype)}, bitcast=True)")


def warps_for_product(size: int) -> int:
    """One for each matrix instruction's 16 x 8 elements of the result."""
    return min(_MOST_WARPS, max(4, size // 128))


def _warps(function: Function) -> int:
    products = [warps_for_product(elements(op.result)) for op in function.ops("dot")]
    moved = [op.operands[-1] for op in function.ops(*WRITES)]
    moved += [] if products else [op.result for op in function.ops(*READS)]  # weights do not stay in registers
    each = 128 if products else 256  # elements; a fused kernel holds many tiles at once
    return max([1, *products, *(min(_MOST_WARPS, elements(tile) // each) for tile in moved)])


def lower(function: Function, gpu: Gpu, guarded: bool = False) -> Lowered:
    """A `guarded` kernel does nothing if an earlier launch has failed: if "status" is between 0 and "code"."""
    function = simplify(function, rewrites(function, gpu))
    e = Emitter(function, gpu)
    for position, arg in enumerate(function.body.args):
        e[arg] = _argument(e, position, arg)
    _block(e, function.body)
    if e.fallible:
        _report_failure(e)
    head = [
        f"arena_bytes = tl.full((), {e.arena_bytes}, tl.int64)",
        "arrivals = tl.full((), 0, tl.int64)",
        "failure = tl.full((), 0, tl.int32)",
    ]
    if guarded:
        status = f"status = tl.load({e.word('status', pointee=t.int64)})"
        head += [status, f"if (status > 0) & (status < {e.word('code')}):", "    return"]
    name = "tilestep_" + re.sub("[^A-Za-z0-9_]", "_", function.name).strip("_")[:64]
    lines = [f"def {name}({', '.join(word.name for word in e.words)}):", *head, *e.prologue, *e.lines]
    return Lowered(
        name,
        "\n    ".join(lines) + "\n",
        tuple(e.words),
        _warps(function),
        e.arena_bytes,
        e.fallible,
        bool(function.ops("barrier")),
        function.options.flush_subnormals,
    )
