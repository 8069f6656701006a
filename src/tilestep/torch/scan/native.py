"""Runs a recorded step: directly, or as an operator that `torch.export` keeps whole."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.runtime.program import Layout
from tilestep.torch.differentiable import SIZES, Differentiable, pulled_back
from tilestep.torch.plans import Run
from tilestep.torch.routes import DIRECT, needs_gradient, route_of
from tilestep.torch.scan.playback import in_graph, in_torch
from tilestep.torch.scan.recording import Recording


def _lengths(inputs: Mapping[str, Layout], threads: int, wanted: Any, recording: Recording, *_: Any) -> dict[str, Any]:
    """The axes that are symbols from the first call: time, and what looks like the length of an attention memory."""
    names = [name for name in inputs if name != SIZES]
    carried, first_closed = recording["carried"], recording["carried"] + recording["scanned"]
    axes: dict[str, Any] = dict.fromkeys(names[carried:first_closed], 0)
    shapes = {name: inputs[name].shape[1:] if name in axes else inputs[name].shape for name in names}
    batch = next((shapes[name][0] for name in names[:carried] if shapes[name]), 0)
    # A memory has the batch on one of its first two axes, and on the other a size that nothing else has.
    memories = {
        name: 1 - shapes[name].index(batch)
        for name in names[first_closed:]
        if len(shapes[name]) > 1 and shapes[name][:2].count(batch) == 1
    }
    taken = {1} | {n for name, shape in shapes.items() for axis, n in enumerate(shape) if axis != memories.get(name)}
    memories = {name: axis for name, axis in memories.items() if shapes[name][axis] not in taken}
    free = {shapes[name][axis] * rows for name, axis in memories.items() for rows in (1, batch)} - taken
    sizes = [axis for axis, size in enumerate(inputs[SIZES].shape) if axis == 1 or (axis and size in free)]
    return axes | memories | {SIZES: sizes}


_scans = Differentiable(in_graph, in_torch, symbolic=_lengths)


def _named(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"tensor {number}": tensor for number, tensor in enumerate(tensors)}


def prepare(recording: Recording, tensors: Sequence[Tensor], sizes: tuple[int, ...], reverse: bool) -> Run:
    """A function from tensors like these to the last carry and the ys. The first size is the length."""
    if not recording["stops"]:
        return _scans.prepare(_named(tensors), recording, reverse, False, sizes=sizes)
    with torch.no_grad():
        find_end = _scans.prepare(_named(tensors), recording, reverse, True, sizes=sizes)
    carried, scanned = recording["carried"], recording["scanned"]

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        *results, count = find_end(tensors)
        made = int(count)
        steps = slice(sizes[0] - made, None) if reverse else slice(made)
        if not needs_gradient(tensors):
            return [*results[:carried], *[y[steps] for y in results[carried:]]]
        del results
        cut = [x[steps] if 0 <= place - carried < scanned else x for place, x in enumerate(tensors)]
        return _scans(_named(cut), recording, reverse, False, sizes=(made, *sizes[1:]))

    return run


recording_of = functools.lru_cache(256)(Recording)


@torch.library.custom_op("tilestep::scan", mutates_args=())
def scan(tensors: list[Tensor], recording: str, sizes: list[int], reverse: bool, shapes: list[int]) -> list[Tensor]:
    """`shapes` has, for each y, its rank and then its sizes. Exported programs hold calls of this."""
    with torch.no_grad():
        return list(prepare(recording_of(recording), tensors, tuple(sizes), reverse)(tensors))


def blank_results(tensors: list[Tensor], text: str, sizes: list[int], reverse: bool, shapes: list[int]) -> list[Tensor]:
    recording, numbers = recording_of(text), iter(shapes)
    length = torch.library.get_ctx().new_dynamic_size(min=1) if recording["stops"] else sizes[0]
    carry = [x.new_empty(x.shape) for x in tensors[: recording["carried"]]]
    ys = [(length, *[next(numbers) for _ in range(next(numbers))]) for _ in recording["types"]]
    return [
        *carry,
        *[
            tensors[0].new_empty(shape, dtype=getattr(torch, name))
            for shape, name in zip(ys, recording["types"], strict=True)
        ],
    ]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, *ctx.arguments = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    """The operator keeps no tape, so the forward pass is run again."""
    text, sizes, reverse, _ = ctx.arguments
    recording = recording_of(text)

    def again(*tensors: Tensor) -> Sequence[Tensor]:
        if route_of(tensors) == DIRECT or recording["stops"]:
            return prepare(recording, tensors, tuple(sizes), reverse)(tensors)
        return in_torch(_named(tensors), recording, reverse, False, sizes)

    return pulled_back(again, ctx.saved_tensors, seeds), None, None, None, None


scan.register_fake(blank_results)
scan.register_autograd(_backward, setup_context=_setup_context)
