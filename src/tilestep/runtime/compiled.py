"""Kernels as machine code in this process. It is unloaded once no kernel or plan refers to it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilestep.backends.cpu import binding, machine
from tilestep.backends.cpu.interface import fallible
from tilestep.backends.cpu.target import Target, host
from tilestep.backends.interpreter.run import failure
from tilestep.ir.nodes import Function
from tilestep.ir.printer import show
from tilestep.runtime import cache


class Library:
    """Object files, mapped into this process for as long as this lives."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        with binding.LOCK:
            llvm = binding.load()
            while _unused:
                _unused.pop().close()
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            target = llvm.Target.from_triple(host().triple).create_target_machine(jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        # The collector may run on any thread and under any lock, so it leaves the call into LLVM for later.
        weakref.finalize(self, _unused.append, self._engine)

    def address(self, symbol: str) -> int:
        return self._engine.get_function_address(symbol)


@dataclass(eq=False)
class Compiled:
    key: str  # in the compile cache
    library: Library
    address: int
    arena_bytes: int


class Failure(NamedTuple):
    """What a kernel's status stands for: `error(*args)`."""

    error: type[Exception]
    args: tuple[Any, ...]


_unused: list[Any] = []
_by_key: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
_by_function: weakref.WeakKeyDictionary[Function, tuple[Compiled, list[Failure]]] = weakref.WeakKeyDictionary()


def llvm_text(function: Function, target: Target, symbol: str) -> tuple[str, int]:
    """The kernel in LLVM IR, and the arena it needs."""
    # Imported here: a program that starts from the disk cache has no use for the compiler.
    from tilestep.backends.cpu.emit import Module
    from tilestep.backends.cpu.lower import lower

    module = Module()
    arena_bytes = lower(function, target, module, symbol)
    return str(module), arena_bytes


def compiled(functions: Sequence[Function]) -> list[tuple[Compiled, list[Failure]]]:
    """Each function's code, and the meaning of each status from 1."""
    with binding.LOCK:
        keys = {
            function: cache.key(f"{host()!r} {show(function)}")
            for function in dict.fromkeys(functions)
            if function not in _by_function
        }
        kernels = load({key: function for function, key in keys.items()})
        for function, key in keys.items():
            errors = map(failure, fallible(function))
            _by_function[function] = kernels[key], [Failure(type(error), error.args) for error in errors]
        return [_by_function[function] for function in functions]


def load(wanted: Mapping[str, Function | None]) -> dict[str, Compiled]:
    """Kernels by their keys. One that is neither in the cache nor given as a function is left out."""
    with binding.LOCK:
        kernels, entries = {}, {}
        for key, function in wanted.items():
            if kernel := _by_key.get(key):
                kernels[key] = kernel
            elif entry := cache.read(key):
                entries[key] = entry
            elif function:
                text, arena_bytes = llvm_text(function, host(), f"tilestep_{key}")
                entries[key] = cache.Entry(machine.object_code(text, host()), arena_bytes)
                cache.write(key, entries[key])
        if entries:
            library = Library(entry.contents for entry in entries.values())
            for key, entry in entries.items():
                kernels[key] = _by_key[key] = Compiled(key, library, library.address(f"tilestep_{key}"), entry.facts)
        return kernels


def assembly(function: Function, target: Target) -> str:
    with binding.LOCK:
        return machine.assembly(llvm_text(function, target, "kernel")[0], target)
