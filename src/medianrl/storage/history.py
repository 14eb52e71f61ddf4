"""What a run has logged so far: its metrics and its agent log, and how to read them from a run folder."""

import csv
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.files import reading
from medianrl.storage.agent_log import HEADER, AgentLog, AgentRows
from medianrl.storage.layout import AGENTS, METRICS

Row = Mapping[str, float]
Columns = dict[str, NDArray[Any]]


class Metrics:
    """The table of metrics.csv, a row per round, in eight bytes a value.

    A column whose first value is an int holds ints. A missing value is NaN.
    """

    def __init__(self) -> None:
        self._columns: dict[str, array[Any]] = {}

    def __len__(self) -> int:
        return len(self._columns.get("round", ()))

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def append(self, row: Row) -> None:
        rows = len(self)
        for name, value in row.items():
            if name not in self._columns:
                self._columns[name] = (
                    array("q") if isinstance(value, int) and not rows else array("d", [math.nan] * rows)
                )
        for name, column in self._columns.items():
            column.append(row.get(name, math.nan))

    def truncate(self, rows: int) -> None:
        for column in self._columns.values():
            del column[rows:]

    def rows(self, first: int = 0) -> Iterator[tuple[float, ...]]:
        return zip(*(column[first:] for column in self._columns.values()), strict=True)

    def columns(self) -> Columns:
        return {name: np.array(column) for name, column in self._columns.items()}


class History:
    """The metrics and the agent log, kept at the same number of rounds."""

    def __init__(self, agents: int) -> None:
        self.metrics, self.agents = Metrics(), AgentLog(agents)

    def append(self, metrics: Row, agents: AgentRows) -> None:
        self.metrics.append(metrics)
        self.agents.append(agents)

    def truncate(self, rounds: int) -> None:
        self.metrics.truncate(rounds)
        self.agents.truncate(rounds)

    def log(self) -> AgentLog:
        return self.agents


def load_history(folder: Path, agents: int, rounds: int) -> History:
    """Read the first `rounds` rounds. A killed run may have logged more than its checkpoint holds."""
    history = History(agents)
    history.metrics = read_metrics(folder, least=rounds, most=rounds)
    history.agents = read_agent_log(folder, agents, least=rounds, most=rounds)
    return history


def read_metrics(folder: Path, least: int, most: int | None = None) -> Metrics:
    """Read up to `most` rounds of metrics.csv, which must have at least `least`."""
    metrics = Metrics()
    with reading(path := folder / METRICS):
        for row in islice(_rows(path, ["round"]), most):
            if int(row["round"]) != len(metrics) + 1:
                raise ValueError(f"round {len(metrics) + 1} is missing")
            metrics.append({name: int(text) if text.isdigit() else float(text) for name, text in row.items()})
        _check_length(len(metrics), least)
    return metrics


def read_agent_log(folder: Path, agents: int, least: int, most: int | None = None) -> AgentLog:
    """Read up to `most` rounds of agents.csv, which must have at least `least`."""
    with reading(path := folder / AGENTS):
        log, rows = AgentLog(agents), _rows(path, HEADER[:-1])  # format 1 has no verdicts
        while len(log) != most and len(batch := list(islice(rows, agents))) == agents:
            if any((int(row["round"]), int(row["agent"])) != (len(log) + 1, agent) for agent, row in enumerate(batch)):
                raise ValueError(f"it does not have {agents} agents in round {len(log) + 1}")
            figures = np.array([[float(row[name]) for name in HEADER[2:5]] for row in batch], np.float32)
            words = ({agent: row[name] for agent, row in enumerate(batch) if row.get(name)} for name in HEADER[5:])
            log.append(AgentRows(figures, *words))
        _check_length(len(log), least)
    return log


def _rows(path: Path, needed: Iterable[str]) -> Iterator[dict[str, str]]:
    """The rows of a CSV file. An unfinished last line is skipped: it is still being written, or was cut short."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = csv.reader(line for line in stream if line.endswith(("\n", "\r")))
        header = next(rows, [])
        if header and not (set(needed) <= set(header) and all(name.isidentifier() for name in header)):
            raise ValueError("its first line is not the run's column names, with only commas between them")
        for row in filter(None, rows):
            if len(row) != len(header) or "\0" in "".join(row):
                raise ValueError(f"line {rows.line_num} is damaged")
            yield dict(zip(header, row, strict=True))


def _check_length(found: int, rounds: int) -> None:
    if found < rounds:
        raise ValueError(f"it has {found} rounds, and the checkpoint {rounds}")
