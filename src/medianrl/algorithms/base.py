"""What every algorithm offers: its own options and defaults, and the server's `start`, `request` and `update`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.defence import Admitted, Defence
from medianrl.core.arrays import Floats, State
from medianrl.core.messages import Fields, Request
from medianrl.envs.task import Task
from medianrl.learners.base import Learner
from medianrl.learners.reinforce import Reinforce
from medianrl.models.model import Model, Policy
from medianrl.options.plugins import as_state, label
from medianrl.options.schema import Options

NO_STEP = {"step_size": 0.0, "gradient_norm": math.nan, "converged": 1}
"""The figures that every algorithm reports, as they are in a round without a step."""
SCALED_CLIP = 10.0


class ServerState(NamedTuple):
    """All that the server carries from one request to the next."""

    round: int
    """The round in progress, from 1."""
    params: Floats
    scaling: Floats
    memory: State
    """The algorithm's own."""
    rule: State
    moments: State
    """What the scaling is learnt from."""
    steps: float = 0.0
    """What the median agent has spent of `steps_per_agent`."""
    guard: State = {}  # noqa: RUF012
    root: State = {}  # noqa: RUF012
    """Of the episodes that a rule has the server play."""
    last_reports: State = {}  # noqa: RUF012
    """If only some agents are asked in a round: whole reports to recall, or else just the returns that they claimed."""
    own: State = {}  # noqa: RUF012
    """For a user's subclass, whose names must not clash with those in `memory`."""

    @property
    def pace(self) -> float:
        """The share of the step size that the guard allows."""
        return float(self.guard.get("pace", 1.0))

    def storable(self, owner: str) -> ServerState:
        """Refuse now what a checkpoint could not hold later."""
        return self._replace(memory=as_state(owner, self.memory), own=as_state(owner, self.own))

    def share_of(self, options: Options) -> float:
        """How much of the run lies behind."""
        rounds = math.inf if options.forever else options.rounds
        return max((self.round - 1) / rounds, self.steps / (options.steps_per_agent or math.inf))


class Update(NamedTuple):
    """The result of one look at the agents' reports."""

    state: ServerState
    """If its round is unchanged, the server wants another look before it steps."""
    figures: dict[str, float]
    """Its columns of metrics.csv: at least those of NO_STEP."""
    aggregate: Aggregate | None = None
    logged: dict[str, float] | None = None
    """What the rule logged."""


class Algorithm(ABC):
    own_options: ClassVar[tuple[str, ...]]
    """The options that only some algorithms read, and this one does."""
    learner_type: ClassVar[type[Learner]] = Reinforce
    can_serve: ClassVar[bool] = False
    """Whether it can run over a fleet: its server plays no episodes, and sends all agents the same policy."""
    takes_critic: ClassVar[bool] = False
    takes_audit: ClassVar[bool] = False
    takes_modules: ClassVar[bool] = False
    """Whether it can train any model, and not only the compiled network."""
    scales_observations: ClassVar[bool] = False
    """Whether `update` learns the observations' scaling. Only then is `scale_observations` on by default."""

    model: Model
    """What each agent trains."""
    learner: Learner
    fields: Fields
    """What each report must hold."""
    defence: Defence
    reward_bound: float | None = None
    """What it assumes of every reward's size, for the agents to check."""

    @classmethod
    @abstractmethod
    def with_defaults(cls, options: Options, task: Task) -> Options:
        """Fill in its own defaults, and refuse what it cannot do. The general defaults come afterwards."""

    @classmethod
    @abstractmethod
    def build(cls, options: Options, task: Task, model: Model) -> Algorithm:
        """For the model of its `first_policy`."""

    @classmethod
    def first_policy(cls, options: Options, new_policy: Callable[[], Policy]) -> Policy:
        return new_policy()

    @classmethod
    def input_bound(cls, options: Options) -> float:
        """The default `observation_clip` for scaled observations."""
        return SCALED_CLIP

    @classmethod
    def title(cls, options: Options, rule: str) -> str:
        """A few words for a run's header line."""
        return f"{label(options.algorithm)} with {rule}, audit {'on' if options.audit else 'off'}"

    @abstractmethod
    def start(self, params: Floats, scaling: Floats) -> ServerState: ...

    @abstractmethod
    def request(self, state: ServerState) -> Request | None:
        """None once the budget is spent."""

    @abstractmethod
    def update(self, state: ServerState, reports: Admitted) -> Update: ...

    def update_peers(self, state: ServerState, received: Sequence[Admitted]) -> Update:
        """In place of `update` after a serverless request, with the reports that each agent got."""
        raise NotImplementedError

    def defence_in(self, request: Request) -> Defence:
        """What the reports to that request will meet."""
        return self.defence

    def peers(self, state: ServerState) -> list[Policy]:
        """Each agent's own policy, if they keep their own."""
        return []

    def withstands(self, present: int) -> int:
        """The liars that a step on so many reports is safe against."""
        defence = self.defence
        return defence.tolerate if defence.stand_ins(present) else defence.liars_among(present)

    def close(self) -> None:  # noqa: B027
        """Release whatever it holds open."""
