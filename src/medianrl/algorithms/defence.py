"""Which reports count, and how they become one vector. Nothing in a report is trusted."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from medianrl.aggregators.audit import Audited, Look
from medianrl.aggregators.geometry import distances, is_finite, weighted_mean
from medianrl.aggregators.rule import Aggregate, Context, Rule
from medianrl.aggregators.rules import build_rule
from medianrl.aggregators.span import span_coordinates
from medianrl.algorithms.root import Root
from medianrl.core.arrays import Flags, Floats, Ints, State, rows_of
from medianrl.core.errors import InputError, NotApplicable
from medianrl.core.messages import Fields, Request
from medianrl.options.plugins import label
from medianrl.options.schema import Options

RETURN_FIELDS = {"mean_return", "episodes"}
_LONG = 1024


class Admitted(NamedTuple):
    """The valid reports."""

    agents: Ints
    """Their senders, in order."""
    values: dict[str, Floats]
    """For each field, a row per report."""
    dropped: dict[int, str]
    """Why each other agent has no row."""
    root: Root | None = None
    fresh: Flags | None = None
    """Which rows are of this look, if the others are recalled from earlier ones."""

    def only(self, chosen: Any) -> Admitted:
        """The reports that the mask `chosen` marks."""
        return Admitted(self.agents[chosen], rows_of(self.values, chosen), self.dropped, self.root)

    def claims(self) -> Admitted:
        """With only what `returns` needs."""
        return self._replace(values={name: self.values[name] for name in RETURN_FIELDS & self.values.keys()})

    def of_row(self, row: int) -> Admitted:
        """For whoever keeps that one of several policies."""
        return self._replace(root=self.root and self.root.of_row(row))

    @property
    def returns(self) -> Floats:
        """As claimed. NaN for an agent that has yet to finish an episode."""
        claimed = self.values["mean_return"]
        return np.where(self.values["episodes"] > 0, claimed, np.nan) if "episodes" in self.values else claimed

    def median_return(self) -> float:
        """NaN unless most of the senders have a return."""
        returns = self.returns
        known = returns[~np.isnan(returns)]
        return float(middle(known)) if 2 * len(known) > len(returns) else math.nan

    def reach(self, target: float, enrolled: int) -> bool:
        """Whether the median return reaches `target`, and so many agents' do that no minority could have claimed it."""
        return self.median_return() >= target and 2 * int((self.returns >= target).sum()) >= enrolled


def middle(values: Floats) -> Any:
    """The median along the first axis, without overflow. A minority cannot move it outside the range of the rest."""
    ordered, count = np.sort(values, axis=0), len(values)
    return ordered[count // 2] / 2 + ordered[(count - 1) // 2] / 2


def admit(messages: Mapping[int, Any], request: Request, agents: int) -> Admitted:
    """Check each agent's message against the fields that the request declares. The transport names the senders."""
    fields, keys = request.fields, {"round", *request.fields}
    faults = [_fault(messages.get(agent), request.round, keys, fields) for agent in range(agents)]
    senders = [agent for agent, fault in enumerate(faults) if not fault]
    values = {
        name: np.array([messages[agent][name] for agent in senders], np.float64).reshape(-1, *shape)
        for name, shape in fields.items()
    }
    reports = Admitted(np.array(senders, np.int64), values, {agent: why for agent, why in enumerate(faults) if why})

    # The numbers are checked for all reports at once, and one by one only if any is bad.
    checks = [("not finite", np.isfinite(rows)) for rows in values.values() if not is_finite(rows)]
    checks += [("negative variance", rows >= 0) for name, rows in values.items() if name.endswith("variance")]
    for reason, sound in checks:
        for row in () if sound.all() else np.flatnonzero(~sound.reshape(len(senders), -1).all(axis=1)):
            reports.dropped.setdefault(senders[row], reason)
    if len(reports.dropped) + len(senders) > agents:
        return reports.only([agent not in reports.dropped for agent in senders])
    return reports


def _fault(message: Any, round: int, keys: set[str], fields: Fields) -> str | None:
    if message is None:
        return "missing"
    if not isinstance(message, dict) or message.keys() != keys:
        return "wrong fields"
    if type(message["round"]) is not int or message["round"] != round:
        return "wrong round"
    for name, shape in fields.items():
        value = message[name]
        if not (type(value) is np.ndarray and value.dtype.char in "fd" if shape else isinstance(value, float)):
            return "wrong type"
        if shape and value.shape != shape:
            return "wrong length"
    return None


@dataclass(frozen=True)
class Defence:
    """The aggregation rule, with what it takes to run it when agents are absent."""

    rule: Rule
    tolerate: int
    seed: int
    quorum: int = 1
    """The fewest valid reports on which the server steps."""
    enrolled: int = 0
    """How many agents there are, if the absent are to have stand-ins."""
    trusts_most: bool = True
    """False if it prepares for a majority of liars."""

    def believable(self, reports: Admitted) -> Admitted:
        """Those to take medians of. If most agents may lie, that leaves only the server's own."""
        if self.trusts_most or not reports.root:
            return reports
        values = {name: np.asarray(value)[None] for name, value in reports.root.report().items()}
        return Admitted(np.array([-1]), values, {})

    def absent_from(self, believable: Admitted) -> int:
        """The stand-ins for a median of those. The server's own report needs none."""
        return self.stand_ins(len(believable.agents)) if self.trusts_most else 0

    def liars_among(self, rows: int) -> int:
        """The liars that the rule prepares for. An absent agent may be honest, so it does not lower the count."""
        return max(min(self.tolerate, self.rule.most_liars(rows)), 0)

    def stand_ins(self, present: int) -> int:
        """How many zeros stand in for the absent. None do while the rule withstands `tolerate` of those present."""
        return max(self.enrolled - present, 0) if self.rule.most_liars(present) < self.tolerate else 0

    def judge(
        self, reports: Admitted, round: int, state: State, look: Look, episodes: int = 1
    ) -> tuple[Aggregate, dict[str, float]]:
        """`aggregate` for the reports that the server really got, which any audit then adds to its evidence."""
        rows = reports.values["gradient"]
        short = span_coordinates(rows, _LONG) if self.rule.ignores_axes() else None
        aggregate, figures = self.aggregate(
            rows if short is None else short, reports.agents, round, state, episodes, reports.root
        )
        if short is not None and aggregate.weights is not None:
            aggregate = aggregate._replace(vector=weighted_mean(aggregate.weights, rows))
        if isinstance(self.rule, Audited):
            new = reports if reports.fresh is None else reports.only(reports.fresh)
            aggregate = self.rule.record(aggregate, new.values["gradient"], new.agents, new.returns, look)
        return aggregate, figures

    def verdicts(self, state: State) -> dict[int, str]:
        """The agents that the audit holds to be faulty, each with the reason."""
        return self.rule.verdicts(state) if isinstance(self.rule, Audited) else {}

    def refitted(self, state: State, shut_out: Collection[int]) -> State:
        """The rule's state from when the fleet had other members."""
        return self.rule.refitted(state, shut_out) if isinstance(self.rule, Audited) else state

    def aggregate(
        self, rows: Floats, agents: Ints, round: int, state: State, episodes: int = 1, root: Root | None = None
    ) -> tuple[Aggregate, dict[str, float]]:
        """The aggregate, and what the rule logged.

        Zeros for the absent keep the liars a minority. They would also outvote honest reports that are mostly noise,
        so they stay out if an honest agent vouches for the aggregate without them.
        """
        aggregate, figures = self.apply_rule(rows, agents, round, state, episodes, root)
        absent = self.stand_ins(len(rows))
        if not absent or self._is_vouched_for(aggregate.vector, rows):
            return aggregate, figures
        padded = np.vstack([rows, np.zeros((absent, rows.shape[1]))]), np.r_[agents, np.full(absent, -1)]
        aggregate, figures = self.apply_rule(*padded, round, state, episodes, root)
        weights = None if aggregate.weights is None else aggregate.weights[: len(rows)]
        return aggregate._replace(weights=weights), figures | {"stand_ins": float(absent)}

    def apply_rule(
        self, rows: Floats, agents: Ints, round: int, state: State, episodes: int = 1, root: Root | None = None
    ) -> tuple[Aggregate, dict[str, float]]:
        context = Context(agents, round, self.liars_among(len(rows)), self.seed, episodes, root=root)
        return self.rule(rows, context, state), context.figures

    def _is_vouched_for(self, vector: Floats, rows: Floats) -> bool:
        """Whether it is nearer than zero to more reports than can be lies, and so points uphill for an honest agent."""
        return int((distances(rows, vector) < distances(rows, np.zeros_like(vector))).sum()) > self.tolerate


def rule_name(options: Options) -> str:
    return " then ".join(map(label, [*options.pre_aggregation, options.aggregator]))


def build_defence(options: Options, agents: int, fewest: int | None = None, shut_out: int = 0) -> Defence:
    """For the reports of `agents` agents. An algorithm may need the `fewest` reports to be more than the rule does.

    So many more agents are `shut_out`. They keep their numbers, and count for nothing.
    """
    rule = build_rule(options.aggregator, options.pre_aggregation)
    asked = min(options.asked, agents)
    rows = agents if options.stand_ins else asked  # with stand-ins, those who are not asked have a row too
    name, most = rule_name(options), rule.most_liars(rows)
    these = f"{rows} agents" + (" of a round" if rows < agents else " of a group" * (rows + shut_out < options.agents))
    if most < 0:
        raise NotApplicable(f"aggregator: {name} cannot run on {these}")
    needed = options.tolerate or 0
    if needed > most:
        raise NotApplicable(f"tolerate: {name} withstands at most {most} liars among {these}, not {needed}")
    tolerate = most if options.tolerate is None else options.tolerate
    rule.check_size(rows, tolerate)

    def fewest_rows(liars: int) -> int:
        return bisect_left(range(rows + 1), liars, 1, key=rule.most_liars)

    least, trusts_most = fewest or fewest_rows(0), 2 * tolerate < rows
    usual = max(asked // 2 + 1, fewest_rows(0 if options.stand_ins else needed)) if trusts_most else asked - tolerate
    quorum = options.quorum or max(usual, least)
    if quorum > asked:
        raise InputError(f"quorum: {quorum} is more than the {f'{asked} agents of a round' if asked < rows else these}")
    if quorum < least:
        raise InputError(f"quorum: {label(options.algorithm)} with {name} needs at least {least} reports, not {quorum}")
    if options.audit and (agents > 2 or not options.forever):  # that fleet may grow
        if agents < 3 or options.tolerate == 0:
            raise NotApplicable("audit: needs at least 3 agents, and a tolerate above 0")
        liars = min(tolerate or agents, (agents - 1) // 2)  # the mean withstands none on its own
        rule = Audited(
            rule=rule,
            agents=agents + shut_out,
            tolerate=liars,
            momentum=options.momentum**options.local_steps,
            seed=options.seed,
            compressed=options.outgoing is not None,
        )
    return Defence(rule, tolerate, options.seed, quorum, agents if options.stand_ins else 0, trusts_most)
