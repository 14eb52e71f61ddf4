"""GM-FedREINFORCE's server: one batch per round, and a step along the aggregate of the reports."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted, Defence
from medianrl.algorithms.optimizers import SCHEDULES, Optimizer
from medianrl.algorithms.scaling import add_round, refolded, scaling_from
from medianrl.algorithms.trust_region import TrustRegion
from medianrl.core.arrays import Floats
from medianrl.core.messages import Request
from medianrl.core.streams import generator
from medianrl.models.mlp import Architecture
from medianrl.options.schema import Options

# Larger parameters could overflow the agents' float32 arithmetic.
_LARGEST_PARAMETER = 1e18


@dataclass(frozen=True)
class FedReinforce:
    options: Options
    architecture: Architecture
    defence: Defence
    optimizer: Optimizer

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        return ServerState(1, params, scaling, self.optimizer.start(len(params)), {}, {})

    def request(self, state: ServerState) -> Request:
        measuring = bool(self.options.scale_observations or self.options.max_kl)
        return Request(state.round, state.params, state.scaling, range(self.batch(state.round)), measuring)

    def batch(self, round: int) -> int:
        return self.options.episodes

    def update(self, state: ServerState, reports: Admitted) -> Update:
        """The step size is 0 below quorum, if stand-ins outvote the reports, and if the step would overflow."""
        figures = {"step_size": 0.0, "gradient_norm": math.nan, "converged": 1}
        if len(reports.agents) < self.defence.quorum:
            return Update(state._replace(round=state.round + 1), figures)

        aggregate, logged = self.defence.aggregate(
            reports.gradients, reports.agents, state.round, state.rule, self.batch(state.round)
        )
        only_measures = not state.moments and self.architecture.awaits_scaling(state.scaling)
        outvoted = "stand_ins" in logged and not aggregate.vector.any()
        state = self.measured(state, reports)
        with np.errstate(all="ignore"):
            figures["gradient_norm"] = math.sqrt(np.square(aggregate.vector).sum())
            if not (only_measures or outvoted):
                state, figures["step_size"] = self.follow(state, aggregate)
        figures["converged"] = int(aggregate.converged)
        return Update(
            self.rescaled(state._replace(round=state.round + 1, rule=aggregate.state)), figures, aggregate, logged
        )

    def follow(self, state: ServerState, aggregate: Aggregate) -> tuple[ServerState, float]:
        """The state after the round's steps, and their size."""
        return self.step(state, aggregate.vector)

    def step(self, state: ServerState, gradient: Floats) -> tuple[ServerState, float]:
        options = self.options
        assert options.step_size
        decay = SCHEDULES[options.schedule]((state.round - 1) / options.rounds)
        step_size, (move, memory) = options.step_size * decay, self.optimizer.direction(gradient, state.memory)
        if options.max_kl:
            probes = self._region.probes(state.moments["pooled"], generator(options.seed, "probes", state.round))
            step_size *= self._region.share(
                state.params, step_size * move, state.scaling, probes, options.max_kl * decay**2
            )
        params = state.params + step_size * move
        if np.abs(params).max() < _LARGEST_PARAMETER and all(np.isfinite(array).all() for array in memory.values()):
            return state._replace(params=params, memory=state.memory | memory), step_size
        return state, 0.0

    @cached_property
    def _region(self) -> TrustRegion:
        return TrustRegion(self.architecture)

    def measured(self, state: ServerState, reports: Admitted) -> ServerState:
        """With the round's moments added, if they were asked for."""
        if not reports.moments.size:
            return state
        absent = self.defence.stand_ins(len(reports.agents))
        return state._replace(moments=add_round(state.moments, reports.moments, self.options.scaling, absent))

    def rescaled(self, state: ServerState) -> ServerState:
        """With the scaling of its moments. After a warm start, the first layer undoes the change."""
        if not (self.options.scale_observations and state.moments):
            return state
        params, scaling = state.params, scaling_from(state.moments, self.options.scaling)
        if self.options.init is not None:
            params = refolded(self.architecture, params, state.scaling, scaling)
        return state._replace(params=params, scaling=scaling) if abs(params).max() < _LARGEST_PARAMETER else state
