"""Models, stacks, plans and kernels as an object file and a C header, which need nothing else at run time."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilestep.backends.cpu.target import CPUS as NAMED_CPUS
from tilestep.backends.cpu.target import NAMED, Target, host
from tilestep.export.driver import Driver
from tilestep.export.header import SIGNATURE, check_name, header
from tilestep.export.models import as_model, model_source
from tilestep.export.stacks import stack_inputs, stack_source
from tilestep.export.variants import Source
from tilestep.export.wasm import WebExport, web_export
from tilestep.files import replacing
from tilestep.recurrent import Stack
from tilestep.runtime.plan import Plan
from tilestep.runtime.program import Program

CPUS = ("native", *NAMED_CPUS)
SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0.0", "windows": "pc-windows-msvc"}


class Exported(NamedTuple):
    name: str
    header: str
    object_code: bytes
    weight_bytes: int = 0  # in the object; the rest is code
    packed_bytes: int = 0  # that weights given at run time need
    workspace_bytes: int | None = None  # for any run; None if a size has no maximum
    sizes: Mapping[str, range] = {}  # that are free

    def __str__(self) -> str:
        workspace = "as the sizes need" if self.workspace_bytes is None else f"{self.workspace_bytes:,} bytes"
        weights = f"{self.weight_bytes:,} bytes" + f", and {self.packed_bytes:,} at run time" * bool(self.packed_bytes)
        code = len(self.object_code) - self.weight_bytes
        free = [f"{name}: from {size[0]:,} to {size[-1]:,}" for name, size in self.sizes.items()]
        return "\n".join([*free, f"code: {code:,} bytes; weights: {weights}; workspace: {workspace}"])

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
    what: Any,
    name: str,
    *,
    cpu: str = "native",
    system: str | None = None,
    batch: int | None = None,
    steps: int | None = None,
    inputs: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    sizes: Mapping[str, int] | None = None,
    constants: Mapping[str, Any] | None = None,
    precision: str | None = None,
    max_sizes: Mapping[str, int] | None = None,
    weights_at_run_time: bool = False,
) -> Exported | WebExport:
    """Compiles a model, a frozen stack, an operator's `plan(...)` or a kernel's `program(...)` to `NAME_run`.

    A model is an ONNX file's path, a session or a frozen module. `shapes` gives its inputs' shapes, in which a name is
    a free size; `sizes` fixes free sizes, and `constants` the values of inputs. A stack takes `batch` sequences (one by
    default) and, unless `steps` fixes it, any number of steps; `inputs` adds any of "lengths", "mask", "reset" and
    "keep" to its arguments. For either, `max_sizes` bounds free sizes, and `weights_at_run_time` leaves the weights out
    and adds `NAME_pack`. `cpu` may list several levels of x86, with commas. With "wasm" the result is a JavaScript
    module and its WebAssembly instead.
    """
    check_name(name)
    levels = _levels(cpu, system)
    model = None if isinstance(what, Stack | Plan | Program) else as_model(what)
    if not model and not isinstance(what, Stack | Plan | Program):
        raise TypeError(
            f"cannot export a {type(what).__name__}; expected an ONNX file, a session, a frozen module or stack, "
            "an operator's .plan(...) or a kernel's .program(grid, ...)"
        )
    if not isinstance(what, Stack) and (batch is not None or steps is not None or inputs):
        raise TypeError("batch, steps and inputs are for stacks; anything else has its arguments already")
    if not model and (shapes or sizes or constants or precision):
        raise TypeError("shapes, sizes, constants and precision are for whole models")
    if model:
        precision = precision or getattr(what, "precision", None)
        source = model_source(model, shapes or {}, sizes or {}, constants or {}, precision, weights_at_run_time)
    elif isinstance(what, Stack):
        source = stack_source(what, stack_inputs(what, batch, steps, inputs), weights_at_run_time)
    elif weights_at_run_time:
        raise TypeError("weights_at_run_time is for models and stacks; a plan or a program has its arguments already")
    else:
        program = what.program if isinstance(what, Plan) else what
        source = Source(lambda sizes, target: program)
    driver = Driver(name, source.limited(max_sizes or {}), levels)
    if levels[0].isa.name == "wasm32":
        return web_export(driver)
    needs = sum(map(len, driver.contents.constants)), driver.packed_bytes, driver.most_workspace_bytes
    return Exported(name, header(driver), driver.object_code(), *needs, driver.interface.sizes)


def _levels(cpus: str, system: str | None) -> list[Target]:
    levels = [_target(cpu, system) for cpu in dict.fromkeys(cpus.split(",") if isinstance(cpus, str) else [cpus])]
    if len(levels) > 1 and any(level.isa.name != "x86_64" for level in levels):
        raise ValueError(f"cpu is {cpus!r}; only levels of x86 can share an object")
    return sorted(levels, key=lambda level: (level.vector_bytes, len(level.isa.features)))


def _target(cpu: str, system: str | None) -> Target:
    if cpu not in CPUS:
        raise ValueError(f"cpu is {cpu!r}; expected one of {', '.join(CPUS)}")
    if system is not None and system not in SYSTEMS:
        raise ValueError(f"system is {system!r}; expected one of {', '.join(SYSTEMS)}")
    if cpu == "native" and system is not None:
        raise ValueError(f"a system needs a named cpu; there are {', '.join(NAMED)}")
    return host() if cpu == "native" else Target.named(cpu, system and SYSTEMS[system])
