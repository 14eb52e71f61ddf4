import numpy as np
import pytest
from exact_median import exact_median
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from medianrl import geometric_median, solve_median
from medianrl.aggregators import newton
from medianrl.aggregators.weiszfeld import weiszfeld


def far_away(rng, honest, liars):
    return honest, liars * 10 ** rng.uniform(-3, 300, (len(liars), 1))


def tight_cluster(rng, honest, liars):
    return honest, liars[0] + liars * 10 ** rng.uniform(-16, -2)


def crowding_the_median(rng, honest, liars):
    return honest, geometric_median(honest) + liars * 10 ** rng.uniform(-14, -1, (len(liars), 1))


def nearly_on_a_line(rng, honest, liars):
    squash = np.diag([1, *[10 ** rng.uniform(-7, -1)] * (honest.shape[1] - 1)]) @ rotation(rng, honest.shape[1])
    return honest @ squash, liars @ squash * 10 ** rng.uniform(0, 6, (len(liars), 1))


def barely_the_median(rng, honest, liars):
    """The liars stand where the honest rows' pull just matches their number."""
    start = geometric_median(honest) + 1e-9

    def excess(distance):
        offsets = honest - start - distance * liars[0]
        return np.linalg.norm((offsets / np.linalg.norm(offsets, axis=1, keepdims=True)).sum(axis=0)) - len(liars)

    distance = optimize.brentq(excess, 0, 1e4) if excess(0) < 0 else 0
    return honest, start + (distance + rng.normal() * 10 ** rng.uniform(-12, -3)) * liars[0] + liars * rng.choice(
        [0, 1e-12, 1e-8]
    )


def two_camps(rng, honest, liars):
    axis = np.eye(honest.shape[1])[0]
    camps = np.arange(len(honest)) % 2
    return honest * 10 ** rng.uniform(-7, -1) + np.outer(camps, axis), np.outer(
        rng.choice([-1e3, 1e8], len(liars)), axis
    )


def offset(rng, honest, liars):
    return honest + 1e9, liars * 1e12


def extreme_scales(rng, honest, liars):
    return honest * 10 ** rng.uniform(-300, 10), np.sign(liars) * 1e308


TRAPS = [
    far_away,
    tight_cluster,
    crowding_the_median,
    nearly_on_a_line,
    barely_the_median,
    two_camps,
    offset,
    extreme_scales,
]


def rotation(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def trapped(trap, seed):
    rng = np.random.default_rng(seed)
    count, size = rng.integers(3, 13), rng.integers(2, 4)
    liars = rng.integers(1, (count + 1) // 2)
    honest, lies = trap(rng, rng.normal(size=(count - liars, size)), rng.normal(size=(liars, size)))
    return np.vstack([honest, lies]), np.abs(honest - honest.mean(axis=0)).max()


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS)
def test_within_a_millionth_of_the_true_minimiser(trap):
    for seed in range(8):
        rows, spread = trapped(trap, seed)
        point = geometric_median(rows)
        np.testing.assert_allclose(point, exact_median(rows, point), rtol=4e-16, atol=1e-6 * spread)


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS)
def test_long_rows_have_the_median_of_their_short_copies(trap):
    """Few and long rows start from their span. Repeating each column 8,192 times only scales the distances."""
    for seed in range(8):
        rows, spread = trapped(trap, seed)
        point = geometric_median(np.tile(rows, 8192)).reshape(8192, -1)
        np.testing.assert_allclose(point[[0, -1]], [geometric_median(rows)] * 2, rtol=1e-15, atol=1e-6 * spread)


def test_beside_a_tight_cluster_weiszfeld_still_converges():
    """As when some agents' gradients have died away. Newton's method is far slower on many rows."""
    rng, point = np.random.default_rng(0), np.empty(20)
    far, cluster = rng.normal(size=(40, 20)) + 0.5, 1e-5 * rng.normal(size=(40, 20))
    pull = np.linalg.norm((far / np.linalg.norm(far, axis=1, keepdims=True)).sum(axis=0))
    for scale in np.linspace(0.9, 1.1, 41):
        rows = np.vstack([far + (scale - 1), cluster[: int(pull)]])
        assert weiszfeld(rows, point)
        np.testing.assert_allclose(point, newton.newton_median(rows, np.zeros(len(rows)))[0], rtol=0, atol=1e-8)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_long_float32_rows_with_a_bad_minority(bad):
    rows = np.random.default_rng(0).normal(size=(7, 20_000)).astype(np.float32)
    rows[5:, 17] = bad
    offsets = rows[: 7 if np.isfinite(bad) else 5] - geometric_median(rows)
    assert np.linalg.norm((offsets / np.linalg.norm(offsets, axis=1, keepdims=True)).sum(axis=0)) < 1e-8


@given(st.sampled_from(TRAPS), st.integers(0, 2**32))
def test_order_does_not_matter(trap, seed):
    rows, spread = trapped(trap, seed)
    shuffled = np.random.default_rng(seed).permutation(rows)
    np.testing.assert_allclose(geometric_median(shuffled), geometric_median(rows), rtol=1e-15, atol=1e-6 * spread)


@given(st.integers(1, 30), st.integers(1, 40), st.integers(-290, 290), st.integers(0, 2**32))
def test_follows_shifts_scaling_and_rotation(count, size, exponent, seed):
    rng = np.random.default_rng(seed)
    rows, shift, turn, scale = (
        rng.standard_cauchy((count, size)),
        rng.normal(0, 1e3, size),
        rotation(rng, size),
        10.0**exponent,
    )
    moved = geometric_median((rows @ turn + shift) * scale)
    np.testing.assert_allclose((moved / scale - shift) @ turn.T, geometric_median(rows), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matches_scipy_in_many_dimensions(dtype):
    rows = np.random.default_rng(0).normal(size=(30, 500)).astype(dtype)
    rows[:14] += 20

    def pull(z):
        return ((rows - z) / np.linalg.norm(rows - z, axis=1, keepdims=True)).sum(axis=0)

    np.testing.assert_allclose(geometric_median(rows), optimize.root(pull, np.ones(500), tol=1e-13).x, atol=1e-7)


@pytest.mark.parametrize(("far", "dtype"), [(1e12, float), (1e30, np.float32), (1e308, float), (-1.7e308, float)])
def test_49_percent_far_away(far, dtype):
    rows = np.random.default_rng(0).normal(size=(100, 20)).astype(dtype)
    rows[:49] = far
    before, point = rows.copy(), geometric_median(rows)
    honest = rows[49:] - point
    balance = (honest / np.linalg.norm(honest, axis=1, keepdims=True)).sum(axis=0) + 49 * np.sign(far) / np.sqrt(20)
    assert np.abs(balance).max() < 1e-7
    assert point.dtype == np.float64
    np.testing.assert_array_equal(rows, before)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, 2]] * 5, [1, 2]),
        ([[0, 0, 0]] * 4, [0, 0, 0]),
        ([[3, -1]], [3, -1]),
        ([[0, 0], [2, 4]], [1, 2]),
        ([[1.7e308, 0], [-1.7e308, 2]], [0, 1]),
        ([[1], [2], [4], [100]], [3]),
        ([[0, 0], [1, 2], [2, 4], [50, 100], [60, 120]], [2, 4]),
        (np.outer([0, 1, 2, 5, 7, 1e9], [0.1, 0.7, -0.3]) + 0.9, 3.5 * np.array([0.1, 0.7, -0.3]) + 0.9),
        ([[0, 0]] * 3 + [[2, 2]] * 3, [1, 1]),
        ([[0, 0], [0, 0], [1, 0], [0, 1]], [0, 0]),
        ([[0, 0], [1, 0], [0, 1], [1, 1]], [0.5, 0.5]),
        ([[0, 0], [1, 0], [0.5, 3]], [0.5, 0.5 / np.sqrt(3)]),  # Fermat's point
        ([[0, 0], [np.nan, 1], [2, 2], [np.inf, 0]], [1, 1]),
        ([[5e-324, 0]] * 2 + [[1, 1]], [5e-324, 0]),
    ],
)
def test_known_answers(rows, expected):
    np.testing.assert_allclose(geometric_median(rows), expected, rtol=1e-8)


def test_small_rows_meet_no_absolute_tolerance():
    rows = np.r_[np.random.default_rng(0).normal(0.001, 1e-6, (7, 5)), np.full((3, 5), -0.01)]
    np.testing.assert_allclose(geometric_median(rows), 0.001, atol=1e-5)


@pytest.mark.parametrize("rows", [[[np.nan, 1], [1, np.inf]], [], [[]], [1, 2], [[1, 2], [3]], [["a"]], [[1j]], None])
def test_bad_rows_are_refused(rows):
    with pytest.raises(ValueError, match=r"^rows: "):
        geometric_median(rows)


def test_knows_when_it_has_not_converged(monkeypatch):
    rows = [[0, 1e-4], [1, -1e-4], [2, 3e-4], [7, 0]]
    assert solve_median(rows).converged
    monkeypatch.setattr(newton, "_STEPS_PER_LEVEL", 0)
    assert not solve_median(rows).converged
    with pytest.raises(ArithmeticError, match="did not converge"):
        geometric_median(rows)
