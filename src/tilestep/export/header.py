"""The C header. Nothing of a user's reaches it but identifiers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from tilestep.backends.cpu.target import Target
from tilestep.export.driver import MESSAGES, Status
from tilestep.export.outline import Argument, Line, Outline
from tilestep.ir import types as t
from tilestep.runtime.program import Buffer
from tilestep.version import __version__

SIGNATURE = "/* Made by tilestep"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_C_TYPES = {dtype: f"{dtype.name}_t" for dtype in t.INTEGERS} | dict.fromkeys(t.HALVES, "uint16_t")
_C_TYPES |= {t.bool_: "uint8_t", t.float32: "float", t.float64: "double"}


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"the name is {name!r}; expected a C identifier: a letter, then up to 63 letters, digits and underscores"
        )


def header(name: str, outline: Outline, target: Target) -> str:
    macro, steps = name.upper(), ["int64_t steps"] * outline.has_steps
    labels = distinct_labels(outline.arguments)
    arrays = list(zip(labels, outline.arguments, strict=True))
    # The names stand in comments, as a kernel's may be keywords or macros in C.
    params = [f"{'' if a.allocation.written else 'const '}{_C_TYPES[a.dtype]} * /* {label} */" for label, a in arrays]
    params = [*steps, *params, "void *workspace", "size_t workspace_size"]
    notes = {**MESSAGES, Status.CHECK_FAILED: "and up: a kernel refused its data; the outputs may be partly written"}
    lines = [
        f"{SIGNATURE} {__version__} for {target.cpu} on {target.triple}. */",
        f"#ifndef {name}_TILESTEP_H",
        f"#define {name}_TILESTEP_H",
        "",
        "#include <stddef.h>",
        "#include <stdint.h>",
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        "enum {",
        *(f"    {macro}_{s.name} = {s.value}{',' * (s < max(Status))} /* {notes[s]} */" for s in Status),
        "};",
        "",
        "/* The elements of each array. */",
        *(_count(f"{macro}_{label.upper()}_COUNT", argument.shape) for label, argument in arrays),
        "",
        "/* The bytes of workspace that a run needs, at any alignment."
        + " It also serves for fewer steps." * outline.has_steps
        + " */",
        f"int {name}_workspace_size({', '.join([*steps, 'size_t *size'])});",
        "",
        "/* Runs on the calling thread, and never allocates or locks. Concurrent calls need a workspace each.",
        " *",
        *(f" *   {label:{max(map(len, labels))}}  {_description(argument)}" for label, argument in arrays),
        " */",
        f"int {name}_run(",
        ",\n".join(f"    {param}" for param in params) + ");",
        "",
        "/* What a status means. */",
        f"const char *{name}_message(int status);",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def distinct_labels(arguments: Sequence[Argument | Buffer]) -> list[str]:
    """Identifiers that differ in capitals too."""
    labels: list[str] = []
    for argument in arguments:
        label = "_".join(re.findall("[A-Za-z0-9]+", str(argument.allocation.name))) or "array"
        while label.upper() in map(str.upper, labels):
            label += f"_{len(labels)}"
        labels.append(label)
    return labels


def _count(macro: str, shape: Sequence[Line]) -> str:
    fixed = math.prod(size.per_step or size.fixed for size in shape)
    if any(size.per_step for size in shape):
        return f"#define {macro}(steps) ((size_t)(steps) * {fixed})"
    return f"#define {macro} {fixed}"


def _description(argument: Argument) -> str:
    text = argument.dtype.name + "".join("[steps]" if n.per_step else f"[{n.fixed}]" for n in argument.shape)
    if argument.strides is not None:
        text += f", with strides of {', '.join(str(stride.fixed) for stride in argument.strides)} elements"
    if argument.is_state:
        return text + "; NULL for zeros, and may be the array that receives the final state"
    return text + "; written" * argument.allocation.written
