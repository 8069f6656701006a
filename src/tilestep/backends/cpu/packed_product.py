"""Multiplies the narrow numbers packed in 32-bit lanes, and adds each lane's products to a total."""

from __future__ import annotations

from tilestep.backends.cpu.emit import Code, Reg
from tilestep.backends.cpu.target import Target
from tilestep.ir import types as t


def pieces(target: Target, left: t.DType) -> int:
    """The registers that each operand is spread over where no one instruction multiplies and adds; else 0."""
    if target.isa.packed_product(left, 8 * target.vector_bytes):
        return 0
    return (2 if target.isa.multiplies_pairs and left != t.bfloat16 else 4) // left.itemsize


def multiply_add(code: Code, target: Target, total: Reg, a: Reg, b: Reg, left: t.DType, right: t.DType) -> Reg:
    isa, fills_register = target.isa, 16 <= 4 * a.lanes <= target.isa.vector_bytes
    if fills_register and (instruction := isa.packed_product(left, 32 * a.lanes)):
        name, element = instruction
        return code.call(name, total.element, total, *(code.cast("bitcast", x, element) for x in (a, b)), lanes=a.lanes)
    if fills_register and isa.multiplies_pairs and left != t.bfloat16:
        # Bytes are widened first: the instruction that takes them directly saturates.
        halves = [_parts(code, code.cast("bitcast", x, "i16"), dtype) for x, dtype in ((a, left), (b, right))]
        return sum((isa.multiply_pairs(code, x, y) for x, y in zip(*halves, strict=True)), total)
    for x, y in zip(_parts(code, a, left), _parts(code, b, right), strict=True):
        total = code.intrinsic("fmuladd", x, y, total) if total.is_float else total + x * y
    return total


def _parts(code: Code, word: Reg, dtype: t.DType) -> list[Reg]:
    """Each number in the lanes of `word`, widened to a whole lane."""
    if dtype == t.bfloat16:
        return [code.cast("bitcast", x, "float") for x in (word << 16, word & -65536)]
    size, shift = 8 * dtype.itemsize, "ashr" if dtype.kind == "i" else "lshr"
    return [code.binary(shift, word << above, word.like(word.bits - size)) for above in range(0, word.bits, size)]
