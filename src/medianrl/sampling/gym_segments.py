"""Playing segments of a Gymnasium environment, with an instance for each agent that stays in its episode.

An instance cannot be stored or sent. So an episode under way is kept as its seed and its actions, and a process that
lacks the instance, as after a resume, plays them again. If that leads elsewhere, a new episode starts.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from medianrl.core.arrays import State
from medianrl.engine.noise import episode_keys
from medianrl.envs.gym import GymTask, close_env, exits_as_errors
from medianrl.models.model import Model
from medianrl.sampling.envpool import Members, new_members
from medianrl.sampling.gym_rollout import Instances, Vector, fault_in, located
from medianrl.sampling.sampler import MOST_REPLAYED, Played, SegmentJob, Segments, numbers_in


def no_episodes(task: GymTask, model: Model, agents: int) -> State:
    """An age of 0 stands for an episode that is yet to start."""
    # Equipment must not be driven blind, and EnvPool cannot be seeded again.
    replayed = 0 if task.instances or task.make_pool else min(task.horizon, MOST_REPLAYED)
    return {
        "seed": np.zeros(agents, np.int64),
        "age": np.zeros(agents, np.int64),
        "earned": np.zeros(agents),
        "observation": np.zeros((agents, task.observations.size)),
        "mask": np.ones((agents, model.mask_size), bool),
        "memory": np.zeros((agents, model.memory_size), np.float32),
        "actions": np.zeros((agents, replayed, task.actions.size), np.float32),
    }


class _FirstMember:
    """A vector environment as a plain one. Of its `info`, only the masks are taken apart."""

    def __init__(self, task: GymTask, env: VectorEnv, heeds_masks: bool) -> None:
        self._task, self._vector, self._row = task, Vector(task, env), np.zeros((1, task.observations.size))
        self._mask = np.ones((1, task.actions.width), bool) if heeds_masks else None
        self.close = self._vector.close

    def reset(self, seed: int) -> tuple[Any, Any]:
        self._vector.reset([seed], self._row, self._mask)
        return self._seen()

    def step(self, action: Any) -> tuple[Any, ...]:
        reward, terminated = np.zeros(1), np.zeros(1, bool)
        going = self._vector.step(np.array([action]), [0], self._row, reward, terminated, self._mask)
        seen, info = self._seen()
        return seen, reward[0], terminated[0], not going, info

    def _seen(self) -> tuple[Any, Any]:
        layout = self._task.observations
        leaves = [
            self._row[0, place].reshape(part.shape) for part, place in zip(layout.parts, layout.places, strict=True)
        ]
        return layout.nest(leaves), {"action_mask": None if self._mask is None else self._mask[0]}


class _Seat:
    """An instance, and where its episode stood when it last played."""

    def __init__(self, env: Any) -> None:
        self.env, self.stood = env, (0, 0, b"")


class _Segment:
    """One call's play, in which each lane is an agent. One whose environment fails plays no further."""

    def __init__(self, task: GymTask, job: SegmentJob, under_way: State, seat_of: Callable[[int], _Seat]) -> None:
        self._task, self._job, self._agents, model = task, job, job.agents.tolist(), job.policy.model
        self._own = own = {name: rows.copy() for name, rows in under_way.items()}
        self._record = Segments.empty(task, model, len(job.agents), job.steps, model.mask_size)
        self._info = np.full((len(job.agents), job.steps, len(job.log_info)), np.nan)
        self.played = Played(self._record, own, {}, self._info)
        self._taken = np.zeros_like(self._record.drawn)
        self._rows, self._masks = own["observation"], own["mask"] if model.mask_size else None
        keys = np.hstack([episode_keys(job.stream, agent, 0, 1) for agent in self._agents])
        self._actor = model.actor(job.policy, keys, job.mode)
        self._actor.memory[:] = own["memory"]
        self._seats = dict[int, _Seat]()
        self._envs = Members(task, len(job.agents)) if task.make_pool else Instances(task, None, task.make, 1)
        self._envs.envs, self._live = [None] * len(job.agents), list(range(len(job.agents)))
        self._on_each(self._live, lambda lane: self._take_up(lane, seat_of(self._agents[lane])))
        self._envs.on_error = lambda lane, error: self._fail(lane, _explained(error))

    def _on_each(self, lanes: Iterable[int], work: Callable[[int], str | None]) -> None:
        for lane in list(lanes):
            try:
                fault = work(lane)
            except (Exception, SystemExit) as error:
                fault = _explained(error)
            if fault:
                self._fail(lane, fault)

    def _fail(self, lane: int, fault: str) -> None:
        self.played.failures[self._agents[lane]], self._own["age"][lane], self._rows[lane] = fault, 0, 0.0
        self._live = [other for other in self._live if other != lane]

    def _standing(self, lane: int) -> tuple[int, int, bytes]:
        return int(self._own["seed"][lane]), int(self._own["age"][lane]), self._rows[lane].tobytes()

    def _take_up(self, lane: int, seat: _Seat) -> None:
        """Bring the instance to where the episode stands, or else end that."""
        self._seats[lane], self._envs.envs[lane] = seat, seat.env
        (seed, age, _), stood, seat.stood = self._standing(lane), seat.stood, (0, 0, b"")
        if not age or stood == self._standing(lane):
            return
        task, history, alone = (
            self._task,
            self._own["actions"][lane],
            Instances(self._task, seat.env, self._task.make, 1),
        )
        row, mask = self._rows[[lane]], None if self._masks is None else self._masks[[lane]]
        if is_there := age <= len(history):
            alone.reset([seed], row, mask)
            actions = task.actions.to_env(history[:age])
            is_there = all(alone.step(actions[[time]], [0], row, np.zeros(1), [False], mask) for time in range(age))
        self._own["age"][lane] *= is_there and np.array_equal(row[0], self._rows[lane])

    def _reset(self, time: int, lane: int) -> None:
        seed = self._own["seed"][lane] = int(episode_keys(self._job.stream, self._agents[lane], time, 1)[1, 0] >> 1)
        self._envs.reset_lane(lane, seed, self._rows, self._masks)
        self._actor.memory[lane], self._began[lane] = 0, time

    def play(self, stopping: threading.Event) -> None:
        """This loop is most of what a step costs beside the environment, so the counting is left for afterwards."""
        task, record, actor, rows, masks = self._task, self._record, self._actor, self._rows, self._masks
        self._began = (-self._own["age"]).tolist()
        starting, cut_at = [lane for lane in self._live if not self._began[lane]], min(self._began) + task.horizon
        keys, remembers, to_env = self._job.log_info, actor.memory.size > 0, task.actions.to_env
        for time in range(self._job.steps):
            if stopping.is_set():
                raise CancelledError
            if starting:
                self._on_each(starting, partial(self._reset, time))
                starting, cut_at = [], min((self._began[lane] for lane in self._live), default=0) + task.horizon
            if remembers:
                record.memory[:, time] = actor.memory
            if not actor.act(rows, 2 * time, masks):  # no action is taken on an observation that is not finite
                self._on_each(self._live, lambda lane: fault_in(task, rows[lane], np.zeros(0)))
                actor.act(rows, 2 * time, masks)
            record.observations[:, time], record.drawn[:, time], self._taken[:, time] = rows, actor.drawn, actor.actions
            if masks is not None:
                record.masks[:, time] = masks
            if remembers:
                record.remembered[:, time] = actor.memory
            results = rows, record.rewards[:, time], record.terminated[:, time], masks
            going = self._envs.step(to_env(actor.actions), self._live, *results)
            record.following[:, time] = rows
            for lane in self._live if keys else ():
                self._info[lane, time] = numbers_in(self._envs.info(lane), keys)
            if len(going) < len(self._live) or time + 1 >= cut_at:
                goes_on = {lane for lane in going if time + 1 - self._began[lane] < task.horizon}
                record.ended[starting := [lane for lane in self._live if lane not in goes_on], time] = True
        self._on_each(self._live, self._put_down)
        self._own["memory"][:] = actor.memory

    def _put_down(self, lane: int) -> str | None:
        own, record, steps, began = self._own, self._record, self._job.steps, self._began[lane]
        seen = np.vstack([record.observations[lane], record.following[lane]])
        if fault := fault_in(self._task, seen, record.rewards[lane]):
            return fault
        earned, first = own["earned"][lane] if own["age"][lane] else 0.0, 0
        for end in (*np.flatnonzero(record.ended[lane, :-1]).tolist(), steps - 1):
            record.returns[lane, first : end + 1] = np.append(earned, record.rewards[lane, first : end + 1]).cumsum()[
                1:
            ]
            earned, first = 0.0, end + 1
        history = own["actions"][lane, max(-began, 0) : steps - began]
        history[:] = self._taken[lane, max(began, 0) :][: len(history)]
        own["age"][lane], own["earned"][lane] = 0 if record.ended[lane, -1] else steps - began, record.returns[lane, -1]
        self._seats[lane].stood = self._standing(lane)
        return None


class SegmentPlayer:
    """Owns environments, and serves one thread. Given an `instance`, it uses that alone, and leaves it open."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None, threads: int = 1) -> None:
        self._task, self._stopping, self._instance, self._threads = task, stopping, instance, threads
        self._seats: dict[Hashable, _Seat] = {}

    def play(self, job: SegmentJob, under_way: State) -> Played:
        if self._task.make_pool:
            self._seat_in_pools(job)
        segment = _Segment(self._task, job, under_way, lambda agent: self._seat(agent, job))
        segment.play(self._stopping)
        for agent in segment.played.failures:
            self._discard(self._name(agent, job))
        return segment.played

    def _seat_in_pools(self, job: SegmentJob) -> None:
        """The agents that have no seat yet share a pool, if they share their settings."""
        new = [agent for agent in job.agents.tolist() if self._name(agent, job) not in self._seats]
        for agents in [[agent] for agent in new] if self._task.agents_differ or not new else [new]:
            seeds = [int(episode_keys(job.stream, agent, 0, 1)[1, 0]) for agent in agents]
            for agent, own in zip(agents, new_members(self._task, seeds, self._threads, agents[0]), strict=True):
                self._seats[self._name(agent, job)] = _Seat(own)

    def _name(self, agent: int, job: SegmentJob) -> Hashable:
        return (agent, job.line) if self._instance is None else None

    def _seat(self, agent: int, job: SegmentJob) -> _Seat:
        if (name := self._name(agent, job)) not in self._seats:
            env = self._task.make(**self._task.settings_of(agent)) if self._instance is None else self._instance
            heeds_masks = job.policy.model.mask_size > 0
            self._seats[name] = _Seat(_FirstMember(self._task, env, heeds_masks) if isinstance(env, VectorEnv) else env)
        return self._seats[name]

    def _discard(self, name: Hashable) -> None:
        """It may be broken for good."""
        if (seat := self._seats.pop(name, None)) and self._instance is None:
            close_env(seat.env)

    def close(self) -> None:
        for name in list(self._seats):
            self._discard(name)


def _explained(error: BaseException) -> str:
    """An exit from a signal's handler is raised again."""
    try:
        with exits_as_errors():
            raise error
    except Exception as failure:
        return located(failure)
