"""A task of one step, whose best action is known."""

import gymnasium
import numpy as np
from gymnasium import spaces

REAL, UNIT = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Box(-1, 1, (1,))


class Aim(gymnasium.Env):
    """It shows `level` plus up to `reach`, and pays `wage` less the action's distance from `best(what it showed)`."""

    def __init__(self, best, level=0.0, reach=1.0, seen=REAL, actions=UNIT, wage=0.0):
        self.best, self.level, self.reach, self.wage = best, level, reach, wage
        self.observation_space, self.action_space = seen, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if isinstance(self.observation_space, spaces.Discrete):
            self.shown = int(self.np_random.integers(self.observation_space.n))
        else:
            self.shown = self.level + self.reach * self.np_random.uniform(-1, 1, 1)
        return self.shown, {}

    def step(self, action):
        return self.shown, self.wage - abs(float(action[0]) - np.ravel(self.best(self.shown))[0]), True, False, {}
