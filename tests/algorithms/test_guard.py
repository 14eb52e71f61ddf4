"""The guard, on made-up returns. A policy is one number: the round that made it."""

import numpy as np
import pytest

import medianrl
from medianrl.algorithms.base import ServerState
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.guard import is_holding, reviewed, rollbacks_of, version_of

SITES = np.linspace(-40, -10, 10)


def play(returns_of, rounds, seed=0, lie=None, every=1):
    """`returns_of(round, policy)` is added to each site's own level and noise. `lie(round)` is claimed by four."""
    rng, states = np.random.default_rng(seed), [ServerState(1, np.zeros(1), np.ones((2, 1)), {}, {}, {})]
    for round in range(1, rounds + 1):
        before = states[-1]
        if (round - 1) % every == 0:
            returns = SITES + rng.normal(size=10) + returns_of(round, before.params[0])
        if lie:
            returns[6:] = lie(round)
        values = {"mean_return": returns.copy(), "episodes": np.full(10, 1.0 + (round - 1) // every)}
        after = before._replace(round=round + 1, params=np.full(1, float(round)))
        states.append(reviewed(before, after, Admitted(np.arange(10), values, {}), 10, 4))
    return states


LIES = [
    None,
    lambda round: 1e300,
    lambda round: 1e6 * round,
    lambda round: -1e6 * (round % 7 > 3),
    lambda round: -round,
]


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("bad", [3, 12, 60])
def test_a_collapse_is_undone_within_three_rounds_whatever_a_minority_claims(lie, bad):
    states = play(lambda round, policy: -60 * (round >= bad and bad - 1 <= policy <= bad), bad + 12, lie=lie)
    undone = next(state for state in states if rollbacks_of(state))
    assert bad < undone.round <= bad + 3
    assert bad - 12 < undone.params[0] == version_of(undone) < bad - 1
    assert undone.pace == 0.5
    assert (rollbacks_of(states[-1]), states[-1].params[0], states[-1].pace < 0.7) == (1, bad + 12, True)


@pytest.mark.parametrize("lie", LIES)
def test_neither_noise_nor_a_minority_triggers_it(lie):
    assert sum(rollbacks_of(play(lambda *_: 0, 200, seed, lie)[-1]) for seed in range(3)) == 0


def test_returns_that_come_in_lumps_seldom_trigger_it():
    rng, levels = np.random.default_rng(0), [0, -125, -125, -125, -240, -240, -350]  # as a pendulum's do
    runs = [play(lambda *_: rng.choice(levels, 10) - SITES, 30, seed) for seed in range(40)]
    assert sum(rollbacks_of(states[-1]) for states in runs) <= 2


def test_a_slow_decline_is_caught():
    states = play(lambda round, policy: -0.3 * max(policy - 30, 0), 70)
    assert 20 < next(state for state in states if rollbacks_of(state)).params[0] < 48


def test_long_episodes_count_once():
    states = play(lambda round, policy: -60 * (policy >= 49), 70, every=5)
    assert next(state for state in states if rollbacks_of(state)).params[0] < 49


@pytest.mark.parametrize("winter", [lambda round: -50 * (round > 30), lambda round: -0.5 * min(round, 150)])
@pytest.mark.parametrize("lie", LIES[:3])
def test_winter_does_not_pin_an_old_policy(winter, lie):
    states = play(lambda round, policy: winter(round), 200, lie=lie)
    assert rollbacks_of(states[-1]) >= 1
    assert np.mean(list(map(is_holding, states))) < 0.2
    assert (states[-1].params[0], states[-1].pace) == (200, 1)


def test_weekends_become_noise():
    states = play(lambda round, policy: -12 * (round > 20 and round % 7 < 2), 300)
    assert rollbacks_of(states[100]) == rollbacks_of(states[-1]) <= 5


@pytest.mark.slow
def test_it_saves_a_warm_start_from_far_too_large_steps(tmp_path, caplog):
    options = {"init": medianrl.train(rounds=15), "step_size": 2.0, "max_kl": 0, "schedule": "constant", "rounds": 40}
    guarded, bare = medianrl.train(**options), medianrl.train(**options, guard=False)
    assert bare.metrics["return"][1:5].max() < 50 < 300 < guarded.metrics["return"][1:5].max()
    assert guarded.evaluate().mean() > 400
    assert "back to version 0, at 0.5 of the step size" in caplog.text
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.metrics["rollback"] == 1)
    np.testing.assert_array_equal(medianrl.resume(tmp_path).params, guarded.params)
