"""Choosing the sampler for a task, and evaluating a policy with it."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import AgentFailure, InputError
from medianrl.core.spaces import in_words
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.models.model import GREEDY, SAMPLED, Batch, Policy
from medianrl.sampling.compiled import CompiledSampler
from medianrl.sampling.sampler import Job, Sampler

_FLOAT32_ROUNDING = 1e-6


def can_play(task: Task) -> bool:
    """A server may have only the spaces."""
    return type(task) is not Task


def open_sampler(task: Task, workers: int) -> Sampler:
    if isinstance(task, CompiledTask):
        return CompiledSampler(task, workers)

    from medianrl.sampling.gym import GymSampler  # Gymnasium is slow to import

    return GymSampler(task, workers)  # type: ignore[arg-type]


def check_fit(policy: Policy, task: Task, owner: str = "the policy") -> None:
    for kind in ("observations", "actions"):
        ours, theirs = getattr(policy.model, kind), getattr(task, kind)
        if ours != theirs:
            show = in_words if in_words(ours)[:150] != in_words(theirs)[:150] else repr
            raise InputError(
                f"{owner} does not fit the environment's {kind}: it has {show(ours):.150}, not {show(theirs):.150}"
            )


def play_returns(
    task: Task, workers: int, policy: Policy, stream: int, agents: Sequence[int], episodes: int, greedy: bool
) -> Floats:
    """The undiscounted returns, as [agent, episode]."""
    check_fit(policy, task)
    with closing(open_sampler(task, workers)) as sampler:
        return returns_from(sampler, policy, stream, agents, episodes, greedy)


def returns_from(
    sampler: Sampler, policy: Policy, stream: int, agents: Sequence[int], episodes: int, greedy: bool
) -> Floats:
    job = Job(policy, stream, np.array(agents), range(episodes), GREEDY if greedy else SAMPLED)
    return np.concatenate(list(sampler.collect(job, _returns))).reshape(len(agents), episodes)


def _returns(batch: Batch) -> Floats:
    if batch.failure or not np.isfinite(batch.returns).all():
        failure = batch.failure or "a reward is a NaN or an infinity"
        raise AgentFailure(f"agent {batch.groups[0, 0]}'s environment failed: {failure}")
    return batch.returns


def sample_returns(
    task: Task,
    workers: int,
    policies: Sequence[Policy],
    stream: int,
    agents: Sequence[int],
    episodes: int,
    greedy: bool,
    low: float,
    high: float,
) -> Floats:
    """[agent, episode]: one policy's returns, or the difference of two. They meet the same noise, which narrows it."""
    own, *rival = (
        _within(play_returns(task, workers, policy, stream, agents, episodes, greedy), low, high) for policy in policies
    )
    return own - rival[0] if rival else own


def _within(returns: Floats, low: float, high: float) -> Floats:
    slack = _FLOAT32_ROUNDING * max(abs(low), abs(high))
    for value in (returns.min(), returns.max()):
        if not low - slack <= value <= high + slack:
            raise InputError(
                f"return_range: an honest evaluator saw a return of {value:.9g}, outside {low:g} to {high:g}"
            )
    return np.clip(returns, low, high)
