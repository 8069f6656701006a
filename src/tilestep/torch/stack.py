"""Layers on top of each other, with the shapes of `torch.nn.LSTM`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tilestep.ops.recurrent import TORCH_NAMES, add_call, read_layers, torch_name
from tilestep.runtime.program import Program
from tilestep.torch import operators, programs  # noqa: F401 (registers the operators)
from tilestep.torch.cells import CELLS
from tilestep.torch.layer import Options, checked_batch, run_layer
from tilestep.torch.routes import DIRECT, needs_gradient


class Stacking(NamedTuple):
    options: Options
    layers: int
    dropout: float  # between layers; 0 unless training


def run_stack(
    route: str,
    stacking: Stacking,
    given: dict[str, Tensor],
    weights: Mapping[str, Tensor],
    shortcut: Hashable | None = None,
) -> Sequence[Tensor]:
    """`given` holds "x" and the other arguments that are not weights, as `Form` names them, with the states and "keep"
    of all layers along their first axis. `weights` has PyTorch's names. The results are as `Form.results`."""
    options, layers, dropout = stacking
    tensors = [*given.values(), *weights.values()]
    if route == DIRECT and not tensors[0].is_cuda and not dropout and not options.save and not needs_gradient(tensors):
        details = options, len(given), checked_batch(given, options.batch_first)
        return programs.run(
            _add_inference, details, (*given, *weights), tensors, shortcut=shortcut, axes=options.step_axes
        )
    x, cell = given["x"], CELLS[options.cell]
    if x.dim() != 2 or "batch_sizes" in given:
        return _layer_by_layer(route, stacking, given, weights)
    axes = dict.fromkeys(cell.sequence_inputs, 0)
    batched = {name: t if name == "lengths" else t.unsqueeze(axes.get(name, 1)) for name, t in given.items()}
    upright = Stacking(options._replace(batch_first=False), layers, dropout)
    return [result.squeeze(1) for result in _layer_by_layer(route, upright, batched, weights)]


def _add_inference(program: Program, options: Options, arguments: int, packed: int | None) -> None:
    buffers = list(programs.inputs_of(program).items())
    weights = dict(buffers[arguments:])
    layers, first = read_layers(CELLS[options.cell], weights), weights["weight_ih_l0"]
    add_call(program, layers, dict(buffers[:arguments]), first.shape[1], first.dtype, packed, options.batch_first)


def _layer_by_layer(
    route: str, stacking: Stacking, given: dict[str, Tensor], weights: Mapping[str, Tensor]
) -> Sequence[Tensor]:
    options, layers, dropout = stacking
    cell, directions = CELLS[options.cell], options.directions
    by_layer = [name for name in ("keep", *[f"{state}0" for state in cell.states]) if name in given]
    pieces = {name: given[name].split(directions) for name in by_layer} if layers > 1 else {}
    x, others = given["x"], []
    for number in range(layers):
        if number and dropout:
            x = _dropped(x, dropout, options.batch_first and x.dim() == 3)
        own = given | {"x": x} | {name: parts[number] for name, parts in pieces.items()}
        for d in range(directions):
            for part in (*TORCH_NAMES, *cell.params):
                if (name := torch_name(part, number, d)) in weights:
                    own[part + "_reverse" * d] = weights[name]
        x, *rest = run_layer(route, options, own)
        others.append(rest)
    if layers == 1:
        return [x, *others[0]]
    return [x, *[torch.cat(parts, 0 if i < len(cell.states) else -1) for i, parts in enumerate(zip(*others))]]  # noqa: B905


def _dropped(x: Tensor, chance: float, batch_first: bool) -> Tensor:
    """Draws with the steps outermost, so that a seed drops the units that it does in `torch.nn`."""
    if not batch_first:
        return functional.dropout(x, chance)
    return x * functional.dropout(x.new_ones(x.shape[1], x.shape[0], x.shape[2]), chance).transpose(0, 1)
