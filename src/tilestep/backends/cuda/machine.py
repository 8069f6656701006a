"""From Triton source to machine code. This needs no GPU."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from tilestep.backends.cuda.emit import Word
from tilestep.backends.cuda.lower import Lowered
from tilestep.ir import types as t

_FLOATS = {t.float16: "fp16", t.bfloat16: "bf16", t.float32: "fp32", t.float64: "fp64"}


def type_name(word: Word) -> str:
    dtype = word.pointee
    return "i64" if dtype is None else "*" + _FLOATS.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")


def python_function(name: str, source: str) -> Callable[..., Any]:
    """Triton reads a function's text through `inspect`, which looks in `linecache`."""
    file = f"<tilestep {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return names[name]


def compiled(kernel: Lowered, divisors: tuple[int, ...], capability: int) -> Any:
    """Triton's `CompiledKernel`, which it caches on disk. Each word is promised to be a multiple of its divisor."""
    source = ASTSource(
        JITFunction(python_function(kernel.name, kernel.source)),
        {word.name: type_name(word) for word in kernel.words},
        attrs={(i,): [["tt.divisibility", divisor]] for i, divisor in enumerate(divisors) if divisor > 1},
    )
    options = {
        "num_warps": kernel.warps,
        "num_stages": 1,  # the loops that may be pipelined say so themselves
        "enable_fp_fusion": False,
        "enable_reflect_ftz": kernel.flush_subnormals,
        "sanitize_overflow": False,  # integers wrap
        "launch_cooperative_grid": kernel.cooperative,
    }
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)
