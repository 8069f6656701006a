"""A recurrence as a differentiable function of named tensors, by whichever route it must take.

Arguments and results are as `Recurrence` names them, "x" first. `batch_sizes` gives the recurrence its packed batch.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilestep.ops.recurrent import NOT_DIFFERENTIABLE, UnsupportedOnGpu, runs_as_scan
from tilestep.recurrent import Recurrence
from tilestep.torch import gpu, internals, tapes
from tilestep.torch.cells import CellRunner
from tilestep.torch.layers import layer_by_layer, signature_of, with_indices
from tilestep.torch.loop import loop_gradients, run_loop
from tilestep.torch.packed_weights import untrainable
from tilestep.torch.plans import Run, resolved, shortcut_key, thread_count
from tilestep.torch.routes import DIRECT, OPERATOR, Route, in_memory, needs_gradient, route_of


class Call(NamedTuple):
    runner: CellRunner
    recurrence: Recurrence
    tf32_switch: str = "cudnn"  # what a GPU's float32 products follow; or "matmul", or "autocast", which allows TF32
    has_steps_outermost: bool = False  # in the memory of a y with the batch first. Only for inference on the CPU

    def on(self, given: Mapping[str, Tensor]) -> Call:
        return Call(self.runner, with_indices(self.recurrence, given), self.tf32_switch, self.has_steps_outermost)

    def encoded(self, given: Mapping[str, Tensor], taped: bool = False) -> tuple[Any, ...]:
        """As an operator's arguments."""
        described = self.recurrence
        directions = described.directions if described.form == "stack" else 0
        options = described.batch_first, " ".join(described.save), described.recompute, taped, self.tf32_switch
        return list(given.values()), " ".join(given), self.runner.name, directions, *options


def run(route: Route, call: Call, given: Mapping[str, Tensor], dropout: float = 0.0) -> Sequence[Tensor]:
    """`dropout` acts between layers."""
    # An operator counts its layers by their weights.
    if call.recurrence.layers > 1 and (dropout or not call.recurrence.cell.has_weights):

        def run_layer(layer: Recurrence, own: dict[str, Tensor]) -> Sequence[Tensor]:
            return run(route, Call(call.runner, layer, call.tf32_switch), own)

        return layer_by_layer(run_layer, call.recurrence, given, dropout)
    if route == OPERATOR:
        taped = needs_gradient(list(given.values())) and not call.recurrence.recompute
        return torch.ops.tilestep.recurrence(*call.encoded(given, taped))[:-1]
    if route != DIRECT:
        return run_loop(call.recurrence, given)
    call, given = call.on(given), resolved(given)
    key = shortcut_key(call.recurrence, fixed_sizes(given["x"].shape, call.recurrence.batch_first))
    try:
        found = call.runner.run_again(key, given)
        return found or call.runner.run_and_remember(key, given, direct(call, given), any_sizes=True)
    except UnsupportedOnGpu:
        return run_loop(call.recurrence, given)


def fixed_sizes(shape: Sequence[int], batch_first: bool) -> Hashable:
    """What a shortcut's key needs of x's shape: a plan is for one batch size, and PyTorch refuses no steps."""
    return (shape[0 if batch_first else 1] if len(shape) == 3 else None), 0 in shape


def direct(call: Call, given: Mapping[str, Tensor]) -> Run:
    """A differentiable function from tensors like these to the results. It checks their sizes, as a plan does."""
    if call.runner.frozen_parameters is not None:
        return untrainable(prepare(call, "inference", given), call.runner.frozen_parameters)
    if needs_gradient([*given.values()]):
        x = given["x"]  # if it is empty, a scan's results are constants, which autograd would refuse
        if x.is_cpu and x.numel() and runs_as_scan(signature_of(call.recurrence, given), thread_count()):
            return call.runner.scanned.prepare(given, call.recurrence)
        return partial(_train, prepare(call, "forward", given), Backward(call, given))
    return prepare(call, "inference", given)


def prepare(
    call: Call,
    phase: str,
    given: Mapping[str, Tensor],
    wanted: tuple[str, ...] = (),
    new_tape: tapes.Allocate = tapes.new_tape,
) -> Run:
    """A function from tensors like these to the outputs of a phase. It may raise `UnsupportedOnGpu`."""
    if given["x"].is_cuda:
        return partial(gpu.run_phase, call.recurrence, phase, tuple(given), wanted, call.tf32_switch, new_tape)
    plan = call.runner.plan(given, call.recurrence, phase, wanted, call.has_steps_outermost)
    if phase != "forward":
        return plan
    allocators = (
        *[None] * len(call.recurrence.results),
        lambda shape, _, dtype: new_tape(*shape, dtype=dtype, device=tapes.CPU),
    )
    return lambda tensors: plan(tensors, allocators)


def _train(forward: Run, backward: Backward, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs := forward(tensors)) and internals.apply_function(_Fused, (outputs, backward), *tensors)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[Sequence[Tensor], Backward], *tensors: Tensor) -> tuple[Tensor, ...]:
        (*results, tape), backward = done
        backward.record(ctx, tensors, tape)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.pull_back(ctx.saved_tensors, seeds)


class Backward:
    """The backward pass of calls on tensors like these."""

    def __init__(self, call: Call, given: Mapping[str, Tensor]) -> None:
        self._call, self._names = call, (*given, "tape")
        self._seed_names = [f"d{name}" for name in call.recurrence.results]
        self._wanted = tuple(name for name in given if given[name].requires_grad and name not in NOT_DIFFERENTIABLE)
        self._places = [self._wanted.index(name) if name in self._wanted else None for name in given]

    def record(self, ctx: Any, tensors: Sequence[Tensor], tape: Tensor) -> None:
        ctx.pull_back = self
        ctx.save_for_backward(*tensors, tape)
        ctx.set_materialize_grads(False)

    def __call__(self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A gradient or None for each argument, from one for each result."""
        inputs = dict(zip(self._names, saved))  # noqa: B905 (a keyword costs 0.2 us)
        for name, seed in zip(self._seed_names, seeds):  # noqa: B905
            if seed is not None:
                inputs[name] = seed
        if not self._wanted or len(inputs) == len(saved):
            return [None] * len(self._places)
        key = shortcut_key(self)
        found = self._call.runner.run_again(key, inputs) or self._gradients(inputs, key)
        return [None if place is None else found[place] for place in self._places]

    def _gradients(self, inputs: dict[str, Tensor], key: Hashable) -> Sequence[Tensor]:
        call, inputs = self._call, {name: in_memory(tensor) for name, tensor in inputs.items()}
        route = route_of([*inputs.values()], backward=True)
        if torch.is_grad_enabled() or route not in (DIRECT, OPERATOR):
            return loop_gradients(call.recurrence, inputs, self._wanted)
        if route == DIRECT:
            return run_backward(call, inputs, self._wanted, key)
        return torch.ops.tilestep.recurrence_backward(" ".join(self._wanted), *call.encoded(inputs))


def run_backward(
    call: Call, inputs: Mapping[str, Tensor], wanted: tuple[str, ...], key: Hashable = None
) -> Sequence[Tensor]:
    """`inputs` also has "tape", which is empty if none was kept, and "d" and the name of results with a gradient."""
    call, inputs = call.on(inputs), resolved(inputs)
    later = ["tape", *[f"d{name}" for name in call.recurrence.results]]
    given = {name: tensor for name, tensor in inputs.items() if name not in later}
    try:
        if not inputs["tape"].numel() and signature_of(call.recurrence, given).tape_size:
            key, inputs = None, {**inputs, "tape": prepare(call, "forward", given)([*given.values()])[-1]}
        return call.runner.run_and_remember(key, inputs, prepare(call, "backward", inputs, wanted), any_sizes=True)
    except UnsupportedOnGpu:
        return loop_gradients(call.recurrence, inputs, wanted)
