"""The header and the source of an Ascend export: the kernels, and a host entry in two phases."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilestep.backends.ascend import cpp
from tilestep.backends.ascend.code import Kernel
from tilestep.export.ascend_layout import CONSTANTS, STATUS_BYTES, WORKSPACE, Lowered
from tilestep.export.header import SIGNATURE, distinct_labels
from tilestep.runtime.program import Buffer
from tilestep.version import __version__

_STATUSES = {
    "OK": "success",
    "NULL_POINTER": "an array that is not empty, or another pointer that is needed, is NULL",
    "NO_WORKSPACE": "the workspace is NULL",
    "SMALL_WORKSPACE": "the workspace is smaller than the tiling asks for",
    "TOO_FEW_CORES": "there are fewer clusters than one, or than must meet at a barrier",
    "BAD_TILING": "the tiling is not one that the first phase gave",
    "RUNTIME_ERROR": "a call of the CANN runtime failed",
    "CHECK_FAILED": "a kernel refused its data; the outputs may be partly written",
}

_LAUNCH = """\
#ifdef __CPU_SIM // it has one core here, and no stream
#define LAUNCH(kernel, blocks, stream, ...) kernel(__VA_ARGS__)
#else
#define LAUNCH(kernel, blocks, stream, ...) kernel<<<blocks, nullptr, stream>>>(__VA_ARGS__)
#endif
"""


def _parameters(name: str, layout: Lowered, spelling: str) -> str:
    pairs = zip(layout.arguments, distinct_labels(layout.arguments), strict=True)
    arrays = [f"{'' if b.allocation.written else 'const '}void *{spelling.format(label)}" for b, label in pairs]
    arrays += ["const void *constants"] * bool(layout.constants)
    lines = [f"const {name}_tiling *tiling", *arrays, "void *workspace", "size_t workspace_size", "void *stream"]
    return ",".join(f"\n    {line}" for line in lines)


def _description(buffer: Buffer) -> str:
    text = buffer.dtype.name + "".join(f"[{size}]" for size in buffer.shape)
    text += "" if buffer.is_dense else f", with strides of {', '.join(map(str, buffer.strides))} elements"
    return text + "; written" * buffer.allocation.written


def header(name: str, layout: Lowered) -> str:
    macro, labels = name.upper(), distinct_labels(layout.arguments)
    arrays = {label: _description(buffer) for label, buffer in zip(labels, layout.arguments, strict=True)}
    statuses = [f"    {macro}_{status} = {n}, /* {text} */" for n, (status, text) in enumerate(_STATUSES.items())]
    listed = "".join(f" *   {label:{max(map(len, labels))}}  {text}\n" for label, text in arrays.items())
    if layout.constants:
        listed += f" * `constants` holds the {len(layout.constants):,} bytes of {name}.constants.\n"
    return f"""\
{SIGNATURE} {__version__} for the Ascend {layout.chip.name}. */
#ifndef {name}_TILESTEP_ASCEND_H
#define {name}_TILESTEP_ASCEND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{
{chr(10).join(statuses)}
}};

typedef struct {{
    size_t workspace_size;
    int64_t clusters;
    int64_t cores[{max(1, len(layout.kernels))}]; /* that each launch divides its workers among */
}} {name}_tiling;

/* Phase one: fits the launches to a device with this many clusters, of which up to {layout.cores} are used. */
int {name}_prepare(int64_t clusters, {name}_tiling *tiling);

/* Phase two: queues the launches on an aclrtStream. The arrays and the workspace are in the device's memory, and
 * must not overlap.
 *
{listed} */
int {name}_run({_parameters(name, layout, " /* {} */")});

/* Waits for the stream, and tells whether the kernels accepted their data. */
int {name}_finish(const void *workspace, void *stream);

#ifdef __cplusplus
}}
#endif
#endif
"""


def source(name: str, layout: Lowered) -> str:
    names = [f"{name}_{n}_{cpp.identifier(kernel.name)}" for n, kernel in enumerate(layout.kernels)]
    kernels = "\n".join(cpp.definition(kernel, names[n], n) for n, kernel in enumerate(layout.kernels))
    kernels = re.sub(r"(?m)^ +#", "#", kernels)
    ffts = any(map(cpp.needs_ffts, layout.kernels))
    lines = [
        f"{SIGNATURE} {__version__} for the Ascend {layout.chip.name}. */",
        "// Integers wrap around, and tiles of different types share bytes: use -fwrapv and -fno-strict-aliasing.",
        f'#include "{name}.h"',
        "",
        "#include <pto/pto-inst.hpp>",
        "#ifndef __CPU_SIM",
        "#include <acl/acl.h>",
        *["#include <runtime/rt.h>"] * ffts,
        "#endif",
        "",
        f"namespace {name}_kernels {{",
        "using namespace pto;",
        "",
        cpp.prelude(layout.chip, kernels),
        kernels,
        f"}} // namespace {name}_kernels",
        "",
        _LAUNCH,
        *_prepare(name, layout),
        "",
        *_run(name, layout, names, ffts),
        "",
        *_finish(name),
    ]
    return "\n".join(lines) + "\n"


def _prepare(name: str, layout: Lowered) -> Iterator[str]:
    macro, gang = name.upper(), max((kernel.gang for kernel in layout.kernels), default=1)
    yield f"int {name}_prepare(int64_t clusters, {name}_tiling *tiling)"
    yield "{"
    yield f"    if (!tiling) return {macro}_NULL_POINTER;"
    yield f"    if (clusters < {gang}) return {macro}_TOO_FEW_CORES;"
    yield f"    if (clusters > {layout.cores}) clusters = {layout.cores};"
    yield f"    *tiling = {{{layout.workspace_bytes}, clusters, {{}}}};"
    for n, kernel in enumerate(layout.kernels):
        most, available = (
            layout.cores_for(kernel),
            "clusters" if kernel.mixed else f"{layout.per_cluster(kernel)} * clusters",
        )
        fixed = kernel.gang > 1 or most == 1
        yield f"    tiling->cores[{n}] = {most if fixed else f'{available} < {most} ? {available} : {most}'};"
    yield f"    return {macro}_OK;"
    yield "}"


def _run(name: str, layout: Lowered, names: list[str], ffts: bool) -> Iterator[str]:
    macro = name.upper()
    homes: dict[object, str] = {WORKSPACE: "workspace", CONSTANTS: "constants"}
    labels = distinct_labels(layout.arguments)
    homes |= {b.allocation: f"array_{label}" for b, label in zip(layout.arguments, labels, strict=True)}
    needed = [
        "tiling",
        *(homes[b.allocation] for b in layout.arguments if b.size),
        *["constants"] * bool(layout.constants),
    ]
    yield f"int {name}_run({_parameters(name, layout, 'array_{}')})"
    yield "{"
    yield from (f"    if (!{pointer}) return {macro}_NULL_POINTER;" for pointer in needed)
    yield f"    if (!workspace) return {macro}_NO_WORKSPACE;"
    yield f"    {name}_tiling fitted;"
    yield f"    if ({name}_prepare(tiling->clusters, &fitted) != {macro}_OK) return {macro}_BAD_TILING;"
    yield f"    for (int n = 0; n < {len(names)}; n++) {{"
    yield f"        if (tiling->cores[n] != fitted.cores[n]) return {macro}_BAD_TILING;"
    yield "    }"
    yield f"    if (workspace_size < fitted.workspace_size) return {macro}_SMALL_WORKSPACE;"
    yield from ["    uint64_t ffts = 0;"] * ffts
    yield "#ifdef __CPU_SIM"
    yield f"    if (fitted.clusters != 1) return {macro}_BAD_TILING;"
    yield "    *(int32_t *)workspace = 0;"
    yield "    for (int64_t &cores : fitted.cores) cores = 1;"
    yield "#else"
    if ffts:
        yield "    uint32_t ffts_size = 0;"
        yield f"    if (rtGetC2cCtrlAddr(&ffts, &ffts_size) != 0) return {macro}_RUNTIME_ERROR;"
    yield f"    if (aclrtMemsetAsync(workspace, workspace_size, 0, {STATUS_BYTES}, stream) != 0) {{"
    yield f"        return {macro}_RUNTIME_ERROR;"
    yield "    }"
    yield "#endif"
    yield f"    uint8_t *const status = (uint8_t *)workspace, *const room = status + {layout.room_start};"
    for n, kernel in enumerate(layout.kernels):
        yield f"    LAUNCH({name}_kernels::{names[n]}, fitted.cores[{n}], stream,"
        yield from _pointers(kernel, homes)
        yield f"        room, status, fitted.cores[{n}]{', ffts' * cpp.needs_ffts(kernel)});"
    yield f"    return {macro}_OK;"
    yield "}"


def _pointers(kernel: Kernel, homes: dict[object, str]) -> Iterator[str]:
    for tensor in kernel.tensors:
        yield f"        (uint8_t *){homes[tensor.home]}{f' + {tensor.offset}' if tensor.offset else ''},"


def _finish(name: str) -> Iterator[str]:
    macro = name.upper()
    yield f"""\
int {name}_finish(const void *workspace, void *stream)
{{
    int32_t status = 0;
    if (!workspace) return {macro}_NO_WORKSPACE;
    if (aclrtSynchronizeStream(stream) != 0) return {macro}_RUNTIME_ERROR;
    if (aclrtMemcpy(&status, sizeof status, workspace, sizeof status, ACL_MEMCPY_DEVICE_TO_HOST) != 0) {{
        return {macro}_RUNTIME_ERROR;
    }}
    return status == 0 ? {macro}_OK : {macro}_CHECK_FAILED;
}}"""
