"""What the round loop needs of a federation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from medianrl.agent.reporting import Answers
from medianrl.arrays import Floats, Ints, State
from medianrl.errors import InputError
from medianrl.messages import Request
from medianrl.policies.policy import Policy
from medianrl.server.admission import Admitted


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
