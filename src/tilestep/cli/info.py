"""Show the CPU, threads, back ends and compile cache that tilestep uses here."""

import argparse
import platform
from importlib import metadata, util

import tilestep as ts
from tilestep.backends.cpu.target import host
from tilestep.runtime import cache, system

_LIBRARIES = ("numpy", "llvmlite", "torch", "triton", "onnx", "onnxruntime", "safetensors", "h5py")
_FEATURES = ("avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "neon", "dotprod")


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no arguments."""


def run(args: argparse.Namespace) -> int:
    target, sizes = host(), system.caches()
    features = " ".join(filter(target.has, _FEATURES))
    distributions = metadata.packages_distributions()
    versions = {name: metadata.version(distributions[name][0]) for name in _LIBRARIES if name in distributions}
    lines = {
        "tilestep": f"{ts.__version__}, on Python {platform.python_version()}, {target.triple}",
        "CPU": f"{target.cpu}, {target.registers} vector registers of {target.vector_bytes * 8} bits; {features}",
        "CPU caches": ", ".join(f"{level.upper()} {size >> 10:,} KiB" for level, size in sizes._asdict().items()),
        "threads": f"{ts.get_num_threads()}, of {system.available_cores()} available core(s)",
        "back ends": ", ".join(["cpu", "interpreter", *_accelerators()]),
        "libraries": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "cache": _cache(),
    }
    print("\n".join(f"{label:<11} {text}" for label, text in lines.items()))
    return 0


def _accelerators() -> list[str]:
    if not (util.find_spec("triton") and util.find_spec("torch")):
        return []
    import torch

    return [f"cuda ({torch.cuda.get_device_name()})"] if torch.cuda.is_available() else []


def _cache() -> str:
    folder = cache.folder()
    if not folder.is_dir():
        return f"{folder}, empty"
    if not system.is_private(folder):
        return f"{folder}, not used because others can write to it"
    sizes = [entry.stat().st_size for entry in folder.glob("[!.]*.bin")]
    return f"{folder}, {len(sizes):,} entries in {sum(sizes) / 1e6:.1f} MB"
