"""The compile cache: object files in a folder that only the user can write to. It may be deleted at any time."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from tilestep.backends.cpu.target import host
from tilestep.files import replacing
from tilestep.runtime.system import is_private
from tilestep.version import __version__

Entry = tuple[bytes, Any]  # object code, and facts about it that JSON can hold
_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("TILESTEP_CACHE"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("tilestep"))


@cache
def _compiler() -> bytes:
    """Identifies the compiler by its source, so that an edited checkout never runs stale code."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(repr((__version__, llvmlite.__version__, host())).encode())
    for pattern in ("ir/*.py", "language/*.py", "backends/cpu/*.py", "runtime/native/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.digest()


def key(source: str) -> str:
    return hashlib.sha256(_compiler() + source.encode()).hexdigest()[:32]


def fetch(key: str, build: Callable[[], Entry]) -> Entry:
    """The entry under `key`. One that is missing or damaged is built, and kept if the folder allows."""
    path = folder() / f"{key}.bin"
    with suppress(OSError):
        if is_private(path.parent):
            stored = path.read_bytes()
            payload = stored[_DIGEST_BYTES:]
            if stored[:_DIGEST_BYTES] == _digest(key, payload):
                facts, _, code = payload.partition(b"\n")
                return code, json.loads(facts)
    code, facts = build()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private(path.parent):
            payload = json.dumps(facts).encode() + b"\n" + code
            with replacing(path) as temporary:
                temporary.write_bytes(_digest(key, payload) + payload)
    return code, facts


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
