"""Deciding which reports count. Nothing in a report is trusted."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from medianrl.aggregators.geometry import distances
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.aggregators.rules import build_rule
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import InputError, NotApplicable
from medianrl.core.messages import MOMENTS, Report, Request
from medianrl.options.plugins import label
from medianrl.options.schema import Options


class Admitted(NamedTuple):
    """The valid reports, in the order of their `agents`."""

    agents: Ints
    gradients: Floats
    returns: Floats
    moments: Floats
    """[report, mean or variance, number]; empty unless they were asked for."""
    dropped: dict[int, str]
    """Why each other agent has no row."""

    def median_return(self) -> float:
        return float(middle(self.returns)) if len(self.returns) else math.nan

    def reach(self, target: float, enrolled: int) -> bool:
        """Whether the median return does, and so many agents' that no minority of all could have claimed it alone."""
        return self.median_return() >= target and 2 * int((self.returns >= target).sum()) >= enrolled


def middle(values: Floats) -> Any:
    """The median along the first axis, without overflow. A minority cannot move it outside the range of the rest."""
    ordered, count = np.sort(values, axis=0), len(values)
    return ordered[count // 2] / 2 + ordered[(count - 1) // 2] / 2


def admit(messages: Mapping[int, Any], request: Request, agents: int) -> Admitted:
    """`messages` is keyed by the sender, as the transport knows it."""
    moments = MOMENTS if request.measuring else ()
    shapes = {"gradient": request.params.shape[-1:]} | dict.fromkeys(moments, request.scaling.shape[1:])
    fields = Report.__required_keys__ | shapes.keys()
    faults = [_fault(messages.get(agent), request.round, fields, shapes) for agent in range(agents)]
    senders = np.array([agent for agent, fault in enumerate(faults) if not fault], np.int64)
    valid = [messages[agent] for agent in senders.tolist()]
    gradients = np.array([report["gradient"] for report in valid], np.float64).reshape(-1, *shapes["gradient"])
    returns = np.array([report["mean_return"] for report in valid])
    measured = np.array([[report[name] for name in moments] for report in valid], np.float64)
    measured = measured.reshape(len(valid), len(moments), request.scaling.shape[1])

    # The numbers are checked for all reports at once, and one by one only if any is bad.
    if not (np.isfinite(gradients).all() and np.isfinite(measured).all() and measured[:, 1:].min(initial=0) >= 0):
        finite = np.asarray(np.isfinite(gradients).all(axis=1) & np.isfinite(measured).all(axis=(1, 2)))
        sound = finite & (measured[:, 1:] >= 0).all(axis=(1, 2))
        for row in np.flatnonzero(~sound):
            faults[senders[row]] = "negative variance" if finite[row] else "not finite"
        senders, gradients, returns, measured = senders[sound], gradients[sound], returns[sound], measured[sound]
    return Admitted(
        senders, gradients, returns, measured, {agent: fault for agent, fault in enumerate(faults) if fault}
    )


def _fault(message: Any, round: int, fields: frozenset[str], shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    if message is None:
        return "missing"
    if not isinstance(message, dict) or message.keys() != fields:
        return "wrong fields"
    if type(message["round"]) is not int or message["round"] != round:
        return "wrong round"
    if not isinstance(message["mean_return"], float):
        return "wrong type"
    for name, shape in shapes.items():
        array = message[name]
        if type(array) is not np.ndarray or array.dtype.char not in "fd":
            return "wrong type"
        if array.shape != shape:
            return "wrong length"
    return None if math.isfinite(message["mean_return"]) else "not finite"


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


def _defence(options: Options, agents: int) -> Defence:
    """For `agents` reports: in an ensemble, those of its smallest group."""
    rule = build_rule(options.aggregator, options.pre_aggregation)
    name, most = " then ".join([*options.pre_aggregation, label(options.aggregator)]), rule.most_liars(agents)
    if most < 0:
        raise NotApplicable(f"aggregator: {name} cannot run on {agents} agents")
    needed = options.tolerate or 0
    if needed > most:
        raise NotApplicable(f"tolerate: {name} withstands at most {most} liars among {agents} agents, not {needed}")
    tolerate = most if options.tolerate is None else options.tolerate
    rule.check_size(agents, tolerate)

    def fewest_rows(liars: int) -> int:
        return bisect_left(range(agents + 1), liars, 1, key=rule.most_liars)

    least = agents - tolerate if options.algorithm == "certified" else fewest_rows(0)
    quorum = options.quorum or max(agents // 2 + 1, fewest_rows(0 if options.stand_ins else needed), least)
    if quorum > agents:
        raise InputError(f"quorum: {quorum} is more than the {agents} agents of a group")
    if quorum < least:
        raise InputError(f"quorum: {options.algorithm} with {name} needs at least {least} reports, not {quorum}")
    return Defence(rule, tolerate, options.seed, quorum, agents if options.stand_ins else 0)
