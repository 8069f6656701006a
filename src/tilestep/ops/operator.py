"""The two phases of an operator, behind one function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol

from tilestep.runtime.plan import Plan

P = ParamSpec("P")


class Request(Protocol):
    """A call's arguments, gathered but not yet acted on."""

    def plan(self) -> Plan: ...
    def run(self) -> Any: ...


class Operator(Generic[P]):
    """Calling it plans (or finds the plan) and runs. `.plan`, with the same arguments, only plans."""

    def __init__(self, gather: Callable[P, Request]) -> None:
        functools.update_wrapper(self, gather)
        self.request = gather

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self.request(*args, **kwargs).run()

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        return self.request(*args, **kwargs).plan()

    def __reduce__(self) -> str:
        return self.request.__qualname__
