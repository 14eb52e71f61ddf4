"""What a simulator is asked, and what it answers.

A group is up to GROUP_LIMIT consecutive episodes of one agent, which share a baseline. A block is the groups that
are played together, given as rows of (agent, first episode, count).
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from medianrl.core.arrays import Floats, Ints
from medianrl.engine.compiling import kernel
from medianrl.learners.estimators import Estimator
from medianrl.models.distributions import SAMPLED
from medianrl.models.passes import Network
from medianrl.models.tape import Earlier

GROUP_LIMIT = 128
# A block's tape should still be in the processor's cache when the backward pass reads it.
_BLOCK_BYTES = 3_000_000
_FEWEST_LANES, _MOST_LANES = 32, 4096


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


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


class Blocks:
    """The blocks in which `agents` each play `episodes`, for `workers` workers.

    `lane_bytes` is the memory that an episode takes. Without it, each block is one group.
    """

    def __init__(self, agents: Ints, episodes: range, lane_bytes: int | None = None, workers: int = 1) -> None:
        self._agents, self._episodes = agents, episodes
        self._per_agent = _divide_up(len(episodes), GROUP_LIMIT)
        self._groups = len(agents) * self._per_agent
        group_size = _divide_up(len(episodes), self._per_agent)
        lanes = (
            min(max(_BLOCK_BYTES // lane_bytes, _FEWEST_LANES, group_size), _MOST_LANES) if lane_bytes else group_size
        )
        turns = _divide_up(self._groups, workers * (lanes // group_size))
        self._per_block = _divide_up(self._groups, workers * turns)
        self.capacity = self._per_block * group_size

    def __len__(self) -> int:
        return _divide_up(self._groups, self._per_block)

    def __iter__(self) -> Iterator[Ints]:
        """Each block's groups, as rows of (agent, first episode, count), in that order."""
        at_once = self._per_block * _divide_up(_MOST_LANES, self._per_block)
        for first in range(0, self._groups, at_once):
            count = min(at_once, self._groups - first)
            rows = np.empty((count, 3), np.int64)
            _write_groups(self._agents, self._episodes.start, len(self._episodes), self._per_agent, first, rows)
            for start in range(0, count, self._per_block):
                yield rows[start : start + self._per_block]


@kernel
def _write_groups(agents: Ints, start: int, episodes: int, per_agent: int, first: int, rows: Ints) -> None:
    for row in range(len(rows)):
        agent, part = divmod(first + row, per_agent)
        begin, end = part * episodes // per_agent, (part + 1) * episodes // per_agent
        rows[row, 0], rows[row, 1], rows[row, 2] = agents[agent], start + begin, end - begin
