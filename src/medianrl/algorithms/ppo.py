"""PPO with a robust aggregate: each agent plays a segment, and the server steps on it several times.

The critic is the server's, and learns from the same aggregate as the policy. So liars can harm it no more than that.
"""

import math
from collections.abc import Callable

import numpy as np

from medianrl.aggregators.audit import Look
from medianrl.algorithms.base import NO_STEP, SCALED_CLIP, ServerState, Update
from medianrl.algorithms.defence import Admitted, build_defence, middle
from medianrl.algorithms.fedreinforce import (
    SAFEGUARDS,
    SAVINGS,
    STEPPING,
    FedReinforce,
    steady_share,
    wanted_fields,
    with_guards,
)
from medianrl.algorithms.optimizers import choose_optimizer
from medianrl.algorithms.scaling import add_round
from medianrl.core.arrays import Floats, State, join_states, state_of
from medianrl.core.errors import InputError
from medianrl.core.messages import Request
from medianrl.core.spaces import Box
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.critic import critic_for
from medianrl.learners.ppo import PPOLearner
from medianrl.models.model import Model, Policy
from medianrl.options.schema import MOST_ROUNDS, Options

# A budget is cut into about this many rounds, as far as these lengths of a segment allow.
# A rare fall must be in most agents' segments, or the median takes it for an outlier.
_ROUNDS, _SHORTEST_SEGMENT, _LONGEST_SEGMENT = 400, 32, 1024
_MINIBATCH = 160
# The default budget is so many episodes of full length, within these bounds.
_EPISODES, _LEAST_BUDGET, _GREATEST_BUDGET = 250, 25_000, 250_000
# The values' scale follows about this many rounds, since returns grow as the policy learns.
_VALUE_MEMORY = 20
# A Gaussian's deviations move this much more slowly than the weights. At full speed, exploration dies too soon.
_DEVIATION_PACE = 0.15
# The length of the first policy's noise, in half ranges. More of it, over many joints, only topples a robot.
_FIRST_NOISE = 0.85
# Once the schedule is down to this share, the log deviations fall with it, at this rate. Then the greedy policy is the
# one that was trained.
_CALM_FROM, _CALMING = 0.7, 1.7
# The critic's step size, and the policy's if it is as wide.
_STEP_SIZE = 3e-3
# After a warm start, only the critic learns for so many rounds. The policy's steps then grow for as many.
_CRITIC_FIRST = 40


class PPO(FedReinforce):
    own_options = (
        *STEPPING,
        *SAFEGUARDS,
        *SAVINGS,
        *("forever", "segment", "epochs", "minibatches", "clip_range", "entropy_bonus", "unroll", "log_info"),
    )
    takes_critic, learner_type = False, PPOLearner

    def __init__(self, options: Options, task: Task, model: Model, agents: int) -> None:
        assert options.segment
        self.options, self.task, self.model, self._segment = options, task, model, options.segment
        self.learner = self.learner_type(model, options)
        self._critic, self.fields = critic_for(model), wanted_fields(self.learner, options)
        self._looks = math.ceil(options.epochs * min(options.minibatches, options.segment) / options.local_steps)
        self._budget = (options.steps_per_agent or math.inf) * options.agents / options.asked
        """The steps of an agent that is asked in every round."""
        self.optimizer = choose_optimizer(options.optimizer, model, self._critic)
        self.defence = build_defence(options, agents)
        self._pace = np.ones(model.size)
        model.tensors(self._pace).get("log_std", np.empty(0))[:] = _DEVIATION_PACE

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        usual = min(max(_EPISODES * task.horizon, _LEAST_BUDGET), _GREATEST_BUDGET)
        if options.forever:  # a whole cycle of the plant, if the horizon tells it
            options = options.with_defaults(segment=min(task.horizon * -(-_SHORTEST_SEGMENT // task.horizon), 256))
        elif options.given("rounds") is None:
            options = options.with_defaults(steps_per_agent=usual)
        budget = options.steps_per_agent or usual
        segment = options.segment or min(max(budget // _ROUNDS, _SHORTEST_SEGMENT), _LONGEST_SEGMENT, budget)
        if options.steps_per_agent and segment > budget:
            raise InputError(f"segment: {segment:,} is more than the {budget:,} steps_per_agent")
        if (options.given("minibatches") or 0) > segment:
            raise InputError(f"minibatches: {options.minibatches} is more than a segment's {segment} steps")
        rounds = min(-(-budget * options.agents // (segment * options.asked)), MOST_ROUNDS)
        options = with_guards(options).with_defaults(segment=segment, rounds=rounds)
        options = options.with_defaults(minibatches=min(max(round(segment / _MINIBATCH), 2), 8))
        if options.init is None:
            options = options.with_defaults(hidden=(64, 64))
        step_size = _STEP_SIZE * min(64 / max(options.hidden), 1) if options.hidden else 0.01
        step_size *= steady_share(options)
        return options.with_defaults(optimizer="soap", step_size=step_size, gamma=0.995, trace=0.95, momentum=0.0)

    @classmethod
    def first_policy(cls, options: Options, new_policy: Callable[[], Policy]) -> Policy:
        policy = new_policy()
        if options.init is not None or options.exploration or not isinstance(policy.model.actions, Box):
            return policy
        params = policy.params.copy()
        policy.model.tensors(params)["log_std"][:] = math.log(_FIRST_NOISE / math.sqrt(policy.model.actions.size))
        return Policy(policy.model, params, policy.scaling)

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        critic = self._critic.initial_params(generator(self.options.seed, "critic"))
        own = {"critic": critic, "value_scaling": np.array([0.0, 1.0]), "look": np.array(0)}
        own["calm"] = np.array(_CALM_FROM)
        return ServerState(1, params, scaling, self.optimizer.start(len(params) + len(critic)) | own, {}, {})

    def request(self, state: ServerState) -> Request:
        look, extras = int(state.memory["look"]), {name: state.memory[name] for name in self.learner.takes()}
        left = self._budget - state.steps * self.options.agents / self.options.asked
        is_last = state.round * self._segment >= self._budget
        steps = 0 if look else max(math.ceil(left - 1e-6), 1) if is_last else self._segment
        extras |= self.local_step(state, _STEP_SIZE)
        return Request(
            state.round, state.params, state.scaling, range(0), self.fields, steps=steps, look=look, extras=extras
        )

    @classmethod
    def input_bound(cls, options: Options) -> float:
        return SCALED_CLIP

    def done(self, state: ServerState) -> float:
        """All looks of a round take the same step size."""
        return (state.round - 1) / min(self.options.rounds, self._budget / self._segment)

    def update(self, state: ServerState, reports: Admitted) -> Update:
        """Below quorum, the round ends. The observations' scaling changes only then, so that the ratios stay true."""
        look, figures = int(state.memory["look"]), NO_STEP | {"divergence": math.nan}
        state = state if look else self.spent(state, self.request(state).steps)
        if len(reports.agents) < self.defence.quorum:
            return Update(self._next_round(state), figures | {"episodes": int(state.memory.get("episodes", 0))})

        is_first = "values/rounds" not in state.memory
        is_last = look + 1 >= self._looks and not is_first
        aggregate, logged = self.defence.judge(
            reports, state.round, state.rule, Look(is_last, self.whitening(state), not look)
        )
        state = state._replace(rule=aggregate.state)
        if not look:
            state = self._with_values(self.measured(state, reports), self.defence.believable(reports))
        with np.errstate(all="ignore"):
            figures["gradient_norm"] = math.sqrt(np.square(aggregate.vector).sum())
            if is_first:  # this gradient is for inputs and values of unknown scale
                state = self.rescaled(state)
            elif aggregate.vector.any() or "stand_ins" not in logged:
                state, figures["step_size"] = self.followed(state, aggregate)
        episodes = int(np.clip(middle(reports.values["episodes"]), 0, state.steps))
        figures |= {"converged": int(aggregate.converged), "episodes": episodes}
        figures["divergence"] = float(middle(reports.values["divergence"]))
        state = state._replace(memory=state.memory | {"look": np.array(look + 1), "episodes": np.array(episodes)})
        return Update(self._next_round(state) if is_last else state, figures, aggregate, logged)

    def _next_round(self, state: ServerState) -> ServerState:
        following = state._replace(round=state.round + 1, memory=state.memory | {"look": np.array(0)})
        # A resume that stretches the schedule brings the noise back. A warm start keeps the noise that it was given.
        calm = min(self.decay(following), _CALM_FROM) if self.options.init is None else _CALM_FROM
        params = state.params - _CALMING * (float(state.memory["calm"]) - calm) * (self._pace < 1)
        return self.rescaled(following._replace(params=params, memory=following.memory | {"calm": np.array(calm)}))

    def step(self, state: ServerState, gradient: Floats) -> tuple[ServerState, float]:
        move, memory = self.direction(state, gradient)
        policy, critic = np.split(move, [self.model.size])
        critic = state.memory["critic"] + _STEP_SIZE * self.decay(state) * self.options.local_steps * critic
        return self.moved(state, self._trust(state) * self._pace * policy, memory | {"critic": critic})

    def _trust(self, state: ServerState) -> float:
        """The share of the policy's move to make. A new critic would lead a good policy astray, so it learns first."""
        if self.options.init is None:
            return 1.0
        rounds = _CRITIC_FIRST / 4 if self.options.forever else min(_CRITIC_FIRST, self.options.rounds / 10)
        return min(max(state.round / rounds - 1, 0), 1)

    def _with_values(self, state: ServerState, reports: Admitted) -> ServerState:
        """With the scale of the critic's targets. Its last layer undoes the change (van Hasselt et al., 2016)."""
        reported = reports.values["value_mean"][:, None], reports.values["value_variance"][:, None]
        earlier, absent = state_of(state.memory, "values"), self.defence.absent_from(reports)
        moments = add_round(earlier, *reported, absent=absent, memory=_VALUE_MEMORY)
        (mean,), (variance,) = moments["pooled"]
        (old_shift, old_scale), critic = state.memory["value_scaling"], state.memory["critic"].copy()
        scale = max(math.sqrt(variance), 1e-9 * abs(mean), 1e-3 * old_scale * bool(earlier)) or old_scale
        if earlier:
            *_, weight, bias = self._critic.tensors(critic).values()
            weight *= old_scale / scale
            bias[:] = (bias * old_scale + old_shift - mean) / scale
        if not abs(critic).max() < 1e9:  # the values have stopped varying
            return state
        own: State = {"critic": critic, "value_scaling": np.array([mean, scale])}
        return state._replace(memory=state.memory | own | join_states({"values": moments}))
