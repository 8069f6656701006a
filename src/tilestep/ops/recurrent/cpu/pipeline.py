"""Layers on top of each other: one after another or, where a step is too small to share, as a pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent.core.layer import Layer
from tilestep.ops.recurrent.core.tape import tape_parts
from tilestep.ops.recurrent.core.weights import FrozenWeights
from tilestep.ops.recurrent.cpu.layer import Prepared, add_layer, frozen_layers, machine_of, prepare, problem_of
from tilestep.ops.recurrent.cpu.schedule import choose
from tilestep.ops.recurrent.cpu.training import add_checkpointed
from tilestep.runtime.program import Buffer, Program

_MOST_SEGMENTS, _MOST_LAUNCHES = 16, 96
_FEWEST_STEPS = 16  # in a segment, for its input product to be a large one
_LAUNCH_SECONDS = 1e-6
_WORTH_A_PIPELINE = 0.9  # of the time without one

Packed = Sequence[Prepared[Buffer] | None]


def add_forward(program: Program, layers: Sequence[Layer], recompute: bool, frozen: FrozenWeights | None) -> None:
    if not layers[0].batch.size:
        return
    packed: Packed = frozen_layers(program, frozen) if frozen else [None] * len(layers)
    checkpointed = recompute and layers[0].tape is not None
    if not checkpointed and (segments := _segments_for(program, layers, packed)):
        return _add_pipeline(program, layers, packed, segments)
    for layer, own in zip(layers, packed, strict=True):
        prepared = own or prepare(program, layer)
        if checkpointed:
            add_checkpointed(program, layer, prepared)
        else:
            add_layer(program, layer, prepared, layer.tape and tape_parts(layer, layer.tape))


def _stages(layers: int, segments: int, threads: int) -> Iterator[list[tuple[int, int]]]:
    """The (layer, segment) pairs that run together. Those with the most still to come after them go first."""
    done = [0] * layers
    while done[-1] < segments:
        ready = [n for n in range(layers) if done[n] < (done[n - 1] if n else segments)]
        chosen = sorted(sorted(ready, key=lambda n: n + done[n])[:threads])
        yield [(n, done[n]) for n in chosen]
        for n in chosen:
            done[n] += 1


def _segments_for(program: Program, layers: Sequence[Layer], packed: Packed) -> int:
    """How many segments to cut the steps into, or 0 if a pipeline would not pay."""
    count, machine = len(layers), machine_of(program)
    if min(count, program.threads) < 2 or layers[0].directions > 1:
        return 0
    problems = [problem_of(layer, prepared) for layer, prepared in zip(layers, packed, strict=True)]
    if problems[0].steps < 4 * _FEWEST_STEPS:
        return 0
    alone = [choose(problem, machine._replace(threads=1)) for problem in problems]
    if problems[0].hidden_bytes > machine.caches.l2 * 3 // 4 or alone[0].groups > 1:
        return 0

    def seconds(segments: int) -> float:
        stages = _stages(count, segments, program.threads)
        return sum(max(alone[n].seconds for n, _ in stage) / segments + _LAUNCH_SECONDS for stage in stages)

    most = min(_MOST_SEGMENTS, max(4, _MOST_LAUNCHES // count), problems[0].steps // _FEWEST_STEPS)
    best, in_turn = min((most, most // 2), key=seconds), sum(choose(problem, machine).elapsed for problem in problems)
    return best if seconds(best) < _WORTH_A_PIPELINE * in_turn else 0


def _add_pipeline(program: Program, layers: Sequence[Layer], packed: Packed, segments: int) -> None:
    """A layer runs a segment of steps while the one below is further on. The states stay unrounded in between."""
    program.note(f"pipeline: the {len(layers)} layers run side by side on a thread each, in {segments} segments.")
    prepared = [own or prepare(program, layer, threads=1) for layer, own in zip(layers, packed, strict=True)]
    carried, steps = [layer.new_states(program) for layer in layers], layers[0].batch.steps
    for layer, states in zip(layers, carried, strict=True):
        for given, state in zip(layer.initial, states, strict=True):
            add_copy(program, given, state)
    for stage in _stages(len(layers), segments, program.threads):
        for place, (number, segment) in enumerate(stage):
            layer = layers[number].over(steps * segment // segments, steps * (segment + 1) // segments)
            layer = layer._replace(initial=carried[number], results=layer.results._replace(states=carried[number]))
            tape = layer.tape and tape_parts(layer, layer.tape)
            add_layer(program, layer, prepared[number], tape, threads=1, alongside=place > 0)
    for layer, states in zip(layers, carried, strict=True):
        for state, final in zip(states, layer.results.states, strict=True):
            if final:
                add_copy(program, state, final)
