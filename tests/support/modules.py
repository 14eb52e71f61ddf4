"""Users' PyTorch modules, and environments that need them."""

import math

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn


def small(observation_space, outputs, width=8):
    inputs = math.prod(observation_space.shape)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, width), nn.ELU(), nn.LayerNorm(width), nn.Linear(width, outputs)
    )


def wider(observation_space, outputs):
    return small(observation_space, outputs, 9)


class Remembering(nn.Module):
    """Its state is a pair with the batch on the second axis, and starts from learnt values."""

    def __init__(self, observation_space, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(observation_space.shape[0], 6), nn.Linear(6, outputs)
        self.start = nn.Parameter(torch.randn(1, 1, 6))

    def initial_state(self, batch):
        return self.start.expand(1, batch, 6), torch.ones(1, batch, 6)

    def forward(self, observations, state):
        features, state = self.lstm(observations[None], state)
        return self.head(features[0]), state


class Recall(gymnasium.Env):
    """A sign is shown once, and must be told `delay` steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.time += 1
        done = self.time > self.delay
        return np.float32([0, self.time == self.delay]), float(done and action == (self.sign > 0)), done, False, {}


class Spot(gymnasium.Env):
    """One step: say on which side of the picture the bright spot is."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(9, 9, 3), dtype=np.uint8):
        self.observation_space = spaces.Box(0, 255, shape, dtype)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.picture, self.side = np.zeros(self.observation_space.shape, np.uint8), self.np_random.integers(2)
        self.picture[self.np_random.integers(9), 6 * self.side + self.np_random.integers(3)] = 255
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}
