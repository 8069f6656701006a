"""A layer and its backward pass as `torch.library` operators, which compilers and `torch.export` keep whole.

Both take a list of tensors, a string of their names (see `Form`), and then the fields of `Options`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilestep.ir.types import DType, arithmetic_type
from tilestep.ops.recurrent import CellDefinition, Direction, Extras, Form, Layer, Rows, Sizes, Training
from tilestep.runtime.program import Program
from tilestep.torch import layer
from tilestep.torch.layer import Options
from tilestep.torch.programs import OUR_TYPES, TORCH_TYPES
from tilestep.torch.replay import direction_of

_SAMPLE_STEPS = 1024


def _named(names: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(names.split(), tensors, strict=True))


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
) -> list[Tensor]:
    """The results, and then the tape. If that is empty, the backward pass runs the forward one again."""
    options, given = Options(cell, directions, batch_first, save, recompute), _named(names, tensors)
    if taped and recompute:
        raise ValueError("taped and recompute are both set; a call that recomputes keeps no tape")
    tape = _blank_tape(options.form(), given, taped)
    if not taped:
        return [*layer.run_phase("inference", options, given), tape]
    return [*layer.run_phase("forward", options, given, tape=lambda size, *_: tape.narrow(0, 0, size))[:-1], tape]


@recurrence.register_fake
def _(tensors: list[Tensor], names: str, *rest: Any) -> list[Tensor]:
    form, given = Options(*rest[:-1]).form(), _named(names, tensors)
    cell, x, directions, sizes = form.cell, given["x"], form.directions or 1, _sizes(form.cell, given)
    if "batch_sizes" not in given:
        batch: Any = x.shape[not form.batch_first]
    elif initial := [given[f"{name}0"] for name in cell.states if f"{name}0" in given]:
        batch = initial[0].shape[-2]
    else:
        batch = torch.library.get_ctx().new_dynamic_size()
    widths = cell.traits(sizes).exposed
    y, *saved = (x.new_empty(*x.shape[:-1], directions * widths[name]) for name in (cell.states[0], *form.save))
    states = [x.new_empty(*([directions] if form.directions else []), batch, width) for width in cell.widths(sizes)]
    return [y, *states, *saved, _blank_tape(form, given, rest[-1])]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, names, *options, _ = inputs
    ctx.mark_non_differentiable(output[-1])
    layer.remember(ctx, Options(*options), names.split(), tensors, output[-1])


def _backward(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    return layer.pull_back(ctx, seeds[:-1], ctx.needs_input_grad[0]), *[None] * (len(ctx.needs_input_grad) - 1)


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
) -> list[Tensor]:
    """`tensors` are those of the forward pass, and the gradients of its results."""
    options = Options(cell, directions, batch_first, save, recompute)
    return layer.run_backward(options, _named(names, tensors), tape, tuple(wanted.split()))


@recurrence_backward.register_fake
def _(tensors: list[Tensor], names: str, *rest: Any) -> list[Tensor]:
    given = _named(names, tensors)
    return [given[name].new_empty(given[name].shape) for name in rest[-1].split()]


def _sizes(cell: CellDefinition, given: Mapping[str, Tensor]) -> Sizes:
    return Sizes(*map(int, direction_of(cell, given).sizes(cell)))


def _blank_tape(form: Form, given: Mapping[str, Tensor], taped: bool) -> Tensor:
    """Large enough, by a formula that holds for symbolic lengths. Zeros, so that its gaps are the same every time."""
    x, size = given["x"], 0
    dtype = OUR_TYPES[x.dtype]
    if taped:
        per_row, fixed = _tape_rates(form, _sizes(form.cell, given), dtype, "keep" in given)
        size = math.prod(x.shape[:-1]) * per_row + fixed
    return x.new_zeros(size, dtype=TORCH_TYPES[arithmetic_type(dtype)])


@lru_cache(256)
def _tape_rates(form: Form, sizes: Sizes, dtype: DType, keeps: bool) -> tuple[int, int]:
    """The elements that each row adds to a tape, and an allowance for the alignment of its parts."""

    def size(steps: int) -> int:
        program, directions = Program(), form.directions or 1
        x, keep = program.temporary((steps, 1, 1), dtype), program.temporary((directions, 1, sizes.output), dtype)
        shell = Layer(form.cell, sizes, [Direction(None, None, None, None, {})] * directions)
        return Training(program, shell, x, Rows(steps, 1), [], Extras(keep=keep if keeps else None), False).tape_size

    return size(_SAMPLE_STEPS) // _SAMPLE_STEPS, size(1)
