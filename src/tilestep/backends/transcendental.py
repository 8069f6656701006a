"""exp, log, sin and their kin in terms of the primitives, for back ends that have no instruction for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

import tilestep.language as ts
from tilestep.ir import types as t
from tilestep.language import Tile, clip, fma, minimum, where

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


def _fitted(function: Callable[[float], float], low: float, high: float, terms: int) -> tuple[float, ...]:
    """The coefficients of the polynomial that meets `function` at Chebyshev's nodes."""
    nodes = (high + low) / 2 + np.cos((np.arange(terms) + 0.5) * np.pi / terms) * (high - low) / 2
    return tuple(np.linalg.solve(np.vander(nodes, increasing=True), [function(node) for node in nodes]).tolist())


def _with_sign_of(size: Tile, x: Tile) -> Tile:
    form = _Format(x)
    return (size.view(form.integer) | x.view(form.integer) & form.sign).view(x.dtype)


@cache
def _exp_tail(terms: int, reach: float = _LN2 / 2) -> tuple[float, ...]:
    """Coefficients of (e^r - 1 - r) / r^2 for |r| <= reach."""
    return _fitted(lambda r: sum(r**k / math.factorial(k + 2) for k in range(20)), -reach, reach, terms)


@cache
def _cotangent_tail(terms: int, rate: float) -> tuple[float, ...]:
    """Coefficients in r^2 of r coth(rate r / 2) for |rate r| <= ln(2) / 2: the exact one, and `terms` interpolated."""
    series = [1 / 6, -1 / 360, 1 / 15120, -1 / 604800, 1 / 23950080, -691 / 653837184000, 1 / 37362124800]
    tail = _fitted(lambda square: float(np.polyval(series[::-1], square)), 0, (_LN2 / 2) ** 2, terms)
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
    return fma(_grown(r, form), first, first) * _power_of_two(twice - half, x, form)


def flushed_exp(x: Tile) -> Tile:
    """The same bits as `exp` in three quarters of the work, but 0 below twice the least normal number."""
    form = _Format(x)
    biased, r = _split(clip(x, (1 - form.bias) * _LN2, (form.bias + 1.25) * _LN2), form, offset=-1, exact=True)
    power = _power_of_two(biased, x, form)
    half = fma(_grown(r, form), power, power)
    return half + half


def _grown(r: Tile, form: _Format) -> Tile:
    """e^r - 1."""
    return fma(_polynomial(r, _exp_tail(5 if form.single else 11)), r * r, r)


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
    less_half = _power_of_two(biased, x, form) - 0.5
    above = fma(less_half, q + r, r)  # (e^2x - 1) (q - r) / 2, with nothing cancelling
    return _with_sign_of(above, x) / fma(less_half, q + r, q)  # over (e^2x + 1) (q - r) / 2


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


def expm1(x: Tile) -> Tile:
    near_zero = fma(_polynomial(x, _exp_tail(6 if _Format(x).single else 13, _LN2)), x * x, x)
    return where(abs(x) < _LN2, near_zero, ts.exp(x) - 1)


def log1p(x: Tile) -> Tile:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return ts.log(rounded) + where(abs(lost) < 1, lost, 0)


@cache
def _erf_polynomials(single: bool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """erf(x) / x - 1 in x^2 up to 1, and erfc(x) exp(x^2) in 1 / (x + 2) from there to where erf has rounded to 1."""

    def scaled_complement(inverse: float) -> float:
        x = 1 / inverse - 2
        return math.erfc(x) * math.exp(x * x)

    near = _fitted(lambda square: math.erf(square**0.5) / square**0.5 - 1, 0, 1, 7 if single else 12)
    return near, _fitted(scaled_complement, 1 / 6 if single else 1 / 8, 1 / 3, 6 if single else 16)


def erf(x: Tile) -> Tile:
    form = _Format(x)
    near, far = _erf_polynomials(form.single)
    size = minimum(abs(x), 4 if form.single else 6)
    outer = fma(-ts.exp(-size * size), _polynomial(1 / (size + 2), far), 1)
    return _with_sign_of(where(size < 1, fma(_polynomial(size * size, near), size, size), outer), x)


@cache
def _arctan_tail(terms: int) -> tuple[float, ...]:
    """Coefficients in r^2 of (arctan(r) - r) / r^3 for |r| <= 1/2."""
    return _fitted(lambda square: -sum((-square) ** k / (2 * k + 3) for k in range(30)), 0, 0.25, terms)


def arctan2(y: Tile, x: Tile) -> Tile:
    form = _Format(x)
    small, large = minimum(abs(x), abs(y)), ts.maximum(abs(x), abs(y))
    ratio = where(large == 0, 0, where(small == large, 1, small / large))
    turned = ratio > 0.5  # by an eighth of a turn
    r = where(turned, (ratio - 1) / (ratio + 1), ratio)
    angle = fma(_polynomial(r * r, _arctan_tail(6 if form.single else 13)), r * r * r, r)
    angle = where(turned, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(where(x.view(form.integer) < 0, math.pi - angle, angle), y)


def power(a: Tile, b: Tile) -> Tile:
    """In float64, since the exponential magnifies the logarithm's error."""
    size = ts.exp(b.astype(t.float64) * ts.log(abs(a).astype(t.float64))).astype(a.dtype)
    size = where((b == 0) | ((abs(a) == 1) & ((a == 1) | (b == b))), 1, size)
    whole = ts.rint(b) == b
    signed = where(whole & (ts.rint(b / 2) != b / 2), _with_sign_of(size, a), size)
    return where((a < 0) & (a > -math.inf) & ~whole, math.nan, signed)


@cache
def _pieces_of_turn(skipped: int, width: int, count: int) -> list[float]:
    """The bits of 1 / (2 pi) after the first `skipped`, as `count` floats of `width` bits and one for the rest."""
    bits = skipped + width * count + 64
    one = 1 << bits + 32
    # Machin's formula.
    pi = sum(
        weight * (-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1)))
        for weight, n in ((16, 5), (-4, 239))
        for k in range(bits // 4)
    )
    rest, pieces = (one << bits) // (2 * pi) % (1 << bits - skipped), []
    for k in reversed(range(count)):
        piece, rest = divmod(rest, 1 << width * k + 64)
        pieces.append(math.ldexp(piece, width * (k - count)))
    return [*pieces, math.ldexp(rest, skipped - bits)]


def _turns(x: Tile) -> tuple[Tile, Tile | float]:
    """x / (2 pi) less the nearest integer, in float64 and with a correction, however large x is.

    Each product of a piece of x and a piece of the constant is exact, so whole turns can be dropped from it.
    """
    single, x = _Format(x).single, x.astype(t.float64)
    if single:
        *pieces, last = _pieces_of_turn(0, 29, 5)
        total = sum((x * piece - ts.rint(x * piece) for piece in pieces), x * last)
        return total - ts.rint(total), 0.0
    # The constant's leading bits add only whole turns to a multiple of 2^skipped.
    chosen: list[Any] = _pieces_of_turn(0, 26, 10)
    scaled = x
    for skipped in range(160, 1024 - 53, 160):
        large = abs(x) >= 2.0 ** (skipped + 53)
        chosen = [where(large, new, old) for new, old in zip(_pieces_of_turn(skipped, 26, 10), chosen, strict=True)]
        scaled = where(large, x * 2.0**-skipped, scaled)
    high = (scaled.view(t.int64) & -(1 << 27)).view(t.float64)
    total, error = x - x, 0.0
    for product in (part * piece for piece in chosen for part in (high, scaled - high)):
        term = product - ts.rint(product)
        rounded = total + term
        taken = rounded - total
        error += (total - (rounded - taken)) + (term - taken)
        total = rounded - ts.rint(rounded)
    return total, error


@cache
def _sine_tail(terms: int) -> tuple[float, ...]:
    """Coefficients in r^2 of (sin(r) - r) / r^3 for |r| <= pi / 2."""
    return _fitted(lambda s: -sum((-s) ** k / math.factorial(2 * k + 3) for k in range(14)), 0, math.pi**2 / 4, terms)


def _sine_of_turns(turns: Tile, like: Tile) -> Tile:
    """For a quarter of a turn at most."""
    r = (turns * math.tau).astype(like.dtype)
    return clip(fma(_polynomial(r * r, _sine_tail(5 if _Format(like).single else 9)) * (r * r), r, r), -1, 1)


def sin(x: Tile) -> Tile:
    turns, error = _turns(x)
    mirrored = (where(turns > 0, 0.5, -0.5) - turns) - error
    return where(abs(x) < 2.0**-30, x, _sine_of_turns(where(abs(turns) > 0.25, mirrored, turns + error), x))


def cos(x: Tile) -> Tile:
    turns, error = _turns(x)
    sine = _sine_of_turns(where(turns > 0, (0.25 - turns) - error, (0.25 + turns) + error), x)
    return where(abs(x) < 2.0**-30, 1, sine)
