"""What passes between the server and the agents."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, Ints

Fields = Mapping[str, tuple[int, ...]]
"""The names and shapes of what a report holds, as its algorithm declares them. A single number has the shape ()."""
Report = dict[str, Any]
"""An agent's answer: `round`, and a value for each field. It claims no count of episodes: every agent has one vote."""


class Tampering(NamedTuple):
    """How a simulated attacker alters its experience. `sampling/tampering.py` says what each function gets."""

    observe: Callable[..., Any] | None = None
    act: Callable[..., Any] | None = None
    reward: Callable[..., Any] | None = None
    random_actions: bool = False
    line: Hashable = None
    """A name, if it is played beside the agent's own experience and not in its place."""


class Request(NamedTuple):
    round: int
    params: Floats
    scaling: Floats
    episodes: range
    """Which of the round's episodes each agent is to play."""
    fields: Fields
    rows: Ints | None = None
    """If `params` has a row for each of several policies: the row that each agent plays."""
    tampering: Tampering | None = None
    steps: int = 0
    """For a learner that plays segments in place of episodes: how many steps each agent is to play."""
    look: int = 0
    """How many earlier requests have looked at the same experience."""
    extras: Mapping[str, Floats] = {}
    """Whatever else the learner takes, such as a shared `critic`."""
    version: int = 0
    rollbacks: int = 0
    """What the policy is called, and how often the run has gone back. Experience from before that is of no use."""
    serverless: bool = False
    """Whether each agent sends its report to every other, so that a liar can tell each something else."""

    def of_row(self, row: int) -> Request:
        """The request as those who play that row of `params` have it."""
        return self._replace(params=self.params[row], rows=None)

    @property
    def learnt(self) -> Floats:
        """The parameters that a gradient is for: the policy's, then any shared critic's."""
        return np.concatenate([self.params, self.extras.get("critic", ())])


class Replies(NamedTuple):
    """What came back from a request, by agent."""

    reports: dict[int, Report]
    failures: dict[int, str]
    """Why an agent has no report."""
    steps: int
    """Environment steps taken, whatever became of the reports."""
    excused: Mapping[int, str] = {}
    """The agents that have no report, and are not at fault for that, with the reason."""


NO_BATCH, NOT_ENROLLED, NOT_ASKED = EXCUSES = "no batch", "not enrolled", "not asked"
