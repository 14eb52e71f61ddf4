"""Options in a form that works in another process, on any machine."""

import os
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from medianrl.core.errors import InputError, cause
from medianrl.envs.catalogue import find_env
from medianrl.envs.compiled import CompiledEnv, CompiledTask
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.models.model import Policy
from medianrl.options.plugins import names_code
from medianrl.options.schema import Options
from medianrl.storage.policy_file import read_layers


class PortableOptions(NamedTuple):
    options: Options
    """With the contents of any file in place of its name."""
    registered: dict[str, Any]
    """Gymnasium environments that a fresh process would not know."""

    def with_options(self, **changes: Any) -> PortableOptions:
        return self._replace(options=self.options.model_copy(update=changes))

    def restore(self) -> Options:
        """The options, for a worker. This registers their environments there."""
        if self.registered:
            import gymnasium  # slow to import

            gymnasium.registry.update(self.registered)
        env = self.options.env
        return self.with_options(env=_shared(cloudpickle.dumps(env)) if isinstance(env, CompiledEnv) else env).options


# One object for all of an environment's runs, so that it is compiled once.
_shared = lru_cache(maxsize=32)(cloudpickle.loads)


class FileCache:
    """Readers that read each file once, so that the options of a sweep's cells share its contents."""

    def __init__(self) -> None:
        self.env, self.layers = cache(find_env), cache(read_layers)


def portable_options(options: Options, task: Task, files: FileCache) -> PortableOptions:
    """Raises InputError, naming the option, if one cannot be pickled."""
    portable = PortableOptions(options, {} if isinstance(task, CompiledTask) else _registered())
    if isinstance(task, TabularTask) and isinstance(options.env, str | os.PathLike):
        portable = portable.with_options(env=files.env(os.fspath(options.env)))
    if isinstance(init := options.init, str | os.PathLike) and not names_code(init):
        portable = portable.with_options(init=files.layers(Path(init)))
    elif isinstance(getattr(init, "policy", None), Policy):
        portable = portable.with_options(init=init.policy)
    for name, value in [*options, ("env", portable.registered)]:
        try:
            if name != "init" and not isinstance(value, str | int | float | None):
                cloudpickle.dumps(value)
        except Exception as error:  # whatever pickling the user's objects raises
            raise InputError(f"{name}: cannot be sent to a worker process: {cause(error)}") from None
    return portable


def _registered() -> dict[str, Any]:
    from medianrl.envs.gym import portable  # Gymnasium is slow to import

    def home(entry_point: Any) -> str:
        return entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")

    specs = sys.modules["gymnasium"].registry.items()
    return {name: portable(spec) for name, spec in specs if not home(spec.entry_point).startswith("gymnasium.envs")}
