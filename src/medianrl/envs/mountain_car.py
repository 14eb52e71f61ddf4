"""MountainCar-v0 and MountainCarContinuous-v0: rock a weak car out of a valley (Moore, 1990)."""

from typing import Any, NamedTuple

import numpy as np

from medianrl.core.spaces import Box, Discrete
from medianrl.engine.compiling import inlined
from medianrl.engine.lanes import Lanes
from medianrl.engine.noise import Noise, uniform
from medianrl.envs.compiled import CompiledEnv, Rows
from medianrl.envs.drawing import draw_valley

_LEFT, _RIGHT = -1.2, 0.6


class Constants(NamedTuple):
    force: float = 0.001
    gravity: float = 0.0025
    max_speed: float = 0.07
    goal_position: float = 0.5
    goal_velocity: float = 0.0


def reset(constants: Constants, noise: Noise) -> Rows:
    start = uniform(noise, 0)
    return 0.2 * start - 0.6, 0.0 * start


@inlined
def _drive(state: Rows, throttle: Lanes, constants: Constants) -> tuple[Rows, Lanes]:
    """The next state, and whether it is at the goal."""
    force, gravity, max_speed, goal_position, goal_velocity = constants
    speed = np.clip(state[1] + force * throttle - gravity * np.cos(3.0 * state[0]), -max_speed, max_speed)
    position = state[0] + speed
    speed = np.where((position <= _LEFT) & (speed < 0.0), 0.0, speed)
    position = np.clip(position, _LEFT, _RIGHT)
    return (position, speed), (position >= goal_position) & (speed >= goal_velocity)


def step(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    following, arrived = _drive(state, action[0] - 1.0, constants)
    return following, -1.0, arrived


def step_continuous(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    following, arrived = _drive(state, action[0], constants)
    return following, 100.0 * arrived - 0.1 * action[0] * action[0], arrived


def draw(canvas: Any, state: Rows, constants: Constants) -> None:
    draw_valley(canvas, state[0], constants.goal_position, _LEFT, _RIGHT)


MOUNTAIN_CAR = CompiledEnv(reset, step, Discrete(3), horizon=200, constants=Constants(), rewards=(-1, -1), draw=draw)
MOUNTAIN_CAR_CONTINUOUS = CompiledEnv(
    reset,
    step_continuous,
    Box((-1.0,), (1.0,)),
    horizon=999,
    constants=Constants(force=0.0015, goal_position=0.45),
    rewards=(-0.1, 100),
    draw=draw,
)
