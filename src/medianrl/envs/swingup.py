"""CartPoleSwingUp-v0: swing a hanging pole up and hold it there. The angle is 0 at the top."""

import math
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.spaces import Box
from medianrl.engine.lanes import Lanes
from medianrl.engine.noise import Noise, normal
from medianrl.envs.compiled import CompiledEnv, Rows
from medianrl.envs.drawing import draw_cart


class Constants(NamedTuple):
    gravity: float = 9.82
    cart_mass: float = 0.5
    pole_mass: float = 0.5
    length: float = 0.6
    force: float = 10.0
    friction: float = 0.1
    dt: float = 0.01
    track_limit: float = 2.4


def reset(constants: Constants, noise: Noise) -> Rows:
    return 0.2 * normal(noise, 0), 0.2 * normal(noise, 1), math.pi + 0.2 * normal(noise, 2), 0.2 * normal(noise, 3)


def observe(state: Rows, constants: Constants) -> Rows:
    x, speed, angle, spin = state
    return x, speed, np.cos(angle), np.sin(angle), spin


def step(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    x, speed, angle, spin = state
    gravity, cart_mass, pole_mass, length, force, friction, dt, track_limit = constants
    sin, cos = np.sin(angle), np.cos(angle)
    mass = cart_mass + pole_mass

    push = force * action[0] - friction * speed
    whirl = pole_mass * length * spin * spin * sin
    inertia = 4 * mass - 3 * pole_mass * cos * cos
    acceleration = (3 * pole_mass * gravity * sin * cos - 2 * whirl + 4 * push) / inertia
    angular_acceleration = (6 * mass * gravity * sin - 3 * whirl * cos + 6 * push * cos) / (length * inertia)

    x, angle = x + dt * speed, angle + dt * spin
    return (x, speed + dt * acceleration, angle, spin + dt * angular_acceleration), np.cos(angle), abs(x) > track_limit


def draw(canvas: Any, state: Rows, constants: Constants) -> None:
    draw_cart(canvas, state[0], -state[2], constants.length, constants.track_limit)


SWINGUP = CompiledEnv(
    reset, step, Box((-1.0,), (1.0,)), horizon=500, constants=Constants(), observe=observe, rewards=(-1, 1), draw=draw
)
