"""The greatest few of each row, by a heap. With all of a row, this is a heapsort."""

from __future__ import annotations

from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.runtime.kernel import kernel
from tilestep.runtime.program import Buffer, Program
from tilestep.runtime.sizes import recorded

_BLOCK = 64  # keys that are passed over together, if none beats the worst that is kept
_SECONDS_PER_KEY, _SECONDS_PER_KEPT = 2e-10, 2e-7


def add_top_k(program: Program, keys: Buffer, out: Buffer) -> None:
    """`out` [rows, k] gets the positions of the greatest integer `keys` [rows, n], in order. Ties go to the first."""
    seconds = recorded(keys.size) * _SECONDS_PER_KEY + recorded(out.size) * _SECONDS_PER_KEPT
    program.launch(top_k, out.shape[0], keys, program.temporary(out.shape, keys.dtype), out, seconds=seconds)


@kernel(checked=False)
def top_k(keys: ts.Tensor, kept: ts.Tensor, out: ts.Tensor) -> None:
    """`kept` and `out` are a heap of keys and their positions, with the worst at its root."""
    keys, kept, out = keys.at(ts.worker()), kept.at(ts.worker()), out.at(ts.worker())
    count, k = keys.shape[0], out.shape[0]
    for place in ts.range(k):  # worse than any real entry
        kept[place], out[place] = np.iinfo(keys.dtype).min, count
    for first in ts.range(0, count, _BLOCK):
        with ts.when((first < k) | (keys[ts.span(first, _BLOCK)].max() > kept[0])):
            for position in ts.range(first, ts.minimum(first + _BLOCK, count)):
                with ts.when((position < k) | (keys[position] > kept[0])):
                    _replace_root(kept, out, k, keys[position], position)
    for done in ts.range(k - 1):
        last = k - 1 - done
        key, position = kept[last], out[last]
        out[last] = out[0]
        _replace_root(kept, out, last, key, position)


def _replace_root(keys: ts.Tensor, positions: ts.Tensor, size: Any, key: Any, position: Any) -> None:
    """The new entry sinks to its place in a heap of `size` entries."""
    hole, is_settled = ts.var(0, ts.int64), ts.var(size < 2)
    for _ in ts.range(size, until=is_settled):
        left = 2 * hole + 1
        right = ts.minimum(left + 1, size - 1)
        child = ts.where(_is_worse(keys[right], positions[right], keys[left], positions[left]), right, left)
        rises = _is_worse(keys[child], positions[child], key, position)
        with ts.when(rises):
            keys[hole.get()], positions[hole.get()] = keys[child], positions[child]
            hole.set(child)
        is_settled.set(~rises | (2 * child + 1 >= size))
    keys[hole.get()], positions[hole.get()] = key, position


def _is_worse(key: Any, position: Any, other_key: Any, other_position: Any) -> Any:
    return (key < other_key) | ((key == other_key) & (position > other_position))
