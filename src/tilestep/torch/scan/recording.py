"""A step as data: the ATen operations that it did, none of them in place. Exported programs hold it as JSON.

An instruction has `op`, `args`, `kwargs`, `made` (a number for each result) and `types` (of the results). An argument
is plain JSON, or a dict of one item: {"made": n}, {"input": n}, {"size": n}, {"number": n} or {"dtype": name}. The
inputs are the carry, a step of each of xs, and then the tensors that the step closed over.

Two operations are not ATen's. "constant" has its values as an argument. "custom" takes two lists and gives the first.
It has a `rule`: instructions from those results' gradients, `seeds`, to the `gradients` of the second list.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from tilestep.laziness import cached_property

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
        self.inputs = inputs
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

    def custom(self, results: list[T], inputs: list[T], rule: Callable[..., list[T]]) -> Sequence[T]:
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
                results = self.custom(args[0], args[1], partial(self._pulled, each))
            else:
                results = self.apply(each, args, {name: self._resolved(x) for name, x in each["kwargs"].items()})
            self._known["made"].update(zip(each["made"], results, strict=True))

    def _pulled(self, custom: Instruction, *seeds: T) -> list[T]:
        self._known["made"].update(zip(custom["seeds"], seeds, strict=True))
        self._run(custom["rule"])
        return self._resolved(custom["gradients"])
