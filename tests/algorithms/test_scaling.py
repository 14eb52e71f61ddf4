import numpy as np
import onnxruntime
import pytest
from aiming import Aim
from gym_envs import TINY, Counting, Recording
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from playing import outputs

import medianrl
from medianrl.algorithms.scaling import add_round, scaling_from

WIDE = spaces.Box(np.float32([990, -1e-3, 5]), np.float32([1010, 1e-3, 5]))
ACTIONS = spaces.Box(-1, 3, (2,))


def train(log, **options):
    return medianrl.train(env=lambda: Recording(WIDE, ACTIONS, log), **TINY | options)


def test_one_agents_scaling_is_that_of_what_it_saw():
    log = []
    shift, deviation = train(log, agents=1, rounds=1, episodes=150).policy.scaling
    seen = np.array([step[0] for episode in log for step in episode], float)
    np.testing.assert_allclose(shift, seen.mean(axis=0))
    np.testing.assert_allclose(deviation, [*seen.std(axis=0)[:2], 5])  # a constant is never blown up


@given(st.integers(1, 6), st.integers(0, 100))
def test_rounds_are_pooled_like_their_samples(rounds, seed):
    samples, moments = np.random.default_rng(seed).normal(np.arange(rounds)[:, None, None], 2, (rounds, 9, 3)), {}
    for own in samples:
        moments = add_round(moments, own.mean(axis=0)[None], own.var(axis=0)[None])
    np.testing.assert_allclose(scaling_from(moments), [samples.mean(axis=(0, 1)), samples.std(axis=(0, 1))])


@pytest.mark.parametrize(
    ("mean", "variance", "dropped"),
    [(1e308, 1e308, {}), (-1e308, 0, {}), (np.nan, 1, {"not finite": 4}), (0, -1, {"negative variance": 4})],
)
def test_a_lying_minority_stays_within_the_honest_range(mean, variance, dropped):
    def attack(view):
        return [{"observation_mean": [mean], "observation_variance": [variance]}] * 2

    # An agent whose episodes last n steps sees 0 to n - 1.
    lengths = np.array([3, 5, 7, 4, 4])
    own = [{"length": int(length)} for length in lengths]
    run = medianrl.train(env=Counting, agent_env_args=own, byzantine=2, attack=attack, **TINY | {"agents": 5})
    (shift,), (deviation,) = run.policy.scaling
    assert 1 <= shift <= 3
    honest = [np.sqrt(np.square(np.arange(length) - shift).mean()) for length in lengths[:3]]
    assert min(honest) - 1e-12 <= deviation <= max(honest) + 1e-12
    assert run.dropped == dropped


def test_the_scaling_is_saved_with_the_policy(cli):
    run = train([], rounds=4, step_size=0.3, observation_clip=1.5, out="run")
    policy = medianrl.load_policy("run/policy.safetensors")
    observations = np.random.default_rng(0).normal([1000, 0, 5], [10, 1e-3, 0], (200, 3)).astype(np.float32)
    inputs = ((observations - run.policy.scaling[0]) / run.policy.scaling[1]).clip(-1.5, 1.5)
    expected = (1 + 2 * outputs(run.policy.model, run.params, inputs)).clip(-1, 3)
    assert 0 < np.isin(expected, (-1, 3)).mean() < 1
    np.testing.assert_allclose(policy.act(observations, greedy=True), expected, atol=1e-3)
    np.testing.assert_array_equal(policy.act(observations, greedy=True), run.policy.act(observations, greedy=True))


@pytest.mark.parametrize(
    ("options", "scaled"),
    [
        ({"env": Counting}, True),
        ({"env": Counting, "scale_observations": False}, False),
        ({"env": "FrozenLake-v1"}, False),
        ({"env": "CartPole-v1", "scale_observations": True}, True),
    ],
)
def test_where_scaling_is_on(options, scaled):
    policy = medianrl.train(**TINY, **options).policy
    assert (policy.scaling != policy.model.no_scaling()).any() == scaled


def test_many_groups_of_episodes_give_the_moments_of_all():
    options = {"agents": 1, "rounds": 1, "episodes": 300, "env": "CartPoleSwingUp-v0", "horizon": 1}
    shift, deviation = medianrl.train(**options).policy.scaling
    np.testing.assert_allclose([shift[:2], deviation[:2]], [[0, 0], [0.2, 0.2]], atol=0.04)  # as its reset draws them


@pytest.mark.slow
def test_a_difference_between_sites_sets_the_scale():
    levels = np.linspace(40, 44, 7)
    sites = [{"level": level, "reach": 1e-3, "best": lambda seen: (seen - 42) / 3} for level in levels.tolist()]
    policy = medianrl.train(
        env=Aim, agents=7, agent_env_args=sites, episodes=16, rounds=60, momentum=0.5, exploration=0.2, workers=1
    ).policy
    np.testing.assert_allclose(policy.act(levels[:, None], greedy=True)[:, 0], (levels - 42) / 3, atol=0.2)


@pytest.mark.parametrize(("level", "reach"), [(1.8e9, 3.0), (-1e12, 500.0)])
def test_a_reading_far_from_zero_keeps_its_digits(level, reach, tmp_path):
    task = {"level": level, "reach": reach, "best": lambda seen: (seen - level) / reach / 2}
    run = medianrl.train(
        env=Aim, env_args=task, agents=3, episodes=16, rounds=60, momentum=0.5, exploration=0.2, workers=1
    )
    seen = level + reach * np.array([[-0.8], [0], [0.8]])
    np.testing.assert_allclose(run.policy.scaling[1], reach / 3**0.5, rtol=0.1)
    np.testing.assert_allclose(actions := run.policy.act(seen, greedy=True), [[-0.4], [0], [0.4]], atol=0.15)
    session = onnxruntime.InferenceSession(run.export_onnx(tmp_path / "policy.onnx"))
    np.testing.assert_allclose(session.run(["action"], {"observation": seen})[0], actions, atol=1e-5)


def test_liars_who_outnumber_the_honest_reports_cannot_move_the_scaling():
    def attack(view):
        return [None] * 4 + [{"observation_mean": [1e20], "observation_variance": [1e40]}] * 4

    policy = medianrl.train(env=Counting, byzantine=8, attack=attack, **TINY | {"agents": 10}).policy
    assert (policy.scaling <= 1).all()
