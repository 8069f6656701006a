"""A function's forward and backward passes as two sides of one program, so that they agree on what the tape holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tilestep.graph.arithmetic import Gather, Iota, Map
from tilestep.graph.array import Array
from tilestep.graph.blocks import Replay, depending_on, traced
from tilestep.graph.gradients import differentiable, linearised
from tilestep.graph.lowering import Lowering
from tilestep.graph.nodes import Block, Value, new_scope
from tilestep.graph.storage import Storage
from tilestep.graph.views import Assemble, Reshape, View, unviewed
from tilestep.ir.types import bool_, uint8
from tilestep.runtime.native.layout import ALIGNMENT
from tilestep.runtime.program import Buffer, Program

_CHEAP = (View, Reshape, Assemble, Map, Gather, Iota)


def add_training(
    program: Program, function: Callable[[dict[str, Array]], Sequence[Array]], wanted: Collection[str]
) -> Program:
    """`function` takes the program's inputs by name.

    Its inputs gain "is_backward", "tape", and "seed N" for each result with a gradient. Its outputs are "result N",
    which only the forward pass writes, and "gradient NAME" for the `wanted` inputs that have one.
    """
    given = {buffer.allocation.name: buffer for buffer in program.inputs}
    with new_scope(outermost=True) as scope:
        arguments = [Value(buffer.dtype, buffer.shape, scope=scope) for buffer in given.values()]
        block, outside = traced(lambda *arrays: function(dict(zip(given, arrays, strict=True))), arguments)
        sources = [value for name, value in zip(given, block.arguments, strict=False) if name in wanted]
        active = differentiable(block, sources)
        replay, pull = linearised(block, [*map(Array, arguments), *outside], sources)
        seeds = {n: Value(y.dtype, y.shape, scope=scope) for n, y in enumerate(block.results) if y in active}
        found = pull([Array(seeds[n]) if n in seeds else None for n in range(len(block.results))])
        gradients = {name: g.value for name, g in zip(given, found, strict=False) if g is not None}
        results = [y.value for y in replay.results]
        joint = Block.of(scope, [*arguments, *seeds.values()], list(gradients.values()))
        saved = _saved(joint, list(seeds.values()), Block.of(scope, arguments, results))
        forward = Block.of(scope, arguments, [*results, *saved])
    with new_scope(outermost=True) as scope:
        read = {value: Value(value.dtype, value.shape, scope=scope) for value in (*joint.arguments, *saved)}
        backward = Block.of(scope, list(read.values()), [g.value for g in Replay(joint, read).results])

    is_backward, tape = program.input("is_backward", (), bool_), _tape(program, saved)
    seeded = [program.input(f"seed {n}", seed.shape, seed.dtype) for n, seed in seeds.items()]
    outputs = [program.output(f"result {n}", y.shape, y.dtype) for n, y in enumerate(results)]
    pulled = [program.output(f"gradient {name}", g.shape, g.dtype) for name, g in gradients.items()]
    with program.when(is_backward):
        add_block(program, backward, [*given.values(), *seeded, *tape], pulled)
    with program.otherwise():
        add_block(program, forward, list(given.values()), [*outputs, *tape])
    return program


def _saved(joint: Block, seeds: Sequence[Value], forward: Block) -> list[Value]:
    """What the backward pass takes from the forward one. It does again the cheap work that was never stored."""
    computed = {value for node in forward.nodes for value in node.outputs} - depending_on(joint, seeds)
    stored = {unviewed(x)[0] for node in forward.nodes if not isinstance(node.operator, _CHEAP) for x in node.inputs}
    needed, saved = set(joint.results), []
    for node in reversed(joint.nodes):
        outputs = [value for value in node.outputs if value in needed]
        is_moved = isinstance(node.operator, View | Reshape | Assemble)
        is_costly = not isinstance(node.operator, _CHEAP) or (node.outputs[0] in stored and not is_moved)
        if is_costly and node.outputs[0] in computed:
            saved += outputs
        elif outputs:
            needed.update(node.inputs)
    return saved


def _tape(program: Program, saved: Sequence[Value]) -> list[Buffer]:
    starts = [0]
    for value in saved:
        starts.append(starts[-1] + -(-value.size * value.dtype.itemsize // ALIGNMENT) * ALIGNMENT)
    tape = program.input("tape", (starts[-1],), uint8)
    return [
        tape.reshape(*value.shape, dtype=value.dtype)._replace(offset=start)
        for value, start in zip(saved, starts, strict=False)
    ]


def add_block(program: Program, block: Block, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    lowering = Lowering(program)
    lowering.regions.update(zip(block.arguments, [Storage.of(buffer).whole for buffer in inputs], strict=True))
    lowering.add_block(block, [Storage.of(buffer).whole for buffer in outputs])
    lowering.finish()
