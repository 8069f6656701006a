"""`torch.repeat_interleave`, and its transpose, which sums each row's copies. Each is the other's gradient."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tilestep.ops.repeat_interleave.arguments import Repeats
from tilestep.ops.repeat_interleave.shapes import repeated_shape
from tilestep.torch import gpu, internals
from tilestep.torch.plans import OUR_TYPES, Run, refuse_freed, resolved, shortcut_key
from tilestep.torch.repeat_plans import MOST_INDICES, RUNNER, Form, planned, sized
from tilestep.torch.routes import DIRECT, FOREIGN, OPERATOR, Route, in_memory, needs_gradient, route_of

_FEW_COPIES = 2048  # of elements


class RepeatError(RuntimeError, ValueError):
    """Wrong counts, which are a RuntimeError to PyTorch and a ValueError to `ts.repeat_interleave`."""


def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """As `torch.repeat_interleave`. Without `repeats`, `input` holds the counts of the indices 0, 1, ..."""
    key = None
    if (dim is None or type(dim) is int) and (output_size is None or type(output_size) is int):
        is_uniform = type(repeats) is int
        key = shortcut_key(repeats if is_uniform else type(repeats), dim, output_size is None)
        tensors = (input,) if is_uniform or repeats is None else (input, repeats)
        try:
            if results := _again(key, tensors if output_size is None else (*tensors, sized(output_size))):
                return results[0]
        except (ValueError, RuntimeError):  # the checks say what is wrong
            pass
    return _checked_call(input, repeats, dim, output_size, key)


_again = RUNNER.shortcuts.run_again


def _checked_call(input: Tensor, repeats: Any, dim: Any, output_size: Any, key: Hashable) -> Tensor:
    if not isinstance(input, Tensor):
        raise TypeError(f"input has type {type(input).__name__}; expected a tensor")
    given = {"repeats": input} if repeats is None else {"x": input}
    if isinstance(repeats, Tensor):
        given["repeats"] = repeats
    elif repeats is None and input.dim() != 1:
        raise RepeatError(f"input has shape {tuple(input.shape)}; expected counts along one axis")
    route = FOREIGN if gpu.is_left_to_pytorch(input) else route_of([*given.values()])
    is_ours = route in (DIRECT, OPERATOR) and (input.dtype in OUR_TYPES or input.is_complex())
    if not is_ours and repeats is None:
        return torch.repeat_interleave(input, output_size=output_size)
    if not is_ours:
        return torch.repeat_interleave(input, repeats, dim, output_size=output_size)
    if route == DIRECT:
        refuse_freed({"input": input} | given)  # before any copy
    if dim is not None and not -input.dim() <= dim < input.dim():
        raise IndexError(f"dim is {dim}; expected one of the {input.dim()} axes of input")
    axis, size = None if dim is None else operator.index(dim) % input.dim(), output_size
    rows, counts = input.numel() if axis is None else input.shape[axis], given.get("repeats")
    count: Any = None
    if counts is None:
        count = repeats if isinstance(repeats, (int, torch.SymInt)) else operator.index(repeats)
        size = count * rows
        if count < 0:
            raise RepeatError(f"repeats is {count}; expected a count of 0 or more")
        if output_size is not None and output_size != size:
            raise RepeatError(f"output_size is {output_size}; expected {size}, the sum of the counts")
    else:
        counts = _checked_counts(counts, rows)
    is_plain = key and route == DIRECT and not (input.is_cuda or input.is_complex()) and resolved(given) is given
    if is_plain and (count is None or type(repeats) is int):
        _explain(counts, input.shape, axis, size)
        given |= {} if output_size is None else {"rows": sized(output_size)}
        run = (_trainable if needs_gradient([input]) else planned)(given, Form("repeat", axis, count))
        return RUNNER.shortcuts.run_and_remember(key, [*given.values()], run, any_sizes=True)[0]
    x = torch.arange(rows, dtype=input.dtype, device=input.device) if repeats is None else input
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    if x.is_complex():
        return torch.view_as_complex(_apply(route, torch.view_as_real(x.resolve_conj()), counts, axis, size, False))
    return _apply(route, x, counts, axis, size, False)


def _explain(counts: Tensor | None, shape: Sequence[int], axis: int | None, size: int | None) -> None:
    """Checks what native code also does, but with the offending count named."""
    if counts is not None:
        try:
            Repeats(counts.cpu().clone(), tuple(shape), axis, size).explain()  # what NumPy has seen cannot be resized
        except ValueError as error:
            raise RepeatError(str(error)) from None


def _trainable(given: Mapping[str, Tensor], form: Form) -> Run:
    """Over a few elements, one of PyTorch's gathers costs less than a node of our own in its graph."""
    x, axis = given["x"], form.axis
    most = MOST_INDICES if form.repeats is None else _FEW_COPIES // max(1, form.repeats)
    most *= x.itemsize >= 4  # a gather's gradient would add up halves as halves
    is_few, is_flat = 0 < x.numel() <= most, x.dim() == 1
    inner = planned(given, form._replace(operation="indices") if is_few else form)

    def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if (0 < (x := tensors[0]).numel() <= most) != is_few or not (found := inner(tensors)):
            return ()
        if is_few:
            return (x.take(found[0]) if axis is None and not is_flat else x.index_select(axis or 0, found[0]),)
        counts = tensors[1].reshape(-1) if form.repeats is None else None
        return (internals.apply_function(_Repeat, x.flatten() if axis is None else x, counts, axis or 0, found, False),)

    return run


def _checked_counts(counts: Tensor, rows: int) -> Tensor:
    if counts.dtype not in (torch.int64, torch.int32):
        raise RepeatError(f"repeats has type {counts.dtype}; expected int32 or int64")
    if counts.dim() > 1 or counts.numel() not in (1, rows):
        raise RepeatError(f"repeats has shape {tuple(counts.shape)}; expected 1 count, or {rows}")
    return counts.reshape(-1).contiguous()


def _apply(route: Route, x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    if route != DIRECT:
        return torch.ops.tilestep.repeat_rows(x, counts, axis, size, summed)
    y = _run(x, counts, axis, size, summed)
    return internals.apply_function(_Repeat, x, counts, axis, [y], summed) if needs_gradient([x]) else y


def _run(x: Tensor, counts: Tensor | None, axis: int, size: Any, summed: bool) -> Tensor:
    """The result has `size` rows along the axis. Without `counts`, each row has as many copies as that takes."""
    if x.is_cuda:
        try:
            return gpu.repeat_rows(x, counts, axis, size, summed)
        except ValueError as error:
            raise RepeatError(str(error)) from None
    given = {"x": x} if counts is None else {"x": x, "repeats": counts}
    if size is not None:
        given["rows"] = sized(size)
    rows = x.shape[axis]
    count = None if counts is not None else rows // max(1, size) if summed else size // max(1, rows)
    key = shortcut_key(form := Form("gradient" if summed else "repeat", axis, count))
    with suppress(ValueError, RuntimeError):
        if results := RUNNER.run_again(key, given):
            return results[0]
    _explain(counts, repeated_shape(x.shape, axis, size) if summed else x.shape, axis, rows if summed else size)
    given = {**resolved(given)}
    return RUNNER.run_and_remember(key, given, planned(given, form), any_sizes=True)[0]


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
        """They are `_run`'s, but with a list of the result in the place of its size."""
        _setup_context(ctx, inputs)
        return inputs[3][0]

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
