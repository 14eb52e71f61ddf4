"""Each built-in attack against its definition, on hand-built views."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.stats import kstest

import medianrl
from medianrl.attacks.adversary import ATTACKS, find_attack, on_reports
from medianrl.attacks.attack import View

FINITE = [
    name for name in ATTACKS if name not in ("non-finite", "silent", "backdoor", "boundary-split")
]  # those need a policy


def mean(rows):
    return rows.mean(axis=0)


def clipped_mean(rows):
    """Drops the rows far from the centre, so that the best attack lies on the edge of a cliff."""
    lengths = norm(rows - np.median(rows, axis=0), axis=1)
    return rows[lengths <= 3 * np.median(lengths)].mean(axis=0)


def forgetful_mean(rows):
    """Fades out the rows far from the centre, so that the best attack lies on a smooth peak."""
    lengths = norm(rows - np.median(rows, axis=0), axis=1)
    return np.average(rows, axis=0, weights=1 / (1 + (lengths / (2 * np.median(lengths))) ** 4))


RULES = [mean, medianrl.geometric_median, clipped_mean, forgetful_mean]


def view_of(honest, own, rule=medianrl.geometric_median, senders=None, round=1, poisoned=None):
    honest, own = np.array(honest, float), np.array(own, float)
    size = own.shape[1]
    senders = np.arange(len(honest) + len(own)) if senders is None else np.array(senders)
    model = SimpleNamespace(output_bias=range(max(size - 2, 0), size), size=size)
    policy, poisoned = SimpleNamespace(model=model), poisoned or (lambda **_: own)
    rules = [lambda rows, _: rule(rows)] * 2
    return View(honest, own, np.zeros(size), round, senders, policy, None, poisoned, *rules, (0, "attack"))


def sample(seed, honest=7, size=6, signal=1.0):
    rng = np.random.default_rng(seed)
    rows = signal * rng.normal(size=size) + rng.uniform(0.3, 2, size) * rng.normal(size=(honest + 3, size))
    return rows[:honest], rows[honest:]


def send(attack, *arguments, **keywords):
    return on_reports(find_attack(attack))(view_of(*arguments, **keywords), {})[0]


def shared_row(attack, honest, own, *arguments):
    rows = send(attack, honest, own, *arguments)
    assert_array_equal(rows, [rows[0]] * len(own))
    return rows[0]


def outcome(rule, honest, row):
    return rule(np.vstack([honest, row, row, row]))


def spread_of(honest):
    return np.sqrt(np.mean([norm(row - mean(honest)) ** 2 for row in honest]))


def cosine(first, second):
    return first @ second / norm(first) / norm(second)


samples = st.builds(sample, st.integers(0, 2**32), st.integers(2, 12), st.integers(1, 20))


@given(samples, st.floats(-10, 10))
def test_a_given_kappa(rows, kappa):
    honest, own = rows
    assert_allclose(shared_row(f"ipm(kappa={kappa})", honest, own), -kappa * mean(honest))
    assert_allclose(shared_row(f"alie(kappa={kappa})", honest, own), mean(honest) - kappa * honest.std(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("attack", ["ipm", "adaptive", "alie", "steer", "steer(action=1)"])
def test_a_search_does_the_harm_of_a_dense_scan(attack, rule, seed):
    honest, own = sample(seed)
    centre, steps = mean(honest), np.geomspace(0.01, 1000, 300) * spread_of(honest)
    harmful = {"steer": np.eye(6)[4], "steer(action=1)": np.eye(6)[5]}.get(attack, -centre)
    line, steps = (honest.std(axis=0), np.r_[steps, -steps]) if attack == "alie" else (harmful, steps)

    def harm(row):
        return outcome(rule, honest, row) @ harmful

    row = shared_row(attack, honest, own, rule)
    assert abs(cosine(row - centre, line)) == pytest.approx(1)
    assert attack == "alie" or (row - centre) @ line > 0
    scan = [harm(centre + step * line / norm(line)) for step in steps]
    assert harm(row) >= max(scan) - 0.01 * np.ptp(scan)


def tried_by(attack, honest, own):
    tried = []
    send(attack, honest, own, lambda rows: tried.append(rows[-1]) or mean(rows))
    return np.array(tried)


def test_a_search_spans_five_decades_in_few_calls():
    honest, own = sample(0, signal=0.1)
    steps = norm(tried_by("adaptive", honest, own) - mean(honest), axis=1) / spread_of(honest)
    assert_allclose(steps[:26], np.geomspace(0.01, 1000, 26))
    assert len(steps) == 36


@pytest.mark.parametrize("signal", [1e2, 1e5, 1e20])
def test_a_search_passes_zero_however_closely_the_honest_agree(signal):
    honest, own = sample(0, signal=signal)
    kappas = -tried_by("ipm", honest, own)[:, 0] / mean(honest)[0]
    assert kappas.min() == pytest.approx(-1, abs=1e-3)
    assert kappas.max() == pytest.approx(999)
    assert np.abs(kappas).min() < 0.25
    assert len(kappas) <= 66


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rule", RULES)
def test_normalized_turns_the_aggregate_as_far_as_two_dense_scans(rule, seed):
    honest, own = sample(seed)
    clean, signs = rule(np.vstack([honest, own])), np.sign(mean(honest))
    steps = np.geomspace(0.01, 1000, 300) * spread_of(honest)

    def angle(row):
        return np.arccos(np.clip(cosine(outcome(rule, honest, row), clean), -1, 1))

    turned = max((clean - step * signs / norm(signs) for step in steps), key=angle)
    widest = max(angle(row) for row in [turned, *np.outer(steps, turned / norm(turned))])
    row = shared_row("normalized", honest, own, rule)
    weights = np.linalg.lstsq(np.c_[clean, -signs], row)[0]
    assert_allclose(np.c_[clean, -signs] @ weights, row)
    assert (weights > 0).all()
    assert angle(row) >= 0.98 * widest


@pytest.mark.parametrize(("attack", "combine"), [("min-max", np.max), ("min-sum", np.sum)])
@given(rows=samples | st.builds(sample, st.integers(0, 99), st.just(150)))
def test_min_max_and_min_sum_go_as_far_as_their_bound_allows(attack, combine, rows):
    honest, own = rows
    centre, bound = mean(honest), combine(cdist(honest, honest, "sqeuclidean"), axis=1).max()

    def row(kappa):
        return centre - kappa * centre / norm(centre)

    kappa = brentq(lambda kappa: combine(cdist([row(kappa)], honest, "sqeuclidean")) - bound, 0, 1000)
    assert_allclose(shared_row(attack, honest, own), row(kappa), atol=1e-9)


@pytest.mark.parametrize(("attack", "factor"), [("trim", 2), ("trim(factor=5)", 5)])
def test_trim_draws_uniformly_from_past_the_extreme(attack, factor):
    honest = [[1, -1, -4, -8], [3, 5, -2, 2]]
    ranges = [(1 / factor, 1), (-factor, -1), (-2, -2 / factor), (2, 2 * factor)]
    rows = send(attack, honest, np.zeros((500, 4)))
    for column, (low, high) in zip(rows.T, ranges, strict=True):
        assert low <= column.min() <= column.max() <= high
        assert kstest(column, "uniform", (low, high - low)).pvalue > 0.001
    assert np.abs(np.corrcoef(rows.T) - np.eye(4)).max() < 0.2


@given(st.builds(sample, st.integers(0, 2**32), st.integers(3, 12), st.integers(2, 20)))
def test_mimic_copies_the_report_farthest_along_the_principal_axis(rows):
    honest, own = rows
    axis = np.linalg.eigh(np.cov(honest.T)).eigenvectors[:, -1]
    assert_array_equal(shared_row("mimic", honest, own), honest[np.abs((honest - mean(honest)) @ axis).argmax()])


def test_mimic_keeps_to_one_agent():
    attack, state = on_reports(find_attack("mimic")), {}
    for honest, senders, copied in [
        ([0, 9, 1], [0, 2, 3, 1], 9),  # agent 2 stands out
        ([9, 0, 1], [0, 1, 2, 3], 1),  # it no longer does
        ([9, 0, 1], [0, 1, 3, 2], 5),  # it is drawn as the attacker
        ([0, 1, 8], [0, 1, 4, 3], 8),  # it is absent
        ([9, 0, 1], [0, 1, 2, 3], 1),
    ]:
        rows, state = attack(view_of(np.c_[honest], [[5]], senders=senders), state)
        assert rows.tolist() == [[copied]]
    assert send("mimic(agent=0)", [[0], [9], [1]], [[5]]).tolist() == [[0]]


@given(samples)
def test_avg_zero(rows):
    honest, own = rows
    assert_allclose(outcome(mean, honest, shared_row("avg-zero", honest, own)), 0, atol=1e-14)


@pytest.mark.parametrize("attack", FINITE)
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("honest", [[], [0.3], [0.1] * 7, [0] * 7, [-1, 1], [1, 2, 4]], ids=str)
def test_degenerate_honest_rows(attack, size, honest):
    for own in (np.zeros((3, size)), np.full((1, size), 0.1)):
        rows = send(attack, np.outer(honest, np.ones(size)), own)
        assert rows.shape == own.shape
        assert np.isfinite(rows).all()


@pytest.mark.parametrize("attack", FINITE)
def test_gradients_of_a_diverged_policy(attack):
    honest, own = sample(0)
    broken = np.outer([np.nan, np.inf, -np.inf], np.ones(6))
    assert_array_equal(send(attack, np.r_[broken, honest], own), send(attack, honest, own))
    assert send(attack, broken, broken).shape == own.shape


@pytest.mark.parametrize("attack", ["ipm", "adaptive", "normalized"])
@pytest.mark.parametrize("count", [0, 1, 7])
def test_searches_reverse_the_mean_of_identical_rows(attack, count):
    honest, own = np.full((count, 4), 0.1), np.full((3, 4), 0.1)
    assert (outcome(mean, honest, shared_row(attack, honest, own, mean)) < 0).all()


@pytest.mark.parametrize("attack", FINITE)
@pytest.mark.parametrize("scale", [1, 2.0**-300, 2.0**300])
def test_repeatable_free_of_scale_and_harmless_to_the_view(attack, scale):
    honest, own = sample(0)
    view = view_of(scale * honest, scale * own, forgetful_mean)
    assert_array_equal(on_reports(find_attack(attack))(view, {})[0], scale * send(attack, honest, own, forgetful_mean))
    assert_array_equal(np.r_[view.honest, view.own], scale * np.r_[honest, own])


def test_the_outcome_orders_rows_by_sender_and_outlives_the_next():
    view = view_of([[1], [3]], [[0], [0], [0]], np.ravel, senders=[1, 3, 4, 0, 2])
    first, second = view.outcome([[14], [10], [12]]), view.outcome([7])
    assert (first.tolist(), second.tolist()) == ([10, 1, 12, 3, 14], [7, 1, 7, 3, 7])


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("steer(action=2)", "attack steer: action: must be less than 2"),
        ("mimic(agent=10)", "attack mimic: agent: must be less than 10"),
        ("trim(factor=0.5)", "attack trim: factor: must be greater than or equal to 1"),
        ("alie(kappa=inf)", "attack alie: kappa: must be a finite number"),
        ("ipm(kappa=true)", "attack ipm: kappa: must be a number"),
    ],
)
def test_bad_parameters(attack, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(attack=attack, byzantine=3)


@pytest.mark.parametrize("attack", FINITE)
def test_the_server_admits_the_rows(attack):
    run = medianrl.train(rounds=2, episodes=4, byzantine=3, attackers="redrawn", attack=attack, workers=1)
    assert not run.dropped


def test_camouflage_shifts_the_attackers_mean_and_keeps_their_lengths():
    honest, own = sample(0, size=2000, signal=0.2)
    rows, spread = send("camouflage", honest, own), np.sqrt(honest.var(axis=0).sum())
    assert_allclose(norm(rows, axis=1), norm(own, axis=1), rtol=0.03)
    shift = rows.mean(axis=0) - mean(honest)
    assert shift @ mean(honest) / norm(mean(honest)) == pytest.approx(-spread / np.sqrt(3), rel=0.01)


def test_attacks_that_keep_time():
    honest, own = sample(0)
    for round in range(1, 8):
        assert np.array_equal(send("betray(trust=2, strike=1)", honest, own, round=round), own) == (round % 3 > 0)
        assert (send("take-turns", honest, own, round=round) != own).any(axis=1).tolist() == [*np.eye(3)[round % 3]]
    attack, state, pushes = on_reports(find_attack("drift(size=2, rounds=2)")), {}, []
    for round in (1, 2, 3):
        rows, state = attack(view_of(honest, own, round=round), state)
        pushes.append(np.sign(rows - own).tolist())
        assert_allclose(abs(rows - own), np.tile(2 * honest.std(axis=0), (3, 1)))
    assert pushes[0] == pushes[1] != pushes[2]


def test_nudge_and_frame():
    honest, own = sample(0)
    assert_allclose(send("nudge", honest, own) - own, np.tile(np.eye(6)[4] * honest.std(axis=0), (3, 1)), atol=1e-12)
    honest, own = sample(0, size=500)
    copy, *others = send("frame", honest, own)
    assert_array_equal(copy, honest[0])
    assert all(np.corrcoef(row - mean(honest), copy - mean(honest))[0, 1] < -0.5 for row in others)


def test_a_search_in_the_span_finds_the_same_aggregates():
    honest, own = sample(0, size=3000)
    view = view_of(honest, own)
    view._ignores_axes = True
    for t in (0.0, 5.0, 1e4):
        outcome, aim = view.along(view.mean, own[0], own[1])
        assert len(aim) < 20
        assert outcome(t) @ aim == pytest.approx(view.outcome(view.mean + t * own[0]) @ own[1], rel=1e-6)


def test_the_manual_lists_every_attack():
    manual = (Path(__file__).parents[2] / "docs/reference/attacks.md").read_text(encoding="utf-8")
    assert [name for name in ATTACKS if f"| `{name}" not in manual] == []
