"""All that the compiler knows about each family of CPUs."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tilestep.ir import types as t

if TYPE_CHECKING:
    from tilestep.backends.cpu.emit import Code, Int, Reg


class InstructionSet:
    """A CPU with these features. It has no special instruction unless a subclass says so."""

    name: str
    size_type = "i64"  # C's size_t
    vector_bytes = 16  # of the widest integer instructions
    registers = 16
    spare_registers = 1  # that a product needs besides its sums and one row of operands
    multiply_add_pipes = 2
    has_threads = True
    prefetches = True
    needs_alignment = False  # an element that may be misaligned is slow to load
    is_position_independent = True
    rounds = True  # floats to whole numbers
    converts_float16 = False
    has_free_masks = False
    copies_blocks = False
    shuffled_bytes = 0  # the size of table that `shuffle_bytes` takes
    multiplies_pairs = False  # of int16
    left_bytes: t.DType = t.int8  # the left operand of its fastest product of bytes

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features

    def has_masks(self, element_bits: int) -> bool:
        """For loads and stores."""
        return False

    @contextmanager
    def subnormals_flushed(self, code: Code) -> Iterator[None]:
        yield

    def packed_product(self, left: t.DType, bits: int) -> tuple[str, str] | None:
        """The intrinsic, and its element type, that multiplies the numbers in each word and adds them to a total."""
        return None

    def multiply_pairs(self, code: Code, a: Reg, b: Reg) -> Reg:
        """The sum of the products of each two neighbouring int16."""
        raise NotImplementedError

    def shuffle_bytes(self, code: Code, table: Reg, picks: Reg) -> Reg:
        """Both are as long, and `table` repeats every `shuffled_bytes`."""
        raise NotImplementedError

    def copy_block(self, code: Code, destination: Reg, source: Reg, size: Int) -> None:
        raise NotImplementedError


class X86(InstructionSet):
    name = "x86_64"
    copies_blocks = platform.machine().lower() in (name, "amd64")  # llvmlite parses only its own CPU's assembly
    multiplies_pairs = True
    left_bytes = t.uint8

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.has_free_masks = features >= {"avx512bw", "avx512vl"}
        self.vector_bytes = 64 if self.has_free_masks else 32 if "avx2" in features else 16
        self.registers = 32 if self.has_free_masks else 16
        self.rounds, self.converts_float16 = "sse4.1" in features, "f16c" in features
        self.shuffled_bytes = 64 if "avx512vbmi" in features else 16 if "sse4.1" in features else 0

    def has_masks(self, element_bits: int) -> bool:
        return self.has_free_masks or ("avx2" in self.features and element_bits >= 32)

    @contextmanager
    def subnormals_flushed(self, code: Code) -> Iterator[None]:
        saved, flushing = code.allocate("i32"), code.allocate("i32")
        code.call("llvm.x86.sse.stmxcsr", "void", saved)
        code.store(code.load(saved, "i32") & ~0x6000 | 0x8040, flushing)  # round to nearest; flush results and operands
        code.call("llvm.x86.sse.ldmxcsr", "void", flushing)
        yield
        code.call("llvm.x86.sse.ldmxcsr", "void", saved)

    def packed_product(self, left: t.DType, bits: int) -> tuple[str, str] | None:
        if left == t.bfloat16:
            return (f"llvm.x86.avx512bf16.dpbf16ps.{bits}", "bfloat") if "avx512bf16" in self.features else None
        if left == t.int8 or self.features.isdisjoint(("avx512vnni", "avxvnni")):
            return None
        return (
            (f"llvm.x86.avx512.vpdpwssd.{bits}", "i16")
            if left == t.int16
            else (f"llvm.x86.avx512.vpdpbusd.{bits}", "i8")
        )

    def multiply_pairs(self, code: Code, a: Reg, b: Reg) -> Reg:
        name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
        return code.call(f"llvm.x86.{name}", "i32", a, b, lanes=a.lanes // 2)

    def shuffle_bytes(self, code: Code, table: Reg, picks: Reg) -> Reg:
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[picks.lanes]
        name = "avx512.permvar.qi.512" if picks.lanes == self.shuffled_bytes == 64 else name
        return code.call(f"llvm.x86.{name}", "i8", table, picks, lanes=picks.lanes)

    def copy_block(self, code: Code, destination: Reg, source: Reg, size: Int) -> None:
        """The string instruction writes whole cache lines without reading them first."""
        instruction = 'asm sideeffect "rep movsb", "={di},={si},={cx},0,1,2,~{memory}"'
        code.line(f"call {{ptr, ptr, i64}} {instruction}({destination}, {source}, {code.integer(size)})")


class Arm64(InstructionSet):
    name = "aarch64"
    registers, multiply_add_pipes, shuffled_bytes = 32, 4, 16
    spare_registers = 4  # NEON multiplies by a lane, and keeps several of those in flight
    converts_float16 = True
    _mode = "llvm.aarch64.{}.fpcr"

    @contextmanager
    def subnormals_flushed(self, code: Code) -> Iterator[None]:
        mode = code.call(self._mode.format("get"), self.size_type)
        code.call(self._mode.format("set"), "void", mode & ~(3 << 22) | 1 << 24)
        yield
        code.call(self._mode.format("set"), "void", mode)

    def packed_product(self, left: t.DType, bits: int) -> tuple[str, str] | None:
        return ("llvm.aarch64.neon.sdot.v4i32.v16i8", "i8") if left == t.int8 and "dotprod" in self.features else None

    def shuffle_bytes(self, code: Code, table: Reg, picks: Reg) -> Reg:
        return code.call("llvm.aarch64.neon.tbl1.v16i8", "i8", table, picks, lanes=16)


class Arm32(Arm64):
    """Without NEON, as on a Cortex-M, LLVM makes each vector of four of the 32 scalar registers."""

    name, size_type = "arm", "i32"
    spare_registers, multiply_add_pipes, shuffled_bytes = 2, 1, 0
    has_threads = prefetches = rounds = converts_float16 = False
    needs_alignment = True
    _mode = "llvm.arm.{}.fpscr"

    def __init__(self, features: frozenset[str]) -> None:
        self.features = features
        self.registers = 16 if "neon" in features else 8
        self.is_position_independent = "neon" in features  # firmware has no loader


class WebAssembly(InstructionSet):
    """With 128-bit SIMD. The engine allocates the registers, and may have as few as x86's 16, less its own."""

    name, size_type = "wasm32", "i32"
    spare_registers, shuffled_bytes = 4, 16
    has_threads = prefetches = is_position_independent = False
    multiplies_pairs = True

    def multiply_pairs(self, code: Code, a: Reg, b: Reg) -> Reg:
        return code.call("llvm.wasm.dot", "i32", a, b, lanes=4)

    def shuffle_bytes(self, code: Code, table: Reg, picks: Reg) -> Reg:
        return code.call("llvm.wasm.swizzle", "i8", table, picks, lanes=16)


BY_ARCHITECTURE: dict[str, type[InstructionSet]] = {
    "x86_64": X86,
    "aarch64": Arm64,
    "arm64": Arm64,
    "armv7": Arm32,
    "thumbv7em": Arm32,
    "wasm32": WebAssembly,
}
"""By the first part of an LLVM triple."""
