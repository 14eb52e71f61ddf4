"""What the server saw of each agent in each round, and which agents look faulty."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.geometry import distances
from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.defence import Admitted
from medianrl.core.arrays import Singles
from medianrl.core.messages import EXCUSES, NOT_ENROLLED

HEADER = ("round", "agent", "return", "distance", "weight", "dropped", "verdict")
# Honest agents' distances stay within this factor of the usual one, give or take so many standard errors.
_ODD_FACTOR, _STANDARD_ERRORS = 1.6, 1.25
# A distance is evidence only after so many rounds, and dropped reports only in more than this share of the rounds.
_FEWEST_ROUNDS, _DROPPED_SHARE = 10, 0.1


def info_column(key: str) -> str:
    return f"info_{key}"


class AgentRows(NamedTuple):
    """One round of the log."""

    figures: Singles
    """[agent, (return, distance, weight, and each key of `log_info`)]; NaN where there is none."""
    dropped: dict[int, str]
    verdicts: Mapping[int, str] = {}
    """The agents that the audit holds to be faulty, with the reason."""


def judge(reports: Admitted, aggregate: Aggregate | None, agents: int, verdicts: Mapping[int, str]) -> AgentRows:
    """Each agent's claimed return, its distance from the aggregate, and its weight in it."""
    info = reports.values.get("info", np.zeros((len(reports.agents), 2, 0)))
    figures = np.full((agents, 3 + info.shape[2]), math.nan, np.float32)
    with np.errstate(all="ignore"):
        figures[reports.agents, 3:] = np.where(info[:, 1] > 0, info[:, 0], math.nan)
        figures[reports.agents, 0] = reports.returns
        if aggregate:
            figures[reports.agents, 1] = distances(reports.values["gradient"], aggregate.vector)
            if aggregate.weights is not None:
                figures[:, 2] = 0
                figures[reports.agents, 2] = aggregate.weights
    if reports.fresh is not None:  # a recalled report keeps its weight, but claims nothing new
        figures[reports.agents[~reports.fresh], 0] = figures[reports.agents[~reports.fresh], 3:] = math.nan
    return AgentRows(figures, reports.dropped, verdicts)


class AgentLog:
    """The table of agents.csv. Each property is an array indexed by [round, agent]."""

    def __init__(self, agents: int, log_info: tuple[str, ...] = (), skipped: int = 0) -> None:
        self._agents, self._figures, self._codes, self._reasons = agents, array("f"), array("I"), {"": 0}
        self._keys, self._width = log_info, 3 + len(log_info)
        self.header = (*HEADER, *map(info_column, log_info))
        self.skipped = skipped
        """The rounds before its first, which a run without end has forgotten."""
        self.momentum = 0.0
        """The agents' momentum, which makes neighbouring rounds repeat each other's evidence."""
        self.audited = False

    def __len__(self) -> int:
        return len(self._codes) // (2 * self._agents)

    def append(self, rows: AgentRows) -> None:
        """Agents that it lacks were enrolled later."""
        if later := range(len(rows.figures), self._agents):
            figures = np.vstack([rows.figures, np.full((len(later), self._width), np.nan, np.float32)])
            rows = rows._replace(figures=figures, dropped=rows.dropped | dict.fromkeys(later, NOT_ENROLLED))
        codes = array("I", [0]) * (2 * self._agents)
        for column, reasons in enumerate((rows.dropped, rows.verdicts)):
            for agent, reason in reasons.items():
                codes[2 * agent + column] = self._reasons.setdefault(reason, len(self._reasons))
        self._figures.frombytes(rows.figures.tobytes())
        self._codes.extend(codes)

    def truncate(self, rounds: int) -> None:
        kept = (rounds - self.skipped) * self._agents
        del self._figures[self._width * kept :], self._codes[2 * kept :]

    def recast(self, agents: int, skipped: int) -> AgentLog:
        """A copy with more agents, or without the early rounds."""
        log, first = AgentLog(agents, self._keys, skipped), skipped - self.skipped
        figures = np.array(self._figures, np.float32).reshape(-1, self._agents, self._width)
        for own, *words in zip(figures[first:], self.dropped[first:], self.verdict[first:], strict=True):
            log.append(AgentRows(own, *({agent: text for agent, text in enumerate(row) if text} for row in words)))
        return log

    def rows(self, first: int = 0) -> Iterator[tuple[Any, ...]]:
        """The rows of agents.csv, after the `first` rounds."""
        reasons = list(self._reasons)
        for index in range(first * self._agents, len(self._codes) // 2):
            figures = [f"{value:.5g}" for value in self._figures[self._width * index : self._width * (index + 1)]]
            words = (reasons[code] for code in self._codes[2 * index : 2 * index + 2])
            yield self.skipped + index // self._agents + 1, index % self._agents, *figures[:3], *words, *figures[3:]

    def _column(self, index: int) -> Singles:
        return np.array(self._figures[index :: self._width], np.float32).reshape(-1, self._agents)

    @property
    def returns(self) -> Singles:
        """The mean return that the agent claimed."""
        return self._column(0)

    @property
    def distance(self) -> Singles:
        """The distance from the agent's gradient to the aggregate."""
        return self._column(1)

    @property
    def weight(self) -> Singles:
        """The agent's share in the aggregate; NaN if the rule cannot tell."""
        return self._column(2)

    @property
    def info(self) -> dict[str, Singles]:
        """For each key of `log_info`, the mean over the agent's steps."""
        return {key: self._column(index) for index, key in enumerate(self._keys, 3)}

    @property
    def dropped(self) -> NDArray[Any]:
        """Why the agent's report was dropped, or an empty string."""
        return self._words(0)

    @property
    def verdict(self) -> NDArray[Any]:
        """Why the audit held the agent to be faulty, or an empty string."""
        return self._words(1)

    def _words(self, index: int) -> NDArray[Any]:
        codes = np.array(self._codes[index::2], np.intp)
        return np.array(list(self._reasons), object)[codes].reshape(-1, self._agents)

    @property
    def relative_distance(self) -> Singles:
        """The distance as a multiple of the round's median distance. NaN in a round where that is 0."""
        distance = self.distance
        with np.errstate(all="ignore"):
            typical = _median(distance.T)[:, None]
            return np.where(typical > 0, distance / typical, np.float32("nan"))

    def suspects(self) -> dict[int, str]:
        """The agents that look faulty, each with the evidence: the audit's verdict, or without one their distances."""
        dropped, found = self.dropped, {}
        odd = self._verdicts() if self.audited else self._odd_distances()
        for agent in range(self._agents):
            notes, reasons = [], Counter(why for why in dropped[:, agent] if why and why not in EXCUSES)
            if reasons.total() > _DROPPED_SHARE * len(self):
                notes.append(f"dropped in {reasons.total()} of {len(self)} rounds ({reasons.most_common(1)[0][0]})")
            if agent in odd:
                notes.append(odd[agent])
            if notes:
                found[agent] = "; ".join(notes)
        return found

    def _verdicts(self) -> dict[int, str]:
        """Each agent's commonest verdict, if it stands at the end or stood for long."""
        found = {}
        for agent, verdicts in enumerate(self.verdict.T):
            counts = Counter(filter(None, verdicts))
            if counts and (verdicts[-1] or counts.total() > _DROPPED_SHARE * len(self)):
                found[agent] = f"{counts.most_common(1)[0][0]}, in {counts.total()} of {len(self)} rounds"
        return found

    def _odd_distances(self) -> dict[int, str]:
        """The agents whose mean log distance exceeds the usual one by more than chance explains.

        Liars can put the aggregate on themselves and on an agent of their choice. So nearness proves nothing, and the
        usual distance is that of the next nearest agent, however many are absent.
        """
        liars, distance = (self._agents - 1) // 2, self.distance.astype(float)
        usual = np.sort(distance, axis=1)[:, min(liars + 1, self._agents - 1)]  # NaNs sort last
        usual[~((usual > 0) & (usual < np.inf))] = np.nan
        relative = distance / usual[:, None]
        (agents,) = np.nonzero((~np.isnan(relative)).sum(axis=0) >= _FEWEST_ROUNDS)
        if len(agents) < liars + 2:
            return {}
        # Once a task is solved, gradients fade and their order freezes. Such rounds count for little.
        weights = np.minimum(usual / np.nanquantile(usual, 0.9), 1)[:, None]
        logs = np.log(relative[:, agents].clip(0.1, 10))

        def mean(values: Any) -> Any:
            counted = np.where(np.isnan(values), 0, weights[-len(values) :])
            return np.nansum(counted * values, axis=0) / np.maximum(counted.sum(axis=0), 1e-300)

        def typical(values: Any) -> Any:
            return np.sort(values)[liars + 1]

        # The standard error of a mean of an autoregression that forgets the share `fresh` in each round.
        levels, change = mean(logs), typical(mean(np.diff(logs, axis=0) ** 2)) / 2
        variance = typical(mean((logs - levels) ** 2))
        fresh = min(change / variance if change and variance else 1, 1 - self.momentum)
        independent = max(np.nansum(weights) * fresh / (2 - fresh), 1)
        margin = math.log(_ODD_FACTOR) + _STANDARD_ERRORS * math.sqrt(change / fresh / independent)
        far, sizes = levels > typical(levels) + margin, np.exp(mean(np.log(relative[:, agents].clip(1e-6, 1e6))))
        words = (f"{size:.3g} times the usual distance from the aggregate" for size in sizes[far])
        return dict(zip(agents[far].tolist(), words, strict=True))


def _median(values: Singles) -> Singles:
    """The upper median of each column, ignoring NaNs. The lower one could be set by a minority of equal rows."""
    padded = np.sort(np.vstack([values, np.full(values.shape[1], np.nan, np.float32)]), axis=0)  # NaNs sort last
    return np.take_along_axis(padded, (~np.isnan(values)).sum(axis=0, keepdims=True) // 2, axis=0)[0]  # type: ignore[no-any-return]
