"""What a sampler is asked to play, and how that is cut into groups and blocks.

A group is up to GROUP_LIMIT consecutive episodes of one agent, which share a baseline. Groups depend on the job alone.
A block is the groups that one worker plays together. Blocks affect only speed.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from medianrl.core.arrays import Flags, Floats, Ints, Singles, State
from medianrl.engine.compiling import kernel
from medianrl.envs.task import Task
from medianrl.models.model import SAMPLED, Batch, Model, Policy

GROUP_LIMIT = 128
MOST_REPLAYED = 10_000
"""A Gymnasium episode that is under way for more steps cannot be taken up by another process."""
# A block's tape should still be in the processor's cache when the backward pass reads it.
_BLOCK_BYTES = 3_000_000
_FEWEST_LANES, _MOST_LANES = 32, 4096


class Job(NamedTuple):
    """Each of `agents` is to play `episodes` with `policy`."""

    policy: Policy
    stream: int
    """With the agent and the episode, it decides all of an episode's random draws."""
    agents: Ints
    episodes: range
    mode: int = SAMPLED
    recording: bool = False
    """Without this, a batch has only lengths and returns."""
    measuring: bool = False
    """Whether the learner will want the observations' moments."""
    observing: bool = False
    """Whether a recorded batch must have its observations, even if a tape could take their place."""


class SegmentJob(NamedTuple):
    """Each of `agents` is to play `steps` steps with `policy`, going on with the episode that it was in."""

    policy: Policy
    stream: int
    """With the agent and the step, it decides all random draws."""
    agents: Ints
    steps: int
    mode: int = SAMPLED
    line: Hashable = None
    """An agent has an episode under way for each line. Simulated attackers play on lines of their own."""
    log_info: tuple[str, ...] = ()
    """The keys of numbers to take from each step's `info`."""


class Segments(NamedTuple):
    """Consecutive steps, as [agent, step]. A new episode starts as soon as one ends."""

    observations: Floats
    following: Floats
    """The observation that each step led to, also at an episode's end."""
    drawn: Singles
    rewards: Floats
    terminated: Flags
    ended: Flags
    """Terminated or truncated."""
    returns: Floats
    """Of the episode so far. NaN where a gap in the experience has `ended` the steps, but not the episode."""
    masks: Flags
    """[agent, step, choice]. It has no choices if nothing can be forbidden."""
    memory: Singles
    remembered: Singles
    """The model's memory before each step, and after it."""

    @staticmethod
    def empty(task: Task, model: Model, agents: int, steps: int, mask_size: int = 0) -> Segments:
        seen, following = np.zeros((2, agents, steps, task.observations.size), task.row_type)
        (rewards, returns), flags = np.zeros((2, agents, steps)), np.zeros((2, agents, steps), bool)
        drawn, masks = (
            np.zeros((agents, steps, task.actions.size), np.float32),
            np.ones((agents, steps, mask_size), bool),
        )
        before, after = np.zeros((2, agents, steps, model.memory_size), np.float32)
        return Segments(seen, following, drawn, rewards, flags[0], flags[1], returns, masks, before, after)


class Played(NamedTuple):
    segments: Segments
    under_way: State
    """What it takes to go on with each agent's episode, in any process. Each array has a row per agent."""
    failures: dict[int, str]
    """By agent. Its segment means nothing, and its next one starts a new episode."""
    info: Floats | None = None
    """[agent, step, key of `log_info`]. NaN where a step gave no such number."""
    behaviour: Floats | None = None
    """[agent, step]: each action's log-probability under the policy that took it, if that was not the job's."""


def numbers_in(info: Any, keys: tuple[str, ...]) -> list[float]:
    """NaN for whatever is missing, or is not one finite number."""
    found = (np.asarray(info.get(key) if isinstance(info, Mapping) else None) for key in keys)
    values = (float(each.flat[0]) if each.size == 1 and each.dtype.kind in "biuf" else math.nan for each in found)
    return [value if abs(value) < 1e38 else math.nan for value in values]


def joined_segments(parts: Sequence[Played]) -> Played:
    """Those of several agents, in order."""
    if len(parts) == 1:
        return parts[0]
    segments, states, failures, info, _ = zip(*parts, strict=True)
    return Played(
        Segments(*map(np.concatenate, zip(*segments, strict=True))),
        {name: np.concatenate([own[name] for own in states]) for name in states[0]},
        {agent: failure for own in failures for agent, failure in own.items()},
        None if info[0] is None else np.concatenate(info),
    )


class Sampler(Protocol):
    @property
    def task(self) -> Task: ...

    @property
    def workers(self) -> int:
        """The cores that it may use. They are idle between its calls, so a learner may use them then."""

    def collect[Result](self, job: Job, consume: Callable[[Batch], Result]) -> Iterator[Result]:
        """Play the job, and give what `consume` makes of each batch, in order. Only a few are in memory at a time.

        `consume` may run on another thread, and must copy any recorded steps that it wants to keep.
        """

    def play_segments(self, job: SegmentJob, under_way: State) -> Played:
        """`under_way` is empty at first, and then what the last call gave for these agents."""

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
