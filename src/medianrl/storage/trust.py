"""What a run folder may ask for without `trust`. A folder may come from anyone; see docs/reference/runs.md."""

import re
import reprlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from medianrl.core.errors import InputError
from medianrl.core.files import reading
from medianrl.envs.catalogue import find_env
from medianrl.envs.compiled import CompiledEnv
from medianrl.envs.mdp import TabularMDP
from medianrl.models.module import find_factory
from medianrl.options.commands import Listening, is_loopback
from medianrl.options.plugins import import_named, label, names_code, refuse_placeholders
from medianrl.options.schema import PLUG_INS, Options
from medianrl.storage.layout import FLEET, MDP, SPACES
from medianrl.storage.options_file import read_toml

_NEVER_STORED = {"out", "ray", "workers", "listen", "credentials", "spaces"}
_FILE_OR_CODE = re.compile(
    r"file|path|folder|save|record|video|module|entry_point|wrapper|command"
    r"|(\b|_)(dir|directory|log|output|id|cmd|url|host)(\b|_)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Untrusted:
    """The options that a folder chose, as opposed to the caller. By default there are none."""

    folder: Path = Path()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(file: Path, changes: Mapping[str, Any], trust: bool) -> Untrusted:
        names = () if trust is True else (name for name in read_toml(file) if changes.get(name) is None)
        return Untrusted(file.parent.resolve(), frozenset(names))

    def check_training(self, options: Options, fleet: Mapping[str, Any] | None = None) -> None:
        """Refuse a rule, an attack or a network that is not the user's own code, and all that `check_playing` does."""
        for option in (*PLUG_INS, "pre_aggregation", "policy", *["init"] * names_code(options.init)):
            self._check_own(options, option)
        self.check_playing(options, fleet)

    def _check_own(self, options: Options, option: str) -> None:
        value = getattr(options, option) if option in self.names else ()
        for text in value if isinstance(value, tuple) else [str(value)]:
            if ":" in (name := text.partition("(")[0].strip()) and not name.startswith("<"):
                self._check_module(option, name)
                if not _is_own(import_named(option, name)):
                    self._refuse(option, f"names {name!r}, which is not defined in the working folder")

    def make_module(self, options: Options, *arguments: Any) -> Any:
        """Call the factory that the option `policy` names, if the folder may name it."""
        refuse_placeholders(options, "policy")
        self._check_own(options, "policy")
        return find_factory(options.policy)(*arguments)

    def check_playing(self, options: Options, fleet: Mapping[str, Any] | None = None) -> None:
        """Refuse an environment or an address that the folder may not choose.

        `fleet` has the caller's options, if the agents join over the network.
        """
        for option in self.names & _NEVER_STORED:
            self._refuse(option, "sets it, which no run stores")
        if not self.names:
            return
        folder = options.out or self.folder
        if fleet is not None and not fleet.get("listen") and (path := folder / FLEET).exists():
            stored = read_toml(path)
            with reading(path):
                listen = Listening.check(stored).listen
            if not is_loopback(listen):
                self._refuse("listen", f"would open {listen} to other machines; give listen yourself")
        if (fleet is None or server_may_play(options) or not (folder / SPACES).exists()) and not label(
            options.env
        ).startswith("<"):
            self._check_env(options)

    def _check_env(self, options: Options) -> None:
        name = options.env if "env" in self.names and isinstance(options.env, str) else ""
        if name.lower().endswith(".json"):
            if Path(name).resolve() != (self.folder / MDP).resolve():
                self._refuse("env", f"names the file {name!r}, and not its own {MDP}")
            return
        if ":" in name:
            self._check_module("env", name)
        if isinstance(env := find_env(options.env), CompiledEnv | TabularMDP):
            return

        import gymnasium  # slow to import

        is_id = isinstance(env, gymnasium.envs.registration.EnvSpec)
        if _is_own(env.entry_point if is_id else env):
            return
        maker = env.func if isinstance(env, partial) else env
        is_class = isinstance(maker, type) and issubclass(maker, gymnasium.Env | gymnasium.vector.VectorEnv)
        if name and not (is_id or is_class):
            self._refuse("env", f"names {name!r}, which is no environment class, nor defined in the working folder")
        for option in self.names & {"env_args", "agent_env_args"}:
            refuse_placeholders(options, option)
            for table in [options.env_args] if option == "env_args" else options.agent_env_args:
                for key in (key for key in table if not _is_harmless(key, table[key])):
                    shown = reprlib.repr({key: table[key]})
                    self._refuse(option, f"has {shown}, which may name a file or code; give {option} yourself")

    def _check_module(self, option: str, text: str) -> None:
        """Refuse `module:name` by where the module lies, without importing it, since that would run it."""
        module, _, member = text.partition(":")
        module = module.removesuffix(".py")
        if not all(part.isidentifier() for part in module.split(".")):
            return  # the import says what is wrong
        if any(place.is_relative_to(self.folder) or self.folder.is_relative_to(place) for place in _places(module)):
            self._refuse(option, f"names {text!r}, which may have come with it")
        known = _in_working_folder(module) or (option == "env" and _offers_environment(module, member))
        if not known or re.search(r"(^|[.:])__", text):
            self._refuse(option, f"names {text!r}, which is no environment class, nor your own code")

    def _refuse(self, option: str, cause: str) -> NoReturn:
        raise InputError(
            f"{option}: the run folder {cause}; if you trust the folder, add --trust (in Python, trust=True)"
        )


def server_may_play(options: Options) -> bool:
    """Whether a fleet's server may need the environment itself, and not only its spaces."""
    pieces = map(label, (options.aggregator, options.algorithm, *options.pre_aggregation))
    return bool(options.evaluate_every) or any(":" in name or name.startswith("fltrust") for name in pieces)


def _places(module: str) -> list[Path]:
    """Where the module's outermost package lies. The working folder is searched last."""
    top = module.partition(".")[0]
    try:
        spec = find_spec(top)
    except ValueError:  # a module made in memory
        return []
    if spec is None:
        return [Path(top).resolve()]
    places = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
    return [Path(place).resolve() for place in places]


def _in_working_folder(module: str) -> bool:
    """Whether the module lies in the working folder, not counting packages in a virtual environment there."""
    if module.partition(".")[0] in {*sys.stdlib_module_names, "medianrl"} or not (places := _places(module)):
        return False
    return all(
        place.is_relative_to(Path.cwd()) and not {"site-packages", "dist-packages"} & set(place.parts)
        for place in places
    )


def _is_own(piece: Any) -> bool:
    """Whether the user defined `piece`. It is not enough that the user's module imports it."""
    if isinstance(piece, partial):
        return _is_own(piece.func)
    if isinstance(piece, str):  # a registration's entry point
        return piece.startswith("__main__:") or _in_working_folder(piece.partition(":")[0])
    module = getattr(piece, "__module__", None)
    return module == "__main__" or (module in sys.modules and _in_working_folder(module))


def _offers_environment(module: str, member: str) -> bool:
    """Whether an installed module is safe to import: it is loaded already, or its source has environments."""
    if module in sys.modules:
        return True
    with suppress(ValueError, OSError):
        top, *inner = module.split(".")
        spec = find_spec(top)
        for part in inner:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
        text = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
        defines = rf"^class {re.escape(member)}\(" if member.isidentifier() else r"register\w*\("
        is_package = bool(spec and spec.submodule_search_locations)
        return bool(re.search(r"gymnasium|Env\b", text) and (is_package or re.search(defines, text, re.MULTILINE)))
    return False


def _is_harmless(key: Any, value: Any) -> bool:
    """Whether an argument is safe to pass to others' code: a number, or a plain word that names no file."""
    if isinstance(value, Mapping):
        return all(_is_harmless(key, name) and _is_harmless(name, item) for name, item in value.items())
    if isinstance(value, list | tuple | set):
        return all(_is_harmless(key, item) for item in value)
    if not value or type(value) in (int, float):
        return True
    is_word = isinstance(value, str) and re.fullmatch(r"[\w-]{1,200}", value, re.ASCII) and not Path(value).exists()
    return bool(value is True or is_word) and not _FILE_OR_CODE.search(str(key))
