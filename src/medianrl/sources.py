"""Gathering options from a preset, a TOML file and keywords. Each overrides those before it."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medianrl.config import Options
from medianrl.errors import InputError, unknown_name
from medianrl.runs import format_1
from medianrl.runs.files import reading
from medianrl.runs.layout import FLEET, MANIFEST, OPTIONS, check_format, in_run_folder

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_LARGEST_FILE = 1_000_000
# Keys that these files of a run folder hold in every format. The last ones show that a file of format 1 is whole.
_ALWAYS_STORED = {
    OPTIONS: {"env", "env_args", "agent_env_args", "agents", "episodes", "rounds", "gamma", "hidden", "algorithm"}
    | {"estimator", "momentum", "aggregator", "pre_aggregation", "byzantine", "attack", "seed", "tensorboard"},
    FLEET: {"listen", "credentials", "deadline"},
}


def gather_options(file: str | os.PathLike[str] | None, keywords: Mapping[str, Any], trust: bool = False) -> Options:
    given = read_options(Path(file), keywords, trust) if file is not None else {}
    stored = set(given) if file is not None and (Path(file).parent / MANIFEST).exists() else set()
    keywords = {key: value for key, value in keywords.items() if value is not None or key not in Options.model_fields}
    direct, given = given.keys() - stored | keywords.keys(), given | keywords
    preset = Options.check(given).preset
    if preset is not None:
        if preset not in PRESETS:
            raise InputError(f"preset: {unknown_name('name', preset, PRESETS)}")
        given = read_toml(PRESETS[preset]) | given
    if "byzantine" not in given and given.get("attack") not in (None, "none"):
        raise InputError("attack: nobody would use it; say how many agents attack with byzantine")
    return Options.check(given).with_direct(direct)


def read_options(path: Path, keywords: Mapping[str, Any] = {}, trust: bool = False) -> dict[str, Any]:
    """Files that it names are relative to its own folder. In a run folder, what `keywords` leave must be safe."""
    given = read_toml(path)
    for name in ("env", "init"):
        text = given.get(name)
        if isinstance(text, str) and (text.lower().endswith(".json") if name == "env" else not text.startswith("<")):
            given[name] = str(path.parent / Path(text).expanduser())
    if trust is not True and (path.parent / MANIFEST).exists():
        from medianrl.trust import Untrusted  # slow to import

        merged = given | {name: value for name, value in keywords.items() if value is not None}
        options = Options.check({name: merged.get(name) for name in Options.model_fields})
        Untrusted.of(path, keywords, trust).check_training(options)
    return given


def read_toml(path: Path) -> dict[str, Any]:
    """One that a run stored must be whole, and is brought up to today's format."""
    text = read_text(path, _LARGEST_FILE)
    try:
        given = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    always = _ALWAYS_STORED.get(path.name, set()) if in_run_folder(path) else set()
    if not always and "format" not in given:
        return given
    with reading(path):
        version = int(given.pop("format", 1))
    check_format(path, version)
    with reading(path):
        if given.pop("end", None) != {} if version > 1 else not text.endswith(("\n", "]")):
            raise ValueError("it is cut short" + ", or its last line is not [end]" * (version > 1))
        if missing := always - given.keys():
            raise ValueError(f"it is cut short or damaged: {min(missing)} is missing")
        return format_1.upgrade_options(given) if version == 1 and path.name == OPTIONS else given


def read_text(path: Path, most_bytes: int) -> str:
    try:
        if path.stat().st_size <= most_bytes:
            return path.read_text("utf-8-sig")
        cause = f"longer than {most_bytes:,} bytes"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        cause = "not UTF-8 text; save it as UTF-8"
    raise InputError(f"{path}: {cause}")
