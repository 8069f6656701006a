"""A user's own kernels as a PyTorch operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilestep.language import leaves
from tilestep.runtime.kernel import Kernel
from tilestep.torch import internals


def launch(kernel: Kernel, grid: Any, /, *args: Any, **constants: Any) -> None:
    """`kernel[grid](*args, **constants)`, unless the tensors have only shapes, as while PyTorch compiles."""
    if not any(isinstance(leaf, Tensor) and internals.has_no_values(leaf) for leaf in leaves(args)):
        kernel[grid](*args, **constants)


def custom_op(name: str, *, backward: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function that allocates its results and fills them by `launch` as the operator `name`.

    The function's annotations give the operator's signature, and running it on tensors with no values gives the
    results' shapes. `backward` is another such operator. It takes the gradient of each result, and then, by name,
    whichever arguments it needs; a lone result is `output`. It gives a gradient for each argument that holds floats.
    """

    def register(function: Callable[..., Any]) -> Any:
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(function)
        operator.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        if backward is not None:
            _register_backward(name, operator, backward)
        return operator

    return register


def _register_backward(name: str, operator: Any, backward: Any) -> None:
    parameters, backward_parameters = (list(inspect.signature(each).parameters) for each in (operator, backward))

    def setup_context(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        is_single = isinstance(output, Tensor)
        known = {"output": output} if is_single else {}
        known |= dict(zip(parameters, inputs, strict=False)) | (keyword_only_inputs or {})
        needed = backward_parameters[1 if is_single else len(output) :]
        if unknown := [each for each in needed if each not in known]:
            raise TypeError(f"the backward pass of {name} takes {unknown[0]!r}; expected some of {', '.join(known)}")
        ctx.others = {each: known[each] for each in needed if not isinstance(known[each], Tensor)}
        ctx.names = [each for each in needed if each not in ctx.others]
        ctx.save_for_backward(*[known[each] for each in ctx.names])
        ctx.floats = [i for i, value in enumerate(inputs) if isinstance(value, Tensor) and value.is_floating_point()]

    def pull_back(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        found = backward(*seeds, **dict(zip(ctx.names, ctx.saved_tensors, strict=True)), **ctx.others)
        gradients = [found] if isinstance(found, Tensor) else found
        if len(gradients) != len(ctx.floats):
            raise ValueError(f"the backward pass of {name} gave {len(gradients)} gradients; expected {len(ctx.floats)}")
        return tuple(map(dict(zip(ctx.floats, gradients, strict=True)).get, range(len(ctx.needs_input_grad))))

    operator.register_autograd(pull_back, setup_context=setup_context)
