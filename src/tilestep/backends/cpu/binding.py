"""LLVM, which one thread uses at a time. It takes 40 MB, so it is loaded on first use."""

import os
import threading
from typing import Any

LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of loading or of a compile
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def load() -> Any:
    with LOCK:
        import llvmlite.binding

        return llvmlite.binding
