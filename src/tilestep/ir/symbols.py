"""Numbers that record what ordinary Python does with them, so that it can be done again for other values.

Arithmetic on a symbol gives a symbol. Whatever gives a plain value, such as a comparison or a use as an index, leaves a
*guard*: the record holds only for values that give the same answer. Python's `min` and `max` compare, and so leave a
guard; `minimum` and `maximum` leave none.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Number = int | float
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
OPERATIONS: dict[str, Callable[[Any, Any], Number]] = {
    **{name: getattr(operator, name) for name in _BINARY},
    "min": min,
    "max": max,
    "floor": lambda a, _: math.floor(a),
    "bit_length": lambda a, _: a.bit_length(),
}


class Step(NamedTuple):
    """One of `OPERATIONS`. Its operands and its result are slots."""

    operation: str
    a: int
    b: int
    result: int
    is_guard: bool


class Replay(NamedTuple):
    """What a record must keep to be done again."""

    values: Sequence[Number]  # of each slot, as recorded; the roots come first
    steps: Sequence[Step]

    def __call__(self, roots: Sequence[int]) -> list[Any] | None:
        """The value in each slot, if the roots had these; None if a guard would have gone otherwise."""
        slots = [*roots, *self.values[len(roots) :]]
        for operation, a, b, result, is_guard in self.steps:
            value = OPERATIONS[operation](slots[a], slots[b])
            if is_guard and value != slots[result]:
                return None
            slots[result] = value
        return slots


class Record:
    def __init__(self, values: Sequence[int]) -> None:
        self._values: list[Number] = [*values]  # a slot for each root, constant and step
        self._slots: dict[Hashable, int] = {}
        self._steps: list[Step] = []
        self._binding: set[int] = set()  # the guards that are more than advice
        self._advising = 0
        self.replay = Replay(self._values, self._steps)
        self.roots: list[Any] = [Symbol(self, slot, value) for slot, value in enumerate(values)]

    def replay_of(self, numbers: Iterable[Any]) -> Replay:
        """With only the guards, and the arithmetic that gives them and these numbers."""
        return self._leading_to([*_slots(numbers), *(step.result for step in self._steps if step.is_guard)])

    def formula(self, numbers: Iterable[Any]) -> Replay:
        """With only the arithmetic that gives these numbers."""
        return self._leading_to(_slots(numbers))

    def conditions(self) -> Replay:
        """With only the guards that the result depends on for being right, and not just for being fast."""
        return self._leading_to(self._binding)

    def _leading_to(self, slots: Iterable[int]) -> Replay:
        needed, steps = set(slots), []
        for step in reversed(self._steps):
            if step.result in needed:
                needed.update((step.a, step.b))
                steps.append(step)
        return Replay(self._values, steps[::-1])

    def step(self, operation: str, a: Any, b: Any, is_guard: bool = False) -> Any:
        key = operation, self._slot_of(a), self._slot_of(b)
        if (slot := self._slots.get(key)) is None:
            slot = self._add(key, OPERATIONS[operation](self._values[key[1]], self._values[key[2]]))
            self._steps.append(Step(*key, slot, is_guard))
        if is_guard and not self._advising:
            self._binding.add(slot)
        return self._values[slot] if is_guard else Symbol(self, slot, self._values[slot])

    def _slot_of(self, number: Any) -> int:
        if type(number) is Symbol:
            assert number.record is self, "a symbol has outlived its record"
            return number.slot
        return self._slots.get((type(number), number)) or self._add((type(number), number), number)

    def _add(self, key: Hashable, value: Number) -> int:
        self._slots[key] = len(self._values)
        self._values.append(value)
        return self._slots[key]


def _slots(numbers: Iterable[Any]) -> list[int]:
    return [number.slot for number in numbers if type(number) is Symbol]


def _operator(operation: str, swapped: bool = False, is_guard: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float | Symbol):
            if not isinstance(other, numbers.Integral):
                return NotImplemented
            other = int(other)
        if type(other) is int and type(self.value) is int and not swapped:
            if (operation, other) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)):
                return self
            if (operation, other) in (("mul", 0), ("mod", 1)):
                return 0
        return self.record.step(operation, *((other, self) if swapped else (self, other)), is_guard)

    return method


class Symbol:
    """It has no hash, so that no cache can keep it. Printing it leaves no guard."""

    __slots__ = ("record", "slot", "value")

    def __init__(self, record: Record, slot: int, value: Any) -> None:
        self.record, self.slot, self.value = record, slot, value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (_operator(name, is_guard=True) for name in _BINARY[-6:])

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __floor__(self) -> Any:
        return self if type(self.value) is int else self.record.step("floor", self, self)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def _pinned(self) -> Any:
        self.record.step("eq", self, self.value, is_guard=True)
        return self.value

    def bit_length(self) -> int:
        return self.record.step("bit_length", self, self, is_guard=True)


def _either(operation: str, a: Any, b: Any) -> Any:
    if type(a) is not Symbol and type(b) is not Symbol:
        return OPERATIONS[operation](a, b)
    if type(a) is type(b) and a.slot == b.slot:
        return a
    return (a if type(a) is Symbol else b).record.step(operation, a, b)


def minimum(a: Any, b: Any) -> Any:
    return _either("min", a, b)


def maximum(a: Any, b: Any) -> Any:
    return _either("max", a, b)


def advice(choose: Callable[..., T], *numbers: Any) -> T:
    """`choose(*numbers)`, for a choice that is right for any values, and only faster for these.

    A planner builds again when the choice would change. Exported code does not, and so holds one schedule.
    """
    record = next((number.record for number in numbers if type(number) is Symbol), None) or Record([])
    record._advising += 1
    try:
        return choose(*numbers)
    finally:
        record._advising -= 1


def as_size(number: Any) -> int:
    """`operator.index`, but a symbol stays one."""
    return number if type(number) is Symbol else operator.index(number)  # type: ignore[return-value]


def recorded(number: Any) -> Any:
    """A symbol's value when it was recorded. This leaves no guard, so use it only where any choice is right."""
    return number.value if type(number) is Symbol else number
