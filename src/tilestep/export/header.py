"""The C header. Nothing of a user's reaches it but identifiers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilestep.export.driver import MESSAGES, Driver, Status
from tilestep.export.interface import Argument, Size, identifiers, names_in, spelt
from tilestep.ir import types as t
from tilestep.runtime.program import Buffer
from tilestep.version import __version__

SIGNATURE = "/* Made by tilestep"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_C_TYPES = {dtype: f"{dtype.name}_t" for dtype in t.INTEGERS} | dict.fromkeys(t.HALVES, "uint16_t")
_C_TYPES |= {t.bool_: "uint8_t", t.float32: "float", t.float64: "double"}
_SIGNS = {"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})"}
_IN_WORDS = _SIGNS | {"name": "{}", "truediv": "({} / {})", "floordiv": "floor({} / {})", "mod": "({} mod {})"}
_IN_WORDS |= {"min": "min({}, {})", "max": "max({}, {})", "floor": "floor({})"}
_DIVIDE = "TILESTEP_FLOOR_DIVIDE"  # C's own division rounds towards zero
_IN_C = _SIGNS | {"name": "(int64_t)(n_{})", "truediv": "((double){} / {})", "floordiv": _DIVIDE + "({}, {})"}
_IN_C |= {"mod": "(({0} % {1} + {1}) % {1})", "floor": "((int64_t){0} - ((int64_t){0} > {0}))"}
_IN_C |= {"min": "({0} < {1} ? {0} : {1})", "max": "({0} > {1} ? {0} : {1})"}


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"the name is {name!r}; expected a C identifier: a letter, then up to 63 letters, digits and underscores"
        )


def distinct_labels(buffers: Sequence[Buffer]) -> list[str]:
    return identifiers(buffer.allocation.name for buffer in buffers)


def header(driver: Driver) -> str:
    name, macro, (sizes, arrays, weights) = driver.name, driver.name.upper(), driver.interface
    # The names stand in comments, as a model's may be keywords or macros in C.
    leading = [f"int64_t /* {size} */" for size in sizes]
    params = [f"{'' if a.is_written else 'const '}{_C_TYPES[a.dtype]} * /* {a.name} */" for a in arrays]
    params = [*leading, *["const void *weights"] * bool(weights), *params, "void *workspace", "size_t workspace_size"]
    notes = {**MESSAGES, Status.CHECK_FAILED: "and up: a kernel refused its data; the outputs may be partly written"}
    counts = [_count(f"{macro}_{a.name.upper()}_COUNT", a.shape, list(sizes)) for a in arrays + weights]
    described = [(size, f"from {allowed[0]} to {allowed[-1]}") for size, allowed in sizes.items()]
    lines = [
        f"{SIGNATURE} {__version__} for {', '.join(c.cpu for c in driver.levels)} on {driver.levels[0].triple}. */",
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
        *(f"    {macro}_{status.name} = {status.value}, /* {notes[status]} */" for status in Status),
        f"    {macro}_BAD_STEPS = {macro}_BAD_SIZE /* a stack's only size is its steps */",
        "};",
        "",
        "/* The elements of each array. */",
        *[f"#define {_DIVIDE}(a, b) ((a) / (b) - ((a) % (b) != 0 && ((a) < 0) != ((b) < 0)))"]
        * any(_DIVIDE in count for count in counts),
        *counts,
        "",
        *_workspace(driver, leading),
        *_pack(driver),
        "/* Runs on the calling thread, and never allocates or locks. Concurrent calls need a workspace each.",
        *_table([*described, *((argument.name, _description(argument)) for argument in arrays)]),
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


def _workspace(driver: Driver, sizes: list[str]) -> list[str]:
    smaller = " They serve smaller sizes too." * bool(sizes)
    lines = [
        f"/* The bytes of workspace that a run needs, at any alignment.{smaller} */",
        f"int {driver.name}_workspace_size({', '.join([*sizes, 'size_t *size'])});",
    ]
    if (most := driver.most_workspace_bytes) is not None:  # an array of no elements is not C
        lines += [f"#define {driver.name.upper()}_WORKSPACE_SIZE {max(1, most)} /* enough for any run */"]
    return [*lines, ""]


def _pack(driver: Driver) -> list[str]:
    macro, weights = driver.name.upper(), driver.interface.weights
    if not weights:
        return []
    return [
        f"#define {macro}_WEIGHT_ARRAYS {len(weights)}",
        f"#define {macro}_WEIGHTS_SIZE {driver.packed_bytes}",
        "",
        "/* Packs these arrays, in this order, into memory that any number of runs may then share. Do not move it.",
        *_table([(weight.name, _description(weight)) for weight in weights]),
        f"int {driver.name}_pack(const void *const arrays[], void *weights, size_t weights_size);",
        "",
    ]


def _table(rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in rows), default=0)
    return [" *", *(f" *   {name:{width}}  {text}" for name, text in rows), " */"]


def _count(macro: str, shape: Sequence[Size], sizes: list[str]) -> str:
    """The macro takes the free sizes that the shape depends on, in the order that `run` does."""
    fixed, factors = 1, []
    for size in shape:
        if isinstance(size, int):
            fixed *= size
        else:
            factors.append(f"(size_t){spelt(size, _IN_C)}")
    if not factors:
        return f"#define {macro} {fixed}"
    params = [f"n_{name}" for name in sizes if any(name in names_in(size) for size in shape)]
    return f"#define {macro}({', '.join(params)}) ({' * '.join(factors)} * {fixed})"


def _description(argument: Argument) -> str:
    text = argument.dtype.name + "".join(f"[{spelt(size, _IN_WORDS)}]" for size in argument.shape)
    if argument.strides is not None:
        text += f", with strides of {', '.join(map(str, argument.strides))} elements"
    text += "; NULL for zeros" * argument.is_optional + "; written" * argument.is_written
    return text + f"; may be the same array as {' or '.join(argument.shares_with)}" * bool(argument.shares_with)
