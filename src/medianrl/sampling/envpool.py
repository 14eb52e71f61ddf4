"""Stepping the members of EnvPool's pools, as `Instances` steps plain environments."""

from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Flags, Floats
from medianrl.envs.envpool import member
from medianrl.envs.gym import GymTask


class Member(NamedTuple):
    pool: Any
    number: int

    def close(self) -> None:
        """A pool ends with its last member."""


def new_members(task: GymTask, seeds: list[int], threads: int, agent: int) -> list[Member]:
    """Of one pool, with that agent's settings."""
    assert task.make_pool
    pool = task.make_pool(seeds, threads, **task.settings_of(agent))
    return [Member(pool, number) for number in range(len(seeds))]


class Members:
    """A member for each lane. One that has finished is not stepped, so EnvPool never resets it on its own."""

    def __init__(self, task: GymTask, width: int, agent: int = 0) -> None:
        self._task, self.width, self._agent, self.envs = task, width, agent, list[Any]()
        self._live: list[int] = []
        self._calls: list[tuple[Any, Any, Any]] = []
        """For each pool with a live lane: the pool, those lanes, and their members' numbers."""
        self._infos: list[Any] = []
        self.on_error: Any = None

    def reset(self, seeds: list[int], rows: Floats, masks: Flags | None = None) -> None:
        self.envs, self._live = new_members(self._task, seeds, 1, self._agent), []
        rows[:] = self._task.flatten(self.envs[0].pool.reset()[0], (len(seeds),))

    def reset_lane(self, lane: int, seed: int, rows: Floats, masks: Flags | None) -> None:
        """The member goes on with its own random stream, since it cannot be seeded again."""
        pool, number = self.envs[lane]
        rows[lane] = self._task.flatten(pool.reset(np.array([number], np.int32))[0], (1,))[0]

    def step(
        self,
        actions: Any,
        live: list[int],
        rows: Floats,
        rewards: Floats,
        terminations: Any,
        masks: Flags | None = None,
    ) -> list[int]:
        if live != self._live:
            pools = {id(self.envs[lane].pool): self.envs[lane].pool for lane in live}.values()
            lanes = [[lane for lane in live if self.envs[lane].pool is pool] for pool in pools]
            numbers = [np.array([self.envs[lane].number for lane in own], np.int32) for own in lanes]
            self._live, self._calls = live, list(zip(pools, map(np.array, lanes), numbers, strict=True))
        over, self._infos = list[int](), []
        for pool, own, numbers in self._calls:
            seen, rewards[own], terminations[own], truncated, info = pool.step(actions[own], numbers)
            rows[own] = seen if getattr(seen, "ndim", 0) == 2 else self._task.flatten(seen, own.shape)
            over += own[terminations[own] | truncated].tolist()
            self._infos.append(info)
        return [lane for lane in live if lane not in over] if over else live

    def info(self, lane: int) -> Any:
        """Of its last step."""
        calls = zip(self._calls, self._infos, strict=True)
        return next(member(info, own.tolist().index(lane)) for (_, own, _), info in calls if lane in own)

    def close(self) -> None:
        self.envs, self._calls = [], []
