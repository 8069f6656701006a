"""`torch.repeat_interleave`, and its transpose, which sums each row's copies. Each is the other's gradient."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.repeat_interleave.arguments import Repeats
from tilestep.ops.repeat_interleave.gradient import add_gradient
from tilestep.ops.repeat_interleave.schedule import add_repeat
from tilestep.ops.repeat_interleave.shapes import repeated_shape, row_strides
from tilestep.runtime.program import Layout, Program
from tilestep.torch import gpu, internals
from tilestep.torch.plans import OUR_TYPES, Runner, refuse_freed, shortcut_key
from tilestep.torch.routes import DIRECT, FOREIGN, OPERATOR, Route, in_memory, needs_gradient, route_of
from tilestep.torch.small_repeats import small_repeat


class RepeatError(RuntimeError, ValueError):
    """Wrong counts, which are a RuntimeError to PyTorch and a ValueError to `ts.repeat_interleave`."""


def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """As `torch.repeat_interleave`. Without `repeats`, `input` holds the counts of the indices 0, 1, ..."""
    shortcut = None
    if type(repeats) is int and type(input) is Tensor and output_size is None and (dim is None or type(dim) is int):
        shortcut = shortcut_key(repeats, dim, input.shape)
        if results := _RUNNER.shortcuts.run_again(shortcut, (input,)):
            return results[0]
    if (result := small_repeat(input, repeats, dim, output_size, shortcut)) is not None:
        return result
    if not isinstance(input, Tensor):
        raise TypeError(f"input has type {type(input).__name__}; expected a tensor")
    if repeats is None:
        if input.dim() != 1:
            raise RepeatError(f"input has shape {tuple(input.shape)}; expected counts along one axis")
        input, repeats = torch.arange(input.shape[0], dtype=input.dtype, device=input.device), input
    counts = repeats if isinstance(repeats, Tensor) else None
    route = FOREIGN if gpu.is_left_to_pytorch(input) else route_of([input] if counts is None else [input, counts])
    if (route != DIRECT and route != OPERATOR) or not (input.dtype in OUR_TYPES or input.is_complex()):
        return torch.repeat_interleave(input, repeats, dim, output_size=output_size)
    if route == DIRECT:
        refuse_freed({"input": input} if counts is None else {"input": input, "repeats": counts})  # before any copy
    original = input
    if dim is None:
        input, dim = input if input.dim() == 1 else input.reshape(-1), 0
    if not -input.dim() <= dim < input.dim():
        raise IndexError(f"dim is {dim}; expected one of the {input.dim()} axes of input")
    axis, size = operator.index(dim) % input.dim(), output_size
    if counts is None:
        count = repeats if isinstance(repeats, (int, torch.SymInt)) else operator.index(repeats)
        size = count * input.shape[axis]
        if count < 0:
            raise RepeatError(f"repeats is {count}; expected a count of 0 or more")
        if output_size is not None and output_size != size:
            raise RepeatError(f"output_size is {output_size}; expected {size}, the sum of the counts")
    else:
        counts = _checked_counts(counts, input.shape[axis])
    if input.is_complex():
        return torch.view_as_complex(_apply(route, torch.view_as_real(input.resolve_conj()), counts, axis, size, False))
    repeatable = shortcut and route == DIRECT and input is original and not input.is_cuda
    if repeatable and input.is_contiguous() and not input.is_neg() and not needs_gradient([input]):
        return _RUNNER.shortcuts.run_and_remember(shortcut, (input,), _RUNNER.plan({"x": input}, axis, repeats, False))[
            0
        ]
    return _apply(route, input, counts, axis, size, False)


def _checked_counts(counts: Tensor, rows: int) -> Tensor:
    if counts.dtype not in (torch.int64, torch.int32):
        raise RepeatError(f"repeats has type {counts.dtype}; expected int32 or int64")
    if counts.dim() > 1 or counts.numel() not in (1, rows):
        raise RepeatError(f"repeats has shape {tuple(counts.shape)}; expected 1 count, or {rows}")
    return counts.reshape(-1).contiguous()


def _apply(route: Route, x: Tensor, *rest: Any) -> Tensor:
    if route != DIRECT:
        return torch.ops.tilestep.repeat_rows(x, *rest)
    return internals.apply_function(_Repeat, x, *rest) if needs_gradient([x]) else _run(x, *rest)


def _run(x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    """The result has `size` rows along the axis. Without `counts`, each row has as many copies as that takes."""
    if x.is_cuda:
        try:
            return gpu.repeat_rows(x, counts, axis, size, summed)
        except ValueError as error:
            raise RepeatError(str(error)) from None
    if not x.is_contiguous() and (summed or row_strides(x.shape, x.stride(), axis, 1) is None):
        x = x.contiguous()
    if counts is None:
        few, many = (size, x.shape[axis]) if summed else (x.shape[axis], size)
        return _RUNNER.run({"x": x, "rows": _sized(size)}, axis, many // max(1, few), summed)[0]
    try:
        if size is None or (counts.is_cpu and not summed and (len(counts) == 1 or not 0 <= size * x.numel() < 1 << 32)):
            size = Repeats(counts.cpu(), tuple(x.shape), axis, size).total
        try:
            return _RUNNER.run({"x": x, "repeats": counts.contiguous(), "rows": _sized(size)}, axis, None, summed)[0]
        except ValueError:  # native code has refused the counts before writing anything; this says which was wrong
            if not summed:
                Repeats(counts.cpu(), tuple(x.shape), axis, size).explain()
            raise
    except ValueError as error:
        raise RepeatError(str(error)) from None


def _sized(rows: int) -> Tensor:
    """An input with no elements, whose shape brings the result's rows: the planner can then let those vary."""
    return internals.empty_strided((rows, 0), (0, 1), torch.uint8)


def _build(inputs: Mapping[str, Layout], threads: int, axis: int, count: Any, summed: bool) -> Program:
    program = Program.taking(inputs, threads=threads)
    x = program.inputs[0]
    rows = inputs["rows"].shape[0] if "rows" in inputs else x.shape[axis] * count
    y = program.output("y", repeated_shape(x.shape, axis, rows), x.dtype)
    (add_gradient if summed else add_repeat)(program, x, program.inputs[1] if count is None else count, axis, y)
    return program


_RUNNER = Runner(_build)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    x, counts, axis, _, summed = inputs
    ctx.save_for_backward(None if counts is None else counts.clone())  # PyTorch lets the caller change them afterwards
    ctx.axis, ctx.rows, ctx.summed = axis, x.shape[axis], summed


def _backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
    seed = in_memory(seed)
    route = route_of([seed], backward=True)
    return _apply(route, seed, ctx.saved_tensors[0], ctx.axis, ctx.rows, not ctx.summed), None, None, None, None


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _setup_context(ctx, inputs)
        return _run(*inputs)

    backward = staticmethod(_backward)


@torch.library.custom_op("tilestep::repeat_rows", mutates_args=())
def repeat_rows(x: Tensor, counts: Tensor | None, axis: int, size: int | None, summed: bool) -> Tensor:
    """`_run`, for callers that may not have come through `repeat_interleave`, such as an edited graph."""
    if not 0 <= axis < x.dim() or ((summed or counts is None) if size is None else size < 0):
        raise RepeatError(f"axis {axis} of a tensor of shape {tuple(x.shape)} cannot be given {size} rows")
    few, many = (size or 0, x.shape[axis]) if summed else (x.shape[axis], size or 0)
    if many and (not few or (counts is None and many % few)):
        raise RepeatError(f"{few} rows cannot be repeated to make {many}")
    return _run(x, None if counts is None else _checked_counts(counts, few), axis, size, summed)


repeat_rows.register_autograd(_backward, setup_context=_setup_context)


@repeat_rows.register_fake
def _(x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    rows: Any = torch.library.get_ctx().new_dynamic_size() if size is None else size
    return x.new_empty(repeated_shape(x.shape, axis, rows))
