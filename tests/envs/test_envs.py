from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from playing import model_for, outputs, play
from scipy import stats

from medianrl.envs.cartpole import CARTPOLE
from medianrl.envs.swingup import SWINGUP

BALANCER = np.array([0, 0.1, 0, 0.5, 0, 10, 0, 2, 0, 0.0])
DRIFTER = np.array([0, 0, 0, 0, 0, 10, 0, 2, 0, 0.5])


@pytest.mark.parametrize(("params", "ending"), [(BALANCER, "time"), (DRIFTER, "track"), (-BALANCER, "angle")])
def test_cartpole_steps_like_gymnasium(params, ending):
    model, reference = model_for(CARTPOLE), gymnasium.make("CartPole-v1")
    episodes, _ = play(CARTPOLE, model, params, [8], greedy=True)
    for observations, rewards in episodes:
        reference.reset(seed=0)
        for time, action in enumerate(outputs(model, params, observations).argmax(axis=1)):
            reference.unwrapped.state = observations[time]
            following, reward, terminated, truncated, _ = reference.step(action)
            assert reward == rewards[time]
            assert (terminated or truncated) == (time == len(rewards) - 1)
            if time < len(rewards) - 1:
                np.testing.assert_allclose(observations[time + 1], following, atol=1e-6)
        assert ending == ("time" if truncated else "track" if abs(following[0]) > 2.4 else "angle")


def starts(env):
    episodes, _ = play(replace(env, horizon=1), model_for(env), np.zeros(model_for(env).size), [100] * 50)
    return np.array([episode.observations[0] for episode in episodes])


def test_cartpole_starts_like_gymnasium():
    ours, reference = starts(CARTPOLE), gymnasium.make("CartPole-v1")
    theirs = np.array([reference.reset(seed=seed)[0] for seed in range(len(ours))])
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3
    assert np.abs(ours).max() <= 0.05
    assert np.abs(np.corrcoef(ours.T) - np.eye(4)).max() < 0.06


def swingup_state(observations):
    x, speed, cos, sin, spin = observations.T
    return np.array([x, speed, np.arctan2(sin, cos) % (2 * np.pi), spin]).T


def test_swingup_starts_hanging():
    deviations = (swingup_state(starts(SWINGUP)) - [0, 0, np.pi, 0]) / 0.2
    assert stats.kstest(deviations, "norm").pvalue.min() > 1e-3
    assert np.abs(np.corrcoef(deviations.T) - np.eye(4)).max() < 0.06


@pytest.mark.parametrize(("weights", "leaves"), [([-9, -9, 0, 0, -0.5], False), ([3, 1, 0, 0, 0], True)])
def test_swingup_follows_lagrange(weights, leaves):
    """The equations of a uniform rod on a cart, solved for the accelerations as a linear system."""
    model, params = model_for(SWINGUP), np.array([*weights, 0.0, 0.0])
    episodes, _ = play(SWINGUP, model, params, [3], greedy=True)
    rod, both, length = 0.5, 1.0, 0.6
    for observations, rewards in episodes:
        forces = 10 * np.clip(outputs(model, params, observations)[:, 0], -1, 1)
        assert np.abs(forces).max() == 10
        for time, (state, force) in enumerate(zip(swingup_state(observations), forces, strict=True)):
            _, speed, angle, spin = state
            coupling = -rod * length / 2 * np.cos(angle)
            accelerations = np.linalg.solve(
                [[both, coupling], [coupling, rod * length**2 / 3]],
                [
                    force - 0.1 * speed - rod * length / 2 * spin**2 * np.sin(angle),
                    rod * 9.82 * length / 2 * np.sin(angle),
                ],
            )
            x, speed, angle, spin = state + 0.01 * np.array([speed, accelerations[0], spin, accelerations[1]])
            assert rewards[time] == pytest.approx(np.cos(angle), abs=2e-5)
            assert (abs(x) > 2.4 or time == 499) == (time == len(rewards) - 1)
            if time < len(rewards) - 1:
                np.testing.assert_allclose(
                    observations[time + 1], [x, speed, np.cos(angle), np.sin(angle), spin], atol=2e-5
                )
    assert all(len(rewards) < 500 for _, rewards in episodes) == leaves
