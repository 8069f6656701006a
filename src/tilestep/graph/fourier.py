"""The discrete Fourier transform as matrix products: one for a short axis, and two smaller ones for a long one."""

from __future__ import annotations

import math

import numpy as np

from tilestep.graph.array import Array, asarray
from tilestep.graph.functions import einsum, moveaxis, stack
from tilestep.graph.nodes import NDArray, Unsupported

_LONGEST_DIRECT = 64
MAX_PRIME_FACTOR = 4096  # its matrix has 4 * n * n elements


def dft(x: Array, axis: int, inverse: bool = False, bins: int | None = None) -> Array:
    """The last axis of `x` holds a real part, or real and imaginary ones; that of the result holds both.

    Only the first `bins` frequencies are given. The inverse is scaled by 1 / n.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or x.axis(axis) == x.ndim - 1 or x.shape[axis] == 0:
        raise ValueError(f"shape {x.shape} has no signal along axis {axis}, with one or two parts along the last")
    axis, n = x.axis(axis), int(x.shape[axis])
    y = _transformed(
        moveaxis(x, axis, -2), n, 1 if inverse else -1, n if bins is None else bins, 1 / n if inverse else 1
    )
    return moveaxis(y, -2, axis)


def _roots(rows: int, columns: int, n: int, sign: int) -> NDArray:
    return np.exp(sign * 2j * np.pi / n * (np.outer(np.arange(rows), np.arange(columns)) % n))


def _transformed(x: Array, n: int, sign: int, bins: int, scale: float) -> Array:
    inner = max(factor for factor in range(1, math.isqrt(n) + 1) if n % factor == 0)
    if n <= _LONGEST_DIRECT or inner == 1:
        if n > MAX_PRIME_FACTOR:
            raise Unsupported(f"a transform's length has the prime factor {n}; the limit is {MAX_PRIME_FACTOR:,}")
        roots = _roots(n, bins, n, sign) * scale
        matrix = np.stack([np.stack([part.real, part.imag], -1) for part in (roots, 1j * roots)[: x.shape[-1]]], 1)
        return einsum("...np,npkq->...kq", x, asarray(matrix, x.dtype))
    # Cooley and Tukey: sample j * inner + i, and frequency l * outer + k.
    outer, leading = n // inner, x.shape[:-2]
    y = _transformed(moveaxis(x.reshape(*leading, outer, inner, x.shape[-1]), -3, -2), outer, sign, outer, 1)
    twiddles = _roots(inner, outer, n, sign)
    cos, sin = asarray(twiddles.real, x.dtype), asarray(twiddles.imag, x.dtype)
    real, imaginary = y[..., 0], y[..., 1]
    y = moveaxis(stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -3), -3, -1)
    y = _transformed(moveaxis(y, -3, -2), inner, sign, -(-bins // outer), scale)
    return moveaxis(y, -3, -2).reshape(*leading, y.shape[-3] * y.shape[-2], 2)[..., :bins, :]
