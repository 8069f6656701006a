"""Templates in the compile cache, so that a second process neither builds nor traces.

An entry holds the table and the small constants. Kernels have their own entries. So do the large constants, which are
named by their contents: the plans of one model share them, on disk and in memory.
"""

from __future__ import annotations

import pkgutil
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.source import KernelError, Location
from tilestep.ir.symbols import Replay, Step
from tilestep.runtime import cache, compiled
from tilestep.runtime.arrays import Array, aligned_empty, image
from tilestep.runtime.compiled import Failure
from tilestep.runtime.native.layout import ALIGNMENT
from tilestep.runtime.template import Gaps, Launches, Template

_MOST_UNDER_A_NAME = 64
_LARGE = 16 << 10
_TYPES = {name: dtype for dtype, name in t.NAMES.items()}
_mapped: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


def _find(name: str, roots: Sequence[int]) -> tuple[str | None, cache.Entry | None]:
    """The first entry under `name` that holds for these roots and its key, or else a key that is free, if any is."""
    for ordinal in range(_MOST_UNDER_A_NAME):
        key = cache.key(f"{name} {ordinal}", cache.EVERYTHING)
        if not (entry := cache.read(key)) or _replay(entry)(roots) is not None:
            return key, entry
    return None, None


def _replay(entry: cache.Entry) -> Replay:
    return Replay(entry.facts["values"], [Step(*step) for step in entry.facts["steps"]])


def save(name: str, roots: Sequence[int], template: Template) -> None:
    if not (key := _find(name, roots)[0]):
        return
    tables = {id(failures): failures for failures in template.launches.failures}
    if any("<locals>" in failure.error.__qualname__ for failures in tables.values() for failure in failures):
        return  # another process could not find that class
    parts: list[list[Array]] = [[template.words.view(np.uint8)], []]  # of this entry, and of the large constants'
    ends, known, constants = [template.words.nbytes, 0], {}, []
    for array in template.constants:
        if (same := (array.ctypes.data, array.shape, array.strides, array.itemsize)) not in known:
            contents, first = image(array)
            is_large = contents.size >= _LARGE
            padding = np.zeros(-ends[is_large] % ALIGNMENT, np.uint8)
            known[same] = is_large, ends[is_large] + padding.size + first
            parts[is_large] += padding, contents
            ends[is_large] += padding.size + contents.size
        constants.append(known[same])
    large = cache.digest("", parts[1]).hex()[:32] if parts[1] else None
    if large and _large_constants(large) is None:
        cache.write(large, cache.Entry(parts[1]))
    numbers = {identity: number for number, identity in enumerate(tables)}
    facts = {
        "words": template.words.size,
        "values": template.replay.values,
        "steps": template.replay.steps,
        "gaps": [template.sizes, template.kernel_gaps, template.constant_gaps],
        "kernels": [kernel and kernel.key for kernel in template.kernels],
        "large": large,
        "constants": constants,
        "arrays": [(name, t.NAMES[dtype]) for name, dtype in template.arrays],
        "launches": [*template.launches[:2], [numbers[id(failures)] for failures in template.launches.failures]],
        "failures": [[(f"{e.__module__}:{e.__qualname__}", args) for e, args in table] for table in tables.values()],
        "notes": template.notes,
    }
    cache.write(key, cache.Entry(parts[0], facts))


def load(name: str, roots: Sequence[int]) -> Template | None:
    """None if none was saved that holds for these roots, or if something that it refers to has left the cache."""
    if not (entry := _find(name, roots)[1]):
        return None
    facts = entry.facts
    keys = dict.fromkeys(filter(None, facts["kernels"]))
    kernels = compiled.load(keys)
    small = aligned_empty((len(entry.contents),), t.uint8)
    small[:] = np.frombuffer(entry.contents, np.uint8)
    large = _large_constants(facts["large"]) if facts["large"] else small
    if len(kernels) < len(keys) or large is None:
        return None
    sizes, kernel_gaps, constant_gaps = (Gaps(*gaps) for gaps in facts["gaps"])
    errors = {name: pkgutil.resolve_name(name) for name in {name for table in facts["failures"] for name, _ in table}}
    tables = [[_failure(errors[name], args) for name, args in table] for table in facts["failures"]]
    names, labels, numbers = facts["launches"]
    return Template(
        small[: 8 * facts["words"]].view(np.int64),
        _replay(entry),
        sizes,
        [kernels.get(key) for key in facts["kernels"]],
        kernel_gaps,
        [(large if is_large else small)[start : start + 1] for is_large, start in facts["constants"]],
        constant_gaps,
        [(name, _TYPES[dtype]) for name, dtype in facts["arrays"]],
        Launches(names, labels, [tables[number] for number in numbers]),
        facts["notes"],
    )


def _failure(error: type[Exception], args: list[Any]) -> Failure:
    return Failure(error, (args[0], Location(*args[1])) if error is KernelError else tuple(args))


def _large_constants(key: str) -> Array | None:
    if (array := _mapped.get(key)) is None and (entry := cache.read(key, mapped=True)):
        array = _mapped[key] = np.frombuffer(entry.contents, np.uint8)
    return array
