"""From a sweep file and keywords to the options of each cell."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple, get_origin

import numpy as np

from medianrl.core.errors import InputError, refuse_unknown, unknown_name
from medianrl.experiments.results import RESERVED_COLUMNS, Label
from medianrl.options.commands import Sweeping
from medianrl.options.plugins import label
from medianrl.options.schema import MOST_ROUNDS, Options
from medianrl.storage.layout import in_run_folder
from medianrl.storage.options_file import gather_options, read_toml, resolve_paths

MOST_CELLS, MOST_RUNS = 10_000, 100_000
_CURVE_SHARE = 0.05
_LONGEST_LABEL, _CONTROL = 100, r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"


class Level(NamedTuple):
    """One entry of an axis."""

    label: Label
    options: dict[str, Any]


@dataclass(frozen=True)
class Design:
    """A sweep's own options, the run options that all cells share, and the axes of its grid."""

    asked: Sweeping
    base: dict[str, Any]
    axes: dict[str, list[Level]]

    def cells(self) -> Iterator[dict[str, Level]]:
        """Every combination, the last axis changing fastest."""
        return (dict(zip(self.axes, levels, strict=True)) for levels in product(*self.axes.values()))

    def options(self, cell: Mapping[str, Level]) -> Options:
        """A cell's options. Presets add up, such as a task's and a method's, and anything given overrides them all."""
        presets: dict[str, Any] = {}
        given: dict[str, Any] = {}
        for layer in (self.base, *(level.options for level in cell.values())):
            preset = gather_options(None, {"preset": layer.get("preset")})
            presets |= {name: getattr(preset, name) for name in preset.model_fields_set}
            given |= layer
        given = {name: value for name, value in given.items() if value is not None and name != "preset"}
        options = gather_options(None, presets | given)
        every = MOST_ROUNDS if options.one_instance else _CURVE_SHARE  # equipment is evaluated only at the end
        return options.with_defaults(evaluate_every=every, greedy=self.asked.greedy).with_direct(())


def read_design(file: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> Design:
    """Read and check a sweep file. A keyword overrides the file's option or axis of that name."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    path = None if file is None else Path(file).expanduser()
    if path and in_run_folder(path):
        raise InputError(f"{path}: belongs to a run, which may come from anyone; read it, and sweep a copy")
    written = resolve_paths(read_toml(path), path.parent, "out") if path else {}
    axes = _axes(written.pop("grid", {}), path.parent if path else None)
    axes = {name: levels for name, levels in axes.items() if name not in keywords}
    axes |= _axes(keywords.pop("grid", {}), None)

    base = written | keywords
    refuse_unknown("option", base, [*Options.model_fields, *Sweeping.model_fields, "grid"])
    asked = Sweeping.check({name: base.pop(name) for name in Sweeping.model_fields if name in base})
    _check_base(base)
    _check_axes(axes, len(asked.seed_list()))
    return Design(asked, base, axes)


def _check_base(base: Mapping[str, Any]) -> None:
    for name, value in base.items():
        try:
            options = Options.check({name: value})
        except InputError as error:
            hint = "; to vary it, list it under [grid]" * isinstance(value, list)
            raise InputError(f"{error}{hint}") from None
        if options.tensorboard:
            raise InputError("tensorboard: a sweep writes no run folders")


def _check_axes(axes: Mapping[str, list[Level]], seeds: int) -> None:
    cells = math.prod(map(len, axes.values()))
    if cells > MOST_CELLS or cells * seeds > MOST_RUNS:
        limits = f"at most {MOST_CELLS:,} cells and {MOST_RUNS:,} runs"
        raise InputError(f"grid: has {cells:,} cells and {cells * seeds:,} runs; a sweep takes {limits}")
    varied = {name: set(options_set(levels)) - {"preset"} for name, levels in axes.items()}
    for one, other in combinations(axes, 2):
        if shared := varied[one] & varied[other]:
            raise InputError(f"grid: the axes {one} and {other} both set {min(shared)}")


def options_set(levels: Sequence[Level]) -> list[str]:
    return sorted({name for level in levels for name in level.options})


def _axes(grid: Any, folder: Path | None) -> dict[str, list[Level]]:
    if not isinstance(grid, Mapping):
        raise InputError("grid: must be a table with a list of values for each axis")
    axes = {}
    for name, values in grid.items():
        with prefixing_errors(f"grid.{name!s:.100}" if str(name).isprintable() else "grid"):
            axes[name] = _levels(name, values.tolist() if isinstance(values, np.ndarray) else values, folder)
    return axes


def _levels(axis: str, values: Any, folder: Path | None) -> list[Level]:
    _check_can_vary(axis)
    if not isinstance(axis, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", axis):
        raise InputError("an axis's name is up to 64 letters, digits, hyphens and underscores")
    if axis in RESERVED_COLUMNS:
        raise InputError("the results have a column of that name; choose another")
    if isinstance(values, str) or not isinstance(values, Sequence) or not 1 <= len(values) <= MOST_CELLS:
        raise InputError(f"must be a list of 1 to {MOST_CELLS:,} values; an option that stays fixed goes above [grid]")
    levels, counts = [], Counter[Label]()
    for value in values:
        name, options = _method(value) if isinstance(value, Mapping) and "label" in value else _value(axis, value)
        counts[name] += 1
        if counts[name] > 1:
            if not _is_object(value):
                raise InputError(f"lists {name!r} twice")
            name = f"{name} #{counts[name]}"  # lambdas all have one name
        levels.append(Level(name, resolve_paths(options, folder) if folder else options))
    return levels


def _method(table: Mapping[str, Any]) -> Level:
    options = dict(table)
    name = options.pop("label")
    if not isinstance(name, str) or not 1 <= len(name.strip()) <= _LONGEST_LABEL or re.search(_CONTROL, name):
        raise InputError(f"label: must be one line of 1 to {_LONGEST_LABEL} characters, not {name!r:.120}")
    with prefixing_errors(name):
        for option in options:
            _check_can_vary(option)
        Options.check(options)
    return Level(" ".join(name.split()), options)


def _value(axis: str, value: Any) -> Level:
    if axis not in Options.model_fields:
        if isinstance(value, Mapping):
            raise InputError("each method needs a label")
        raise InputError(unknown_name("option", axis, Options.model_fields))
    if get_origin(Options.model_fields[axis].annotation) is tuple and not isinstance(value, list | tuple):
        raise InputError("the option is itself a list, so its axis is a list of lists: [[a], [b]], or [[a, b]]")
    checked = getattr(Options.check({axis: value}), axis)
    return Level("default" if value is None else as_label(checked), {axis: value})


def _check_can_vary(name: str) -> None:
    if name in ("seed", "seeds"):
        raise InputError("give the seeds above [grid], as seeds = 10 or seeds = [3, 5, 8]")
    if name in Sweeping.model_fields or name == "tensorboard":
        raise InputError(f"{name} cannot vary within a sweep")


def _is_object(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "label" not in value and any(map(_is_object, value.values()))
    return not isinstance(value, str | int | float | list | tuple | os.PathLike | None)


def as_label(value: Any) -> Label:
    """An option's value as a table shows it. Numbers stay numbers."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool) or value is None:
        return str(value).lower()
    if isinstance(value, int | float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(str(as_label(item)) for item in value)}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={as_label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, partial) and value.keywords:
        return f"{as_label(value.func)}({str(as_label(value.keywords))[1:-1]})"
    return label(value).removeprefix("__main__:").rpartition("<locals>.")[2]


@contextmanager
def prefixing_errors(place: str) -> Iterator[None]:
    """Say where in the grid an input error lies."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from error.__cause__
