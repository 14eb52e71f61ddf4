"""From a request to the agents' reports."""

from collections import ChainMap
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.messages import Report, Request
from medianrl.core.streams import stream_key
from medianrl.engine.compiling import kernel
from medianrl.learners.critic import equations_size, refit
from medianrl.learners.estimators import NAMES, Estimator
from medianrl.models.distributions import SAMPLED
from medianrl.models.mlp import Architecture, Packing
from medianrl.models.tape import Earlier
from medianrl.options.schema import Options
from medianrl.sampling.sampler import Critics, Job, Simulator

# What an agent must know of a run's options, apart from its seed and its environment.
LEARNING_OPTIONS = ("estimator", "gamma", "baseline", "step_bonus", "momentum", "critic", "trace", "horizon")


class Experience(NamedTuple):
    """What some agents learnt from a request's episodes, a row each."""

    gradients: Floats
    returns: Floats
    moments: Floats
    """[agent, number]: the mean and the variance of each observed number in turn, if they were asked for."""
    equations: Floats
    """For the agent's critic, if it has one."""
    steps: int
    failures: dict[int, str]


class Answers(NamedTuple):
    reports: dict[int, Report]
    failures: dict[int, str]
    """Why an agent has no report."""
    steps: int
    """Environment steps taken, whatever became of the reports."""


@dataclass(frozen=True)
class Learner:
    """How every honest agent turns episodes into a report."""

    architecture: Architecture
    estimator: Estimator
    momentum: float
    seed: int
    members: Ints | None = None
    """In an ensemble, the member that each agent trains."""
    critic: int = 0
    trace: float = 1.0
    horizon: int = 0

    @classmethod
    def from_options(cls, options: Options, architecture: Architecture) -> Self:
        """Outside an ensemble, it reads only the seed and LEARNING_OPTIONS."""
        from medianrl.algorithms.ensemble import draw_members

        estimator = Estimator(NAMES.index(options.estimator), options.gamma, options.baseline, options.step_bonus)
        critic = options.critic, options.trace, options.horizon or 0
        return cls(architecture.member, estimator, options.momentum, options.seed, draw_members(options), *critic)

    @cached_property
    def _packing(self) -> Packing:
        return Packing(self.architecture)

    def report(
        self,
        simulator: Simulator,
        request: Request,
        agents: Ints,
        state: State,
        mode: int = SAMPLED,
        reward_scale: float = 1.0,
    ) -> tuple[Answers, State]:
        """Play the request and answer it. `agents` must be in order, and `state` is empty or has a row for each."""
        critics = state.get("critic", np.zeros((len(agents), self.critic))) if self.critic else None
        return self._answer(
            request, agents, self.experience(simulator, request, agents, mode, reward_scale, critics), state
        )

    def experience(
        self,
        simulator: Simulator,
        request: Request,
        agents: Ints,
        mode: int = SAMPLED,
        reward_scale: float = 1.0,
        critics: Floats | None = None,
    ) -> Experience:
        """In an ensemble, each agent plays its own member's row of the parameters."""
        if self.members is not None:
            alone, members, parts = replace(self, members=None), self.members[agents], []
            for member in np.unique(members):
                asked, own = request._replace(params=request.params[member]), members == member
                theirs = None if critics is None else critics[own]
                parts.append(alone.experience(simulator, asked, agents[own], mode, reward_scale, theirs))
            return _joined(parts, members.argsort(kind="stable").argsort())
        network, stream = self._packing.network(request.params, request.scaling), self._stream("training", request)
        estimator = self.estimator._replace(reward_scale=float(reward_scale))
        job = Job(
            network, stream, agents, request.episodes, mode, estimator, request.scaling.shape[1] * request.measuring
        )
        if critics is not None:
            job = job._replace(critics=Critics(critics, self.trace, self.horizon))
        return self._gather(simulator, job)

    def correction(
        self, simulator: Simulator, request: Request, earlier: Floats, per_step: bool
    ) -> tuple[Experience, list[Floats]]:
        """A server's own episodes: their gradient less their importance-weighted one at `earlier`, and the weights."""
        now, then = (self._packing.network(params, request.scaling) for params in (request.params, earlier))
        stream, agents = self._stream("server", request), np.zeros(1, np.int64)
        weights: list[Floats] = []
        job = Job(now, stream, agents, request.episodes, SAMPLED, self.estimator, 0, Earlier(then, per_step, weights))
        return self._gather(simulator, job), weights

    def _stream(self, purpose: str, request: Request) -> int:
        return stream_key(self.seed, purpose, request.round)

    def _gather(self, simulator: Simulator, job: Job) -> Experience:
        packing, agents = self._packing, job.agents
        size, end = len(packing.positions), len(packing.positions) + 2 * job.measured
        extras = 2 * job.measured + (equations_size(self.critic) if job.critics else 0)
        positions = np.concatenate([packing.positions, packing.size + np.arange(extras)])
        sums, returns, steps = np.zeros((len(agents), len(positions))), np.zeros(len(agents)), np.zeros(len(agents))
        failures: dict[int, str] = {}
        for played in simulator.play(job):
            rows = agents.searchsorted(played.groups[:, 0])
            if played.failure:
                failures.setdefault(int(played.groups[0, 0]), played.failure)
                steps[rows] += played.lengths.sum()
            else:
                _add_groups(rows, *played[:4], positions, size, end, sums, returns, steps)
        episodes = len(job.episodes)
        gradients, moments = sums[:, :size] / episodes, sums[:, size:end]
        moments[:, 1::2] /= np.maximum(steps, 1)[:, None]
        return Experience(gradients, returns / episodes, moments, sums[:, end:], int(steps.sum()), failures)

    def _answer(self, request: Request, agents: Ints, learnt: Experience, state: State) -> tuple[Answers, State]:
        usable = ~np.isin(agents, list(learnt.failures)) if learnt.failures else np.ones(len(agents), bool)
        gradients, lasting = learnt.gradients, not self.architecture.awaits_scaling(request.scaling)
        if self.momentum and lasting:
            gradients, smoothed = smooth(self.momentum, gradients, usable, state)
            state = state | smoothed
        if learnt.equations.size and lasting:
            state = state | refit(state, learnt.equations, self.critic, usable)
        means, variances, returns = learnt.moments[:, 0::2], learnt.moments[:, 1::2], learnt.returns.tolist()
        reports: dict[int, Report] = {}
        for row, agent in enumerate(agents.tolist()):
            if agent not in learnt.failures:
                report: Report = {"round": request.round, "gradient": gradients[row], "mean_return": returns[row]}
                reports[agent] = report
                if request.measuring:
                    report["observation_mean"], report["observation_variance"] = means[row], variances[row]
        return Answers(reports, learnt.failures, learnt.steps), state


def _joined(parts: list[Experience], order: Ints) -> Experience:
    *fields, steps, failures = zip(*parts, strict=True)
    rows = (np.concatenate(arrays)[order] for arrays in fields)
    return Experience._make([*rows, sum(steps), dict(ChainMap(*failures))])


@kernel
def _add_groups(
    rows: Ints,
    groups: Ints,
    episode_returns: Floats,
    lengths: Ints,
    packed: Floats,
    positions: Ints,
    moments_start: int,
    moments_end: int,
    sums: Floats,
    returns: Floats,
    steps: Floats,
) -> None:
    """Add to each agent's sums in one fixed order, however the groups fell into blocks."""
    first = 0
    for group in range(len(groups)):
        row, count = rows[group], groups[group, 2]
        before = steps[row]
        for episode in range(first, first + count):
            returns[row] += episode_returns[episode]
            steps[row] += lengths[episode]
        for start, end in ((0, moments_start), (moments_end, len(positions))):
            for index in range(start, end):
                sums[row, index] += packed[group, positions[index]]
        share = 1 - before / steps[row]
        for index in range(moments_start, moments_end, 2):  # as Chan, Golub and LeVeque merge them
            gap = packed[group, positions[index]] - sums[row, index]
            sums[row, index] += share * gap
            sums[row, index + 1] += packed[group, positions[index + 1]] + before * share * gap * gap
        first += count


def smooth(momentum: float, gradients: Floats, usable: NDArray[np.bool_], state: State) -> tuple[Floats, State]:
    """What to report, and the next state. A gradient that is not usable or not finite leaves its agent's as it was."""
    means = state["mean"] if "mean" in state else np.zeros(gradients.shape)
    weights = state["weight"].copy() if "weight" in state else np.zeros(len(gradients))
    smoothed, taken = np.empty(gradients.shape), usable.copy()
    all_taken = _blend(momentum, gradients, means, weights, smoothed, taken)
    return smoothed, {"mean": smoothed if all_taken else np.where(taken[:, None], smoothed, means), "weight": weights}


@kernel
def _blend(
    momentum: float, gradients: Floats, means: Floats, weights: Floats, smoothed: Floats, taken: NDArray[np.bool_]
) -> bool:
    all_taken = True
    for agent in range(len(gradients)):
        weight, finite = momentum * weights[agent] + 1, True
        for k in range(gradients.shape[1]):
            smoothed[agent, k] = means[agent, k] + (gradients[agent, k] - means[agent, k]) * (1 / weight)
            finite &= abs(gradients[agent, k]) < np.inf
        taken[agent] &= finite
        all_taken &= taken[agent]
        if taken[agent]:
            weights[agent] = weight
    return all_taken
