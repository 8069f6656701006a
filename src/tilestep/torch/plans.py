"""Runs programs on CPU tensors where they lie, and on PyTorch's threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from tilestep.ir.types import DTYPES
from tilestep.runtime.arrays import check_storage, view_of
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Axes, Planner
from tilestep.runtime.program import Layout, Program
from tilestep.runtime.threads import borrow_openmp, get_num_threads
from tilestep.torch import internals

if hasattr(_library := internals.extension(), "GOMP_parallel"):  # not every build links GNU's OpenMP interface
    borrow_openmp(_library)

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_MOST_KEYS, _GUARDS_PER_KEY = 256, 4

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def layout_of(name: str, tensor: Tensor) -> Layout:
    if tensor.dtype not in OUR_TYPES:
        raise TypeError(f"{name} has type {tensor.dtype}; expected bools, integers or real floats")
    return Layout(OUR_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride())


def refuse_freed(given: Mapping[str, Tensor]) -> None:
    """A storage can be resized under its views, as sharded training does. PyTorch's error for that is this type."""
    try:
        for name, tensor in given.items():
            check_storage(tensor, name)
    except ValueError as error:
        raise RuntimeError(str(error)) from None


class TensorPlan:
    """Call it with tensors that are laid out like those it was made for, to get the program's outputs."""

    def __init__(self, plan: Plan, names: Sequence[str]) -> None:
        self.plan, self._names = plan, names
        self._extents = [(b.dtype.itemsize, b.bounds()[1]) for b in plan.buffers[: len(names)]]  # in bytes
        self.outputs = [(b.shape, b.strides, TORCH_TYPES[b.dtype]) for b in plan.buffers[len(names) :]]
        self._argument = (lambda tensor: view_of(tensor, "a tensor")) if is_interpreting() else Tensor.data_ptr

    def __call__(self, tensors: Sequence[Tensor], last: Tensor | None = None) -> list[Tensor]:
        """`last` is where to put the last output."""
        for tensor, (itemsize, extent) in zip(tensors, self._extents):  # noqa: B905 (a keyword costs 0.2 us)
            if tensor.storage_offset() * itemsize + extent > tensor.untyped_storage().nbytes():
                refuse_freed(dict(zip(self._names, tensors, strict=True)))
        if last is None:
            outputs = [*starmap(internals.empty_strided, self.outputs)]
        else:
            outputs = [*starmap(internals.empty_strided, self.outputs[:-1]), last]
        self.plan.finish(self.plan.entry(*map(self._argument, (*tensors, *outputs))))
        return outputs


class Runner:
    """Runs the programs that `build(inputs, threads, *details)` gives. `varying` is the planner's."""

    def __init__(self, build: Callable[..., Program], varying: Axes | None = None) -> None:
        self._planner = Planner(build, varying, hosted=True)
        self._shortcuts: PlanCache[list[tuple[Callable[..., bool], Run]]] = PlanCache(_MOST_KEYS)

    def plan(self, given: Mapping[str, Tensor], *details: Hashable) -> TensorPlan:
        for name, tensor in given.items():
            if not tensor.is_cpu:
                raise RuntimeError(f"{name} is on {tensor.device}; expected cpu, where {next(iter(given))} is")
        inputs = {name: layout_of(name, tensor) for name, tensor in given.items()}
        threads = min(torch.get_num_threads(), get_num_threads())
        return TensorPlan(self._planner.plan(inputs, threads, *details), tuple(given))

    def run(self, given: Mapping[str, Tensor], *details: Hashable, key: Hashable = None) -> Sequence[Tensor]:
        """`key` is for a caller that tries `run_again` before its own checks."""
        given = resolved(given)
        if key is None:
            key = shortcut_key(*details, *[tensor.shape for tensor in given.values()])
            if results := self.run_again(key, given):
                return results
        return self.run_and_remember(key, given, self.plan(given, *details))

    def run_and_remember(self, key: Hashable, given: Mapping[str, Tensor], run: Run) -> Sequence[Tensor]:
        results = run(tensors := [*given.values()])
        if key is not None and tensors and tensors[0].is_cpu:  # what a GPU runs also depends on switches
            known = self._shortcuts.get((key, *given), list)
            known[:] = [(internals.guard_of(tensors), run), *known[: _GUARDS_PER_KEY - 1]]
        return results

    def run_again(self, key: Hashable, given: Mapping[str, Any]) -> Sequence[Tensor] | None:
        """Repeats what was run under this key on tensors like these, with no further checks; or gives None."""
        if key is not None:
            tensors = [*given.values()]
            for fits, run in self._shortcuts.get((key, *given), list):
                if fits(*tensors):
                    return run(tensors)
        return None


def shortcut_key(*call: Hashable) -> Hashable:
    """`call` must settle all that a guard on its tensors does not. Gives None if there can be no shortcut now."""
    if torch.compiler.is_compiling() or internals.is_in_forward_mode() or internals.count_dispatch_modes():
        return None
    return call, torch.is_grad_enabled(), torch.get_num_threads()


def resolved(given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """PyTorch negates lazily, which an address does not show."""
    if not any(map(Tensor.is_neg, given.values())):
        return given
    return {name: tensor.resolve_neg() for name, tensor in given.items()}
