"""A step as data: the ATen operations that it did, none of them in place. Exported programs hold it as JSON.

An instruction has `op`, `args`, `kwargs`, `made` (a number for each result) and `types` (of the results). An argument
is plain JSON, or a dict of one item: {"made": n}, {"input": n}, {"size": n}, {"number": n} or {"dtype": name}. The
inputs are the carry, a step of each of xs, and then the tensors that the step closed over.

Two operations are not ATen's. "constant" has its values as an argument. "custom" gives its first argument, and has a
`rule`: instructions from that result's gradient, `seed`, to the `gradients` of its second argument, a list.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
Instruction = dict[str, Any]


@dataclass(frozen=True)
class Recording:
    text: str

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return json.loads(self.text)

    def __getitem__(self, field: str) -> Any:
        """ "instructions", "results" (the carry, ys, and whether to stop if it "stops"), "carried" and "scanned".

        "numbers" has None for those that change from call to call, and so come in a last input.
        """
        return self._fields[field]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Playback(Generic[T]):
    """Does a recording's instructions on another kind of array."""

    def __init__(self, recording: Recording, inputs: Sequence[Any], sizes: Sequence[int]) -> None:
        numbers = recording["numbers"]
        changing = iter(range(len(numbers)))
        self._known: dict[str, Any] = {
            "input": inputs,
            "size": sizes,
            "number": [self.number(inputs[-1], next(changing)) if each is None else each for each in numbers],
            "made": {},
        }
        self._run(recording["instructions"])
        self.results: list[T] = self._resolved(recording["results"])

    def number(self, numbers: T, place: int) -> Any:
        raise NotImplementedError

    def dtype(self, name: str) -> Any:
        raise NotImplementedError

    def apply(self, instruction: Instruction, args: list[Any], kwargs: dict[str, Any]) -> Sequence[T]:
        raise NotImplementedError

    def custom(self, result: T, inputs: list[T], rule: Callable[[T], list[T]]) -> T:
        raise NotImplementedError

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._resolved, argument))
        if not isinstance(argument, dict):
            return argument
        ((kind, key),) = argument.items()
        return self.dtype(key) if kind == "dtype" else self._known[kind][key]

    def _run(self, instructions: Sequence[Instruction]) -> None:
        for each in instructions:
            args = self._resolved(each["args"])
            if each["op"] == "custom":
                results: Sequence[T] = [self.custom(*args, lambda seed, each=each: self._pulled(each, seed))]
            else:
                results = self.apply(each, args, {name: self._resolved(x) for name, x in each["kwargs"].items()})
            self._known["made"].update(zip(each["made"], results, strict=True))

    def _pulled(self, custom: Instruction, seed: T) -> list[T]:
        self._known["made"][custom["seed"]] = seed
        self._run(custom["rule"])
        return self._resolved(custom["gradients"])
