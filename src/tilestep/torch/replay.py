"""A layer as ordinary PyTorch operations, by replaying its cell's IR. Slow, but every transform and device has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilestep.ir.nodes import Value
from tilestep.ir.types import DType, TileType, arithmetic_type
from tilestep.language import Tile
from tilestep.language.trace import Trace, tracing
from tilestep.ops.recurrent import CellDefinition, Dimension, Direction, Form, Sizes
from tilestep.torch.programs import OUR_TYPES, TORCH_TYPES

_ROWS = 1_000_003  # stands for the batch size in a traced step: a prime above any width
_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative absolute minimum maximum floor sqrt exp log tanh
    sigmoid bitwise_and bitwise_or bitwise_xor not_equal less less_equal
"""
_REDUCTIONS: dict[str, Any] = {"add": torch.sum, "minimum": torch.amin, "maximum": torch.amax}

MEANINGS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _SAME_NAME.split()} | {
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "rint": torch.round,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "equal": torch.eq,
    "select": torch.where,
    "convert": lambda x, dtype: x.to(TORCH_TYPES[dtype]),
    "bitcast": lambda x, dtype: x.view(TORCH_TYPES[dtype]),
    "const": lambda value, device: torch.full((), value.item(), dtype=TORCH_TYPES[value.dtype], device=device),
    "arange": lambda size, dtype, device: torch.arange(size, device=device).to(TORCH_TYPES[dtype]),
    "broadcast": lambda x, shape: x.expand(shape),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.permute(axes),
    "slice": lambda x, start, shape: x[tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))],
    "take": lambda x, index: x[index.long() % len(x)],
    "fill": lambda x, outside, *valid: x,  # a cell loads nothing, so here all of every tile is valid
    "reduce": lambda x, valid, combine, axis: _REDUCTIONS[combine](x, axis, keepdim=True).to(x.dtype),
    "cumsum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "dot": lambda a, b, *valid: a.to(_wide(a.dtype)) @ b.to(_wide(b.dtype)),
}
"""The PyTorch meaning of each row of the op table that a cell can use."""


def _wide(dtype: torch.dtype) -> torch.dtype:
    return TORCH_TYPES[arithmetic_type(OUR_TYPES[dtype])]


class _Step:
    """Takes the input's gates, the hidden gates, the states and the extras, in one list."""

    def __init__(self, cell: CellDefinition, sizes: Sizes, dtype: DType) -> None:
        with tracing(Trace()) as trace:
            self.block = trace.builder.block

            def given(*shape: Dimension) -> Tile:
                return Tile(self.block.add_arg(TileType(dtype, tuple(map(sizes.of, shape)))))

            x, u = ([given(_ROWS, "H") for _ in range(count)] for count in (cell.gates, cell.hidden_gates))
            states = [given(_ROWS, width) for width in cell.widths(sizes)]
            extras = {name: given(*shape) for name, shape in cell.params.items()}
            extras |= {name: given(_ROWS, n) for name, n in (cell.sequence_inputs | cell.step_inputs).items()}
            new, exposed = cell.step(x, u, states, extras)
        self.results = {name: tile.value for name, tile in (exposed | dict(zip(cell.states, new, strict=True))).items()}

    def __call__(self, *arguments: Tensor) -> dict[str, Tensor]:
        values: dict[Value, Tensor] = dict(zip(self.block.args, arguments, strict=True))
        for op in self.block.ops:
            attrs = dict(op.attrs)
            if not op.operands:
                attrs["device"] = arguments[0].device
            if "shape" in attrs:
                attrs["shape"] = [arguments[0].shape[0] if n == _ROWS else n for n in attrs["shape"]]
            values[op.result] = MEANINGS[op.name](*[values[operand] for operand in op.operands], **attrs)
        return {name: values[value] for name, value in self.results.items()}


_step = lru_cache(256)(_Step)


def direction_of(cell: CellDefinition, given: Mapping[str, Any], suffix: str = "") -> Direction:
    w_ih, w_hh, b_ih, b_hh = (given.get(name + suffix) for name in Direction._fields[:4])
    return Direction(w_ih, w_hh, b_ih, b_hh, {name: given[name + suffix] for name in cell.params})


def replay(form: Form, given: Mapping[str, Tensor]) -> list[Tensor]:
    """What `Operation.add_inference` gives."""
    cell, x = form.cell, given["x"]
    if form.directions is None:
        lifted = {name: given[name][None] for name in ("keep", *(f"{s}0" for s in cell.states)) if name in given}
        results = replay(form._replace(directions=1), {**given, **lifted})
        return [t[0] if name in cell.states else t for name, t in zip(form.results, results, strict=True)]
    tensors = {name: t.to(_wide(t.dtype)) if t.is_floating_point() else t for name, t in given.items()}
    if "batch_sizes" in given:
        counts = given["batch_sizes"].cpu()
        packed = torch.arange(int(counts[:1].sum())) < counts[:, None]
        source = (packed.flatten().cumsum(0) - 1).reshape(packed.shape).to(x.device)
        kept, live = packed.flatten().nonzero()[:, 0].to(x.device), packed.to(x.device)
        arrange, restore = lambda t: t[source], lambda t: t.flatten(0, 1)[kept]
    else:
        arrange = restore = lambda t: t.transpose(0, int(form.batch_first))
        steps, batch = arrange(x).shape[:2]
        lengths = given["lengths"].to(x.device) if "lengths" in given else steps
        live = (torch.arange(steps, device=x.device)[:, None] < lengths).expand(steps, batch)
    tensors |= {name: arrange(tensors[name]) for name in ("x", "mask", "reset", *cell.step_inputs) if name in tensors}
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        sides = [_direction(form, tensors, live[..., None], d) for d in range(form.directions)]
    results = [
        torch.stack(parts) if name in cell.states else restore(torch.cat(parts, 2)).contiguous()
        for name, *parts in zip(form.results, *sides, strict=True)
    ]
    return [result.to(x.dtype) for result in results]


def _direction(form: Form, tensors: Mapping[str, Tensor], live: Tensor, d: int) -> list[Tensor]:
    cell, x, weights = form.cell, tensors["x"], direction_of(form.cell, tensors, "_reverse" * d)
    sizes, (steps, batch) = weights.sizes(cell), x.shape[:2]
    step, taken = _step(cell, sizes, OUR_TYPES[x.dtype]), live
    if "mask" in tensors:
        taken = live & (torch.atleast_3d(tensors["mask"]) != 0)

    def by_step(tensor: Tensor) -> Tensor:  # NaN in a skipped step would reach the gradients through a factor of 0
        return torch.where(taken.any(2, keepdim=True), tensor, 0)

    from_x = functional.linear(by_step(x), weights.w_ih, weights.b_ih).unbind()
    step_inputs = [by_step(tensors[name]).unbind() for name in cell.step_inputs]
    fixed = [*weights.params.values(), *(tensors[name] for name in cell.sequence_inputs)]
    states = [
        tensors[f"{name}0"][d] if f"{name}0" in tensors else x.new_zeros(batch, width)
        for name, width in zip(cell.states, cell.widths(sizes), strict=True)
    ]
    history: dict[str, list[Any]] = {name: [None] * steps for name in (cell.states[0], *form.save)}
    for t in reversed(range(steps)) if form.reverse or d else range(steps):
        if "reset" in tensors:
            states = [torch.where((tensors["reset"][t, :, None] != 0) & live[t], 0, state) for state in states]
        u: Sequence[Tensor] = ()
        if cell.hidden_gates:
            fed = states[0] * tensors["keep"][d].detach() if "keep" in tensors else states[0]
            u = functional.linear(fed, weights.w_hh, weights.b_hh).chunk(cell.hidden_gates, 1)
        new = step(*from_x[t].chunk(cell.gates, 1), *u, *states, *fixed, *(each[t] for each in step_inputs))
        states = [torch.where(taken[t], new[name], old) for name, old in zip(cell.states, states, strict=True)]
        for name, values in history.items():
            values[t] = torch.where(taken[t], new[name], 0)
    widths = cell.traits(sizes).exposed
    y, *saved = (
        torch.stack(history[name]) if steps else x.new_zeros(0, batch, widths[name])
        for name in (cell.states[0], *form.save)
    )
    return [y, *states, *saved]
