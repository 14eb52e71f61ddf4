"""Tiny Gymnasium environments with known answers."""

import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import medianrl
from medianrl.sampling.gym_sharing import SEEDS

TINY = {"agents": 2, "episodes": 3, "rounds": 2, "workers": 1}


class Counting(gymnasium.Env):
    """`length` steps of `reward`; with a length of None it never ends."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0):
        self.length, self.reward = length, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), self.reward, self.time == self.length, False, {}


class Recording(gymnasium.Env):
    """Random observations, rewards and lengths. Appends each episode's (observation, action, reward) to `log`.

    The episodes that only look for a shared simulator are left out.
    """

    def __init__(self, observations, actions, log):
        self.observation_space, self.action_space, self.log = observations, actions, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = []
        if seed not in SEEDS:
            self.log.append(self.episode)
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.observation = self.observation_space.sample()
        return self.observation

    def step(self, action):
        self.episode.append((self.observation, action, reward := self.np_random.normal()))
        return self.observe(), reward, self.np_random.random() < 0.3, False, {}


class Traced(gymnasium.Wrapper):
    """Leaves a file named by event and process in `folder`.

    With a `parent`, that process waits until another has stepped, and the other then does as `elsewhere` says.
    """

    def __init__(self, folder, parent=None, elsewhere=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.folder, self.parent, self.elsewhere = Path(folder), parent, elsewhere
        self.note("made")

    def note(self, event):
        with (self.folder / f"{event}-{os.getpid()}").open("a") as stream:
            stream.write(".")

    def reset(self, *, seed=None, options=None):
        self.probed = seed in SEEDS
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if self.probed:
            pass
        elif self.parent == os.getpid():
            wait_until(lambda: any(self.folder.glob("stepped-*")))
        else:
            self.note("stepped")
            if self.elsewhere == "crash" and not (self.folder / "crashed").exists():
                (self.folder / "crashed").touch()
                os._exit(7)
            if self.elsewhere == "exit":
                sys.exit(0)
            if self.elsewhere == "hang":
                time.sleep(600)
        return super().step(action)

    def close(self):
        self.note("closed")


def traces(folder, event):
    """How often it happened, by process."""
    return {int(path.name.split("-")[1]): path.stat().st_size for path in folder.glob(f"{event}-*")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def reports(**options):
    """The first round's gradients, and the run."""
    seen = []

    def rule(rows):
        seen.append(rows)
        return 0 * rows[0]

    run = medianrl.train(**TINY | {"rounds": 1, "momentum": 0, "aggregator": rule} | options)
    return seen[0], run
