"""Segments: episodes that go on from round to round, in any process."""

import os
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gym_envs import Counting

from medianrl.core.pool import Pool
from medianrl.envs.catalogue import open_task
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.sampling.sampler import SegmentJob, Segments


def play(lengths, who=(0, 1), afresh=False, workers=1, **options):
    """The segments laid end to end, and each one's failures. `afresh` plays each with a new sampler."""
    with closing(open_task(Options.check({"agents": 20, **options}))) as task:
        model, state, parts, failures = MLP(task.observations, (), task.actions), {}, [], []
        policy, sampler = Policy(model, np.zeros(model.size)), open_sampler(task, workers)
        for round, steps in enumerate(lengths):
            if afresh:
                sampler.close()
                sampler = open_sampler(task, workers)
            segments, state, failed, *_ = sampler.play_segments(SegmentJob(policy, round, np.array(who), steps), state)
            parts.append(segments)
            failures.append(failed)
        sampler.close()
    return Segments(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True))), failures


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_episodes_go_on_across_segments(env):
    (segments, _), reference = play([7, 30, 1, 42], env=env, horizon=20), gymnasium.make("CartPole-v1").unwrapped
    assert segments.terminated.any()
    assert (segments.ended & ~segments.terminated).any()
    for agent in range(2):
        age = 0
        for seen, following, drawn, reward, terminated, ended, earned in zip(
            *(f[agent] for f in segments[:7]), strict=True
        ):
            assert age or abs(seen).max() <= 0.05
            reference.reset()
            reference.state, age = seen, age + 1
            expected, _, fallen, _, _ = reference.step(int(drawn[0]))
            np.testing.assert_allclose(following, expected, atol=1e-6)
            assert (reward, terminated, ended, earned) == (1, fallen, fallen or age == 20, age)
            age *= not ended
    going = ~segments.ended[:, :-1]
    np.testing.assert_array_equal(segments.observations[:, 1:][going], segments.following[:, :-1][going])


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_an_agents_segments_depend_on_no_other_agent_or_sampler(env):
    together, _ = play([9, 9, 9], range(20), env=env, horizon=12)
    alone, _ = play([9, 9, 9], [17], afresh=True, env=env, horizon=12)
    for whole, own in zip(together, alone, strict=True):
        np.testing.assert_array_equal(whole[17], own[0])
    assert abs(alone.drawn).max() > 1  # as drawn, not as clipped


class Unrepeatable(Counting):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(np.random.default_rng().random() / 2), *rest


def test_an_episode_that_cannot_be_repeated_starts_anew():
    for afresh, returns in ((False, [1, 2, 3, 4]), (True, [1, 2, 1, 2])):
        assert play([2, 2], [0], afresh, env=lambda: Unrepeatable(None))[0].returns[0].tolist() == returns


def test_equipment_is_never_driven_by_old_actions():
    steps = []

    class Plant(Counting):
        def step(self, action):
            steps.append(self.time)
            return super().step(action)

    play([2, 2], [0], afresh=True, env=lambda: Plant(None), one_instance=True, agents=1)
    assert steps == [0, 1, 0, 1]


class Faulty(Counting):
    def __init__(self, fault=None):
        super().__init__(None)
        self.fault = fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.time == 10 and self.fault in ("raise", "exit", "crash"):
            raise {"raise": OSError("unplugged"), "exit": SystemExit(0)}.get(self.fault) or os._exit(7)
        broken = self.fault if self.time == 10 else None
        return observation + (np.nan if broken == "observation" else 0), np.inf if broken == "reward" else reward, *rest


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "unplugged"),
        ("exit", "sys.exit"),
        ("observation", "an observation holds a NaN"),
        ("reward", "a reward is a NaN"),
        pytest.param("crash", "", marks=pytest.mark.slow),
    ],
)
def test_a_fault_costs_one_agent_one_segment(fault, cause, monkeypatch):
    monkeypatch.setattr(Pool, "_work_locally", Pool._work_locally if fault != "crash" else lambda *_: None)
    options = {"env": Faulty, "agents": 4, "agent_env_args": [{}, {"fault": fault}, {}, {}]}
    segments, failures = play([6, 6, 6], range(4), workers=1 + (fault == "crash"), **options)
    assert [list(each) for each in failures] == [[], [1], []]
    assert cause in failures[1][1]
    assert segments.returns[:, -1].tolist() == [18, 6, 18, 18]


def test_a_vector_environment_plays_its_first_member():
    segments, _ = play([4, 4], env=lambda: gymnasium.vector.SyncVectorEnv([Counting] * 2))
    assert segments.returns[0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
