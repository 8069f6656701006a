"""Learns what a step does by making the loop's first steps. If it cannot be compiled, the loop just goes on."""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.runtime.memo import PlanCache
from tilestep.torch import internals
from tilestep.torch.scan.closure import Reach, State
from tilestep.torch.scan.loop import Loop
from tilestep.torch.scan.nests import Structure, flatten, mapped, others
from tilestep.torch.scan.recorder import Recorder
from tilestep.torch.scan.recording import Recording, type_name
from tilestep.torch.scan.watching import Line, Obstacle, Watcher

_numbers: PlanCache[list[float | None]] = PlanCache(256)  # for each recording: those that have never changed


@dataclass(frozen=True, eq=False)
class Recorded:
    recording: Recording
    sizes: tuple[int, ...]
    closed: list[int]  # where the other inputs are among the tensors that the step reaches
    numbers: list[Tensor]  # the last input, if there is one
    structure: Structure  # of (carry, y)
    shapes: list[int]  # for each y, its rank and then its sizes
    lines: dict[int, Line | None]


class Probed(NamedTuple):
    outcome: Recorded | Obstacle | None  # None if that is unclear
    steps: int  # that it took


def probe(loop: Loop, reach: Reach, roots: list[Any]) -> tuple[Probed, State]:
    # A custom function shows only where its inputs need gradients, and that can take some steps to spread.
    while True:
        watcher, before = Watcher(reach, roots), [tensor.requires_grad for tensor in flatten(loop.carry)[0]]
        outcome = sys.call_tracing(_probe_step, (loop, watcher))  # at a debugger's prompt, tracing is off
        after = [tensor.requires_grad for tensor in flatten(loop.carry)[0]]
        may_hide = isinstance(outcome, Recorded) and watcher.calls_functions and torch.is_grad_enabled()
        if not may_hide or all(map(operator.ge, before, after)):
            return Probed(outcome, len(loop.ys)), watcher.state
        if loop.is_done or any(map(operator.gt, before, after)):
            return Probed(None, len(loop.ys)), watcher.state


def _probe_step(loop: Loop, watcher: Watcher) -> Recorded | Obstacle:
    carry, x = mapped(lambda tensor: tensor.view_as(tensor), loop.carry), loop.next_x()  # each its own object
    arguments, form = flatten((carry, x))[0], _form(carry)
    recorder = Recorder(watcher, arguments)
    with _without_cached_casts(), unhooked(), watcher.watching():
        with recorder:
            carry, y, stop = loop.call(carry, x)
        references = list(map(recorder.reference, flatten((carry, y, stop))[0]))
        if not watcher.obstacle:
            recorder.add_rules()
    loop.accept(carry, y, None if isinstance(stop, Tensor) and internals.has_no_values(stop) else stop)

    places = {id(tensor): place for place, tensor in enumerate(watcher.state.tensors)}
    closed = [places.get(id(tensor), -1) for tensor in recorder.inputs[len(arguments) :]]
    ys, y_structure = flatten(y)
    if _form(carry) != form:
        watcher.refuse("it changes the carry's shapes or types, or something in it that is no tensor", may_pass=True)
    if others(y_structure):
        watcher.refuse("its y holds something other than tensors")
    if loop.until and not isinstance(stop, Tensor):
        watcher.refuse("until gives no tensor")
    if -1 in closed:
        watcher.refuse("it uses a tensor that does not come from an operation, or from what it closes over")
    if watcher.obstacle:
        return watcher.obstacle
    fields = {
        "carried": len(arguments) - len(loop.xs),
        "scanned": len(loop.xs),
        "stops": loop.until is not None,
        "instructions": recorder.instructions,
        "results": references,
        "types": [type_name(tensor.dtype) for tensor in ys],
    }
    steady = _numbers.get(json.dumps(fields), lambda: list(recorder.numbers))
    steady[:] = [old if repr(old) == repr(new) else None for old, new in zip(steady, recorder.numbers, strict=True)]
    changing = [number for old, number in zip(steady, recorder.numbers, strict=True) if old is None]
    return Recorded(
        Recording(json.dumps(fields | {"numbers": steady}, separators=(",", ":"))),
        tuple(recorder.sizes),
        closed,
        [torch.tensor(changing, dtype=torch.float64, device="cpu")] if changing else [],
        flatten((carry, y))[1],
        [size for y in ys for size in (y.dim(), *y.shape)],
        recorder.lines,
    )


def _form(carry: Any) -> Any:
    tensors, structure = flatten(carry)
    return structure, [(tensor.shape, tensor.dtype) for tensor in tensors]


def unhooked() -> AbstractContextManager[Any]:
    """`torch.utils.checkpoint` must see the same tensors saved whether or not a call probes its step."""
    if not internals.has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """A weight that autocast had narrowed before would come from nowhere."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
