"""GM-FedREINFORCE (Singh and Tali, 2023): one batch per round, and a step along the aggregate of the gradients."""

import math
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from medianrl.aggregators.audit import Look, Whiten
from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.base import NO_STEP, SCALED_CLIP, Algorithm, ServerState, Update
from medianrl.algorithms.defence import Admitted, build_defence, middle
from medianrl.algorithms.optimizers import SCHEDULES, choose_optimizer, draw_probes, share_within
from medianrl.algorithms.scaling import add_round, scaling_from
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.core.messages import Fields, Request
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.base import Learner
from medianrl.models.mlp import MLP
from medianrl.models.model import Model
from medianrl.options.plugins import label
from medianrl.options.schema import MOST_ROUNDS, Options

EPISODIC = ("episodes", "estimator", "baseline", "momentum", "critic", "critic_steps")
STEPPING = ("optimizer", "step_size", "schedule", "steps_per_agent")
SAFEGUARDS = ("max_kl", "stand_ins", "guard")
SAVINGS = ("participation", "outgoing", "local_steps")
# What the rivals' authors use for CartPole, unless a rival says otherwise.
RIVAL_DEFAULTS: dict[str, Any] = {
    **{"episodes": 16, "gamma": 0.999, "estimator": "per-episode", "baseline": False, "momentum": 0.0},
    **{"scale_observations": False, "optimizer": "adam", "step_size": 1e-3, "schedule": "constant"},
}
# Larger parameters could overflow the agents' float32 arithmetic.
_LARGEST_PARAMETER = 1e18
_LEAST_NOISE = 0.02


def with_guards(options: Options) -> Options:
    """The defaults of the audit, the stand-ins, the trust region and the guard."""
    # A quorum below a majority asks for steps on fewer reports than stand-ins would ever allow.
    # A sample needs them whatever its quorum, or its liars could be a majority.
    is_low = options.asked == options.agents >= 2 * (options.quorum or options.agents)
    stand_ins = options.aggregator == "geometric-median" and not is_low
    # A step size above any preset's asks for large steps.
    max_kl = 0.0 if options.init is None else 0.5 if (options.step_size or 0) > 0.02 else 0.002
    audit = options.given("aggregator") is None and (options.agents > 2 or options.forever) and options.tolerate != 0
    options = options.with_defaults(schedule="constant") if options.forever else options
    return options.with_defaults(audit=audit, stand_ins=stand_ins, max_kl=max_kl, guard=options.init is not None)


def steady_share(options: Options) -> float:
    """Of the default step size. A run without end has no decay to settle it."""
    return 0.3 if options.forever else 1.0


def within_budget(options: Options, task: Task) -> Options:
    """With `steps_per_agent`, batches are small enough for a hundred rounds, and the budget alone ends the run."""
    if not (budget := options.steps_per_agent):
        return options
    episodes = min(max(budget // (100 * task.planned_steps(task.horizon) * options.local_steps), 2), options.episodes)
    return options.with_defaults(episodes=episodes, rounds=min(budget * options.agents // options.asked, MOST_ROUNDS))


def wanted_fields(learner: Learner, options: Options) -> Fields:
    """All that the learner offers, but for what this run has no use for."""
    unwanted = (
        {"observation_mean", "observation_variance"} if not (options.scale_observations or options.max_kl) else set()
    )
    unwanted |= set() if options.steps_per_agent else {"steps"}
    return {name: shape for name, shape in learner.offers().items() if name not in unwanted}


class FedReinforce(Algorithm):
    own_options: ClassVar[tuple[str, ...]] = (*EPISODIC, *STEPPING, *SAFEGUARDS, *SAVINGS, "forever")
    can_serve = takes_critic = takes_audit = takes_modules = scales_observations = True

    def __init__(self, options: Options, task: Task, model: Model, agents: int) -> None:
        self.options, self.task, self.model = options, task, model
        self.learner = self.learner_type(model, options)
        self.fields = wanted_fields(self.learner, options)
        self.optimizer, self.defence = choose_optimizer(options.optimizer, model), build_defence(options, agents)

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        # Every weight moves about one step size, so a wider layer's output moves farther. RMSprop moves it most.
        step_size = min(0.16 / max(options.hidden), 0.01) if options.hidden else 0.05
        step_size *= 1 if options.optimizer == "rmsprop" else 2
        # An agent that is seldom asked forgets as much in a round as any other.
        options = options.with_defaults(momentum=Options().momentum ** (options.agents / options.asked))
        return within_budget(with_guards(options), task).with_defaults(step_size=step_size * steady_share(options))

    @classmethod
    def build(cls, options: Options, task: Task, model: Model) -> Algorithm:
        return cls(options, task, model, options.agents)

    @classmethod
    def input_bound(cls, options: Options) -> float:
        """A run has too few rounds for the audit to catch a gentle backdoor in time, so triggers get less leverage."""
        return 3.0 if options.audit else SCALED_CLIP

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        return ServerState(1, params, scaling, self.optimizer.start(len(params)), {}, {})

    def request(self, state: ServerState) -> Request:
        episodes = range(self.batch(state.round))
        return Request(state.round, state.params, state.scaling, episodes, self.fields, extras=self.local_step(state))

    def local_step(self, state: ServerState, critic: float = 0.0) -> dict[str, Floats]:
        """What agents that take local steps need to know. `critic` is a shared critic's step size."""
        if self.options.local_steps == 1:
            return {}
        size = (self.options.step_size or 0) * state.pace
        sizes = [size, 0, 0] if self.options.optimizer == "sgd" else [0, size, critic]
        return {"local_step": self.decay(state) * np.array(sizes)}

    def batch(self, round: int) -> int:
        """The episodes that each agent plays."""
        return self.options.episodes * self.options.local_steps

    def done(self, state: ServerState) -> float:
        """The share of the schedule that lies behind."""
        return state.share_of(self.options)

    def update(self, state: ServerState, reports: Admitted) -> Update:
        """The step size is 0 below quorum, if stand-ins outvote the reports, and if the step would overflow."""
        figures = dict(NO_STEP)
        if len(reports.agents) < self.defence.quorum:
            return Update(state._replace(round=state.round + 1), figures)

        look = Look(whiten=self.whitening(state))
        aggregate, logged = self.defence.judge(reports, state.round, state.rule, look, self.batch(state.round))
        only_measures = not state.moments and self.model.awaits_scaling(state.scaling)
        outvoted = "stand_ins" in logged and not aggregate.vector.any()
        state = self.measured(state, reports)
        with np.errstate(all="ignore"):
            figures["gradient_norm"] = math.sqrt(np.square(aggregate.vector).sum())
            if not (only_measures or outvoted):
                state, figures["step_size"] = self.followed(state, aggregate)
        figures["converged"] = int(aggregate.converged)
        return Update(
            self.rescaled(state._replace(round=state.round + 1, rule=aggregate.state)), figures, aggregate, logged
        )

    def whitening(self, state: ServerState) -> Whiten | None:
        whiten = self.optimizer.whiten
        return partial(whiten, state.memory) if whiten and state.memory["steps"] else None

    def follow(self, state: ServerState, aggregate: Aggregate) -> tuple[ServerState, float]:
        """The state after the round's steps, and their size."""
        return self.step(state, aggregate.vector)

    def followed(self, state: ServerState, aggregate: Aggregate) -> tuple[ServerState, float]:
        """`follow`, which may be the user's, with its result checked."""
        match self.follow(state, aggregate):
            case ServerState(params=np.ndarray(shape=state.params.shape)) as following, Real() as size:
                return following, float(size)
        raise InputError(
            f"algorithm {label(type(self))}: follow must return (state, step size), as step does,"
            f" with {len(state.params)} numbers in state.params"
        )

    def step(self, state: ServerState, gradient: Floats) -> tuple[ServerState, float]:
        """One step of the optimiser, and its size."""
        return self.moved(state, *self.direction(state, gradient))

    def direction(self, state: ServerState, gradient: Floats) -> tuple[Floats, State]:
        if (shape := np.shape(gradient)) != (needed := self.fields["gradient"]):
            raise InputError(f"algorithm {label(type(self))}: step needs a gradient of shape {needed}, not {shape}")
        return self.optimizer.direction(np.asarray(gradient, np.float64), state.memory)

    def decay(self, state: ServerState) -> float:
        return 1.0 if self.options.forever else SCHEDULES[self.options.schedule](min(self.done(state), 1))

    def moved(self, state: ServerState, move: Floats, memory: State) -> tuple[ServerState, float]:
        """The state after the policy's `move` is scaled to a step, and its size. If it overflows, nothing changes."""
        options, decay = self.options, self.decay(state) * state.pace
        step_size = (options.step_size or 0) * decay * options.local_steps
        if options.max_kl:
            probes = draw_probes(self.model, state.moments["pooled"], generator(options.seed, "probes", state.round))
            step_size *= share_within(
                self.model, state.params, step_size * move, state.scaling, probes, options.max_kl * decay**2
            )
        params = state.params + step_size * move
        if self.options.forever:
            self._keep_exploring(params, state.params)
        if np.abs(params).max() < _LARGEST_PARAMETER and all(np.isfinite(array).all() for array in memory.values()):
            return state._replace(params=params, memory=state.memory | memory), step_size
        return state, 0.0

    def _keep_exploring(self, params: Floats, before: Floats) -> None:
        """Over years, a Gaussian's noise would vanish or run away."""
        if (log_std := self.model.tensors(params).get("log_std")) is not None:
            earlier = self.model.tensors(before)["log_std"]
            log_std[:] = log_std.clip(np.minimum(earlier, math.log(_LEAST_NOISE)), np.maximum(earlier, 0))

    def measured(self, state: ServerState, reports: Admitted) -> ServerState:
        """With the round's steps and moments added, if they were asked for."""
        if "steps" in reports.values:
            most = self.batch(state.round) * self.task.horizon
            state = self.spent(state, float(np.clip(middle(reports.values["steps"]), 1, most)))
        if "observation_mean" not in reports.values:
            return state
        reports = self.defence.believable(reports)
        reported = reports.values["observation_mean"], reports.values["observation_variance"]
        absent = self.defence.absent_from(reports)
        return state._replace(moments=add_round(state.moments, *reported, self.options.scaling, absent))

    def spent(self, state: ServerState, steps: float) -> ServerState:
        """After each agent that was asked has taken so many steps."""
        return state._replace(steps=state.steps + steps * (self.options.asked / self.options.agents))

    def rescaled(self, state: ServerState) -> ServerState:
        """With the scaling of its moments. After a warm start, the first layer undoes the change."""
        if not (self.options.scale_observations and state.moments):
            return state
        params, scaling = state.params, self.model.fitted_scaling(scaling_from(state.moments, self.options.scaling))
        if self.options.init is not None:
            assert isinstance(self.model, MLP)  # no other model is rescaled after a warm start
            params = self.model.undo_rescaling(params, state.scaling, scaling)
        return state._replace(params=params, scaling=scaling) if abs(params).max() < _LARGEST_PARAMETER else state
