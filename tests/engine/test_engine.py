import re

import numba
import numpy as np
import pytest
from scipy import stats

from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import load, lookup, store, store_rows
from medianrl.engine.noise import noise_at, normal, uniform, write_keys


def on_lanes(function, x):
    @numba.njit
    def apply(values, results):
        for lane in range(0, len(values), WIDTH):
            store(results, lane, function(load(values, lane)))

    results = np.empty_like(x)
    apply(x, results)
    return results


def floats_between(low, high):
    """Evenly spaced values, and values evenly spaced in their exponents."""
    sizes = np.geomspace(1e-37, max(-low, high), 2**17)
    return np.clip(np.concatenate([np.linspace(low, high, 2**18), sizes, -sizes]), low, high).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "low", "high", "relative", "absolute"),
    [
        (np.exp, -87, 88, 4e-7, 0),
        (np.log, 1.2e-38, 3e38, 4e-7, 0),
        (np.tanh, -3e38, 3e38, 5e-7, 0),
        (np.sin, -1, 1, 2e-7, 0),
        (np.sin, -1e4, 1e4, 0, 3e-7),
        (np.cos, -1e4, 1e4, 0, 3e-7),
        (np.tan, -1.5, 1.5, 3e-6, 0),
        (np.arctan, -3e37, 3e37, 5e-7, 0),
        (np.arcsin, -1, 1, 5e-7, 0),
        (np.arccos, -1, 1, 5e-7, 0),
    ],
)
def test_functions_match_numpy(function, low, high, relative, absolute):
    x = floats_between(low, high)
    np.testing.assert_allclose(on_lanes(function, x), function(x.astype(float)), rtol=relative, atol=absolute)


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh, np.sin, np.cos, np.sign, np.arctan])
def test_nan_is_not_hidden(function):
    assert np.isnan(on_lanes(function, np.full(WIDTH, np.nan, np.float32))).all()


def test_operators_match_numpy():
    def formula(x):
        inside = (x > -1) & (x <= 2) | (x == 3)
        return np.where(inside, np.floor(x) / 2 - 1, -np.sqrt(abs(x))) + np.clip(x, -2, 1) * np.maximum(
            0.5, np.minimum(x, 4)
        )

    x = np.arange(-8, 8, 0.25, np.float32)
    np.testing.assert_allclose(on_lanes(numba.njit(formula), x), formula(x), rtol=1e-6)


TABLE = np.array([3, -1, 4, 1.5])


def many_formulas(x, y):
    return (
        *(x**2, x**-3, x**0, x**0.5, x**2.0, x**y, 2**x, np.power(x, 3), np.square(x), np.log(x)),
        *(x % 1.5, 7 % y, x % y, x // y, np.sign(x), np.ceil(x), np.round(x), +x, np.zeros_like(x)),
        *(~(x > y), (x > 0) ^ (y > 0), np.logical_not(x), np.logical_and(x, y), np.logical_or(x > 1, y > 1)),
        *(np.arctan2(x, y), np.arctan2(1, y), np.hypot(x, y), np.copysign(x, y), np.arcsin(x)),
        *(lookup(TABLE, x), lookup(TABLE, x / y), lookup(TABLE, 2)),
    )


@pytest.mark.slow
def test_further_operators_match_numpy_also_where_they_are_undefined():
    compiled = numba.njit(many_formulas)

    @numba.njit
    def apply(x, y, results):
        for lane in range(0, len(x), WIDTH):
            store_rows(results, lane, len(x), compiled(load(x, lane), load(y, lane)))

    x, y = (axis.ravel() for axis in np.meshgrid(*[np.arange(-4, 4, 0.25, np.float32)] * 2))
    with np.errstate(all="ignore"):
        expected = np.array(np.broadcast_arrays(*many_formulas(x.astype(float), y.astype(float))))
    results = np.empty(expected.shape, np.float32)
    apply(x, y, results)
    for index, row in enumerate(results):
        np.testing.assert_allclose(row, expected[index], rtol=2e-6, err_msg=f"formula {index}")


@numba.njit
def draw(keys, draws):
    for lane in range(0, keys.shape[1], WIDTH):
        now, later = noise_at(keys, lane, 0), noise_at(keys, lane, 1)
        store_rows(
            draws,
            lane,
            keys.shape[1],
            (uniform(now, 0), uniform(now, 1), uniform(later, 0), normal(now, 0), normal(now, 1)),
        )


@pytest.mark.slow
def test_noise_has_the_right_laws_and_no_correlation():
    count = 2**18
    keys, draws = np.empty((2, 2 * count), np.uint32), np.empty((5, 2 * count), np.float32)
    write_keys(keys, 1, np.array([(0, 0, count), (1, 0, count)]))
    draw(keys.view(np.float32), draws)
    assert 0 < draws[:3].min() <= draws[:3].max() < 1
    for row, law in zip(draws, ["uniform"] * 3 + ["norm"] * 2, strict=True):
        assert stats.kstest(row, law).pvalue > 1e-3
    # Across slots, steps, agents and neighbouring episodes.
    series = np.vstack([draws[:, :count], draws[:, count:], np.roll(draws[:, :count], 1, axis=1)])
    for values in (series, np.abs(series - series.mean(axis=1, keepdims=True))):
        assert np.abs(np.corrcoef(values) - np.eye(len(values))).max() < 4.5 / np.sqrt(count)


def test_a_kernel_takes_no_liberties_from_whoever_compiled_a_helper_first():
    """Numba shares its code for ** between callers. With fastmath it reorders the products, and so rounds otherwise."""
    assert numba.njit(fastmath={"reassoc"})(lambda x, n: x**n)(np.float32(2), np.int16(3)) == 8
    power = numba.njit(lambda x, n: x**n)
    assert power(np.float32(2), np.int16(3)) == 8
    products = re.findall(r"= fmul (\w+)", power.inspect_llvm(power.signatures[0]))
    assert set(products) == {"float"}
