"""What passes between the server and the agents."""

from typing import NamedTuple, NotRequired, TypedDict

from medianrl.core.arrays import Floats


class Request(NamedTuple):
    round: int
    params: Floats
    scaling: Floats
    episodes: range
    """Which of the round's episodes each agent is to play."""
    measuring: bool = False
    """Whether to report the observations' moments."""


class Report(TypedDict):
    """An agent's answer, as an honest agent sends it. It claims no count of episodes: every agent has one vote."""

    round: int
    gradient: Floats
    mean_return: float
    observation_mean: NotRequired[Floats]
    observation_variance: NotRequired[Floats]


MOMENTS = ("observation_mean", "observation_variance")
