"""The form of an algorithm."""

from typing import NamedTuple, Protocol

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.defence import Admitted
from medianrl.core.arrays import Floats, State
from medianrl.core.messages import Request


class ServerState(NamedTuple):
    round: int
    """The round in progress, from 1."""
    params: Floats
    scaling: Floats
    memory: State
    """The algorithm's own."""
    rule: State
    moments: State
    """What the scaling is learnt from."""


class Update(NamedTuple):
    state: ServerState
    """If its round is unchanged, the server wants another look before it steps."""
    figures: dict[str, float]
    aggregate: Aggregate | None = None
    logged: dict[str, float] | None = None
    """What the rule logged."""


class Algorithm(Protocol):
    def start(self, params: Floats, scaling: Floats) -> ServerState: ...

    def request(self, state: ServerState) -> Request | None:
        """None once the budget is spent."""

    def update(self, state: ServerState, reports: Admitted) -> Update: ...
