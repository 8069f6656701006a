"""`freeze`: a whole module as one native call."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tilestep.ops.recurrent import PRECISIONS
from tilestep.runtime.program import Layout, Program
from tilestep.torch.packed_weights import untrainable
from tilestep.torch.plans import TORCH_TYPES, Runner, resolved, shortcut_key
from tilestep.torch.routes import DIRECT, route_of

if TYPE_CHECKING:
    from tilestep.onnx.model import Model
    from tilestep.torch.translation import Translated


def freeze(
    model: nn.Module, example_inputs: Any, *, dynamic_shapes: Any = None, precision: str | None = None
) -> Frozen:
    """A module that computes what `model` does in evaluation mode, on a copy of its weights, as one native call.

    `example_inputs` is a tensor or a tuple of arguments. Their sizes are fixed, but for those that `dynamic_shapes`
    frees, as in `torch.export.export`. A `precision` of "int16" or "int8" does the large products in integers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; expected a torch.nn.Module")
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; expected 'int16', 'int8', or None for that of the weights")
    try:
        from tilestep.torch.translation import translated
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"freeze needs {error.name}; install tilestep[freeze]", name=error.name) from None
    arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    return Frozen(translated(model, arguments, dynamic_shapes), inspect.signature(model.forward), arguments, precision)


class Frozen(nn.Module):
    """What `freeze` gives. `tilestep.export.to_c` takes it too."""

    def __init__(
        self, translated: Translated, signature: inspect.Signature, example: tuple[Any, ...], precision: str | None
    ) -> None:
        super().__init__()
        self.model, self._check_guards, self._nested = translated
        self.precision, self.training, self._signature = precision, False, signature
        self._runner = Runner(partial(_build, self.model, precision))
        tensors: list[Tensor] = []
        self._outline = _outline(example, tensors)
        if len(tensors) != len(self.model.inputs):
            raise TypeError("example_inputs must be tensors and fixed values, which may be in tuples, lists and dicts")
        self._runner.plan(dict(zip(self.model.inputs, tensors, strict=True)))  # to say now what cannot be compiled

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        if kwargs:
            bound = self._signature.bind(*args, **kwargs)
            args = (*bound.args, bound.kwargs) if bound.kwargs else bound.args
        tensors: list[Tensor] = []
        if (outline := _outline(args, tensors)) != self._outline:
            raise TypeError(f"the arguments are {outline}; the module was frozen for {self._outline}")
        given = dict(zip(self.model.inputs, tensors))  # noqa: B905 (a keyword costs 0.2 us)
        key = shortcut_key(*[tensor.shape for tensor in tensors[:1]])
        return self._nested(self._runner.run_again(key, given) or self._checked_run(args, given, key))

    def _checked_run(self, args: tuple[Any, ...], given: Mapping[str, Tensor], key: Hashable) -> Iterable[Tensor]:
        if given and route_of([*given.values()]) != DIRECT:
            raise RuntimeError("a frozen module takes plain CPU tensors, and cannot be traced or transformed")
        for name, (dtype, shape, _) in self.model.inputs.items():
            assert dtype is not None and shape is not None
            if (tensor := given[name]).dtype != TORCH_TYPES[dtype]:
                raise TypeError(f"{name} has type {tensor.dtype}; the module was frozen for {TORCH_TYPES[dtype]}")
            sizes = zip(shape, tensor.shape, strict=False)
            if len(shape) != tensor.dim() or any(type(fixed) is int and fixed != size for fixed, size in sizes):
                found = f"{name} has shape {tuple(tensor.shape)}"
                raise ValueError(f"{found}; the module was frozen for {shape}. `dynamic_shapes` can free a size")
        self._check_guards(args)
        given = resolved(given)
        return self._runner.run_and_remember(key, given, untrainable(self._runner.plan(given), []))

    def __deepcopy__(self, memo: Any) -> Frozen:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a frozen module cannot be pickled: save the model, and freeze it after loading")


def _build(model: Model, precision: str | None, inputs: Mapping[str, Layout], threads: int) -> Program:
    from tilestep.onnx.importer import build_program

    return build_program(model, inputs, precision=precision, threads=threads)


def _outline(values: Iterable[Any], tensors: list[Tensor]) -> list[Any]:
    """The values with `Tensor` in the place of each tensor, which is added to `tensors`."""
    outline: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            outline.append(Tensor)
        elif isinstance(value, (tuple, list)):
            outline.append(_outline(value, tensors))
        elif isinstance(value, dict):
            outline.append([*zip(value, _outline(value.values(), tensors), strict=True)])
        else:
            outline.append(value)
    return outline
