"""What `accelerate(frozen=True)` keeps for a module: a packed copy of its weights, for inference."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilestep.ops.recurrent import TORCH_NAMES, CellDefinition, FrozenWeights, torch_name
from tilestep.runtime.arrays import as_array
from tilestep.torch import calls, internals
from tilestep.torch.calls import Call
from tilestep.torch.cells import CellRunner
from tilestep.torch.plans import Run, refuse_freed, resolved
from tilestep.torch.routes import DIRECT, Route, autocast_type

_REFUSAL = "a frozen module cannot be trained"


class PackedWeights:
    """They are packed again when PyTorch knows that the module's own have changed, as after `load_state_dict`."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        self._runner: CellRunner | None = None
        self._parameters: list[Tensor] = []
        self._revision: list[Any] = []

    def pack(self, module: nn.Module, cell: CellDefinition, weights: Mapping[str, Tensor]) -> CellRunner:
        refuse_freed(weights)
        arrays = {
            torch_name(name, 0, 0) if name in TORCH_NAMES else name: as_array(weight, name).copy()
            for name, weight in weights.items()
        }
        runner = CellRunner(cell, frozen=FrozenWeights(cell, arrays, self.precision))
        self._runner, self._parameters = runner, list(module.parameters())
        self._revision = internals.revision_of(module, self._parameters)
        return runner

    def _current(self, module: nn.Module) -> CellRunner | None:
        return self._runner if self._revision == internals.revision_of(module, self._parameters) else None

    def run_again(self, module: nn.Module, key: Hashable, given: Mapping[str, Tensor]) -> Sequence[Tensor] | None:
        if key is None or module.training or (runner := self._current(module)) is None:
            return None
        return runner.run_again(key, given)

    def run(
        self,
        module: nn.Module,
        route: Route,
        call: Call,
        given: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        dropout: float,
        key: Hashable = None,
    ) -> Sequence[Tensor]:
        """As `calls.run`. What needs the weights as tensors, such as a compiler or autocast, gets the module's own."""
        if module.training and (torch.is_grad_enabled() or dropout or "keep" in given):
            raise RuntimeError(f"{_REFUSAL}; call eval() on it, or accelerate it again without frozen=True")
        if route != DIRECT or given["x"].is_cuda or autocast_type(given["x"]):
            return calls.run(route, call, {**given, **weights})
        runner, given = self._current(module) or self.pack(module, call.runner.cell, weights), resolved(given)
        plan = runner.plan(given, call.on(given).recurrence, "inference")
        return runner.run_and_remember(key, given, untrainable(plan, self._parameters))


def untrainable(run: Run, parameters: Sequence[Tensor]) -> Run:
    if not torch.is_grad_enabled():
        return run
    return lambda tensors: internals.apply_function(_Untrainable, partial(run, tensors), *tensors, *parameters)


class _Untrainable(torch.autograd.Function):
    """Its results depend on the tensors, so that a backward pass raises, and does not leave their gradients out."""

    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        raise RuntimeError(_REFUSAL)
