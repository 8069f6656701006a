"""From the IR and one launch's arguments to a placed, synchronised kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilestep.backends.ascend import elementwise, memory, product, tiles
from tilestep.backends.ascend.chips import Chip
from tilestep.backends.ascend.code import Branch, Kernel, Meet, Tensor, View, instructions
from tilestep.backends.ascend.divergence import keep_barriers_in_step, keep_cores_in_step
from tilestep.backends.ascend.emit import Emitter, Sum
from tilestep.backends.ascend.place import place
from tilestep.backends.ascend.prune import prune
from tilestep.backends.ascend.scalars import Scalar, compute, scalar
from tilestep.backends.ascend.sync import synchronise
from tilestep.ir import types as t
from tilestep.ir.builder import Builder, Rewrite
from tilestep.ir.nodes import Block, Function, Op, Value
from tilestep.ir.simplify import Copier, simplify
from tilestep.ir.table import OPS

_DEEPEST_EXPRESSION = 2  # a deeper one gets a name, for the reader's sake


def lower(function: Function, grid: Sequence[int], args: Sequence[Any], gang: int, chip: Chip) -> Kernel:
    """`args` has a `Tensor` or a number for each argument. `gang` workers meet at each barrier."""
    function, tensors = _specialised(function, grid, args), [arg for arg in args if isinstance(arg, Tensor)]
    core = Scalar("var", t.int64, value="core", known=(0, math.prod(grid) - 1))
    cores, fault = Scalar("var", t.int64, value="cores"), Scalar("var", t.int32, value="fault")
    kernel = Kernel(function.name, chip, tuple(grid), tensors, core, cores, fault, gang)
    e = Emitter(function, kernel)
    e.values.update(zip(function.body.args, tensors, strict=True))
    with e.loop(core if kernel.workers > 1 else 0, kernel.workers, stride=cores) as worker:
        e.position = [e.named(worker // math.prod(grid[:axis]) % size) for axis, size in enumerate(grid)]
        _block(e, function.body, {})
    prune(kernel)
    if kernel.mixed:
        keep_cores_in_step(kernel)
        keep_barriers_in_step(kernel)
    by_element = [i for i in instructions(kernel.body) if i.name == "SetValue" and i.operands[1].op != "const"]
    kernel.slow = list(dict.fromkeys(instruction.where for instruction in by_element))
    place(kernel)
    synchronise(kernel)
    return kernel


def _specialised(function: Function, grid: Sequence[int], args: Sequence[Any]) -> Function:
    """With every size, stride and number as a constant."""
    known: dict[str, Rewrite] = {
        "extent": lambda builder, tensor, axis: builder.constant(tensor.shape[axis]),
        "workers": lambda builder, axis: builder.constant(grid[axis]),
    }
    builder = Builder(elementwise.REWRITES | known)
    copier = Copier(builder)
    for parameter, arg in zip(function.body.args, args, strict=True):
        if isinstance(arg, Tensor):
            type = t.TensorType(arg.dtype, arg.shape, arg.strides)
            copier.values[parameter] = builder.block.add_arg(type, parameter.name)
        else:
            copier.values[parameter] = builder.emit("const", value=np.asarray(arg, parameter.dtype)[()])
    copier.copy(function.body)
    _hoist_scalars([builder.block])
    return simplify(replace(function, body=builder.block))


def _hoist_scalars(nest: list[Block]) -> None:
    """Moves index arithmetic as far out as it goes, so that equal extents become one value."""
    block = nest[-1]
    ops, block.ops = block.ops, []
    for op in ops:
        for inner in op.blocks:
            _hoist_scalars([*nest, inner])
        home = block
        if OPS[op.name].pure and all(not v.shape and v.dtype == t.int64 for v in (op.result, *op.operands)):
            home = op.result.block = nest[max((value.block.depth for value in op.operands), default=0)]
        home.ops.append(op)


def _block(e: Emitter, block: Block, accumulating: dict[Op, tuple[View, Scalar]]) -> None:
    for op in block.ops:
        e.op = op
        if op.name != "const" and any(value.dtype == t.float64 for value in (*op.operands, *op.results)):
            raise e.refusal("float64; convert to float32 first")
        if op in accumulating:
            product.multiply(e, op, *accumulating[op])
            result = e.new(op.result.dtype, op.result.shape)  # never read: the sum stays in the accumulator
        else:
            result = LOWERINGS[op.name](e, op)
        if isinstance(result, Scalar) and (e.uses[op.result] > 1 or result.depth > _DEEPEST_EXPRESSION):
            result = e.named(result)
        if result is not None:
            e.values[op.result] = result


def _new_state(e: Emitter, value: Value) -> Any:
    """Room for what a loop or a branch passes on."""
    return e.new(value.dtype, value.shape) if value.shape else e.mutable(scalar(0, value.dtype))


def _pass_on(e: Emitter, states: Sequence[Any], values: Sequence[Value]) -> None:
    """Assigns all at once: a value may be, or be computed from, another of the states."""
    sources = [e.values[value] for value in values]
    tiles_ = {state.tile for state in states if isinstance(state, View)}
    for i, source in enumerate(sources):
        if isinstance(source, View) and source.tile in tiles_:
            sources[i] = e.copy(e.like(source), source)
        elif isinstance(source, Scalar) and any(v is state for v in source.variables() for state in states[:i]):
            sources[i] = e.named(source, copy=True)
    for state, source in zip(states, sources, strict=True):
        e.copy(state, source) if isinstance(state, View) else e.update(state, source)


def _for(e: Emitter, op: Op) -> None:
    if "until" in op.attrs:
        raise e.refusal("loop with a run-time exit; put the body under ts.when")
    (body,), (start, stop), step = op.blocks, (e.values[bound] for bound in op.operands[:2]), op.attrs["step"]
    runs = start.range[1] < stop.range[0] if step > 0 else start.range[0] > stop.range[1]
    found = {i: product.accumulation(e, op, i) for i in range(len(op.results)) if runs}
    totals = {i: (how, product.accumulator(e, op.results[i].shape)) for i, how in found.items() if how}
    states = [_new_state(e, result) for result in op.results]
    _pass_on(e, states, op.operands[2:])
    e.values.update(zip((*body.args[1:], *op.results), states * 2, strict=True))
    with e.loop(start, stop, step) as e.values[body.args[0]]:
        first = compute("equal", e.values[body.args[0]], start)
        _block(e, body, {how.dot: (total, first) for how, total in totals.values()})
        e.op = op
        _pass_on(e, states, body.yields)
    for i, (how, total) in totals.items():
        result = op.results[i]
        e.sums[result], e.values[result] = Sum(total, how.extents), product.handed_over(e, total, result.shape)
        if how.extents:
            valid = [e.values[extent] for extent in how.extents]
            e.values[result] = tiles.filled(e, e.values[result], e.values[op.operands[2 + i]], result.shape, valid)


def _if(e: Emitter, op: Op) -> None:
    states = [_new_state(e, result) for result in op.results]
    branch = Branch(e.values[op.operands[0]], op.where)
    e.block.append(branch)
    for block, statements in zip(op.blocks, (branch.body, branch.otherwise), strict=True):
        with e.inside(statements):
            _block(e, block, {})
            _pass_on(e, states, block.yields)
    e.values.update(zip(op.results, states, strict=True))


def _barrier(e: Emitter, op: Op) -> None:
    if e.kernel.gang > 1:
        e.block.append(Meet(op.where))


LOWERINGS: dict[str, Callable[..., Any]] = {
    **elementwise.LOWERINGS,
    **tiles.LOWERINGS,
    **memory.LOWERINGS,
    "dot": product.lower_dot,
    "worker": lambda e, op: e.position[op.attrs["axis"]],
    "barrier": _barrier,
    "prefetch": lambda *_: None,
    "check": lambda e, op: e.check(e.values[op.operands[0]]),
    "for": _for,
    "if": _if,
}
LOWERED = {*LOWERINGS, *elementwise.REWRITES, "extent", "workers"}
"""Every row that this back end handles."""
