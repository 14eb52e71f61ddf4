"""What passes between the server and the agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, Ints

Fields = Mapping[str, tuple[int, ...]]
"""The names and shapes of what a report holds, as its algorithm declares them. A single number has the shape ()."""
Report = dict[str, Any]
"""An agent's answer: `round`, and a value for each field. It claims no count of episodes: every agent has one vote."""


class Tampering(NamedTuple):
    """How a simulated attacker alters its experience."""

    random_actions: bool = False
    reward_scale: float = 1.0


class Request(NamedTuple):
    round: int
    params: Floats
    scaling: Floats
    episodes: range
    """Which of the round's episodes each agent is to play."""
    fields: Fields
    rows: Ints | None = None
    """If `params` has a row for each of several policies: the row that each agent plays."""
    tampering: Tampering = Tampering()
    steps: int = 0
    """For a learner that plays segments in place of episodes: how many steps each agent is to play."""
    look: int = 0
    """How many earlier requests have looked at the same experience."""
    extras: Mapping[str, Floats] = {}
    """Whatever else the learner takes, such as a shared `critic`."""
    version: int = 0
    rollbacks: int = 0
    """What the policy is called, and how often the run has gone back. Experience from before that is of no use."""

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


NO_BATCH, NOT_ENROLLED = EXCUSES = "no batch", "not enrolled"
