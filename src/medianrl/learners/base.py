"""What every learner offers, how its work is shared out by agent, and how much memory it takes."""

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from medianrl.core.arrays import Floats, Ints, State, rows_of
from medianrl.core.errors import InputError
from medianrl.core.messages import Fields, Replies, Request
from medianrl.engine.compiling import kernel
from medianrl.engine.lanes import WIDTH
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.learners.critic import critic_for, equations_size
from medianrl.models.model import Model
from medianrl.options.schema import Options
from medianrl.sampling.sampler import GROUP_LIMIT, MOST_REPLAYED, Sampler

STEPS_AT_ONCE = 8192
"""Segments go through the networks in groups of agents with about so many steps, which bounds the memory."""


class Learner(ABC):
    """An agent's side of an algorithm."""

    reads: ClassVar[tuple[str, ...]]
    """The options that it needs beside the seed. A fleet's server sends them to its agents."""
    plays_segments: bool = False
    """Whether episodes go on from round to round, so that an agent had best stay with one worker."""

    def __init__(self, model: Model, options: Options) -> None:
        # It keeps no others, since it is pickled for Ray's workers.
        self.options = Options.model_construct(
            **{name: getattr(options, name) for name in ("seed", "gamma", *self.reads)}
        )
        self.model = model

    @abstractmethod
    def offers(self) -> Fields:
        """All that it can report. A request asks for some or all of these."""

    def takes(self) -> Fields:
        """The `extras` that each request must hold."""
        return {}

    @abstractmethod
    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        """Answer the request for `agents`, which are in order. Each array of `state` has a row for each of them.

        The state is empty at first, or zeros for an agent that is first asked after others. An agent's report and next
        state do not depend on who else is in the call.
        """


class Wrapper(Learner):
    """A learner that adds something to another."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.model, self.options = learner, learner.model, learner.options
        self.plays_segments = learner.plays_segments

    def offers(self) -> Fields:
        return self.learner.offers()

    def takes(self) -> Fields:
        return self.learner.takes()


def row_by_row(
    learn: Callable[..., tuple[Replies, State]], request: Request, agents: Ints, state: State, sampler: Sampler
) -> tuple[Replies, State]:
    """For a request with several policies: the agents that play the same row go together."""
    assert request.rows is not None
    rows = request.rows[agents]
    parts = {row: np.flatnonzero(rows == row) for row in np.unique(rows)}
    shares = split(agents, state, list(parts.values()))
    results = [learn(request.of_row(row), *share, sampler) for row, share in zip(parts, shares, strict=True)]
    return merge(results, list(parts.values()))


def replies_from(
    request: Request, agents: Ints, columns: Mapping[str, Any], failures: dict[int, str], steps: int
) -> Replies:
    """From `columns`, which have a row for each agent."""
    reports = {
        agent: {"round": request.round} | {name: columns[name][row] for name in request.fields}
        for row, agent in enumerate(agents.tolist())
        if agent not in failures
    }
    return Replies(reports, failures, steps)


def split(agents: Ints, state: State, parts: Sequence[Ints]) -> list[tuple[Ints, State]]:
    """For each part, which lists places in `agents`: those agents, with their own state."""
    return [(agents[part], rows_of(state, part)) for part in parts]


def merge(results: Sequence[tuple[Replies, State]], parts: Sequence[Ints]) -> tuple[Replies, State]:
    """The results of the calls that `split` made, as those of one call."""
    (replies, states), order = zip(*results, strict=True), np.concatenate(parts).argsort()
    reports = dict(sorted(item for each in replies for item in each.reports.items()))
    failures = {agent: cause for each in replies for agent, cause in each.failures.items()}
    state = {name: np.concatenate(_rows_named(name, states, parts))[order] for name in ChainMap(*states[::-1])}
    return Replies(reports, failures, sum(each.steps for each in replies)), state


def _rows_named(name: str, states: Sequence[State], parts: Sequence[Ints]) -> list[Any]:
    """Zeros for the agents that lack the array, as those do whose environments have failed so far."""
    some = next(state[name] for state in states if name in state)
    if any(state.get(name, some).shape[1:] != some.shape[1:] for state in states):
        raise InputError(f"state: {name} must have the same shape for all agents")
    return [
        state[name] if name in state else np.zeros((len(part), *some.shape[1:]), some.dtype)
        for state, part in zip(states, parts, strict=True)
    ]


def observed_moments(rows: Floats) -> Floats:
    """The mean and the variance of each number of `rows[agent, step]`, as [2, agent, number]."""
    moments = np.zeros((2, len(rows), rows.shape[2]))
    _add_moments(rows, moments[0], moments[1])
    return moments


@kernel
def _add_moments(rows: Floats, means: Floats, variances: Floats) -> None:
    """Of the offsets from the first row, so that a reading far from zero keeps its digits."""
    agents, steps, size = rows.shape
    for agent in range(agents):
        first, mean, variance = rows[agent, 0], means[agent], variances[agent]
        for step in range(steps):
            for k in range(size):
                mean[k] += np.float64(rows[agent, step, k]) - first[k]
        for k in range(size):
            mean[k] /= steps
        for step in range(steps):
            for k in range(size):
                offset = np.float64(rows[agent, step, k]) - first[k] - mean[k]
                variance[k] += offset * offset
        for k in range(size):
            mean[k], variance[k] = first[k] + mean[k], variance[k] / steps


def memory_needs(
    model: Model, task: Task, horizon: int, agents: int, episodes: int, critic: int, workers: int, segment: int = 0
) -> dict[str, int]:
    """The bytes that a round takes on one machine, by cause. Episodes are played a group at a time."""
    busy, steps = min(workers, agents * math.ceil(episodes / GROUP_LIMIT)), task.planned_steps(horizon)
    # An agent's row is held in its report, its momentum, the attackers' view, the audit and the rule.
    # A worker packs and sends it.
    bytes_per_number = 8 * (10 * agents + 16 * busy)
    seen = model.observations.size * np.dtype(task.row_type).itemsize + 8 * model.memory_size + model.mask_size
    if segment:
        shared = critic_for(model)
        size, replayed = model.size + shared.size, min(horizon, MOST_REPLAYED) * model.actions.size
        return {
            f"agents, hidden: {agents:,} reports of {size:,} parameters": bytes_per_number * size,
            f"agents, segment: {agents:,} segments of {segment:,} steps": agents
            * (segment * 8 * (seen + 32) + 12 * replayed)
            + 3 * max(segment, STEPS_AT_ONCE) * (model.bytes_per_step + shared.bytes_per_step),
        }
    recorded = 0 if isinstance(task, CompiledTask) else 4 * seen * min(episodes, GROUP_LIMIT)
    lanes = min(max(episodes, 2 * WIDTH), GROUP_LIMIT) + WIDTH
    return {
        f"agents, hidden: {agents:,} reports of {model.size:,} parameters": bytes_per_number * model.size,
        f"agents, critic: {agents:,} critics": bytes_per_number * equations_size(critic)
        + 16 * critic * model.observations.width,
        f"horizon, hidden: recording episodes of {steps:,} steps": busy
        * steps
        * (lanes * (model.bytes_per_step + 12) + recorded),
    }
