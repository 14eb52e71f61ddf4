"""The engine's gradients against finite differences of log-probabilities computed in NumPy and SciPy."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playing import estimator, model_for, outputs, play
from scipy import special, stats

from medianrl.core.spaces import Box, Discrete
from medianrl.engine.noise import normal, uniform
from medianrl.envs.compiled import CompiledEnv
from medianrl.learners.estimators import NAMES


def reset(constants, noise):
    return normal(noise, 0), normal(noise, 1), normal(noise, 2)


def step(state, action, constants, noise):
    """States ignore the actions, and the reward gives one component of the action away."""
    component, hazard = constants
    return reset(constants, noise), action[int(component)], uniform(noise, 0) < hazard


def probe(actions, component=0, hazard=0.1, horizon=25):
    return CompiledEnv(reset, step, actions, horizon, (float(component), hazard))


def textbook_weights(rewards, name, gamma, baseline, step_bonus):
    rewards = [episode + step_bonus for episode in rewards]

    @cache
    def value(episode, t):
        first, origin = {
            "reinforce": (0, 0),
            "gpomdp": (t, 0),
        }.get(name, (t, t))
        return sum(gamma ** (u - origin) * reward for u, reward in enumerate(rewards[episode]) if u >= first)

    def weight(episode, t):
        others = [value(k, t) for k, r in enumerate(rewards) if k != episode and (name == "reinforce" or t < len(r))]
        return value(episode, t) - (np.mean(others) if baseline and others else 0)

    weights = np.array([weight(episode, t) for episode, r in enumerate(rewards) for t in range(len(r))])
    if name == "standardised":
        return (weights - weights.mean()) / weights.std() if weights.std() > 1e-9 else 0 * weights
    if name == "per-episode":
        parts = np.split(weights, np.cumsum([len(episode) for episode in rewards])[:-1])
        parts = [(part - part.mean()) / part.std() if part.std() > 1e-9 else 0 * part for part in parts]
        return np.concatenate(parts) * len(rewards) / len(weights)
    return weights


def check_gradients(actions, hidden, counts, seed=0, **weighing):
    weighing = {"name": "gpomdp", "gamma": 0.9, "baseline": False, "step_bonus": 0.0} | weighing
    env, rng = probe(actions), np.random.default_rng(seed)
    model = model_for(env, hidden)
    params = rng.normal(0, 0.4, model.size)
    episodes, gradients = play(env, model, params, counts, estimator(**weighing))
    # The same episodes without bounds give the raw actions away.
    unbounded = Box((-np.inf,) * actions.size, (np.inf,) * actions.size) if isinstance(actions, Box) else actions
    raw = [play(probe(unbounded, k), replace(model, actions=unbounded), params, counts)[0] for k in range(actions.size)]

    for gradient, own in zip(gradients, np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1]), strict=True):
        observations = np.vstack([episodes[k].observations for k in own])
        taken = np.column_stack([np.concatenate([component[k].rewards for k in own]) for component in raw])
        rewards = [episodes[k].rewards for k in own]
        weights = textbook_weights(rewards, **weighing)
        if isinstance(actions, Box):
            np.testing.assert_allclose(np.concatenate(rewards), np.clip(taken[:, 0], actions.low[0], actions.high[0]))

        directions = (
            np.eye(len(params)) if len(params) < 200 else rng.normal(size=(40, len(params))) / np.sqrt(len(params))
        )
        slopes = [
            weights
            @ (
                log_probability(model, params + h, observations, taken)
                - log_probability(model, params - h, observations, taken)
            )
            / 2e-5
            for h in 1e-5 * directions
        ]
        np.testing.assert_allclose(
            directions @ gradient, slopes, atol=3e-5 * (np.abs(slopes).max() + np.abs(weights).max()) + 1e-9
        )


def log_probability(model, params, observations, actions):
    out = outputs(model, params, observations)
    if isinstance(model.actions, Box):
        return stats.norm.logpdf(actions, out, np.exp(model.tensors(params)["log_std"])).sum(axis=1)
    return np.take_along_axis(special.log_softmax(out, axis=1), actions.astype(int), axis=1)[:, 0]


NARROW = Box((-0.25, -1.0, 0.0), (0.25, 1.0, np.inf))


@pytest.mark.slow
@pytest.mark.parametrize("actions", [Discrete(2), Discrete(5), NARROW], ids=["2", "5", "box"])
@pytest.mark.parametrize("hidden", [(), (1,), (16, 16), (7, 33, 2), (64, 64)], ids=str)
def test_policies(actions, hidden):
    check_gradients(actions, hidden, [70, 1, 19])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("baseline", [False, True])
def test_estimators(name, baseline):
    check_gradients(Discrete(3), (), [1, 2, 30], name=name, baseline=baseline, step_bonus=0.5)


@pytest.mark.slow
@given(
    st.lists(st.integers(1, 9), max_size=2),
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.sampled_from(NAMES),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.integers(0, 1000),
)
def test_any_shape(hidden, counts, name, gamma, seed):
    check_gradients(Discrete(3), tuple(hidden), counts, seed, name=name, gamma=gamma, baseline=True)


def test_an_agent_is_unaffected_by_who_shares_its_block():
    env = probe(Discrete(3))
    model = model_for(env, (9,))
    params = np.random.default_rng(0).normal(size=model.size)
    first, second = (play(env, model, params, [others, 50])[1][1] for others in (3, 41))
    assert first.tobytes() == second.tobytes()


def test_equal_episodes_give_no_gradient():
    """Standardising must not blow rounding errors up into a signal."""
    env = probe(Box((1.0, 0.0, 0.0), (1.0, 1.0, 1.0)), hazard=0.0, horizon=500)
    model = model_for(env)
    _, gradients = play(env, model, np.zeros(model.size), [7, 100], estimator("standardised", 0.99, True))
    assert not gradients.any()


def test_actions_follow_the_policy():
    def rewards(actions, params):
        env = probe(actions, hazard=0.0)
        return np.concatenate([episode.rewards for episode in play(env, model_for(env), params, [100] * 4)[0]])

    odds = np.array([0.1, 0.6, 0.25, 0.05])
    counts = np.bincount(rewards(Discrete(4), np.r_[np.zeros(12), np.log(odds) + 50]).astype(int))
    assert stats.chisquare(counts, odds * counts.sum()).pvalue > 1e-3
    drawn = rewards(Box((-np.inf,) * 3, (np.inf,) * 3), np.r_[np.zeros(9), 2, 0, 0, np.log(0.3), 0, 0])
    assert stats.kstest(drawn, stats.norm(2, 0.3).cdf).pvalue > 1e-3
