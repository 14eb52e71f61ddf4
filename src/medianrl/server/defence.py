"""Running the aggregation rule on the reports that are present, even when so few are that liars may be most of them."""

from dataclasses import dataclass

import numpy as np

from medianrl.aggregators.geometry import distances
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.arrays import Floats, Ints, State


@dataclass(frozen=True)
class Defence:
    rule: Rule
    tolerate: int
    seed: int
    quorum: int = 1
    """The fewest valid reports on which the server steps."""
    enrolled: int = 0
    """How many agents there are, if the absent are to have stand-ins."""

    def stand_ins(self, present: int) -> int:
        """They are needed only when the rule cannot withstand `tolerate` liars among those present."""
        return max(self.enrolled - present, 0) if self.rule.most_liars(present) < self.tolerate else 0

    def aggregate(
        self, rows: Floats, agents: Ints, round: int, state: State, episodes: int = 1
    ) -> tuple[Aggregate, dict[str, float]]:
        """The aggregate, and what the rule logged.

        Zeros for the absent keep the liars a minority. They would also outvote honest reports that are mostly noise,
        so they stay out if an honest agent vouches for the aggregate without them.
        """
        aggregate, figures = self.apply_rule(rows, agents, round, state, episodes)
        absent = self.stand_ins(len(rows))
        if not absent or self._is_vouched_for(aggregate.vector, rows):
            return aggregate, figures
        padded = np.vstack([rows, np.zeros((absent, rows.shape[1]))]), np.r_[agents, np.full(absent, -1)]
        aggregate, figures = self.apply_rule(*padded, round, state, episodes)
        weights = None if aggregate.weights is None else aggregate.weights[: len(rows)]
        return aggregate._replace(weights=weights), figures | {"stand_ins": float(absent)}

    def apply_rule(
        self, rows: Floats, agents: Ints, round: int, state: State, episodes: int = 1
    ) -> tuple[Aggregate, dict[str, float]]:
        """An absent agent may be honest, so it lowers no count of liars."""
        tolerate = max(min(self.tolerate, self.rule.most_liars(len(rows))), 0)
        context = Context(agents, round, tolerate, self.seed, episodes)
        return self.rule(rows, context, state), context.figures

    def _is_vouched_for(self, vector: Floats, rows: Floats) -> bool:
        """Whether it is nearer than zero to more reports than can be lies, and so points uphill for an honest agent."""
        return int((distances(rows, vector) < distances(rows, np.zeros_like(vector))).sum()) > self.tolerate
