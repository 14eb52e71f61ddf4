"""Reading and writing a sweep's folder. docs/reference/sweeps.md describes its files."""

import csv
import json
import logging
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import count, product
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydantic import TypeAdapter

from medianrl.core.errors import InputError
from medianrl.core.files import DRAFT, LOCK, claiming, locking, not_empty, reading, replacing, write_whole
from medianrl.experiments.results import CURVE, DONE, FAILED, FORMAT, Cell, Manifest, Outcome, Sweep, counted
from medianrl.storage.history import Columns

MANIFEST, JOURNAL, RESULTS, CURVES = "sweep.json", "outcomes.jsonl", "results.csv", "curves.csv"
# While the sweep runs, its tables are rewritten at least this many seconds apart, in at most this share of the time.
_INTERVAL, _TIME_SHARE = 20.0, 0.01
_COUNTS, _POLICIES = ("round", "episodes", "steps"), "policies"
_FORMULA = ("=", "+", "-", "@", "\t", "\r")

Outcomes = dict[tuple[str, int], Outcome]
_log = logging.getLogger("medianrl")


def load_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Read a sweep from its folder, even while it is running. Loading runs no code."""
    listed = _read_manifest(path := Path(folder).expanduser())
    return _with_outcomes(listed, _read_journal(path, listed.format))


def _with_outcomes(sweep: Sweep, stored: Outcomes) -> Sweep:
    """`sweep` with the stored outcomes of its own runs, and the outdated ones that its cells still show."""
    keys, earlier, seeds = {cell.key for cell in sweep.cells}, {cell.earlier for cell in sweep.cells}, set(sweep.seeds)
    outcomes = {
        (key, seed): outcome
        for (key, seed), outcome in stored.items()
        if seed in seeds and (key in keys or (key in earlier and outcome.status == DONE))
    }
    return replace(sweep, outcomes=outcomes)


def _read_manifest(folder: Path) -> Sweep:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: " + (f"not a sweep (no {MANIFEST})" if folder.exists() else "no such folder"))
    with reading(folder / MANIFEST):
        fields = dict(json.loads((folder / MANIFEST).read_bytes()))
        if (version := int(fields["format"])) > FORMAT:
            raise ValueError(f"it has format {version} and this medianrl reads up to {FORMAT}; upgrade medianrl")
        listed = TypeAdapter(Manifest).validate_python(_verified(fields, version))
        grid = product(*([(axis.name, label) for label in axis.labels] for axis in listed.axes))
        if not listed.seeds or not listed.cells or [cell.labels for cell in listed.cells] != list(map(dict, grid)):
            raise ValueError("it lacks seeds or cells")
    return Sweep(**vars(listed), folder=folder)


def _read_journal(folder: Path, version: int) -> Outcomes:
    """The last outcome of each run. A line that a kill cut short is a run still to do."""
    outcomes: Outcomes = {}
    with reading(folder / JOURNAL), (folder / JOURNAL).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = _verified(json.loads(line), version)
                outcomes[entry["key"], entry["seed"]] = _decode_outcome(entry)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                if not line.endswith(b"\n"):
                    break  # what comes next may be the rest of it
                if version != 1 or not isinstance(error, json.JSONDecodeError):
                    raise ValueError(f"line {number} is damaged; delete that line, and its run is done again") from None
                # Format 1 went on writing after a line that was cut.
                _log.warning("%s: line %d is cut or damaged, and is left out", folder / JOURNAL, number)
    return outcomes


def _decode_outcome(entry: dict[str, Any]) -> Outcome:
    curve: Columns = {name: np.array(each, int if name in _COUNTS else float) for name, each in entry["curve"].items()}
    outcome = Outcome(entry["status"], entry["figures"], curve, entry["cause"])
    whole = not curve or (curve.keys() >= CURVE.keys() and len(set(map(len, curve.values()))) == 1)
    if not whole or not (outcome.status == FAILED or (outcome.status == DONE and np.isfinite(outcome.final_return))):
        raise ValueError
    return outcome


def _encode_outcome(run: tuple[str, int], outcome: Outcome) -> bytes:
    curve = {name: [x if x == x else None for x in column.tolist()] for name, column in outcome.curve.items()}
    fields = {"status": outcome.status, "figures": outcome.figures, "curve": curve, "cause": outcome.cause}
    return _with_checksum({"key": run[0], "seed": run[1], **fields}, separators=(",", ":"))


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, default=asdict).encode())


def _with_checksum(fields: dict[str, Any], **layout: Any) -> bytes:
    return json.dumps(fields | {"crc32": _checksum(fields)}, default=asdict, **layout).encode() + b"\n"


def _verified(fields: dict[str, Any], version: int) -> dict[str, Any]:
    if (version != 1 or "crc32" in fields) and fields.pop("crc32", None) != _checksum(fields):
        raise ValueError("it is damaged or was edited: its checksum does not match")
    return fields


def _store(folder: Path, sweep: Sweep, outcomes: Outcomes) -> None:
    """Write the journal and the manifest, in an order that leaves a readable sweep if the process is killed."""
    with replacing(folder / JOURNAL) as journal:
        journal.writelines(_encode_outcome(*item) for item in outcomes.items())
    for name in (RESULTS, CURVES):  # they must never outlive the manifest that they belong to
        (folder / name).unlink(missing_ok=True)
    write_whole(
        folder / MANIFEST, _with_checksum({name: getattr(sweep, name) for name in Manifest.__annotations__}, indent=1)
    )


def _write_tables(folder: Path, sweep: Sweep) -> None:
    write_csv(folder / RESULTS, list((results := sweep.results())[0]), results)
    columns = [*(axis.name for axis in sweep.axes), "seed", *CURVE.values(), "status", *sweep.curve_columns().values()]
    write_csv(folder / CURVES, columns, sweep.curves())


def _policy_file(run: tuple[str, int]) -> str:
    return f"{_POLICIES}/{run[0]}-{run[1]}.safetensors"


class SweepWriter:
    """Appends outcomes to the journal, and rewrites the tables from time to time."""

    def __init__(self, folder: Path, sweep: Sweep, journal: IO[bytes]) -> None:
        self._folder, self.sweep, self._journal = folder, sweep, journal
        self.write_tables()

    def has_policy(self, run: tuple[str, int]) -> bool:
        return "policy_file" in self.sweep.outcomes[run].figures and (self._folder / _policy_file(run)).exists()

    def append(self, run: tuple[str, int], outcome: Outcome) -> None:
        if outcome.policy:
            (self._folder / _POLICIES).mkdir(exist_ok=True)
            write_whole(self._folder / _policy_file(run), outcome.policy)
            outcome = replace(outcome, figures=outcome.figures | {"policy_file": _policy_file(run)}, policy=b"")
        self.sweep.outcomes[run] = outcome
        self._journal.write(_encode_outcome(run, outcome))
        self._journal.flush()
        if time.monotonic() > self._next_tables:
            self.write_tables()

    def write_tables(self) -> None:
        began = time.monotonic()
        os.fsync(self._journal.fileno())
        _write_tables(self._folder, self.sweep)
        self._next_tables = began + max(_INTERVAL, (time.monotonic() - began) / _TIME_SHARE)


@contextmanager
def open_writer(shown: Path, sweep: Sweep) -> Iterator[SweepWriter]:
    """Lock the folder and yield a writer, whose sweep is `sweep` plus the finished runs that the folder holds."""
    with ExitStack() as closing:
        with claiming(shown) as folder:
            if (folder / MANIFEST).exists():
                _read_manifest(folder)
            elif not all(map(_is_left_by_killed_start, folder.iterdir())):
                raise not_empty(shown)
            closing.enter_context(locking(folder, "sweep"))
            sweep, finished = _merge_with_stored(folder, shown, sweep) if (folder / MANIFEST).exists() else (sweep, {})
            _store(folder, sweep, finished)
            writer = SweepWriter(folder, sweep, closing.enter_context((folder / JOURNAL).open("ab")))
        closing.callback(writer.write_tables)
        yield writer


def _is_left_by_killed_start(path: Path) -> bool:
    return path.name in (LOCK, MANIFEST + DRAFT) or (path.name.startswith(JOURNAL) and not path.stat().st_size)


def _merge_with_stored(folder: Path, shown: Path, sweep: Sweep) -> tuple[Sweep, Outcomes]:
    """`sweep` with the folder's results, and every finished run. If any would drop out, the old sweep is copied."""
    old = _read_manifest(folder)
    finished = {run: each for run, each in _read_journal(folder, old.format).items() if each.status == DONE}
    old, before = _with_outcomes(old, finished), {frozenset(cell.labels.items()): cell for cell in old.cells}
    cells = [_linked_to_earlier(old, before.get(frozenset(cell.labels.items())), cell) for cell in sweep.cells]
    sweep = _with_outcomes(replace(sweep, cells=cells), finished)
    if changes := sweep.changes():
        _log.warning("changed: %s; results from before are marked outdated until they are replaced", changes)

    left = {cell.key for cell in old.cells} - {cell.key for cell in cells}
    if lost := sum(key in left or (key, seed) not in sweep.outcomes for key, seed in old.outcomes):
        name = next(name for number in count(1) if not (folder / (name := f"earlier-{number}")).exists())
        (folder / name).mkdir()
        _store(folder / name, old, old.outcomes)
        for file in (_policy_file(run) for run in old.outcomes if run[0].isalnum()):
            if (folder / file).exists():
                (folder / name / _POLICIES).mkdir(exist_ok=True)
                shutil.copyfile(folder / file, folder / name / file)
        _write_tables(folder / name, old)
        runs = counted(lost, "finished run")
        _log.warning("%s will be replaced or left out; the sweep as it stood is kept in %s", runs, shown / name)
    return sweep, finished


def _linked_to_earlier(old: Sweep, before: Cell | None, cell: Cell) -> Cell:
    """`cell`, linked to the results that it showed `before`. It shows those until all its seeds have run again."""
    if not before:
        return cell
    changed = [name for name in before.basis | cell.basis if before.basis.get(name) != cell.basis.get(name)]
    if old.format == 1:
        changed = ["medianrl's version, which scored the attackers' environments too"]
    if old.is_outdated(before):
        return replace(cell, earlier=before.earlier, changed=list(dict.fromkeys(before.changed + changed)))
    return cell if before.key == cell.key else replace(cell, earlier=before.key, changed=changed)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table. Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    with replacing(path, "w", encoding="utf-8", errors="replace", newline="") as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(map(_escape_formula, columns))
        writer.writerows([_escape_formula(row[name]) for name in columns] for row in rows)


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value
