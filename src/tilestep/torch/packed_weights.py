"""What `accelerate(frozen=True)` keeps for a module: a packed copy of its weights, for inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilestep.ops.recurrent import TORCH_NAMES, CellDefinition, FrozenWeights, torch_name
from tilestep.runtime.arrays import as_array
from tilestep.torch import internals
from tilestep.torch.cells import CellRunner
from tilestep.torch.plans import Run, refuse_freed
from tilestep.torch.routes import DIRECT, Route, autocast_type

_REFUSAL = "a frozen module cannot be trained"


class PackedWeights:
    """They are packed again when PyTorch knows that the module's own have changed, as after `load_state_dict`."""

    def __init__(self, precision: str | None) -> None:
        self.precision = precision
        self._runner: CellRunner | None = None
        self._revision: list[Any] = []

    def pack(self, module: nn.Module, cell: CellDefinition, weights: Mapping[str, Tensor]) -> CellRunner:
        refuse_freed(weights)
        arrays = {
            torch_name(name, 0, 0) if name in TORCH_NAMES else name: as_array(weight, name).copy()
            for name, weight in weights.items()
        }
        runner = CellRunner(cell, frozen=FrozenWeights(cell, arrays, self.precision))
        runner.frozen_parameters = list(module.parameters())
        self._runner, self._revision = runner, internals.revision_of(module, runner.frozen_parameters)
        return runner

    def forget(self) -> None:
        self._runner = None

    def current(self, module: nn.Module) -> CellRunner | None:
        runner = self._runner
        is_current = runner and self._revision == internals.revision_of(module, runner.frozen_parameters or ())
        return runner if is_current else None

    def runner_for(
        self,
        module: nn.Module,
        route: Route,
        cell: CellDefinition,
        x: Tensor,
        weights: Mapping[str, Tensor],
        drops: bool,
    ) -> CellRunner | None:
        """None for what needs the module's own weights as tensors, such as a compiler or autocast."""
        if module.training and (torch.is_grad_enabled() or drops):
            raise RuntimeError(f"{_REFUSAL}; call eval() on it, or accelerate it again without frozen=True")
        if route != DIRECT or x.is_cuda or autocast_type(x):
            return None
        return self.current(module) or self.pack(module, cell, weights)


def untrainable(run: Run, parameters: Sequence[Tensor]) -> Run:
    if not torch.is_grad_enabled():
        return run
    return lambda tensors: (
        (found := run(tensors)) and internals.apply_function(_Untrainable, found, *tensors, *parameters)
    )


class _Untrainable(torch.autograd.Function):
    """Its results depend on the tensors, so that a backward pass raises, and does not leave their gradients out."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        raise RuntimeError(_REFUSAL)
