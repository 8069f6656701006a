"""exp, log, tanh and sigmoid in terms of the primitives, for back ends that have no instruction for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tilestep.ir import types as t
from tilestep.ir.builder import Builder
from tilestep.ir.nodes import Value
from tilestep.ir.simplify import Rewrite
from tilestep.language.functions import clip, fma, where
from tilestep.language.tile import Tile
from tilestep.language.trace import Trace, tracing

_LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 22713 / 32768
_LN2_LOW = 1.4286068203094173e-06


class _Format:
    def __init__(self, x: Tile) -> None:
        info = np.finfo(x.dtype)
        self.single = x.dtype == t.float32
        self.integer = t.int32 if self.single else t.int64
        self.fraction_bits, self.bias, self.tiny = info.nmant, info.maxexp - 1, float(info.tiny)


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """Horner's rule in x squared on pairs of terms, which halves the chain of dependent operations."""
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    *rest, result = [fma(x, pair[1], pair[0]) if len(pair) == 2 else pair[0] for pair in pairs]
    for term in reversed(rest):
        result = fma(result, x * x, term)
    assert isinstance(result, Tile)
    return result


@cache
def _exp_tail(terms: int) -> tuple[float, ...]:
    """Coefficients of (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, interpolated at Chebyshev's nodes."""
    nodes = np.cos((np.arange(terms) + 0.5) * np.pi / terms) * _LN2 / 2
    values = sum(nodes**k / math.factorial(k + 2) for k in range(20))
    return tuple(np.linalg.solve(np.vander(nodes, increasing=True), values).tolist())


def _split(x: Tile, form: _Format, exact: bool) -> tuple[Tile, Tile]:
    """(n + bias in the low bits of an integer, r) such that x = n ln 2 + r."""
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias  # adding it rounds to an integer
    shifted = fma(x, 1 / _LN2, shifter)
    n = shifted - shifter
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)) if exact or not form.single else fma(n, -_LN2, x)
    return shifted.view(form.integer), r


def _power_of_two(biased: Tile, like: Tile, form: _Format) -> Tile:
    return (biased << form.fraction_bits).view(like.dtype)


def _expm1_reduced(r: Tile, form: _Format) -> Tile:
    return fma(_polynomial(r, _exp_tail(5 if form.single else 11)), r * r, r)


def exp(x: Tile) -> Tile:
    form = _Format(x)
    biased, r = _split(clip(x, -(form.bias + form.fraction_bits + 2) * _LN2, (form.bias + 2) * _LN2), form, True)
    # Two factors, so that results near overflow and subnormal ones come out right.
    twice = (biased + form.bias) & 0xFFF
    half = twice >> 1
    first = _power_of_two(half, x, form)
    return fma(_expm1_reduced(r, form), first, first) * _power_of_two(twice - half, x, form)


def tanh(x: Tile) -> Tile:
    form = _Format(x)
    limit = 20.0 if form.single else 40.0  # where the quotient has rounded to 1
    biased, r = _split(clip(x + x, -limit, limit), form, False)
    scale = _power_of_two(biased, x, form)
    grown = _expm1_reduced(r, form)
    return fma(grown, scale, scale - 1) / fma(grown, scale, scale + 1)


def sigmoid(x: Tile) -> Tile:
    form = _Format(x)
    # At the upper bound the scale is infinite, and the result exactly 0.
    biased, r = _split(clip(-x, -64.0, (form.bias + 1) * _LN2), form, False)
    grown = _polynomial(r, (1.0, 1.0, *_exp_tail(5 if form.single else 11)))
    return 1 / fma(grown, _power_of_two(biased, x, form), 1)


def log(x: Tile) -> Tile:
    form = _Format(x)
    subnormal = x < form.tiny
    bits = where(subnormal, x * 2.0**form.fraction_bits, x).view(form.integer)
    # x = 2^n m with m between the square roots of 1/2 and 2.
    n = (bits - x.dtype.type(math.sqrt(0.5)).view(form.integer)) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).view(x.dtype) - 1
    exponent = where(subnormal, n - form.fraction_bits, n).astype(x.dtype)
    # log(1 + f) = 2 atanh(s) = f - s f + 2 s^3 / 3 + 2 s^5 / 5 + ...
    s = f / (f + 2)
    tail = _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if form.single else 10)]) * (s * s)
    result = fma(exponent, _LN2_HIGH, f + fma(s, tail - f, exponent * _LN2_LOW))
    special = where(x == 0, x.dtype.type(-math.inf), where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), result, special)


def _as_rewrite(function: Callable[[Tile], Tile]) -> Rewrite:
    def rewrite(builder: Builder, x: Value) -> Value:
        with tracing(Trace(builder)):
            return function(Tile(x)).value

    return rewrite


EXPANSIONS = {function.__name__: _as_rewrite(function) for function in (exp, log, tanh, sigmoid)}
"""Rewrites for `simplify`."""
