"""What the audit remembers of each agent, and the tests that compare it with the others.

Agents are compared within panels of a bounded size, so time and memory grow linearly with the fleet. Every yardstick
is an order statistic that lies within the honest agents' range, as long as they are most of the panel.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.engine.compiling import inlined, kernel, subroutine

PANEL = 32
# The tests. Each of the first four has a quick version, and then a slow one.
OPPOSED, ECHOING, LONG, SHORT, DRIFTING, PEAKING, FAILING, TESTS = 0, 2, 4, 6, 8, 9, 10, 11
# The share of its evidence that each test keeps from round to round.
_QUICK, _SLOW, _LASTING, _KEPT_RETURN = 0.7, 0.98, 0.998, 0.9
_KEPT = (_QUICK, _SLOW) * 4 + (_LASTING, _LASTING, _KEPT_RETURN)
_KEPT_MAGNITUDE, _KEPT_SUSPICION = 0.9, 0.95
# A doubt of 1 is this many usual deviations, and more in the first few rounds.
_DEVIATIONS, _WARM_UP = 4.0, 3.0
# Smaller differences do no harm, however certain they are: in a cosine, and in the logs of a length and of a drift.
_LEAST_ECHO, _LEAST_LENGTH, _LEAST_DRIFT = 0.1, 0.2, 0.4
# An agent opposes the others if it lacks this share of their agreement, and fails if it lacks this share of their gain.
_LEAST_OPPOSITION, _LEAST_FAILURE, _LEAST_NAMED_OPPOSITION = 0.75, 0.7, 0.1
_TOUCHED, _LOG_OF_OVERFLOW = 1e-20, 1e3
_SCORE, _EXCESS, _CHANGE, ROUNDS, DOUBT, SUSPICION = range(6)


class Evidence(NamedTuple):
    """Each array has a row for each agent. Running means are kept as (sum, weight)."""

    previous: Floats
    """The last report, if the agents have momentum."""
    magnitudes: Singles
    """A running sum of each coordinate's share in the reports. It is zero only if no report ever touched it."""
    sums: Singles
    """A running sum of its moves' directions, less the mean direction, so that a round that it misses costs nothing."""
    weights: Floats
    """[agent, (of its momentum, of its sum)]"""
    cosines: Floats
    """[agent, place in its panel, (quick, slow), (sum, weight)]"""
    lengths: Floats
    """[agent, (quick, slow), (sum, weight)]: the log of a report's length over the usual one."""
    returns: Floats
    """[agent, (sum, weight, first)]"""
    tests: Floats
    """[agent, (score, squared excess, squared change, rounds, doubt, suspicion), test]"""

    @staticmethod
    def empty(agents: int, size: int, has_momentum: bool) -> Evidence:
        shapes = (agents, 2), (agents, min(agents, PANEL), 2, 2), (agents, 2, 2), (agents, 3), (agents, 6, TESTS)
        magnitudes, sums = np.zeros((2, agents, size), np.float32)
        return Evidence(np.zeros((agents, size * has_momentum)), magnitudes, sums, *map(np.zeros, shapes))


class News(NamedTuple):
    """A round as the tests see it, with a row for each agent. NaN marks an agent that has no such news."""

    logs: Floats
    """Of the length of each newest gradient."""
    returns: Floats
    moves: Singles
    """The newest gradients at length 1, and then as the optimiser would weigh them: it magnifies quiet directions."""
    believed: NDArray[np.bool_]
    centre: Singles
    """Room for the mean direction of a panel's believed moves."""


@kernel
def remember(
    evidence: Evidence, senders: Ints, rows: Floats, momentum: float, logs: Floats, directions: Singles
) -> None:
    """Write the log length and the direction of each sender's newest gradient, and add that to its magnitudes."""
    for row, agent in enumerate(senders):
        direction, magnitudes = directions[agent], evidence.magnitudes[agent]
        logs[agent] = _newest(evidence, agent, rows[row], momentum, direction)
        for k in range(0 if math.isnan(logs[agent]) else len(direction)):
            magnitude = np.float32(_KEPT_MAGNITUDE) * magnitudes[k] + abs(direction[k])
            magnitudes[k] = max(magnitude, np.float32(_TOUCHED)) if magnitude > 0 else magnitude


@subroutine
def _newest(evidence: Evidence, agent: int, row: Floats, momentum: float, direction: Singles) -> float:
    """Momentum would make each round repeat the evidence of the last, so it is undone. A zero says nothing."""
    previous, past, whole, square = evidence.previous[agent], momentum * evidence.weights[agent, 0], 0.0, 0.0
    evidence.weights[agent, 0], earlier = past + 1, previous if len(previous) else row
    before, shared = 0.0, 0.0
    for k in range(len(row)):
        whole += row[k] * row[k]
        square += (row[k] + past * (row[k] - earlier[k])) ** 2
        before += earlier[k] * earlier[k]
        shared += earlier[k] * row[k]
    # A report that only fades holds no new gradient. After a missed round, undoing the momentum would leave some.
    if 0 < shared <= 1.001 * momentum * before < math.inf and shared / before * shared > (1 - 1e-10) * whole:
        square = 0.0
    factor = 1 / math.sqrt(square) if 1e-16 * whole < square < math.inf else 0.0  # less is rounding
    for k in range(len(row) if factor else 0):
        direction[k] = (row[k] + past * (row[k] - earlier[k])) * factor
    return -math.log(factor) if factor else math.nan if square < math.inf else _LOG_OF_OVERFLOW


def new_scratch() -> Floats:
    """Rows for values, the same in order, each test's scores, and two tables of gaps."""
    return np.empty((2 + TESTS + 2 * PANEL, PANEL))


@kernel
def run_tests(evidence: Evidence, panels: Ints, news: News, tolerate: int, scratch: Floats) -> None:
    """Bring each agent's doubts and suspicions up to date. A panel is a row of agents, which may end with -1."""
    values, ordered, scores, gaps = scratch[0], scratch[1], scratch[2 : 2 + TESTS], scratch[2 + TESTS :]
    for row in panels:
        panel = row[: len(row) - int(row[-1] < 0)]
        liars = min(tolerate, (len(panel) - 1) // 2)
        _add_news(evidence, panel, news, values, ordered, scores[0])
        _add_moves(evidence, panel, news, scores[0])
        _measure_gaps(evidence, panel, gaps)
        for member in range(len(panel)):
            _score(evidence, panel, member, liars, gaps, values, ordered, scores[:, member])
        for test in range(TESTS):
            has_news = news.returns if test == FAILING else news.logs
            _compare(evidence, panel, has_news, test, liars, scores[test], values, ordered)


@subroutine
def _add_news(evidence: Evidence, panel: Ints, news: News, logs: Floats, ordered: Floats, lengths: Floats) -> None:
    for member, agent in enumerate(panel):
        lengths[member] = math.sqrt(_dot(news.moves[agent], news.moves[agent])) or 1.0
        logs[member] = news.logs[agent] + math.log(lengths[member])
        if not math.isnan(news.returns[agent]):
            own, claimed = evidence.returns[agent], min(max(news.returns[agent], -1e100), 1e100)
            own[2] = own[2] if own[1] else claimed
            own[0], own[1] = _KEPT_RETURN * own[0] + claimed, _KEPT_RETURN * own[1] + 1
    usual = middle(logs, len(panel), ordered)
    for member, agent in enumerate(panel):
        if math.isnan(logs[member]):
            continue
        _add(evidence.lengths[agent], min(max(logs[member] - usual, -1.0), 1.0))
        for other in range(member):
            if not math.isnan(logs[other]):
                cosine = _dot(news.moves[agent], news.moves[panel[other]]) / lengths[member] / lengths[other]
                _add(evidence.cosines[agent, other], cosine)
                _add(evidence.cosines[panel[other], member], cosine)


@subroutine
def _add_moves(evidence: Evidence, panel: Ints, news: News, lengths: Floats) -> None:
    centre, count = news.centre, 0
    centre[:] = 0
    for member, agent in enumerate(panel):
        if news.believed[agent] and not math.isnan(news.logs[agent]):
            move, factor, count = news.moves[agent], np.float32(1 / lengths[member]), count + 1
            for k in range(len(centre)):
                centre[k] += factor * move[k]
    share = np.float32(1 / max(count, 1))
    for member, agent in enumerate(panel):
        if not math.isnan(news.logs[agent]):
            sums, move, factor = evidence.sums[agent], news.moves[agent], np.float32(1 / lengths[member])
            evidence.weights[agent, 1] = _LASTING * evidence.weights[agent, 1] + 1
            for k in range(len(sums)):
                sums[k] = np.float32(_LASTING) * sums[k] + factor * move[k] - share * centre[k]


@inlined
def _add(means: Floats, value: float) -> None:
    for version, kept in enumerate((_QUICK, _SLOW)):
        means[version, 0], means[version, 1] = kept * means[version, 0] + value, kept * means[version, 1] + 1


@subroutine
def _measure_gaps(evidence: Evidence, panel: Ints, gaps: Floats) -> None:
    """The logs of how far each two sums lie apart: in the 2-norm, and in the 8-norm, which a few weights can lead."""
    for member, agent in enumerate(panel):
        for other in range(member):
            first, second, squares, peaks = (
                evidence.sums[agent],
                evidence.sums[panel[other]],
                np.float32(0),
                np.float32(0),
            )
            for k in range(len(first)):
                square = (first[k] - second[k]) * (first[k] - second[k]) + np.float32(1e-9)  # no denormal numbers
                squares += square
                peaks += square * square * (square * square)
            ours, theirs = evidence.weights[agent, 1], evidence.weights[panel[other], 1]
            growth = math.log(ours + theirs) / 2 if min(ours, theirs) > 0 else math.nan
            gaps[member, other] = gaps[other, member] = math.log(squares) / 2 - growth
            gaps[PANEL + member, other] = gaps[PANEL + other, member] = math.log(peaks) / 8 - growth


@subroutine
def _score(
    evidence: Evidence,
    panel: Ints,
    member: int,
    liars: int,
    gaps: Floats,
    values: Floats,
    ordered: Floats,
    scores: Floats,
) -> None:
    """An agent's scores, of which the higher is the worse. A score by pairs is vouched for by an honest partner."""
    agent, count = panel[member], len(panel)
    for test in range(FAILING):
        if LONG <= test < DRIFTING:
            total, weight = evidence.lengths[agent, test % 2]
            scores[test] = (total if test < SHORT else -total) / weight
            continue
        for other in range(count):
            if test >= DRIFTING:
                values[other] = gaps[(test - DRIFTING) * PANEL + member, other]
            else:
                total, weight = evidence.cosines[agent, other, test % 2]
                values[other] = (-total if test < ECHOING else total) / weight
        values[member] = -math.inf
        scores[test] = _vouched(values, count, liars, ordered)
    scores[FAILING] = -evidence.returns[agent, 0] / evidence.returns[agent, 1]


@subroutine
def _compare(
    evidence: Evidence,
    panel: Ints,
    news: Floats,
    test: int,
    liars: int,
    scores: Floats,
    values: Floats,
    ordered: Floats,
) -> None:
    """Doubt each agent by how far its score exceeds the usual one, in units of how far scores usually stray."""
    count, variance = len(panel), 0.0
    usual = _vouched(scores, count, liars, ordered)
    for member, agent in enumerate(panel):
        own, excess = evidence.tests[agent, :, test], scores[member] - usual
        if not math.isnan(news[agent] + excess):
            # A running mean that moves so much in a round has this variance. Liars cannot steady an honest agent's.
            change = (scores[member] - own[_SCORE]) ** 2 * min(own[ROUNDS], 1 / (1 - _KEPT[test])) / 2
            own[_SCORE], own[ROUNDS] = scores[member], own[ROUNDS] + 1
            share = max(1 / own[ROUNDS], 1 - _SLOW)
            own[_EXCESS] += share * (excess * excess - own[_EXCESS])
            own[_CHANGE] += share * (change - own[_CHANGE])
    for column in (_EXCESS, _CHANGE):
        for member, agent in enumerate(panel):
            values[member] = math.nan if math.isnan(scores[member]) else evidence.tests[agent, column, test]
        variance = max(variance, _vouched(values, count, liars, ordered))

    least = (_LEAST_OPPOSITION * max(-usual, 0.0), _LEAST_ECHO, _LEAST_LENGTH, _LEAST_LENGTH, _LEAST_DRIFT)[
        min(test // 2, 4)
    ]
    if test == FAILING:
        for member, agent in enumerate(panel):
            values[member] = math.nan if math.isnan(scores[member]) else evidence.returns[agent, 2]
        least = max(_LEAST_FAILURE * abs(usual + middle(values, count, ordered)), 0.1 * abs(usual))
    for member, agent in enumerate(panel):
        own, excess = evidence.tests[agent, :, test], scores[member] - usual
        if not math.isnan(news[agent] + excess):
            deviations = _DEVIATIONS * (1 + _WARM_UP / own[ROUNDS])
            own[DOUBT] = excess / (deviations * math.sqrt(variance)) if excess > least and own[ROUNDS] > 1 else 0.0
            # A site that differs has other lengths, drifts, and opposes a little. That may cost its say, not its name.
            bearable = 2 * least if LONG <= test <= PEAKING else _LEAST_NAMED_OPPOSITION * (test < ECHOING)
            grave = own[DOUBT] * (excess > bearable) * (own[ROUNDS] > _WARM_UP + 1)
            # Liars who match one honest agent make scores look steady. An agent's own unsteadiness speaks for it.
            if grave and own[_CHANGE] > variance:
                grave = excess / (deviations * math.sqrt(own[_CHANGE]))
            own[SUSPICION] += (min(grave, 3.0) - own[SUSPICION]) * max(1 / (own[ROUNDS] + 4), 1 - _KEPT_SUSPICION)


@subroutine
def _sort_known(values: Floats, count: int, ordered: Floats) -> int:
    """Sort those of the first `count` values that are not NaN, and count them."""
    known = 0
    for value in values[:count]:
        if not math.isnan(value):
            place, known = known, known + 1
            while place and ordered[place - 1] > value:
                ordered[place], place = ordered[place - 1], place - 1
            ordered[place] = value
    return known


@inlined
def middle(values: Floats, count: int, ordered: Floats) -> float:
    return _vouched(values, count, 0, ordered)


@inlined
def _vouched(values: Floats, count: int, liars: int, ordered: Floats) -> float:
    """The upper median of the known values, or a higher one if `liars` could hold all up to that. NaN if too few."""
    known = _sort_known(values, count, ordered)
    rank = max(known // 2, liars)
    return float(ordered[rank]) if rank < known else math.nan


@subroutine
def _dot(first: Singles, second: Singles) -> float:
    total = np.float32(0)
    for k in range(len(first)):
        total += first[k] * second[k]
    return float(total)
