"""A federation whose agents all run on this machine."""

import numpy as np

from medianrl.agent.jobs import Simulator
from medianrl.agent.reporting import Answers, Learner
from medianrl.arrays import Floats, Ints, State
from medianrl.federation.base import Federation
from medianrl.messages import Request
from medianrl.policies.distributions import RANDOM, SAMPLED


class LocalFederation(Federation):
    """The caller keeps the agents' state, a row each. They are numbered from `first`."""

    def __init__(self, simulator: Simulator, learner: Learner, agents: int, first: int = 0) -> None:
        self._simulator, self._learner, self._agents = simulator, learner, first + np.arange(agents)

    def ask(self, request: Request, state: State) -> tuple[Answers, State]:
        self._before = state
        return self._learner.report(self._simulator, request, self._agents, state)

    def poisoned(
        self, request: Request, agents: Ints, state: State, random_actions: bool, reward_scale: float
    ) -> tuple[Floats, State]:
        state = state or {name: rows[agents - self._agents[0]] for name, rows in self._before.items()}
        mode, failed = RANDOM if random_actions else SAMPLED, np.zeros(request.params.shape[-1])
        (reports, _, _), state = self._learner.report(self._simulator, request, agents, state, mode, reward_scale)
        return np.array([reports[agent]["gradient"] if agent in reports else failed for agent in agents]), state

    def close(self) -> None:
        self._simulator.close()
