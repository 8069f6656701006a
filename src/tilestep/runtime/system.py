"""All that is particular to an operating system."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


def available_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or fewer if a container's quota allows less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """The limits of this process's control group and its ancestors, in cores, for cgroup versions 1 and 2."""
    quotas = []
    for entry in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = entry.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            numbers = " ".join(_read(folder / name) for name in names).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Caches(NamedTuple):
    """Bytes of data cache. The first two levels belong to one core."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@cache
def caches() -> Caches:
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(ValueError):
            if _read(index / "type").strip() != "Instruction":
                sizes[f"l{int(_read(index / 'level'))}"] = int(_read(index / "size").strip().removesuffix("K")) << 10
    if sys.platform == "darwin":
        for level, name in (("l1", b"hw.l1dcachesize"), ("l2", b"hw.l2cachesize")):
            size = ctypes.c_int64()
            if not ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(size), ctypes.byref(ctypes.c_size_t(8)), None, 0):
                sizes[level] = size.value
    return Caches(**{level: size for level, size in sizes.items() if level in Caches._fields and size})


def address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def yield_function() -> int:
    """The address of the call that offers the core to another thread."""
    if sys.platform == "win32":
        return address(ctypes.windll.kernel32.SwitchToThread)
    return address(ctypes.CDLL(None).sched_yield)


def is_private(folder: Path) -> bool:
    """Whether only this user can write there."""
    status = folder.stat()
    return sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def after_fork(action: object) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)  # type: ignore[arg-type]
