"""A plan: a program made ready to run on the CPU as one native call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tilestep.ir import types as t
from tilestep.laziness import cached_property
from tilestep.runtime import interpreting
from tilestep.runtime import program as p
from tilestep.runtime.arrays import Array, as_array, as_target
from tilestep.runtime.encoding import encode
from tilestep.runtime.memo import is_interpreting
from tilestep.runtime.native.layout import Table, Times
from tilestep.runtime.template import Filled
from tilestep.runtime.threads import RUNTIME


class Timing(NamedTuple):
    """One launch's part of a run. The first of several that run side by side is given the time of all."""

    kernel: str
    label: str | None
    seconds: float


class Plan:
    """Call it with the program's inputs, in order, to get its outputs as a tuple. Printing it says why it was chosen.

    A `hosted` plan is for framework adapters: its `entry` takes and gives the framework's tensors, and may run on
    the framework's threads.
    """

    entry: Callable[..., Any]
    """The bare entry point, for callers that count nanoseconds; `native.entry` says what it takes and gives."""
    table: Filled | None = None  # the interpreter has none
    _get_program: Callable[[], p.Program]

    def __init__(self, program: p.Program, hosted: bool = False) -> None:
        self._get_program = lambda: program
        if is_interpreting():
            self.entry = partial(interpreting.run, program)
        else:
            self.table = encode(program, hosted).table([])
            self.entry = RUNTIME.entry(self.table)

    @staticmethod
    def of(table: Filled, get_program: Callable[[], p.Program]) -> Plan:
        plan = Plan.__new__(Plan)
        plan.table, plan.entry, plan._get_program = table, RUNTIME.entry(table), get_program
        return plan

    @cached_property
    def program(self) -> p.Program:
        """It may have to be built for this; no call needs it."""
        return self._get_program()

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.table is None else int(self.table[Table.WORKSPACE_BYTES])

    @cached_property
    def buffers(self) -> list[p.Buffer]:
        """The inputs, and then the outputs."""
        if self.table is None:
            return self.program.inputs + self.program.outputs
        return self.table.template.buffers(self.table)

    @cached_property
    def _inputs(self) -> list[p.Buffer]:
        return [buffer for buffer in self.buffers if buffer.allocation.kind == "input"]

    @cached_property
    def _outputs(self) -> list[p.Buffer]:
        return self.buffers[len(self._inputs) :]

    def outputs(self) -> list[t.TileType]:
        """The type and shape of each output."""
        return [t.TileType(buffer.dtype, buffer.shape) for buffer in self._outputs]

    def __call__(self, *inputs: Any, out: Sequence[Any] | None = None, workspace: Any = None) -> tuple[Array, ...]:
        """With `out` (an array or None for each output) and `workspace` (uint8), nothing is allocated."""
        if len(inputs) != len(self._inputs):
            raise TypeError(f"the plan takes {_names(self._inputs)}, but {len(inputs)} arrays were given")
        out = (None,) * len(self._outputs) if out is None else out
        if not isinstance(out, tuple | list) or len(out) != len(self._outputs):
            raise TypeError(f"out must be a tuple with an array or None for each of {_names(self._outputs)}")
        result = self.entry(*inputs, *out, workspace)
        if result is None:
            arrays = [_conformed(given, buffer) for given, buffer in zip((*inputs, *out), self.buffers, strict=True)]
            result = self.entry(*arrays, self._checked_workspace(workspace))
        if result is None:
            raise ValueError("an array that the plan writes to shares memory with another of its arrays")
        return self.finish(result)

    def finish(self, result: Any) -> tuple[Array, ...]:
        """The outputs from what `entry` returned, or the error that it stands for."""
        if isinstance(result, Exception):
            raise result
        return result

    def profile(self, *inputs: Any, seconds: float = 0.05) -> list[Timing]:
        """The mean time of each launch, over as many runs as take that long. Reading the clock adds about 10 ns."""
        if self.table is None:
            raise ValueError("a plan that is interpreted cannot be timed")
        launches, table = self.table.template.launches, self.table.copy()
        times = np.zeros(Times.SIZE + len(launches.kernels), np.int64)
        table.template, table[Table.TIMES] = self.table.template, times.ctypes.data
        timed = Plan.of(table, self._get_program)
        timed(*inputs)
        # The team's clock has no exact rate, so it is compared with Python's.
        began, first_tick, runs = time.perf_counter(), times[Times.LATEST], 0
        times[Times.SIZE :] = 0
        while not runs or time.perf_counter() - began < seconds:
            timed(*inputs)
            runs += 1
        tick = (time.perf_counter() - began) / max(1, times[Times.LATEST] - first_tick)
        means = (times[Times.SIZE :] * tick / runs).tolist()
        return [Timing(*each) for each in zip(launches.kernels, launches.labels, means, strict=True)]

    def __str__(self) -> str:
        if self.table is None:
            count, notes = len(self.program.launches), self.program.notes
        else:
            count, notes = len(self.table.template.launches.kernels), self.table.template.notes
        lines = [f"{b.allocation.kind} {b.allocation.name}: {b.dtype}{list(b.shape)}" for b in self.buffers]
        return "\n".join([*lines, f"workspace: {self.workspace_bytes:,} bytes in {count} launch(es)", *notes])

    def _checked_workspace(self, workspace: Any) -> Array | None:
        if workspace is None:
            return None
        array = as_target(workspace, "workspace")
        if not array.flags.c_contiguous or array.nbytes < self.workspace_bytes:
            raise ValueError(
                f"workspace has {array.nbytes:,} bytes; expected at least {self.workspace_bytes:,}, contiguous"
            )
        return array.reshape(-1).view(np.uint8)


def _names(buffers: list[p.Buffer]) -> str:
    return "(" + ", ".join(buffer.allocation.name for buffer in buffers) + ")"


def _conformed(given: Any, buffer: p.Buffer) -> Array | None:
    """`given` as the plan needs it, or an error that says how it differs."""
    allocation = buffer.allocation
    if given is None and allocation.kind == "output":
        return None
    target = as_target(given, allocation.name) if allocation.written else None
    array = as_array(given if target is None else target, allocation.name)
    if (array.dtype, array.shape) != (buffer.dtype, buffer.shape):
        found, wanted = f"{array.dtype}{list(array.shape)}", f"{buffer.dtype}{list(buffer.shape)}"
        raise ValueError(f"{allocation.name} is {found}; the plan was made for {wanted}")
    if target is None and buffer.is_dense and not buffer.fits(array):
        return np.ascontiguousarray(array)
    if not buffer.fits(array) or (target is not None and target.size and not np.may_share_memory(array, target)):
        found = f"strides {p.element_strides(array)}" if target is None or target.dtype.isnative else "swapped bytes"
        raise ValueError(
            f"{allocation.name} has {found}; the plan was made for native order and strides {buffer.strides}"
        )
    return array


def run_into(plan: Plan, inputs: Sequence[Any], out: Any) -> tuple[Array, ...]:
    """Runs a plan for an operator. `out` is None, an array for the first output, or a tuple for the leading ones.

    One that the plan cannot write directly, for its strides or because it overlaps an input, is filled by a copy.
    """
    given = [] if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if len(given) > 1 and len(given) > len(plan._outputs):
        raise ValueError(f"out has {len(given)} arrays; expected at most {_names(plan._outputs)}")
    if (result := plan.entry(*inputs, *given)) is not None:
        return plan.finish(result)
    targets = [array if array is None else as_target(array, "out") for array in given]
    if (result := plan.entry(*inputs, *targets)) is not None:
        return plan.finish(result)
    _check_targets(targets, plan._outputs)
    return delivered(plan(*inputs), targets)


def delivered(results: tuple[Array, ...], out: Sequence[Any]) -> tuple[Array, ...]:
    """`results`, with the leading ones copied into those of `out` that are not None."""
    targets = [array if array is None else as_target(array, "out") for array in out]
    _check_targets(targets, results)
    final = list(results)
    for i, target in enumerate(targets):
        if target is not None:
            target[...], final[i] = results[i], target
    return tuple(final)


def _check_targets(targets: Sequence[Array | None], results: Sequence[Any]) -> None:
    for i, (target, result) in enumerate(zip(targets, results, strict=False)):
        if target is not None and (
            target.shape != result.shape or not np.can_cast(target.dtype, result.dtype, "equiv")
        ):
            found, wanted = (f"{a.dtype}{list(a.shape)}" for a in (target, result))
            raise ValueError(f"out is {found}; expected {wanted}" + (f" for result {i}" if len(results) > 1 else ""))
    given = [target for target in targets if target is not None and target.size]
    if any(map(_overlaps_itself, given)) or any(np.shares_memory(*pair) for pair in combinations(given, 2)):
        raise ValueError("out has elements that share memory, so one result would overwrite another")


def _overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
