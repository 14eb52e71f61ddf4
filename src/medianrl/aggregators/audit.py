"""The audit: leave out the agents that lie, and risk little more than the geometric median does.

docs/reference/defences.md has the argument.
"""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators import evidence as tests
from medianrl.aggregators.coordinatewise import coordinate_median
from medianrl.aggregators.evidence import (
    DOUBT,
    PANEL,
    SUSPICION,
    Evidence,
    News,
    middle,
    new_scratch,
    remember,
    run_tests,
)
from medianrl.aggregators.geometry import distances, pairwise_distances
from medianrl.aggregators.median import median_of, shares_at
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.core.arrays import Floats, Ints, Singles, State, join_states, state_of, with_rows, without_owner
from medianrl.core.streams import generator
from medianrl.engine.compiling import kernel

# Only the slow tests name an agent, and only if it stays this doubtful. The first that does gives the reason.
_NAMED = 0.5
_REASONS = {
    tests.OPPOSED + 1: "its reports oppose the others'",
    tests.ECHOING + 1: "its reports echo the others'",
    tests.LONG + 1: "its reports are too long",
    tests.SHORT + 1: "its reports are too short",
    tests.DRIFTING: "it keeps pushing its own way",
    tests.PEAKING: "it keeps pushing a few weights",
    tests.FAILING: "its returns lag far behind",
}
_NAMING = np.array(list(_REASONS))
# What is left of each suspicion when those above suspicion may be liars and one honest agent.
_BESIDE_A_BLOC = 0.4 * np.isin(_NAMING, [tests.LONG + 1, tests.SHORT + 1, tests.FAILING])
# No coordinate's scale is taken to be below this share of the mean.
_LEAST_SCALE = 0.05
# The doubt of a report that repeats another. Such go first, since only a minority can be left out.
_COPY = 1e9


Whiten = Callable[[Singles], Singles]


class Look(NamedTuple):
    """What the audit needs to know of an algorithm's look at the reports."""

    is_last: bool = True
    """Of its round."""
    whiten: Whiten | None = None
    """Rows as the optimiser would weigh them, if it does more than scale each coordinate. It may work in place."""
    is_first: bool = True


class Audited(Rule):
    """`rule` on the reports that are believed, kept near the geometric median of all."""

    rule: Rule
    agents: int
    tolerate: int
    momentum: float
    seed: int
    compressed: bool = False
    """Whether honest agents may leave out coordinates that they have a gradient for."""

    def most_liars(self, rows: int) -> int:
        return self.rule.most_liars(rows)

    def ignores_axes(self) -> bool:
        return self.rule.ignores_axes()

    @cached_property
    def _panels(self) -> Ints:
        """Rows of agents, as even as they can be. The shorter ones end with -1."""
        count = -(-self.agents // PANEL)
        order = generator(self.seed, "panels").permutation(self.agents) if count > 1 else np.arange(self.agents)
        return np.append(order, np.full(-self.agents % count, -1)).reshape(-1, count).T.copy()

    def _places(self, senders: Ints) -> Ints:
        """Each agent's row, or -1. A last entry serves the panels' padding. Stand-ins are nobody's."""
        places = np.full(self.agents + 1, -1)
        places[np.minimum(senders, self.agents)] = np.arange(len(senders))
        places[-1] = -1
        return places

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        """A searching attack calls this dozens of times a look, so it makes few calls of its own."""
        own, kept = state_of(state, "rule"), self._believed(rows, context.agents, state)
        if (most := self.rule.most_liars(len(kept))) < 0 or len(kept) == len(rows):
            context.figures["excluded"], aggregate = 0.0, self.rule(rows, context, own)
        else:
            context.figures["excluded"] = float(len(rows) - len(kept))
            among = context.among(context.agents.take(kept), min(context.tolerate, most))
            found, weights = self.rule(rows.take(kept, axis=0), among, own), np.zeros(len(rows))
            weights[kept] = math.nan if found.weights is None else found.weights
            aggregate = Aggregate(found.vector, weights, found.state, found.converged)
        if context.figures["excluded"] or not self.rule.most_liars(self.agents):
            aggregate = _tethered(aggregate, rows)
        if own or aggregate.state:
            state = without_owner(state, "rule") | join_states({"rule": aggregate.state})
        return Aggregate(aggregate.vector, aggregate.weights, state, aggregate.converged)

    def _believed(self, rows: Floats, senders: Ints, state: State) -> Ints:
        """The places of all but a minority: those in most doubt, from their past and from how their reports lie now."""
        past = state["doubts"] if "doubts" in state else np.zeros(self.agents)
        lengths, scratch = distances(rows, np.zeros(rows.shape[1])), np.empty((4, PANEL))
        if self.agents <= PANEL and len(rows) > 2 and senders[-1] >= 0:  # one panel, and no stand-ins
            _screen(doubts := past.take(senders), lengths, pairwise_distances(rows), scratch)
        else:
            places, doubts = self._places(senders), np.zeros(len(rows))
            for panel in self._panels:
                present = places[panel] >= 0
                if len(own := places[panel[present]]) > 2:
                    _screen(found := past[panel[present]], lengths[own], pairwise_distances(rows[own]), scratch)
                    doubts[own] = found
        kept = np.empty(len(rows), np.int64)
        return kept[: _keep(doubts, (-doubts).argsort(kind="stable"), senders, self.tolerate, kept)]

    def record(self, aggregate: Aggregate, rows: Floats, senders: Ints, returns: Floats, look: Look) -> Aggregate:
        """With the reports added to the evidence in its state, and without what only a minority ever asked for."""
        state, size = dict(aggregate.state), rows.shape[1]
        if "doubts" not in state:
            state |= Evidence.empty(self.agents, size, self.momentum > 0)._asdict()
            state |= {"doubts": np.zeros(self.agents), "private": np.zeros(size, bool)}
        claimed = np.full(self.agents, math.nan)
        claimed[senders] = returns
        if not look.is_last or "looks" in state:  # the mean of an agent's looks is its report for the round
            sums, counts = state.pop("pending", rows), state.pop("looks", np.zeros(self.agents)).copy()
            # Within a round, nothing else holds the sums.
            sums = np.zeros((self.agents, size)) if not counts.any() else sums.copy() if look.is_first else sums
            _add_rows(sums, counts, senders, rows)
            if look.is_last:
                (senders,) = np.nonzero(counts)
                rows = sums if counts.all() else sums[senders]
                rows /= counts[senders, None]
            else:
                state |= {"pending": sums, "looks": counts}
        if look.is_last:
            state |= self._tested(state, rows, senders, claimed, look.whiten)
        return aggregate._replace(vector=np.where(state["private"], 0.0, aggregate.vector), state=state)

    def _tested(self, state: State, rows: Floats, senders: Ints, returns: Floats, whiten: Whiten | None) -> State:
        copies = {name: state[name].copy() for name in Evidence._fields if name != "previous"}
        evidence, size = Evidence(state["previous"], **copies), rows.shape[1]
        logs, directions = np.full(self.agents, math.nan), np.zeros((self.agents, size), np.float32)
        remember(evidence, senders, rows, self.momentum, logs, directions)
        if self.momentum:
            previous = (
                rows if len(senders) == self.agents else with_rows(state, senders, {"previous": rows}, 0)["previous"]
            )
            evidence = evidence._replace(previous=previous)
        (known,) = np.nonzero(evidence.weights[:, 0])  # this round's senders may be mostly liars
        if whiten:
            moves = whiten(directions)
        else:  # about as RMSprop would, but by a scale that liars cannot set
            scale = coordinate_median(cast(Floats, evidence.magnitudes[known if len(known) < self.agents else ...]))
            moves = np.divide(directions, np.float32(scale / (scale.sum() / size or 1) + _LEAST_SCALE), out=directions)
        news = News(logs, returns, moves, state["doubts"] <= 1, np.empty(size, np.float32))
        run_tests(evidence, self._panels, news, self.tolerate, new_scratch())
        private = np.zeros(size, bool)
        owners = len(known) if self.compressed else self.tolerate
        _find_private(evidence.magnitudes, known, self.tolerate, owners, np.zeros(size, np.int32), private)
        doubts = evidence.tests[:, DOUBT, : tests.FAILING].max(axis=1)  # a site with low returns still has a say
        return evidence._asdict() | {"doubts": doubts, "private": private}

    def refitted(self, state: State, forgotten: Collection[int]) -> State:
        """With room for the agents that have joined since, and without any evidence of the `forgotten`."""
        if "doubts" not in state:
            return state
        known, fitted = len(state["doubts"]), dict(state)
        empty = Evidence.empty(self.agents, len(state["private"]), self.momentum > 0)._asdict()
        for name, rows in (empty | {"doubts": np.zeros(self.agents)}).items():
            if name != "cosines" or known == self.agents or self.agents <= PANEL:  # or the panels are others
                rows[tuple(map(slice, state[name].shape))] = state[name]
            rows[list(forgotten)], fitted[name] = 0, rows
        for panel in self._panels:
            fitted["cosines"][np.ix_(panel[panel >= 0], np.flatnonzero(np.isin(panel, list(forgotten))))] = 0
        return {name: array for name, array in fitted.items() if name not in ("pending", "looks")}

    def verdicts(self, state: State) -> dict[int, str]:
        if "tests" not in state or (suspicions := state["tests"][:, SUSPICION, _NAMING]).max() <= _NAMED:
            return {}
        # Liars who copy one honest agent make a bloc of `tolerate` + 1, beside which all others look odd.
        if ((suspicions.max(axis=1) <= _NAMED) & (state["weights"][:, 0] > 0)).sum() <= self.tolerate + 1:
            suspicions *= _BESIDE_A_BLOC
        (named,) = np.nonzero(suspicions.max(axis=1) > _NAMED)
        return {agent: _REASONS[_NAMING[(suspicions[agent] > _NAMED).argmax()]] for agent in named.tolist()}


@kernel
def _add_rows(sums: Floats, counts: Floats, senders: Ints, rows: Floats) -> None:
    for row, agent in enumerate(senders):
        counts[agent] += 1
        for k in range(rows.shape[1]):
            sums[agent, k] += rows[row, k]


@kernel
def _keep(doubts: Floats, worst_first: Ints, senders: Ints, tolerate: int, kept: Ints) -> int:
    """Write the places that are left without the most doubtful, and count them."""
    agents = count = 0
    for row in range(len(kept)):
        agents, kept[row] = agents + (senders[row] >= 0), row
    for row in worst_first[: max(min(tolerate, (agents - 1) // 2), 0)]:
        kept[row] = -1 if doubts[row] > 1 else row
    for row in range(len(kept)):
        if kept[row] >= 0:
            kept[count], count = row, count + 1
    return count


@kernel
def _screen(doubts: Floats, lengths: Floats, gaps: Floats, scratch: Floats) -> None:
    """Raise the doubts of reports that are far too long, and of all but one of any that nearly coincide."""
    count, ordered, nearest, typical, values = len(doubts), scratch[0], scratch[1], scratch[2], scratch[3]
    usual = middle(lengths, count, ordered)
    if usual > 0:
        for row in range(count):
            values[row] = abs(math.log(lengths[row] / usual))
        limit = 0.4 + 8 * middle(values, count, ordered)
        for row in range(count):
            doubts[row] = max(doubts[row], math.log(lengths[row] / usual) / limit)

    for row in range(count):
        typical[row] = middle(gaps[row], count, ordered)
        nearest[row] = ordered[1]
    # In few dimensions, honest reports often come close by chance. Their nearest neighbours show how close.
    near, far = middle(nearest, count, ordered), tests.middle(typical, count, ordered)
    for row in range(count):
        for other in range(row):
            if max(doubts[row], doubts[other]) < _COPY and gaps[row, other] < near / 2 * (near / far) ** 2:
                doubts[other if doubts[other] > max(doubts[row], 1) else row] = _COPY


def _tethered(aggregate: Aggregate, rows: Floats) -> Aggregate:
    """Moved into the smallest ball around the median of all rows that holds most of them."""
    point, converged = median_of(rows)
    reaches, gap = distances(rows, point), float(distances(aggregate.vector[None], point)[0])
    if gap <= (radius := sorted(reaches.tolist())[len(rows) // 2]):
        return aggregate
    median = Aggregate(point, shares_at(reaches), {}, converged)
    if not gap < math.inf:
        return median._replace(state=aggregate.state)
    share = radius / gap
    vector = share * aggregate.vector + (1 - share) * median.vector
    if aggregate.weights is None or median.weights is None:
        return aggregate._replace(vector=vector)
    return aggregate._replace(vector=vector, weights=share * aggregate.weights + (1 - share) * median.weights)


@kernel
def _find_private(
    magnitudes: Singles, senders: Ints, tolerate: int, most_owners: int, counts: NDArray[np.int32], private: Any
) -> None:
    """Mark the coordinates that only a minority has ever touched, unless too many agents have some of their own.

    An optimiser would give them full steps, with no honest gradient to oppose them. That is how backdoors are built.
    """
    most, rare, owners = min(tolerate, len(senders) - tolerate - 1), 0, 0
    for agent in senders:
        for k in range(len(counts)):
            counts[k] += magnitudes[agent, k] > 0
    for k in range(len(counts)):
        rare += 0 < counts[k] <= most
    for agent in senders[: len(senders) if rare else 0]:
        own = False
        for k in range(len(counts)):
            own |= (magnitudes[agent, k] > 0) & (counts[k] <= most)
        owners += own
    for k in range(len(counts) if 0 < owners <= most_owners else 0):
        private[k] = 0 < counts[k] <= most
