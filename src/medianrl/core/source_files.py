"""The files that medianrl and users' modules consist of, found without running them."""

import ast
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from medianrl.core.errors import InputError

_MOST_SENT = 100_000_000


def own_digest() -> bytes:
    """A hash of medianrl's source. The version would not do, since a checkout changes without it."""
    sources = (path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256("".join(sources).encode()).digest()


def imported_sources(source: str, file: str) -> dict[Path, bytes]:
    """The files that `source`, the text of `file`, imports, and the user's files that those import."""
    return _sources(_imported(Path(file), source))


def working_files() -> dict[str, bytes]:
    """The imported modules in the working folder or beside the script, and those that they may yet import.

    A package comes whole, with its data. The names are relative to a folder on `sys.path`.
    """
    homes, library = (Path.cwd(), Path(sys.path[0]).absolute()), sysconfig.get_path("stdlib")
    roots = [root for each in sys.path if any(map((root := Path(each).absolute()).is_relative_to, homes))]
    roots = [root for root in roots if not _is_installed(root) and not root.is_relative_to(library)]

    def top(path: Path) -> Path | None:
        """The module or package that `path` is part of, if it is one to send."""
        if _is_installed(path) or path.is_relative_to(library):  # thousands are, and the search below is slow
            return None
        root = max(filter(path.is_relative_to, roots), key=lambda root: len(root.parts), default=None)
        return root and root / path.relative_to(root).parts[0]

    names = [name for name in list(sys.modules) if name.partition(".")[0] not in ("medianrl", "__main__")]
    loaded = (Path(file) for name in names if (file := getattr(sys.modules[name], "__dict__", {}).get("__file__")))
    tops = set(filter(None, map(top, _sources(path for path in loaded if top(path) and path.is_file()))))
    files = {
        path.relative_to(each.parent).as_posix(): path
        for each in tops
        for path in [each, *each.rglob("*")]
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(each).parts)
    }
    if sum(path.stat().st_size for path in files.values()) > _MOST_SENT:
        largest = max(files.values(), key=lambda path: path.stat().st_size)
        raise InputError(f"ray: your modules hold over {_MOST_SENT // 10**6} MB; move data such as {largest} elsewhere")
    return {name: path.read_bytes() for name, path in files.items()}


def _sources(files: Iterable[Path]) -> dict[Path, bytes]:
    """The `files`, and every file of the user's that they import, however indirectly."""
    contents: dict[Path, bytes] = {}
    waiting = list(files)
    while waiting:
        if (path := waiting.pop()) not in contents:
            contents[path] = path.read_bytes()
            if not _is_installed(path):
                waiting += [found for found in _imported(path, contents[path]) if not _is_installed(found)]
    return contents


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _imported(path: Path, source: str | bytes) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # not Python, or broken in a way that importing it will tell
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _absolute(alias.name)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    name = ".".join(filter(None, [node.module, alias.name]))
                    yield from _within(path.parents[node.level - 1], name) if node.level else _absolute(name)
            elif isinstance(node, ast.Constant) and (entry_point := re.fullmatch(r"([\w.]+):[\w.-]+", str(node.value))):
                yield from _absolute(entry_point[1])


def _absolute(name: str) -> Iterator[Path]:
    top, _, rest = name.partition(".")
    if top in {*sys.stdlib_module_names, "__main__", "medianrl"} or not top.isidentifier():
        return
    with suppress(ValueError):  # a module that was made in memory
        if spec := find_spec(top):
            if spec.origin and Path(spec.origin).is_file():
                yield Path(spec.origin)
            for folder in spec.submodule_search_locations or ():
                yield from _within(Path(folder), rest)


def _within(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        yield from filter(Path.is_file, [folder / f"{part}.py", folder / part / "__init__.py"])
        folder /= part
