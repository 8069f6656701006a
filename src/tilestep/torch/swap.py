"""`accelerate`: changes the class of a model's recurrent modules, and nothing that they hold."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from tilestep.torch import gpu
from tilestep.torch.modules import GRU, LSTM, RNN, Fused, GRUCell, LSTMCell, RNNCell

Model = TypeVar("Model", bound=nn.Module)
_OURS = {ours.original: ours for ours in (RNN, GRU, LSTM, RNNCell, GRUCell, LSTMCell)}
_NAMES = {theirs.__name__ for theirs in _OURS}


class ModuleReport(NamedTuple):
    name: str  # as `named_modules` gives it
    kind: str
    taken: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name or '(the model)'}: {'taken' if self.taken else 'left'}: {self.reason}"


def accelerate(model: Model) -> Model:
    """Makes the model's RNN, GRU and LSTM modules and their cells run on tilestep, in place. See also `report`."""
    for _, module in _recurrent_modules(model):
        if not isinstance(module, Fused) and not _obstacle(module):
            kind: Any = type(module)
            if parametrize.is_parametrized(module):  # its class holds the properties, and has the real one as its base
                module.__class__ = type(kind.__name__, (_accelerated(kind.__bases__[0]),), dict(vars(kind)))
            else:
                module.__class__ = _accelerated(kind)
    return model


def report(model: nn.Module) -> list[ModuleReport]:
    """For each recurrent module of the model, whether it runs on tilestep, and why."""
    entries = []
    for name, module in _recurrent_modules(model):
        obstacle = _obstacle(module) or (None if isinstance(module, Fused) else "accelerate was not called on it")
        entries.append(ModuleReport(name, _kind(module), not obstacle, obstacle or _manner(module)))
    return entries


def _kind(module: nn.Module) -> str:
    return module.original_name if isinstance(module, torch.jit.RecursiveScriptModule) else type(module).__name__


def _recurrent_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; expected a torch.nn.Module")
    return [(name, module) for name, module in model.named_modules() if _is_recurrent(module)]


def _is_recurrent(module: nn.Module) -> bool:
    """Scripted and quantised modules are known only by name. So are users' own, but not their wrappers of others."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return True
    return _kind(module) in _NAMES and not any(_is_recurrent(part) for part in module.modules() if part is not module)


def _obstacle(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled TorchScript"
    if not isinstance(module, tuple(_OURS)):
        return f"{type(module).__module__}.{type(module).__name__} is not derived from a class that tilestep replaces"
    if "forward" in vars(module):
        return "its forward was replaced on the instance; accelerate it before that is done"
    return None


def _manner(module: nn.Module) -> str:
    if foreign := {p.device.type for p in module.parameters()} - {"cpu", *["cuda"] * gpu.forced}:
        return f"but it runs PyTorch's own code while it is on {foreign.pop()}"
    if type(module).forward not in [ours.forward for ours in _OURS.values()]:
        return "its own forward is kept, and runs on tilestep where it calls super().forward"
    return "it runs on tilestep"


@cache
def _accelerated(kind: Any) -> Any:
    """Our class for one of PyTorch's. For a user's subclass, one that has ours between it and PyTorch's."""
    if kind in _OURS:
        return _OURS[kind]
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(kind, theirs))

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:  # pickle could not find this class by name
        return _blank, (kind,), module.__getstate__()

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce, "original": kind}
    return type(kind.__name__, (kind, ours), members)


def _blank(kind: Any) -> nn.Module:
    return object.__new__(_accelerated(kind))
