"""Runs programs on CPU tensors where they lie, and on PyTorch's threads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilestep.ir.types import DTYPES
from tilestep.runtime import system
from tilestep.runtime.arrays import check_storage, view_of
from tilestep.runtime.memo import PlanCache
from tilestep.runtime.native.layout import Host
from tilestep.runtime.plan import Plan
from tilestep.runtime.planner import Axes, Planner
from tilestep.runtime.program import Layout, Program
from tilestep.runtime.threads import borrow_openmp, describe_host, get_num_threads
from tilestep.torch import internals
from tilestep.torch.internals import count_dispatch_modes, empty_strided, is_tracing

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_MOST_KEYS, _GUARDS_PER_KEY = 256, 4

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def _introduce_pytorch() -> None:
    """To the native runtime, which then reads and allocates its tensors, and borrows its threads."""
    library = internals.c_interface()
    getters = {
        Host.TYPE: "dtype",
        Host.RANK: "dim",
        Host.SHAPE: "sizes",
        Host.STRIDES: "strides",
        Host.DATA: "data_ptr",
    }
    getters |= {Host.OFFSET: "storage_offset", Host.STORAGE_BYTES: "storage_size"}
    words = {field: system.address(library[f"aoti_torch_get_{name}"]) for field, name in getters.items()}
    words |= {Host.TENSOR_CLASS: id(Tensor), Host.ALLOCATE: id(empty_strided), Host.HANDLE: internals.handle_word()}
    describe_host(words, {library[f"aoti_torch_dtype_{pair[0].name}"](): pair for pair in TORCH_TYPES.items()})
    if hasattr(library, "GOMP_parallel"):  # not every build links GNU's OpenMP interface
        borrow_openmp(library)


_introduce_pytorch()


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


def run_on(plan: Plan, names: Sequence[str], arguments: Sequence[Any]) -> Sequence[Any]:
    """`arguments` are as a hosted plan's entry takes them, and `names` are those of the first. They may be refused."""
    if plan.table is not None:
        return _results(plan.entry(*arguments), names, arguments)
    refuse_freed(dict(zip(names, arguments, strict=False)))
    given, made = [*arguments, *[None] * len(plan.buffers)][: len(plan.buffers)], []
    for position, buffer in enumerate(plan.buffers):
        if not isinstance(item := given[position], Tensor):
            given[position] = (item or empty_strided)(buffer.shape, buffer.strides, TORCH_TYPES[buffer.dtype])
        if buffer.allocation.kind == "output":
            made.append(given[position])
    return () if plan.entry(*[view_of(tensor, "a tensor") for tensor in given]) is None else made


def _results(outcome: Any, names: Sequence[str], arguments: Sequence[Any]) -> Sequence[Tensor]:
    if isinstance(outcome, int):
        name = names[outcome] if outcome < len(names) else "a tensor"
        refuse_freed({name: arguments[outcome]})
        raise RuntimeError(f"{name} has no memory of its own to read")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome or ()


class TensorPlan:
    """Call it with tensors that are laid out like those `given`, to get the program's outputs.

    For others it tries the `family`, an entry of the planner's `recent`. If that has no plan either, it gives nothing.
    """

    def __init__(self, plan: Plan, given: Mapping[str, Tensor], family: Callable[..., Any] | None = None) -> None:
        self.plan, self._names, self._family = plan, tuple(given), family or plan.entry
        self._is_native = plan.table is not None

    def __call__(self, tensors: Sequence[Tensor], allocators: Sequence[Any] = ()) -> Sequence[Tensor]:
        """`allocators` may have a function for each output, which takes its shape, strides and type; or None."""
        if self._is_native:
            outcome = self._family(*tensors, *allocators) if allocators else self._family(*tensors)
            if type(outcome) is tuple:
                return outcome
            if outcome is not None:
                return _results(outcome, self._names, tensors)
        return run_on(self.plan, self._names, [*tensors, *allocators])


class Shortcuts(PlanCache[list[tuple[Callable[..., bool], Run]]]):
    """What was run before, by a `shortcut_key` and a guard on its tensors."""

    def run_and_remember(
        self, key: Hashable, tensors: Sequence[Tensor], run: Run, any_sizes: bool = False
    ) -> Sequence[Tensor]:
        results = run(tensors)
        self.remember(key, tensors, run, any_sizes)
        return results

    def remember(self, key: Hashable, tensors: Sequence[Tensor], run: Run, any_sizes: bool = False) -> None:
        """With `any_sizes`, `run` checks the shapes and strides itself, and gives nothing for those that it refuses."""
        if key is not None and tensors and not tensors[0].is_cuda:  # what a GPU runs also depends on switches
            known = self.get((key, len(tensors)), list)
            known[:] = [(internals.guard_of(tensors, any_sizes), run), *known[: _GUARDS_PER_KEY - 1]]

    def run_again(self, key: Hashable, tensors: Sequence[Any]) -> Sequence[Tensor] | None:
        """Repeats what was run under this key on tensors like these, with no further checks; or gives None."""
        if key is not None:
            for fits, run in self._plans.get((key, len(tensors)), ()):
                if fits(*tensors) and (results := run(tensors)):
                    return results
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
        threads = thread_count()
        plan, family = self._planner.plan_with_family(inputs, threads, *details)
        return TensorPlan(plan, given, family)

    def run_and_remember(
        self, key: Hashable, given: Mapping[str, Tensor], run: Run, any_sizes: bool = False
    ) -> Sequence[Tensor]:
        return self.shortcuts.run_and_remember(key and (key, *given), [*given.values()], run, any_sizes)

    def run_again(self, key: Hashable, given: Mapping[str, Any]) -> Sequence[Tensor] | None:
        return self.shortcuts.run_again(key and (key, *given), [*given.values()])


def thread_count() -> int:
    return min(torch.get_num_threads(), get_num_threads())


def shortcut_key(*call: object) -> Hashable:
    """`call` must settle all that a guard on its tensors does not. Gives None if there can be no shortcut now."""
    if is_dynamo_compiling() or internals.is_in_forward_mode() or count_dispatch_modes() or is_tracing():
        return None
    return call, torch.is_grad_enabled(), torch.get_num_threads()


def resolved(given: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """PyTorch negates lazily, which an address does not show."""
    if not any(map(Tensor.is_neg, given.values())):
        return given
    return {name: tensor.resolve_neg() for name, tensor in given.items()}
