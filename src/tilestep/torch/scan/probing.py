"""Learns what a step does by making the loop's first steps. If it cannot be compiled, the loop just goes on."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.runtime.memo import PlanCache
from tilestep.torch.internals import flatten, map_tensors
from tilestep.torch.scan.closure import Reach, State
from tilestep.torch.scan.loop import Loop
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
    structure: Any  # of (carry, y)
    others: list[Any]  # its leaves, with `Tensor` for each of those
    lines: dict[int, Line | None]


class Probed(NamedTuple):
    outcome: Recorded | Obstacle | None  # None if that is unclear
    state: State
    results: list[Tensor]
    calls_functions: bool = False


def probe(loop: Loop, reach: Reach, roots: list[Any]) -> Probed:
    # A custom function shows only where its inputs need gradients, and that can take some steps to spread.
    while True:
        before = [tensor.requires_grad for tensor in _tensors(loop.carry)]
        probed = _probe_step(loop, reach, roots)
        after = [tensor.requires_grad for tensor in _tensors(loop.carry)]
        if not isinstance(probed.outcome, Recorded) or not probed.calls_functions or before == after:
            return probed
        if len(loop.ys) == 1 and all(map(operator.ge, before, after)):
            return probed
        if loop.is_done or len(loop.ys) > len(before) or any(map(operator.gt, before, after)):
            return probed._replace(outcome=None)


def _probe_step(loop: Loop, reach: Reach, roots: list[Any]) -> Probed:
    carry, x = map_tensors(lambda tensor: tensor.view_as(tensor), loop.carry), loop.next_x()  # each its own object
    watcher, (old, old_structure) = Watcher(reach, roots), flatten(carry)
    arguments, kinds = _tensors((carry, x)), list(map(_kind, old))
    recorder = Recorder(watcher, arguments)
    with _without_cached_casts(), watcher.watching():
        with recorder:
            carry, y, stop = loop.call(carry, x)
        results = _tensors((carry, y, stop))
        references = list(map(recorder.reference, results))
        if not watcher.obstacle:
            recorder.add_rules()
    loop.accept(carry, y, stop)

    places = {id(tensor): place for place, tensor in enumerate(watcher.state.tensors)}
    closed = [places.get(id(tensor), -1) for tensor in recorder.inputs[len(arguments) :]]
    new, new_structure = flatten(carry)
    leaves, structure = flatten((carry, y))
    if new_structure != old_structure or list(map(_kind, new)) != kinds:
        watcher.refuse("it changes the carry's shapes or types, or something in it that is no tensor", may_pass=True)
    if not all(isinstance(leaf, Tensor | None) for leaf in leaves[len(new) :]):
        watcher.refuse("its y holds something other than tensors")
    if loop.until and not isinstance(stop, Tensor):
        watcher.refuse("until gives no tensor")
    if -1 in closed:
        watcher.refuse("it uses a tensor that does not come from an operation, or from what it closes over")
    if watcher.obstacle:
        return Probed(watcher.obstacle, watcher.state, [])
    fields = {
        "carried": len(_tensors(carry)),
        "scanned": len(_tensors(x)),
        "stops": loop.until is not None,
        "instructions": recorder.instructions,
        "results": references,
        "types": [type_name(tensor.dtype) for tensor in _tensors(y)],
    }
    steady = _numbers.get(json.dumps(fields), lambda: list(recorder.numbers))
    steady[:] = [old if repr(old) == repr(new) else None for old, new in zip(steady, recorder.numbers, strict=True)]
    changing = [number for old, number in zip(steady, recorder.numbers, strict=True) if old is None]
    recorded = Recorded(
        Recording(json.dumps(fields | {"numbers": steady}, separators=(",", ":"))),
        tuple(recorder.sizes),
        closed,
        [torch.tensor(changing, dtype=torch.float64, device="cpu")] if changing else [],
        structure,
        [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves],
        recorder.lines,
    )
    return Probed(recorded, watcher.state, results, watcher.calls_functions and torch.is_grad_enabled())


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(nest)[0] if isinstance(leaf, Tensor)]


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return (type(leaf), leaf) if isinstance(leaf, int | float | str | None) else object()


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """A weight that autocast had narrowed before would come from nowhere."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
