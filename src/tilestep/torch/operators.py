"""A recurrence and its backward pass as `torch.library` operators, which compilers and `torch.export` keep whole.

Exported programs hold calls of the first, so it may only gain arguments that have defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.recurrent import TORCH_NAMES, UnsupportedOnGpu, torch_name
from tilestep.recurrent import Recurrence
from tilestep.torch import calls, internals
from tilestep.torch.cells import runner_named
from tilestep.torch.layers import signature_of
from tilestep.torch.loop import run_loop
from tilestep.torch.plans import TORCH_TYPES, resolved, shortcut_key

_ARGUMENTS = (
    "Tensor[] tensors, str names, str cell, SymInt directions, bool batch_first, str save, bool recompute, bool taped, "
    'str tf32_switch="cudnn"'
)


def decoded(tensors: Sequence[Any], *arguments: Any) -> tuple[calls.Call, Mapping[str, Any], bool]:
    """Undoes `Call.encoded`."""
    names, cell, directions, batch_first, save, recompute, taped, *tf32_switch = arguments
    if taped and recompute:
        raise ValueError("taped and recompute are both set; a call that recomputes keeps no tape")
    runner, listed = runner_named(cell), names.split()
    form: Any = "stack" if directions else "layer" if tensors[0].ndim == 3 else "step"
    parts = (*TORCH_NAMES, *runner.cell.params)
    if directions and "w_ih" in listed:  # version 0.1 gave each layer an operator, with a lone layer's names
        renamed = {part + "_reverse" * d: torch_name(part, 0, d) for part in parts for d in (0, 1)}
        listed = [renamed.get(name, name) for name in listed]
    layers = next(n for n in count(1) if not any(torch_name(part, n, 0) in listed for part in parts))
    options: dict[str, Any] = {"batch_first": bool(batch_first), "save": tuple(save.split()), "recompute": recompute}
    described = Recurrence(runner.cell, form, layers, directions or 1, **options)
    return calls.Call(runner, described, *tf32_switch), dict(zip(listed, tensors, strict=True)), taped


def _define(name: str, arguments: str, kernel: Callable[..., list[Tensor]], fake: Callable[..., list[Tensor]]) -> None:
    """Not by `torch.library.custom_op`, whose wrappers take longer than a short call does."""
    torch.library.define(name, f"({arguments}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "default", internals.without_dynamo(kernel))
    torch.library.register_fake(name, fake)


def _shortcut(wanted: str | None, tensors: Sequence[Tensor], *options: Any) -> tuple[Hashable, Sequence[Tensor] | None]:
    """Its key, and the results if it has been taken. A packed batch's size is not among the shapes."""
    names, cell, _, batch_first, *_ = options
    if not tensors or "batch_sizes" in names:
        return None, None
    key = shortcut_key(wanted, options, calls.fixed_sizes(tensors[0].shape, batch_first))
    return key, runner_named(cell).run_again(key, dict(zip(names.split(), tensors, strict=True)))


def _recurrence(*arguments: Any) -> list[Tensor]:
    """The results, and then the tape. If that is empty, the backward pass runs the forward one again."""
    key, found = _shortcut(None, *arguments)
    if found:
        return [*found]
    call, given, taped = decoded(*arguments)
    call, given, dtype = call.on(given), resolved(given), torch.promote_types(given["x"].dtype, torch.float32)
    # Zeros, so that the tape's gaps are the same every time.
    plan = calls.prepare(call, "forward" if taped else "inference", given, (), torch.zeros)

    def untaped(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return (results := plan(tensors)) and [*results, tensors[0].new_empty(0, dtype=dtype)]

    try:
        return [*call.runner.run_and_remember(key, given, plan if taped else untaped, any_sizes=True)]
    except UnsupportedOnGpu:
        return [*map(Tensor.clone, run_loop(call.recurrence, given)), _blanks(call.recurrence, given, taped)[-1]]


def blank_results(*arguments: Any) -> list[Tensor]:
    call, given, taped = decoded(*arguments)
    described = call.recurrence
    if "batch_sizes" in given:
        states = [given[f"{name}0"] for name in described.cell.states if f"{name}0" in given]
        batch: Any = (
            states[0].shape[described.form == "stack"] if states else torch.library.get_ctx().new_dynamic_size(min=1)
        )
        described = described._replace(packed_batch=batch)
    return _blanks(described, given, taped)


def _blanks(described: Recurrence, given: Mapping[str, Tensor], taped: bool) -> list[Tensor]:
    x, signature = given["x"], signature_of(described, given)
    tape = x.new_empty(signature.tape_size if taped else 0, dtype=TORCH_TYPES[signature.tape_dtype])
    return [*map(x.new_empty, signature.shapes.values()), tape]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call, given, _ = decoded(*inputs)
    ctx.mark_non_differentiable(output[-1])
    calls.Backward(call, given).record(ctx, [*given.values()], output[-1])


def _backward(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    return ctx.pull_back(ctx.saved_tensors, seeds[:-1]), *[None] * (len(ctx.needs_input_grad) - 1)


def _recurrence_backward(wanted: str, *arguments: Any) -> list[Tensor]:
    """The tensors are those that `run_backward` takes."""
    key, found = _shortcut(wanted, *arguments)
    if not found:
        call, inputs, _ = decoded(*arguments)
        found = calls.run_backward(call, inputs, tuple(wanted.split()), key)
    return [gradient.contiguous() for gradient in found]


def _blank_gradients(wanted: str, *arguments: Any) -> list[Tensor]:
    given = decoded(*arguments)[1]
    return [given[name].new_empty(given[name].shape) for name in wanted.split()]


_define("tilestep::recurrence", _ARGUMENTS, _recurrence, blank_results)
_define("tilestep::recurrence_backward", f"str wanted, {_ARGUMENTS}", _recurrence_backward, _blank_gradients)
torch.library.register_autograd("tilestep::recurrence", _backward, setup_context=_setup_context)
