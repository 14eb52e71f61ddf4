"""Playing segments of a Gymnasium environment, with an instance for each agent that stays in its episode.

An instance cannot be stored or sent. So an episode under way is kept as its seed and its actions, and a process that
lacks the instance, as after a resume, plays them again. If that leads elsewhere, a new episode starts.
"""

import threading
from collections.abc import Hashable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from medianrl.core.arrays import Floats, State
from medianrl.engine.noise import episode_keys
from medianrl.envs.gym import GymTask, exits_as_errors
from medianrl.sampling.gym_rollout import Instances, Vector, located
from medianrl.sampling.sampler import MOST_REPLAYED, Played, SegmentJob, Segments


def no_episodes(task: GymTask, agents: int) -> State:
    """An age of 0 stands for an episode that is yet to start."""
    replayed = 0 if task.instances else min(task.horizon, MOST_REPLAYED)  # equipment must not be driven blind
    return {
        "seed": np.zeros(agents, np.int64),
        "age": np.zeros(agents, np.int64),
        "earned": np.zeros(agents),
        "observation": np.zeros((agents, task.observations.size)),
        "actions": np.zeros((agents, replayed, task.actions.size), np.float32),
    }


@dataclass
class _Seat:
    """An instance, and where it stands."""

    env: Instances | Vector
    place: Any = None


class SegmentPlayer:
    """Owns environments, and serves one thread. Given an `instance`, it uses that alone, and leaves it open."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None) -> None:
        self._task, self._stopping, self._instance = task, stopping, instance
        self._seats: dict[Hashable, _Seat] = {}

    def play(self, job: SegmentJob, under_way: State) -> Played:
        task, agents = self._task, job.agents.tolist()
        own, record = (
            {name: rows.copy() for name, rows in under_way.items()},
            Segments.empty(task, len(agents), job.steps),
        )
        keys = np.hstack([episode_keys(job.stream, agent, 0, 1) for agent in agents])
        actor, failures, seats = (
            job.policy.model.actor(job.policy, keys, job.mode),
            dict[int, str](),
            dict[int, _Seat](),
        )
        rows, ages, history = own["observation"], own["age"].tolist(), own["actions"]

        def fail(lane: int, error: Exception | str) -> None:
            failures[agents[lane]] = error if isinstance(error, str) else located(error)
            seats.pop(lane, None)
            ages[lane], rows[lane] = 0, 0.0
            self._discard(self._name(agents[lane], job))

        for lane, agent in enumerate(agents):
            try:
                with exits_as_errors():
                    seats[lane] = self._seat(agent, job)
                    ages[lane] *= self._take_up(seats[lane], {name: array[lane] for name, array in own.items()})
            except Exception as error:
                fail(lane, error)
        fresh = np.zeros((len(agents), job.steps), bool)
        rewards, terminated = np.zeros((len(agents), 1)), np.zeros(len(agents), bool)
        views = [
            (rows[lane : lane + 1], rewards[lane : lane + 1], terminated[lane : lane + 1])
            for lane in range(len(agents))
        ]

        for time in range(job.steps):
            if self._stopping.is_set():
                raise CancelledError
            for lane in [lane for lane in seats if not ages[lane]]:
                own["seed"][lane] = episode_keys(job.stream, agents[lane], time, 1)[1, 0] >> 1
                try:
                    with exits_as_errors():
                        seats[lane].env.reset([int(own["seed"][lane])], views[lane][0])
                    fresh[lane, time] = True
                except Exception as error:
                    fail(lane, error)
            if not actor.act(rows, 2 * time):  # no action is taken on an observation that is not finite
                for lane in list(seats):
                    if fault := task.observations.fault(rows[lane]):
                        fail(lane, f"an observation {fault}")
            record.observations[:, time], record.drawn[:, time] = rows, actor.drawn
            actions, terminated[:] = (
                task.actions.to_env(np.nan_to_num(actor.actions) if failures else actor.actions),
                False,
            )
            for lane, seat in list(seats.items()):
                if ages[lane] < history.shape[1]:
                    history[lane, ages[lane]] = actor.actions[lane]
                try:
                    going = _step(seat, actions[lane : lane + 1], *views[lane])
                except Exception as error:
                    fail(lane, error)
                    continue
                ages[lane] += 1
                if not going or ages[lane] >= task.horizon:
                    ages[lane], record.ended[lane, time] = 0, True
            record.following[:, time], record.rewards[:, time], record.terminated[:, time] = (
                rows,
                rewards[:, 0],
                terminated,
            )

        for lane, seat in list(seats.items()):
            if fault := task.observations.fault(np.vstack([record.observations[lane], record.following[lane]])):
                fail(lane, f"an observation {fault}")
            elif not (abs(record.rewards[lane]) < 1e38).all():
                fail(lane, "a reward is a NaN or an infinity")
            else:
                own["earned"][lane] = _add_up(
                    record.rewards[lane], fresh[lane], own["earned"][lane], record.returns[lane]
                )
                seat.place = _place(own["seed"][lane], ages[lane], rows[lane])
        own["age"][:] = ages
        return Played(record, own, failures)

    def _name(self, agent: int, job: SegmentJob) -> Hashable:
        return (agent, job.line) if self._instance is None else None

    def _seat(self, agent: int, job: SegmentJob) -> _Seat:
        if (name := self._name(agent, job)) not in self._seats:
            task = self._task
            env = task.make(**task.settings_of(agent)) if self._instance is None else self._instance
            self._seats[name] = _Seat(
                Vector(task, env) if isinstance(env, VectorEnv) else Instances(task, env, task.make, 1)
            )
        return self._seats[name]

    def _take_up(self, seat: _Seat, episode: State) -> bool:
        """Bring the instance to where the episode stands, and say whether that worked."""
        age, place, seat.place = int(episode["age"]), seat.place, None
        if not age or place == _place(episode["seed"], age, episode["observation"]):
            return True
        if age > len(episode["actions"]):
            return False
        row = np.zeros((1, self._task.observations.size))
        seat.env.reset([int(episode["seed"])], row)
        for action in self._task.actions.to_env(episode["actions"][:age])[:, None]:
            if not _step(seat, action, row, np.zeros((1, 1)), [False]):
                return False
        return np.array_equal(row[0], episode["observation"])

    def _discard(self, name: Hashable) -> None:
        """It may be broken for good."""
        with suppress(KeyError):
            seat = self._seats.pop(name)
            if self._instance is None:
                seat.env.close()

    def close(self) -> None:
        for name in list(self._seats):
            self._discard(name)


def _place(seed: Any, age: int, observation: Floats) -> tuple[int, int, bytes]:
    return int(seed), age, observation.tobytes()


def _step(seat: _Seat, action: Any, row: Floats, reward: Floats, terminated: Any) -> bool:
    """Whether the episode goes on."""
    try:
        return bool(seat.env.step(action, [0], row, reward, terminated))
    except SystemExit:  # entering the block for every step would be slow
        with exits_as_errors():
            raise


def _add_up(rewards: Floats, fresh: Any, earned: float, returns: Floats) -> float:
    """Write each step's return so far. An episode starts where `fresh` says, and before that has `earned` already."""
    for time, (reward, starts) in enumerate(zip(rewards.tolist(), fresh.tolist(), strict=True)):
        returns[time] = earned = reward + (0.0 if starts else earned)
    return earned
