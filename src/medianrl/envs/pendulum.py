"""Pendulum-v1: swing a pendulum up with a weak motor, and hold it there. The angle is 0 at the top."""

import math
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.spaces import Box
from medianrl.engine.lanes import Lanes
from medianrl.engine.noise import Noise, uniform
from medianrl.envs.compiled import CompiledEnv, Rows
from medianrl.envs.drawing import draw_links


class Constants(NamedTuple):
    g: float = 10.0
    """Gravity, under Gymnasium's name."""
    mass: float = 1.0
    length: float = 1.0
    dt: float = 0.05


def reset(constants: Constants, noise: Noise) -> Rows:
    return math.pi * (2.0 * uniform(noise, 0) - 1.0), 2.0 * uniform(noise, 1) - 1.0


def observe(state: Rows, constants: Constants) -> Rows:
    angle, spin = state
    return np.cos(angle), np.sin(angle), spin


def step(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    (angle, spin), torque = state, action[0]
    gravity, mass, length, dt = constants
    from_top = (angle + math.pi) % (2 * math.pi) - math.pi
    cost = from_top * from_top + 0.1 * spin * spin + 0.001 * torque * torque
    acceleration = 1.5 * gravity / length * np.sin(angle) + 3 / (mass * length * length) * torque
    spin = np.clip(spin + dt * acceleration, -8.0, 8.0)
    return (from_top + dt * spin, spin), -cost, False


def draw(canvas: Any, state: Rows, constants: Constants) -> None:
    draw_links(canvas, [math.pi + state[0]])


PENDULUM = CompiledEnv(
    reset,
    step,
    Box((-2.0,), (2.0,)),
    horizon=200,
    constants=Constants(),
    observe=observe,
    rewards=(-16.3, 0),
    draw=draw,
)
