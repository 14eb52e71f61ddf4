"""Attacks that follow a fixed formula, whatever the server's rule. μ is the mean of the honest reports."""

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack, Colluding, View, length, squared_diameter, unit
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.options.parsing import Real, Whole


class TwoFaced(Colluding):
    """μ ∓ `shift` spreads along μ: the one to agents of odd number and to a server, and the other to the rest."""

    shift: Real = Field(1.0, ge=0, le=1e6)

    def row(self, view: View) -> Floats:
        return view.mean + (-1 if view.recipient % 2 else 1) * self.shift * view.spread * unit(view.mean)


class SignFlip(Attack):
    """-scale times the attackers' own gradients."""

    scale: Real = Field(2.5, gt=0)

    def rows(self, view: View) -> Floats:
        with np.errstate(over="ignore"):
            return -self.scale * view.own


class Gaussian(Attack):
    """Independent normal noise. Its deviation per coordinate is `scale` times the length of the honest mean."""

    scale: Real = Field(10.0, gt=0)

    def rows(self, view: View) -> Floats:
        with np.errstate(over="ignore"):
            return self.scale * length(view.mean) * view.rng.standard_normal(view.own.shape)


class AverageZero(Colluding):
    """-(the sum of the honest reports) / f, which makes the mean of all reports zero."""

    def row(self, view: View) -> Floats:
        return -len(view.honest) / len(view.own) * view.mean


class NonFinite(Attack):
    """Rows of NaN, infinity, minus infinity and 1e308, taken in turn."""

    def rows(self, view: View) -> Floats:
        values = np.take([np.nan, np.inf, -np.inf, 1e308], view.round + np.arange(len(view.own)), mode="wrap")
        return np.repeat(values[:, None], view.own.shape[1], axis=1)


class Silent(Attack):
    def rows(self, view: View) -> None:
        return None


class MinMax(Colluding):
    """μ - κμ/‖μ‖, with the largest κ that leaves it no farther from any honest report than two of those are apart
    (Shejwalkar and Houmansadr 2021).

    Its squared distance to the report μ + o is κ² + 2κ⟨o, μ/‖μ‖⟩ + ‖o‖², so κ is the least of the upper roots.
    """

    def row(self, view: View) -> Floats:
        direction = unit(view.mean)
        along = np.einsum("ij,j->i", view.offsets, direction)
        slack = squared_diameter(view.offsets) - np.square(view.offsets).sum(axis=1)
        kappa = float((np.sqrt(np.maximum(along**2 + slack, 0)) - along).min())
        return view.mean - kappa * direction


class MinSum(Colluding):
    """μ - κμ/‖μ‖, with the largest κ whose summed squared distance to the honest reports is within the greatest such
    sum of an honest report (Shejwalkar and Houmansadr 2021).

    That sum depends only on a point's distance from μ, so κ is the distance of the farthest honest report.
    """

    def row(self, view: View) -> Floats:
        return view.mean - float(np.sqrt(np.square(view.offsets).sum(axis=1).max())) * unit(view.mean)


class Trim(Attack):
    """Per coordinate, a value just past the honest extreme e on the side against μ (Fang et al. 2020).

    Each is drawn uniformly between e and whichever of e·factor and e/factor lies outside the honest range.
    """

    factor: Real = Field(2.0, ge=1)

    def rows(self, view: View) -> Floats:
        downwards = view.mean >= 0
        edge = np.where(downwards, view.reference.min(axis=0), view.reference.max(axis=0))
        limit = np.where(downwards == (edge < 0), self.factor, 1 / self.factor)
        with np.errstate(over="ignore"):
            rows: Floats = edge * (1 + (limit - 1) * view.rng.random(view.own.shape))
        return rows


class Mimic(Attack):
    """A copy of one agent's honest report, the same agent's all run long (Karimireddy, He and Jaggi 2022).

    By default it is the agent farthest out along the first principal axis of the first round's honest reports.
    In a round that it misses, the one then farthest out stands in.
    """

    agent: Whole | None = Field(None, ge=0)

    def check_fit(self, agents: int, actions: int) -> None:
        if self.agent is not None and self.agent >= agents:
            raise InputError(f"agent: must be less than {agents} (got {self.agent})")

    def __call__(self, view: View, state: State) -> tuple[Floats, State]:
        state = state or {"agent": np.array(view.senders[_outermost(view)] if self.agent is None else self.agent)}
        (places,) = np.nonzero(view.senders == state["agent"])
        row = np.concatenate([view.honest, view.own])[places[0] if len(places) else _outermost(view)]
        return np.tile(row, (len(view.own), 1)), state


def _outermost(view: View) -> int:
    # The first left singular vector is proportional to the rows' positions along the principal axis.
    return int(np.abs(np.linalg.svd(view.offsets, full_matrices=False).U[:, 0]).argmax())
