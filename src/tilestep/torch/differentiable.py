"""A function of the graph's arrays as one of CPU tensors: one native call forward, and one backward."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilestep.graph as g
from tilestep.graph.training import add_training
from tilestep.ir.types import uint8
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Axes
from tilestep.runtime.program import Layout, Program
from tilestep.torch import tapes
from tilestep.torch.plans import (
    TORCH_TYPES,
    Run,
    Runner,
    TensorPlan,
    layout_of,
    resolved,
    run_on,
    shortcut_key,
    thread_count,
)
from tilestep.torch.routes import DIRECT, in_memory, route_of

SIZES = "sizes"
_FLAGS = torch.tensor([False, True], device="cpu").unbind()
_UNUSED = 0  # as the address of a buffer of the other pass


class Differentiable(Runner):
    """`function(arrays by name, *details)` gives a list of arrays, and `plain` does the same in PyTorch's operations.

    That serves gradients of gradients, and batched ones. `varying` and `symbolic` are the planner's, with the threads
    and the names that want gradients before the details. Call this only on the direct route.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[g.Array]],
        plain: Callable[..., Sequence[Tensor]],
        varying: Axes | None = None,
        symbolic: Axes | None = None,
    ) -> None:
        super().__init__(partial(_build, function), varying)
        self._planner.symbolic, self._plain = symbolic, plain

    def __call__(
        self, given: Mapping[str, Tensor], *details: Hashable, sizes: tuple[int, ...] = ()
    ) -> Sequence[Tensor]:
        """Any `sizes` reach both functions under that keyword. They may become symbols, as the tensors' sizes do."""
        key = shortcut_key(details, sizes, next(iter(given.values())).shape)
        if (results := self.run_again(key, given)) is not None:
            return results
        return self.run_and_remember(key, given, self.prepare(given, *details, sizes=sizes))

    def prepare(self, given: Mapping[str, Tensor], *details: Hashable, sizes: tuple[int, ...] = ()) -> Run:
        """A function for tensors like these. For other sizes it gives nothing."""
        if any(map(Tensor.is_neg, given.values())):
            inner = self.prepare(resolved(given), *details, sizes=sizes)
            return lambda tensors: inner([*map(Tensor.resolve_neg, tensors)])
        names = tuple(given)
        wanted = tuple([name for name in names if given[name].requires_grad and torch.is_grad_enabled()])
        layouts = {name: layout_of(name, tensor) for name, tensor in given.items()}
        if sizes:  # as the shape of an empty array, which is not among the program's inputs
            layouts[SIZES] = Layout.dense(uint8, (0, *sizes))
        plan = self._planner.plan(layouts, thread_count(), wanted, *details)
        if not wanted:
            return TensorPlan(plan, given)
        options = {SIZES: sizes} if sizes else {}
        passes = _Passes(plan, given, lambda *own: self._plain(dict(zip(names, own, strict=True)), *details, **options))

        def run(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            results, tape = passes.forward(tensors)
            return results and _Fused.apply((passes, results, tape), *tensors)

        return run


def _build(
    function: Callable[..., Any], inputs: Mapping[str, Layout], threads: int, wanted: tuple[str, ...], *details: Any
) -> Program:
    layouts = dict(inputs)
    options = {SIZES: layouts.pop(SIZES).shape[1:]} if SIZES in layouts else {}

    def results(arrays: dict[str, g.Array]) -> Sequence[g.Array]:
        return function(arrays, *details, **options)

    if wanted:
        return add_training(Program.taking(layouts, threads=threads), results, wanted)
    return g.build(lambda arrays: {f"result {n}": y for n, y in enumerate(results(arrays))}, layouts, threads=threads)


class _Passes:
    """Runs either side of a program that `add_training` made."""

    def __init__(self, plan: Plan, given: Mapping[str, Tensor], plain: Callable[..., Sequence[Tensor]]) -> None:
        self.plan, self.names, self.plain = plan, tuple(given), plain
        self.inputs = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in given.values()]
        _, tape, *buffers = plan.buffers[len(given) :]
        self.tape_bytes = tape.size
        kinds: dict[str, dict[str, Any]] = {"seed": {}, "result": {}, "gradient": {}}
        for buffer in buffers:
            kind, name = buffer.allocation.name.split(" ", 1)
            kinds[kind][name] = buffer.shape, TORCH_TYPES[buffer.dtype]
        self.seeds, self.results, self.gradients = kinds.values()
        self.seeded = list(map(int, self.seeds))
        self.constants = [n for n in range(len(self.results)) if n not in self.seeded]

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
        tape = tapes.new_tape(self.tape_bytes, torch.uint8, tapes.CPU)
        outputs = *[None] * len(self.results), *[_UNUSED] * len(self.gradients)
        arguments = *tensors, _FLAGS[False], tape, *[_UNUSED] * len(self.seeds), *outputs
        return run_on(self.plan, self.names, arguments)[: len(self.results)], tape

    def backward(self, tensors: Sequence[Tensor], tape: Tensor, seeds: Sequence[Tensor | None]) -> dict[str, Tensor]:
        dense = [
            torch.zeros(shape, dtype=dtype, device="cpu") if seed is None else seed.resolve_neg().contiguous()
            for seed, (shape, dtype) in zip([seeds[n] for n in self.seeded], self.seeds.values(), strict=True)
        ]
        outputs = run_on(self.plan, self.names, (*tensors, _FLAGS[True], tape, *dense, *[_UNUSED] * len(self.results)))
        return dict(zip(self.gradients, outputs[len(self.results) :], strict=True))

    def relaid(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Hooks on saved tensors may give them back with other strides."""
        for tensor, (shape, _, dtype) in zip(tensors, self.inputs, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype):
                before, now = f"{dtype}{list(shape)}", f"{tensor.dtype}{list(tensor.shape)}"
                raise RuntimeError(f"a tensor that was {before} in the forward pass is {now} in the backward one")
        return [_with_strides(tensor, strides) for tensor, (_, strides, _) in zip(tensors, self.inputs, strict=True)]


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(own == stride or size < 2 for size, own, stride in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
    once = tuple([slice(None if stride else 1) for stride in strides])
    copy[once] = tensor[once]
    return copy


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[_Passes, Sequence[Tensor], Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        passes, results, tape = done
        ctx.passes = passes
        ctx.save_for_backward(*tensors, tape)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[n] for n in passes.constants])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, (*tensors, tape) = ctx.passes, ctx.saved_tensors
        seeds = [None if seed is None else in_memory(seed) for seed in given]
        present = [seed for seed in seeds if seed is not None]
        if torch.is_grad_enabled() or route_of([tape, *present], backward=True) != DIRECT:
            return None, *pulled_back(passes.plain, tensors, seeds)
        if [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors] != passes.inputs:
            tensors = passes.relaid(tensors)
        return None, *map(passes.backward(tensors, tape, seeds).get, passes.names)


def pulled_back(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of the tensors, by running the function again under autograd."""
    is_nested = torch.is_grad_enabled()
    with torch.enable_grad():
        own = [tensor.view_as(tensor) for tensor in tensors]  # one may be given twice, or be made from another
        pairs = [(y, g) for y, g in zip(function(*own), seeds, strict=True) if g is not None and y.requires_grad]
    if not pairs:
        return [None] * len(own)
    results, gradients = zip(*pairs, strict=True)
    wanted = [tensor for tensor in own if tensor.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, gradients, create_graph=is_nested, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in own]
