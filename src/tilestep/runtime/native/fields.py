"""Shorthand for generated code that works on records of words."""

from __future__ import annotations

from typing import Any

from tilestep.backends.cpu.emit import Int, Reg
from tilestep.backends.cpu.memory import prefetch_line

_WORDS_IN_A_LINE, _MOST_FETCHED = 8, 128


class Fields:
    def __init__(self, pointer: Reg) -> None:
        self.code = pointer.code
        self.pointer = self.code.cast("inttoptr", pointer, "ptr")

    @staticmethod
    def on_stack(count: Reg) -> Fields:
        return Fields(count.code.value(f"alloca i64, {count}, align 64", "ptr"))

    @property
    def word(self) -> Reg:
        return self.code.cast("ptrtoint", self.pointer, "i64")

    def at(self, field: Int) -> Fields:
        return Fields(self.code.offset(self.pointer, field if isinstance(field, Reg) else int(field)))

    def __getitem__(self, field: Int) -> Reg:
        return self.code.load(self.at(field).pointer)

    def __setitem__(self, field: Int, value: Int) -> None:
        self.code.store(value, self.at(field).pointer)

    def small(self, field: Int) -> Reg:
        """A C int."""
        return self.code.resize(self.code.load(self.at(field).pointer, "i32"), "i64")

    def follow(self, field: Int) -> Fields:
        return Fields(self[field])

    def call(self, field: Int, returns: str, *args: Int) -> Any:
        return self.code.call(self.follow(field).pointer, returns, *args)

    def prefetch(self, words: Int, to_write: bool = False) -> None:
        with self.code.loop(0, self.code.minimum(words, _MOST_FETCHED), _WORDS_IN_A_LINE) as word:
            prefetch_line(self.code, self.at(word).pointer, to_write)

    def set_if_other(self, field: Int, value: Reg) -> None:
        """Leaves the line in other cores' caches if it can."""
        with self.code.when(self[field].differs(value)):
            self[field] = value

    def acquire(self, field: Int) -> Reg:
        return self.code.value(f"load atomic i64, {self.at(field).pointer} acquire, align 8", "i64")

    def release(self, field: Int, value: Int) -> None:
        self.code.line(f"store atomic {self.code.integer(value)}, {self.at(field).pointer} release, align 8")

    def update(self, operation: str, field: Int, value: Int) -> Reg:
        """Atomically; gives the old value."""
        return self.code.value(
            f"atomicrmw {operation} {self.at(field).pointer}, {self.code.integer(value)} acq_rel", "i64"
        )

    def replace(self, field: Int, old: Int, new: Int) -> Reg:
        """Atomically, if the field holds `old`; gives whether it did."""
        code = self.code
        operands = f"{self.at(field).pointer}, {code.integer(old)}, {code.integer(new)}"
        outcome = code.value(f"cmpxchg {operands} acq_rel acquire", "{i64, i1}")
        return code.value(f"extractvalue {outcome}, 1", "i1")
