"""The REINFORCE learner: how an honest agent turns whole episodes into a report."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import AgentFailure
from medianrl.core.messages import Fields, Replies, Request
from medianrl.core.streams import stream_key
from medianrl.engine.compiling import kernel
from medianrl.learners.base import Learner, observed_moments, replies_from, row_by_row
from medianrl.learners.critic import equations_size, refit, temporal_differences
from medianrl.learners.estimators import NAMES, Estimator, weigh_steps
from medianrl.models.model import Batch, Model, Policy
from medianrl.options.plugins import checked_reals, label
from medianrl.sampling.sampler import Job, Sampler

_NOTHING = np.empty((0, 0))


def report_fields(model: Model, measuring: bool, counting: bool = False) -> Fields:
    """What this learner can report: with or without the moments of its observations, and the count of its steps."""
    moments = dict.fromkeys(("observation_mean", "observation_variance") * measuring, (model.observations.size,))
    return {"gradient": (model.size,), "mean_return": (), **moments, **dict.fromkeys(["steps"] * counting, ())}


class _Sums(NamedTuple):
    """Sums over episodes, with a row per group or per agent."""

    gradients: Floats
    moments: Floats = _NOTHING
    """Each observed number's mean, then its summed squared offsets from that."""
    equations: Floats = _NOTHING
    """The critic's."""


class Episodes(NamedTuple):
    """Up to 128 episodes of one agent. Past an episode's end, rewards and weights are zero."""

    rewards: Floats
    """[step, episode]"""
    lengths: Ints
    weights: Floats
    """[step, episode]: what the estimator gives each step."""


class Reinforce(Learner):
    reads: ClassVar[tuple[str, ...]] = (
        *("estimator", "gamma", "baseline", "step_bonus", "momentum", "critic", "critic_steps", "trace", "horizon"),
    )
    weigh: Callable[[Episodes], Any] | None = None
    """A subclass's method, which gives each step a weight of its own."""

    def offers(self) -> Fields:
        return report_fields(self.model, measuring=True, counting=True)

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        if request.rows is not None:
            return row_by_row(self, request, agents, state, sampler)
        options, measuring = self.options, "observation_mean" in request.fields
        job = self.job("training", request, agents)._replace(measuring=measuring)
        critics = state.get("critic", np.zeros((len(agents), options.critic)))
        summed = partial(self._sum_batch, job, critics)
        sums, returns, steps, failures = _sum_by_agent(sampler, job, summed, self._sizes(job, options.critic))

        gradients = sums.gradients / len(job.episodes)
        usable = np.array([agent not in failures for agent in agents.tolist()])
        if not self.model.awaits_scaling(request.scaling):
            if options.momentum:
                gradients, state = _with_momentum(options.momentum, gradients, usable, state)
            if options.critic:
                state = state | refit(state, sums.equations, options.critic, usable)

        columns = {"gradient": gradients, "mean_return": (returns / len(job.episodes)).tolist()}
        columns["steps"], columns["observation_mean"] = steps, sums.moments[:, 0::2]
        columns["observation_variance"] = sums.moments[:, 1::2] / np.maximum(steps, 1)[:, None]
        return replies_from(request, agents, columns, failures, int(steps.sum())), state

    def _sum_batch(self, job: Job, critics: Floats, batch: Batch) -> _Sums:
        """Weigh the steps, and sum their scores."""
        options, trace = self.options, batch.tape or self.model.trace(job.policy, batch, job.mode)
        rewards, equations, estimator = batch.rewards, _NOTHING, self._estimator
        if options.critic:
            own = critics[job.agents.searchsorted(batch.groups[:, 0])]
            rewards, equations = temporal_differences(batch, trace.inputs(), own, estimator, options)
            estimator = estimator._replace(gamma=estimator.gamma * options.trace, step_bonus=0.0)
        weights = weigh_steps(estimator, batch.groups, rewards, batch.lengths)
        gradients = trace.gradients(self._reweighed(batch, weights))
        return _Sums(gradients, _moments(batch) if job.measuring else _NOTHING, equations)

    def _reweighed(self, batch: Batch, weights: Floats) -> Floats:
        if not self.weigh:
            return weights
        assert batch.rewards is not None
        for count, end in zip(batch.groups[:, 2], batch.groups[:, 2].cumsum(), strict=True):
            lengths = batch.lengths[end - count : end]
            own, live = np.s_[: lengths.max(), end - count : end], np.arange(lengths.max())[:, None] < lengths
            episodes = Episodes(np.where(live, batch.rewards[own], np.float64(0)), lengths.copy(), weights[own].copy())
            weights[own] = checked_reals(f"learner {label(self.weigh)}", self.weigh(episodes), live.shape)
        return weights

    def combination(
        self, job: Job, sampler: Sampler, terms: Sequence[tuple[float, Floats | None]], per_step: bool = False
    ) -> Combination:
        """Play the job, and add up each term's factor times w g(its parameters). None stands for the job's own.

        w is the importance weight of each step, or of each episode.
        """
        ratios = []

        def combine(batch: Batch) -> _Sums:
            tape: Any = batch.tape or self.model.trace(job.policy, batch, job.mode)
            weights, total = weigh_steps(self._estimator, batch.groups, batch.rewards, batch.lengths), 0.0
            for index, (factor, params) in enumerate(terms, 1):
                own = tape
                if params is not None:
                    network = self.model.pack(params, job.policy.scaling)
                    own, ratio = (tape if index == len(terms) else tape.copy()).under(network, per_step)
                    ratios.append(ratio)
                total = total + factor * own.gradients(weights)
            return _Sums(np.asarray(total))

        sums, returns, steps, failures = _sum_by_agent(sampler, job, combine, self._sizes(job, 0))
        weight = float(np.concatenate(ratios).mean()) if ratios else 1.0
        return Combination(sums.gradients / len(job.episodes), returns / len(job.episodes), steps, failures, weight)

    def correction(
        self, request: Request, earlier: Floats, per_step: bool, sampler: Sampler
    ) -> tuple[Floats, float, int]:
        """For a server's own episodes: g(its parameters) - w g(the `earlier` ones), the mean of w, and the steps."""
        job = self.job("server", request, np.zeros(1, np.int64))
        found = self.combination(job, sampler, [(1.0, None), (-1.0, earlier)], per_step)
        for failure in found.failures.values():
            raise AgentFailure(f"the server's environment failed: {failure}")
        return found.gradients[0], found.mean_weight, int(found.steps[0])

    @property
    def _estimator(self) -> Estimator:
        options = self.options
        return Estimator(NAMES.index(options.estimator), options.gamma, options.baseline, options.step_bonus)

    def job(self, purpose: str, request: Request, agents: Ints) -> Job:
        policy = Policy(self.model, request.params, request.scaling)
        stream = stream_key(self.options.seed, purpose, request.round)
        return Job(policy, stream, agents, request.episodes, recording=True)

    def _sizes(self, job: Job, critic: int) -> tuple[int, ...]:
        return self.model.size, 2 * self.model.observations.size * job.measuring, equations_size(critic)


class Combination(NamedTuple):
    """Means over episodes, and the count of their steps, with a row for each agent."""

    gradients: Floats
    returns: Floats
    steps: Floats
    failures: dict[int, str]
    mean_weight: float


def _moments(batch: Batch) -> Floats:
    """The tape takes them during its backward pass. Recorded observations are in float64, and give more digits."""
    if batch.observations is None:
        return np.asarray(batch.tape.moments)
    seen = batch.observations[np.arange(len(batch.observations))[:, None] < batch.lengths]
    (mean,), (variance,) = observed_moments(seen[None])
    return np.column_stack([mean, len(seen) * variance]).reshape(1, -1)


def _sum_by_agent(
    sampler: Sampler, job: Job, sum_batch: Callable[[Batch], _Sums], sizes: tuple[int, ...]
) -> tuple[_Sums, Floats, Floats, dict[int, str]]:
    """Play the job. Gives each agent's sums, summed returns and steps, and the failures."""
    agents, failures = job.agents, dict[int, str]()
    totals = _Sums(*(np.zeros((len(agents), size)) for size in sizes))
    returns, steps = np.zeros(len(agents)), np.zeros(len(agents))

    def summarise(batch: Batch) -> tuple[Batch, _Sums | None]:
        return Batch(*batch[:3], failure=batch.failure), None if batch.failure else sum_batch(batch)

    for batch, sums in sampler.collect(job, summarise):
        rows = agents.searchsorted(batch.groups[:, 0])
        if sums:
            _add_groups(rows, batch.groups, batch.lengths, batch.returns, *sums, *totals, returns, steps)
        else:
            failures.setdefault(int(batch.groups[0, 0]), batch.failure or "")
            steps[rows] += batch.lengths.sum()
    return totals, returns, steps, failures


@kernel
def _add_groups(
    rows: Ints,
    groups: Ints,
    lengths: Ints,
    episode_returns: Floats,
    gradients: Floats,
    moments: Floats,
    equations: Floats,
    all_gradients: Floats,
    all_moments: Floats,
    all_equations: Floats,
    returns: Floats,
    steps: Floats,
) -> None:
    """Add each group to its agent's row, in one fixed order, however the groups fell into blocks."""
    first = 0
    for group in range(len(groups)):
        row, count = rows[group], groups[group, 2]
        before = steps[row]
        for episode in range(first, first + count):
            returns[row] += episode_returns[episode]
            steps[row] += lengths[episode]
        for own, total in ((gradients, all_gradients), (equations, all_equations)):
            for index in range(total.shape[1]):
                total[row, index] += own[group, index]
        share = 1 - before / steps[row]
        for index in range(0, all_moments.shape[1], 2):  # as Chan, Golub and LeVeque merge them
            gap = moments[group, index] - all_moments[row, index]
            all_moments[row, index] += share * gap
            all_moments[row, index + 1] += moments[group, index + 1] + before * share * gap * gap
        first += count


def _with_momentum(momentum: float, gradients: Floats, usable: NDArray[np.bool_], state: State) -> tuple[Floats, State]:
    """Each agent's running mean of its gradients, and the next state. One that is not usable or finite is left out.

    The agent keeps it: on the server, one corrupt message would spoil an honest row for many rounds.
    """
    means = state["mean"] if "mean" in state else np.zeros(gradients.shape)
    weights = state["weight"].copy() if "weight" in state else np.zeros(len(gradients))
    smoothed, taken = np.empty(gradients.shape), usable.copy()
    all_taken = _blend(momentum, gradients, means, weights, smoothed, taken)
    kept = smoothed if all_taken else np.where(taken[:, None], smoothed, means)
    return smoothed, state | {"mean": kept, "weight": weights}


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
