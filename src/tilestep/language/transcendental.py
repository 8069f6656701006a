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
from tilestep.language.functions import clip, fma, minimum, where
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
        self.sign = np.iinfo(self.integer).min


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


@cache
def _cotangent_tail(terms: int, rate: float) -> tuple[float, ...]:
    """Coefficients in r^2 of r coth(rate r / 2) for |rate r| <= ln(2) / 2: the exact one, and `terms` interpolated."""
    series = [1 / 6, -1 / 360, 1 / 15120, -1 / 604800, 1 / 23950080, -691 / 653837184000, 1 / 37362124800]
    nodes = (1 + np.cos((np.arange(terms) + 0.5) * np.pi / terms)) / 2 * (_LN2 / 2) ** 2
    tail = np.linalg.solve(np.vander(nodes, increasing=True), np.polyval(series[::-1], nodes))
    return tuple(float(term) * rate ** (2 * k - 1) for k, term in enumerate([2, *tail]))


def _split(x: Tile, form: _Format, rate: float = 1, offset: int = 0, exact: bool = False) -> tuple[Tile, Tile]:
    """(n + offset + bias in the low bits of an integer, r) such that x = n ln 2 / rate + r."""
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias + offset  # adding it rounds to an integer
    shifted = fma(x, rate / _LN2, shifter)
    n = shifted - shifter
    for part in (_LN2_HIGH, _LN2_LOW) if exact or not form.single else (_LN2,):
        x = fma(n, -part / rate, x)
    return shifted.view(form.integer), x


def _power_of_two(biased: Tile, like: Tile, form: _Format) -> Tile:
    return (biased << form.fraction_bits).view(like.dtype)


def exp(x: Tile) -> Tile:
    form = _Format(x)
    biased, r = _split(clip(x, -(form.bias + form.fraction_bits + 2) * _LN2, (form.bias + 2) * _LN2), form, exact=True)
    # Two factors, so that results near overflow and subnormal ones come out right.
    twice = (biased + form.bias) & 0xFFF
    half = twice >> 1
    first = _power_of_two(half, x, form)
    grown = fma(_polynomial(r, _exp_tail(5 if form.single else 11)), r * r, r)
    return fma(grown, first, first) * _power_of_two(twice - half, x, form)


def _half_angle(r: Tile, form: _Format, rate: float) -> Tile:
    """q such that e^(rate r) = (q + r) / (q - r). An activation divides anyway, and q takes half the terms."""
    first, *tail = _cotangent_tail(2 if form.single else 5, rate)
    square = r * r
    return fma(_polynomial(square, tail), square, first)


def tanh(x: Tile) -> Tile:
    form = _Format(x)
    limit = 10.0 if form.single else 20.0  # where the quotient has rounded to 1
    biased, r = _split(minimum(abs(x), limit), form, rate=2, offset=-1)
    q = _half_angle(r, form, 2)
    above = fma(_power_of_two(biased, x, form) - 0.5, q + r, r)  # (e^2x - 1) (q - r) / 2, with nothing cancelling
    size = above / (above + (q - r))
    return (size.view(form.integer) | x.view(form.integer) & form.sign).view(x.dtype)


def sigmoid(x: Tile) -> Tile:
    form = _Format(x)
    # At the lower bound the power is infinite, and the result exactly 0.
    biased, r = _split(clip(x, -(form.bias + 1) * _LN2, 64.0), form, rate=-1)
    q = _half_angle(r, form, 1)
    return (q + r) / fma(q - r, _power_of_two(biased, x, form), q + r)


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
