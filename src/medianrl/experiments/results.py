"""What a sweep lists and what it has found, as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from medianrl.storage.history import Columns

Label = str | int | float
FORMAT = 2
STATUSES = DONE, FAILED, NOT_APPLICABLE, PENDING, OUTDATED = "done", "failed", "not-applicable", "pending", "outdated"

# From the columns of metrics.csv to those of curves.csv, where `episodes` may be an axis.
CURVE = {"round": "round", "episodes": "episodes_done", "steps": "steps_done", "return": "return"}
_FIGURES = ("return", "return_std", "rounds_done", "episodes_done", "steps_done", "seconds", "dropped", "stopped")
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

    @property
    def final_return(self) -> float:
        """The mean over fresh episodes."""
        return float(self.figures["return"])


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

    def _runs(self) -> Iterator[tuple[Cell, int, Outcome]]:
        return ((cell, seed, self.outcome(cell, seed)) for cell in self.cells for seed in self.seeds)

    def results(self) -> list[dict[str, Any]]:
        """The rows of results.csv: one per cell and seed."""
        return [
            {**cell.labels, "seed": seed, "status": outcome.status}
            | {name: outcome.figures.get(name) for name in _FIGURES}
            | {"cause": outcome.cause}
            for cell, seed, outcome in self._runs()
        ]

    def curves(self) -> Iterator[dict[str, Any]]:
        """The rows of curves.csv: one per cell, seed and round."""
        for cell, seed, outcome in self._runs():
            run, names = {**cell.labels, "seed": seed}, [CURVE[name] for name in outcome.curve]
            for values in zip(*(column.tolist() for column in outcome.curve.values()), strict=True):
                yield run | dict(zip(names, values, strict=True)) | {"status": outcome.status}

    def counts(self) -> dict[str, int]:
        """The number of runs with each status."""
        statuses = [outcome.status for _, _, outcome in self._runs()]
        return {status: statuses.count(status) for status in STATUSES}

    def failures(self) -> list[dict[str, Any]]:
        """The seeds that crashed, with one entry per cell and cause."""
        seeds: dict[tuple[str, str], list[int]] = {}
        for cell, seed, outcome in self._runs():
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
