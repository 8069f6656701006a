"""Caches of plans. All are emptied when the thread count or the back end changes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_CAPACITY = 2048
_all: weakref.WeakSet[Any] = weakref.WeakSet()
_interpreting = 0
epoch = 0
"""Counts the times that the caches were emptied, for those who hold a plan outside one."""


def nothing_fits(*args: Any) -> None:
    return None


class PlanCache(Generic[T]):
    def __init__(self) -> None:
        self._plans: dict[Hashable, T] = {}
        self.recent: Callable[..., Any] = nothing_fits
        """For the owner: the entry point that served the last call. It checks its own arguments, so try it first."""
        _all.add(self)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _CAPACITY:
                self._plans = dict(list(self._plans.items())[_CAPACITY // 2 :])
            plan = self._plans[key] = build()
        return plan

    def clear(self) -> None:
        self._plans, self.recent = {}, nothing_fits

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # plans hold addresses, so a copy starts empty


def forget_plans() -> None:
    global epoch
    epoch += 1
    for plans in list(_all):
        plans.clear()


def is_interpreting() -> bool:
    return _interpreting > 0


@contextmanager
def interpreted() -> Iterator[None]:
    """Runs kernels and operators, in every thread, on the checking interpreter."""
    global _interpreting
    _interpreting += 1
    forget_plans()
    try:
        yield
    finally:
        _interpreting -= 1
        forget_plans()
