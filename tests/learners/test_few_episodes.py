"""The agents' critic, and Shampoo."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg
from threadpoolctl import threadpool_limits

import medianrl
from medianrl.algorithms.optimizers import Shampoo
from medianrl.core.messages import Request
from medianrl.learners import critic
from medianrl.learners.critic import refit
from medianrl.learners.estimators import Estimator
from medianrl.options.schema import Options
from medianrl.training.plan import make_plan


class Weather(gymnasium.Env):
    """Action 1 earns 1, under rewards that the first observation foretells and no action changes."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.normal(size=1).astype("f")
        return self.seen, {}

    def step(self, action):
        return self.seen, 10 * float(self.seen[0]) + action, False, False, {}


def gradients(rounds, **options):
    """Of the uniform policy's two biases."""
    with make_plan(Options(env=Weather, hidden=(), horizon=5, momentum=0, workers=1, **options)) as plan:
        transport, state, rows = plan.simulate(), {}, []
        for round in range(1, rounds + 1):
            request = Request(round, plan.policy.params, plan.policy.scaling, range(8), plan.algorithm.fields)
            answers, state = transport.ask(request, np.arange(10), state)
            rows.append([report["gradient"][-1] for report in answers.reports.values()])
        transport.close()
    return np.ravel(rows[rounds // 2 :])


@pytest.mark.slow
@pytest.mark.parametrize("trace", [1, 0.5])
def test_the_critic_removes_the_noise_that_the_state_explains(trace):
    plain, criticised = gradients(20), gradients(20, critic=8, trace=trace)
    assert abs(plain.mean()) < 0.5 * plain.std()
    assert criticised.mean() > 2 * criticised.std()


def test_the_critic_is_a_ridge_regression_and_skips_bad_rounds():
    rng = np.random.default_rng(0)
    features, targets = np.column_stack([np.ones(50), rng.normal(size=(50, 3))]), rng.normal(size=50)
    equations = np.column_stack([features.T @ features, features.T @ targets]).ravel()
    state = refit({}, np.array([equations, equations, equations * np.nan]), 4, np.array([True, False, True]))
    assert_allclose(state["critic"][0], linalg.lstsq(features, targets)[0], rtol=1e-3)
    assert not state["critic"][1:].any()


def test_shampoo_whitens_each_layer_from_both_sides():
    rng, shampoo = np.random.default_rng(0), Shampoo(((4, 3),))
    blocks, state = rng.normal(size=(20, 4, 3)) * [1, 5, 20], shampoo.start(12)
    for block in blocks:
        move, state = shampoo.direction(block.ravel(), state)
    left, right = (blocks @ blocks.mT).mean(0), (blocks.mT @ blocks).mean(0)
    before, after = (
        linalg.fractional_matrix_power(side / np.diag(side).mean() + (0.01 + 1 / 20) * np.eye(len(side)), -0.5)
        for side in (left, right)
    )
    expected = (before @ blocks[-1] @ after).ravel()
    assert_allclose(move, expected / np.sqrt(np.mean(expected**2)))
    assert not shampoo.direction(np.zeros(12), state)[0].any()


def test_an_overflowing_aggregate_leaves_shampoo_unharmed():
    def once_huge(view):
        return view.own * (1e200 if view.round == 2 else 1)

    run = medianrl.train(optimizer="shampoo", aggregator="mean", byzantine=1, attack=once_huge, rounds=4)
    assert (run.metrics["step_size"] > 0).tolist() == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPoleSwingUp-v0", "gymnasium:Pendulum-v1", "two-state"])
def test_workers_and_resuming_change_no_bit(env, tmp_path):
    options = {"env": env, "critic": 16, "optimizer": "shampoo", "rounds": 4, "episodes": 3, "horizon": 20}
    medianrl.train(out=tmp_path / "run", callback=lambda result: result.round == 2, workers=2, **options)
    assert_array_equal(medianrl.resume(tmp_path / "run").params, medianrl.train(**options, workers=1).params)


def test_the_threads_of_blas_change_no_bit():
    results = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            results.append(medianrl.train(preset="few-episodes", critic=200, hidden=(150,), rounds=4).params)
    assert_array_equal(*results)


def test_the_preset_suits_tables_warm_starts_and_ensembles():
    for options in ({"env": "chain"}, {"init": medianrl.train(rounds=1, hidden=(5,))}, {"algorithm": "ensemble"}):
        assert medianrl.train(preset="few-episodes", rounds=3, **options).metrics["step_size"].all()


def test_a_critic_that_is_fitted_to_some_steps_is_as_good():
    every, some = (gradients(20, critic=8, critic_steps=steps) for steps in (0, 12))
    assert not np.array_equal(every, some)
    assert some.mean() / some.std() > 0.8 * every.mean() / every.std()


@pytest.mark.parametrize("features", [3, 16, 37])
def test_differences_and_equations_follow_their_definitions(features):
    rng, lengths, (gamma, trace) = np.random.default_rng(0), np.array([90, 1, 200, 7]), (0.9, 0.8)
    seen, rewards = rng.normal(size=(200, 4, 5)).astype("f"), rng.normal(size=(200, 4)).astype("f")
    weights, options = rng.normal(size=(2, features)), Options(horizon=200, trace=trace, gamma=gamma)
    batch = SimpleNamespace(rewards=rewards, lengths=lengths, groups=np.array([[0, 0, 3], [1, 0, 1]]))
    estimator = Estimator(*[0] * len(Estimator._fields))._replace(gamma=gamma, step_bonus=0.0)
    differences, equations = critic.temporal_differences(batch, seen, weights, estimator, options)

    projection, expected = critic._projection(5, features).reshape(6, -1)[:, :features], np.zeros_like(equations)
    for episode, (group, length) in enumerate(zip([0, 0, 0, 1], lengths, strict=True)):
        left = 1 - gamma ** (200 - np.arange(length))
        now = (seen[:length, episode] @ projection[:5] + projection[5]).clip(0) * (left / left[0])[:, None]
        changes, paid = now - gamma * np.vstack([now[1:], np.zeros(features)]), rewards[:length, episode]
        assert_allclose(differences[:length, episode], paid - changes @ weights[group], atol=1e-4)
        tails = np.triu(linalg.toeplitz((gamma * trace) ** np.arange(length))) @ np.c_[changes, paid]
        expected[group] += (now.T @ tails).ravel()
    assert_allclose(equations, expected, atol=1e-3)
