"""FedPG-BR and ByzPG: after each aggregate, the server takes several steps, corrected by episodes of its own."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import EPISODIC, RIVAL_DEFAULTS, STEPPING, FedReinforce, within_budget
from medianrl.algorithms.root import ServerPlayer
from medianrl.core.arrays import Floats
from medianrl.core.messages import Request
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.reinforce import Reinforce
from medianrl.options.schema import Options


class _VarianceReduced(FedReinforce):
    can_serve = takes_critic = takes_modules = False
    learner: Reinforce
    published: ClassVar[dict[str, Any]]
    """The settings of its authors' code for CartPole."""
    recursive: ClassVar[bool]
    """Whether a correction builds on the step before, or on the round's first."""

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        return within_budget(options.with_defaults(**RIVAL_DEFAULTS | cls.published), task)

    @abstractmethod
    def last_step_chance(self, round: int) -> float: ...

    @cached_property
    def _player(self) -> ServerPlayer:
        return ServerPlayer(self.task, self.learner)

    def correction(self, request: Request, earlier: Floats) -> tuple[Floats, float, int]:
        return self.learner.correction(request, earlier, self.options.importance == "step", self._player.sampler)

    def close(self) -> None:
        self._player.close()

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
            request = self.request(state)._replace(episodes=range(index * count, (index + 1) * count))
            correction, mean_weight, steps = self.correction(request, earlier)
            memory = state.memory | {"sampled": state.memory["sampled"] + (count, steps)}
            state = state._replace(memory=memory, steps=state.steps + steps / self.options.agents)
            if 0 < self.options.ratio_limit < abs(mean_weight - 1):
                break
            gradient = base + correction
            if self.recursive:
                earlier, base = state.params, gradient
            state, _ = self.step(state, gradient)
        return state, step_size


class FedPGBR(_VarianceReduced):
    """Fan et al. (2021). A round's batch is within a quarter of `episodes`: 12 to 20 for 16."""

    own_options = (*EPISODIC, *STEPPING, "server_episodes", "importance", "ratio_limit", "participation", "outgoing")
    published: ClassVar = {"aggregator": "fedpg-filter", "importance": "step", "ratio_limit": 0.005}
    recursive = False

    def batch(self, round: int) -> int:
        spread = self.options.episodes // 4
        return self.options.episodes + int(generator(self.options.seed, "batch", round).integers(-spread, spread + 1))

    def last_step_chance(self, round: int) -> float:
        return self.options.server_episodes / (self.batch(round) + self.options.server_episodes)


class ByzPG(_VarianceReduced):
    """Jordan et al. (2024). A round lasts from one aggregate to the next."""

    own_options = (*EPISODIC, *STEPPING, "server_episodes", "importance", "refresh", "participation", "outgoing")
    published: ClassVar = {"episodes": 50, "step_size": 5e-4, "estimator": "gpomdp"}
    recursive = True

    def last_step_chance(self, round: int) -> float:
        return self.options.refresh
