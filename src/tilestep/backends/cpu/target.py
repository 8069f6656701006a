"""The CPU that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm

_AVX2 = "+sse4.1,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
NAMED = {
    "sse2": ("x86_64", "x86-64", "+sse2"),
    "avx2": ("x86_64", "haswell", _AVX2),
    "avx2-vnni": ("x86_64", "haswell", _AVX2 + ",+avxvnni"),
    "avx512": ("x86_64", "skylake-avx512", _AVX512),
    "avx512-vnni": ("x86_64", "cascadelake", _AVX512 + ",+avx512vnni"),
    "neon": ("aarch64", "generic", "+neon"),
    "neon-dot": ("aarch64", "neoverse-n1", "+neon,+dotprod"),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @staticmethod
    def of(triple: str, cpu: str, features: str) -> Target:
        has = features.split(",")
        if not triple.startswith("x86_64"):
            return Target(triple, cpu, features, 16, 32)
        if "+avx512bw" in has and "+avx512vl" in has:
            return Target(triple, cpu, features, 64, 32)
        return Target(triple, cpu, features, 32 if "+avx2" in has else 16, 16)

    @staticmethod
    def named(name: str, system: str | None = None) -> Target:
        """One of `NAMED`. `system` is the rest of an LLVM triple, such as "apple-darwin"; by default, the host's."""
        if name not in NAMED:
            raise ValueError(f"unknown CPU {name!r}; there are {', '.join(NAMED)}")
        architecture, cpu, features = NAMED[name]
        return Target.of(f"{architecture}-{system or llvm.get_process_triple().partition('-')[2]}", cpu, features)

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """32-bit elements in a vector register."""
        return self.vector_bytes // 4

    @property
    def native_bytes(self) -> int:
        """The widest integer instructions that it has, whatever width TILESTEP_CPU schedules for."""
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled


@cache
def host() -> Target:
    """This machine. TILESTEP_CPU names another whose vector width and register count to schedule for."""
    own = Target.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if not (name := os.environ.get("TILESTEP_CPU")):
        return own
    other = Target.named(name)
    if other.x86 == own.x86 and other._enabled <= own._enabled:
        return other
    return Target(own.triple, own.cpu, own.features, other.vector_bytes, other.registers)
