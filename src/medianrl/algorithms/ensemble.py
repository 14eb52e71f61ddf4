"""The ensemble defence (Fang, Wang and Gong, 2025): disjoint groups of agents train a policy each."""

import math
from dataclasses import dataclass

import numpy as np

from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.core.arrays import Floats, Ints, join_states, state_of
from medianrl.core.messages import Request
from medianrl.core.streams import generator
from medianrl.options.schema import Options


@dataclass(frozen=True)
class Ensemble:
    server: FedReinforce
    """Each group's, with a group's quorum. The members share their observation scaling."""
    members: Ints
    """The one that each agent trains."""

    def start(self, params: Floats, scaling: Floats) -> ServerState:
        memories = (self.server.start(own, scaling).memory for own in self._rows(params))
        return ServerState(1, params, scaling, join_states(dict(enumerate(memories))), {}, {})

    def request(self, state: ServerState) -> Request:
        return self.server.request(state)._replace(params=self._rows(state.params))

    def update(self, state: ServerState, reports: Admitted) -> Update:
        updates = []
        for member, params in enumerate(self._rows(state.params)):
            own = self.members[reports.agents] == member
            group = Admitted(reports.agents[own], reports.gradients[own], reports.returns[own], np.zeros(0), {})
            alone = state._replace(
                params=params, memory=state_of(state.memory, member), rule=state_of(state.rule, member)
            )
            updates.append(self.server.update(alone, group))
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
            state = self.server.rescaled(self.server.measured(state, reports))
        return Update(state, figures)

    def _rows(self, params: Floats) -> Floats:
        return params.reshape(self.server.options.groups, -1)


def draw_members(options: Options) -> Ints | None:
    """For an ensemble, the member that each agent trains. The groups are as even as they can be."""
    if options.algorithm != "ensemble" or options.groups == 1:
        return None
    return generator(options.seed, "members").permutation(options.agents) % options.groups
