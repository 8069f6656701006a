"""The CPU that code is generated for."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__

from tilestep.backends.cpu import binding
from tilestep.backends.cpu.instruction_sets import BY_ARCHITECTURE, InstructionSet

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
_OWN_SYSTEMS = {
    "neon32": ("armv7-unknown-linux-gnueabihf", "cortex-a7", "+neon,+vfp4"),
    "cortex-m": ("thumbv7em-unknown-none-eabihf", "cortex-m4", "+vfp4d16sp"),
    "wasm": ("wasm32-unknown-unknown", "generic", "+simd128,+bulk-memory,+sign-ext,+nontrapping-fptoint"),
}
CPUS = (*NAMED, *_OWN_SYSTEMS)


@dataclass(frozen=True)
class Target:
    """A CPU. Schedules are chosen from `vector_bytes` and `registers`; `isa` describes its instructions."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    isa: InstructionSet = field(compare=False, repr=False)

    @staticmethod
    def of(triple: str, cpu: str, features: str) -> Target:
        enabled = frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))
        isa = BY_ARCHITECTURE[triple.partition("-")[0]](enabled)
        return Target(triple, cpu, features, isa.vector_bytes, isa.registers, isa)

    @staticmethod
    def named(name: str, system: str | None = None) -> Target:
        """One of `CPUS`. `system` is the rest of an LLVM triple, such as "apple-darwin"; by default, the host's."""
        if name in _OWN_SYSTEMS:
            triple = _OWN_SYSTEMS[name][0]
            if system and system not in triple:
                raise ValueError(f"code for {name} is made for {triple} alone, not for {system}")
            return Target.of(*_OWN_SYSTEMS[name])
        if name not in NAMED:
            raise ValueError(f"unknown CPU {name!r}; there are {', '.join(CPUS)}")
        architecture, cpu, features = NAMED[name]
        return Target.of(
            f"{architecture}-{system or binding.load().get_process_triple().partition('-')[2]}", cpu, features
        )

    @property
    def lanes(self) -> int:
        """32-bit elements in a vector register."""
        return self.vector_bytes // 4

    def has(self, feature: str) -> bool:
        return feature in self.isa.features


@cache
def host() -> Target:
    """This machine. TILESTEP_CPU names another whose vector width and register count to schedule for."""
    with binding.LOCK:
        llvm = binding.load()
        # LLVM does not look for Arm's dot product, and NumPy does.
        features = llvm.get_host_cpu_features().flatten() + ",+dotprod" * __cpu_features__.get("ASIMDDP", False)
        own = Target.of(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if not (name := os.environ.get("TILESTEP_CPU")):
        return own
    other = Target.named(name)
    if other.isa.name == own.isa.name and other.isa.features <= own.isa.features:
        return other
    return replace(own, vector_bytes=other.vector_bytes, registers=other.registers)
