"""Arranging cells as rules by attacks. Every other axis splits the report: no two cells are ever averaged."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from medianrl.experiments.results import Axis, Cell, Label, cell_name
from medianrl.experiments.statistics import Score, format_number

WORST, NO_ATTACK = "worst attack", "no attack"
_MARKS = {
    "†": ("crashed", "without crashed seeds"),
    "*": ("pending", "seeds pending"),
    "‡": ("outdated", "outdated: from before a change to {}"),
}
_RULE = {"aggregator", "pre_aggregation", "algorithm"}
_ATTACK = {"attack", "byzantine", "attackers", "secret_coins"}
_SHARE = {"byzantine", "agents", "tolerate", "quorum"}
_SETTING = {"env", "env_args", "agent_env_args", "horizon", "agents", *_ATTACK}


@dataclass(frozen=True)
class Matrix:
    """The scores of one facet of a report, with a row for each rule and a column for each attack."""

    labels: dict[str, Label]
    """The labels of the other axes, which are fixed within the facet."""
    attacks: list[str]
    rows: dict[str, list[Score]]
    """By rule, with a score for each attack."""

    @property
    def title(self) -> str:
        return cell_name(self.labels)

    def scores(self) -> list[Score]:
        return [score for row in self.rows.values() for score in row]

    def thresholds(self) -> str:
        """The returns below which a seed has failed, as text."""
        return " or ".join(dict.fromkeys(format_number(score.failed_below) for score in self.scores() if score.runs))

    def worst(self, rule: str) -> tuple[str, Score]:
        """The attack with the lowest interquartile mean, and its score."""

        def rank(entry: tuple[str, Score]) -> tuple[float, ...]:
            score = entry[1]
            return math.inf if score.iqm is None else score.iqm, -score.crashed, -score.pending

        attack, score = min(zip(self.attacks, self.rows[rule], strict=True), key=rank)
        return "" if score.iqm is None else attack, score

    def entries(self, rule: str) -> list[tuple[Score, str]]:
        """A row of the heat map, under `headings`, with marks. Any missing seed of the row might have been worst."""
        own = [(score, footnote_marks(score)) for score in self.rows[rule]]
        return [(self.worst(rule)[1], footnote_marks(*self.rows[rule])), *own] if len(own) > 1 else own

    @property
    def headings(self) -> list[str]:
        return [WORST, *self.attacks] if len(self.attacks) > 1 else self.attacks

    def span(self) -> tuple[float, float]:
        """The colour scale's range: from the first round's returns to the best, so that equal results look equal."""
        values = [score.iqm for score in self.scores() if score.iqm is not None]
        firsts = [run.first_score for score in self.scores() for run in score.runs[:1]]
        low, high = min([*values, *(first for first in firsts if first == first)], default=0), max(values, default=0)
        return low, high if high > low else low + 1


def footnote_marks(*scores: Score) -> str:
    """The footnote marks of a number that is computed from `scores`."""
    if all(score.iqm is None for score in scores):
        return ""
    return "".join(mark for mark, (name, _) in _MARKS.items() if any(getattr(score, name) for score in scores))


def footnotes(*scores: Score) -> list[str]:
    changes = ", ".join(dict.fromkeys(name for score in scores if score.outdated for name in score.cell.changed))
    return [f"{mark} {_MARKS[mark][1].format(changes)}" for mark in footnote_marks(*scores)]


class Series(NamedTuple):
    """Matrices that differ only in how many agents attack."""

    title: str
    matrices: list[Matrix]


def attacker_percentage(cell: Cell) -> float:
    return 100 * int(cell.options["byzantine"]) / int(cell.options["agents"])


def arrange(axes: Sequence[Axis], scores: Sequence[Score]) -> tuple[list[Matrix], list[Series]]:
    attack = next((axis.name for axis in axes if "attack" in axis.sets and set(axis.sets) <= _ATTACK), None)
    liars = next((axis for axis in axes if "byzantine" in axis.sets and set(axis.sets) <= _SHARE), None)
    rules = _rule_axes([axis for axis in axes if axis.name != attack and axis is not liars])
    inner = {attack, *(axis.name for axis in rules)}

    groups: dict[tuple[tuple[str, Label], ...], dict[str, list[Score]]] = defaultdict(dict)
    owners: dict[str, list[list[Label]]] = defaultdict(list)
    for score in scores:
        name, owner = _rule_name(rules, score.cell), [score.cell.labels[axis.name] for axis in rules]
        if owner not in owners[name]:
            owners[name].append(owner)
        if taken := owners[name].index(owner):  # different labels may spell one name
            name += f" #{taken + 1}"
        fixed = tuple(item for item in score.cell.labels.items() if item[0] not in inner)
        groups[fixed].setdefault(name, []).append(score)
    matrices = [_matrix(dict(fixed), rows, attack) for fixed, rows in groups.items()]

    series = defaultdict(list)
    for matrix in matrices if liars and len(liars.labels) > 1 else ():
        others = {name: label for name, label in matrix.labels.items() if liars and name != liars.name}
        series[cell_name(others)].append(matrix)
    return list(map(_without_repeats, matrices)), [Series(*item) for item in series.items()]


def _rule_axes(axes: Sequence[Axis]) -> list[Axis]:
    """The axes that choose the rule or a method; failing that, the first that changes neither task nor attack."""
    chosen = [axis for axis in axes if _RULE & {axis.name, *axis.sets} or axis.name in ("method", "methods", "rule")]
    return chosen or [axis for axis in axes if not _SETTING & set(axis.sets)][:1]


def _rule_name(axes: Sequence[Axis], cell: Cell) -> str:
    if not axes:
        steps = str(cell.options.get("pre_aggregation", "")).strip("[]")
        return " + ".join(filter(None, [steps, str(cell.options["aggregator"])]))
    names = []
    for axis in sorted(axes, key=lambda axis: axis.name != "pre_aggregation"):
        text = str(cell.labels[axis.name])
        if axis.name == "pre_aggregation" and text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        names.append(f"{axis.name} = {text}" if axis.sets == [axis.name] and axis.name not in _RULE else text)
    return " + ".join(filter(None, names)) or "no pre-aggregation"


def _matrix(labels: dict[str, Label], rows: dict[str, list[Score]], attack: str | None) -> Matrix:
    if attack:
        attacks = list(dict.fromkeys(score.cell.labels[attack] for row in rows.values() for score in row))
    else:
        met = {_attack_of(row[0].cell) for row in rows.values()}
        attacks = [met.pop() if len(met) == 1 else "its own attack"]
    return Matrix(labels, list(map(str, attacks)), rows)


def _attack_of(cell: Cell) -> str:
    return str(cell.options["attack"]) if cell.options["byzantine"] else NO_ATTACK


def _without_repeats(matrix: Matrix) -> Matrix:
    """The matrix with a single column, if nobody attacks and so all its columns are the same runs."""
    for row in matrix.rows.values():
        if any(score.cell.options["byzantine"] or score.cell.key != row[0].cell.key for score in row):
            return matrix
    return replace(matrix, attacks=[NO_ATTACK], rows={rule: row[:1] for rule, row in matrix.rows.items()})
