"""A model in plain NumPy, which is no tanh network, works with both samplers and the learner."""

from contextlib import closing
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from scipy.special import expit

from medianrl.core.messages import Request
from medianrl.envs.catalogue import open_task
from medianrl.learners.reinforce import Reinforce, report_fields
from medianrl.models.model import Model, Policy
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.sampling.sampler import Job

PARAMS, HORIZON = np.array([0.0, 0.5, 3.0, 1.0]), 25


class Logistic(Model):
    scaled, clip, masked, shapes = False, None, None, {"weight": (4,)}

    def __init__(self, task):
        self.observations, self.actions, self.batches = task.observations, task.actions, []

    def describe(self):
        return {}

    def actor(self, policy, keys, mode):
        def act(rows, counter=0, masks=None):
            draws = [np.random.default_rng([*key, counter]).random() for key in keys.T[: len(rows)]]
            actor.actions[: len(rows), 0] = draws < expit(rows @ policy.params)
            return True

        actor = SimpleNamespace(act=act, actions=np.zeros((keys.shape[1], 1), np.float32))
        actor.drawn = actor.actions
        return actor

    def trace(self, policy, batch, mode):
        self.batches.append(batch)
        seen, live = batch.observations[:-1], np.arange(len(batch.drawn))[:, None] < batch.lengths
        scores = (live * (batch.drawn[..., 0] - expit(seen @ policy.params)))[..., None] * seen
        return SimpleNamespace(gradients=lambda weights: np.einsum("te,tep->p", weights[: len(scores)], scores)[None])


@pytest.fixture(params=["CartPole-v1", "gymnasium:CartPole-v1"])
def playing(request):
    with (
        closing(open_task(Options(env=request.param, horizon=HORIZON))) as task,
        closing(open_sampler(task, 1)) as sampler,
    ):
        yield Logistic(task), sampler


def test_a_batch_holds_whole_episodes_with_their_last_observation(playing):
    (model, sampler), reference = playing, gymnasium.make("CartPole-v1").unwrapped
    job = Job(Policy(model, PARAMS), 1, np.array([2]), range(40), recording=True)
    (batch,) = sampler.collect(job, lambda batch: batch)
    assert 0 < batch.terminated.sum() < 40
    for episode, length in enumerate(batch.lengths):
        reference.reset()
        for time in range(length):
            reference.state = batch.observations[time, episode]
            following, reward, terminated, *_ = reference.step(int(batch.drawn[time, episode, 0]))
            np.testing.assert_allclose(batch.observations[time + 1, episode], following, atol=1e-5)
            assert batch.rewards[time, episode] == reward
        assert batch.terminated[episode] == terminated
        assert terminated or length == HORIZON


def test_the_learner_reports_the_reinforce_gradient(playing):
    model, sampler = playing
    learner = Reinforce(model, Options(estimator="reinforce", gamma=1, baseline=False, momentum=0))
    request = Request(1, PARAMS, model.no_scaling(), range(20), report_fields(model, measuring=False))
    replies, _ = learner(request, np.arange(2), {}, sampler)
    for batch, report in zip(model.batches, replies.reports.values(), strict=True):

        def surrogate(params, batch=batch):
            signs, live = 2 * batch.drawn[..., 0] - 1, np.arange(len(batch.drawn))[:, None] < batch.lengths
            return (live * np.log(expit(signs * (batch.observations[:-1] @ params))) * batch.returns).sum() / 20

        expected = [(surrogate(PARAMS + nudge) - surrogate(PARAMS - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(4)]
        np.testing.assert_allclose(report["gradient"], expected, rtol=1e-4)
        assert report["mean_return"] == batch.returns.mean()
