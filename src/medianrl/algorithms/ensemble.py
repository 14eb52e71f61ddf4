"""The ensemble defence (Fang, Wang and Gong, 2025): disjoint groups of agents train a policy each."""

import math
from collections.abc import Callable

import numpy as np

from medianrl.algorithms.base import Algorithm, ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import EPISODIC, RIVAL_DEFAULTS, STEPPING, FedReinforce, within_budget
from medianrl.core.arrays import Floats, join_states, state_of
from medianrl.core.errors import NotApplicable
from medianrl.core.messages import Request
from medianrl.core.streams import generator
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.models.ensemble import Ensemble
from medianrl.models.model import Model, Policy
from medianrl.options.schema import Options


class EnsembleTraining(Algorithm):
    """Each group has a GM-FedREINFORCE server, with a group's quorum. The members share their observation scaling."""

    own_options = (*EPISODIC, *STEPPING, "groups", "outgoing")
    takes_critic = scales_observations = True

    def __init__(self, options: Options, task: Task, model: Ensemble) -> None:
        self._groups = options.groups
        self._server = server = FedReinforce(options, task, model.member, options.agents // options.groups)
        self.model, self.learner = server.model, server.learner
        self.fields, self.defence = server.fields, server.defence
        self.members = generator(options.seed, "members").permutation(options.agents) % options.groups
        """The member that each agent trains. The groups are as even as they can be."""

    @classmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        if options.groups > options.agents:
            raise NotApplicable(f"groups: {options.groups} is more than the {options.agents} agents")
        if isinstance(task, TabularTask):
            raise NotApplicable("algorithm: an ensemble does not run on a tabular MDP")
        return within_budget(options.with_defaults(**RIVAL_DEFAULTS), task)

    @classmethod
    def first_policy(cls, options: Options, new_policy: Callable[[], Policy]) -> Policy:
        first, *others = (new_policy() for _ in range(options.groups))
        params = np.concatenate([policy.params for policy in (first, *others)])
        return Policy(Ensemble.of(first.model, options.groups), params, first.scaling)

    @classmethod
    def build(cls, options: Options, task: Task, model: Model) -> Algorithm:
        return cls(options, task, model) if isinstance(model, Ensemble) else FedReinforce.build(options, task, model)

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        memories = (self._server.start(own, scaling).memory for own in params.reshape(self._groups, -1))
        return ServerState(1, params, scaling, join_states(dict(enumerate(memories))), {}, {})

    def request(self, state: ServerState) -> Request:
        return self._server.request(state)._replace(params=state.params.reshape(self._groups, -1), rows=self.members)

    def update(self, state: ServerState, reports: Admitted) -> Update:
        updates = []
        for member, params in enumerate(state.params.reshape(self._groups, -1)):
            memory, rule = state_of(state.memory, member), state_of(state.rule, member)
            group = reports.only(self.members[reports.agents] == member).of_row(member)
            updates.append(self._server.update(state._replace(params=params, memory=memory, rule=rule), group))
        state = state._replace(
            round=state.round + 1,
            params=np.concatenate([update.state.params for update in updates]),
            memory=join_states({member: update.state.memory for member, update in enumerate(updates)}),
            rule=join_states({member: update.state.rule for member, update in enumerate(updates)}),
        )
        columns = {name: [update.figures[name] for update in updates] for name in updates[0].figures}
        figures = {"step_size": max(columns["step_size"]), "gradient_norm": math.hypot(*columns["gradient_norm"])}
        figures["converged"] = min(columns["converged"])
        if 2 * len(reports.agents) > len(self.members):
            state = self._server.rescaled(self._server.measured(state, reports))
        return Update(state, figures)
