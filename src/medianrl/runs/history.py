"""The record of a run's rounds, and its two CSV files."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from medianrl.runs.agent_log import HEADER, AgentLog, AgentRows
from medianrl.runs.metrics import Metrics, Row


class History:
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


def read_metrics(path: Path, rounds: int | None = None) -> Metrics:
    metrics = Metrics()
    for row in islice(_rows(path, ["round"]), rounds):
        if int(row["round"]) != len(metrics) + 1:
            raise ValueError(f"round {len(metrics) + 1} is missing")
        metrics.append({name: int(text) if text.isdigit() else float(text) for name, text in row.items()})
    return metrics


def read_agent_log(path: Path, agents: int, rounds: int | None = None) -> AgentLog:
    log, rows = AgentLog(agents), _rows(path, HEADER)
    while len(log) != rounds and len(batch := list(islice(rows, agents))) == agents:
        if any((int(row["round"]), int(row["agent"])) != (len(log) + 1, agent) for agent, row in enumerate(batch)):
            raise ValueError(f"it does not have {agents} agents in round {len(log) + 1}")
        figures = np.array([[float(row[name]) for name in HEADER[2:5]] for row in batch], np.float32)
        log.append(AgentRows(figures, {agent: row["dropped"] for agent, row in enumerate(batch) if row["dropped"]}))
    return log


def _rows(path: Path, needed: Iterable[str]) -> Iterator[dict[str, str]]:
    """A line without its end is still being written, or was cut short."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = csv.reader(line for line in stream if line.endswith(("\n", "\r")))
        header = next(rows, [])
        if header and not (set(needed) <= set(header) and all(name.isidentifier() for name in header)):
            raise ValueError("its first line is not the run's column names, with only commas between them")
        for row in filter(None, rows):
            if len(row) != len(header) or "\0" in "".join(row):
                raise ValueError(f"line {rows.line_num} is damaged")
            yield dict(zip(header, row, strict=True))
