"""Kernels as machine code in this process."""

from __future__ import annotations

from typing import NamedTuple

from tilestep.backends.cpu import machine
from tilestep.backends.cpu.target import Target, host
from tilestep.ir.nodes import Function
from tilestep.ir.printer import show
from tilestep.runtime import cache


class Compiled(NamedTuple):
    address: int
    arena_bytes: int


_by_function: dict[Function, Compiled] = {}
_by_key: dict[str, Compiled] = {}


def llvm_text(function: Function, target: Target, symbol: str) -> tuple[str, int]:
    """The kernel in LLVM IR, and the arena it needs."""
    # Imported here: a program that starts from the disk cache has no use for the compiler.
    from tilestep.backends.cpu.emit import Module
    from tilestep.backends.cpu.lower import lower

    module = Module()
    arena_bytes = lower(function, target, module, symbol)
    return str(module), arena_bytes


def compiled(function: Function) -> Compiled:
    if known := _by_function.get(function):
        return known
    key = cache.key(show(function))
    symbol = f"tilestep_{key}"

    def build() -> cache.Entry:
        text, arena_bytes = llvm_text(function, host(), symbol)
        return machine.object_code(text, host()), arena_bytes

    with machine.LOCK:
        if key not in _by_key:
            code, arena_bytes = cache.fetch(key, build)
            _by_key[key] = Compiled(*machine.load(code, symbol), arena_bytes)  # type: ignore[call-arg]
        return _by_function.setdefault(function, _by_key[key])


def assembly(function: Function, target: Target) -> str:
    with machine.LOCK:
        return machine.assembly(llvm_text(function, target, "kernel")[0], target)
