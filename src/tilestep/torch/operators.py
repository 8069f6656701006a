"""A recurrence and its backward pass as `torch.library` operators, which compilers and `torch.export` keep whole.

Exported programs hold calls of the first, so it may only gain arguments that have defaults.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.recurrent import TORCH_NAMES, UnsupportedOnGpu, torch_name
from tilestep.recurrent import Recurrence
from tilestep.torch import calls
from tilestep.torch.cells import runner_named
from tilestep.torch.layers import signature_of
from tilestep.torch.loop import run_loop
from tilestep.torch.plans import TORCH_TYPES, resolved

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


@torch.library.custom_op("tilestep::recurrence", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def recurrence(*arguments: Any) -> list[Tensor]:
    """The results, and then the tape. If that is empty, the backward pass runs the forward one again."""
    call, given, taped = decoded(*arguments)
    call, given, x = call.on(given), resolved(given), given["x"]
    try:
        # Zeros, so that the tape's gaps are the same every time.
        outputs = [*calls.prepare(call, "forward" if taped else "inference", given, (), torch.zeros)([*given.values()])]
    except UnsupportedOnGpu:
        return [*map(Tensor.clone, run_loop(call.recurrence, given)), _blanks(call.recurrence, given, taped)[-1]]
    return outputs if taped else [*outputs, x.new_empty(0, dtype=torch.promote_types(x.dtype, torch.float32))]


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


recurrence.register_fake(blank_results)
recurrence.register_autograd(_backward, setup_context=_setup_context)


@torch.library.custom_op(
    "tilestep::recurrence_backward", mutates_args=(), schema=f"(str wanted, {_ARGUMENTS}) -> Tensor[]"
)
def recurrence_backward(wanted: str, *arguments: Any) -> list[Tensor]:
    """The tensors are those that `run_backward` takes."""
    call, inputs, _ = decoded(*arguments)
    return [gradient.contiguous() for gradient in calls.run_backward(call, inputs, tuple(wanted.split()))]


@recurrence_backward.register_fake
def _(wanted: str, *arguments: Any) -> list[Tensor]:
    given = decoded(*arguments)[1]
    return [given[name].new_empty(given[name].shape) for name in wanted.split()]
