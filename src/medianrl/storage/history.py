"""What a run has logged so far: its metrics and its agent log, and how to read them from a run folder."""

import csv
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.files import reading
from medianrl.core.signals import uninterrupted
from medianrl.options.schema import Options
from medianrl.storage.agent_log import HEADER, AgentLog, AgentRows
from medianrl.storage.layout import AGENTS, METRICS

Row = Mapping[str, float]
Columns = dict[str, NDArray[Any]]
# A run without end keeps from one to two times so many rounds, or fewer if that would be too many agents' rows.
_KEPT_ROUNDS, _FEWEST_ROUNDS, _KEPT_ROWS = 1000, 50, 50_000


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

    def drop(self, rows: slice) -> None:
        for column in self._columns.values():
            del column[rows]

    def rows(self, first: int = 0) -> Iterator[tuple[float, ...]]:
        return zip(*(column[first:] for column in self._columns.values()), strict=True)

    def columns(self) -> Columns:
        return {name: np.array(column) for name, column in self._columns.items()}


class History:
    """The metrics and the agent log, kept at the same rounds."""

    def __init__(self, options: Options) -> None:
        self.metrics, self.agents, self._options = Metrics(), AgentLog(options.agents, options.log_info), options

    def append(self, metrics: Row, agents: AgentRows) -> None:
        self.metrics.append(metrics)
        self.agents.append(agents)

    def truncate(self, rounds: int) -> None:
        self.metrics.drop(slice(rounds - self.agents.skipped, None))
        self.agents.truncate(rounds)

    @property
    def _kept(self) -> int:
        return min(max(_KEPT_ROWS // self._options.agents, _FEWEST_ROUNDS), _KEPT_ROUNDS)

    @property
    def is_overlong(self) -> bool:
        return self._options.forever and len(self.metrics) >= 2 * self._kept

    def refit(self, options: Options) -> None:
        """Make room for new agents, and forget the early rounds if there are too many."""
        self._options = options
        forgotten = len(self.metrics) - self._kept if self.is_overlong else 0
        with uninterrupted():
            self.agents = self.agents.recast(options.agents, self.agents.skipped + forgotten)
            self.metrics.drop(slice(forgotten))

    def log(self) -> AgentLog:
        return self.agents


def load_history(folder: Path, options: Options, rounds: int) -> History:
    """Read up to that round. A killed run may have logged more than its checkpoint holds."""
    history = History(options)
    metrics, log = read_metrics(folder, options, rounds, rounds), read_agent_log(folder, options, rounds, rounds)
    kept = min(len(metrics), len(log))  # a kill may come between shortening the two
    metrics.drop(slice(len(metrics) - kept))
    history.metrics, history.agents = metrics, log if len(log) == kept else log.recast(options.agents, rounds - kept)
    return history


def read_metrics(folder: Path, options: Options, least: int, most: int | None = None) -> Metrics:
    """Read metrics.csv up to the round `most`. It must reach the round `least`."""
    metrics, last = Metrics(), 0
    with reading(path := folder / METRICS):
        for row in _rows(path, ["round"]) if most != 0 else ():
            last = _next_round(last, int(row["round"]), options)
            metrics.append({name: int(text) if text.isdigit() else float(text) for name, text in row.items()})
            if last == most:
                break
        _check_length(last, least)
    return metrics


def read_agent_log(folder: Path, options: Options, least: int, most: int | None = None) -> AgentLog:
    """Read agents.csv up to the round `most`. It must reach the round `least`."""
    log, last, agents = AgentLog(options.agents, options.log_info), 0, options.agents
    numbers = *HEADER[2:5], *log.header[len(HEADER) :]
    with reading(path := folder / AGENTS):
        rows = _rows(path, HEADER[:-1])  # format 1 has no verdicts
        if options.forever:  # the file may be from before the fleet grew
            first = next(groupby(_rows(path, ()), lambda row: row["round"]), (None, ()))[1]
            agents = min(len(list(first)), agents) or agents
        while last != most and len(batch := list(islice(rows, agents))) == agents:
            if any((row["round"], int(row["agent"])) != (batch[0]["round"], agent) for agent, row in enumerate(batch)):
                raise ValueError(f"it does not have {agents} agents in round {batch[0]['round']}")
            last = _next_round(last, int(batch[0]["round"]), options)
            figures = np.array([[float(row[name]) for name in numbers] for row in batch], np.float32)
            words = ({agent: row[name] for agent, row in enumerate(batch) if row.get(name)} for name in HEADER[5:])
            log.append(AgentRows(figures, *words))
        log.skipped = last - len(log)
        _check_length(last, least)
    return log


def _next_round(last: int, found: int, options: Options) -> int:
    if found != last + 1 and (last or found < 1 or not options.forever):
        raise ValueError(f"round {last + 1} is missing")
    return found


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
