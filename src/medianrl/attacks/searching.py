"""Attacks that try rows against the server's rule, and send the one that does most harm.

μ is the mean of the honest reports, and A is the aggregate that the server will get.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack, Colluding, View, dot, length, unit
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.options.parsing import Real, Whole

_PER_DECADE = 5
_REFINEMENTS = 10
_GOLDEN = (3 - math.sqrt(5)) / 2


def search(
    view: View, origin: Floats, direction: Floats, aim: Floats, loss: Callable[[Floats, Floats], float] = dot
) -> tuple[float, Floats]:
    """The least `loss` of the server's aggregate and `aim`, and the row origin + t·unit(direction) that gives it.

    t runs from 0.01 to 1,000 times the honest spread. If the honest mean is longer than the spread, t runs on to
    1,000 times that length, so that agents who agree closely do not confine the attackers too.
    """
    direction, reach = unit(direction), max(view.spread, length(view.mean))

    if not reach or not direction.any():
        return loss(view.outcome(origin), aim), origin
    lowest = math.log10(max(view.spread / reach, 1e-6)) - 2
    outcome, aim = view.along(origin, direction, aim)
    value, power = _minimise(lambda power: loss(outcome(reach * math.pow(10, power)), aim), lowest, 3.0)
    return value, origin + reach * math.pow(10, power) * direction


def _minimise(loss: Callable[[float], float], low: float, high: float) -> tuple[float, float]:
    """The least value found, and where: a grid scan, then golden sections. `loss` need not be continuous."""
    grid = np.linspace(low, high, math.ceil((high - low) * _PER_DECADE) + 1).tolist()
    value, index = min((loss(point), index) for index, point in enumerate(grid))
    near, best, far = grid[max(index - 1, 0)], grid[index], grid[min(index + 1, len(grid) - 1)]
    for _ in range(_REFINEMENTS):
        if abs(near - best) > abs(far - best) + 1e-9:  # the margin keeps rounding from choosing between equal sides
            near, far = far, near
        probe = best + _GOLDEN * (far - best)
        if (found := loss(probe)) < value:
            near, best, value = best, probe, found
        else:
            far = probe
    return value, best


class Adaptive(Colluding):
    """μ - κμ/‖μ‖, with κ searched for the least ⟨A, μ⟩."""

    def row(self, view: View) -> Floats:
        return search(view, view.mean, -view.mean, view.mean)[1]


class InnerProduct(Adaptive):
    """-κμ (Xie, Koyejo and Gupta 2020). Unless κ is given it is searched from -1 up, which is the adaptive attack."""

    kappa: Real | None = None

    def row(self, view: View) -> Floats:
        if self.kappa is None:
            return super().row(view)
        with np.errstate(over="ignore"):
            return -self.kappa * view.mean


class LittleIsEnough(Colluding):
    """μ - κs, where s holds the honest deviation of each coordinate (Baruch, Baruch and Goldberg 2019).

    Unless κ is given it is searched for the least ⟨A, μ⟩, with both signs: a positive κ helps the server if ⟨s, μ⟩ < 0.
    """

    kappa: Real | None = None

    def row(self, view: View) -> Floats:
        if self.kappa is None:
            sides = [search(view, view.mean, sign * view.deviation, view.mean) for sign in (-1, 1)]
            return min(sides, key=lambda side: side[0])[1]
        with np.errstate(over="ignore"):
            return view.mean - self.kappa * view.deviation


class Steer(Colluding):
    """μ + κu, where u raises the bias of one action, with κ searched for the greatest ⟨A, u⟩."""

    action: Whole = Field(0, ge=0)

    def check_fit(self, agents: int, actions: int) -> None:
        if self.action >= actions:
            raise InputError(f"action: must be less than {actions} (got {self.action})")

    def row(self, view: View) -> Floats:
        place, direction = view.output_bias[self.action], np.zeros_like(view.mean)
        direction[place] = 1
        return search(view, view.mean, direction, -direction)[1]


class Normalized(Colluding):
    """ζ·unit(C/‖C‖ - λ·sign μ), where C is the aggregate without an attack (Fang, Wang and Gong 2025).

    λ and then ζ are searched for the widest angle between A and C. While λ is searched the rows are
    ‖C‖·(C/‖C‖ - λ·sign μ): the factor makes the attack independent of the gradients' scale.
    """

    def row(self, view: View) -> Floats:
        clean = view.outcome(view.finite_own)

        def cosine(aggregate: Floats, heading: Floats) -> float:
            return dot(unit(aggregate), heading)

        narrower, turned = search(view, clean, -np.sign(view.mean), unit(clean), cosine)
        wider, scaled = search(view, np.zeros_like(clean), turned, unit(clean), cosine)
        return scaled if wider < narrower else turned


class Undertow(Attack):
    """μ - κg/‖g‖, where g is this round's honest gradient alone, with κ searched for the least ⟨A, g⟩.

    Momentum makes μ a mean over many rounds. This undoes the newest of them, and leaves the server to follow
    the stale rest, past the point where that was right.
    """

    momentum: Real = Field(0.9, ge=0, lt=1)
    """The momentum that the attackers assume the agents to use."""

    def __call__(self, view: View, state: State) -> tuple[Any, State]:
        past = self.momentum * state.get("weight", np.zeros(()))
        newest = view.mean + past * (view.mean - state.get("mean", 0.0))
        row = search(view, view.mean, -newest, newest)[1]
        return np.tile(row, (len(view.own), 1)), {"mean": view.mean, "weight": past + 1}


class Erode(Colluding):
    """μ - κu, where u is each parameter times its honest deviation, with κ searched for the least ⟨A, u⟩.

    It pulls the weights back towards zero round after round, hardest where the honest reports disagree most.
    """

    def row(self, view: View) -> Floats:
        learnt = view.params * view.deviation
        return search(view, view.mean, -learnt, learnt)[1]
