"""One layer as a differentiable function of tensors: called directly, or as `torch.ops.tilestep.recurrence`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilestep.ops.recurrent import (
    INDICES,
    NOT_DIFFERENTIABLE,
    Form,
    Operation,
    explain_failure,
    gathered,
    packed_batch,
    step_axes,
)
from tilestep.runtime.lengths import Described
from tilestep.runtime.program import Program
from tilestep.torch import gpu, programs
from tilestep.torch.cells import cell_named
from tilestep.torch.programs import OUR_TYPES
from tilestep.torch.replay import replay
from tilestep.torch.routes import DIRECT, OPERATOR, in_memory, needs_gradient, route_of
from tilestep.torch.tapes import new_tape


class Options(NamedTuple):
    """A `Form`, in the types that an operator's arguments may have."""

    cell: str
    directions: int = 1  # or 0 for one direction, with no axis for it in the states
    batch_first: bool = False
    save: str = ""  # names, with spaces between
    recompute: bool = False

    def step_axes(self, inputs: Mapping[str, Described]) -> dict[str, int]:
        return step_axes(self.form().cell, inputs, self.batch_first)

    def form(self) -> Form:
        save, directions = tuple(self.save.split()), self.directions or None
        return Form(cell_named(self.cell), False, save, directions, self.batch_first, self.recompute)


def run_layer(route: str, options: Options, given: Mapping[str, Tensor]) -> Sequence[Tensor]:
    """`given` and the results are as `Form` names them, "x" first."""
    names, tensors = tuple(given), list(given.values())
    if route == OPERATOR:
        taped = needs_gradient(tensors) and not options.recompute
        return torch.ops.tilestep.recurrence(tensors, " ".join(names), *options, taped)[:-1]
    if route != DIRECT:
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            # PyTorch's operations would broadcast some of what the fused path refuses.
            checked(options.form(), given, checked_batch(given, options.batch_first))
        return replay(options.form(), given)
    if needs_gradient(tensors):
        return _Layer.apply(options, names, *tensors)
    return run_phase("inference", options, given)


def _add(program: Program, phase: str, options: Options, packed: int | None, *details: Any) -> None:
    operation = Operation(program, options.form(), packed)
    if phase == "backward":
        operation.buffers["tape"] = operation.buffers["tape"].view(slice(operation.training().tape_size))
    getattr(operation, f"add_{phase}")(*details)


def checked_batch(given: Mapping[str, Tensor], batch_first: bool) -> int | None:
    """Checks any lengths or batch sizes. Gives the number of sequences if they are packed."""
    if "lengths" not in given and "batch_sizes" not in given:
        return None
    shape = given["x"].shape
    arrays = gathered({name: given[name].tolist() for name in INDICES if name in given})
    explain_failure(arrays, shape[batch_first and len(shape) == 3])
    return packed_batch(arrays | {"x": np.broadcast_to(0, shape)})


def run_phase(
    phase: str, options: Options, given: Mapping[str, Tensor], *details: Any, tape: programs.Allocator = new_tape
) -> list[Tensor]:
    """The outputs of `Operation.add_inference`, `add_forward` or `add_backward`."""
    if given["x"].is_cuda:
        return gpu.run_phase(phase, options.form(), given, details, tape)
    packed, last = checked_batch(given, options.batch_first), tape if phase == "forward" else None
    return programs.run(
        _add,
        (phase, options, packed, *details),
        tuple(given),
        list(given.values()),
        last,
        axes=options.step_axes,
    )


def run_backward(options: Options, given: Mapping[str, Tensor], tape: Tensor, wanted: tuple[str, ...]) -> list[Tensor]:
    """`given` also holds the results' gradients. The tape may be longer than it need be, or empty if none was kept."""
    if not tape.numel():
        tape = run_phase("forward", options, given)[-1]
    return run_phase("backward", options, {**given, "tape": tape}, wanted)


def checked(form: Form, given: Mapping[str, Tensor], packed: int | None = None) -> Operation:
    """Looks only at shapes and types."""
    program = Program()
    for name, tensor in given.items():
        program.input(name, tensor.shape, OUR_TYPES[tensor.dtype])
    return Operation(program, form, packed)


def _gradients(
    options: Options, given: dict[str, Tensor], tape: Tensor, seeds: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[Tensor | None]:
    """One for each of `given`, from one for each result."""
    wanted = tuple(name for name, need in zip(given, needed, strict=True) if need and name not in NOT_DIFFERENTIABLE)
    seeds = [seed if seed is None else in_memory(seed) for seed in seeds]
    named = {f"d{name}": seed for name, seed in zip(options.form().results, seeds, strict=True) if seed is not None}
    if not wanted or not named:
        return [None] * len(given)
    route = route_of([*named.values(), *given.values()], backward=True)
    if torch.is_grad_enabled() or route not in (DIRECT, OPERATOR):
        found = _replayed_gradients(options.form(), given, seeds, wanted)
    elif route == DIRECT:
        found = run_backward(options, given | named, tape, wanted)
    else:
        tensors, names = [*given.values(), *named.values()], " ".join([*given, *named])
        found = torch.ops.tilestep.recurrence_backward(tensors, names, *options, tape, " ".join(wanted))
    return list(map(dict(zip(wanted, found, strict=True)).get, given))


def _replayed_gradients(
    form: Form, given: dict[str, Tensor], seeds: Sequence[Tensor | None], wanted: Sequence[str]
) -> Sequence[Any]:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view apiece, so that arguments which are one tensor, or depend on each other, get their own shares.
        own = {name: given[name].view_as(given[name]) for name in wanted}
        results = replay(form, given | own)
    pairs = [(y, seed) for y, seed in zip(results, seeds, strict=True) if seed is not None and y.requires_grad]
    if not pairs:
        return [None] * len(wanted)
    outputs, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, list(own.values()), gradients, create_graph=again, allow_unused=True)


def remember(ctx: Any, options: Options, names: Sequence[str], tensors: Sequence[Tensor], tape: Tensor) -> None:
    ctx.options, ctx.names = options, names
    ctx.save_for_backward(*tensors, tape)
    ctx.set_materialize_grads(False)


def pull_back(ctx: Any, seeds: Sequence[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
    *tensors, tape = ctx.saved_tensors
    return _gradients(ctx.options, dict(zip(ctx.names, tensors, strict=True)), tape, seeds, needed)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, names: tuple[str, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, tape = run_phase("forward", options, dict(zip(names, tensors, strict=True)))
        remember(ctx, options, names, tensors, tape)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *pull_back(ctx, seeds, ctx.needs_input_grad[2:])
