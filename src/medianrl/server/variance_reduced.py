"""FedPG-BR and ByzPG: after each aggregate, the server takes several steps, corrected by episodes of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from medianrl.aggregators.rule import Aggregate
from medianrl.arrays import Floats
from medianrl.messages import Request
from medianrl.server.admission import Admitted
from medianrl.server.algorithm import ServerState, Update
from medianrl.server.fedreinforce import FedReinforce
from medianrl.streams import generator

Sampling = Callable[[Request, Floats, bool], tuple[Floats, float, int]]
"""Plays the request's episodes. Gives g(its parameters) - w g(the earlier ones), the mean of w, and the steps taken.

The flag asks for a weight w for each step instead of each episode.
"""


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
