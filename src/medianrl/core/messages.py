"""What passes between the server and the agents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Replies(NamedTuple):
    """What came back from a request, by agent."""

    reports: dict[int, Report]
    failures: dict[int, str]
    """Why an agent has no report."""
    steps: int
    """Environment steps taken, whatever became of the reports."""
