"""Numbers that record what ordinary Python does with them, so that it can be done again for other values.

Arithmetic on a symbol gives a symbol. Whatever gives a plain value, such as a comparison or a use as an index, leaves a
*guard*: the record holds only for values that give the same answer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Operator = Callable[[Any, Any], Any]


class Record:
    def __init__(self, values: Sequence[int]) -> None:
        self._values: list[Any] = [*values]  # a slot for each root, constant and step
        self._slots: dict[Any, int] = {}
        self._steps: list[tuple[Operator, int, int, int, bool]] = []  # operands, result, and whether it is a guard
        self.roots: list[Any] = [Symbol(self, slot, value) for slot, value in enumerate(values)]

    def replay(self, values: Sequence[int]) -> list[Any] | None:
        """The value in each slot, if the roots had these; None if a guard would have gone otherwise."""
        slots = [*values, *self._values[len(values) :]]
        for function, a, b, result, is_guard in self._steps:
            value = function(slots[a], slots[b])
            if is_guard and value != slots[result]:
                return None
            slots[result] = value
        return slots

    def step(self, function: Operator, a: Any, b: Any, is_guard: bool) -> Any:
        key = function, self._slot_of(a), self._slot_of(b)
        if (slot := self._slots.get(key)) is None:
            slot = self._add(key, function(self._values[key[1]], self._values[key[2]]))
            self._steps.append((*key, slot, is_guard))
        return self._values[slot] if is_guard else Symbol(self, slot, self._values[slot])

    def _slot_of(self, number: Any) -> int:
        if type(number) is Symbol:
            assert number.record is self, "a symbol has outlived its record"
            return number.slot
        return self._slots.get((type(number), number)) or self._add((type(number), number), number)

    def _add(self, key: Any, value: Any) -> int:
        self._slots[key] = len(self._values)
        self._values.append(value)
        return self._slots[key]


def _arithmetic(function: Operator, neutral: int | None = None, swapped: bool = False) -> Operator:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        a, b = (other, self) if swapped else (self, other)
        return self.record.step(function, a, b, False)

    return method


def _comparison(function: Operator) -> Operator:
    def method(self: Symbol, other: Any) -> Any:
        return (
            self.record.step(function, self, other, True) if isinstance(other, int | float | Symbol) else NotImplemented
        )

    return method


def _unary(function: Callable[[Any], Any], is_guard: bool) -> Callable[[Symbol], Any]:
    def binary(value: Any, _: Any) -> Any:
        return function(value)

    return lambda self: self.record.step(binary, self, self, is_guard)


class Symbol:
    """It has no hash, so that no cache can keep it. Printing it leaves no guard."""

    __slots__ = ("record", "slot", "value")

    def __init__(self, record: Record, slot: int, value: Any) -> None:
        self.record, self.slot, self.value = record, slot, value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    __add__ = __radd__ = _arithmetic(operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, 0), _arithmetic(operator.sub, swapped=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __neg__, __floor__ = _unary(operator.neg, False), _unary(math.floor, False)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __bool__, __index__, __int__, __float__ = (_unary(f, True) for f in (bool, operator.index, int, float))
    bit_length = _unary(int.bit_length, True)


def as_size(number: Any) -> int:
    """`operator.index`, but a symbol stays one."""
    return number if type(number) is Symbol else operator.index(number)  # type: ignore[return-value]
