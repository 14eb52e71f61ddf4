"""Reading a run folder."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.config import Options
from medianrl.errors import InputError
from medianrl.runs.agent_log import AgentLog
from medianrl.runs.files import reading
from medianrl.runs.history import History, read_agent_log, read_metrics
from medianrl.runs.layout import AGENTS, METRICS, OPTIONS, read_manifest
from medianrl.runs.policy_file import Saved, read_policy
from medianrl.runs.run import Run
from medianrl.sources import read_options
from medianrl.trust import Untrusted

if TYPE_CHECKING:
    from medianrl.runs.certificate import Certificate


def load_run(folder: str | os.PathLike[str], *, trust: bool = False, **changes: Any) -> Run:
    """`changes` replace stored options, such as an `env` that was a Python object. Loading runs no code.

    With `trust`, playing the run's policy may call whatever the folder's options name.
    """
    run, saved = read_run(folder, changes, trust)
    saved.log(folder)
    return run


def read_run(folder: str | os.PathLike[str], changes: Mapping[str, Any], trust: bool) -> tuple[Run, Saved]:
    path = Path(folder).expanduser()
    manifest, options = read_manifest(path), load_options(path, changes)
    policy, saved = read_policy(path)  # before the logs, which a writer keeps ahead of it
    with reading(path / METRICS):
        metrics = read_metrics(path / METRICS)
        _check_length(len(metrics), saved.round or 0)
    log = partial(_load_agent_log, path.absolute(), load_options(path, {}).agents, None, saved.round or 0)
    untrusted = Untrusted.of(path / OPTIONS, changes, trust)
    return Run(options, policy, metrics.columns(), manifest.dropped, manifest.stopped, log, untrusted), saved


def certify(run: Run | str | os.PathLike[str], *, trust: bool = False, **options: Any) -> "Certificate":
    """`Run.certify`, for a run or its folder."""
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"run: must be a run or its folder, which name the environment, not {type(run).__name__}")
    return (run if isinstance(run, Run) else load_run(run, trust=trust)).certify(**options)


def load_options(folder: Path, changes: Mapping[str, Any]) -> Options:
    """Before any code that they name is used, they must pass `Untrusted`."""
    stored = read_options(folder / OPTIONS, trust=True) | {"out": folder}
    with reading(folder / OPTIONS):
        Options.check(stored)
    return Options.check(stored | {name: value for name, value in changes.items() if value is not None})


def load_history(folder: Path, agents: int, rounds: int) -> History:
    """The first `rounds` rounds. A killed run may have logged more than its checkpoint holds."""
    history = History(agents)
    with reading(folder / METRICS):
        history.metrics = read_metrics(folder / METRICS, rounds)
        _check_length(len(history.metrics), rounds)
    history.agents = _load_agent_log(folder, agents, rounds, rounds)
    return history


def _load_agent_log(folder: Path, agents: int, most: int | None, least: int) -> AgentLog:
    with reading(folder / AGENTS):
        log = read_agent_log(folder / AGENTS, agents, most)
        _check_length(len(log), least)
    return log


def _check_length(found: int, rounds: int) -> None:
    if found < rounds:
        raise ValueError(f"it has {found} rounds, and the checkpoint {rounds}")
