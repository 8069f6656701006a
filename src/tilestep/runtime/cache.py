"""The compile cache: files in a folder that only the user can write to. It may be deleted at any time.

A file holds a digest of its key and of the rest, a line of JSON, and then the contents.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from tilestep.files import replacing
from tilestep.runtime.native.layout import ALIGNMENT
from tilestep.runtime.system import is_private
from tilestep.version import __version__

MOST_BYTES = 2 << 30
COMPILER, EVERYTHING = ("ir", "language", "backends/cpu"), (".",)  # packages whose source a key may depend on
_DIGEST_BYTES = 32
_LARGE = 1 << 20
_LEAST_CHARGE = 32 << 10  # for one file, which bounds their number too
_OUR_FILE = re.compile(r"([0-9a-f]{32}|\.[0-9a-f]{16})\.bin")  # an entry, or half of one whose writer was killed


class Entry(NamedTuple):
    contents: Any  # bytes, or a view of the mapped file
    facts: Any = None  # whatever JSON can hold


def folder() -> Path:
    if chosen := os.environ.get("TILESTEP_CACHE"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("tilestep"))


@cache
def _source_digest(packages: tuple[str, ...]) -> bytes:
    digest = hashlib.sha256(repr((__version__, llvmlite.__version__)).encode())
    for package in packages:
        for path in sorted((Path(__file__).parent.parent / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def key(text: str, made_by: tuple[str, ...] = COMPILER) -> str:
    """It depends on the source of the packages that make the entry, so that an edited checkout runs nothing stale.

    The text must name the CPU, if that matters.
    """
    return hashlib.sha256(_source_digest(made_by) + text.encode()).hexdigest()[:32]


def read(key: str, mapped: bool = False) -> Entry | None:
    """None if it is missing or damaged. Mapped contents start on a cache line."""
    path = folder() / f"{key}.bin"
    with suppress(OSError, ValueError):
        if is_private(path.parent):
            with path.open("rb") as file:
                stored = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file.read()
            view = memoryview(stored)
            if stored[:_DIGEST_BYTES] == digest(key, [view[_DIGEST_BYTES:]]):
                start = stored.find(b"\n", _DIGEST_BYTES) + 1
                return Entry(view[start:] if mapped else stored[start:], json.loads(stored[_DIGEST_BYTES:start]))
    return None


def write(key: str, entry: Entry) -> None:
    """Keeps an entry, if the folder allows. Its contents may be a list of buffers."""
    path, facts = folder() / f"{key}.bin", json.dumps(entry.facts).encode()
    line = facts + b" " * (-(_DIGEST_BYTES + len(facts) + 1) % ALIGNMENT) + b"\n"
    parts = [line, *entry.contents] if isinstance(entry.contents, list) else [line, entry.contents]
    if (size := sum(map(len, parts))) > MOST_BYTES // 2:  # it would push out all else
        return
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private(path.parent):
            with replacing(path) as temporary, temporary.open("wb") as file:
                file.writelines([digest(key, parts), *parts])
            if key.startswith("00") or size >= _LARGE:  # listing the folder is slow, so do it seldom
                _trim()


def digest(key: str, parts: Sequence[Any]) -> bytes:
    total = hashlib.sha256(key.encode())
    for part in parts:
        total.update(part)
    return total.digest()


def _trim() -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    with os.scandir(folder()) as listed:
        files = [(file.stat(), file.path) for file in listed if _OUR_FILE.fullmatch(file.name)]
    total = 0
    for status, path in sorted(files, key=lambda file: -max(file[0].st_atime_ns, file[0].st_mtime_ns)):
        total += max(status.st_size, _LEAST_CHARGE)
        if total > MOST_BYTES:
            with suppress(OSError):
                os.unlink(path)
