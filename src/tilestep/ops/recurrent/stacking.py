"""Layers on top of each other: one after another or, where a step is too small to share, as a pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilestep.ir.types import arithmetic_type
from tilestep.ops.copying import add_copy
from tilestep.ops.recurrent.forward import Results
from tilestep.ops.recurrent.layer import Layer, add_layer, prepared, problem_of, schedule_for
from tilestep.ops.recurrent.rows import Rows
from tilestep.ops.recurrent.worker import Extras
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.system import caches

_MOST_STRETCHES, _MOST_LAUNCHES = 16, 96
_FEWEST_STEPS = 16  # in a stretch, for its input product to be a large one
_LAUNCH_SECONDS = 1e-6
_WORTH_A_PIPELINE = 0.9  # of the time without one


class _Level(NamedTuple):
    """A layer, and its part of the stack's buffers."""

    layer: Layer
    x: Buffer
    y: Buffer
    states: slice
    extras: Extras


def add_stack(
    program: Program,
    layers: Sequence[Layer],
    x: Buffer,
    rows: Rows,
    initial: Sequence[Buffer | None],
    y: Buffer,
    final: Sequence[Buffer],
    extras: Extras,
) -> None:
    """`y` is [steps, batch, directions, output]; states and `extras.keep` hold each layer's directions in turn along
    their first axis."""
    levels = list(_levels(program, layers, x, y, extras))
    if stretches := _stretches_for(program, levels, rows):
        return _add_pipeline(program, levels, rows, initial, final, stretches)
    with program.reusing_temporaries() as free:
        for layer, x, y, own, extras in levels:
            free()
            results = Results(y, [state.view(own) for state in final])
            add_layer(program, layer, x, rows, [state and state.view(own) for state in initial], results, extras)


def _levels(program: Program, layers: Sequence[Layer], x: Buffer, y: Buffer, extras: Extras) -> Iterator[_Level]:
    directions, width, leading = layers[0].directions, layers[0].sizes.output, x.shape[:2]
    between = [program.temporary((*leading, directions * width), x.dtype) for _ in layers[1:3]]
    for number, layer in enumerate(layers):
        own = slice(number * directions, (number + 1) * directions)
        source = between[(number - 1) % 2] if number else x
        target = between[number % 2].split(2, directions, width) if number < len(layers) - 1 else y
        yield _Level(layer, source, target, own, extras._replace(keep=extras.keep and extras.keep.view(own)))


@contextmanager
def _one_thread_each(program: Program) -> Iterator[None]:
    threads, program.threads = program.threads, 1
    yield
    program.threads = threads


def _stages(layers: int, stretches: int, threads: int) -> Iterator[list[tuple[int, int]]]:
    """The (layer, stretch) pairs that run together. Those with the most still to come after them go first."""
    done = [0] * layers
    while done[-1] < stretches:
        ready = [n for n in range(layers) if done[n] < (done[n - 1] if n else stretches)]
        chosen = sorted(sorted(ready, key=lambda n: n + done[n])[:threads])
        yield [(n, done[n]) for n in chosen]
        for n in chosen:
            done[n] += 1


def _stretches_for(program: Program, levels: Sequence[_Level], rows: Rows) -> int:
    """How many stretches to cut the steps into, or 0 if a pipeline would not pay."""
    layer, count = levels[0].layer, len(levels)
    if min(count, program.threads, rows.batch + 1) < 2 or layer.directions > 1 or rows.steps < 4 * _FEWEST_STEPS:
        return 0
    problem = problem_of(layer, levels[0].x, rows)
    if problem.hidden_bytes > caches().l2 * 3 // 4:
        return 0
    in_turn = sum(schedule_for(program, level.layer, level.x, rows).elapsed for level in levels)
    with _one_thread_each(program):
        alone = [schedule_for(program, level.layer, level.x, rows) for level in levels]
    if alone[0].groups > 1:
        return 0

    def seconds(stretches: int) -> float:
        stages = _stages(count, stretches, program.threads)
        return sum(max(alone[n].seconds for n, _ in stage) / stretches + _LAUNCH_SECONDS for stage in stages)

    most = min(_MOST_STRETCHES, max(4, _MOST_LAUNCHES // count), problem.steps // _FEWEST_STEPS)
    best = min((most, most // 2), key=seconds)
    return best if seconds(best) < _WORTH_A_PIPELINE * in_turn else 0


def _add_pipeline(
    program: Program,
    levels: Sequence[_Level],
    rows: Rows,
    initial: Sequence[Buffer | None],
    final: Sequence[Buffer],
    stretches: int,
) -> None:
    """A layer runs a stretch of steps while the one below is further on. The states stay unrounded in between."""
    program.note(f"pipeline: the {len(levels)} layers run side by side on a thread each, in {stretches} stretches.")
    carried = [program.temporary(state.shape, arithmetic_type(state.dtype)) for state in final]
    for given, carry in zip(initial, carried, strict=True):
        add_copy(program, given, carry)
    stages = list(_stages(len(levels), stretches, program.threads))
    with _one_thread_each(program):
        levels = [level._replace(layer=prepared(program, level.layer, level.x, rows)) for level in levels]
        for stage in stages:
            for place, (number, stretch) in enumerate(stage):
                layer, x, y, own, extras = levels[number]
                states = [carry.view(own) for carry in carried]
                part = rows._replace(turns=(rows.steps * stretch // stretches, rows.steps * (stretch + 1) // stretches))
                add_layer(program, layer, x, part, states, Results(y, states), extras, alongside=place > 0)
    for carry, state in zip(carried, final, strict=True):
        add_copy(program, carry, state)
