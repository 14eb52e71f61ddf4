"""Certified steps: the server looks at fresh, doubling batches until a step is certain to gain, and takes it."""

import math

import numpy as np

from medianrl.algorithms.base import NO_STEP, Algorithm, ServerState, Update
from medianrl.algorithms.defence import Admitted, build_defence
from medianrl.algorithms.fedreinforce import EPISODIC
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.core.messages import Request
from medianrl.core.spaces import Box
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.learners.reinforce import Reinforce, report_fields
from medianrl.models.mlp import MLP
from medianrl.models.model import Model
from medianrl.options.schema import Options
from medianrl.theory import safe_step
from medianrl.theory.constants import Constants, Problem, Published, Sharp

# Rows this near the median, relative to its length, count as on it. Their directions from it would be rounding noise,
# which liars could use to inflate the residual and spend the budget.
_NEAR = 1e-6
# The default budget allows about this many steps: some minutes' worth at most.
_COMPILED_STEPS, _PYTHON_STEPS = 5_000_000_000, 20_000_000


def _memory(look: int, batch: int, first: int, spent: int) -> State:
    """`first` is the look's first episode within its round, and `spent` counts those of the whole run."""
    return {"counts": np.array([look, batch, first, spent])}


class Certified(Algorithm):
    own_options = (*EPISODIC, "constants", "delta", "budget")
    can_serve = True

    def __init__(self, options: Options, task: Task, model: MLP) -> None:
        self.options, self.model, self.constants = options, model, _constants(options, task, model)
        self.learner, self.fields = Reinforce(model, options), report_fields(model, measuring=False)
        self.defence = build_defence(options, options.agents, options.agents - (options.tolerate or 0))
        self.reward_bound = self.constants.problem.reward_bound

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        steps = _COMPILED_STEPS if isinstance(task, CompiledTask) else _PYTHON_STEPS
        options = options.with_defaults(
            hidden=(),
            estimator="gpomdp",
            baseline=False,
            momentum=0.0,
            observation_clip=1.0 if task.observations.reals else None,
            tolerate=(options.agents - 1) // 2,
            budget=max(steps // (options.agents * task.horizon), options.episodes),
        )
        if (options.budget or 0) < options.episodes:
            raise InputError(f"budget: {options.budget} is less than the first batch of {options.episodes} episodes")
        return options

    @classmethod
    def build(cls, options: Options, task: Task, model: Model) -> Algorithm:
        assert isinstance(model, MLP)
        return cls(options, task, model)

    @classmethod
    def title(cls, options: Options, rule: str) -> str:
        return "certified"

    def withstands(self, present: int) -> int:
        """The absent count among the faulty."""
        return max(self.defence.tolerate - (self.options.agents - present), 0)

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        return ServerState(1, params, scaling, _memory(1, self.options.episodes, 0, 0), {}, {})

    def request(self, state: ServerState) -> Request | None:
        _, batch, first, spent = state.memory["counts"].tolist()
        if not self._affordable(batch, spent):
            return None
        return Request(state.round, state.params, state.scaling, range(first, first + batch), self.fields)

    def _affordable(self, batch: int, spent: int) -> bool:
        return spent + batch <= (self.options.budget or 0)

    def update(self, state: ServerState, reports: Admitted) -> Update:
        look, batch, first, spent = state.memory["counts"].tolist()
        spent += batch
        finished = state._replace(round=state.round + 1, memory=_memory(1, batch, 0, spent))
        figures = NO_STEP | {"batch": batch, "epsilon": math.nan}
        figures |= {"guaranteed_gain": 0.0, "gradient_bound": math.nan, "episodes_needed": math.nan}
        if len(reports.agents) < self.defence.quorum:
            return Update(finished, figures)

        aggregate, _ = self.defence.aggregate(gradients := reports.values["gradient"], reports.agents, state.round, {})
        median, norm = aggregate.vector, math.hypot(*aggregate.vector)
        share = safe_step.look_share(self.options.delta, state.round, look)
        residual = safe_step.residual(gradients, median, _NEAR * norm)
        epsilon = _NEAR * norm + safe_step.median_error(
            self.constants, self.options.agents, self.defence.tolerate, share, batch, residual
        )
        shortfall = 2 * epsilon / norm if norm else math.inf
        figures |= {"gradient_norm": norm, "converged": int(aggregate.converged), "epsilon": epsilon}
        figures |= {"gradient_bound": norm + epsilon, "episodes_needed": batch * shortfall * shortfall}

        # No true gradient is as long as this, so more agents lie than were allowed for.
        if norm - epsilon > self.constants.radius(1.0, 1):
            return Update(finished, figures, aggregate)
        if shortfall <= 1:
            figures["step_size"] = safe_step.safe_step_size(norm, epsilon, self.constants.smoothness)
            figures["guaranteed_gain"] = safe_step.guaranteed_gain(norm, epsilon, self.constants.smoothness)
            return Update(finished._replace(params=state.params + figures["step_size"] * median), figures, aggregate)
        if self._affordable(2 * batch, spent):
            return Update(state._replace(memory=_memory(look + 1, 2 * batch, first + batch, spent)), figures)
        return Update(finished._replace(memory=_memory(1, 2 * batch, 0, spent)), figures, aggregate)


def _constants(options: Options, task: Task, model: MLP) -> Constants:
    """The theorem's constants. The run is refused at the first assumption that it does not meet."""
    actions, seen = model.actions, model.observations
    assumptions = {
        "bounded scores, and a Gaussian policy's are not": isinstance(actions, Box),
        "a linear policy, without hidden layers": model.hidden,
        "a single choice of action": actions.size > 1,
        "known reward bounds (state reward_bound, or a compiled environment's rewards)": not task.rewards,
        "that honest agents share one task (no agent_env_args)": task.agents_differ,
        "an unbiased estimator (reinforce or gpomdp)": options.estimator not in ("reinforce", "gpomdp"),
        "independent episodes (no baseline)": options.baseline,
        "fresh gradients (no momentum)": options.momentum,
        "the task's own rewards (no step_bonus)": options.step_bonus,
        "a fixed scaling (no scale_observations)": options.scale_observations,
        "bounded observations (observation_clip)": seen.reals and not model.clip,
        "the plain geometric median": options.aggregator != "geometric-median" or options.pre_aggregation,
        "gamma below 1 for the published constants": options.constants == "published" and options.gamma == 1,
    }
    for assumption, fails in assumptions.items():
        if fails:
            raise InputError(
                f"algorithm: certified steps assume {assumption}; train with the default algorithm,"
                " and `medianrl certify` will bound the return of any policy"
            )
    assert task.rewards
    assert options.estimator in ("reinforce", "gpomdp")
    features = math.sqrt(seen.reals * (model.clip or 0) ** 2 + seen.size - seen.reals + model.biased)
    reward_bound = max(*map(abs, task.rewards), 1e-30)  # with no reward at all, the constants would divide by zero
    problem = Problem(reward_bound, options.gamma, task.horizon, model.size, features, options.estimator)
    return Published(problem) if options.constants == "published" else Sharp(problem)
