"""Exported code for x86 asks the CPU what it can run."""

from __future__ import annotations

from collections.abc import Sequence

from tilestep.backends.cpu.emit import Code, Local, Module, Reg
from tilestep.backends.cpu.target import Target

_EAX, _EBX, _ECX = range(3)
# CPUID's leaf, subleaf and register, and then each feature's bit.
_FEATURES = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12}
    | {"avx512vpopcntdq": 14},
    (7, 0, 3): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
}
_HAS_XGETBV = 1 << 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # what the operating system must have enabled in XCR0
# LLVM has no intrinsic for CPUID, and llvmlite assembles only for the machine that it runs on. So here are the bytes of
# `void cpuid(int leaf, int subleaf, int out[4])`, in System V's convention.
_CPUID = bytes.fromhex(
    "4989d0 4989d9"  # mov r8, rdx; mov r9, rbx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx from [r8] on
    "4c89cb c3"  # mov rbx, r9; ret
)


def define_level(module: Module, name: str, levels: Sequence[Target]) -> None:
    """`i32 name()` gives the position of the last of `levels` that the CPU can run, or -1."""
    escaped = "".join(f"\\{byte:02x}" for byte in _CPUID)
    module.declarations["tilestep.cpuid"] = (
        'define internal x86_64_sysvcc void @"tilestep.cpuid"(i32 %leaf, i32 %subleaf, ptr %out) '
        f'naked noinline optnone nounwind prologue [{len(_CPUID)} x i8] c"{escaped}" {{ unreachable }}'
    )
    # A virtual machine takes microseconds to answer, so the answer is kept, plus 2. Racing threads store the same.
    module.declarations["tilestep.known_level"] = '@"tilestep.known_level" = internal global i32 0, align 4'
    code = module.function(name, "i32", [], "internal", '"target-features"="+xsave" noinline')
    known = code.value('load atomic i32, ptr @"tilestep.known_level" monotonic, align 4', "i32")
    with code.when(known.differs(0)):
        code.give(known - 2)
    saved, last_leaf = Local(code, 0), _cpuid(code, 0, 0, _EAX)
    with code.when((_cpuid(code, 1, 0, _ECX) & _HAS_XGETBV).differs(0)):
        saved.set(code.call("llvm.x86.xgetbv", "i64", code.constant(0, "i32")))
    words = {place: code.select(last_leaf >= place[0], _cpuid(code, *place), 0) for place in _FEATURES}
    best = code.constant(-1, "i32")
    for position, level in enumerate(levels):
        masks = [
            (words[at], sum(1 << bit for f, bit in bits.items() if level.has(f))) for at, bits in _FEATURES.items()
        ]
        masks += [(saved.get(), mask) for feature, mask in _SAVED_REGISTERS.items() if level.has(feature)]
        fits = code.constant(True, "i1")
        for word, mask in masks:
            fits &= (word & mask).equals(mask)
        best = code.select(fits, position, best)
    code.line(f'store atomic {best + 2}, ptr @"tilestep.known_level" monotonic, align 4')
    code.give(best)


def _cpuid(code: Code, leaf: int, subleaf: int, register: int) -> Reg:
    out = code.allocate("[4 x i32]")
    code.line(f'call x86_64_sysvcc void @"tilestep.cpuid"(i32 {leaf}, i32 {subleaf}, {out})')
    return code.load(code.offset(out, register, "i32"), "i32")
