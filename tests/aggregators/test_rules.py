from itertools import combinations

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import medianrl
from medianrl.aggregators.geometry import distances, pairwise_distances
from medianrl.aggregators.rule import Context
from medianrl.aggregators.rules import RULES, STEPS, build_rule
from medianrl.algorithms.defence import Defence
from medianrl.core.errors import InputError, NotApplicable

LARGEST = np.finfo(float).max
# The filter must be told the rows' scale, and FLTrust needs an environment.
ROBUST = [name for name in RULES if name not in ("mean", "fedpg-filter", "fltrust")]
# A rule, then the steps before it.
DEFENCES = [*ROBUST, *(f"{rule} {step}" for rule in ("geometric-median", "multi-krum") for step in STEPS)]
DEFENCES += ["trimmed-mean adaptive-clipping bucketing nearest-neighbour-mixing"]


def build(text):
    name, *before = text.split()
    return build_rule(name, before)


def run(rule, rows, liars=10**6, state=None, round=1):
    """As the server calls it. No argument may change."""
    rule = build(rule) if isinstance(rule, str) else rule
    given, state = np.array(rows, float), state or {}
    kept = {name: array.copy() for name, array in state.items()}
    result, _ = Defence(rule, liars, 0).aggregate(given, np.arange(len(given)), round, state)
    assert_array_equal(given, rows)
    np.testing.assert_equal(state, kept)
    assert not np.shares_memory(result.vector, given)
    return result


def samples(rule):
    """Rows of uneven length, at every small size and count of liars that the rule allows."""
    rng = np.random.default_rng(0)
    for count in range(1, 13):
        for liars in range(rule.most_liars(count) + 1):
            for size in (1, 3, 40):
                yield rng.normal(size=(count, size)) * rng.lognormal(size=(count, 1)) + 1, liars


def around_median(rows, keep):
    return [np.mean(sorted(values, key=lambda x: abs(x - np.median(values)))[:keep]) for values in rows.T]


def krum_order(rows, liars):
    squares = np.sort(cdist(rows, rows, "sqeuclidean"))[:, 1:]
    return squares[:, : max(len(rows) - liars - 2, 1)].sum(axis=1).argsort(kind="stable")


def bulyan(rows, liars):
    left, picked = list(rows), []
    while len(left) > 2 * liars:
        picked.append(left.pop(krum_order(np.array(left), liars)[0]))
    return around_median(np.array(picked), len(rows) - 4 * liars)


def centred_clipping(rows, centre, radius=None, iterations=3):
    for _ in range(iterations):
        lengths = norm(rows - centre, axis=1)
        bound = radius or np.quantile(lengths, 0.5, method="lower")
        moves = [(x - centre) * (bound / r if r > bound else 1) for x, r in zip(rows, lengths, strict=True)]
        centre = centre + np.mean(moves, axis=0)
    return centre


def spectral_filter(rows, liars):
    weights, seen = np.ones(len(rows)), []
    while weights.sum() >= len(rows) - 2 * liars:
        mean = np.average(rows, axis=0, weights=weights)
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(rows.T, aweights=weights, ddof=0)))
        seen.append((values[-1], mean))
        scores = ((rows - mean) @ vectors[:, -1]) ** 2 * (weights > 0)
        if not scores.any():
            break
        weights = weights * (1 - scores / scores.max())
    return min(seen, key=lambda pair: pair[0])[1]


DEFINITIONS = {
    "mean": lambda rows, f: rows.mean(axis=0),
    "coordinate-median": lambda rows, f: np.median(rows, axis=0),
    "trimmed-mean": lambda rows, f: [np.mean(sorted(values)[f : len(rows) - f]) for values in rows.T],
    "mean-around-median": lambda rows, f: around_median(rows, len(rows) - f),
    "krum": lambda rows, f: rows[krum_order(rows, f)[0]],
    "multi-krum": lambda rows, f: rows[krum_order(rows, f)[: len(rows) - f]].mean(axis=0),
    "multi-krum(keep=4)": lambda rows, f: rows[krum_order(rows, f)[: min(4, len(rows) - f)]].mean(axis=0),
    "bulyan": bulyan,
    "centred-clipping": lambda rows, f: centred_clipping(rows, np.median(rows, axis=0)),
    "centred-clipping(radius=2,iterations=1)": lambda rows, f: centred_clipping(rows, 0, 2, 1),
    "spectral-filter": spectral_filter,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_rules_match_their_definitions(name):
    rule = build(name)
    for rows, liars in samples(rule):
        assert_allclose(run(rule, rows, liars).vector, DEFINITIONS[name](rows, liars), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", ["trimmed-mean", "mean-around-median", "multi-krum", "bulyan"])
def test_wide_rows_match_too(name):
    rows = np.random.default_rng(0).normal(size=(11, 1101))
    assert_allclose(run(name, np.asfortranarray(rows), 2).vector, DEFINITIONS[name](rows, 2), atol=1e-12)


def test_minimum_diameter_averages_a_set_of_least_diameter():
    rule = build("minimum-diameter")
    for rows, liars in samples(rule):
        lengths, result = cdist(rows, rows), run(rule, rows, liars)
        diameters = {
            kept: lengths[np.ix_(kept, kept)].max() for kept in combinations(range(len(rows)), len(rows) - liars)
        }
        kept = np.flatnonzero(result.weights)
        assert diameters[tuple(kept)] == min(diameters.values())
        assert_allclose(result.vector, rows[kept].mean(axis=0))


def test_centred_clipping_starts_from_its_last_result():
    first, second = np.random.default_rng(0).normal(size=(2, 9, 5))
    before = run("centred-clipping", first)
    centre = before.vector.copy()
    before.vector[:] = 0
    after = run("centred-clipping", second, state=before.state)
    assert_allclose(after.vector, centred_clipping(second, centre))
    assert_allclose(after.vector, after.weights @ second + (1 - after.weights.sum()) * centre)


def test_the_spectral_filter_finds_a_shift_that_lengths_hide():
    rows = np.random.default_rng(0).normal(size=(200, 50))
    rows[:40] = 0.1 * rows[:40] + np.eye(50)[0] * np.sqrt(50)
    assert abs(run("spectral-filter", rows, 40).vector[0]) < 0.3 < 1 < run("multi-krum", rows, 40).vector[0]


def test_the_geometric_median_weighs_by_inverse_distance():
    rows = np.random.default_rng(0).normal(size=(9, 5))
    result = run("geometric-median", rows)
    inverse = 1 / norm(rows - result.vector, axis=1)
    assert_allclose(result.weights, inverse / inverse.sum())
    assert_array_equal(run("geometric-median", [[1, 1], [5, 0], [1, 1]]).weights, [0.5, 0, 0.5])


def seen_after(before, rows, liars, round=1):
    """The rows and context that a user's rule gets."""
    seen = []

    def rule(rows, context, state):
        seen.extend([rows, context])
        return rows[0], None, state

    assert run(build_rule(rule, before), rows, liars, round=round).weights is None
    return seen


def test_mixing_and_clipping_match_their_definitions():
    for rows, liars in samples(build("trimmed-mean")):
        count = len(rows)
        mixed = [np.mean(sorted(rows, key=lambda x: norm(x - row))[: count - liars], axis=0) for row in rows]
        bound = sorted(norm(rows, axis=1), reverse=True)[int(2 * liars * (count - liars) / count)]
        clipped = [row * min(1, bound / norm(row)) for row in rows]
        for step, expected in {"nearest-neighbour-mixing": mixed, "adaptive-clipping": clipped}.items():
            reworked, context = seen_after([step], rows, liars)
            assert_allclose(reworked, expected, atol=1e-12)
            assert (context.tolerate, list(context.agents)) == (liars, list(range(count)))


def test_buckets_are_a_partition_drawn_each_round():
    means, context = seen_after(["bucketing(size=3)"], np.eye(14), 5)
    members = means > 0
    assert_array_equal(members.sum(axis=0), 1)
    assert_array_equal(members.sum(axis=1), [3, 3, 3, 3, 2])
    assert_allclose(means, members / members.sum(axis=1, keepdims=True))
    assert (context.tolerate, list(context.agents)) == (2, [-1] * 5)
    assert_array_equal(seen_after(["bucketing(size=3)"], np.eye(14), 5)[0], means)
    assert (seen_after(["bucketing(size=3)"], np.eye(14), 5, round=2)[0] != means).any()


def test_steps_run_in_order():
    rows = np.random.default_rng(0).normal(size=(10, 3))
    clipped, _ = seen_after(["adaptive-clipping"], rows, 2)
    assert_array_equal(
        seen_after(["adaptive-clipping", "bucketing"], rows, 2)[0], seen_after(["bucketing"], clipped, 2)[0]
    )


def test_a_users_rule_keeps_its_state_log_and_weights_behind_steps():
    def rule(rows, context, state):
        context.log("rows", len(rows))
        return rows[0], np.eye(len(rows))[0] * 7, {"calls": state.get("calls", 0) + 1}

    rows, context = np.random.default_rng(0).normal(size=(10, 3)), Context(np.arange(10), 1, 2)
    result = build_rule(rule, list(STEPS))(rows, context, {"calls": np.array(4)})
    assert (result.state, context.figures) == ({"calls": 5}, {"rows": 5})
    assert_allclose(result.weights @ rows, 7 * result.vector)


@pytest.mark.parametrize("before", ["", *STEPS, " ".join(STEPS)])
@pytest.mark.parametrize("name", ["mean", "krum", "multi-krum", "minimum-diameter", "spectral-filter"])
def test_weights_rebuild_the_vector_from_the_original_rows(name, before):
    rows = np.random.default_rng(0).normal(size=(13, 6))
    result = run(f"{name} {before}", rows, 2)
    assert_allclose(result.weights @ rows, result.vector)
    assert result.weights.min() >= 0
    assert "clipping" in before or result.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("trimmed-mean", [0, 0, 1, 3, 4, 10]),
        ("krum", [-1, -1, 0, 2, 3, 9]),
        ("bulyan nearest-neighbour-mixing", [-1, -1, 0, 1, 1, 4]),
        ("geometric-median bucketing", [0, 0, 0, 1, 2, 5]),
        ("krum bucketing(size=3)", [-1, -1, -1, 0, 0, 2]),
        ("geometric-median bucketing bucketing", [0, 0, 0, 0, 1, 2]),
        ("mean adaptive-clipping", [0] * 6),
    ],
)
def test_most_liars(name, most):
    assert [build(name).most_liars(rows) for rows in (1, 2, 3, 7, 10, 21)] == most


@pytest.mark.parametrize("far", [1e12, 1e30, 1e308, -LARGEST])
@pytest.mark.parametrize("name", DEFENCES)
def test_far_outliers_leave_the_result_with_the_honest_rows(name, far):
    rule, rng = build(name), np.random.default_rng(0)
    for count in (3, 7, 25 if name == "minimum-diameter" else 100):
        liars = rule.most_liars(count)
        if liars < 0:
            continue
        for pattern in (1, rng.uniform(-1, 1, (liars, 20)), 0.1 ** np.arange(liars)[:, None] ** 0.1):
            rows = 1000 + rng.normal(size=(count, 20))
            rows[:liars] = far * pattern
            result = run(rule, rng.permutation(rows))
            assert np.abs(result.vector - 1000).max() < 10
            assert result.weights is None or 0 < result.weights.sum() < 1 + 1e-12


@pytest.mark.parametrize("name", [name for name in DEFENCES if build(name).most_liars(7) >= 2])
def test_two_liars_among_the_seven_of_ten_who_report(name):
    rule, state, rng = build(name), {}, np.random.default_rng(0)
    for lie in [-10, 1e6, 0, -1e308] * 3:
        rows = 1 + 0.01 * rng.normal(size=(7, 5))
        rows[:2] = lie
        vector, _, state, _ = run(rule, rows, rule.most_liars(10), state)
        assert_allclose(vector, 1, atol=0.05)


@pytest.mark.parametrize("name", ["mean", "fedpg-filter(sigma=1e100)", *DEFENCES])
def test_identical_rows_are_their_own_aggregate(name):
    rule = build(name)
    for count in (1, 2, 3, 7, 11):
        if rule.most_liars(count) >= 0:
            for row in ([0, 0], [3, -0.1], [LARGEST, -LARGEST], [1e-300, 0]):
                assert_allclose(run(rule, [row] * count).vector, row, rtol=1e-14)


@pytest.mark.parametrize("name", [name for name in ["mean", *ROBUST] if build(name).most_liars(2) == 0])
def test_two_rows_give_their_midpoint(name):
    assert_allclose(run(name, [[0, 0], [2, 4]]).vector, [1, 2])
    assert_allclose(run(name, [[1.7e308, 0], [-1.7e308, 2]]).vector, [0, 1])


@pytest.mark.parametrize("name", DEFENCES)
def test_no_scale_is_special(name):
    rows = np.random.default_rng(0).normal(size=(11, 6))
    vector = run(name, rows).vector
    for scale in 2.0 ** np.array([-900, -520, -20, 520, 1021]):
        assert_allclose(run(name, rows * scale).vector / scale, vector, atol=1e-7)
    if "adaptive-clipping" not in name:
        assert_allclose(run(name, rows + 1e9).vector - 1e9, vector, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFENCES)
def test_ties_and_mixed_magnitudes_give_finite_results(name):
    rule, rng = build(name), np.random.default_rng(0)
    for _ in range(100):
        count, state = rng.integers(5, 14), {}
        for values in ([-1, 0, 1], [0, 5e-324, -1e-200, 1, 1e200, LARGEST, -LARGEST]):
            vector, weights, state, _ = run(rule, rng.choice(values, (count, 2)), rng.integers(7), state)
            assert np.isfinite(vector).all()
            assert weights is None or np.isfinite(weights).all()


@pytest.mark.parametrize("scale", [2.0**-900, 1, 2.0**900])
def test_distances_keep_their_digits_under_an_offset(scale):
    rows = 1e12 + np.random.default_rng(0).normal(size=(7, 2100))
    rows[5] = rows[1]
    assert_allclose(pairwise_distances(rows * scale) / scale, cdist(rows, rows), rtol=1e-13)
    assert_allclose(distances(rows * scale, rows[1] * scale) / scale, cdist(rows, rows)[1], rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "fits", "too_big"),
    [
        ("minimum-diameter", (42, 42), (43, 43)),
        ("minimum-diameter", (1000, 20), (1001, 1)),
        ("minimum-diameter bucketing", (84, 84), (85, 21)),
        ("krum", (5000, 1), (5001, 1)),
        ("multi-krum bucketing", (10_000, 1), (10_001, 1)),
        ("bulyan", (1000, 1), (1001, 1)),
        ("spectral-filter", (300, 1), (301, 1)),
        ("mean nearest-neighbour-mixing", (5000, 0), (5001, 0)),
    ],
)
def test_sizes_past_the_limit_are_refused(name, fits, too_big):
    build(name).check_size(*fits)
    with pytest.raises(NotApplicable, match="at most"):
        build(name).check_size(*too_big)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mean bucket", "pre_aggregation: unknown name 'bucket'; did you mean 'bucketing'"),
        ("mean bucketing(size=0)", "pre_aggregation bucketing: size: must be greater"),
        ("mean mixing", "pre_aggregation: unknown name 'mixing'"),
        ("centred-clipping(radius=0)", "radius: must be greater"),
        ("multi-krum(kep=2)", "did you mean 'keep'"),
    ],
)
def test_bad_names_and_parameters_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        build(name)


def test_a_composed_rule_trains_under_attack():
    options = {"aggregator": "trimmed-mean", "pre_aggregation": ["adaptive-clipping", "nearest-neighbour-mixing"]}
    run = medianrl.train(rounds=40, byzantine=3, attack="sign-flip", **options)
    assert run.metrics["return"][-1] > 300


@pytest.mark.parametrize("count", [*range(13, 36), 100, 255, 256, 257])
def test_columns_are_sorted_at_any_size(count):
    rows = np.random.default_rng(count).normal(size=(count, 300))
    assert_allclose(run("coordinate-median", rows).vector, np.median(rows, axis=0))
    assert_allclose(run("trimmed-mean", rows, 3).vector, np.sort(rows, axis=0)[3:-3].mean(axis=0))
