"""The PyTorch meaning of each row of the op table that a cell can use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilestep.torch.plans import TORCH_TYPES

_SAME_NAME = """
    add subtract multiply divide negative absolute minimum maximum floor sqrt exp log tanh
    sigmoid expm1 log1p erf sin cos bitwise_and bitwise_or bitwise_xor not_equal less less_equal
"""
_REDUCTIONS: dict[str, Any] = {"add": torch.sum, "minimum": torch.amin, "maximum": torch.amax}


def widened(tensor: Tensor) -> Tensor:
    """Half types are for storage."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A float that does not fit an integer type saturates, and NaN gives 0."""
    if not x.is_floating_point() or dtype.is_floating_point or dtype == torch.bool:
        return x.to(dtype)
    x, low, high = widened(x), torch.iinfo(dtype).min, torch.iinfo(dtype).max
    fits = torch.where((x > float(low)) & (x < float(high)), x, 0).to(dtype)
    return torch.where(x >= float(high), high, torch.where(x <= float(low), low, fits))


def _divided(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """By an integer 0, that gives 0, where PyTorch raises."""
    return function(a, b) if b.is_floating_point() else torch.where(b == 0, 0, function(a, torch.where(b == 0, 1, b)))


class _CustomGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Callable[..., Sequence[Any]], result: Tensor, *arguments: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.rule(seed, *ctx.saved_tensors)


MEANINGS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "rint": torch.round,
    "arctan2": torch.atan2,
    "power": torch.pow,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "equal": torch.eq,
    "select": torch.where,
    "convert": lambda x, dtype: _converted(x, TORCH_TYPES[dtype]),
    "floor_divide": partial(_divided, torch.floor_divide),
    "remainder": partial(_divided, torch.remainder),
    "bitcast": lambda x, dtype: x.view(TORCH_TYPES[dtype]),
    "stop_gradient": Tensor.detach,
    "custom_gradient": lambda result, *arguments, rule: _CustomGradient.apply(rule, result.detach(), *arguments),
    "const": lambda value, device: torch.full((), value.item(), dtype=TORCH_TYPES[value.dtype], device=device),
    "arange": lambda size, dtype, device: torch.arange(size, device=device).to(TORCH_TYPES[dtype]),
    "broadcast": lambda x, shape: x.expand(shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.permute(axes),
    "slice": lambda x, start, shape: x[tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))],
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
    "take": lambda x, index: x[index.long() % len(x)],
    "fill": lambda x, outside, *valid: x,  # a cell loads nothing, so here all of every tile is valid
    "reduce": lambda x, valid, combine, axis: _REDUCTIONS[combine](x, axis, keepdim=True).to(x.dtype),
    "cumsum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "dot": lambda a, b, *valid: widened(a) @ widened(b),
    "batched_dot": lambda a, b, *valid: widened(a) @ widened(b),
}
