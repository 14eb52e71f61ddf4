"""Measurement that liars cannot touch: fresh episodes in the honest agents' environments, played by the simulation."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from medianrl.algorithms.base import ServerState
from medianrl.core import machine
from medianrl.core.arrays import Floats
from medianrl.core.errors import AgentFailure
from medianrl.core.streams import stream_key
from medianrl.envs.task import Task
from medianrl.models.model import Policy
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler, returns_from
from medianrl.sampling.sampler import Sampler


class Evaluator:
    def __init__(self, options: Options, task: Task) -> None:
        self._options, self._task = options, task
        # Redrawn attackers, like a fleet in which all attack, leave no agent more honest than another.
        self._honest = range((options.attackers == "fixed" and options.agents - options.byzantine) or options.agents)

    @cached_property
    def _sampler(self) -> Sampler:
        return open_sampler(self._task, self._options.workers or machine.cores())

    def is_due(self, before: ServerState, after: ServerState, is_at_target: bool) -> bool:
        """The last round always is."""
        if not (every := self._options.evaluate_every):
            return False
        if is_at_target or after.share_of(self._options) >= 1:
            return True
        if every >= 1:
            return before.round % every == 0
        then, now = (int(state.share_of(self._options) / every + 1e-9) for state in (before, after))
        return now > then

    def returns(self, policy: Policy, peers: Sequence[Policy], episodes: int, purpose: str = "evaluation") -> Floats:
        """[agent, episode]. It has one row for all honest agents, if they share their task and their policy."""
        stream, differ = stream_key(self._options.seed, purpose), self._task.agents_differ
        if not peers:
            agents = self._honest if differ else [0]
            return returns_from(self._sampler, policy, stream, agents, episodes, self._options.greedy)
        plays = {(peers[agent].params.tobytes(), agent * differ): peers[agent] for agent in self._honest}
        return np.vstack(
            [
                returns_from(self._sampler, own, stream, [agent], episodes, self._options.greedy)
                for (_, agent), own in plays.items()
            ]
        )

    def point(self, policy: Policy, peers: Sequence[Policy]) -> float:
        """One of the learning curve's. Each meets the same noise, and none meets that of the final score."""
        episodes = -(-self._options.curve_episodes // (len(self._honest) if self._task.agents_differ else 1))
        try:
            return float(scored(self.returns(policy, peers, episodes, "curve"), peers).mean())
        except AgentFailure:  # training bears an environment that fails now and then, so this must too
            return math.nan

    def close(self) -> None:
        if "_sampler" in vars(self):
            self._sampler.close()


def scored(returns: Floats, peers: Sequence[Policy]) -> Floats:
    """The episodes that count: all, or without a server those of the worst agent."""
    return returns[returns.mean(axis=1).argmin()] if peers else returns
