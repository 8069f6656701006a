"""The public function, and which way a call goes."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import tilestep.graph as g
from tilestep.runtime.memo import PlanCache
from tilestep.torch import internals
from tilestep.torch.plans import OUR_TYPES
from tilestep.torch.routes import DIRECT, OPERATOR, route_of
from tilestep.torch.scan import native
from tilestep.torch.scan.closure import Reach, State
from tilestep.torch.scan.loop import Loop, Step, with_rows
from tilestep.torch.scan.playback import Untranslatable
from tilestep.torch.scan.probing import Recorded, probe
from tilestep.torch.scan.watching import Line, Obstacle

_SETTLING_STEPS = 2  # in which a carry may grow to its full shape, or a cache be filled


@dataclass
class _Known:
    """About the steps that have the same code."""

    reach: Reach = field(default_factory=Reach)
    outcomes: PlanCache[list[Any]] = field(default_factory=lambda: PlanCache(512))
    warned: set[Line | None] = field(default_factory=set)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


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
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each x along axis 0 of `xs`. Gives the last carry, and the ys stacked on axis 0.

    `carry`, `xs` and `y` are tensors or nests of them. With no `xs`, give `length`. Rows skip the steps past their
    `lengths`, and their carry is zeroed before the steps where `reset` is not 0. The scan ends after the first step for
    which `until(carry)` is true.
    """
    if torch.compiler.is_dynamo_compiling() and not internals.wants_one_graph():
        options = {"length": length, "reverse": reverse, "lengths": lengths, "reset": reset, "until": until}
        return _outside_dynamo(step, carry, xs, **options)
    length, own = _length((xs, reset), length), step
    if lengths is not None or reset is not None:
        step, xs = with_rows(step, xs, length, lengths, reset)
    loop = Loop(step, carry, xs, length, bool(reverse), until)
    if torch.compiler.is_dynamo_compiling():
        return loop.finish()
    while isinstance(own, functools.partial):
        own = own.func
    code = getattr(own, "__code__", type(own))
    return _run(loop, _known.get(code) or _known.setdefault(code, _Known()))


_outside_dynamo = internals.without_dynamo(scan)


def _length(xs: Any, length: int | None) -> int:
    leaves = [x for x in internals.flatten(xs)[0] if x is not None]
    for x in leaves:
        if not isinstance(x, Tensor) or not x.dim():
            found = "a tensor with no axes" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise TypeError(f"xs holds {found}; expected tensors with time on axis 0")
    found = [x.shape[0] for x in leaves] + ([] if length is None else [length])
    if not found:
        raise ValueError("give xs, or the number of steps as length")
    if not isinstance(found[-1], int | torch.SymInt) or found[-1] < 0 or any(each != found[0] for each in found):
        raise ValueError(f"xs, reset and length must agree on a number of steps, but they give {found}")
    return found[0]


def _run(loop: Loop, known: _Known, settling: int = _SETTLING_STEPS) -> tuple[Any, Any]:
    leaves, structure = internals.flatten((loop.carry, loop.xs))
    given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not given or loop.length < 2 or not _can_compile(given):
        return loop.finish()
    roots = [loop.step, loop.until, *[Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]]
    if route_of(given) == OPERATOR:
        return _export(loop, known, roots, given)
    state = known.reach.state(roots)
    remembered = known.outcomes.get(_key(loop, given, state), list)
    if remembered and remembered[0] == structure:
        outcome = remembered[1]
    else:
        outcome, state, _, _ = probe(loop, known.reach, roots)
        if isinstance(outcome, Obstacle) and outcome.may_pass and settling and not loop.is_done:
            return loop.joined(*_run(loop.rest(), known, settling - 1))
        remembered = known.outcomes.get(_key(loop, given, state), list)
        remembered[:] = (
            [structure, outcome] if isinstance(outcome, Recorded) or not (outcome and outcome.may_pass) else []
        )
    if isinstance(outcome, Recorded):
        tensors = [*given, *[state.tensors[place] for place in outcome.closed], *outcome.numbers]
        if not _can_compile(tensors) or route_of(tensors) != DIRECT:
            return loop.finish()
        try:
            return _rebuilt(
                outcome, native.run(outcome.recording, tensors, (loop.length, *outcome.sizes), loop.reverse)
            )
        except g.Unsupported as error:
            line = outcome.lines[error.made] if isinstance(error, Untranslatable) else None
            outcome = remembered[1] = Obstacle(str(error), line or next(iter(outcome.lines.values()), None))
    _warn(outcome, known)
    return loop.finish()


def _export(loop: Loop, known: _Known, roots: list[Any], given: list[Tensor]) -> tuple[Any, Any]:
    outcome, state, results, _ = probe(loop, known.reach, roots)
    if not isinstance(outcome, Recorded):
        _warn(outcome, known)
        return loop.finish()
    recording = outcome.recording
    tensors = [*given, *[state.tensors[place] for place in outcome.closed], *outcome.numbers]
    ys = results[recording["carried"] :][: len(recording["types"])]
    shapes = [size for y in ys for size in (y.dim(), *y.shape)]
    return _rebuilt(outcome, native.scan(tensors, recording.text, [loop.length, *outcome.sizes], loop.reverse, shapes))


def _can_compile(tensors: Sequence[Tensor]) -> bool:
    is_plain = all([x.is_cpu and x.dtype in OUR_TYPES and x.layout is torch.strided for x in tensors])
    return is_plain and route_of(tensors) in (DIRECT, OPERATOR)


def _key(loop: Loop, given: Sequence[Tensor], state: State) -> Hashable:
    """All that the step's operations depend on. That is not the number of steps."""
    first_x = len(given) - sum(x is not None for x in internals.flatten(loop.xs)[0])
    shapes = [
        x.shape[1:] if first_x <= place < len(given) else x.shape for place, x in enumerate([*given, *state.tensors])
    ]
    kinds = [(x.dtype, x.requires_grad, x.is_cpu) for x in (*given, *state.tensors)]
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return state.values, *shapes, *kinds, torch.is_grad_enabled(), autocast, torch.get_default_dtype()


def _rebuilt(recorded: Recorded, results: Sequence[Tensor]) -> tuple[Any, Any]:
    tensors = iter(results)
    return internals.unflatten(
        [next(tensors) if leaf is Tensor else leaf for leaf in recorded.others], recorded.structure
    )


def _warn(obstacle: Obstacle | None, known: _Known) -> None:
    if obstacle and obstacle.line not in known.warned:
        known.warned.add(obstacle.line)
        filename, number = obstacle.line or Line(__file__, 1)
        text = f"scan runs its step as a Python loop, because {obstacle.reason} ({filename}, line {number})"
        warnings.warn_explicit(text, UserWarning, filename, number)
