"""A record's arithmetic as generated code, with Python's meaning."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tilestep.backends.cpu.emit import Code, Reg
from tilestep.ir.symbols import Replay, Step, Symbol

MOST_PRODUCT_BITS = 52  # of both factors; sums of sizes in bytes then cannot wrap around
_COMPARISONS = {
    "eq": Reg.equals,
    "ne": Reg.differs,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def is_product(replay: Replay, step: Step) -> bool:
    """Of integers."""
    return step.operation == "mul" and isinstance(replay.values[step.result], int)


class Sizes:
    """Writes the steps of a replay, given its roots.

    With a label `failed`, a guard that goes otherwise jumps there, and so does a product that is too large.
    """

    def __init__(self, code: Code, replay: Replay, roots: Sequence[Reg], failed: str = "") -> None:
        self.code, self.recorded, self.slots = code, replay.values, dict(enumerate(roots))
        for step in replay.steps:
            a, b = self._slot(step.a), self._slot(step.b)
            value = self.slots[step.result] = self._apply(step.operation, a, b)
            if step.is_guard:
                code.jump_if(value.differs(replay.values[step.result]), failed)
            elif failed and is_product(replay, step) and not value.is_float:
                code.jump_if(self._bit_length(a) + self._bit_length(b) > MOST_PRODUCT_BITS, failed)

    def __getitem__(self, number: Any) -> Reg:
        return self.slots[number.slot] if type(number) is Symbol else self.code.constant(number)

    def _slot(self, slot: int) -> Reg:
        if slot in self.slots:
            return self.slots[slot]
        number = self.recorded[slot]
        return self.code.constant(number, "double" if isinstance(number, float) or abs(number) >> 63 else "i64")

    def _apply(self, operation: str, a: Reg, b: Reg) -> Reg:
        code = self.code
        if a.is_float or b.is_float or operation == "truediv":
            a, b = code.cast("sitofp", a, "double"), code.cast("sitofp", b, "double")
        if operation in _COMPARISONS:
            return _COMPARISONS[operation](a, b)
        match operation:
            case "min" | "max":
                return code.select(a < b, *((a, b) if operation == "min" else (b, a)))
            case "truediv":
                return code.binary("fdiv", a, b)
            case "floordiv":
                return self._quotient(a, b)
            case "mod":
                return a - self._quotient(a, b) * b
            case "floor":
                return self._floor(a)
            case "bit_length":
                return self._bit_length(a)
        return getattr(operator, operation)(a, b)

    def _bit_length(self, a: Reg) -> Reg:
        code = self.code
        return 64 - code.call("llvm.ctlz.i64", "i64", code.maximum(a, 0 - a), code.constant(False, "i1"))

    def _floor(self, x: Reg) -> Reg:
        whole = self.code.cast("fptosi", x, "i64")
        return whole - self.code.cast("zext", self.code.cast("sitofp", whole, "double") > x, "i64")

    def _quotient(self, a: Reg, b: Reg) -> Reg:
        code = self.code
        if a.is_float:
            return code.cast("sitofp", self._floor(code.binary("fdiv", a, b)), "double")
        b = code.select(b.equals(0), 1, b)  # a formula is also worked out for sizes that its guards would refuse
        truncated = code.binary("sdiv", a, b)
        return truncated - code.cast("zext", (truncated * b).differs(a) & ((a ^ b) < 0), "i64")
