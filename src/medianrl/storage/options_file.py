"""Gathering options from a preset, a TOML file and keywords. Each overrides those before it."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from medianrl.core.errors import InputError, unknown_name
from medianrl.core.files import read_text, reading
from medianrl.options.parsing import plain_value
from medianrl.options.plugins import PLACEHOLDER, importable, label, names_code
from medianrl.options.schema import PLUG_INS, Options
from medianrl.storage import format_1
from medianrl.storage.layout import FLEET, MANIFEST, OPTIONS, check_format, in_run_folder

PRESETS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "options" / "presets").glob("*.toml"))}
_LARGEST_FILE = 1_000_000
# Keys that these files of a run folder hold in every format. The last ones show that a file of format 1 is whole.
_ALWAYS_STORED = {
    OPTIONS: {"env", "env_args", "agent_env_args", "agents", "rounds", "gamma", "hidden", "algorithm"}
    | {"aggregator", "pre_aggregation", "byzantine", "attack", "seed", "tensorboard"},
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
    given = resolve_paths(read_toml(path), path.parent, "credentials", "spaces")
    if trust is not True and (path.parent / MANIFEST).exists():
        from medianrl.storage.trust import Untrusted  # slow to import

        merged = given | {name: value for name, value in keywords.items() if value is not None}
        options = Options.check({name: merged.get(name) for name in Options.model_fields})
        Untrusted.of(path, keywords, trust).check_training(options)
    return given


def resolve_paths(options: dict[str, Any], folder: Path, *others: str) -> dict[str, Any]:
    """With each relative path taken from `folder`: an MDP's, that of `init`, and those in the options `others`."""
    texts = {name: text for name in ("env", "init", *others) if isinstance(text := options.get(name), str)}
    paths = {name: text for name, text in texts.items() if text and not text.startswith("<")}  # no placeholders
    if names_code(paths.get("init")) and not (folder / paths["init"]).exists():
        del paths["init"]
    if not paths.get("env", "").lower().endswith(".json"):
        paths.pop("env", None)
    return options | {name: str(folder / Path(text).expanduser()) for name, text in paths.items()}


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


def encode_options(options: Options) -> bytes:
    from medianrl.algorithms.catalogue import foreign_options  # a mistake is reported before the engine loads

    left_out = {"out", "workers", "ray", "torch_device"}.union(foreign_options(options.algorithm))
    stored = {name: value for name, value in options if value is not None and name not in left_out}
    for name in stored.keys() & {"env", "init", "policy", *PLUG_INS}:
        stored[name] = _name(stored[name], is_path=name == "init" and not names_code(stored[name]))
    stored["pre_aggregation"] = [_name(step, is_path=False) for step in options.pre_aggregation]
    stored["env_args"] = _arguments(options.env_args)
    stored["agent_env_args"] = [_arguments(own) for own in options.agent_env_args]
    return tomli_w.dumps(stored).encode()


def _name(piece: Any, is_path: bool) -> str:
    if not isinstance(piece, str | os.PathLike):
        return label(piece) if importable(piece) else f"<{label(piece)}>"
    return str(Path(piece).expanduser().absolute()) if is_path and not str(piece).startswith("<") else str(piece)


def _arguments(arguments: dict[str, Any]) -> Any:
    """A table if TOML can hold them as they are, else a Python literal. What neither can hold must be given again."""
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in arguments.items()}
    plain = {
        key: value if repr(plain_value(repr(value))) == repr(value) else PLACEHOLDER for key, value in plain.items()
    }
    try:
        return plain if tomllib.loads(tomli_w.dumps(plain)) == plain else repr(plain)
    except TypeError:
        return repr(plain)


def load_options(folder: Path, changes: Mapping[str, Any]) -> Options:
    """Before any code that they name is used, they must pass `Untrusted`."""
    stored = read_options(folder / OPTIONS, trust=True) | {"out": folder}
    with reading(folder / OPTIONS):
        Options.check(stored)
    return Options.check(stored | {name: value for name, value in changes.items() if value is not None})
