"""A cell's key: a digest of the options and source files that decide its results. Equal keys share results."""

import hashlib
import io
import linecache
import os
import secrets
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from medianrl.core import __version__
from medianrl.core.source_files import imported_sources, own_digest
from medianrl.experiments.trials import CheckedCell
from medianrl.options.commands import Sweeping


class CellKeys:
    """Computes the keys of one sweep's cells. Each source file is read once."""

    def __init__(self, asked: Sweeping) -> None:
        self._shared = {"medianrl's version": __version__, "medianrl's source": _digest(own_digest())}
        self._scoring = {"evaluation_episodes": asked.evaluation_episodes, "metrics": asked.metrics}
        self._sources, self._unique = cache(imported_sources), secrets.token_hex(8)

    def __call__(self, cell: CheckedCell) -> tuple[str, dict[str, str]]:
        """The cell's key, and a digest of each thing that it is made from."""
        idle = {
            "seed",
            "workers",
            "out",
            "preset",
            *(() if cell.resolved.byzantine else ("attack", "attackers", "secret_coins")),
        }
        options = {name: value for name, value in cell.resolved if name not in idle} | cell.contents | self._scoring
        basis = dict(self._shared)
        for name, value in options.items():
            pickler = _HashingPickler(stream := io.BytesIO(), cell.portable.registered)
            pickler.dump(value)
            basis[f"the option {name}"] = _digest(stream.getvalue())
            if pickler.sourceless:
                basis[f"{name}, whose source cannot be read"] = self._unique
            for importer in sorted(pickler.importers):
                basis |= {
                    f"the file {_relative(path)}": _digest(text) for path, text in self._sources(*importer).items()
                }
        return _digest(" ".join(basis.values()).encode()), basis


class _HashingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler for hashing: it leaves out what varies between processes, and notes the modules that a value needs."""

    def __init__(self, stream: io.BytesIO, registered: Mapping[str, Any]) -> None:
        super().__init__(stream)
        self._registered, self.sourceless = registered, False
        self.importers: set[tuple[str, str]] = set()
        """Source texts whose imports count, each with its file."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            module, colon, name = value.partition(":")
            if colon:
                self._needs(module.strip().removesuffix(".py"))
            if spec := self._registered.get(name or value):
                return value.encode(), spec
            return sys.intern(value)  # pickles tell equal strings from identical ones
        return [type(value), *sorted(value, key=repr)] if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        self._needs(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None))
        if isinstance(value, FunctionType) and value.__module__ == "__main__":  # pickled whole, except its imports
            source = "".join(linecache.getlines(file := value.__code__.co_filename))
            self.importers.add((source, file))
            self.sourceless |= not source and not Path(value.__globals__.get("__file__", "")).is_file()
        if isinstance(value, CodeType):
            return self.dispatch_table[CodeType](value.replace(co_filename="", co_firstlineno=1, co_linetable=b""))
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):  # it has a random id
            return tuple, ([value.py_func, value.targetoptions],)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:  # so has a script's class
            reduced[2][0].pop("__firstlineno__", None)
            return reduced[0], reduced[1][:-2], *reduced[2:]
        return reduced

    def _needs(self, module: Any) -> None:
        if isinstance(module, str) and all(map(str.isidentifier, module.split("."))):
            self.importers.add((f"import {module}", ""))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _relative(path: Path) -> str:
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")
