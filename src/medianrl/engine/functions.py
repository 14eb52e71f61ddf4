"""NumPy's transcendental functions and ** for lanes, as polynomials: a call into libm would not vectorise."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload

from medianrl.engine.compiling import INLINED, inlined
from medianrl.engine.lanes import REALS, Lanes, filled, from_bits, to_bits

# Adding this rounds a float32 to a whole number, which then stands in the lowest bits.
_ROUNDER = 1.5 * 2**23
# Constants cut into pieces whose products with a modest whole number are exact in float32.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_PI = (3.140625, 0.00096750259399414062, math.pi - 3.140625 - 0.00096750259399414062)

# Coefficients run from the highest power down. All but tanh's are Taylor's.
_EXP = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
_SIN = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(5, -1, -1))
_COS = tuple((-1) ** power / math.factorial(2 * power) for power in range(6, -1, -1))
_ATANH = tuple(1 / (2 * power + 1) for power in range(4, -1, -1))
_ATAN = tuple((-1) ** power / (2 * power + 1) for power in range(7, -1, -1))
# A minimax fit of tanh(x) / x as a ratio in x**2, up to where tanh rounds to 1.
_TANH_NUMERATOR = (1.396208316e-08, 2.104376233e-05, 3.521938760e-03, 1.340321518e-01, 1.0)
_TANH_DENOMINATOR = (8.023895088e-07, 3.328757017e-04, 2.597722563e-02, 4.673653976e-01, 1.0)
_TANH_EDGE = 8.7


def _implements(function: Any) -> Callable[[Any], Any]:
    """Decorate the implementation of a one-argument `function` on lanes."""

    def register(implementation: Any) -> Any:
        overload(function, jit_options=INLINED, strict=False)(lambda x: implementation if x == REALS else None)
        return implementation

    return register


def _implements_pair(function: Any, implementation: Any, with_whole_second: Any = None) -> None:
    """Implement a two-argument `function` on lanes. `with_whole_second` serves if the second is an integer."""

    def choose(first: Any, second: Any) -> Any:
        if {kind for kind in (first, second) if not isinstance(kind, types.Number)} == {REALS}:
            return with_whole_second if with_whole_second and isinstance(second, types.Integer) else implementation
        return None

    overload(function, jit_options=INLINED, strict=False)(choose)


@inlined
def _polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    value = filled(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@_implements(np.exp)
def _exp(x: Lanes) -> Lanes:
    """Saturates outside -87 to 88, the range of normal float32 results."""
    x = np.clip(x, -87.0, 88.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    twos = rounded - _ROUNDER
    return _polynomial(x - twos * _LN2[0] - twos * _LN2[1], _EXP) * from_bits((to_bits(rounded) + 127) << 23)


@_implements(np.log)
def _log(x: Lanes) -> Lanes:
    """Saturates near -88 for x between 0 and 1e-38."""
    shifted = to_bits(x) + (0x3F800000 - 0x3F3504F3)  # so that the mantissa lies between sqrt(1/2) and sqrt(2)
    twos = from_bits((shifted >> 23) | 0x4B000000) - (2.0**23 + 127)
    mantissa = from_bits((shifted & 0x007FFFFF) + 0x3F3504F3)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    value = twos * math.log(2) + 2.0 * ratio * _polynomial(ratio * ratio, _ATANH)
    return np.where(x > 0.0, np.where(x < np.inf, value, x), np.where(x == 0.0, -np.inf, np.nan))


@_implements(np.tanh)
def _tanh(x: Lanes) -> Lanes:
    x = np.clip(x, -_TANH_EDGE, _TANH_EDGE)
    square = x * x
    return x * _polynomial(square, _TANH_NUMERATOR) / _polynomial(square, _TANH_DENOMINATOR)


@inlined
def _half_turns(x: Lanes) -> tuple[Lanes, Lanes]:
    """x less its nearest multiple of pi, and a sign bit that is set where that multiple is odd. For |x| < 1e4."""
    rounded = x * (1 / math.pi) + _ROUNDER
    turns = rounded - _ROUNDER
    return x - turns * _PI[0] - turns * _PI[1] - turns * _PI[2], to_bits(rounded) << 31


@_implements(np.sin)
def _sin(x: Lanes) -> Lanes:
    rest, sign = _half_turns(x)
    return from_bits(to_bits(rest * _polynomial(rest * rest, _SIN)) ^ sign)


@_implements(np.cos)
def _cos(x: Lanes) -> Lanes:
    rest, sign = _half_turns(x)
    return from_bits(to_bits(_polynomial(rest * rest, _COS)) ^ sign)


@_implements(np.tan)
def _tan(x: Lanes) -> Lanes:
    return np.sin(x) / np.cos(x)


def _arctan2(y: Lanes, x: Lanes) -> Lanes:
    """For finite x and y."""
    y, x = filled(y), filled(x)
    steep = abs(y) > abs(x)
    near, far = np.where(steep, abs(x), abs(y)), np.where(steep, abs(y), abs(x))
    slope = near / np.where((far == 0.0) & (near == 0.0), 1.0, far)
    turned = slope > math.sqrt(2) - 1  # by an eighth of a turn, which keeps the series short
    slope = np.where(turned, (slope - 1.0) / (slope + 1.0), slope)
    angle = slope * _polynomial(slope * slope, _ATAN) + turned * (math.pi / 4)
    angle = np.where(steep, math.pi / 2 - angle, angle)
    return np.copysign(np.where(np.copysign(1.0, x) < 0.0, math.pi - angle, angle), y)


@_implements(np.arctan)
def _arctan(x: Lanes) -> Lanes:
    return np.arctan2(x, 1.0)


@_implements(np.arcsin)
def _arcsin(x: Lanes) -> Lanes:
    return np.arctan2(x, np.sqrt((1.0 - x) * (1.0 + x)))


@_implements(np.arccos)
def _arccos(x: Lanes) -> Lanes:
    return np.arctan2(np.sqrt((1.0 - x) * (1.0 + x)), x)


def _hypot(x: Lanes, y: Lanes) -> Lanes:
    return np.sqrt(x * x + y * y)


def _whole_power(x: Lanes, exponent: int) -> Lanes:
    power = filled(1.0)
    for _ in range(abs(exponent)):
        power *= x
    return power if exponent >= 0 else 1.0 / power


def _real_power(x: Lanes, exponent: Lanes) -> Lanes:
    x, exponent = filled(x), filled(exponent)
    size = np.where(x == 0.0, np.where(exponent > 0.0, 0.0, np.inf), np.exp(exponent * np.log(abs(x))))
    parity = exponent % 2.0
    sign = np.where(parity == 0.0, 1.0, np.where(parity == 1.0, -1.0, np.nan))
    return np.where(exponent == 0.0, 1.0, np.where(x < 0.0, sign * size, size))


_implements_pair(np.arctan2, _arctan2)
_implements_pair(np.hypot, _hypot)
for _function in (operator.pow, operator.ipow, np.power):
    _implements_pair(_function, _real_power, _whole_power)
