"""Attacks aimed at the audit. μ is the mean of the honest reports."""

import math

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack, View, length, unit
from medianrl.core.arrays import Floats, State
from medianrl.options.parsing import Real, Whole


class Camouflage(Attack):
    """Each attacker keeps its own noise, less the attackers' mean, and all shift against μ by `shift` spreads over √f.

    At a shift of 1, the distances between the reports look honest.
    """

    shift: Real = Field(1.0, ge=0, le=1e6)

    def rows(self, view: View) -> Floats:
        return self.shifted(view, -view.mean)

    def shifted(self, view: View, direction: Floats) -> Floats:
        own = view.finite_own
        centre = view.mean + self.shift * view.spread / math.sqrt(len(own)) * unit(direction)
        noise = own - own.mean(axis=0) if len(own) > 1 else own - view.mean
        room = np.sqrt(np.maximum(np.square(own).sum(axis=1) - length(centre) ** 2, 0))
        return np.array([centre + size * unit(row) for size, row in zip(room, noise, strict=True)])


class Drift(Attack):
    """Their own gradients, plus `size` honest deviations in every coordinate, with signs that last `rounds` rounds."""

    size: Real = Field(0.1, ge=0, le=1e6)
    rounds: Whole = Field(1000, ge=1)

    def __call__(self, view: View, state: State) -> tuple[Floats, State]:
        period = (view.round - 1) // self.rounds
        if state.get("period") != period:
            state = {"period": np.array(period), "signs": view.rng.choice([-1.0, 1.0], len(view.mean))}
        return view.own + self.size * state["signs"] * view.deviation, state


class Nudge(Attack):
    """Their own gradients, plus `size` honest deviations on a few weights: towards the first action, and less noise."""

    size: Real = Field(1.0, ge=-1e6, le=1e6)

    def rows(self, view: View) -> Floats:
        push = np.zeros(len(view.mean))
        push[view.output_bias[0]], push[view.output_bias.stop : view.policy.model.size] = 1, -1
        return view.own + self.size * push * view.deviation


class Betray(Camouflage):
    """Honest for `trust` rounds, and then `camouflage` for `strike` rounds, again and again."""

    shift: Real = Field(3.0, ge=0, le=1e6)
    trust: Whole = Field(20, ge=0)
    strike: Whole = Field(5, ge=1)

    def rows(self, view: View) -> Floats:
        return view.own if (view.round - 1) % (self.trust + self.strike) < self.trust else super().rows(view)


class TakeTurns(Attack):
    """In each round one attacker sends -`scale` times μ, at the length of its own gradient. The others are honest."""

    scale: Real = Field(1.0, gt=0, le=1e6)

    def rows(self, view: View) -> Floats:
        rows, turn = view.finite_own.copy(), view.round % len(view.own)
        rows[turn] = -self.scale * np.linalg.norm(rows[turn]) * unit(view.mean)
        return rows


class Frame(Attack):
    """One attacker copies the first honest agent, and the others oppose it, so that it seems to be at fault."""

    def rows(self, view: View) -> Floats:
        victim, rows = view.reference[0], view.finite_own
        rows = math.sqrt(0.5) * (rows - view.mean - (victim - view.mean)) + view.mean
        rows[0] = victim
        return np.asarray(rows)
