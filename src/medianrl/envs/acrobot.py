"""Acrobot-v1: swing the tip of two hanging links above a line, with a motor between them (Sutton and Barto, 1998)."""

import math
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.spaces import Discrete
from medianrl.engine.compiling import inlined
from medianrl.engine.lanes import Lanes
from medianrl.engine.noise import Noise, uniform
from medianrl.envs.compiled import CompiledEnv, Rows
from medianrl.envs.drawing import draw_links


class Constants(NamedTuple):
    gravity: float = 9.8
    upper_mass: float = 1.0
    lower_mass: float = 1.0
    length: float = 1.0
    """Of each link, whose mass lies at its middle."""
    inertia: float = 1.0
    torque: float = 1.0
    dt: float = 0.2


def reset(constants: Constants, noise: Noise) -> Rows:
    return (
        0.2 * uniform(noise, 0) - 0.1,
        0.2 * uniform(noise, 1) - 0.1,
        0.2 * uniform(noise, 2) - 0.1,
        0.2 * uniform(noise, 3) - 0.1,
    )


def observe(state: Rows, constants: Constants) -> Rows:
    shoulder, elbow, shoulder_spin, elbow_spin = state
    return np.cos(shoulder), np.sin(shoulder), np.cos(elbow), np.sin(elbow), shoulder_spin, elbow_spin


@inlined
def _rates(state: Rows, torque: Lanes, constants: Constants) -> Rows:
    """The state's derivative in time, from the mass matrix [[whole, shared], [shared, lower]]."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    gravity, upper_mass, lower_mass, length, inertia, _, _ = constants
    half, coupling = length / 2, lower_mass * length * length / 2
    lower = lower_mass * half * half + inertia
    shared = lower + coupling * np.cos(elbow)
    whole = upper_mass * half * half + inertia + lower_mass * length * length + 2 * shared - lower

    whirl, lower_weight = coupling * np.sin(elbow), lower_mass * half * gravity * np.sin(shoulder + elbow)
    upper_weight = (upper_mass * half + lower_mass * length) * gravity * np.sin(shoulder)
    at_shoulder = whirl * elbow_spin * (elbow_spin + 2 * shoulder_spin) - upper_weight - lower_weight
    at_elbow = torque - whirl * shoulder_spin * shoulder_spin - lower_weight
    elbow_rate = (whole * at_elbow - shared * at_shoulder) / (whole * lower - shared * shared)
    return shoulder_spin, elbow_spin, (at_shoulder - shared * elbow_rate) / whole, elbow_rate


@inlined
def _ahead(state: Rows, rates: Rows, time: float) -> Rows:
    return (
        state[0] + time * rates[0],
        state[1] + time * rates[1],
        state[2] + time * rates[2],
        state[3] + time * rates[3],
    )


def step(state: Rows, action: Rows, constants: Constants, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    torque, dt = constants.torque * (action[0] - 1.0), constants.dt
    first = _rates(state, torque, constants)  # one step of Runge and Kutta's fourth-order method
    second = _rates(_ahead(state, first, dt / 2), torque, constants)
    third = _rates(_ahead(state, second, dt / 2), torque, constants)
    fourth = _rates(_ahead(state, third, dt), torque, constants)
    moved = _ahead(_ahead(_ahead(_ahead(state, first, dt / 6), second, dt / 3), third, dt / 3), fourth, dt / 6)

    shoulder, elbow = (moved[0] + math.pi) % (2 * math.pi) - math.pi, (moved[1] + math.pi) % (2 * math.pi) - math.pi
    shoulder_spin, elbow_spin = (
        np.clip(moved[2], -4 * math.pi, 4 * math.pi),
        np.clip(moved[3], -9 * math.pi, 9 * math.pi),
    )
    is_up = -np.cos(shoulder) - np.cos(shoulder + elbow) > 1.0
    return (shoulder, elbow, shoulder_spin, elbow_spin), 1.0 * is_up - 1.0, is_up


def draw(canvas: Any, state: Rows, constants: Constants) -> None:
    draw_links(canvas, [state[0], state[0] + state[1]])


ACROBOT = CompiledEnv(
    reset, step, Discrete(3), horizon=500, constants=Constants(), observe=observe, rewards=(-1, 0), draw=draw
)
