"""Products on several narrow numbers to a 32-bit word, which many CPUs multiply two or four times as fast.

Word k of a row holds its elements k, k + n, k + 2n and so on, where n is the number of words. Integer codings scale
each row of activations, and each row of weights, by itself, so they need no calibration:

- int16 scales each to a Euclidean length below 2^15 (activations) and 2^16 (weights). By the Cauchy-Schwarz
  inequality no sum can then leave int32, whatever the values.
- int8 maps the range of a row of activations onto 0..255, and weights onto -127..127. 255 * 127 * 65,536 fits int32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tilestep.language as ts
from tilestep.backends import Target

_SHALLOWEST = 32  # in a shallower product, coding the activations takes longer than it saves
_SHALLOWEST_INTEGER = 64  # raw features vary too much in size for one scale, and few of them cost little
_ACTIVATION_LENGTH, _WEIGHT_LENGTH = 32_500, 65_000  # with room for rounding, at any depth allowed
_TINY = 1e-30


class Coding(NamedTuple):
    activations: ts.DType
    weights: ts.DType

    @property
    def parts(self) -> int:
        return 4 // self.weights.itemsize

    @property
    def scaled(self) -> bool:
        return self.weights != ts.bfloat16

    def words(self, depth: int) -> int:
        return ts.cdiv(depth, self.parts)


def coding_for(target: Target, precision: str | None, dtype: ts.DType, depth: int) -> Coding | None:
    if depth < (_SHALLOWEST_INTEGER if precision else _SHALLOWEST):
        return None
    if precision == "int8":
        return Coding(target.isa.left_bytes, ts.int8)  # as each architecture's instruction takes them
    if precision:
        return Coding(ts.int16, ts.int16)
    # Intel's cores take as long over a pair of bfloat16 as over two float32.
    if dtype == ts.bfloat16 and target.has("avx512bf16") and target.cpu.startswith("znver"):
        return Coding(ts.bfloat16, ts.bfloat16)
    return None


def joined(parts: Sequence[ts.Tile], dtype: ts.DType) -> ts.Tile:
    """Words from floats that are in the range of `dtype`. The first part goes in the low bits."""
    bits = 8 * dtype.itemsize
    word: Any = 0
    for i, part in enumerate(parts):
        if dtype == ts.bfloat16:
            field = part.astype(dtype).view(ts.uint16).astype(ts.int32)
        else:  # adding this leaves the nearest integer in the low bits
            field = (part + 1.5 * 2**23).view(ts.int32) & ((1 << bits) - 1)
        word = word | field << (i * bits)
    return word


def weight_factors(coding: Coding, largest: ts.Tile, relative_length: ts.Tile) -> ts.Tile:
    """What each row of weights is multiplied by, given its largest magnitude and its length over that."""
    most = 127 if coding.weights == ts.int8 else ts.minimum(32_767, _WEIGHT_LENGTH / relative_length)
    return most / ts.maximum(largest, _TINY)


def encode_row(
    coding: Coding, source: ts.Tensor, depth: int, words: ts.Tensor, factors: ts.Tensor | None = None
) -> None:
    """Codes one row of activations. Each is then `factors[0]` times its code, plus `factors[1]` for int8."""
    row, count = source[:depth], coding.words(depth)
    spans = [ts.span(first, count, depth - first) for first in range(0, depth, count)]
    if not coding.scaled:
        words[:count] = joined([source[span].filled(0) for span in spans], coding.activations)
        return
    assert factors is not None
    if coding.weights == ts.int8:
        low, high = row.min(), row.max()
        # Zero is in the range and has a code of its own, since many activations are close to it.
        step = ts.maximum(ts.maximum(high, 0) / 254 - ts.minimum(low, 0) / 254, _TINY)
        zero = ts.rint(0.5 - ts.minimum(low, 0) / step) - (0 if coding.activations == ts.uint8 else 128)
        factors[0], factors[1] = step, -zero * step
        parts = [ts.fma(source[span], 1 / step, zero) for span in spans]
    else:
        largest = abs(row).view(ts.int32).max().view(ts.float32)  # the bits sort likewise, with NaN on top
        shrink = 1 / ts.maximum(largest * 2**-4, _TINY)  # so that squaring neither overflows nor vanishes
        grow = _ACTIVATION_LENGTH / ts.sqrt(ts.maximum(((row * shrink) ** 2).sum(), 1))
        factors[0] = 1 / grow / shrink
        parts = [source[span] * shrink * grow for span in spans]
    words[:count] = joined([part.filled(0) for part in parts], coding.activations)
