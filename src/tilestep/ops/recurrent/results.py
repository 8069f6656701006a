"""What a recurrent operator returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Named(tuple[Any, ...]):
    """A tuple of arrays that also gives each by its name, as an attribute or a key."""

    names: Sequence[str] = ()

    @staticmethod
    def of(arrays: Sequence[Any], names: Sequence[str]) -> Named:
        named = Named(arrays)
        named.names = names
        return named

    def __getattr__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"there is no {name!r}; there are {', '.join(self.names)}")
        return self[self.names.index(name)]

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__(key) if isinstance(key, str) else super().__getitem__(key)


class Result(Named):
    """Unpacks as (y, *states). `gates` holds what was asked to be saved, or is None."""

    gates: Named | None = None

    @staticmethod
    def split(outputs: Sequence[Any], states: tuple[str, ...], saved: tuple[str, ...]) -> Result:
        result = Result(outputs[: 1 + len(states)])
        result.names = ("y", *states)
        if saved:
            result.gates = Named.of(outputs[1 + len(states) :], saved)
        return result
