"""A recurrence as ordinary PyTorch operations, a step at a time. Slow, but every transform and device has it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilestep.ops.recurrent import TORCH_NAMES, PlainStep, Signature
from tilestep.recurrent import Recurrence
from tilestep.torch.layers import layer_by_layer, signature_of, with_indices
from tilestep.torch.meanings import MEANINGS, widened
from tilestep.torch.plans import OUR_TYPES


class _Step(PlainStep):
    def apply_cell(
        self, x: Sequence[Any], u: Sequence[Any], states: Sequence[Any], extras: Mapping[str, Any], taken: Any = None
    ) -> dict[str, Any]:
        """The cell may give NaN in a skipped row, and a gradient of zero would not cancel that.

        So such a row is given the values of one that is taken, and no gradient goes back from it.
        """
        if taken is None or not taken.shape[0]:
            return super().apply_cell(x, u, states, extras)
        used = taken.any(1, keepdim=True)
        example, any_used = used.int().argmax(0), used.any()

        def by_row(tensor: Tensor) -> Tensor:
            return torch.where(used, tensor, tensor.detach().index_select(0, example))

        extras = {
            name: torch.where(any_used, extra, extra.detach()) if name in self.cell.params else by_row(extra)
            for name, extra in extras.items()
        }
        return super().apply_cell([*map(by_row, x)], [*map(by_row, u)], [*map(by_row, states)], extras)


def run_loop(recurrence: Recurrence, given: Mapping[str, Tensor]) -> list[Tensor]:
    """Gives `recurrence.results`. It checks the call as the kernels do, where PyTorch's operations would broadcast."""
    recurrence = with_indices(recurrence, given)
    signature, cell, x = signature_of(recurrence, given), recurrence.cell, given["x"]
    if recurrence.layers > 1:
        return layer_by_layer(run_loop, recurrence, given)
    counts, swapped = (
        given["batch_sizes"].tolist() if "batch_sizes" in given else None,
        signature.axes == ("batch", "steps"),
    )

    def by_step(tensor: Any) -> Any:
        if counts is None:
            return tensor.transpose(0, 1) if swapped else signature.by_step(tensor)
        return torch.stack(
            [torch.cat([p, p.new_zeros(counts[0] - len(p), *p.shape[1:])]) for p in tensor.split(counts)]
        )

    def as_given(tensor: Tensor) -> Tensor:
        if counts is None:
            return tensor.transpose(0, 1) if swapped else tensor
        return torch.cat([rows[:count] for rows, count in zip(tensor.unbind(), counts, strict=True)])

    views: dict[str, Any] = dict.fromkeys(["x", "mask", "reset", *cell.step_inputs], by_step)
    views |= dict.fromkeys(cell.sequence_inputs, signature.by_sequence)
    views |= dict.fromkeys(["keep", *(f"{state}0" for state in cell.states)], signature.by_layer)
    tensors = {name: widened(views[name](tensor) if name in views else tensor) for name, tensor in given.items()}
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        live = _live_rows(tensors)
        directions = [_run_direction(signature, tensors, live, d) for d in range(recurrence.directions)]
    results = []
    for name, shape in signature.shapes.items():
        parts = [direction[name] for direction in directions]
        result = torch.stack(parts) if name in cell.states else as_given(torch.cat(parts, 2))
        results.append(result.flatten(0, -len(shape)).to(x.dtype).contiguous())  # without the axes that were added
    return results


def _live_rows(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """[steps, batch, 1]: whether each sequence has yet to end. None if all are of full length."""
    (steps, batch, _), device = tensors["x"].shape, tensors["x"].device
    if "batch_sizes" in tensors:
        return (torch.arange(batch, device=device) < _moved(tensors["batch_sizes"], device)[:, None])[..., None]
    if "lengths" in tensors:
        return (torch.arange(steps, device=device)[:, None] < _moved(tensors["lengths"], device))[..., None]
    return None


def _moved(numbers: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU would wait for it, and could not be captured in a graph. Filling does neither."""
    if device == numbers.device or not numbers.is_cpu or not numbers.numel() or torch.compiler.is_compiling():
        return numbers.to(device)
    return torch.stack([torch.full((), number, device=device) for number in numbers.tolist()])


def _run_direction(
    signature: Signature, tensors: Mapping[str, Tensor], live: Tensor | None, d: int
) -> dict[str, Tensor]:
    recurrence, cell, x = signature.call, signature.cell, tensors["x"]
    if (_Step, x.dtype) not in cell.memo:
        cell.memo[_Step, x.dtype] = _Step(cell.definition, cell.sizes, OUR_TYPES[x.dtype], MEANINGS)
    step, (steps, batch, _) = cell.memo[_Step, x.dtype], x.shape
    weights: dict[str, Any] = {
        part: tensors.get(recurrence.weight_name(part, 0, d)) for part in (*TORCH_NAMES, *cell.params)
    }
    taken, reset = live, None
    if "mask" in tensors:
        taken = _both(live, torch.atleast_3d(tensors["mask"]) != 0)
    if "reset" in tensors:
        reset = _both(live, tensors["reset"][..., None] != 0)
    if taken is not None:  # NaN in the padding would reach the weights' gradient through a factor of 0
        x = torch.where(taken.any(2, keepdim=True), x, 0)

    def hidden_product(h: Tensor) -> Sequence[Tensor]:
        return functional.linear(h, weights["w_hh"], weights["b_hh"]).chunk(cell.hidden_gates, 1)

    from_x = functional.linear(x, weights["w_ih"], weights["b_ih"]).unbind()
    step_inputs = {name: tensors[name].unbind() for name in cell.step_inputs}
    fixed = {name: weights[name] for name in cell.params} | {name: tensors[name] for name in cell.sequence_inputs}
    keep = tensors["keep"][d].detach() if "keep" in tensors else None
    states = [
        tensors[f"{name}0"][d] if f"{name}0" in tensors else x.new_zeros(batch, width)
        for name, width in cell.states.items()
    ]
    shown = {"y": recurrence.cell.states[0]} | {f"gates.{name}": name for name in recurrence.save}
    history: list[Any] = [None] * steps
    for t in reversed(range(steps)) if recurrence.reverse or d else range(steps):
        extras = fixed | {name: values[t] for name, values in step_inputs.items()}
        flags = [None if flag is None else flag[t] for flag in (taken, reset)]
        gates = from_x[t].chunk(cell.gates, 1)
        states, history[t] = step(gates, states, extras, hidden_product, *flags, keep, shown.values())
    results = dict(zip(cell.states, states, strict=True))
    for result, name in shown.items():
        values = [named[name] for named in history]
        results[result] = torch.stack(values) if values else x.new_zeros(0, batch, cell.widths[name])
    return results


def _both(live: Tensor | None, flags: Tensor) -> Tensor:
    return flags if live is None else live & flags


def loop_gradients(recurrence: Recurrence, inputs: Mapping[str, Tensor], wanted: Sequence[str]) -> Sequence[Tensor]:
    """From the arguments, and "d" and the name of each result that has a gradient. They are differentiable in turn."""
    again = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():  # an operator's kernel starts with autograd switched off
        # A view apiece, so that arguments which are one tensor, or depend on each other, get their own shares.
        own = {name: inputs[name].view_as(inputs[name]).requires_grad_() for name in wanted}
        results = zip(recurrence.results, run_loop(recurrence, {**inputs, **own}), strict=True)
        pairs = [(result, inputs[f"d{name}"]) for name, result in results if f"d{name}" in inputs]
        outputs, seeds = [y for y, _ in pairs if y.requires_grad], [seed for y, seed in pairs if y.requires_grad]
        if not outputs:
            return [torch.zeros_like(tensor) for tensor in own.values()]
        return torch.autograd.grad(outputs, [*own.values()], seeds, create_graph=again, materialize_grads=True)
