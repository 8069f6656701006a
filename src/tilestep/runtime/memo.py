"""Caches of plans. All are emptied when the thread count or the back end changes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_all: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_interpreting = 0


class PlanCache(Generic[T]):
    """Holds items up to a total weight (by default, 1 each), and then drops the older half."""

    _plans: dict[Hashable, T]
    _weight: int

    def __init__(self, capacity: int = 2048, weigh: Callable[[T], int] = lambda item: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
        self.clear()
        register(self)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        item = self._plans.get(key)
        if item is None:
            item = build()
            if self._weight >= self._capacity:
                self._plans = dict(list(self._plans.copy().items())[len(self._plans) // 2 :])
                self._weight = sum(map(self._weigh, list(self._plans.values())))
            self._plans[key] = item
            self._weight += self._weigh(item)
        return item

    def clear(self) -> None:
        self._plans, self._weight = {}, 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # plans hold addresses, so a copy starts empty


def register(holder: Any) -> None:
    """Its `clear` is called whenever plans must be forgotten."""
    _all[id(holder)] = holder


def forget_plans() -> None:
    for reference in _all.valuerefs():  # taken in one step, as another thread may be adding to them
        if (holder := reference()) is not None:
            holder.clear()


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
