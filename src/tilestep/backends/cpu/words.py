"""Multiplies the narrow numbers packed in 32-bit lanes, and adds each lane's products to a total."""

from __future__ import annotations

from tilestep.backends.cpu.emit import Code, Reg
from tilestep.backends.cpu.target import Target
from tilestep.ir import types as t

_PAIRS_OF_INT16 = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}


def pieces(target: Target, right: t.DType) -> int:
    """The registers that each operand is spread over where no one instruction multiplies and adds; else 0."""
    if right == t.bfloat16:
        return 0 if target.has("avx512bf16") else 2
    if _has_vnni(target) or (right == t.int8 and target.has("dotprod")):
        return 0
    return (2 if target.x86 else 4) // right.itemsize


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or target.has("avxvnni")


def multiply_add(code: Code, target: Target, total: Reg, a: Reg, b: Reg, left: t.DType, right: t.DType) -> Reg:
    bits = 32 * a.lanes
    native = 128 <= bits <= 8 * target.native_bytes
    vnni = _has_vnni(target)

    def instruction(name: str, element: str) -> Reg:
        narrow = (code.cast("bitcast", x, element) for x in (a, b))
        return code.call(f"llvm.{name}", total.element, total, *narrow, lanes=a.lanes)

    if native and left == t.bfloat16 and target.has("avx512bf16"):
        return instruction(f"x86.avx512bf16.dpbf16ps.{bits}", "bfloat")
    if native and vnni and left == t.int16:
        return instruction(f"x86.avx512.vpdpwssd.{bits}", "i16")
    if native and vnni and left == t.uint8:
        return instruction(f"x86.avx512.vpdpbusd.{bits}", "i8")
    if native and left == t.int8 and target.has("dotprod"):
        return instruction("aarch64.neon.sdot.v4i32.v16i8", "i8")
    if native and target.x86 and left != t.bfloat16:
        # Bytes are widened first: the instruction that takes them directly saturates.
        halves = [_parts(code, code.cast("bitcast", x, "i16"), dtype) for x, dtype in ((a, left), (b, right))]
        for x, y in zip(*halves, strict=True):
            total += code.call(f"llvm.x86.{_PAIRS_OF_INT16[bits]}", "i32", x, y, lanes=a.lanes)
        return total
    for x, y in zip(_parts(code, a, left), _parts(code, b, right), strict=True):
        total = code.intrinsic("fmuladd", x, y, total) if total.is_float else total + x * y
    return total


def _parts(code: Code, word: Reg, dtype: t.DType) -> list[Reg]:
    """Each number in the lanes of `word`, widened to a whole lane."""
    if dtype == t.bfloat16:
        return [code.cast("bitcast", x, "float") for x in (word << 16, word & -65536)]
    size, shift = 8 * dtype.itemsize, "ashr" if dtype.kind == "i" else "lshr"
    return [code.binary(shift, word << above, word.like(word.bits - size)) for above in range(0, word.bits, size)]
