"""The public function, and which way a call goes."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import tilestep.graph as g
from tilestep.runtime.memo import PlanCache
from tilestep.torch import internals
from tilestep.torch.plans import OUR_TYPES, shortcut_key
from tilestep.torch.routes import DIRECT, OPERATOR, route_of
from tilestep.torch.scan import native
from tilestep.torch.scan.closure import Reach, State
from tilestep.torch.scan.loop import Loop, Step, with_rows
from tilestep.torch.scan.nests import flatten, others, unflatten
from tilestep.torch.scan.playback import Untranslatable
from tilestep.torch.scan.probing import Probed, Recorded, probe, unhooked
from tilestep.torch.scan.watching import Line, Obstacle, callers_line

Results = tuple[Any, Any]
_SETTLING_STEPS = 2  # in which a carry may grow to its full shape, or a cache be filled
_MOST_KEYS, _GUARDS_PER_KEY = 512, 4


@dataclass
class _Known:
    """About the steps that have the same code."""

    reach: Reach = field(default_factory=Reach)
    probes: PlanCache[list[Probed]] = field(default_factory=lambda: PlanCache(_MOST_KEYS))
    shortcuts: PlanCache[list[tuple[Callable[..., bool], Callable[[list[Tensor]], Results]]]] = field(
        default_factory=lambda: PlanCache(_MOST_KEYS)
    )
    warned: set[Line | None] = field(default_factory=set)


_known: PlanCache[_Known] = PlanCache(_MOST_KEYS)


def scan(
    step: Step,
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    lengths: Tensor | Sequence[int] | None = None,
    reset: Tensor | None = None,
    until: Callable[[Any], Tensor] | None = None,
) -> Results:
    """`carry, y = step(carry, x)` for each x along axis 0 of `xs`. Gives the last carry, and the ys stacked on axis 0.

    `carry`, `xs` and `y` are tensors or nests of them. With no `xs`, give `length`. Rows skip the steps past their
    `lengths`, and their carry is zeroed before the steps where `reset` is not 0. The scan ends after the first step for
    which `until(carry)` is true.
    """
    is_traced = torch.compiler.is_dynamo_compiling()
    if is_traced and not internals.wants_one_graph():
        return _outside_dynamo(
            step, carry, xs, length=length, reverse=reverse, lengths=lengths, reset=reset, until=until
        )
    own: Any = step
    if lengths is not None or reset is not None:
        step, xs = with_rows(step, xs, length, lengths, reset)
    loop = Loop(step, carry, xs, length, bool(reverse), until)
    if is_traced:
        return loop.finish()
    while isinstance(own, functools.partial):
        own = own.func
    return _run(loop, _known.get(getattr(own, "__code__", own.__class__), _Known))


_outside_dynamo = internals.without_dynamo(scan)


def _run(loop: Loop, known: _Known, settling: int = _SETTLING_STEPS) -> Results:
    carry, structure = flatten(loop.carry)
    given = carry + loop.xs
    if (leaves := others(structure)) and not all(isinstance(leaf, int | float | str) for leaf in leaves):
        reason = "its carry holds an object that is no tensor, tuple, list or dict"
        _warn(Obstacle(reason, None), known)
        return loop.finish()
    roots = [loop.step, loop.until, *carry]  # for the step can tell which of those are tensors that it closes over
    state = known.reach.state(roots)
    if shortcut := _shortcut_key(loop, structure, state):
        tensors = given + state.tensors
        for fits, run in known.shortcuts.get(shortcut, list):
            if fits(*tensors):
                return run(tensors)
    if not given or loop.length < 2 or any([0 in x.shape for x in given]) or (route := _route(given)) is None:
        return loop.finish()

    remembered = [] if route == OPERATOR else known.probes.get(_key(loop, structure, given, state), list)
    if not remembered:
        probed, state = probe(loop, known.reach, roots)
        if isinstance(probed.outcome, Obstacle) and probed.outcome.may_pass:
            if settling and not loop.is_done:
                return loop.joined(*_run(loop.rest(), known, settling - 1))
        elif route == DIRECT:
            remembered = known.probes.get(_key(loop, structure, given, state), list)
        remembered[:] = [probed]
    outcome, steps = remembered[0]
    if isinstance(outcome, Recorded):
        try:
            if results := _natively(loop, known, outcome, structure, given, state):
                return results
        except g.Unsupported as error:
            made = error.made if isinstance(error, Untranslatable) else 0
            outcome = Obstacle(str(error), outcome.lines.get(made))
            remembered[0] = Probed(outcome, steps)
    if isinstance(outcome, Obstacle):
        _warn(outcome, known)
    with unhooked():
        loop.advance(steps)
    return loop.finish()


def _natively(
    loop: Loop, known: _Known, recorded: Recorded, structure: Any, given: list[Tensor], state: State
) -> Results | None:
    sizes, reverse = (loop.length, *recorded.sizes), loop.reverse
    places = [*range(len(given)), *[len(given) + place for place in recorded.closed]]

    def used(tensors: list[Tensor]) -> list[Tensor]:
        return [*map(tensors.__getitem__, places), *recorded.numbers]

    tensors = given + state.tensors
    if (route := _route(used(tensors))) is None:
        return None
    if route == OPERATOR:
        results = native.scan(used(tensors), recorded.recording.text, sizes, reverse, recorded.shapes)
        return unflatten(results, recorded.structure)
    prepared = native.prepare(recorded.recording, used(tensors), sizes, reverse)

    def run(tensors: list[Tensor]) -> Results:
        return unflatten(prepared(used(tensors)), recorded.structure)

    if (shortcut := _shortcut_key(loop, structure, state)) and _route(tensors):
        runs = known.shortcuts.get(shortcut, list)
        runs[:] = [(internals.guard_of(tensors), run), *runs[: _GUARDS_PER_KEY - 1]]
    return run(tensors)


def _route(tensors: Sequence[Tensor]) -> str | None:
    """None for the loop."""
    is_plain = all([x.is_cpu and x.dtype in OUR_TYPES and x.layout is torch.strided for x in tensors])
    return route if is_plain and (route := route_of(tensors)) in (DIRECT, OPERATOR) else None


def _settings(loop: Loop, structure: Any, state: State) -> tuple[Hashable, ...]:
    """All that the step's operations depend on, but for the tensors."""
    autocast = internals.is_autocast_on() and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return state.values, structure, loop.structure, autocast, torch.get_default_dtype()


def _shortcut_key(loop: Loop, structure: Any, state: State) -> Hashable:
    return shortcut_key(*_settings(loop, structure, state), loop.length, loop.reverse)


def _key(loop: Loop, structure: Any, given: Sequence[Tensor], state: State) -> Hashable:
    """Which leaves out the number of steps."""
    carry = given[: len(given) - len(loop.xs)]
    shapes = [x.shape for x in (*carry, *state.tensors)] + [x.shape[1:] for x in loop.xs]
    kinds = [(x.dtype, x.requires_grad, x.is_cpu) for x in (*given, *state.tensors)]
    return *_settings(loop, structure, state), *shapes, *kinds, torch.is_grad_enabled()


def _warn(obstacle: Obstacle, known: _Known) -> None:
    if obstacle.line not in known.warned:
        known.warned.add(obstacle.line)
        filename, number = obstacle.line or callers_line()
        text = f"scan runs its step as a Python loop, because {obstacle.reason}"
        warnings.warn_explicit(text, UserWarning, filename, number)
