"""A player in a process of its own, since Python environments hold the GIL."""

import atexit
import threading

import cloudpickle
import gymnasium

from medianrl.agent.gym.player import Player, Wave, failed
from medianrl.agent.jobs import Job
from medianrl.envs.finding import IN_WORKER
from medianrl.envs.gym import GymTask, portable
from medianrl.envs.gym_instances import close_env
from medianrl.processes import CallFailed, Process

_player: Player
"""In the worker."""


def packed(task: GymTask) -> bytes:
    """With the registry, since a factory may name environments that only this process has registered."""
    return bytes(cloudpickle.dumps((task, list(map(portable, gymnasium.registry.values())))))


class RemotePlayer:
    def __init__(self, packed_task: bytes) -> None:
        self._packed_task, self._process, self._started = packed_task, Process({IN_WORKER: "1"}), False

    def start(self) -> None:
        """Raises if the task does not work in another process."""
        self._process.call(_start, self._packed_task)
        self._started = True

    def play(self, job: Job, agent: int, first: int, count: int) -> list[Wave]:
        try:
            if not self._started:
                self.start()
            return self._process.call(_play, job, agent, first, count)
        except (CallFailed, ChildProcessError) as error:
            self._started &= isinstance(error, CallFailed)
            return [failed(count, str(error))]

    def interrupt(self) -> None:
        """From any thread: make the process stop."""
        self._process.interrupt()

    def close(self) -> None:
        self._process.close()


def _start(packed_task: bytes) -> None:
    global _player
    task, registered = cloudpickle.loads(packed_task)
    gymnasium.registry.update({spec.id: spec for spec in registered})
    close_env(task.make(**task.settings[0]))
    _player = Player(task, threading.Event())
    atexit.register(_player.close)


def _play(job: Job, agent: int, first: int, count: int) -> list[Wave]:
    return _player.play(job, agent, first, count)
