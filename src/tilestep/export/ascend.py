"""Programs for Huawei's Ascend NPUs: as PTO C++ with a host entry, and on a simulator of the lowered code."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tilestep.backends.ascend.chips import Chip, chip_named
from tilestep.backends.ascend.simulate import POISON, simulate
from tilestep.backends.ascend.timeline import trace
from tilestep.export.ascend_host import header, source
from tilestep.export.ascend_layout import CONSTANTS, STATUS_BYTES, WORKSPACE, Lowered
from tilestep.export.header import SIGNATURE, check_name
from tilestep.export.stacks import stack_inputs
from tilestep.files import replacing
from tilestep.ops.ascend import new_program
from tilestep.recurrent import Stack
from tilestep.runtime.arrays import Array, as_array
from tilestep.runtime.program import Buffer, Program


class AscendPlan(Lowered):
    """A program, lowered for one chip. `kernels` holds each launch's instructions."""

    def simulate(
        self, *inputs: Any, timeline: str | os.PathLike[str] | None = None, seed: int = 0, checks: bool = True
    ) -> tuple[Array, ...]:
        """Runs as a `ts.Plan` does: gives the outputs, and writes to the inputs that the kernels write.

        `timeline` names a JSON file for Perfetto. `seed` picks the order of the instructions that no flag orders.
        """
        program = self.program
        if len(inputs) != len(program.inputs):
            names = ", ".join(buffer.allocation.name for buffer in program.inputs)
            raise TypeError(f"{len(inputs)} inputs were given; expected {len(program.inputs)}: {names}")
        homes: dict[Any, Array] = {b.allocation: np.full(b.bounds()[1], POISON, np.uint8) for b in self.arguments}
        views = [_seen(homes[buffer.allocation], buffer) for buffer in self.arguments]
        for given, buffer, view in zip(inputs, program.inputs, views, strict=False):
            view[...] = _checked(given, buffer)
        homes[WORKSPACE] = np.full(STATUS_BYTES + self.placement.nbytes, POISON, np.uint8)
        homes[CONSTANTS] = np.frombuffer(self.constants, np.uint8)
        events = [(k.name, simulate(k, self.cores_for(k), homes, seed, checks)) for k in self.kernels]
        if timeline is not None:
            with replacing(timeline) as file:
                file.write_text(json.dumps(trace(events)), encoding="utf-8")
        for given, buffer, view in zip(inputs, program.inputs, views, strict=False):
            if buffer.allocation.written:
                given[...] = view
        return tuple(views[len(inputs) :])

    def files(self, name: str) -> dict[str, bytes]:
        """NAME.h, NAME.cpp and, if the program holds weights or tables, NAME.constants."""
        check_name(name)
        files = {f"{name}.h": header(name, self).encode(), f"{name}.cpp": source(name, self).encode()}
        return files | ({f"{name}.constants": bytes(self.constants)} if self.constants else {})

    def save(self, name: str, folder: str | os.PathLike[str] = ".") -> list[Path]:
        """Writes the `files`, and gives their paths. None is replaced until all are complete."""
        files = {Path(folder, file): contents for file, contents in self.files(name).items()}
        for path in list(files)[:2]:
            if path.is_file() and not path.read_bytes().startswith(SIGNATURE.encode()):
                raise FileExistsError(f"{path} exists, and tilestep did not write it; choose another name or folder")
        Path(folder).mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for path, contents in files.items():
                stack.enter_context(replacing(path)).write_bytes(contents)
        return list(files)

    def __str__(self) -> str:
        lines = [
            f"for the Ascend {self.chip.name}, with {self.workspace_bytes:,} bytes of workspace",
            *self.program.notes,
        ]
        for kernel in self.kernels:
            kind = "cluster" if kernel.mixed else "vector core"
            lines.append(
                f"{kernel.name}: a grid of {kernel.workers:,} on {self.cores_for(kernel)} {kind}(s), "
                f"with {kernel.offset_bits}-bit offsets"
            )
            lines += [f"  {where} fills a tile on the scalar unit, which is slow" for where in kernel.slow]
        return "\n".join(lines)


def _seen(home: Array, buffer: Buffer) -> Array:
    if not buffer.size:
        return np.empty(buffer.shape, buffer.dtype)
    return np.ndarray(
        buffer.shape, buffer.dtype, home, 0, [stride * buffer.dtype.itemsize for stride in buffer.strides]
    )


def _checked(given: Any, buffer: Buffer) -> Array:
    name = buffer.allocation.name
    array = as_array(given, name)
    if (array.dtype, array.shape) != (buffer.dtype, buffer.shape):
        raise ValueError(f"{name} is {array.dtype}{list(array.shape)}; expected {buffer.dtype}{list(buffer.shape)}")
    if buffer.allocation.written and not (isinstance(given, np.ndarray) and given.flags.writeable):
        raise ValueError(f"{name} is written by a kernel; expected a writable NumPy array")
    return array


def to_ascend(
    what: Stack | Program,
    chip: str | Chip,
    *,
    cores: int | None = None,
    batch: int | None = None,
    steps: int | None = None,
    inputs: Sequence[str] = (),
) -> AscendPlan:
    """Lowers a frozen stack, a kernel's `program(...)` or a program from `tilestep.ops.ascend`.

    `chip` is "910B", "910_93" or "950", and `cores` the most clusters to use. A stack needs its number of `steps`.
    """
    target = chip_named(chip)
    empty = new_program(target.cores if cores is None else cores)
    if isinstance(what, Stack):
        if steps is None:
            raise ValueError("steps is missing; an NPU's plan is made for a fixed number of steps")
        # The same arguments as an export to C has.
        for name, (dtype, shape) in stack_inputs(what, batch, steps, inputs).items():
            empty.input(name, [*map(int, shape)], dtype)
        what.add_to(empty, {buffer.allocation.name: buffer for buffer in empty.inputs})
        return AscendPlan(empty, target, empty.threads)
    if not isinstance(what, Program):
        raise TypeError(
            f"cannot export a {type(what).__name__} to an NPU; expected a frozen stack, a kernel's "
            ".program(grid, ...) or tilestep.ops.ascend.schedule(operator, ...)"
        )
    if batch is not None or steps is not None or inputs:
        raise TypeError("batch, steps and inputs are for stacks; a program has its arguments already")
    return AscendPlan(what, target, empty.threads)
