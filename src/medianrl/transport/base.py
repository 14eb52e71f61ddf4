"""What the round loop needs of a federation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from medianrl.algorithms.defence import Admitted
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import InputError
from medianrl.core.messages import Request
from medianrl.learners.reinforce import Answers, Learner
from medianrl.models.distributions import RANDOM, SAMPLED
from medianrl.models.model import Policy
from medianrl.sampling.sampler import Simulator


class Review(NamedTuple):
    figures: Mapping[str, float] = {}
    """Further columns of metrics.csv."""
    discarded: Mapping[str, int] = {}
    """Messages that never reached admission, by reason, since the last review."""


class Federation(ABC):
    @abstractmethod
    def ask(self, request: Request, state: State) -> tuple[Answers, State]:
        """`state` is the agents', if the caller keeps it for them."""

    @abstractmethod
    def close(self) -> None: ...

    def poisoned(
        self, request: Request, agents: Ints, state: State, random_actions: bool, reward_scale: float
    ) -> tuple[Floats, State]:
        """What simulated attackers would report after altered experience, which is extra to their honest episodes.

        An empty `state` stands for theirs before the last `ask`.
        """
        raise InputError("byzantine: only agents that are simulated here can be made to attack")

    def review(self, reports: Admitted) -> Review:
        return Review()

    def files(self) -> dict[str, bytes]:
        """What the run folder must hold for `resume` to find these agents again, by name."""
        return {}

    def dismiss(self, policy: Policy) -> None:  # noqa: B027
        """The run has ended with this policy, and is saved. Without this call, it is expected to be resumed."""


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
