from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from playing import model_for, outputs, play
from scipy import stats

from medianrl.envs.cartpole import CARTPOLE
from medianrl.envs.catalogue import open_task
from medianrl.envs.gym import GymTask
from medianrl.envs.stepping import OnLanes
from medianrl.envs.swingup import SWINGUP
from medianrl.options.schema import Options
from medianrl.storage import format_1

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


@pytest.mark.parametrize("name", ["Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"])
def test_compiled_tasks_step_like_gymnasiums(name):
    """From states all over the space, so that walls, speed limits and goals are met."""
    reference, rng, count = gymnasium.make(name).unwrapped, np.random.default_rng(0), 2000
    reference.reset(seed=0)
    with closing(open_task(Options(env=name))) as task, closing(open_task(Options(env=f"gymnasium:{name}"))) as twin:
        assert (task.observations, task.actions, task.horizon) == (twin.observations, twin.actions, twin.horizon)
    high = {"Pendulum-v1": [7, 8], "Acrobot-v1": [3.2, 3.2, 8, 12]}.get(name, [0.6, 0.07])
    states = np.float32(rng.uniform(np.negative(high) if high[0] > 1 else [-1.2, -0.07], high, (count, len(high))))
    reference.action_space.seed(0)
    actions = np.array([reference.action_space.sample() for _ in range(count)])
    stepper, keys = OnLanes(task.env, task.settings[0]), np.zeros((2, count), np.uint32)
    result = stepper.step(states.T, actions.reshape(count, -1).T, keys, 0)
    expected = []
    for state, action in zip(states, actions, strict=True):
        reference.state = np.float64(state)
        observation, reward, terminated, _, _ = reference.step(action)
        expected.append([*observation, reward, terminated])
    ours = np.vstack([stepper.observe(result[:-2]), result[-2:]]).T
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=2e-3 if name == "Acrobot-v1" else 1e-5)
    assert result[-1].any() == (name != "Pendulum-v1")
    assert task.rewards[0] <= result[-2].min() <= result[-2].max() <= task.rewards[1]

    starts = stepper.observe(stepper.reset(rng.integers(2**32, size=(2, count), dtype=np.uint32))).T
    theirs = np.array([reference.reset(seed=seed)[0] for seed in range(count)])
    gap = np.quantile(starts, [0.1, 0.5, 0.9], axis=0) - np.quantile(theirs, [0.1, 0.5, 0.9], axis=0)
    assert (abs(gap) <= 0.25 * theirs.std(axis=0) + 1e-6).all()


def test_what_only_gymnasiums_version_takes_chooses_it():
    for options in ({"one_instance": True, "agents": 1}, {"reward_bound": 17}, {"env_args": {"render_mode": None}}):
        with closing(open_task(Options.check({"env": "Pendulum-v1", **options}))) as task:
            assert isinstance(task, GymTask)
    assert open_task(Options(env="Pendulum-v1", env_args={"g": 9})).settings[0].g == 9


def test_a_run_of_format_1_keeps_gymnasiums_version():
    assert format_1.upgrade_options({"env": "Acrobot-v1"})["env"] == "gymnasium:Acrobot-v1"
    assert format_1.upgrade_options({"env": "CartPole-v1"})["env"] == "CartPole-v1"
