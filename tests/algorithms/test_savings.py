"""Participation, local steps and `outgoing`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import medianrl
from medianrl.envs.tabular import MDPS

SMALL = {"episodes": 4, "rounds": 6, "workers": 1}
PPO = {"algorithm": "ppo", "segment": 16, "epochs": 2, "hidden": (8,), "rounds": 6, "workers": 1}


def seen_rows(**options):
    seen = []
    medianrl.train(aggregator=lambda rows: seen.append(rows) or np.zeros(rows.shape[1]), **SMALL | options)
    return np.array(seen)


def test_a_round_asks_its_share_and_blames_nobody():
    run = medianrl.train(agents=30, participation=1 / 3, **SMALL | {"rounds": 30, "horizon": 5})
    asked = run.agents.dropped != "not asked"
    assert set(asked.sum(axis=1)) == set(run.metrics["reports"]) == {10}
    assert asked.any(axis=0).all()
    assert (run.options.quorum, run.dropped, run.agents.suspects()) == (6, {}, {})
    assert (run.metrics["steps"][-1], run.metrics["episodes"][-1]) == (30 * 10 * 4 * 5, 40)


def test_a_named_rule_gets_the_sample_alone():
    assert seen_rows(agents=12, participation=0.25).shape[:2] == (6, 3)


def test_a_sample_of_mostly_liars_does_no_harm():
    def huge(view):
        return [{"gradient": np.full(view.own.shape[1], 1e9), "observation_variance": np.full(4, 1e20)}] * len(view.own)

    options = SMALL | {"agents": 15, "byzantine": 6, "participation": 0.2, "attack": huge, "rounds": 40, "audit": False}
    run = medianrl.train(**options, optimizer="sgd", step_size=1e-3)
    assert ((run.agents.dropped[:, 9:] == "").sum(axis=1) >= 2).sum() > 5
    assert (abs(run.params).max() < 10, run.policy.scaling.max() < 10) == (True, True)
    assert abs(medianrl.train(**options, optimizer="sgd", step_size=1e-3, stand_ins=False).params).max() > 1e4


def test_a_missed_round_does_not_frame_an_agent():
    """Once CartPole is solved, gradients are zero, and only the agents' momentum is left in their reports."""
    assert medianrl.train(agents=30, participation=1 / 3, seed=101, episodes=16, horizon=100).agents.suspects() == {}


@pytest.mark.parametrize("algorithm", ["ppo", "gm-fedreinforce"])
def test_a_budget_is_spent_when_few_take_part(algorithm):
    options = {"hidden": (), "horizon": 5} | ({"epochs": 1} if algorithm == "ppo" else {})
    run = medianrl.train(algorithm=algorithm, agents=6, participation=1 / 3, steps_per_agent=100, **options)
    assert run.metrics["steps"][-1] == pytest.approx(600, abs=70)


def test_local_steps_with_sgd_are_steps_of_gradient_ascent():
    options = {"env": "two-state", "estimator": "gpomdp", "momentum": 0, "optimizer": "sgd", "step_size": 0.5}
    run = medianrl.train(**options, agents=1, rounds=1, episodes=50_000, local_steps=4)
    mdp, params = MDPS["two-state"](), np.zeros(4)
    for _ in range(4):
        params += 0.5 * mdp.exact_gradient(params)
    assert abs(params - 2 * mdp.exact_gradient(0 * params)).max() > 0.03
    assert_allclose(run.params, params, atol=0.01)
    assert run.metrics["episodes"].tolist() == [200_000]


def test_local_steps_save_messages_under_ppo():
    sent = [medianrl.train(**PPO, local_steps=steps, evaluate_every=9).metrics["bytes_sent"] for steps in (1, 4)]
    assert np.diff(sent[0])[-1] == 4 * np.diff(sent[1])[-1]


def test_top_k_keeps_the_largest_and_loses_nothing_in_the_end():
    whole, first = seen_rows(), seen_rows(outgoing="top-k(share=0.02, feedback=false)")[0]
    assert_array_equal(first != 0, abs(whole[0]) >= np.sort(abs(whole[0]))[:, [-8]])
    assert_allclose(first[first != 0], whole[0][first != 0], rtol=1e-6)
    options = {"rounds": 60, "scale_observations": False}
    whole, sent = (seen_rows(**options, outgoing=each).sum(axis=0) for each in (None, "top-k(share=0.02)"))
    assert abs(whole - sent).sum() < 0.05 * abs(whole).sum()


def test_signs_and_the_bytes_that_they_take():
    whole = seen_rows()[0]
    assert_allclose(seen_rows(outgoing="sign")[0], np.sign(whole) * abs(whole).mean(axis=1, keepdims=True))
    sent = [medianrl.train(**SMALL, evaluate_every=9, outgoing=each).metrics for each in (None, "top-k", "sign")]
    plain, sparse, signs = (each["bytes_sent"][-1] for each in sent)
    assert (plain, sparse < plain / 10, signs < plain / 20) == (6 * 10 * 8 * (386 + 9), True, True)


def noisy(gradient, sender, state):
    assert state.get("calls", 0) <= 4 * sender.round
    return gradient + 0.01 * sender.rng.normal(size=len(gradient)), {"calls": state.get("calls", 0) + 1}


@pytest.mark.parametrize("base", [SMALL, PPO, PPO | {"env": "gymnasium:Pendulum-v1", "horizon": 20}])
def test_a_resumed_run_has_the_same_bits(tmp_path, base):
    options = base | {"participation": 0.5, "local_steps": 2, "outgoing": noisy, "byzantine": 2, "schedule": "constant"}
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.round == 4)
    resumed, whole = medianrl.resume(tmp_path, outgoing=noisy, workers=1), medianrl.train(**options)
    assert whole.metrics["step_size"][-1]
    assert resumed.params.tobytes() == whole.params.tobytes()
    assert_array_equal(resumed.metrics["bytes_sent"], whole.metrics["bytes_sent"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"participation": 0.3, "quorum": 4}, "quorum: 4 is more than the 3 agents of a round"),
        ({"participation": 0.2, "aggregator": "krum"}, "cannot run on 2 agents of a round"),
        ({"local_steps": 2, "algorithm": "byzpg"}, "local_steps: is an option of"),
        ({"outgoing": "topk"}, "did you mean 'top-k'"),
        ({"outgoing": lambda gradient: gradient[1:]}, "must return 386 real numbers"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(medianrl.InputError, match=message):
        medianrl.train(**SMALL | options)


@pytest.mark.parametrize("options", [{}, {"aggregator": "coordinate-median"}, {"algorithm": "byzpg"}])
def test_only_half_of_all_agents_can_claim_the_target(options):
    def boasting(view):
        return [{"gradient": row, "mean_return": 1000.0} for row in view.own]

    options = options | {"participation": 0.3, "attack": boasting, "target_return": 900, "episodes": 2, "rounds": 40}
    assert medianrl.train(**options, byzantine=3, workers=1).stopped == "rounds"
    assert medianrl.train(**options, byzantine=8, workers=1).stopped == "target"


def test_a_low_quorum_still_recalls():
    run = medianrl.train(participation=0.4, quorum=2, episodes=2, rounds=20, workers=1)
    assert run.metrics["recalled"][-1] == 6
