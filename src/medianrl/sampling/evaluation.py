"""Choosing the simulator for a task, and evaluating a policy on it."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import AgentFailure, InputError
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.models.distributions import GREEDY, SAMPLED
from medianrl.models.mlp import Packing
from medianrl.models.model import Policy
from medianrl.options.schema import Options
from medianrl.sampling.compiled import CompiledSimulator
from medianrl.sampling.sampler import Job, Simulator


def check_simulator(options: Options) -> None:
    """Refuse, without starting anything, what `open_simulator` could not do."""
    if options.ray:
        from medianrl.transport.ray import check_address

        if options.one_instance:
            raise InputError("one_instance: keeps each agent's environment in this process, so it cannot run on Ray")
        check_address(options.ray)


def open_simulator(task: Task, workers: int, options: Options | None = None) -> Simulator:
    """Only training gives `options`: evaluation stays on this machine."""
    if options and options.ray:
        from medianrl.transport.ray import RaySimulator

        check_simulator(options)
        return RaySimulator(task, options.ray, options)
    if isinstance(task, CompiledTask):
        return CompiledSimulator(task, workers)

    from medianrl.sampling.gym import GymSimulator  # Gymnasium is slow to import

    return GymSimulator(task, workers)  # type: ignore[arg-type]


def check_fit(policy: Policy, task: Task, owner: str = "the policy") -> None:
    for kind in ("observations", "actions"):
        ours, theirs = getattr(policy.architecture, kind), getattr(task, kind)
        if ours != theirs:
            raise InputError(
                f"{owner} does not fit the environment's {kind}: it has {ours!r:.150}, not {theirs!r:.150}"
            )


def play_returns(
    task: Task, workers: int, policy: Policy, stream: int, agents: Sequence[int], episodes: int, greedy: bool
) -> Floats:
    """The undiscounted returns, as [agent, episode]."""
    check_fit(policy, task)
    network = Packing(policy.architecture).network(policy.params, policy.scaling)
    job = Job(network, stream, np.array(agents), range(episodes), GREEDY if greedy else SAMPLED)
    with closing(open_simulator(task, workers)) as simulator:
        return np.concatenate(list(_returns(simulator, job))).reshape(len(agents), episodes)


def _returns(simulator: Simulator, job: Job) -> Iterator[Floats]:
    for played in simulator.play(job):
        if played.failure or not np.isfinite(played.returns).all():
            failure = played.failure or "a reward is a NaN or an infinity"
            raise AgentFailure(f"agent {played.groups[0, 0]}'s environment failed: {failure}")
        yield played.returns


_FLOAT32_ROUNDING = 1e-6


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
