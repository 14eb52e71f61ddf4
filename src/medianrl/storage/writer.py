"""Writing a run folder. At every moment it holds a checkpoint, and logs that are at least as long."""

import csv
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from medianrl.core.errors import InputError, require
from medianrl.core.files import DRAFT, LOCK, claiming, locking, not_empty, replacing, write_png, write_whole
from medianrl.core.signals import uninterrupted
from medianrl.envs.mdp import encode_mdp
from medianrl.envs.tabular import MDPS, TabularTask
from medianrl.envs.task import Task
from medianrl.models.model import Model, Policy
from medianrl.options.schema import Options
from medianrl.storage import layout
from medianrl.storage.checkpoint import Progress, encode_checkpoint
from medianrl.storage.history import History, Row
from medianrl.storage.options_file import encode_options
from medianrl.storage.versions import Versions, stored_versions

# Checkpoints are at least this many seconds apart, and take at most this share of the time.
_INTERVAL, _TIME_SHARE = 1.0, 0.03
_HELD_PAUSE = 30.0
_EVENT_FILES = 10
_log = logging.getLogger("medianrl")


class RunWriter:
    """Holds the folder's lock until it is closed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._closing = folder.absolute(), ExitStack()
        self._logs: dict[str, IO[str]] = {}
        self._board: Board | None = None
        self._versions: Versions | None = None
        self._saved: Progress | None = None
        self._next_save = 0.0
        self._columns: list[str] | None = None  # None while the logs lag behind the run
        self._closing.enter_context(locking(folder, "run"))
        self._closing.callback(self._close_logs)

    @classmethod
    def create(cls, out: Path) -> Self:
        """Take a new or empty folder. It is no run until `begin` has been called."""
        with claiming(out) as folder, ExitStack() as on_refusal:
            _check_unused(folder, out)
            writer = cls(folder)
            on_refusal.callback(writer.close)
            _check_unused(folder, out)  # another process may have come and gone
            write_whole(folder / layout.STARTING, b"")
            for name in (layout.FLEET, layout.SPACES):  # an abandoned server's would make this run a served one
                (folder / name).unlink(missing_ok=True)
            on_refusal.pop_all()
        return writer

    @classmethod
    def lock(cls, folder: Path) -> Self:
        """Take the folder of a run that is to be resumed."""
        layout.read_manifest(folder)
        for inner in (folder / layout.BOARD, folder / layout.VERSIONS):
            if inner.is_symlink():  # links to files do no harm, since files are replaced
                raise InputError(f"{inner}: is a symbolic link, which leads out of the run; delete it")
        with claiming(folder):
            return cls(folder)

    def begin(
        self,
        options: Options,
        task: Task,
        model: Model,
        progress: Progress,
        history: History,
        files: Mapping[str, bytes],
    ) -> None:
        """Bring the folder to `progress`, and add `files`. The manifest comes last: with it, the folder is a run."""
        self._model = model
        if options.guard or layout.FLEET in files:
            self._versions = Versions(self.folder)
            if progress.rounds_done not in stored_versions(self.folder):
                self._versions.add(progress.rounds_done, self._policy(progress))
        with self._writing():
            if isinstance(task, TabularTask) and options.env not in MDPS:
                write_whole(self.folder / layout.MDP, encode_mdp(task.mdp))
                options = options.model_copy(update={"env": layout.MDP})
            self._options = options
            for name, content in {layout.OPTIONS: encode_options(options), **files}.items():
                write_whole(self.folder / name, layout.seal_toml(content) if name.endswith(".toml") else content)
            self._rewrite_logs(history)
            self._save(progress, None)
            (self.folder / layout.STARTING).unlink(missing_ok=True)
            if options.tensorboard:
                self._board = Board(self.folder / layout.BOARD, progress.server.round)
                self._closing.callback(self._board.close)

    def refit(self, agents: int, progress: Progress, history: History) -> None:
        """Save the run with more agents, or after its history has forgotten the early rounds."""
        with self._writing():
            if agents != self._options.agents:
                self._options = self._options.model_copy(update={"agents": agents})
                write_whole(self.folder / layout.OPTIONS, layout.seal_toml(encode_options(self._options)))
            elif self._board:
                self._board.turn_over(progress.server.round)
            self._columns = None
            with self._despite_readers(progress):
                self._save(progress, None)  # first, since the logs must hold the checkpoint's round
                self._rewrite_logs(history)

    def save(self, progress: Progress, now: bool = False) -> None:
        """Unless told to, only if a checkpoint is due."""
        if now or (self._saved is not progress and time.monotonic() > self._next_save):
            with self._writing(), self._despite_readers(progress):
                self._save(progress, None)

    def append(self, metrics: Row, progress: Progress, history: History) -> None:
        """Log the round that `history` ends with, and save a checkpoint if one is due."""
        last, due = len(history.metrics) - 1, time.monotonic() > self._next_save
        with self._writing():
            if self._board:
                self._board.append(metrics)
            if self._versions:
                self._versions.add(progress.rounds_done, self._policy(progress))
            with self._despite_readers(progress):
                if history.metrics.names == self._columns:
                    _write_rows(self._logs[layout.AGENTS], history.agents.rows(last))
                    _write_rows(self._logs[layout.METRICS], history.metrics.rows(last))
                elif due or self._columns is not None:
                    self._rewrite_logs(history)
                if due:
                    self._save(progress, None)

    def amend(self, model: Model, progress: Progress) -> None:
        """Replace the state of a run that is not going, and nothing else."""
        self._model = model
        with self._writing():
            self._save_state(progress)

    @contextmanager
    def _despite_readers(self, progress: Progress) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            _log.warning("round %d is not saved yet: %s", progress.rounds_done, error.strerror)
            self._next_save = time.monotonic() + _HELD_PAUSE

    def finish(
        self, progress: Progress, history: History, stopped: str, pictures: Mapping[str, Callable[[], Any]]
    ) -> None:
        """Save the run as it ended. `pictures` draw the figure for each file name."""
        with self._writing():
            try:
                if self._columns is None:
                    self._rewrite_logs(history)
                self._save(progress, stopped)
                if stopped in ("interrupted", "error"):  # the logs may hold part of another round
                    self._rewrite_logs(history)
            except PermissionError as error:
                name = f"policy-{progress.rounds_done}.safetensors"
                write_whole(self.folder / name, self._encode_policy(progress))
                advice = f"close it and resume the run. The last policy is kept as {name}"
                raise PermissionError(error.errno, f"{error.strerror}; {advice}") from None
            for name, draw in pictures.items():
                try:
                    write_png(self.folder / name, draw())
                except PermissionError as error:
                    _log.warning("a picture is out of date: %s", error.strerror)

    def _save(self, progress: Progress, stopped: str | None) -> None:
        began = time.monotonic()
        for stream in self._logs.values():
            os.fsync(stream.fileno())
        if self._board:
            self._board.flush()
        self._save_state(progress)
        if self._versions:
            self._versions.save(progress.rounds_done)
        write_whole(self.folder / layout.MANIFEST, layout.encode_manifest(progress.tally.dropped, stopped))
        self._saved = progress
        self._next_save = began + max(_INTERVAL, (time.monotonic() - began) / _TIME_SHARE)

    def _save_state(self, progress: Progress) -> None:
        write_whole(self.folder / layout.CHECKPOINT, encode_checkpoint(self._model, progress))
        write_whole(self.folder / layout.POLICY, self._encode_policy(progress))

    def _policy(self, progress: Progress) -> Policy:
        return Policy(self._model, progress.server.params, progress.server.scaling)

    def _encode_policy(self, progress: Progress) -> bytes:
        return self._policy(progress).encode(progress.rounds_done)

    def _rewrite_logs(self, history: History) -> None:
        self._close_logs()
        self._columns = None
        tables = {
            layout.METRICS: (history.metrics.names, history.metrics.rows()),
            layout.AGENTS: (history.agents.header, history.agents.rows()),
        }
        for name, (header, rows) in tables.items():
            with replacing(self.folder / name, "w", encoding="utf-8", newline="") as stream:
                _write_rows(stream, [header] if header else [])
                _write_rows(stream, rows)
            self._logs[name] = (self.folder / name).open("a", encoding="utf-8", newline="")
        self._columns = history.metrics.names

    def _close_logs(self) -> None:
        while self._logs:
            with suppress(OSError):  # every row was flushed, and a failure reported then
                self._logs.popitem()[1].close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "; its last checkpoint is intact" * (self.folder / layout.MANIFEST).exists()
            raise OSError(error.errno, f"{error.strerror} in {self.folder}{advice}") from None

    def close(self) -> None:
        with uninterrupted():
            self._closing.close()


def _check_unused(folder: Path, shown: Path) -> None:
    """A start that was killed before it became a run does not count."""
    names = {path.name.removesuffix(DRAFT) for path in folder.iterdir()} - {LOCK}
    ours = {layout.MDP, layout.OPTIONS, layout.METRICS, layout.AGENTS, layout.CHECKPOINT, layout.POLICY}
    ours |= {layout.STARTING, layout.MANIFEST, layout.FLEET, layout.SPACES, layout.VERSIONS}
    abandoned = layout.STARTING in names and names <= ours and not (folder / layout.MANIFEST).exists()
    if names and not abandoned:
        raise not_empty(shown)


def _write_rows(stream: IO[str], rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(stream, lineterminator="\n").writerows(rows)
    stream.flush()


class Board:
    """A TensorBoard event file, which replaces what older ones hold from `first_round` on.

    tensorboardX's own writer works on a thread, where a full disk would hang the run and a kill would lose rounds.
    """

    def __init__(self, folder: Path, first_round: int) -> None:
        self._event = require("tensorboardX.proto.event_pb2", "tensorboard", "tensorboardX").Event
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._open(first_round)

    def turn_over(self, first_round: int) -> None:
        """Start a new file, and keep only the last few."""
        self.close()
        for old in sorted(self.folder.glob("events.out.tfevents.*"))[:-_EVENT_FILES]:
            old.unlink()
        self._open(first_round)

    def _open(self, first_round: int) -> None:
        path = self.folder / f"events.out.tfevents.{time.time():.6f}"
        self._records = require("tensorboardX", "tensorboard").RecordWriter(str(path))
        self._write(file_version="brain.Event:2")
        self._write(step=first_round, session_log={"status": "START"})

    def append(self, row: Row) -> None:
        shown = {name: value for name, value in row.items() if name != "round" and not math.isnan(value)}
        values = [{"tag": name, "simple_value": value} for name, value in shown.items()]
        self._write(step=row["round"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        with suppress(OSError):  # it was flushed with the last checkpoint, and a failure reported then
            self._records.close()
