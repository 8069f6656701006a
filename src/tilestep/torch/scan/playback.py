"""A recorded step as a scan: in the graph, to compile, and in PyTorch, for gradients of gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tilestep.graph as g
from tilestep.ir.types import arithmetic_type, as_dtype
from tilestep.torch.scan.aten import ELEMENTWISE, OPERATIONS, REDUCTIONS
from tilestep.torch.scan.recording import Instruction, Playback, Recording


class Untranslatable(g.Unsupported):
    def __init__(self, reason: str, made: int) -> None:
        super().__init__(reason)
        self.made = made


class _InGraph(Playback[g.Array]):
    def number(self, numbers: g.Array, place: int) -> g.Array:
        return numbers[place]

    def dtype(self, name: str) -> Any:
        return as_dtype(name)

    def apply(self, instruction: Instruction, args: list[Any], kwargs: dict[str, Any]) -> list[g.Array]:
        op, types = instruction["op"], list(map(as_dtype, instruction["types"]))
        if op == "constant":
            return [g.asarray(np.array(args[0], types[0]))]
        within = as_dtype(instruction.get("within", types[0]))

        def widened(x: Any) -> Any:
            if not isinstance(x, g.Array):
                return x
            return (x.astype(within) if x.ndim else x).astype(arithmetic_type(within))

        if op in ELEMENTWISE:
            args, kwargs = list(map(widened, args)), {name: widened(x) for name, x in kwargs.items()}
        elif op in REDUCTIONS:
            args[0] = args[0].astype(arithmetic_type(within))
        try:
            results = OPERATIONS[op](*args, **kwargs)
        except (ValueError, TypeError) as error:  # PyTorch took these arguments
            reason = str(error) if isinstance(error, g.Unsupported) else f"tilestep lacks this form of {op}"
            raise Untranslatable(reason, instruction["made"][0]) from error
        results = results if isinstance(results, tuple) else [results]
        return [y.astype(dtype) for y, dtype in zip(results, types, strict=True)]

    def custom(self, results: list[g.Array], inputs: list[g.Array], rule: Callable[..., Any]) -> list[g.Array]:
        def fitted(gradient: g.Array, x: g.Array) -> g.Array:
            gradient = gradient.sum(range(gradient.ndim - x.ndim))
            return gradient.sum([axis for axis, size in enumerate(x.shape) if size == 1], True).astype(x.dtype)

        return g.custom_gradient(results, inputs, lambda *seeds: [*map(fitted, rule(*seeds), inputs)], self.inputs[0])


def in_graph(
    given: Mapping[str, g.Array], recording: Recording, reverse: bool, stops: bool, sizes: Sequence[int]
) -> list[g.Array]:
    """The last carry, the ys, and the number of steps made if it `stops`. The first size is the length."""
    arrays, carried, scanned = list(given.values()), recording["carried"], recording["scanned"]
    flags = []

    def step(carry: list[g.Array], xs: list[g.Array]) -> tuple[list[g.Array], list[g.Array]]:
        results = _InGraph(recording, [*carry, *xs, *arrays[carried + scanned :]], sizes[1:]).results
        if recording["stops"]:
            flags.append(results.pop())
        return results[:carried], results[carried:]

    until = (lambda _: flags[0]) if stops else None
    xs = arrays[carried : carried + scanned]
    carry, ys = g.scan(step, arrays[:carried], xs, length=sizes[0], reverse=reverse, until=until)
    return [*carry, *ys]


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Callable[..., Any], results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = rule
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(*seeds)


class _InTorch(Playback[Tensor]):
    def number(self, numbers: Tensor, place: int) -> float:
        return numbers[place].item()

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def apply(self, instruction: Instruction, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        op, types = instruction["op"], list(map(self.dtype, instruction["types"]))
        if op == "constant":
            return [torch.tensor(args[0], dtype=types[0])]
        if op == "copy":
            return [args[1].to(types[0]).expand_as(args[0])]
        # Strides may differ from those that were recorded, and only `reshape` allows for that.
        results = getattr(torch.ops.aten, "reshape" if op in ("view", "_unsafe_view") else op)(*args, **kwargs)
        return [
            y.to(dtype) for y, dtype in zip(results if isinstance(results, tuple) else [results], types, strict=True)
        ]

    def custom(self, results: list[Tensor], inputs: list[Tensor], rule: Callable[..., Any]) -> Sequence[Tensor]:
        return _Custom.apply(rule, [y.detach() for y in results], *inputs)


def in_torch(
    given: Mapping[str, Tensor], recording: Recording, reverse: bool, stops: bool, sizes: Sequence[int]
) -> list[Tensor]:
    """As `in_graph`, for a scan that makes all of its steps."""
    tensors, carried, scanned = list(given.values()), recording["carried"], recording["scanned"]
    carry, xs, ys = tensors[:carried], [x.unbind() for x in tensors[carried : carried + scanned]], []
    order = slice(None, None, -1 if reverse else 1)
    with torch.autocast("cpu", enabled=False):
        for time in range(sizes[0])[order]:
            inputs = [*carry, *[x[time] for x in xs], *tensors[carried + scanned :]]
            results = _InTorch(recording, inputs, sizes[1:]).results
            carry = results[:carried]
            ys.append(results[carried : len(results) - recording["stops"]])
    return [*carry, *map(torch.stack, zip(*ys[order], strict=True))]
