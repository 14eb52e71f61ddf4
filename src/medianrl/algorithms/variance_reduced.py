"""FedPG-BR and ByzPG: after each aggregate, the server takes several steps, corrected by episodes of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.core.arrays import Floats
from medianrl.core.errors import AgentFailure
from medianrl.core.messages import Request
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.reinforce import Learner
from medianrl.sampling.evaluation import open_simulator
from medianrl.sampling.sampler import Simulator

Sampling = Callable[[Request, Floats, bool], tuple[Floats, float, int]]
"""Plays the request's episodes. Gives g(its parameters) - w g(the earlier ones), the mean of w, and the steps taken.

The flag asks for a weight w for each step instead of each episode.
"""
# The rivals run as their authors' code sets them up for CartPole.
_PLAIN = {"momentum": 0.0, "scale_observations": False, "optimizer": "adam", "schedule": "constant"}
_RIVAL = _PLAIN | {"estimator": "per-episode", "baseline": False, "gamma": 0.999}
PUBLISHED: dict[str, dict[str, object]] = {
    "fedpg-br": _RIVAL
    | {"episodes": 16, "step_size": 1e-3, "aggregator": "fedpg-filter", "importance": "step", "ratio_limit": 0.005},
    "byzpg": _RIVAL | {"episodes": 50, "step_size": 5e-4, "estimator": "gpomdp"},
    "ensemble": _RIVAL | {"episodes": 16, "step_size": 1e-3},
}


@dataclass(frozen=True)
class _VarianceReduced(FedReinforce):
    sample: Sampling
    recursive: ClassVar[bool]
    """Whether a correction builds on the step before, or on the round's first."""

    def last_step_chance(self, round: int) -> float:
        raise NotImplementedError

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        state = super().start(params, scaling)
        return state._replace(memory=state.memory | {"sampled": np.zeros(2, np.int64)})

    def update(self, state: ServerState, reports: Admitted) -> Update:
        update = super().update(state, reports)
        episodes, steps = update.state.memory["sampled"].tolist()
        return update._replace(figures=update.figures | {"server_episodes": episodes, "server_steps": steps})

    def follow(self, state: ServerState, aggregate: Aggregate) -> tuple[ServerState, float]:
        """The first step's correction is zero, so it samples nothing."""
        if aggregate.weights is not None and not aggregate.weights.any():  # the filter trusts no report
            return state, 0.0
        count, earlier, base = self.options.server_episodes, state.params, aggregate.vector
        draws = generator(self.options.seed, "server steps", state.round)
        state, step_size = self.step(state, base)
        for index in range(draws.geometric(self.last_step_chance(state.round)) - 1):
            request = Request(state.round, state.params, state.scaling, range(index * count, (index + 1) * count))
            correction, mean_weight, steps = self.sample(request, earlier, self.options.importance == "step")
            state = state._replace(memory=state.memory | {"sampled": state.memory["sampled"] + (count, steps)})
            if 0 < self.options.ratio_limit < abs(mean_weight - 1):
                break
            gradient = base + correction
            if self.recursive:
                earlier, base = state.params, gradient
            state, _ = self.step(state, gradient)
        return state, step_size


class FedPGBR(_VarianceReduced):
    """Fan et al. (2021). A round's batch is within a quarter of `episodes`: 12 to 20 for 16."""

    recursive = False

    def batch(self, round: int) -> int:
        spread = self.options.episodes // 4
        return self.options.episodes + int(generator(self.options.seed, "batch", round).integers(-spread, spread + 1))

    def last_step_chance(self, round: int) -> float:
        return self.options.server_episodes / (self.batch(round) + self.options.server_episodes)


class ByzPG(_VarianceReduced):
    """Jordan et al. (2024). A round lasts from one aggregate to the next."""

    recursive = True

    def last_step_chance(self, round: int) -> float:
        return self.options.refresh


class ServerSampler:
    """Opens nothing until it is called."""

    def __init__(self, task: Task, learner: Learner) -> None:
        self._task, self._learner = task, learner
        self._simulator: Simulator | None = None

    def __call__(self, request: Request, earlier: Floats, per_step: bool) -> tuple[Floats, float, int]:
        self._simulator = self._simulator or open_simulator(self._task, 1)
        learnt, weights = self._learner.correction(self._simulator, request, earlier, per_step)
        for failure in learnt.failures.values():
            raise AgentFailure(f"the server's environment failed: {failure}")
        return learnt.gradients[0], float(np.concatenate(weights).mean()), learnt.steps

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()
