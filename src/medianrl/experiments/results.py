"""What a sweep lists and what it has found, as plain data."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, refuse_unknown, unknown_name
from medianrl.models.model import Policy
from medianrl.storage.history import Columns
from medianrl.storage.policy_file import load_policy

Label = str | int | float
FORMAT = 2
STATUSES = DONE, FAILED, NOT_APPLICABLE, PENDING, OUTDATED = "done", "failed", "not-applicable", "pending", "outdated"

# From the columns of metrics.csv to those of curves.csv, where `episodes` may be an axis.
CURVE = {"round": "round", "episodes": "episodes_done", "steps": "steps_done", "return": "return"}
_FIGURES = ("return", "return_std", "rounds_done", "episodes_done", "steps_done", "seconds", "dropped", "stopped")
_MEASURES = {"return": "final return", "worst_agent": "worst agent's return", "area": "area under the curve"}
_STATISTICS = ("iqm", "low", "high", "worst_seed", "failed_share", "failed_below")
SCORES = (*_STATISTICS, "finished", "crashed", "pending", "outdated")
RESERVED_COLUMNS = ("status", *_FIGURES, "cause", "round", *SCORES)


@dataclass(frozen=True)
class Outcome:
    """The result of one cell with one seed."""

    status: str
    figures: dict[str, Any] = field(default_factory=dict)
    curve: Columns = field(default_factory=dict, repr=False)
    cause: str = ""
    policy: bytes = field(default=b"", repr=False)
    """The content of its policy's file, while that is kept and not yet in a folder."""

    @property
    def final_return(self) -> float:
        """The mean over fresh episodes."""
        return float(self.figures["return"])

    @property
    def first_return(self) -> float:
        return float(self.figures.get("first_return", self.curve["return"][0] if self.curve else math.nan))

    @property
    def first_score(self) -> float:
        """What the score is compared with. A metric of the user's is not known for the first policy."""
        return float(self.figures.get("first_score", self.first_return))

    @property
    def is_evaluated(self) -> bool:
        """Whether it has a curve of evaluations. Format 1 has none."""
        return "evaluation" in self.curve and int(np.isfinite(self.curve["evaluation"]).sum()) >= min(
            2, len(self.curve["round"])
        )

    def learning_curve(self, x_axis: str) -> tuple[Floats, Floats]:
        """Its evaluations from the first policy on, or else its returns in training."""
        x, y = self.curve[x_axis], self.curve["return"]
        if self.is_evaluated:
            x, y = np.r_[0, x], np.r_[self.first_return, self.curve["evaluation"]]
        return x[np.isfinite(y)], y[np.isfinite(y)]

    def area(self) -> float | None:
        """The mean height of the learning curve, over the steps."""
        x, y = self.learning_curve("steps") if self.curve else (np.zeros(0), np.zeros(0))
        return float(np.trapezoid(y, x) / (x[-1] - x[0])) if len(x) and x[-1] > x[0] else None

    def steps_to(self, level: float | None) -> int | None:
        if level is None or not self.curve:
            return None
        x, y = self.learning_curve("steps")
        return next(map(int, x[y >= level]), None)


@dataclass(frozen=True)
class Axis:
    name: str
    labels: list[Label]
    sets: list[str]
    """The options that it varies."""


@dataclass(frozen=True)
class Cell:
    """One combination of the axes' values."""

    labels: dict[str, Label]
    """The cell's label on each axis."""
    options: dict[str, Label]
    key: str
    """Equal for cells that would give equal results. Empty if the cell is not applicable."""
    cause: str = ""
    """Why it is not applicable."""
    basis: dict[str, str] = field(default_factory=dict, repr=False)
    """A digest of each thing that the key is made from."""
    earlier: str = ""
    """The key that it had before something changed. Those results stand in until it has run again."""
    changed: list[str] = field(default_factory=list)
    """What has changed since then."""


@dataclass(frozen=True)
class Manifest:
    """The contents of sweep.json: the cells and seeds that a sweep consists of."""

    name: str
    medianrl: str
    """The version that ran it."""
    evaluation_episodes: int
    seeds: list[int]
    axes: list[Axis]
    cells: list[Cell]
    greedy: bool = False
    format: int = FORMAT
    level: float | None = None

    @property
    def policy(self) -> str:
        return "greedy" if self.greedy else "sampled"

    @property
    def scored(self) -> str:
        """What a final return is."""
        agents = "all" if self.format == 1 else "the honest"
        episodes = counted(self.evaluation_episodes, "fresh episode")
        return f"the mean over {episodes} of the {self.policy} policy, in {agents} agents' environments"


@dataclass(frozen=True, repr=False)
class Sweep(Manifest):
    """A sweep's cells and seeds, with the outcomes so far."""

    outcomes: dict[tuple[str, int], Outcome] = field(default_factory=dict)
    """By key and seed."""
    folder: Path | None = None
    score: str = "return"
    """The column that stands in place of each final return, in a report."""

    @property
    def measure(self) -> str:
        return _MEASURES.get(self.score, self.score)

    @property
    def baseline(self) -> str:
        return "the untrained policy" if self.score in _MEASURES else "the worst cell"

    @property
    def scored(self) -> str:
        if self.score not in _MEASURES:
            return "what your own code measured or logged"
        if self.score == "area":
            return "the mean height of its learning curve, over the steps"
        worst = "the worst honest agent's environment"
        return super().scored if self.score == "return" else f"{super().scored.rpartition(' in ')[0]} in {worst}"

    def scored_by(self, score: str) -> Sweep:
        if score == "return":
            return self
        own = {column: name for name, column in self._result_columns()[1].items()}
        if score not in _MEASURES and score not in own:
            raise InputError(f"score: {unknown_name('column', score, [*_MEASURES, *own])}")
        outcomes = dict(self.outcomes)
        for cell, seed, outcome in self.runs():
            if outcome.figures:
                value = outcome.area() if score == "area" else outcome.figures.get(score)
                value = outcome.figures.get("logged", {}).get(own[score]) if score in own else value
                if value is None or not math.isfinite(value):
                    raise InputError(f"score: {cell_name(cell.labels | {'seed': seed})} has no {score}")
                run = cell.earlier if outcome.status == OUTDATED else cell.key, seed
                figures = {"return": value} | ({"first_score": math.nan} if score in own else {})
                outcomes[run] = replace(self.outcomes[run], figures=outcome.figures | figures)
        return replace(self, outcomes=outcomes, score=score)

    def outcome(self, cell: Cell, seed: int) -> Outcome:
        if not cell.key:
            return Outcome(NOT_APPLICABLE, cause=cell.cause)
        if outcome := self.outcomes.get((cell.key, seed)):
            return outcome
        if outcome := self.outcomes.get((cell.earlier, seed)):
            return replace(outcome, status=OUTDATED, cause=f"from before a change to {', '.join(cell.changed)}")
        return Outcome(PENDING)

    def is_outdated(self, cell: Cell) -> bool:
        return any(self.outcome(cell, seed).status == OUTDATED for seed in self.seeds)

    def changes(self) -> str:
        """What has changed since the outdated results were made."""
        return ", ".join(dict.fromkeys(name for cell in filter(self.is_outdated, self.cells) for name in cell.changed))

    def runs(self) -> Iterator[tuple[Cell, int, Outcome]]:
        return ((cell, seed, self.outcome(cell, seed)) for cell in self.cells for seed in self.seeds)

    def _columns(self, names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
        """Each name with its column's, which has a prefix if an axis or another column has that name."""
        taken, columns = {*taken, *(axis.name for axis in self.axes), "seed", "status"}, dict[str, str]()
        for name in dict.fromkeys(names):
            column = name
            while column in taken:
                column = f"run_{column}"
            taken.add(columns.setdefault(name, column))
        return columns

    def _result_columns(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those of results.csv beyond _FIGURES: ours, and the user's."""
        stored = ("worst_agent", "first_return", "bytes_sent")
        kept = ["policy_file"] * any("policy_file" in outcome.figures for outcome in self.outcomes.values())
        further = self._columns([*stored, "area", "steps_to_level", *kept], ())
        names = (name for outcome in self.outcomes.values() for name in outcome.figures.get("logged", ()))
        return further, self._columns(sorted(names), [*_FIGURES, "cause", *further.values()])

    def results(self) -> list[dict[str, Any]]:
        """The rows of results.csv: one per cell and seed."""
        (further, logged), rows = self._result_columns(), []
        for cell, seed, outcome in self.runs():
            level = cell.options.get("target_return") if self.level is None else self.level
            figures: dict[str, Any] = outcome.figures | {"area": outcome.area()}
            figures["steps_to_level"] = outcome.steps_to(None if level is None else float(level))
            row = {**cell.labels, "seed": seed, "status": outcome.status} | {
                name: figures.get(name) for name in _FIGURES
            }
            row |= {"cause": outcome.cause} | {column: figures.get(name) for name, column in further.items()}
            rows.append(row | {column: figures.get("logged", {}).get(name) for name, column in logged.items()})
        return rows

    def curve_columns(self) -> dict[str, str]:
        """Beyond those of CURVE: the evaluations, and whatever was logged."""
        names = {name for outcome in self.outcomes.values() for name in outcome.curve} - CURVE.keys()
        return self._columns(sorted(names, key=lambda name: (name != "evaluation", name)), CURVE.values())

    def curves(self) -> Iterator[dict[str, Any]]:
        """The rows of curves.csv: one per cell, seed and round. A further column is None where it has no value."""
        further = self.curve_columns()
        for cell, seed, outcome in self.runs():
            run, names = {**cell.labels, "seed": seed}, list(outcome.curve)
            for values in zip(*(column.tolist() for column in outcome.curve.values()), strict=True):
                own = dict(zip(names, values, strict=True))
                row = run | {column: own[name] for name, column in CURVE.items()} | {"status": outcome.status}
                yield row | {column: x if (x := own.get(name)) == x else None for name, column in further.items()}

    def load_policy(self, seed: int, policy: Any = None, /, **labels: Label) -> Policy:
        """A kept policy, of the one cell that has these labels. `policy` is the factory of a module of your own."""
        refuse_unknown("axis", labels, axes := {axis.name: axis.labels for axis in self.axes})
        for name, given in labels.items():
            if given not in axes[name]:
                raise InputError(f"{name}: {unknown_name('label', given, map(str, axes[name]))}")
        cells = [cell for cell in self.cells if labels.items() <= cell.labels.items()]
        if len(cells) != 1:
            raise InputError(f"labels: must pick one cell, and {cell_name(labels) or 'these'} pick {len(cells)}")
        outcome = self.outcome(cells[0], seed)
        if self.folder and "policy_file" in outcome.figures:
            return load_policy(self.folder.expanduser() / outcome.figures["policy_file"], policy=policy)
        if not outcome.policy:
            raise InputError(f"seed: no policy is kept for seed {seed} of that cell; sweep with keep_policies")
        with TemporaryDirectory() as folder:
            (file := Path(folder, "policy.safetensors")).write_bytes(outcome.policy)
            return load_policy(file, policy=policy)

    def counts(self) -> dict[str, int]:
        """The number of runs with each status."""
        statuses = [outcome.status for _, _, outcome in self.runs()]
        return {status: statuses.count(status) for status in STATUSES}

    def failures(self) -> list[dict[str, Any]]:
        """The seeds that crashed, with one entry per cell and cause."""
        seeds: dict[tuple[str, str], list[int]] = {}
        for cell, seed, outcome in self.runs():
            if outcome.status == FAILED:
                seeds.setdefault((cell_name(cell.labels), outcome.cause), []).append(seed)
        return [{"cell": cell, "seeds": failed, "cause": cause} for (cell, cause), failed in seeds.items()]

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {status.replace('-', ' ')}" for status, count in self.counts().items() if count)
        return f"{counted(len(self.cells), 'cell')} x {counted(len(self.seeds), 'seed')}: {counts}"


def cell_name(labels: Mapping[str, Label]) -> str:
    return ", ".join(f"{axis} = {label}" for axis, label in labels.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
