"""A `Recurrence` on tensors: its checks, and its layers one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tilestep.ops.recurrent import INDICES, TORCH_NAMES, Signature, torch_name
from tilestep.recurrent import Recurrence
from tilestep.torch.plans import layout_of

RunLayer = Callable[[Recurrence, dict[str, Tensor]], Sequence[Tensor]]


def with_indices(recurrence: Recurrence, given: Mapping[str, Tensor]) -> Recurrence:
    """Checks the lengths or batch sizes that are on the CPU, and sets the packed batch. A trace has no lengths."""
    names = ["batch_sizes"] if torch.jit.is_tracing() or torch.compiler.is_compiling() else INDICES
    indices = {name: given[name].tolist() for name in names if name in given and given[name].is_cpu}
    return recurrence.with_indices(given["x"].shape, **indices) if indices else recurrence


def signature_of(recurrence: Recurrence, given: Mapping[str, Tensor]) -> Signature:
    layouts = {name: layout_of(name, tensor) for name, tensor in given.items()}
    if torch.jit.is_tracing():  # which makes tensors of sizes
        layouts = {name: layout._replace(shape=tuple(map(int, layout.shape))) for name, layout in layouts.items()}
    return recurrence.check(layouts)


def layer_by_layer(run: RunLayer, stack: Recurrence, given: Mapping[str, Tensor], dropout: float = 0.0) -> list[Tensor]:
    cell, directions, layer = stack.cell, stack.directions, stack._replace(layers=1)
    parts = [(part, d) for d in range(directions) for part in (*TORCH_NAMES, *cell.params)]
    weights = [torch_name(part, number, d) for number in range(stack.layers) for part, d in parts]
    shared = {name: tensor for name, tensor in given.items() if name not in weights}
    stacked = [name for name in cell.layer_inputs if name in given]
    pieces = {name: given[name].split(directions) for name in stacked}
    x, others = given["x"], []
    for number in range(stack.layers):
        if number and dropout:
            x = _dropped(x, dropout, bool(stack.step_axis(x.shape)))
        own = shared | {"x": x} | {name: pieces[name][number] for name in stacked}
        for part, d in parts:
            if (name := torch_name(part, number, d)) in given:
                own[torch_name(part, 0, d)] = given[name]
        x, *rest = run(layer, own)
        others.append(rest)
    by_result = enumerate(zip(*others, strict=True))
    return [x, *[torch.cat(each, 0 if i < len(cell.states) else -1) for i, each in by_result]]


def _dropped(x: Tensor, chance: float, batch_first: bool) -> Tensor:
    """Draws with the steps outermost, so that a seed drops the units that it does in `torch.nn`."""
    if not batch_first:
        return functional.dropout(x, chance)
    return x * functional.dropout(x.new_ones(x.shape[1], x.shape[0], *x.shape[2:]), chance).transpose(0, 1)
