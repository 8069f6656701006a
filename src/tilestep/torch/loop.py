"""A recurrence as ordinary PyTorch operations, a step at a time. Slow, but every transform and device has it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tilestep.ops.recurrent import PlainCall, Signature
from tilestep.recurrent import Recurrence
from tilestep.torch.layers import signature_of, with_indices
from tilestep.torch.meanings import MEANINGS


class _InTorch(PlainCall):
    def __init__(self, signature: Signature, given: Mapping[str, Tensor]) -> None:
        super().__init__(signature, given, differentiated=True)
        self.device = given["x"].device
        self.meanings = MEANINGS | {name: partial(MEANINGS[name], device=self.device) for name in ("const", "arange")}

    def live_rows(self) -> Tensor:
        x = self.arrays["x"]
        if "lengths" not in self.arrays:
            sizes = _moved(self.arrays["batch_sizes"], self.device)
            return torch.arange(self.signature.batch, device=self.device) < sizes[:, None]
        steps = torch.arange(x.shape[self.signature.axes.index("steps")], device=self.device)
        return steps[:, None] < _moved(self.arrays["lengths"], self.device)

    def padded(self, rows: Tensor) -> Tensor:
        parts, batch = rows.split(self.arrays["batch_sizes"].tolist()), self.signature.batch
        return torch.stack([torch.cat([part, part.new_zeros(batch - len(part), *part.shape[1:])]) for part in parts])

    def packed(self, array: Tensor) -> Tensor:
        counts = self.arrays["batch_sizes"].tolist()
        return torch.cat([rows[:count] for rows, count in zip(array.unbind(), counts, strict=True)])

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weights, bias)

    def gates(self, array: Tensor, count: int) -> Sequence[Tensor]:
        return array.chunk(count, 1)

    def unstacked(self, array: Tensor) -> Sequence[Tensor]:
        return array.unbind()


def run_loop(recurrence: Recurrence, given: Mapping[str, Tensor]) -> list[Tensor]:
    """Gives `recurrence.results`. It checks the call as the kernels do, where PyTorch's operations would broadcast."""
    signature, x = signature_of(with_indices(recurrence, given), given), given["x"]
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        return [result.contiguous() for result in _InTorch(signature, given).results()]


def _moved(numbers: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU would wait for it, and could not be captured in a graph. Filling does neither."""
    if device == numbers.device or not numbers.is_cpu or not numbers.numel() or torch.compiler.is_compiling():
        return numbers.to(device)
    return torch.stack([torch.full((), number, device=device) for number in numbers.tolist()])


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
