"""The PPO learner's reports, against plain NumPy and finite differences."""

import numpy as np
import pytest
from numpy.linalg import norm
from scipy import special, stats

from medianrl.core.messages import Request
from medianrl.core.spaces import Box, Discrete, Layout, MultiDiscrete
from medianrl.learners.ppo import PPOLearner
from medianrl.models.mlp import MLP
from medianrl.options.schema import Options
from medianrl.sampling.sampler import Played, Segments

STEPS, GAMMA, TRACE, ENTROPY, SHIFT, SCALE = 12, 0.9, 0.8, 0.1, 2.0, 3.0
SPACES = [Discrete(3), MultiDiscrete((2, 3), (0, 0), (2,), "int64"), Box((-1, -1), (1, 1))]


class Fixed:
    """A sampler that gives one made-up segment, with a termination and a truncation in it."""

    workers = 1

    def __init__(self, space, rng):
        seen, terminated = rng.normal(size=(1, STEPS + 1, 3)), np.arange(STEPS)[None] == 3
        ended, following = terminated | (np.arange(STEPS) == 7), seen[:, 1:].copy()
        following[ended] = rng.normal(size=(2, 3))
        drawn = (
            rng.normal(size=(1, STEPS, 2)) if isinstance(space, Box) else rng.integers(2, size=(1, STEPS, space.size))
        )
        rewards = rng.normal(size=(1, STEPS))
        steps = seen[:, :-1], following, np.float32(drawn), rewards, terminated, ended, rewards + 5
        self.segments = Segments(*steps, *np.ones((3, 1, STEPS, 0), bool))

    def play_segments(self, job, under_way):
        return Played(self.segments, {}, {})


def forward(model, params, rows):
    tensors = model.tensors(params)
    for layer in range(len(model.hidden) + 1):
        rows = (np.tanh(rows) if layer else rows) @ tensors[f"layer{layer}.weight"] + tensors[f"layer{layer}.bias"]
    return rows


def likelihood_and_entropy(model, params, rows, drawn):
    outputs = forward(model, params, rows)
    if isinstance(model.actions, Box):
        normal = stats.norm(outputs, np.exp(model.tensors(params)["log_std"]))
        return normal.logpdf(drawn).sum(axis=1), normal.entropy().sum(axis=1)
    heads = [special.softmax(head, axis=1) for head in np.split(outputs, np.cumsum(model.actions.counts)[:-1], axis=1)]
    taken = [head[np.arange(STEPS), drawn[:, index].astype(int)] for index, head in enumerate(heads)]
    return np.log(taken).sum(axis=0), sum(stats.entropy(head, axis=1) for head in heads)


def direction(function, point):
    slope = np.array([function(point + step) - function(point - step) for step in 1e-6 * np.eye(len(point))])
    return slope / norm(slope)


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_a_later_look_reports_the_clipped_surrogate_and_the_critic(space, monkeypatch):
    monkeypatch.setattr("medianrl.learners.critic._CRITIC_LAYERS", (5,))
    rng, model = np.random.default_rng(0), MLP(Layout.vector(3), (4,), space)
    learner = PPOLearner(model, Options(gamma=GAMMA, trace=TRACE, minibatches=1, entropy_bonus=ENTROPY))
    sampler, old = Fixed(space, rng), rng.normal(0, 0.5, model.size)
    new, critic = old + rng.normal(0, 0.15, model.size), rng.normal(0, 0.5, learner.critic.size)
    extras = {"critic": 0 * critic, "value_scaling": np.array([SHIFT, SCALE])}
    first = Request(1, old, model.no_scaling(), range(0), learner.offers(), steps=STEPS, extras=extras)
    replies, state = learner(first, np.array([0]), {}, sampler)
    later = first._replace(params=new, steps=0, look=1, extras=extras | {"critic": critic})
    replies_later, _ = learner(later, np.array([0]), state, None)
    assert (replies.steps, replies_later.steps) == (STEPS, 0)

    seen, following, drawn, rewards, terminated, ended, returns = (field[0] for field in sampler.segments[:7])

    def value(rows, params=critic):
        return SHIFT + SCALE * forward(learner.critic, params, rows)[:, 0]

    errors, advantages = rewards + GAMMA * value(following) * ~terminated - value(seen), np.zeros(STEPS)
    for start in range(STEPS):
        for time in range(start, STEPS):
            advantages[start] += (GAMMA * TRACE) ** (time - start) * errors[time]
            if ended[time]:
                break
    targets, weights = value(seen) + advantages, stats.zscore(advantages)

    def ratios(params):
        now, then = (likelihood_and_entropy(model, each, seen, drawn)[0] for each in (params, old))
        return np.exp(now - then)

    def surrogate(params):
        clipped = np.minimum(ratios(params) * weights, ratios(params).clip(0.8, 1.2) * weights)
        return (clipped + ENTROPY * likelihood_and_entropy(model, params, seen, drawn)[1]).sum()

    assert 0 < (abs(ratios(new) - 1) > 0.2).sum() < STEPS
    report = replies_later.reports[0]
    expected = direction(surrogate, new), direction(lambda each: -np.square(targets - value(seen, each)).sum(), critic)
    np.testing.assert_allclose(report["gradient"], np.concatenate(expected), atol=2e-5)
    assert (report["value_mean"], report["value_variance"]) == pytest.approx((targets.mean(), targets.var()), rel=1e-5)
    assert (report["episodes"], report["mean_return"]) == pytest.approx((2, returns[ended].mean()))
    np.testing.assert_allclose(report["observation_variance"], seen.var(axis=0))


def test_an_agent_without_the_rounds_segment_has_no_report():
    model = MLP(Layout.vector(3), (), SPACES[0])
    learner = PPOLearner(model, Options())
    extras = {"critic": np.zeros(learner.critic.size), "value_scaling": np.array([0.0, 1.0])}
    first = Request(1, np.zeros(model.size), model.no_scaling(), range(0), learner.offers(), steps=STEPS, extras=extras)
    _, state = learner(first, np.array([0]), {}, Fixed(SPACES[0], np.random.default_rng(0)))
    for own in ({}, state):
        assert not learner(first._replace(round=2, steps=0, look=1), np.array([0]), own, None)[0].reports
