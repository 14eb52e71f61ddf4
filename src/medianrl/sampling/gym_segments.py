"""Playing segments of a Gymnasium environment, with an instance for each agent that stays in its episode.

An instance cannot be stored or sent. So an episode under way is kept as its seed and its actions, and a process that
lacks the instance, as after a resume, plays them again. If that leads elsewhere, a new episode starts.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from medianrl.core.arrays import Flags, Floats, Singles, State, rows_of
from medianrl.engine.noise import episode_keys
from medianrl.envs.gym import GymTask, exits_as_errors
from medianrl.models.model import Model
from medianrl.sampling.gym_rollout import Instances, Vector, fault_in, located
from medianrl.sampling.sampler import MOST_REPLAYED, Played, SegmentJob, Segments, numbers_in


def no_episodes(task: GymTask, model: Model, agents: int) -> State:
    """An age of 0 stands for an episode that is yet to start."""
    replayed = 0 if task.instances else min(task.horizon, MOST_REPLAYED)  # equipment must not be driven blind
    return {
        "seed": np.zeros(agents, np.int64),
        "age": np.zeros(agents, np.int64),
        "earned": np.zeros(agents),
        "observation": np.zeros((agents, task.observations.size)),
        "mask": np.ones((agents, model.mask_size), bool),
        "memory": np.zeros((agents, model.memory_size), np.float32),
        "actions": np.zeros((agents, replayed, task.actions.size), np.float32),
    }


class _Seat:
    """An instance, and the episode that it is in."""

    def __init__(self, task: GymTask, env: Any) -> None:
        self.env = Vector(task, env) if isinstance(env, VectorEnv) else Instances(task, env, task.make, 1)
        self._task, self._reward, self._terminated = task, np.zeros((1, 1)), np.zeros(1, bool)
        self.seed, self.age, self.earned, self.row = 0, 0, 0.0, np.zeros((1, task.observations.size))

    def take_up(self, episode: State, row: Floats, mask: Flags | None) -> None:
        """Bring the instance to where the episode stands, or else end that. From now on it writes `row` and `mask`."""
        self._mask = mask
        seed, age, self._history = int(episode["seed"]), int(episode["age"]), episode["actions"]
        if age and not ((seed, age) == (self.seed, self.age) and np.array_equal(row, self.row)):
            self.age, self.row = 0, row.copy()
            if age <= len(self._history):
                self.reset(seed)
                actions = self._task.actions.to_env(self._history[:age])
                while self.step(actions[self.age : self.age + 1], self._history[self.age]) and self.age < age:
                    pass
            age *= self.age == age and np.array_equal(row, self.row)
        self.age, self.earned, self.row = age, float(episode["earned"]), row

    def reset(self, seed: int) -> None:
        self.seed, self.earned = seed, 0.0
        self.env.reset([seed], self.row, self._mask)

    def step(self, action: Any, kept: Singles) -> bool:
        """Whether the episode goes on. `kept` is the action as the policy gave it."""
        if self.age < len(self._history):
            self._history[self.age] = kept
        self._terminated[0] = False
        going = self.env.step(action, [0], self.row, self._reward, self._terminated, self._mask)
        self.reward, self.terminated = self._reward.item(), self._terminated.item()
        self.age, self.earned = (
            self.age + 1 if going and self.age + 1 < self._task.horizon else 0,
            self.earned + self.reward,
        )
        return self.age > 0


class SegmentPlayer:
    """Owns environments, and serves one thread. Given an `instance`, it uses that alone, and leaves it open."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None) -> None:
        self._task, self._stopping, self._instance = task, stopping, instance
        self._seats: dict[Hashable, _Seat] = {}

    def play(self, job: SegmentJob, under_way: State) -> Played:
        task, model, agents = self._task, job.policy.model, job.agents.tolist()
        own = {name: rows.copy() for name, rows in under_way.items()}
        info = np.full((len(agents), job.steps, len(job.log_info)), np.nan)
        played = Played(record := Segments.empty(task, model, len(agents), job.steps, model.mask_size), own, {}, info)
        keys = np.hstack([episode_keys(job.stream, agent, 0, 1) for agent in agents])
        actor, rows, seats = model.actor(job.policy, keys, job.mode), own["observation"], dict[int, _Seat]()
        masks, actor.memory[:] = own["mask"] if model.mask_size else None, own["memory"]

        def on_each(lanes: Iterable[int], work: Callable[[int], str | None]) -> None:
            """An agent whose work raises, or gives a fault, plays no further."""
            for lane in list(lanes):
                try:
                    fault = work(lane)
                except (Exception, SystemExit) as error:
                    fault = _explained(error)
                if fault:
                    played.failures[agents[lane]], own["age"][lane], rows[lane] = fault, 0, 0.0
                    seats.pop(lane, None)
                    self._discard(self._name(agents[lane], job))

        def take_up(lane: int) -> None:
            seats[lane] = self._seat(agents[lane], job)
            seats[lane].take_up(
                rows_of(own, lane), rows[lane : lane + 1], None if masks is None else masks[lane : lane + 1]
            )

        def reset(lane: int) -> None:
            seats[lane].reset(int(episode_keys(job.stream, agents[lane], time, 1)[1, 0] >> 1))
            actor.memory[lane] = 0

        def step(lane: int) -> None:
            seat = seats[lane]
            if not seat.step(actions[lane : lane + 1], actor.actions[lane]):
                record.ended[lane, time], record.terminated[lane, time] = True, seat.terminated
            record.rewards[lane, time], record.returns[lane, time] = seat.reward, seat.earned
            if job.log_info:
                info[lane, time] = numbers_in(seat.env.info, job.log_info)

        def put_down(lane: int) -> str | None:
            own["seed"][lane], own["age"][lane], own["earned"][lane] = (
                seats[lane].seed,
                seats[lane].age,
                seats[lane].earned,
            )
            seen = np.vstack([record.observations[lane], record.following[lane]])
            return fault_in(task, seen, record.rewards[lane])

        on_each(range(len(agents)), take_up)
        for time in range(job.steps):
            if self._stopping.is_set():
                raise CancelledError
            on_each([lane for lane, seat in seats.items() if not seat.age], reset)
            if model.memory_size:
                record.memory[:, time] = actor.memory
            if not actor.act(rows, 2 * time, masks):  # no action is taken on an observation that is not finite
                on_each(seats, lambda lane: fault_in(task, rows[lane], np.zeros(0)))
                actor.act(rows, 2 * time, masks)
            record.observations[:, time], record.drawn[:, time] = rows, actor.drawn
            if masks is not None:
                record.masks[:, time] = masks
            if model.memory_size:
                record.remembered[:, time] = actor.memory
            actions = task.actions.to_env(actor.actions)
            on_each(seats, step)
            record.following[:, time] = rows
        on_each(seats, put_down)
        own["memory"][:] = actor.memory
        return played

    def _name(self, agent: int, job: SegmentJob) -> Hashable:
        return (agent, job.line) if self._instance is None else None

    def _seat(self, agent: int, job: SegmentJob) -> _Seat:
        if (name := self._name(agent, job)) not in self._seats:
            env = self._task.make(**self._task.settings_of(agent)) if self._instance is None else self._instance
            self._seats[name] = _Seat(self._task, env)
        return self._seats[name]

    def _discard(self, name: Hashable) -> None:
        """It may be broken for good."""
        if (seat := self._seats.pop(name, None)) and self._instance is None:
            seat.env.close()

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
