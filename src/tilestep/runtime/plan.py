"""A plan: a program made ready to run on the CPU as one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilestep.backends.cpu.interface import fallible
from tilestep.backends.interpreter import Memory, interpret
from tilestep.backends.interpreter.run import failure
from tilestep.ir import types as t
from tilestep.ir.table import poison
from tilestep.runtime import program as p
from tilestep.runtime.arrays import Array, as_array, as_target
from tilestep.runtime.encoding import encode
from tilestep.runtime.memo import is_interpreting
from tilestep.runtime.native.layout import STATUS_BITS, Table
from tilestep.runtime.native.layout import Array as ArraySpec
from tilestep.runtime.threads import RUNTIME


class _Table(np.ndarray[Any, Any]):
    program: p.Program  # keeps alive the constants whose addresses are in the table


class Plan:
    """Call it with the program's inputs, in order, to get its outputs as a tuple. Printing it says why it was chosen.

    A `hosted` plan is for framework adapters: it takes addresses in place of arrays, on trust, and may run on the
    framework's threads.
    """

    def __init__(self, program: p.Program, hosted: bool = False) -> None:
        self.program = program
        self.workspace_bytes = 0
        self.entry: Callable[..., Any] = self._interpret
        """The bare entry point, for callers that count nanoseconds; `native.entry` says what it takes and gives."""
        if not is_interpreting():
            self._adopt(np.array(encode(program, hosted), np.int64), program)

    def _adopt(self, words: Array, holder: p.Program) -> None:
        table = words.view(_Table)
        table.program = holder
        self.entry, self.workspace_bytes, self._table = RUNTIME.bind(table), int(words[Table.WORKSPACE_BYTES]), table

    def outputs(self) -> list[t.TileType]:
        """The type and shape of each output."""
        if not hasattr(self, "_table"):
            return [t.TileType(buffer.dtype, buffer.shape) for buffer in self.program.outputs]
        words, at, shapes = self._table.tolist(), int(Table.SIZE), []
        for _ in range(words[Table.INPUTS] + words[Table.OUTPUTS]):
            rank, at = words[at + ArraySpec.RANK], at + ArraySpec.SIZE
            shapes.append(tuple(words[at : at + rank]))
            at += 2 * rank
        return [
            t.TileType(b.dtype, shape)
            for b, shape in zip(self._table.program.outputs, shapes[words[Table.INPUTS] :], strict=True)
        ]

    def __call__(self, *inputs: Any, out: Sequence[Any] | None = None, workspace: Any = None) -> tuple[Array, ...]:
        """With `out` (an array or None for each output) and `workspace` (uint8), nothing is allocated."""
        program = self.program
        if len(inputs) != len(program.inputs):
            raise TypeError(f"the plan takes {_names(program.inputs)}, but {len(inputs)} arrays were given")
        out = (None,) * len(program.outputs) if out is None else out
        if not isinstance(out, tuple | list) or len(out) != len(program.outputs):
            raise TypeError(f"out must be a tuple with an array or None for each of {_names(program.outputs)}")
        result = self.entry(*inputs, *out, workspace)
        if result is None:
            arrays = [_conformed(given, buffer) for given, buffer in zip((*inputs, *out), self._buffers, strict=True)]
            result = self.entry(*arrays, self._checked_workspace(workspace))
        if result is None:
            raise ValueError("an array that the plan writes to shares memory with another of its arrays")
        return self.finish(result)

    def finish(self, result: Any) -> tuple[Array, ...]:
        """The outputs from what `entry` returned, or the error that it stands for."""
        if type(result) is int:
            in_bundle, status = divmod(result & 0xFFFFFFFF, 1 << STATUS_BITS)
            raise failure(fallible(self.program.launches[(result >> 32) + in_bundle].function)[status - 1])
        return result

    def __str__(self) -> str:
        program = self.program
        lines = [f"{b.allocation.kind} {b.allocation.name}: {b.dtype}{list(b.shape)}" for b in self._buffers]
        lines += [f"workspace: {self.workspace_bytes:,} bytes in {len(program.launches)} launch(es)", *program.notes]
        return "\n".join(lines)

    @property
    def _buffers(self) -> list[p.Buffer]:
        return self.program.inputs + self.program.outputs

    def _checked_workspace(self, workspace: Any) -> Array | None:
        if workspace is None:
            return None
        array = as_target(workspace, "workspace")
        if not array.flags.c_contiguous or array.nbytes < self.workspace_bytes:
            raise ValueError(
                f"workspace has {array.nbytes:,} bytes; expected at least {self.workspace_bytes:,}, contiguous"
            )
        return array.reshape(-1).view(np.uint8)

    def _interpret(self, *given: Any) -> tuple[Array, ...] | None:
        """`entry`, on the interpreter."""
        program, memory, buffers = self.program, Memory(), self._buffers
        arrays: list[Any] = [*given, *[None] * len(buffers)][: len(buffers)]
        for i, buffer in enumerate(buffers):
            if arrays[i] is None and i >= len(program.inputs):
                arrays[i] = poison(t.TileType(buffer.dtype, buffer.shape))
                memory.add_fresh(arrays[i])
            elif not _fits(arrays[i], buffer):
                return None
        for i, buffer in enumerate(buffers):
            others = arrays[:i] + arrays[i + 1 :] if buffer.allocation.written and not program.aliased else []
            if any(np.may_share_memory(arrays[i], other) for other in others):
                return None
        workspace = np.full(program.temporary_bytes, 0xFF, np.uint8)
        memory.add_fresh(workspace)
        homes = {buffer.allocation: array for buffer, array in zip(buffers, arrays, strict=True)}
        for launch in program.launches:
            args = [resolve(arg, homes, workspace) if type(arg) is p.Buffer else arg for arg in launch.args]
            interpret(launch.function, launch.grid, args, memory)
        return tuple(arrays[len(program.inputs) :])


def resolve(buffer: p.Buffer, homes: dict[p.Allocation, Array], workspace: Array) -> Array:
    """The array that a buffer stands for, given those of the program's inputs and outputs."""
    allocation = buffer.allocation
    home = workspace if allocation.kind == "temporary" else homes.get(allocation, allocation.array)
    assert home is not None
    if not buffer.size:
        return np.empty(buffer.shape, buffer.dtype)
    first = home[(slice(1),) * home.ndim + (None,)].reshape(1).view(np.uint8)
    offset = allocation.start + buffer.offset
    start = as_strided(first, (2, buffer.dtype.itemsize), (offset, 1))[1]
    strides = [stride * buffer.dtype.itemsize for stride in buffer.strides]
    return as_strided(start, (*buffer.shape, buffer.dtype.itemsize), (*strides, 1)).view(buffer.dtype)[..., 0]


def _names(buffers: list[p.Buffer]) -> str:
    return "(" + ", ".join(buffer.allocation.name for buffer in buffers) + ")"


def _fits(array: Any, buffer: p.Buffer) -> bool:
    if type(array) is not np.ndarray or array.dtype is not buffer.dtype or array.shape != buffer.shape:
        return False
    strides = zip(array.shape, array.strides, buffer.strides, strict=True)
    same = not array.size or all(n == 1 or found == wanted * array.itemsize for n, found, wanted in strides)
    return same and (array.flags.writeable or not buffer.allocation.written)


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
    if target is None and buffer.is_dense and not _fits(array, buffer):
        return np.ascontiguousarray(array)
    if not _fits(array, buffer) or (target is not None and target.size and not np.may_share_memory(array, target)):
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
    if len(given) > 1 and len(given) > len(plan.outputs()):
        raise ValueError(f"out has {len(given)} arrays; expected at most {_names(plan.program.outputs)}")
    if (result := plan.entry(*inputs, *given)) is not None:
        return plan.finish(result)
    targets = [array if array is None else as_target(array, "out") for array in given]
    if (result := plan.entry(*inputs, *targets)) is not None:
        return plan.finish(result)
    _check_targets(targets, plan.program.outputs)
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
