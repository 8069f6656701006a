"""`accelerate` and `install`: which of `torch.nn`'s recurrent modules run on tilestep.

Tools know a module by its exact class, and copy its attributes to replicas, so neither a subclass nor a `forward` on
the instance would pass for the original. Instead `torch.nn`'s own `forward` is diverted, once that is needed, for the
modules that have an `_acceleration`: their own, or after `install` their class's.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from tilestep.ops.recurrent import PRECISIONS
from tilestep.torch import forwards, gpu, internals
from tilestep.torch.packed_weights import PackedWeights
from tilestep.torch.recurrent import Recurrent
from tilestep.torch.state_space import transformers

Model = TypeVar("Model", bound=nn.Module)
_KINDS: tuple[Any, ...] = tuple(forwards.OF_CLASS)
_NAMES = {kind.__name__ for kind in _KINDS}
_diverted: dict[type, Any] = {}  # the `forward` that each class was given


class Acceleration:
    """What `accelerate` leaves on a module. Pickles name it, so that loading one brings tilestep in."""

    __module__ = "tilestep.torch"
    is_in_use = False
    packed_weights: PackedWeights | None = None

    def __init__(self, frozen: bool = False, precision: str | None = None) -> None:
        Acceleration.is_in_use, self.packed_weights = True, PackedWeights(precision) if frozen else None
        _divert()

    def __reduce__(self) -> tuple[Any, ...]:
        return Acceleration, () if self.packed_weights is None else (True, self.packed_weights.precision)

    @staticmethod
    def after_loading(module: Any, _: object) -> None:
        """PyTorch keeps no count of the writes to parameters that were made in inference mode."""
        if module._acceleration.packed_weights is not None:
            module._acceleration.packed_weights.forget()


Acceleration.after_loading.__module__ = Acceleration.__module__


def _divert() -> None:
    """Another package's patch is left in place, as it could not be honoured. Removing it may remove ours too."""
    for kind in _KINDS:
        if "_acceleration" not in vars(kind):
            kind._acceleration = None
        if _is_untouched(kind):
            kind.forward = _diverted[kind] = internals.diverted(kind.forward, forwards.OF_CLASS[kind])


def _is_untouched(kind: Any) -> bool:
    return internals.is_pytorchs_own(kind.forward) and kind.forward is not _diverted.get(kind)


def _original_of(module: nn.Module) -> Any:
    return next(kind for kind in _KINDS if isinstance(module, kind))


def accelerate(model: Model, frozen: bool = False, precision: str | None = None) -> Model:
    """Makes the model's RNN, GRU and LSTM modules and their cells run on tilestep, in place. See also `report`.

    It also takes the Mamba, Mamba-2 and gated DeltaNet layers of transformers.

    `frozen` is for inference. It puts those modules, and any `Recurrent`, in evaluation mode, and gives each a packed
    copy of its weights; they then refuse to train. With it, a `precision` of "int16" or "int8" does their products in
    integers: faster, and less exact.
    """
    if precision is not None and not frozen:
        raise ValueError(f"precision is {precision!r}, which needs frozen=True: it applies to packed weights")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; expected 'int16', 'int8', or None for that of the weights")
    modules = [module for _, module in _recurrent_modules(model) if not _obstacle(module)]
    modules += [module for module in model.modules() if isinstance(module, Recurrent)]
    accelerations = [_frozen(module, precision) if frozen else Acceleration() for module in modules]
    for module, acceleration in zip(modules, accelerations, strict=True):  # only now, when nothing can fail
        vars(module)["_acceleration"] = acceleration
        if frozen:
            module.eval()
            internals.after_loading(module, Acceleration.after_loading)
    transformers.take_layers(model)
    return model


def _frozen(module: nn.Module, precision: str | None) -> Acceleration:
    acceleration = Acceleration(True, precision)
    if isinstance(module, Recurrent):
        cell, weights = module.cell, module.weights()
    else:
        cell, weights = forwards.RUNNERS[forwards.mode_of(module)].cell, forwards.weights_of(module)
    if acceleration.packed_weights and weights and all(weight.is_cpu for weight in weights.values()):
        acceleration.packed_weights.pack(module, cell, weights)
    return acceleration


def mark(module: nn.Module) -> None:
    vars(module).setdefault("_acceleration", Acceleration())


def blank_accelerated(kind: type[nn.Module]) -> nn.Module:
    """Pickles of version 0.1 rebuild an accelerated subclass from this."""
    module = object.__new__(kind)
    mark(module)
    return module


def install() -> None:
    """Makes every RNN, GRU and LSTM module and cell of `torch.nn` in the process run on tilestep, old or new."""
    _divert()
    for kind in _KINDS:
        kind._acceleration = object.__new__(Acceleration)  # which does not count as a use


def uninstall() -> None:
    """Undoes `install`. Modules that were given to `accelerate` stay as they are."""
    for kind in _KINDS:
        kind._acceleration = None
        if not Acceleration.is_in_use and kind.forward is _diverted.get(kind):
            kind.forward = _diverted.pop(kind).__wrapped__


def is_accelerated(module: object) -> bool:
    return getattr(module, "_acceleration", None) is not None


class ModuleReport(NamedTuple):
    name: str  # as `named_modules` gives it
    kind: str
    taken: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name or '(the model)'}: {'taken' if self.taken else 'left'}: {self.reason}"


def report(model: nn.Module) -> list[ModuleReport]:
    """For each recurrent module of the model, whether it runs on tilestep, and why."""
    entries = []
    for name, module in _recurrent_modules(model):
        obstacle = _obstacle(module) or (None if is_accelerated(module) else "accelerate was not called on it")
        if not obstacle and _is_untouched(_original_of(module)):
            obstacle = "another package has put PyTorch's own forward back; accelerate it again"
        entries.append(ModuleReport(name, _kind(module), not obstacle, obstacle or _manner(module)))
    return entries + [ModuleReport(*entry) for entry in transformers.report(model)]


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
    if not isinstance(module, _KINDS):
        return f"{type(module).__module__}.{type(module).__name__} is not derived from a class that tilestep replaces"
    if "forward" in vars(module):
        return "its forward was replaced on the instance; accelerate it before that is done"
    if (kind := _original_of(module)) not in _diverted and not _is_untouched(kind):
        return f"another package has replaced torch.nn.{kind.__name__}.forward; accelerate it before that is done"
    return None


def _manner(module: Any) -> str:
    if foreign := {p.device.type for p in module.parameters()} - {"cpu", *["cuda"] * gpu.forced}:
        return f"but it runs PyTorch's own code while it is on {foreign.pop()}"
    if type(module).forward not in _diverted.values():
        return "its own forward is kept, and runs on tilestep where it calls super().forward"
    return "it runs on tilestep" + ", frozen" * bool(module._acceleration.packed_weights)
