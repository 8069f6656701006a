"""A recurrence and its backward pass as `torch.library` operators, which compilers and `torch.export` keep whole.

Both take a list of tensors, a string of their names, and then `Call.operator_arguments`. Exported programs hold calls
of the first, so it may only gain arguments that have defaults.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.recurrent import TORCH_NAMES, Recurrence, Signature, UnsupportedOnGpu, torch_name
from tilestep.torch import calls
from tilestep.torch.calls import Call
from tilestep.torch.cells import runner_named
from tilestep.torch.layers import signature_of
from tilestep.torch.loop import run_loop
from tilestep.torch.plans import TORCH_TYPES, resolved


def decoded(
    tensors: Sequence[Any],
    names: str,
    cell: str,
    directions: int,
    batch_first: bool,
    save: str,
    recompute: bool = False,
    tf32_switch: str = "cudnn",
) -> tuple[Call, dict[str, Any]]:
    runner, listed = runner_named(cell), names.split()
    if directions:
        form = "stack"
        # Version 0.1 gave each layer an operator, under the names of a lone layer's weights.
        parts = (*TORCH_NAMES, *runner.cell.params)
        renamed = {part + "_reverse" * d: torch_name(part, 0, d) for part in parts for d in (0, 1)}
        listed = [renamed.get(name, name) for name in listed]
    else:
        form = "layer" if tensors[0].ndim == 3 else "step"
    layers = max(1, sum(torch_name("w_ih", number, 0) in listed for number in range(len(listed))))
    options: dict[str, Any] = {"batch_first": batch_first, "save": tuple(save.split()), "recompute": recompute}
    described = Recurrence(runner.cell, form, layers, directions or 1, **options)
    return Call(runner, described, tf32_switch), dict(zip(listed, tensors, strict=True))


@torch.library.custom_op("tilestep::recurrence", mutates_args=())
def recurrence(
    tensors: list[Tensor],
    names: str,
    cell: str,
    directions: int,
    batch_first: bool,
    save: str,
    recompute: bool,
    taped: bool,
    tf32_switch: str = "cudnn",
) -> list[Tensor]:
    """The results, and then the tape. If that is empty, the backward pass runs the forward one again."""
    if taped and recompute:
        raise ValueError("taped and recompute are both set; a call that recomputes keeps no tape")
    call, given = decoded(tensors, names, cell, directions, batch_first, save, recompute, tf32_switch)
    call, given = call.on(given), resolved(given)
    tape = _blank_tape(given["x"], signature_of(call.recurrence, given), taped)
    try:
        run = calls.prepare(call, "forward" if taped else "inference", given, new_tape=lambda size, **_: tape[:size])
        return [*run([*given.values()])[: len(call.recurrence.results)], tape]
    except UnsupportedOnGpu:
        return [*(result.clone() for result in run_loop(call.recurrence, given)), tape]


def blank_results(*arguments: Any) -> list[Tensor]:
    call, given = decoded(*arguments[:7])
    described = call.recurrence
    if "batch_sizes" in given:
        states = [given[f"{name}0"] for name in described.cell.states if f"{name}0" in given]
        batch: Any = states[0].shape[-2] if states else torch.library.get_ctx().new_dynamic_size(min=1)
        described = described._replace(packed_batch=batch)
    x, signature = given["x"], signature_of(described, given)
    return [*map(x.new_empty, signature.shapes.values()), _blank_tape(x, signature, taped=arguments[7])]


def _blank_tape(x: Tensor, signature: Signature, taped: bool) -> Tensor:
    """Zeros, so that its gaps are the same every time."""
    return x.new_zeros(signature.tape_size if taped else 0, dtype=TORCH_TYPES[signature.tape_dtype])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *arguments, _, tf32_switch = inputs
    call, given = decoded(*arguments, tf32_switch)
    ctx.mark_non_differentiable(output[-1])
    calls.Backward(call, given).record(ctx, [*given.values()], output[-1])


def _backward(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    return ctx.pull_back(ctx.saved_tensors, seeds[:-1]), *[None] * (len(ctx.needs_input_grad) - 1)


recurrence.register_fake(blank_results)
recurrence.register_autograd(_backward, setup_context=_setup_context)


@torch.library.custom_op("tilestep::recurrence_backward", mutates_args=())
def recurrence_backward(
    tensors: list[Tensor],
    names: str,
    cell: str,
    directions: int,
    batch_first: bool,
    save: str,
    recompute: bool,
    tape: Tensor,
    wanted: str,
    tf32_switch: str = "cudnn",
) -> list[Tensor]:
    """`tensors` are those of the forward pass, and the gradients of its results."""
    call, given = decoded(tensors, names, cell, directions, batch_first, save, recompute, tf32_switch)
    gradients = calls.run_backward(call, given | {"tape": tape}, tuple(wanted.split()))
    return [gradient.contiguous() for gradient in gradients]


@recurrence_backward.register_fake
def _(tensors: list[Tensor], names: str, *rest: Any) -> list[Tensor]:
    given = dict(zip(names.split(), tensors, strict=True))
    return [given[name].new_empty(given[name].shape) for name in rest[6].split()]
