"""The REINFORCE learner: how an honest agent turns whole episodes into a report."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import AgentFailure
from medianrl.core.messages import Fields, Replies, Request
from medianrl.core.streams import stream_key
from medianrl.engine.compiling import kernel
from medianrl.learners.base import Learner, merge, observed_moments, split
from medianrl.learners.critic import equations_size, refit, temporal_differences
from medianrl.learners.estimators import NAMES, Estimator, weigh_steps
from medianrl.models.model import RANDOM, SAMPLED, Batch, Model, Policy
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


class Reinforce(Learner):
    reads = ("estimator", "gamma", "baseline", "step_bonus", "momentum", "critic", "trace", "horizon")

    def offers(self) -> Fields:
        return report_fields(self.model, measuring=True, counting=True)

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        if request.rows is not None:
            return self._row_by_row(request, agents, state, sampler)
        options, tampering = self.options, request.tampering
        policy, stream = Policy(self.model, request.params, request.scaling), self._stream("training", request)
        mode, measuring = RANDOM if tampering.random_actions else SAMPLED, "observation_mean" in request.fields
        job = Job(policy, stream, agents, request.episodes, mode, recording=True, measuring=measuring)
        critics = state.get("critic", np.zeros((len(agents), options.critic)))
        summed = partial(self._sum_batch, job, self._estimator(tampering.reward_scale), critics)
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
        reports = {
            agent: {"round": request.round} | {name: columns[name][row] for name in request.fields}
            for row, agent in enumerate(agents.tolist())
            if agent not in failures
        }
        return Replies(reports, failures, int(steps.sum())), state

    def _row_by_row(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        """The agents that play the same row of the parameters go together."""
        assert request.rows is not None
        rows = request.rows[agents]
        parts = {row: np.flatnonzero(rows == row) for row in np.unique(rows)}
        requests = [request._replace(params=request.params[row], rows=None) for row in parts]
        shares = split(agents, state, list(parts.values()))
        results = [self(own, *share, sampler) for own, share in zip(requests, shares, strict=True)]
        return merge(results, list(parts.values()))

    def _sum_batch(self, job: Job, estimator: Estimator, critics: Floats, batch: Batch) -> _Sums:
        """Weigh the steps, and sum their scores."""
        options, trace = self.options, batch.tape or self.model.trace(job.policy, batch, job.mode)
        rewards, equations = batch.rewards, _NOTHING
        if options.critic:
            own, horizon = critics[job.agents.searchsorted(batch.groups[:, 0])], options.horizon or 0
            rewards, equations = temporal_differences(batch, trace.inputs(), own, estimator, options.trace, horizon)
            estimator = estimator._replace(gamma=estimator.gamma * options.trace, step_bonus=0.0)
        gradients = trace.gradients(weigh_steps(estimator, batch.groups, rewards, batch.lengths))
        return _Sums(gradients, _moments(batch) if job.measuring else _NOTHING, equations)

    def correction(
        self, request: Request, earlier: Floats, per_step: bool, sampler: Sampler
    ) -> tuple[Floats, float, int]:
        """For a server's own episodes: g(its parameters) - w g(the `earlier` ones), the mean of w, and the steps taken.

        The importance weight w is that of each step, or of each episode.
        """
        policy, then = (Policy(self.model, params, request.scaling) for params in (request.params, earlier))
        job = Job(policy, self._stream("server", request), np.zeros(1, np.int64), request.episodes, recording=True)
        ratios = []

        def difference(batch: Batch) -> _Sums:
            tape: Any = batch.tape or self.model.trace(policy, batch, job.mode)
            weights = weigh_steps(self._estimator(), batch.groups, batch.rewards, batch.lengths)
            gradients = tape.gradients(weights)
            tape, own_ratios = tape.under(then.packed, per_step)
            ratios.append(own_ratios)
            return _Sums(gradients - tape.gradients(weights))

        sums, _, steps, failures = _sum_by_agent(sampler, job, difference, self._sizes(job, 0))
        for failure in failures.values():
            raise AgentFailure(f"the server's environment failed: {failure}")
        return sums.gradients[0] / len(job.episodes), float(np.concatenate(ratios).mean()), int(steps[0])

    def _estimator(self, reward_scale: float = 1.0) -> Estimator:
        options = self.options
        return Estimator(
            NAMES.index(options.estimator), options.gamma, options.baseline, options.step_bonus, reward_scale
        )

    def _stream(self, purpose: str, request: Request) -> int:
        return stream_key(self.options.seed, purpose, request.round)

    def _sizes(self, job: Job, critic: int) -> tuple[int, ...]:
        return self.model.size, 2 * self.model.observations.size * job.measuring, equations_size(critic)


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
