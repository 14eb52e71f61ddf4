"""What a simulator is asked, and what it answers.

A group is up to GROUP_LIMIT consecutive episodes of one agent, which share a baseline. A block is the groups that
are played together, given as rows of (agent, first episode, count).
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from medianrl.agent.estimators import Estimator
from medianrl.agent.importance import Earlier
from medianrl.arrays import Floats, Ints
from medianrl.policies.distributions import SAMPLED
from medianrl.policies.network import Network

GROUP_LIMIT = 128


class Critics(NamedTuple):
    weights: Floats
    """[agent of the job, feature]"""
    trace: float
    horizon: int


class Job(NamedTuple):
    network: Network
    stream: int
    agents: Ints
    episodes: range
    mode: int = SAMPLED
    estimator: Estimator | None = None
    """Without one, nothing is recorded and there are no sums."""
    measured: int = 0
    """How many of an observation's numbers to take moments of: none or all."""
    earlier: Earlier | None = None
    """If given, its importance-weighted gradient on the same episodes is taken off the sums."""
    critics: Critics | None = None


class Played(NamedTuple):
    groups: Ints
    returns: Floats
    lengths: Ints
    sums: Floats
    """Per group: its gradient, summed over episodes and laid out like the weights; then, if they are measured, each
    observed number's mean and summed squared offsets from it; then any critic's normal equations."""
    failure: str | None = None
    """What went wrong, in a block of one group. Only `lengths` is meaningful then."""


class Simulator(Protocol):
    def play(self, job: Job) -> Iterator[Played]:
        """The blocks in order. Only a few are in memory at a time."""

    def close(self) -> None: ...
