"""Numbers that record what ordinary Python does with them, so that it can be done again for other values.

Arithmetic on a symbol gives a symbol. Whatever gives a plain value, such as a comparison or a use as an index, leaves a
*guard*: the record holds only for values that give the same answer. Python's `min` and `max` compare, and so leave a
guard; `minimum` and `maximum` leave none. Sums of integers are simplified, so `(n + 3) - 3` is `n` itself.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Number = int | float
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
OPERATIONS: dict[str, Callable[[Any, Any], Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", *_COMPARISONS)},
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


class _Sum(NamedTuple):
    """A constant and multiples of slots."""

    terms: frozenset[tuple[int, int]]
    constant: int

    def plus(self, other: _Sum, times: int) -> _Sum:
        terms = dict(self.terms)
        for slot, factor in other.terms:
            terms[slot] = terms.get(slot, 0) + times * factor
        return _Sum(frozenset(term for term in terms.items() if term[1]), self.constant + times * other.constant)


_ZERO = _Sum(frozenset(), 0)
_MOST_TERMS = 8  # a longer sum is left as it is, so that a step takes constant time


def _simplified(operation: str, a: _Sum, b: _Sum) -> _Sum | None:
    """The result, if it is a sum too."""
    if operation in ("add", "sub"):
        return a.plus(b, 1 if operation == "add" else -1)
    if operation == "mul" and not (a.terms and b.terms):
        return _ZERO.plus(a, b.constant) if a.terms else _ZERO.plus(b, a.constant)
    if operation in ("floordiv", "mod") and not b.terms and b.constant:
        if any(factor % b.constant for _, factor in a.terms):
            return None
        terms = frozenset((slot, factor // b.constant) for slot, factor in a.terms if operation == "floordiv")
        return _Sum(terms, int(OPERATIONS[operation](a.constant, b.constant)))
    if operation in ("min", "max") and a.terms == b.terms:
        return _Sum(a.terms, int(OPERATIONS[operation](a.constant, b.constant)))
    return None


class Record:
    def __init__(self, values: Sequence[int], changed: Iterable[int] = ()) -> None:
        self.changed = set(changed)  # the roots that an earlier call had other values for
        self._values: list[Number] = [*values]  # a slot for each root, constant and step
        self._slots: dict[Hashable, int] = {}
        self._steps: list[Step] = []
        self._binding: set[int] = set()  # the guards that are more than advice
        self._advising = 0
        self.pins: set[int] = set()  # the guards that hold a symbol to the value that it was used as
        self._may_be_floats: set[int] = set()
        self._sums: dict[int, _Sum] = {}  # what each slot is known to equal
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
        total, first, second = None, self._sum_of(a), self._sum_of(b)
        if first and second:
            if operation in _COMPARISONS and first.terms == second.terms:
                return OPERATIONS[operation](first.constant, second.constant)
            if total := _simplified(operation, first, second):
                if not total.terms:
                    return total.constant
                if len(total.terms) == 1 and (term := min(total.terms))[1] == 1:
                    operation, a, b = "add", self._symbol(term[0]), total.constant
                    if not b:
                        return a
        key = operation, self._slot_of(a), self._slot_of(b)
        if (slot := self._slots.get(total or key)) is None:
            slot = self._add(total or key, OPERATIONS[operation](self._values[key[1]], self._values[key[2]]))
            self._steps.append(Step(*key, slot, is_guard))
            if operation != "floor" and not (first and second):  # `min(n, 2.5)` is an int only for some n
                self._may_be_floats.add(slot)
            if total and len(total.terms) <= _MOST_TERMS:
                self._sums[slot] = total
        if is_guard and not self._advising:
            self._binding.add(slot)
        return self._values[slot] if is_guard else self._symbol(slot)

    def pin(self, symbol: Symbol) -> None:
        self.step("eq", symbol, symbol.value, is_guard=True)
        if not self._advising:
            self.pins.add(self._slots["eq", symbol.slot, self._slot_of(symbol.value)])

    def _symbol(self, slot: int) -> Symbol:
        return Symbol(self, slot, self._values[slot])

    def _sum_of(self, number: Any) -> _Sum | None:
        if type(number) is not Symbol:
            return _Sum(frozenset(), int(number)) if isinstance(number, int) else None
        if type(number.value) is not int or number.slot in self._may_be_floats:
            return None
        return self._sums.get(number.slot) or _Sum(frozenset([(number.slot, 1)]), 0)

    def _slot_of(self, number: Any) -> int:
        if type(number) is Symbol:
            assert number.record is self, "a symbol has outlived its record"
            return number.slot
        key = isinstance(number, float), number  # 1 equals 1.0
        return self._slots.get(key) or self._add(key, number)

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
        a, b = (other, self) if swapped else (self, other)
        return self.record.step(operation, a, b, is_guard)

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
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (_operator(name, is_guard=True) for name in _COMPARISONS)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __floor__(self) -> Any:
        return self if self.record._sum_of(self) else self.record.step("floor", self, self)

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
        self.record.pin(self)
        return self.value

    def bit_length(self) -> int:
        return self.record.step("bit_length", self, self, is_guard=True)


def _either(operation: str, a: Any, b: Any) -> Any:
    if type(a) is not Symbol and type(b) is not Symbol:
        return OPERATIONS[operation](a, b)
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


def as_argument(number: Any) -> Any:
    """Only integers are replayed into a kernel's arguments, so any other symbol is pinned."""
    return number._pinned() if type(number) is Symbol and not number.record._sum_of(number) else number


def has_changed(number: Any) -> bool:
    """Whether it may have had another value in an earlier call. A size can be a symbol from the first."""
    if type(number) is not Symbol:
        return False
    record = number.record
    return number.slot in record.changed if number.slot < len(record.roots) else bool(record.changed)


def recorded(number: Any) -> Any:
    """A symbol's value when it was recorded. This leaves no guard, so use it only where any choice is right."""
    return number.value if type(number) is Symbol else number
