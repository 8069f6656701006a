"""Stacks, plans and kernels as an object file and a C header, which need nothing else at run time."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilestep.backends.cpu import machine
from tilestep.backends.cpu.target import NAMED, Target, host
from tilestep.export.driver import Driver
from tilestep.export.header import SIGNATURE, check_name, header
from tilestep.export.outline import outline
from tilestep.export.stacks import stack_outline
from tilestep.files import replacing
from tilestep.ops.recurrent import Stack
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Program

CPUS = ("native", *NAMED)
SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0.0", "windows": "pc-windows-msvc"}


class Exported(NamedTuple):
    name: str
    header: str
    object_code: bytes

    def save(self, folder: str | os.PathLike[str] = ".") -> tuple[Path, Path]:
        """Writes NAME.h and NAME.o, and gives their paths. Neither is replaced until both are complete."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = Path(folder, f"{self.name}.h"), Path(folder, f"{self.name}.o")
        if paths[0].is_file() and not paths[0].read_bytes().startswith(SIGNATURE.encode()):
            raise FileExistsError(f"{paths[0]} exists, and tilestep did not write it; choose another name or folder")
        with replacing(paths[0]) as header_file, replacing(paths[1]) as object_file:
            header_file.write_bytes(self.header.encode())
            object_file.write_bytes(self.object_code)
        return paths


def to_c(
    what: Stack | Plan | Program,
    name: str,
    *,
    cpu: str = "native",
    system: str | None = None,
    batch: int | None = None,
    steps: int | None = None,
    inputs: Sequence[str] = (),
) -> Exported:
    """Compiles a frozen stack, an operator's `plan(...)` or a kernel's `program(...)` to `NAME_run` and its fellows.

    A plan or a program has its shapes already. A stack takes `batch` sequences (one by default) and, unless `steps`
    fixes it, any number of steps; `inputs` adds any of "lengths", "mask", "reset" and "keep" to its arguments.
    """
    check_name(name)
    target = _target(cpu, system)
    if isinstance(what, Stack):
        outlined = stack_outline(what, target, 1 if batch is None else batch, steps, inputs)
    elif not isinstance(what, Plan | Program):
        raise TypeError(
            f"cannot export a {type(what).__name__}; expected a frozen stack, "
            "an operator's .plan(...) or a kernel's .program(grid, ...)"
        )
    elif batch is not None or steps is not None or inputs:
        raise TypeError("batch, steps and inputs are for stacks; a plan or a program has its arguments already")
    else:
        outlined = outline([what.program if isinstance(what, Plan) else what])
    text = str(Driver(name, outlined, target).module)
    with machine.LOCK:
        return Exported(name, header(name, outlined, target), machine.object_code(text, target, for_this_process=False))


def _target(cpu: str, system: str | None) -> Target:
    if cpu not in CPUS:
        raise ValueError(f"cpu is {cpu!r}; expected one of {', '.join(CPUS)}")
    if system is not None and system not in SYSTEMS:
        raise ValueError(f"system is {system!r}; expected one of {', '.join(SYSTEMS)}")
    if cpu == "native" and system is not None:
        raise ValueError(f"a system needs a named cpu; there are {', '.join(NAMED)}")
    return host() if cpu == "native" else Target.named(cpu, system and SYSTEMS[system])
