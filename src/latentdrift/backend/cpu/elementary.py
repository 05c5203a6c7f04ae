"""Elementary functions in the precision of their argument, written as polynomials so that loops vectorise."""

import math
from typing import Any

import numpy as np
from numba import float32 as f32
from numba import float64 as f64

from latentdrift.jit import inline

# Taylor coefficients, from the highest power down.
_EXP_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_EXP_COEFFICIENTS_F32 = tuple(map(f32, _EXP_COEFFICIENTS[-8:]))
_ATANH_COEFFICIENTS = tuple(f32(2 / k) for k in (9, 7, 5, 3, 1))
_SINE_COEFFICIENTS = tuple(f32((-1) ** k / math.factorial(2 * k + 1)) for k in range(5, -1, -1))
_COSINE_COEFFICIENTS = tuple(f32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))
_TANH_COEFFICIENTS = (-17 / 315, 2 / 15, -1 / 3, 1.0)
_TANH_SERIES_LIMIT = 0.02

_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469058e-4  # multiples of the high part are exact
_MIN_NORMAL_F32 = f32(2.0**-126)


def _fit_rational_tanh(limit: float) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Fit tanh(x) = x P(x²) / Q(x²) on [0, limit], with degrees of 4, by iteratively reweighted least squares."""
    x = limit * np.sin(np.linspace(0.001, np.pi / 2, 400))
    powers = np.vander((x / limit) ** 2, 5)
    design_matrix = np.hstack([powers * (x / np.tanh(x))[:, None], -powers[:, :-1]])
    weights = np.ones_like(x)
    for _ in range(5):
        coefficients = np.linalg.lstsq(design_matrix * weights[:, None], weights)[0]
        numerator, denominator = coefficients[:5], np.append(coefficients[5:], 1)
        weights = 1 / (powers @ denominator)
    scale = limit ** np.arange(8.0, -1, -2)
    return tuple((numerator / scale).astype(np.float32)), tuple((denominator / scale).astype(np.float32))


_TANH_LIMIT = f32(8.5)  # beyond it, tanh is 1 in single precision
_TANH_NUMERATOR, _TANH_DENOMINATOR = _fit_rational_tanh(float(_TANH_LIMIT))


@inline
def _evaluate_polynomial(coefficients: tuple[Any, ...], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@inline
def clip(x: Any, limit: Any) -> Any:
    x = limit if x > limit else x
    return -limit if x < -limit else x


@inline
def exp_flushed(x: Any) -> Any:
    """Results near or below the smallest normal number are zero, since arithmetic on subnormals is slow."""
    if isinstance(x, f64):
        exponent = np.rint(clip(x, 701.0) * (1 / _LN2))
        # The sum has the biased exponent in its lowest bits. AVX2 cannot convert a vector to 64-bit integers.
        power = np.int64(np.float64(exponent + (2.0**52 + 1023)).view(np.int64) << 52).view(np.float64)
        remainder = clip(x, 710.0) - exponent * _LN2_HIGH - exponent * _LN2_LOW
        return 0.0 if x < -700 else _evaluate_polynomial(_EXP_COEFFICIENTS, remainder) * power
    exponent_f32 = np.rint(clip(x, f32(81)) * f32(1 / _LN2))
    power_f32 = np.int32((np.int32(exponent_f32) + 127) << 23).view(np.float32)
    remainder_f32 = clip(x, f32(81)) - exponent_f32 * f32(_LN2_HIGH) - exponent_f32 * f32(_LN2_LOW)
    return f32(0) if x < f32(-80) else _evaluate_polynomial(_EXP_COEFFICIENTS_F32, remainder_f32) * power_f32


@inline
def exp(x: Any) -> Any:
    """The square of exp(x / 2), which underflows and overflows where the true value does."""
    root = exp_flushed(clip(0.5 * x, 600.0)) if isinstance(x, f64) else exp_flushed(f32(0.5) * x)
    return root * root


@inline
def log_normal_f32(x: Any) -> Any:
    """The logarithm of a positive normal number in single precision."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32((bits - 0x3F3504F3) >> 23)  # leaves a mantissa between √½ and √2
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    return f32(exponent) * f32(_LN2) + ratio * _evaluate_polynomial(_ATANH_COEFFICIENTS, ratio * ratio)


@inline
def log(x: Any) -> Any:
    if isinstance(x, f64):
        return np.log(x)
    is_subnormal = x < _MIN_NORMAL_F32
    value = log_normal_f32(x * (f32(2.0**24) if is_subnormal else f32(1))) - (
        f32(24 * _LN2) if is_subnormal else f32(0)
    )
    special_value = f32(-np.inf) if x == 0 else f32(np.nan) if x < 0 else x
    return value if f32(0) < x < f32(np.inf) else special_value


@inline
def sincos_f32(x: Any) -> tuple[Any, Any]:
    """The sine and the cosine for |x| ≤ π/2, in single precision."""
    return x * _evaluate_polynomial(_SINE_COEFFICIENTS, x * x), _evaluate_polynomial(_COSINE_COEFFICIENTS, x * x)


@inline
def _reduce_angle(x: Any, is_cosine: bool) -> Any:
    """Return the angle in [−π/2, π/2] whose sine is sin x or cos x.

    Double precision keeps the relative error small for large x and near the roots.
    """
    phase = 0.5 if is_cosine else 0.0
    half_turns = np.rint(f64(x) * (1 / math.pi) + phase)
    angle = f64(x) - (half_turns - phase) * math.pi
    return f32(angle if half_turns == 2 * np.rint(0.5 * half_turns) else -angle)


@inline
def fill_sin_or_cos(result: Any, angles: Any, count: int, is_cosine: bool) -> None:
    if isinstance(angles[0], f64):
        for n in range(count):
            result[n] = np.cos(angles[n]) if is_cosine else np.sin(angles[n])
        return
    for n in range(count):  # a separate loop, since double precision halves the vectors
        result[n] = _reduce_angle(angles[n], is_cosine)
    for n in range(count):
        result[n] = sincos_f32(clip(f32(result[n]), f32(2)))[0]


@inline
def tanh(x: Any) -> Any:
    if isinstance(x, f64):
        series = x * _evaluate_polynomial(_TANH_COEFFICIENTS, x * x)
        return series if abs(x) < _TANH_SERIES_LIMIT else 1 - 2 / (1 + exp_flushed(clip(2 * x, 600.0)))
    clipped = clip(x, _TANH_LIMIT)
    square = clipped * clipped
    return clipped * _evaluate_polynomial(_TANH_NUMERATOR, square) / _evaluate_polynomial(_TANH_DENOMINATOR, square)


@inline
def silu(x: Any) -> Any:
    if isinstance(x, f64):
        return x / (1 + exp_flushed(clip(-x, 300.0)))
    half = f32(0.5) * x
    return half + half * tanh(half)
