"""Private copies of users' functions and constants, for kernels to compile.

Numba keeps what it compiled of a function for the life of the process, so it would miss a notebook's later change to
a helper or a global. And it finds a cached kernel by pickling what that was made from, which for anything defined in
a script differs in each process. So copies are made anew after each change, and live here under lasting names.
"""

import hashlib
from collections import namedtuple
from collections.abc import Iterator
from enum import EnumType
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from medianrl.engine.compiling import compiled_as, inlined

_LIBRARIES = {"math", "numba", "numpy", "scipy"}


def snapshot(function: Any) -> Any:
    """A copy of `function`, and of the helpers and globals that it uses as they are now, which kernels can call."""
    return _snapshot(function, fingerprint(function))


def with_lasting_type(constants: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """The `values` under the field names of `constants`, in a type that has the same name in every process."""
    return _named_tuple(constants._fields)(*values) if hasattr(constants, "_fields") else tuple(values)


def fingerprint(value: Any) -> bytes:
    """A hash of functions' code, and of every function and constant that they reach."""
    return hashlib.sha256(b"\0".join(_pieces(value, (), set()))).digest()


@cache
def _snapshot(function: Any, digest: bytes) -> Any:
    copy = _copy(function, (), {})
    return copy if _is_library(copy) else _publish(copy, "function", digest)


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return _publish(namedtuple("Constants", fields), "Constants", fingerprint(fields))


def _publish(value: Any, stem: str, digest: bytes) -> Any:
    """Make `value` a global of this module, so that pickle refers to it by a name that follows from `digest`."""
    value.__module__, value.__qualname__ = __name__, f"{stem}_{digest.hex()[:24]}"
    globals()[value.__qualname__] = value
    return value


def _print(*values: Any) -> None:
    """Prints in NumPy, and does nothing in a kernel, where Numba would report an error at each step."""
    print(*values)


compiled_as(_print, lambda *values: None)


def _copy(value: Any, names: tuple[str, ...], copies: dict[Any, Any]) -> Any:
    """Copy `value` and all that it uses. `names` are the attributes that the calling code may take from a module."""
    value = getattr(value, "py_func", value)
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, FunctionType | ModuleType) or _is_library(value):
        return value
    key = (value, names) if isinstance(value, ModuleType) else value
    if key in copies:
        return copies[key]
    if isinstance(value, ModuleType):
        copies[key] = ModuleType(value.__name__)
        scope = vars(copies[key])
        scope.update(vars(value))
    else:
        scope, names = {"print": _print} | value.__globals__, tuple(_names_in(value.__code__))
        cells = tuple(CellType() for _ in value.__closure__ or ())
        copies[key] = inlined(FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells))
        copies[key].__kwdefaults__ = value.__kwdefaults__
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = _copy(original.cell_contents, names, copies)
    scope.update({name: _copy(scope[name], names, copies) for name in names if name in scope})
    return copies[key]


def _pieces(value: Any, names: tuple[str, ...], seen: set[Any]) -> Iterator[bytes]:
    """The bytes that `fingerprint` hashes. `names` is as in `_copy`."""
    value = getattr(value, "py_func", value)
    reached: list[Any] = []
    if isinstance(value, np.ndarray):
        yield from (repr((value.dtype, value.shape)).encode(), value.tobytes())
    elif isinstance(value, tuple):
        reached = [type(value), len(value), *value]
    elif isinstance(value, type):
        yield repr((value, getattr(value, "_fields", ()), [*value] if isinstance(value, EnumType) else ())).encode()
    elif isinstance(value, CodeType):
        yield value.co_code
        reached = [value.co_consts, value.co_names]
    elif not isinstance(value, FunctionType | ModuleType):
        yield repr(value).encode()
    elif _is_library(value):
        yield value.__name__.encode()
    elif isinstance(value, ModuleType):
        if (value, names) not in seen:
            seen.add((value, names))
            reached = [vars(value)[name] for name in names if name in vars(value)]
    elif value in seen:
        yield value.__name__.encode()
    else:
        seen.add(value)
        names = tuple(_names_in(value.__code__))
        reached = [value.__code__, value.__defaults__, value.__kwdefaults__]
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
        reached += [value.__globals__[name] for name in names if name in value.__globals__]
    for item in reached:
        yield from _pieces(item, names, seen)


def _is_library(value: FunctionType | ModuleType) -> bool:
    """Whether it is a library's or the engine's, and so is neither copied nor hashed beyond its name."""
    scope = vars(value) if isinstance(value, ModuleType) else value.__globals__
    home = str(scope.get("__name__"))
    return home.startswith("medianrl.engine.") or home.partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names in the code, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
