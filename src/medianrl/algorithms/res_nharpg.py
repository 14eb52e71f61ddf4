"""Res-NHARPG (Ganesh et al., 2024): each agent keeps a gradient that it carries along with Hessian-vector products."""

import math

import numpy as np

from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import RIVAL_DEFAULTS, STEPPING, FedReinforce, within_budget
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.messages import Fields, Replies, Request
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.reinforce import Combination, Reinforce
from medianrl.options.schema import Options
from medianrl.sampling.sampler import Sampler

# The length of a central difference's step: well above float32's rounding, and short enough to be linear.
_NUDGE = 2e-3


def _eta(options: Options, round: int) -> float:
    return options.eta or 2 / (round + 2)


class HessianAided(Reinforce):
    """It plays half of its episodes with the policy, and half with one between that and the policy before."""

    reads = ("estimator", "gamma", "baseline", "step_bonus", "horizon", "momentum", "eta")

    def takes(self) -> Fields:
        return {"last_move": (self.model.size,)}

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        half = max(len(request.episodes) // 2, 1)
        request = request._replace(episodes=request.episodes[:half])
        fresh, _ = super().__call__(request._replace(fields={**request.fields, "steps": ()}), agents, {}, sampler)
        change = self.change(request, agents, sampler)

        eta, kept = _eta(self.options, request.round), state.get("direction", np.zeros(change.gradients.shape)).copy()
        failures, reports = fresh.failures | change.failures, {}
        for row, agent in enumerate(agents.tolist()):
            if agent not in failures:
                report = fresh.reports[agent]
                carried = kept[row] + change.gradients[row] if state else report["gradient"]
                direction = (1 - eta) * carried + eta * report["gradient"]
                kept[row] = direction if np.isfinite(direction).all() else 0
                report |= {"gradient": direction, "steps": report["steps"] + change.steps[row]}
                reports[agent] = {name: report[name] for name in ("round", *request.fields)}
        return Replies(reports, failures, fresh.steps + int(change.steps.sum())), {"direction": kept}

    def change(self, request: Request, agents: Ints, sampler: Sampler) -> Combination:
        """An unbiased estimate of how the last move u has changed the gradient: <s, u> g + H u.

        That is the derivative of the importance-weighted gradient along u, at a uniform point of the move.
        """
        move = request.extras["last_move"]
        between = request.params - generator(self.options.seed, "between", request.round).random() * move
        share = _NUDGE / (math.hypot(*move) or math.inf)
        terms = [(sign / (2 * share or math.inf), between + sign * share * move) for sign in (1, -1)]
        return self.combination(self.job("between", request._replace(params=between), agents), sampler, terms)


class ResNHARPG(FedReinforce):
    own_options = ("episodes", "estimator", "baseline", *STEPPING, "eta", "outgoing")
    takes_critic, takes_modules, learner_type = False, False, HessianAided

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        """Those of its authors' program for CartPole."""
        options = options.with_defaults(activation="relu") if options.init is None else options
        options = options.with_defaults(**RIVAL_DEFAULTS | {"episodes": 1, "step_size": 0.005})
        return within_budget(options, task).with_defaults(rounds=1000)

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        state = super().start(params, scaling)
        return state._replace(memory=state.memory | {"last_move": np.zeros(len(params))})

    def batch(self, round: int) -> int:
        return 2 * self.options.episodes

    def request(self, state: ServerState) -> Request:
        return super().request(state)._replace(extras={"last_move": state.memory["last_move"]})

    def decay(self, state: ServerState) -> float:
        return super().decay(state) * (1 if self.options.eta else _eta(self.options, state.round))

    def update(self, state: ServerState, reports: Admitted) -> Update:
        update = super().update(state, reports)
        memory = update.state.memory | {"last_move": update.state.params - state.params}
        return update._replace(state=update.state._replace(memory=memory))
