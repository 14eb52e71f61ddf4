"""CartPole-v1: keep a pole upright by pushing its cart left or right (Barto, Sutton and Anderson, 1983)."""

import math
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.spaces import Discrete
from medianrl.engine.lanes import Lanes
from medianrl.engine.noise import Noise, uniform
from medianrl.envs.compiled import CompiledEnv, Rows
from medianrl.envs.drawing import draw_cart


class Constants(NamedTuple):
    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5
    force: float = 10.0
    dt: float = 0.02
    track_limit: float = 2.4
    angle_limit: float = math.radians(12)


def reset(constants: Constants, noise: Noise) -> Rows:
    return (
        0.1 * uniform(noise, 0) - 0.05,
        0.1 * uniform(noise, 1) - 0.05,
        0.1 * uniform(noise, 2) - 0.05,
        0.1 * uniform(noise, 3) - 0.05,
    )


def step(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    x, speed, angle, spin = state
    gravity, cart_mass, pole_mass, half_length, force, dt, track_limit, angle_limit = constants
    sin, cos = np.sin(angle), np.cos(angle)
    mass = cart_mass + pole_mass
    pole_share = pole_mass / mass

    push = force / mass * (2.0 * action[0] - 1.0) + pole_share * half_length * spin * spin * sin
    angular_acceleration = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_share * cos * cos))
    acceleration = push - pole_share * half_length * angular_acceleration * cos

    x, angle = x + dt * speed, angle + dt * spin
    fallen = (abs(x) > track_limit) | (abs(angle) > angle_limit)
    return (x, speed + dt * acceleration, angle, spin + dt * angular_acceleration), 1.0, fallen


def draw(canvas: Any, state: Rows, constants: Constants) -> None:
    draw_cart(canvas, state[0], state[2], 2 * constants.half_length, constants.track_limit)


CARTPOLE = CompiledEnv(reset, step, Discrete(2), horizon=500, constants=Constants(), rewards=(1, 1), draw=draw)
