"""FLTrust (Cao et al., 2021): each report is trusted as far as it agrees with the server's own gradient."""

import numpy as np
from pydantic import Field

from medianrl.aggregators.geometry import distances, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.core.arrays import Floats, State
from medianrl.options.parsing import Whole


class FLTrust(Rule):
    """The rows at the length of the server's gradient, weighted by their cosines with it, or by 0 if negative."""

    episodes: Whole | None = Field(None, ge=1, le=1_000_000)
    """By default the server plays as much as one agent."""

    def most_liars(self, rows: int) -> int:
        return rows - 1

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        root = context.gradient(self.episodes or context.episodes)
        units, length = _units(np.vstack([rows, root])), distances(root[None], np.zeros_like(root))
        trust = np.maximum(np.einsum("ij,j->i", units[:-1], units[-1]), 0)
        weights = trust / (trust.sum() or 1)
        return Aggregate(length * weighted_mean(weights, units[:-1]), weights, state)


def _units(rows: Floats) -> Floats:
    """Each at length 1, however large or small it is. Zero stays zero."""
    largest = abs(rows).max(axis=1, keepdims=True)
    rows = rows / np.where(largest > 0, largest, 1)
    return np.asarray(rows / np.maximum(distances(rows, np.zeros(rows.shape[1])), 1)[:, None])
