"""A minority of all agents stays a minority, however many others are absent."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medianrl
from medianrl.aggregators.median import GeometricMedian
from medianrl.algorithms.defence import Defence


@given(st.integers(5, 15), st.data())
def test_a_thin_round_never_steps_against_agreeing_honest_agents(agents, data):
    tolerate, rng = (agents - 1) // 2, np.random.default_rng(data.draw(st.integers(0, 999)))
    liars = data.draw(st.integers(1, tolerate))
    honest = data.draw(st.integers(agents // 2 + 1 - liars, agents - liars))
    truth, lie = rng.normal(size=(2, 6))
    rows = np.vstack([np.tile(truth, (honest, 1)), np.tile(lie * 10.0 ** rng.integers(-3, 9), (liars, 1))])
    defence = Defence(GeometricMedian(), tolerate, 0, enrolled=agents)
    assert defence.aggregate(rows, np.arange(len(rows)), 1, {})[0].vector @ truth >= -1e-6 * truth @ truth


@pytest.mark.parametrize("liars", [3, 4])
def test_liars_who_outnumber_the_honest_reports_hold_training_back_and_no_more(liars, caplog):
    def attack(view):
        return [None] * 4 + [-10 * view.mean] * liars

    run = medianrl.train(byzantine=4 + liars, attack=attack, rounds=15, workers=1)
    assert run.evaluate(1000).mean() > 20  # an untrained policy's is 22
    assert run.metrics["stand_ins"][0] == 4
    assert caplog.text.count("absences hold training back") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "level"), [({"rounds": 40}, 475), ({"episodes": 2, "momentum": 0}, 400)], ids=str)
def test_a_silent_minority_does_not_stall_training(recipe, level):
    """With zeros for the absent in every round, the noisy recipe would stay below 100."""
    runs = [medianrl.train(byzantine=4, attack="silent", workers=1, seed=seed, **recipe) for seed in range(3)]
    assert np.median([run.evaluate().mean() for run in runs]) > level


def test_other_rules_get_no_row_for_the_absent():
    counts = []
    medianrl.train(byzantine=4, attack="silent", rounds=2, aggregator=lambda rows: counts.append(len(rows)) or rows[0])
    assert counts == [6, 6]


@pytest.mark.parametrize("aggregator", ["geometric-median", "mean"])
def test_a_minority_cannot_claim_the_target(aggregator):
    def boast(view):
        return [None] * 4 + [{"mean_return": 1e6}] * 4

    run = medianrl.train(byzantine=8, attack=boast, target_return=400, rounds=3, aggregator=aggregator)
    assert run.stopped == "rounds"


def test_the_summary_names_absences(cli):
    _, out, _ = cli("train", "--rounds", 3, "--byzantine", 5, "--attack", "silent")
    assert "no step in 3 rounds, because of absences" in out


def test_rewards_that_only_a_minority_meets_are_named(caplog):
    onward = np.eye(13)[[*range(1, 12), 12, 12]]
    lock = medianrl.TabularMDP(
        np.eye(13)[0], np.stack([np.eye(13)[[12] * 13], onward], 1), np.outer(np.arange(13) == 8, [0, 1]), 1, 9
    )
    medianrl.train(env=lock, episodes=8, rounds=12)
    assert "only a minority of the agents see their rewards vary" in caplog.text
