"""DecByzPG (Jordan et al., 2024) has no server: each agent aggregates, steps, and then seeks agreement with the rest.

A round's first look exchanges gradients, and each further one exchanges parameters. Those travel as offsets from where
the round began, so that an attack on gradients can be turned on them too.
"""

from collections.abc import Sequence

import numpy as np

from medianrl.aggregators.selection import MinimumDiameter
from medianrl.algorithms.base import NO_STEP, Algorithm, ServerState, Update
from medianrl.algorithms.defence import Admitted, Defence
from medianrl.algorithms.fedreinforce import RIVAL_DEFAULTS, STEPPING, FedReinforce, within_budget
from medianrl.algorithms.variance_reduced import ByzPG
from medianrl.core.arrays import Floats, Ints, State, join_states, state_of
from medianrl.core.messages import Replies, Request
from medianrl.core.streams import generator
from medianrl.envs.task import Task
from medianrl.learners.base import merge, replies_from, split
from medianrl.learners.reinforce import Reinforce
from medianrl.models.model import Model, Policy
from medianrl.options.schema import Options
from medianrl.sampling.sampler import Sampler


class Peer(Reinforce):
    reads = (*Reinforce.reads, "importance")

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        if request.rows is None:  # a peer's root gradient, which has no past to correct
            return self._report(request._replace(extras={}), agents, sampler)
        if request.look:
            offsets = request.params[agents] - request.extras["origin"]
            columns = {"gradient": offsets, "mean_return": state["return"], "steps": np.zeros(len(agents))}
            return replies_from(request, agents, columns, {}, 0), state
        parts = list(np.arange(len(agents))[:, None])
        return merge([self._report(request, own, sampler) for own, _ in split(agents, {}, parts)], parts)

    def _report(self, request: Request, agents: Ints, sampler: Sampler) -> tuple[Replies, State]:
        """A large batch's gradient, or else the last direction with a small batch's correction."""
        agent, extras, terms = int(agents[0]), request.extras, list[tuple[float, Floats | None]]([(1.0, None)])
        if "direction" in extras:
            terms.append((-1.0, extras["earlier"][agent]))
        job = self.job("training", request if request.rows is None else request.of_row(agent), agents)
        found = self.combination(job, sampler, terms, self.options.importance == "step")
        gradients = found.gradients + (extras["direction"][agent] if "direction" in extras else 0)
        columns = {"gradient": gradients, "mean_return": found.returns, "steps": found.steps}
        return replies_from(request, agents, columns, found.failures, int(found.steps[0])), {"return": found.returns}


class DecByzPG(Algorithm):
    """The run's policy is the first agent's."""

    own_options = (
        *("episodes", "estimator", "baseline", *STEPPING),
        *("server_episodes", "importance", "refresh", "agreements"),
    )
    learner_type = Peer

    def __init__(self, options: Options, task: Task, model: Model) -> None:
        self._options, self._each = options, FedReinforce(options, task, model, options.agents)
        self.model, self.learner = model, self.learner_type(model, options)
        self.fields, self.defence = self._each.fields, self._each.defence
        self._agreement = Defence(MinimumDiameter(), self.defence.tolerate, options.seed, self.defence.quorum)
        self._agreement.rule.check_size(options.agents, self.defence.tolerate)

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        """Agreement is proven for under a quarter of liars. The rounds are about 5,000 episodes."""
        liars = 0 if options.aggregator == "mean" else (options.agents - 1) // 4
        options = options.with_defaults(**RIVAL_DEFAULTS | ByzPG.published, tolerate=liars)
        return within_budget(options, task).with_defaults(rounds=380)

    @classmethod
    def build(cls, options: Options, task: Task, model: Model) -> Algorithm:
        return cls(options, task, model)

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        rows, own = np.tile(params, (self._options.agents, 1)), self._each.start(params, scaling).memory
        memory = {"params": rows, "earlier": rows, "direction": np.zeros(rows.shape), "look": np.array(0)}
        return ServerState(1, params, scaling, memory | join_states(dict.fromkeys(range(len(rows)), own)), {}, {})

    def peers(self, state: ServerState) -> list[Policy]:
        return [Policy(self.model, params, state.scaling) for params in state.memory["params"]]

    def defence_in(self, request: Request) -> Defence:
        return self._agreement if request.look else self.defence

    def request(self, state: ServerState) -> Request:
        options, memory, look = self._options, state.memory, int(state.memory["look"])
        if look:
            episodes, extras = 0, {"origin": state.params}
        elif state.round == 1 or generator(options.seed, "refresh", state.round).random() < options.refresh:
            episodes, extras = options.episodes, {}
        else:
            episodes, extras = options.server_episodes, {name: memory[name] for name in ("earlier", "direction")}
        request = Request(state.round, memory["params"], state.scaling, range(episodes), self.fields, extras=extras)
        return request._replace(rows=np.arange(options.agents), look=look, serverless=True)

    def update(self, state: ServerState, reports: Admitted) -> Update:
        return self.update_peers(state, [reports] * self._options.agents)

    def update_peers(self, state: ServerState, received: Sequence[Admitted]) -> Update:
        look = int(state.memory["look"])
        state = self._agreed(state, received) if look else self._stepped(state, received)
        figures = dict(zip(NO_STEP, state.memory["figures"].tolist(), strict=True))
        if look < self._options.agreements:
            return Update(state._replace(memory=state.memory | {"look": np.array(look + 1)}), figures)
        memory = state.memory | {"look": np.array(0)}
        state = state._replace(round=state.round + 1, params=memory["params"][0], memory=memory)
        return Update(state, figures | {"converged": int(figures["converged"])})

    def _stepped(self, state: ServerState, received: Sequence[Admitted]) -> ServerState:
        updates, directions = [], state.memory["direction"].copy()
        for agent, (params, reports) in enumerate(zip(state.memory["params"], received, strict=True)):
            own = state._replace(params=params, memory=state_of(state.memory, agent), rule=state_of(state.rule, agent))
            updates.append(update := self._each.update(own, reports.of_row(agent)))
            if update.aggregate and update.figures["step_size"]:
                directions[agent] = update.aggregate.vector
        states, figures = [update.state for update in updates], [updates[0].figures[name] for name in NO_STEP]
        memory = state.memory | join_states({agent: own.memory for agent, own in enumerate(states)})
        memory |= {"params": np.array([own.params for own in states]), "earlier": state.memory["params"]}
        memory |= {"direction": directions, "figures": np.array(figures, float)}
        rule = join_states({agent: own.rule for agent, own in enumerate(states)})
        return state._replace(memory=memory, rule=rule, steps=states[0].steps)

    def _agreed(self, state: ServerState, received: Sequence[Admitted]) -> ServerState:
        """Each takes the mean of the n - f parameters of least diameter that it got."""
        params = state.memory["params"].copy()
        for agent, reports in enumerate(received):
            if len(reports.agents) >= self._agreement.quorum:
                offset = self._agreement.aggregate(reports.values["gradient"], reports.agents, state.round, {})[
                    0
                ].vector
                params[agent] = state.params + offset.clip(-1e17, 1e17)
        return state._replace(memory=state.memory | {"params": params})
