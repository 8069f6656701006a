"""Runs programs on CPU tensors where they lie, and on PyTorch's threads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilestep.ir.types import DTYPES
from tilestep.runtime.arrays import check_storage, view_of
from tilestep.runtime.memo import PlanCache, is_interpreting
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Axes, Planner
from tilestep.runtime.program import Layout, Program
from tilestep.runtime.threads import borrow_openmp, get_num_threads
from tilestep.torch import internals
from tilestep.torch.internals import empty_strided

if hasattr(_library := internals.extension(), "GOMP_parallel"):  # not every build links GNU's OpenMP interface
    borrow_openmp(_library)

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_MOST_KEYS, _GUARDS_PER_KEY = 256, 4
# Looking a method up on a tensor takes half as long as calling it.
_storage, _storage_offset, _storage_bytes = Tensor.untyped_storage, Tensor.storage_offset, torch.UntypedStorage.nbytes

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def layout_of(name: str, tensor: Tensor) -> Layout:
    if (dtype := OUR_TYPES.get(tensor.dtype)) is None:
        raise TypeError(f"{name} has type {tensor.dtype}; expected bools, integers or real floats")
    return tuple.__new__(Layout, (dtype, (*tensor.shape,), tensor.stride()))  # in half the time of its constructor


def extent_of(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():  # as any empty one is
        return tensor.nbytes
    strides = tensor.stride()
    return (sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize


def refuse_freed(given: Mapping[str, Tensor]) -> None:
    """A storage can be resized under its views, as sharded training does. PyTorch's error for that is this type."""
    for name, tensor in given.items():
        if tensor.storage_offset() * tensor.itemsize + extent_of(tensor) > tensor.untyped_storage().nbytes():
            try:
                check_storage(tensor, name)
            except ValueError as error:
                raise RuntimeError(str(error)) from None


class TensorPlan:
    """Call it with tensors that are laid out like those `given`, to get the program's outputs."""

    def __init__(self, plan: Plan, given: Mapping[str, Tensor]) -> None:
        self.plan, self._names, self._extents = plan, tuple(given), [*map(extent_of, given.values())]
        self.outputs = [(b.shape, b.strides, TORCH_TYPES[b.dtype]) for b in plan.buffers[len(given) :]]
        self._argument = (lambda tensor: view_of(tensor, "a tensor")) if is_interpreting() else Tensor.data_ptr

    def __call__(self, tensors: Sequence[Tensor], last: Tensor | None = None) -> list[Tensor]:
        """`last` is where to put the last output."""
        for tensor, extent in zip(tensors, self._extents):  # noqa: B905 (a keyword costs 0.2 us)
            if offset := _storage_offset(tensor):
                extent += offset * tensor.itemsize  # type: ignore[assignment]
            if extent > _storage_bytes(_storage(tensor)):
                refuse_freed(dict(zip(self._names, tensors, strict=True)))
        if last is None:
            outputs = [*starmap(empty_strided, self.outputs)]
        else:
            outputs = [*starmap(empty_strided, self.outputs[:-1]), last]
        if type(outcome := self.plan.entry(*map(self._argument, [*tensors, *outputs]))) is not tuple:
            self.plan.finish(outcome)
        return outputs


class Shortcuts(PlanCache[list[tuple[Callable[..., bool], Run]]]):
    """What was run before, by a `shortcut_key` and a guard on its tensors."""

    def run_and_remember(self, key: Hashable, tensors: Sequence[Tensor], run: Run) -> Sequence[Tensor]:
        results = run(tensors)
        if key is not None and tensors and tensors[0].is_cpu:  # what a GPU runs also depends on switches
            known = self.get((key, len(tensors)), list)
            known[:] = [(internals.guard_of(tensors), run), *known[: _GUARDS_PER_KEY - 1]]
        return results

    def run_again(self, key: Hashable, tensors: Sequence[Any]) -> Sequence[Tensor] | None:
        """Repeats what was run under this key on tensors like these, with no further checks; or gives None."""
        if key is not None:
            for fits, run in self._plans.get((key, len(tensors)), ()):
                if fits(*tensors):
                    return run(tensors)
        return None


class Runner:
    """Runs the programs that `build(inputs, threads, *details)` gives. `varying` is the planner's."""

    def __init__(self, build: Callable[..., Program], varying: Axes | None = None) -> None:
        self._planner, self.shortcuts = Planner(build, varying, hosted=True), Shortcuts(_MOST_KEYS)

    def plan(self, given: Mapping[str, Tensor], *details: Hashable) -> TensorPlan:
        for name, tensor in given.items():
            if not tensor.is_cpu:
                raise RuntimeError(f"{name} is on {tensor.device}; expected cpu, where {next(iter(given))} is")
        inputs = {name: layout_of(name, tensor) for name, tensor in given.items()}
        threads = min(torch.get_num_threads(), get_num_threads())
        return TensorPlan(self._planner.plan(inputs, threads, *details), given)

    def run(self, given: Mapping[str, Tensor], *details: Hashable) -> Sequence[Tensor]:
        given = resolved(given)
        key = shortcut_key(*details, *[tensor.shape for tensor in given.values()])
        return self.run_again(key, given) or self.run_and_remember(key, given, self.plan(given, *details))

    def run_and_remember(self, key: Hashable, given: Mapping[str, Tensor], run: Run) -> Sequence[Tensor]:
        return self.shortcuts.run_and_remember(key and (key, *given), [*given.values()], run)

    def run_again(self, key: Hashable, given: Mapping[str, Any]) -> Sequence[Tensor] | None:
        return self.shortcuts.run_again(key and (key, *given), [*given.values()])


def shortcut_key(*call: object) -> Hashable:
    """`call` must settle all that a guard on its tensors does not. Gives None if there can be no shortcut now."""
    if is_dynamo_compiling() or internals.is_in_forward_mode() or internals.count_dispatch_modes():
        return None
    return call, torch.is_grad_enabled(), torch.get_num_threads()


def resolved(given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """PyTorch negates lazily, which an address does not show."""
    if not any(map(Tensor.is_neg, given.values())):
        return given
    return {name: tensor.resolve_neg() for name, tensor in given.items()}
