"""What the round loop needs of a transport, and the simplest one: all agents in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from medianrl.core.arrays import Ints, State
from medianrl.core.messages import Replies, Request
from medianrl.learners.base import Learner
from medianrl.models.model import Policy
from medianrl.sampling.sampler import Sampler
from medianrl.sampling.tampering import TamperedSampler


class Roll(NamedTuple):
    """Who belongs to a fleet, and who is there."""

    size: int
    """One more than the highest number that an agent has ever had."""
    shut_out: frozenset[int]
    connected: frozenset[int]
    last_heard: dict[int, float]
    versions: dict[int, int]
    """The policy that each agent is known to have."""
    strays: dict[int, int]
    """Each agent's messages that were no answer to the open call."""
    lacks_quorum: bool


class Transport(ABC):
    meanwhile: Callable[[], None] = staticmethod(lambda: None)
    """It is called a few times a second while the transport waits. It may raise, to give up the request."""

    @abstractmethod
    def ask(self, request: Request, agents: Ints, state: State) -> tuple[Replies, State]:
        """Send the request to `agents`, and collect their reports. `state` is theirs, if it is kept here."""

    @abstractmethod
    def close(self) -> None: ...

    def review(self, present: int) -> tuple[dict[str, float], dict[str, int]]:
        """After a round with so many valid reports: more columns for metrics.csv, and discarded messages by reason."""
        return {}, {}

    def roll(self) -> Roll | None:
        """None if the agents are simulated."""
        return None

    def files(self) -> dict[str, bytes]:
        """What the run folder must hold for `resume` to find these agents again, by name."""
        return {}

    def dismiss(self, policy: Policy, version: int) -> None:  # noqa: B027
        """Tell the agents that the run has ended with this policy. Otherwise they expect it to be resumed."""


class LocalTransport(Transport):
    def __init__(self, learner: Learner, sampler: Sampler) -> None:
        self._learner, self._sampler = learner, sampler

    def ask(self, request: Request, agents: Ints, state: State) -> tuple[Replies, State]:
        sampler = self._sampler
        if request.tampering:
            sampler = TamperedSampler(sampler, request.tampering, self._learner.options.gamma)
        return self._learner(request, agents, state, sampler)

    def close(self) -> None:
        self._sampler.close()
