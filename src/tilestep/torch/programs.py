"""Runs programs on CPU tensors where they lie, with a plan for each set of layouts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch.autograd import forward_ad

from tilestep.ir.types import DTYPES, Shape, dense_strides
from tilestep.ops.recurrent import new_program
from tilestep.runtime.arrays import view_of
from tilestep.runtime.lengths import Described, Family, plan_for_length
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.threads import borrow_openmp

# A look-up in PyTorch's extension reaches the libraries that it links. Not every build links GNU's OpenMP interface.
if hasattr(_extension := ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
    borrow_openmp(_extension)

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}

Allocator = Callable[[int, torch.dtype, torch.device], Tensor]
Runner = Callable[[Sequence[Tensor]], object]  # takes a program's inputs and then its outputs
StepAxes = Callable[[Mapping[str, Described]], Mapping[str, int]]


class _Ready(NamedTuple):
    runner: Runner
    device: torch.device
    outputs: list[tuple[Shape, Shape, torch.dtype]]


_plans: PlanCache[_Ready] = PlanCache()
_families: PlanCache[Family] = PlanCache()
_shortcuts: PlanCache[list[Any]] = PlanCache()


def inputs_of(program: Program) -> dict[str, Buffer]:
    return {buffer.allocation.name: buffer for buffer in program.inputs}


def _plan(
    add: Callable[..., None],
    details: Sequence[Any],
    names: Sequence[str],
    tensors: Sequence[Tensor],
    axes: StepAxes | None,
) -> _Ready:
    device, threads, inputs = tensors[0].device, torch.get_num_threads(), {}
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.device != device:
            raise RuntimeError(f"{name} is on {tensor.device}; expected {device}, where {names[0]} is")
        if tensor.dtype not in OUR_TYPES:
            raise TypeError(f"{name} has type {tensor.dtype}; expected bools, integers or real floats")
        inputs[name] = Described(OUR_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride())

    def build(inputs: Mapping[str, Described]) -> Program:
        program = new_program(inputs)
        program.threads = min(program.threads, threads)
        add(program, *details)
        return program

    plan = plan_for_length(_families, (add, details, threads), inputs, axes(inputs) if axes else {}, build, hosted=True)
    return _Ready(
        _runner(plan), device, [(shape, dense_strides(shape), TORCH_TYPES[dtype]) for dtype, shape in plan.outputs()]
    )


def _runner(plan: Plan) -> Runner:
    if is_interpreting():
        return lambda tensors: plan.entry(*[view_of(tensor, "a tensor") for tensor in tensors])

    def run(tensors: Sequence[Tensor]) -> object:
        addresses = [*map(Tensor.data_ptr, tensors)]
        if 0 in addresses and any(t.numel() and not t.data_ptr() for t in tensors):
            raise RuntimeError("a tensor has elements but no memory: its storage was freed")
        return plan.finish(plan.entry(*addresses))

    return run


def run(
    add: Callable[..., None],
    details: tuple[Hashable, ...],
    names: tuple[str, ...],
    tensors: Sequence[Tensor],
    last: Allocator | None = None,
    shortcut: Hashable | None = None,
    axes: StepAxes | None = None,
) -> list[Tensor]:
    """The outputs of the program that `add(program, *details)` builds over inputs with these names.

    `last` allocates the last output, if that has one axis and is not to come from PyTorch. `axes` finds the axes of
    steps, so that changing lengths can share a plan.
    """
    if any(map(Tensor.is_neg, tensors)):
        tensors = [tensor.resolve_neg() for tensor in tensors]
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors]
    key = add, details, names, torch.get_num_threads(), *layouts
    runner, device, shapes = _plans.get(key, lambda: _plan(add, details, names, tensors, axes))
    if shortcut is not None:
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _shortcuts.get(shortcut, list)[:] = guard.check, runner, shapes
    fresh = shapes if last is None else shapes[:-1]
    outputs = [*starmap(_empty_strided_cpu, fresh)]
    if last is not None:
        outputs.append(last(shapes[-1][0][0], shapes[-1][2], device))
    runner([*tensors, *outputs])
    return outputs


def shortcut_for(*call: Hashable) -> Hashable | None:
    """A key for calls that, given tensors of the same kinds, need no further look. None if this call must have one."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or torch._C._is_any_autocast_enabled():
        return None
    return *call, torch.is_grad_enabled(), torch.get_num_threads()


def run_again(shortcut: Hashable | None, tensors: Sequence[Any]) -> list[Tensor] | None:
    """Repeats the last `run` with this shortcut, if the tensors are like its own: a stream repeats its shapes.

    PyTorch's guard compares class, type, device, shape, strides, `requires_grad` and dispatch keys (the thread's too,
    so any mode or transform shows) of them all in the time that Python takes for one.
    """
    if shortcut is None or not (recent := _shortcuts.get(shortcut, list)):
        return None
    fits, runner, shapes = recent
    if not fits(*tensors):
        return None
    outputs = [*starmap(_empty_strided_cpu, shapes)]
    runner([*tensors, *outputs])
    return outputs
