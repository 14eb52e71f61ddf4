"""From a control loop's steps to segments, and what the learner makes of an older policy's."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from medianrl.core.messages import Request
from medianrl.core.spaces import Box, Discrete, Layout
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.learners.ppo import PPOLearner
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.options.schema import Options
from medianrl.sampling.recorded import Pilot, Recording, Release

GAUSSIAN = MLP(Layout.vector(1), (), Box((-1,), (1,)))


def recorded(events, policy=None, capacity=100):
    """An event is a reward, "end", "lost" for a lost reading, "forgot" for no `record`, or "fallback"."""
    release, pilot, recording = (
        Release(1, policy or Policy(GAUSSIAN, [0.5, 0.1, -1]), 0, ("a",)),
        Pilot(0),
        Recording(capacity),
    )
    pilot.adopt(release)
    for time, event in enumerate(events):
        action = pilot.skip() if event == "fallback" else pilot.act(release, np.full(1, time % 50 / 10), None, False)
        if event != "forgot":
            reward = 1 if isinstance(event, str) else event(action) if callable(event) else event
            row = None if event == "lost" else np.full(1, (time + 1) / 10)
            pilot.record(row, reward, event == "end", event == "end", {"a": time if time % 2 else "no"})
    recording.add(pilot.drain(), {1: release})
    return recording


def test_a_gap_costs_its_own_steps_and_ends_no_episode():
    played = recorded([1, 1, "lost", "fallback", 1, np.nan, 1, "forgot", 1, "end", 1]).take(100, 1, 50, {})
    segments = played.segments
    np.testing.assert_allclose(segments.observations.ravel(), [0, 0.1, 0.4, 0.6, 0.8, 0.9, 1])
    np.testing.assert_allclose(segments.following, segments.observations + 0.1)
    assert segments.ended[0].tolist() == [False, True, True, True, False, True, False]
    np.testing.assert_array_equal(segments.returns[0], [np.nan] * 5 + [8, np.nan])
    np.testing.assert_array_equal(played.info.ravel(), [np.nan, 1, np.nan, np.nan, np.nan, 9, np.nan])
    density = stats.norm(0.5 * segments.observations.ravel() + 0.1, np.exp(-1)).logpdf(segments.drawn.ravel())
    np.testing.assert_allclose(played.behaviour[0], density + np.log(2 * np.pi) / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("horizon", "has_episodes", "expected"),
    [(4, False, 14), (DEFAULT_HORIZON, False, 3.5 * DEFAULT_HORIZON), (50, False, np.nan), (4, True, np.nan)],
)
def test_a_plant_that_never_resets_has_a_return_per_horizon(horizon, has_episodes, expected):
    played = recorded([1, 2, 3, 4], capacity=2).take(9, 0, horizon, {"has_episodes": [has_episodes], "level": [1.5]})
    assert played.segments.rewards[0].tolist() == ([3, 4] if np.isnan(expected) else [0.5, 1.5])
    np.testing.assert_array_equal(played.segments.returns[0], [np.nan, expected])


def test_memory_is_bounded_when_nobody_takes_the_steps(monkeypatch):
    monkeypatch.setattr("medianrl.sampling.recorded._MOST_BYTES", 1000)
    assert len(recorded([1] * 500)) < 15


def test_an_older_policys_steps_give_the_gradient_of_the_new_one():
    """Three arms that pay 0, 1 and 3. The exact gradient by the logits is p * (reward - mean reward)."""
    model, rewards = MLP(Layout.vector(1), (), Discrete(3)), np.array([0.0, 1, 3])
    old, new = np.r_[0, 0, 0, 0.6, 0, -0.6], np.r_[0, 0, 0, -0.3, 0.4, 0]
    played = recorded([rewards.__getitem__] * 20_000, Policy(model, old), 20_000).take(20_000, 0, 9, {})
    learner = PPOLearner(model, Options(gamma=0, minibatches=1))
    extras = {"critic": np.zeros(learner.critic.size), "value_scaling": np.array([0.0, 1])}
    request = Request(1, new, model.no_scaling(), range(0), learner.offers(), steps=20_000, extras=extras)

    def direction(played):
        replies, _ = learner(request, np.arange(1), {}, SimpleNamespace(play_segments=lambda *_: played, workers=1))
        return replies.reports[0]["gradient"][3:6] / np.linalg.norm(replies.reports[0]["gradient"][3:6])

    chances = np.exp(new[3:]) / np.exp(new[3:]).sum()
    exact = chances * (rewards - chances @ rewards)
    np.testing.assert_allclose(direction(played), exact / np.linalg.norm(exact), atol=0.02)
    assert abs(direction(played._replace(behaviour=None)) - exact / np.linalg.norm(exact)).max() > 0.2
