"""Res-NHARPG and DecByzPG."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import medianrl
from medianrl.core.messages import Request
from medianrl.options.schema import Options
from medianrl.training.plan import make_plan

PEERS = {"algorithm": "decbyzpg", "agents": 9, "episodes": 6, "rounds": 6, "horizon": 40, "workers": 1}


def test_the_hessian_aided_term_estimates_the_exact_change_of_gradient():
    earlier, now = np.array([0.3, -0.2, 0.1, 0.4]), np.array([0.0, 0.3, -0.6, 0.9])
    with make_plan(Options(env="two-state", algorithm="res-nharpg", estimator="gpomdp", gamma=0.9)) as plan:
        requests = (
            Request(round, now, plan.policy.scaling, range(300), {}, extras={"last_move": now - earlier})
            for round in range(1500)
        )
        changes = [
            plan.learner.change(each, np.arange(1), plan.server_player.sampler).gradients[0] for each in requests
        ]
        exact = plan.task.mdp.exact_gradient(now) - plan.task.mdp.exact_gradient(earlier)
    error = np.std(changes, axis=0).max() / len(changes) ** 0.5
    assert abs(exact).max() > 15 * error
    assert_allclose(np.mean(changes, axis=0), exact, atol=3 * error)


def test_the_papers_steps_are_of_a_falling_length():
    seen = [np.zeros(4)]
    options = {"env": "two-state", "algorithm": "res-nharpg", "eta": 0, "optimizer": "normalized", "step_size": 0.3}
    medianrl.train(**options, rounds=5, callback=lambda result: seen.append(result.policy.params))
    assert_allclose(np.linalg.norm(np.diff(seen, axis=0), axis=1), 2 * 0.3 / (np.arange(1, 6) + 2))


def disagreement(run):
    return np.ptp([policy.params for policy in run.peers[:7]], axis=0).max()


def test_liars_tell_each_peer_something_else_and_agreement_undoes_it():
    told = set()

    def attack(view):
        told.add(view.recipient)
        return view.own

    assert disagreement(medianrl.train(**PEERS, byzantine=2, attack=attack)) == 0
    assert told == set(range(7))
    few, many = (medianrl.train(**PEERS, byzantine=2, attack="two-faced(shift=0.5)", agreements=n) for n in (1, 5))
    assert 0 < disagreement(many) < disagreement(few) / 10
    assert np.array_equal(few.params, few.peers[0].params)


def test_peers_resume_with_the_same_bits(tmp_path):
    options = PEERS | {"byzantine": 2, "attack": "drift"}
    medianrl.train(**options, out=tmp_path, callback=lambda result: result.round == 3)
    resumed, whole = medianrl.resume(tmp_path), medianrl.train(**options)
    assert [each.params.tobytes() for each in resumed.peers] == [each.params.tobytes() for each in whole.peers]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cartpole-res-nharpg", "cartpole-decbyzpg"])
def test_they_learn_under_attack(preset):
    assert (
        medianrl.train(preset=preset, byzantine=3, horizon=100, rounds=80, workers=1).evaluate(greedy=True).mean() > 90
    )


def test_peers_refuse_a_new_exploration(tmp_path):
    medianrl.train(algorithm="decbyzpg", rounds=1, episodes=2, out=tmp_path)
    with pytest.raises(medianrl.InputError, match="each agent keeps its own policy"):
        medianrl.resume(tmp_path, rounds=2, exploration=5)
    assert medianrl.load_run(tmp_path).options.exploration is None
