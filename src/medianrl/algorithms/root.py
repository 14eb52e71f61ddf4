"""Episodes of the server's own, for a rule that trusts nobody: the server plays as one more honest agent."""

from functools import cached_property

import numpy as np

from medianrl.core.arrays import Floats, State, join_states, state_of
from medianrl.core.errors import AgentFailure, InputError
from medianrl.core.messages import Report, Request
from medianrl.envs.task import Task
from medianrl.learners.base import Learner
from medianrl.models.model import Policy
from medianrl.options.schema import MOST_EPISODES
from medianrl.sampling.evaluation import can_play, open_sampler
from medianrl.sampling.sampler import Sampler

_USUAL_EPISODES = 4
# Beyond any agent's number, so that the server's episodes are its own.
_FIRST_NUMBER = 2**32


class ServerPlayer:
    """It plays the first agent's environment, which it opens when that is first needed."""

    def __init__(self, task: Task, learner: Learner) -> None:
        self.task, self.learner = task, learner

    @cached_property
    def sampler(self) -> Sampler:
        if not can_play(self.task):
            raise InputError("aggregator: the rule plays episodes on the server, so give env in place of spaces")
        if self.learner.plays_segments and getattr(self.task, "instances", None):
            raise InputError("aggregator: the rule plays episodes on the server, and one_instance leaves it none")
        return open_sampler(self.task, 1)

    def close(self) -> None:
        if "sampler" in vars(self):
            self.sampler.close()


class Root:
    """What the server knows without its agents, in one look. It updates `state` in place as it plays.

    `segment` is the length of the round's segments, for a learner that plays those.
    """

    def __init__(self, player: ServerPlayer, request: Request, segment: int, state: State, name: str = "own") -> None:
        self._player, self._request, self._segment, self.state, self._name = player, request, segment, state, name
        self._reports, self._others = dict[int, Report](), dict[str, Root]()

    @property
    def look(self) -> int:
        return self._request.look

    @property
    def _played(self) -> Request:
        """Of several policies, the first."""
        return self._request if self._request.rows is None else self._request.of_row(0)

    def of_row(self, row: int) -> Root:
        """For one of several policies."""
        return self._other(f"{self._name} {row}", self._request.of_row(row))

    def guessed(self) -> Root:
        """With other episodes, which are not counted: what attackers can work out for themselves."""
        return self._other(f"guessed {self._name}", self._request)

    def _other(self, name: str, request: Request) -> Root:
        if name not in self._others:
            self._others[name] = Root(self._player, request, self._segment, self.state, name)
        return self._others[name]

    @cached_property
    def policy(self) -> Policy:
        return Policy(self._player.learner.model, self._played.params, self._played.scaling)

    def gradient(self, episodes: int) -> Floats:
        if (
            isinstance(episodes, bool)
            or not isinstance(episodes, int | np.integer)
            or not 0 < episodes <= MOST_EPISODES
        ):
            raise InputError(f"context.gradient: episodes must be from 1 to {MOST_EPISODES:,}, not {episodes!r}")
        return np.array(self.report(int(episodes))["gradient"])

    def report(self, episodes: int | None = None) -> Report:
        """By default, one that has been played already."""
        episodes = episodes or next(iter(self._reports), _USUAL_EPISODES)
        if episodes not in self._reports:
            self._reports[episodes] = self._play(episodes)
        return self._reports[episodes]

    def _play(self, episodes: int) -> Report:
        """A learner of segments plays one for each of the `episodes`."""
        player, request, owner = self._player, self._played, f"{self._name} {episodes}"
        is_counted, count = not self._name.startswith("guessed"), episodes if player.learner.plays_segments else 1
        if not player.learner.plays_segments:
            request = request._replace(episodes=range(request.episodes.start, request.episodes.start + episodes))
        elif self.state.get(f"{owner} played") != request.round:
            request = request._replace(steps=self._segment, look=0)
        numbers = (_FIRST_NUMBER * (2 - is_counted) + np.arange(count)) * len(player.task.settings)
        replies, learnt = player.learner(request, numbers, state_of(self.state, owner), player.sampler)
        for failure in replies.failures.values():
            raise AgentFailure(f"the server's environment failed: {failure}")
        self.state |= join_states({owner: learnt}) | {f"{owner} played": np.array(request.round)}
        if is_counted:
            self.state["counts"] = self.state.get("counts", 0) + np.array([len(request.episodes), replies.steps])
        return {name: np.mean([each[name] for each in replies.reports.values()], axis=0) for name in request.fields}


def played_so_far(state: State) -> tuple[int, int]:
    """The episodes and the steps."""
    episodes, steps = state.get("counts", (0, 0))
    return int(episodes), int(steps)
