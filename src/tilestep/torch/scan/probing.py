"""Learns what a step does by making the loop's first steps. If it cannot be compiled, the loop just goes on."""

from __future__ import annotations

import json
import operator
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.runtime.memo import PlanCache
from tilestep.torch import internals
from tilestep.torch.scan.closure import Reach, State
from tilestep.torch.scan.loop import Loop
from tilestep.torch.scan.nests import Structure, flatten, mapped, others, unflatten
from tilestep.torch.scan.recorder import Recorder, Reference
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
    """Makes steps until the carry is of a kind that has been recorded."""
    carries = []
    while True:
        watcher, before = Watcher(reach, roots), _wants_gradients(loop.carry)
        carries.append(loop.carry)
        outcome = sys.call_tracing(_probe_step, (loop, watcher))  # at a debugger's prompt, tracing is off
        if isinstance(outcome, Obstacle):
            return Probed(outcome, len(loop.ys)), watcher.state
        # A custom function shows only where its inputs need gradients, and that can take some steps to spread.
        after, may_hide = _wants_gradients(loop.carry), watcher.calls_functions and torch.is_grad_enabled()
        spreads = may_hide and not all(map(operator.ge, before, after))
        known = [_identities(loop, reach, carry) for carry in (*carries, _anonymous(loop.carry))]
        if not spreads and _identities(loop, reach, loop.carry) in known:
            return Probed(outcome, len(loop.ys)), watcher.state
        if loop.is_done or (spreads and any(map(operator.gt, before, after))):
            return Probed(None, len(loop.ys)), watcher.state


def _wants_gradients(carry: Any) -> list[bool]:
    return [tensor.requires_grad for tensor in flatten(carry)[0]]


def _anonymous(carry: Any) -> Any:
    """Each tensor is a new object."""
    return mapped(lambda tensor: tensor.view_as(tensor), carry)


def _identities(loop: Loop, reach: Reach, carry: Any) -> Hashable:
    """Which of its tensors are each other, or ones that the step closes over; and their classes and attributes."""
    return reach.state([loop.step, loop.until, *flatten(carry)[0]]).values


class _Watched(NamedTuple):
    recorder: Recorder
    results: tuple[Any, Any, Any]
    references: list[Reference]  # to the tensors among those

    def text(self, stand_ins: Mapping[int, int]) -> str:
        """With each input named by its `id`, or by that of the tensor that it stands in for."""
        recorder, structure = self.recorder, flatten(self.results)[1]
        names = [stand_ins.get(id(tensor), id(tensor)) for tensor in recorder.inputs]
        text = repr([recorder.instructions, recorder.sizes, recorder.numbers, self.references, structure])
        return re.sub(r"\{'input': (\d+)\}", lambda match: f"<{names[int(match[1])]}>", text)


def _watched(loop: Loop, watcher: Watcher, carry: Any, x: Any) -> _Watched:
    arguments, structure = flatten((carry, x))
    recorder, (carry, x) = Recorder(watcher, arguments), unflatten(arguments, structure)  # it may change a list
    with _without_cached_casts(), unhooked(), watcher.watching():
        with recorder:
            results = loop.call(carry, x)
        references = list(map(recorder.reference, flatten(results)[0]))
        if not watcher.obstacle:
            recorder.add_rules()
    return _Watched(recorder, results, references)


def _for_any_carry(loop: Loop, watcher: Watcher, carry: Any, x: Any, watched: _Watched) -> _Watched:
    """A recording in which each of the carry's tensors is an input of its own. It must do what the real step did."""
    anonymous = _anonymous(carry)
    if watcher.obstacle or _identities(loop, watcher.reach, carry) == _identities(loop, watcher.reach, anonymous):
        return watched
    stand_ins = dict(zip(*[map(id, flatten(each)[0]) for each in (anonymous, carry)], strict=True))
    with suppress(Exception):  # the loop would never have made this call
        general = _watched(loop, watcher, anonymous, x)
        if general.text(stand_ins) == watched.text({}):
            return general
    watcher.obstacle = Obstacle("it depends on which objects the carry's tensors are", None, may_pass=True)
    return watched


def _probe_step(loop: Loop, watcher: Watcher) -> Recorded | Obstacle:
    old, x = loop.carry, loop.next_x()
    arguments, form, wanted = flatten((old, x))[0], _form(old), _wants_gradients(old)
    watched = _watched(loop, watcher, old, x)
    carry, y, stop = watched.results
    loop.accept(carry, y, None if isinstance(stop, Tensor) and internals.has_no_values(stop) else stop)
    recorder, _, references = _for_any_carry(loop, watcher, old, x, watched)

    places = {id(tensor): place for place, tensor in enumerate(watcher.state.tensors)}
    closed = [places.get(id(tensor), -1) for tensor in recorder.inputs[len(arguments) :]]
    ys, y_structure = flatten(y)
    if _form(carry) != form:
        watcher.refuse("it changes the carry's shapes or types, or something in it that is no tensor", may_pass=True)
    if watcher.reads_requires_grad and _wants_gradients(carry) != wanted:
        watcher.refuse("it reads requires_grad, which changes in the carry", may_pass=True)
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
