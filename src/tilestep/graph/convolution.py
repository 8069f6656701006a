"""Windows and convolutions, on arrays of shape (batch, channels, *positions). Each is a view, and then a product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tilestep.graph.array import Array
from tilestep.graph.functions import concatenate, contract, pad
from tilestep.graph.index_map import IndexMap, Step
from tilestep.runtime.sizes import is_symbol, maximum, recorded

Pads = Sequence[tuple[int, int]]
_SHORT_AXIS = 8  # with no more outputs than this, many of a filter's taps may fall on padding
_ROWS_WORTH_CUTTING = 32  # each part of the output reads the weights again


def _outputs(size: int, taps: int, stride: int, dilation: int) -> int:
    if min(taps, stride, dilation) < 1 or size < (taps - 1) * dilation + 1:
        raise ValueError(
            f"a window of {taps} taps, {dilation} apart, in strides of {stride} does not fit {size} positions"
        )
    return (size - (taps - 1) * dilation - 1) // stride + 1


def windows(
    x: Array, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Pads, value: Any = 0
) -> Array:
    """Along the last axes: (..., *positions) becomes (..., *windows, *taps). Pooling reduces the taps."""
    first = x.ndim - len(sizes)
    x = pad(x, [(0, 0)] * first + list(pads), value=value)
    counts = list(map(_outputs, x.shape[first:], sizes, strides, dilations))
    # Where there is one window, a slice says which positions it reads, and the others need never be copied.
    for axis, count, taps, gap in zip(range(first, x.ndim), counts, sizes, dilations, strict=True):
        if count == 1:
            x = x.along(axis, slice(0, taps * gap, gap))
    gaps = [1 if count == 1 else gap for count, gap in zip(counts, dilations, strict=True)]
    steps = [
        *map(Step, range(first)),
        *map(Step, range(first, x.ndim), strides),
        *map(Step, range(first, x.ndim), gaps),
    ]
    return x.viewed(IndexMap.of((*x.shape[:first], *counts, *sizes), steps, (0,) * x.ndim))


def pool(
    x: Array,
    reduce: Callable[..., Array],
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
    value: Any,
) -> Array:
    """`reduce(windows(x, ...), the axes of the taps)`, for a sum or an extreme.

    With padding it takes one axis at a time, and pads only the ends of the first, so that x is not copied.
    """
    taps, ones = range(-len(sizes), 0), [1] * (len(sizes) - 1)
    if not ones or not any(map(any, pads)):
        return reduce(windows(x, sizes, strides, dilations, pads, value), taps)
    axis, size, stride, (before, after) = x.ndim - len(sizes), x.shape[-len(sizes)], strides[0], pads[0]
    span = (sizes[0] - 1) * dilations[0] + 1

    def reduced(rows: Array, ends: tuple[int, int]) -> Array:
        own = [ends, *[(0, 0)] * len(ones)]
        return reduce(windows(rows, [sizes[0], *ones], [stride, *ones], [dilations[0], *ones], own, value), taps)

    def run(first: int, end: int) -> Array:
        low, high = first * stride - before, (end - 1) * stride - before + span
        return reduced(x.along(axis, slice(max(0, low), min(high, size))), (max(0, -low), max(0, high - size)))

    if is_symbol(size) or not 0 <= min(before, after) <= max(before, after) < span or size < span + stride:
        rows = reduced(x, pads[0])
    else:
        count = _outputs(before + size + after, sizes[0], stride, dilations[0])
        cuts = [0, -(-before // stride), (before + size - span) // stride + 1, count]
        rows = concatenate([run(first, end) for first, end in itertools.pairwise(cuts) if first < end], axis)
    return pool(rows, reduce, sizes[1:], strides[1:], dilations[1:], pads[1:], value)


def conv(
    x: Array,
    w: Array,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Pads | None = None,
    groups: int = 1,
) -> Array:
    """`w` is (outputs, channels / groups, *taps). `pads` has the zeros before and after each axis of positions."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [(0, 0)] * rank
    fits = rank >= 0 and w.ndim == x.ndim and groups > 0 and x.shape[1] == w.shape[1] * groups
    if not fits or w.shape[0] % groups or not len(strides) == len(dilations) == len(pads) == rank:
        raise ValueError(f"filters of shape {w.shape} in {groups} group(s) do not fit an input of shape {x.shape}")
    batch, channels, outputs = x.shape[0], w.shape[1], w.shape[0] // groups
    x, w = x.reshape(batch, groups, channels, *x.shape[2:]), w.reshape(groups, outputs, channels, *w.shape[2:])
    y = _grouped(x, w, strides, dilations, list(pads))
    return y.reshape(batch, groups * outputs, *y.shape[3:])


def _grouped(
    x: Array, w: Array, strides: Sequence[int], dilations: Sequence[int], pads: list[tuple[int, int]]
) -> Array:
    """(batch, groups, channels, *positions) by (groups, outputs, channels, *taps)."""
    for place, axis in enumerate(range(3, x.ndim)):
        rows = x.size // maximum(1, math.prod(x.shape[1:3]) * x.shape[axis])
        if runs := _runs(x.shape[axis], w.shape[axis], strides[place], dilations[place], pads[place], rows):
            others = [*pads[:place], (0, 0), *pads[place + 1 :]]
            parts = [
                _grouped(x.along(axis, read), w.along(axis, taps), strides, dilations, others) for read, taps in runs
            ]
            return concatenate(parts, axis)
    positions, taps = ([f"{kind}{axis}" for axis in range(len(pads))] for kind in "pt")
    operands = windows(x, w.shape[3:], strides, dilations, pads), w
    return contract(operands, [[*"bgc", *positions, *taps], [*"goc", *taps]], [*"bgo", *positions])


def _runs(size: int, taps: int, stride: int, gap: int, pads: tuple[int, int], rows: int) -> list[tuple[slice, slice]]:
    """The input and the taps for each run of outputs that use the same taps, if skipping the others pays."""
    before, after = pads
    count = _outputs(before + size + after, taps, stride, gap)
    most = _SHORT_AXIS if recorded(rows) >= _ROWS_WORTH_CUTTING else 1
    if is_symbol(size) or min(pads) < 0 or max(pads) == 0 or count > most:
        return []
    used: dict[range, list[int]] = {}
    for corner in range(-before, int(count) * stride - before, stride):
        used.setdefault(range(max(0, -(corner // gap)), min(taps, -((corner - int(size)) // gap))), []).append(corner)
    if not all(used):
        return []
    return [
        (slice(corners[0] + own[0] * gap, corners[-1] + own[-1] * gap + 1), slice(own.start, own.stop))
        for own, corners in used.items()
    ]


def conv_transpose(
    x: Array,
    w: Array,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Pads | None = None,
    groups: int = 1,
) -> Array:
    """`w` is (channels, outputs / groups, *taps). `pads` are cut from the full result; negative ones add zeros.

    The outputs in each phase of a stride are a plain convolution with every stride-th tap.
    """
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, list(dilations or [1] * rank), pads or [(0, 0)] * rank
    fits = rank >= 0 and w.ndim == x.ndim and groups > 0 and x.shape[1] == w.shape[0] and not w.shape[0] % groups
    if (
        not fits
        or not len(strides) == len(dilations) == len(pads) == rank
        or min([*strides, *dilations], default=1) < 1
    ):
        raise ValueError(f"filters of shape {w.shape} in {groups} group(s) do not fit an input of shape {x.shape}")
    channels, outputs = w.shape[0] // groups, w.shape[1]
    input_pads, wanted = [], []
    for place, (stride, (before, after)) in enumerate(zip(strides, pads, strict=True)):
        axis, size = 2 + 2 * place, x.shape[2 + place]
        length = (size - 1) * stride + (w.shape[axis] - 1) * dilations[place] + 1 - before - after
        if length < 1:
            raise ValueError(f"pads of {before} and {after} leave no output")
        if stride > 1 and dilations[place] > 1:
            w, dilations[place] = _dilated(w, axis, dilations[place]), 1
        w = _pad_end(w, axis, -w.shape[axis] % stride)
        w = w.reshape(*w.shape[:axis], -1, stride, *w.shape[axis + 1 :]).along(axis, slice(None, None, -1))
        first, end = before // stride, -(-(before + length) // stride)
        input_pads.append(((w.shape[axis] - 1) * dilations[place] - first, end - size))
        wanted.append(slice(before - first * stride, before - first * stride + length))
    positions, taps, phases = ([f"{kind}{axis}" for axis in range(rank)] for kind in "pts")
    x = windows(x.reshape(x.shape[0], groups, channels, *x.shape[2:]), w.shape[2::2], [1] * rank, dilations, input_pads)
    w = w.reshape(groups, channels, *w.shape[1:])
    inputs = [[*"bgc", *positions, *taps], [*"gco", *_interleaved(taps, phases)]]
    y = contract((x, w), inputs, [*"bgo", *_interleaved(positions, phases)])
    merged = [count * stride for count, stride in zip(y.shape[3::2], strides, strict=True)]
    return y.reshape(y.shape[0], groups * outputs, *merged)[(..., *wanted)]


def _interleaved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [name for pair in zip(first, second, strict=True) for name in pair]


def _pad_end(w: Array, axis: int, count: int) -> Array:
    return pad(w, [(0, count if each == axis else 0) for each in range(w.ndim)])


def _dilated(w: Array, axis: int, gap: int) -> Array:
    spaced = _pad_end(w.along(axis + 1, None), axis + 1, gap - 1)
    return spaced.reshape(*w.shape[:axis], -1, *w.shape[axis + 1 :]).along(axis, slice((w.shape[axis] - 1) * gap + 1))
