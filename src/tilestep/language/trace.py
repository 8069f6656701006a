"""The trace in progress on this thread."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilestep.ir.builder import Builder
from tilestep.ir.nodes import Block, Op, Value
from tilestep.ir.source import KernelError, Location


class Trace:
    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        self.variables: list[Any] = []  # each ts.var in scope
        self.tiles: list[weakref.ref[Any]] = []  # each one made inside a loop or branch
        self.opened_at: list[Location] = []  # each loop and branch in progress
        self.finished_passes: set[Block] = set()  # bodies of the loops whose rehearsal is in progress
        self.last_branch: Op | None = None

    def see(self, value: Value) -> Value:
        if self.builder.visible(value):
            return value
        if value.block in self.finished_passes:
            raise KernelError(
                "this uses a value from the loop's previous pass, which plain assignment does not carry; "
                "make it `h = ts.var(first)` before the loop and update it with `h.set(...)` or `h += ...`"
            )
        raise KernelError(
            "this uses a value that was made inside a loop or branch that has ended (or in another kernel); "
            "make a `ts.var(first)` before it and assign with `.set(...)`"
        )


_current: ContextVar[Trace] = ContextVar("tilestep trace")


def current() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise KernelError("tiles exist only inside a function marked with @ts.kernel") from None


def note_tile(tile: Any) -> None:
    trace = _current.get(None)
    if trace and trace.opened_at:
        trace.tiles.append(weakref.ref(tile))


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


def emit(name: str, /, *operands: Value, **attrs: Any) -> Any:
    trace = current()
    return trace.builder.emit(name, *map(trace.see, operands), **attrs)
