"""Users' own code: finding it by name, and what it may keep and log."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from importlib import import_module, invalidate_caches
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError, cause, unknown_name
from medianrl.core.signals import SIGNAL_EXIT_CODES
from medianrl.options.parsing import Checked, call_keywords
from medianrl.options.schema import Options

PLACEHOLDER = "<python object>"
"""What a run folder stores in place of a value that no text can stand for."""


def import_user_module(option: str, name: str) -> ModuleType:
    """Import an installed module, or a file in the working folder. A run folder is data, and is never searched."""
    name = name.removesuffix(".py")
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{option}: {name!r} is no module's name; write module:name, for module.py in this folder")
    if name.partition(".")[0] in sys.stdlib_module_names:
        raise InputError(f"{option}: {name} is the name of a module of Python's own; rename your file")
    folder = Path.cwd()
    for depth in range(1, name.count(".") + 2):
        if (folder.joinpath(*name.split(".")[:depth]) / "run.json").exists():
            raise InputError(f"{option}: {name} lies in a run folder, from which no code is imported")
    if str(folder) not in sys.path and not (folder / "run.json").exists():
        sys.path.append(str(folder))
    invalidate_caches()
    try:
        return import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code in SIGNAL_EXIT_CODES:
            raise
        raise InputError(f"{option}: cannot import {name}: {cause(error)}") from error


def import_named(option: str, text: str) -> Any:
    """The object that `module:name` stands for."""
    module, _, name = text.partition(":")
    home = import_user_module(option, module)
    if (found := find_member(home, name)) is None:
        raise nothing_named(option, home, name)
    return found


def find_member(module: ModuleType | None, name: str) -> Any:
    """What the dotted `name` stands for in `module`, or None."""
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def nothing_named(option: str, module: ModuleType, name: str) -> InputError:
    """The error for a missing name. It gives the file, since an installed module can hide the user's own."""
    file = getattr(module, "__file__", None) or "a folder"
    return InputError(f"{option}: {module.__name__} has nothing named {name!r} (it was found as {file})")


def parameters_in(option: str, name: str, text: str) -> dict[str, Any]:
    """From the `(key=value, ...)` that may follow a name."""
    if (keywords := call_keywords(text) if text else {}) is None:
        raise InputError(f"{option} {name}: write parameters as (key=value, ...) with plain values, not {text!r}")
    return keywords


def names_code(given: Any) -> bool:
    """Whether an option that may be a path is a `module:name` instead."""
    return isinstance(given, str) and bool(re.fullmatch(r"[\w.]+:[\w.]+", given)) and not Path(given).exists()


def find_named(option: str, given: Any, known: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """From `name(key=value, ...)`: a `known` name or the user's object, and the parameters."""
    if not isinstance(given, str):
        return _unwrapped(given, {})
    name, bracket, rest = given.partition("(")
    name = name.strip()
    if name not in known and ":" not in name:
        if "." in name:
            raise InputError(f"{option}: write your own code as module:name, with a colon, not {name!r}")
        raise InputError(f"{option}: {unknown_name('name', name, known)}")
    keywords = parameters_in(option, name, bracket + rest)
    return (name, keywords) if name in known else _unwrapped(import_named(option, name), keywords)


def _unwrapped(found: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A partial of a class counts as that class with parameters."""
    if isinstance(found, partial) and inspect.isclass(found.func) and not found.args:
        return found.func, found.keywords | keywords
    return found, keywords


def build_named[Piece: Checked](
    option: str, given: Any, known: Mapping[str, type[Piece]], hooks: Collection[str] = ()
) -> Any:
    """Build a `known` piece from `name(key=value, ...)`, or else the user's callable. A class is instantiated.

    Any method among `hooks` can take the place of being callable.
    """
    found, keywords = find_named(option, given, known)
    if isinstance(found, str) and isinstance(given, str) and found in known:
        try:
            return known[found].check(keywords, "parameter")
        except InputError as error:
            raise InputError(f"{option} {found}: {error}") from None
    is_class = inspect.isclass(found)
    if not is_class and not keywords and (callable(found) or any(hasattr(found, hook) for hook in hooks)):
        return found
    try:
        signature = inspect.signature(found)
        (signature.bind if is_class else signature.bind_partial)(**keywords)
    except TypeError as error:
        raise InputError(f"{option} {label(found)}: {error}") from None
    piece = found(**keywords) if is_class else partial(found, **keywords)
    if not (callable(piece) or any(hasattr(piece, hook) for hook in hooks)):
        raise InputError(f"{option} {label(found)}: the class needs a method named {' or '.join(['__call__', *hooks])}")
    return piece


def declared(piece: Any, name: str) -> Any:
    """An attribute of a user's function or object, or None."""
    return getattr(piece, name, None) or (declared(piece.func, name) if isinstance(piece, partial) else None)


def checked_reals(owner: str, given: Any, shape: tuple[int, ...]) -> Floats:
    """What a user's code returned, as a new array."""
    array = _as_array(given)
    if array.shape != shape or array.dtype.kind not in "biuf":
        count = " x ".join(map(str, shape))
        found = f"{array.dtype} of shape {array.shape}"
        if array.dtype == object and not array.ndim:
            found = "None" if given is None else f"a {type(given).__name__}"
        raise InputError(f"{owner}: must return {count} real numbers, not {found}")
    return array.astype(np.float64)


def with_state(owner: str, result: Any, name: str) -> tuple[Any, State]:
    """Check the `(name, state)` that a user's code returned."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError(f"{owner}: takes a state, so it must return ({name}, state)")
    return result[0], copy_state(owner, result[1])


def label(piece: Any) -> str:
    """The text for a name or a user's object, such as `module:name`."""
    if isinstance(piece, str | os.PathLike):
        return str(piece)
    if isinstance(piece, partial):
        return label(piece.func)
    named = piece if hasattr(piece, "__qualname__") else type(piece)
    return f"{named.__module__}:{named.__qualname__}"


def importable(piece: Any) -> bool:
    """Whether another process could find `piece` by its label."""
    module, _, name = label(piece).partition(":")
    return module != "__main__" and find_member(sys.modules.get(module), name) is piece


def refuse_placeholders(options: Options, *names: str) -> None:
    """Raise InputError if any of these options holds a placeholder, where the run had an object."""
    for name in names:
        value = getattr(options, name)
        tables = value if name == "agent_env_args" else [value] if name == "env_args" else []
        held = any(isinstance(item, str) and item == PLACEHOLDER for table in tables for item in table.values())
        texts = value if name == "pre_aggregation" else [value]
        if held or any(isinstance(text, str) and text.startswith("<") for text in texts):
            raise InputError(
                f"{name}: the run was given a Python object or a spaces file, which is not stored;"
                f" give it again, as {name}=... in Python or as --{name.replace('_', '-')}"
            )


def required_arguments(function: Callable[..., Any]) -> int:
    """How many positional arguments a call needs. A function with no signature is taken to need one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def is_long_form(owner: str, function: Callable[..., Any], *forms: str) -> bool:
    """Each form is a list of arguments, such as "rows, context, state". A function that takes none is refused."""
    is_long = required_arguments(function) > 1
    form = forms[-1] if is_long else forms[0]
    try:
        inspect.signature(function).bind(*form.split(","))
    except TypeError:
        raise InputError(f"{owner}: must take {' or '.join(f'({each})' for each in forms)}") from None
    except ValueError:  # it has no signature
        pass
    return is_long


def copy_state(owner: str, state: Any) -> State:
    return {name: array.copy() for name, array in as_state(owner, state).items()}


def as_state(owner: str, state: Any) -> State:
    """Check the state that a user's code returned, and give it in the form that a checkpoint gives back."""
    refusal = f"{owner}: its state must be a dict from names to numbers or numeric arrays"
    if not isinstance(state, Mapping | None):
        raise InputError(refusal)
    arrays = {name: _as_array(value) for name, value in (state or {}).items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise InputError(f"{refusal}, and {name!r} holds {type((state or {})[name]).__name__}")
    return arrays


def _as_array(given: Any) -> NDArray[Any]:
    try:
        return np.asarray(given)
    except ValueError:  # its parts differ in length
        return np.array(None)


def logged(name: Any, value: Any) -> dict[str, float]:
    """Check a value for metrics.csv. The name must be an identifier, which no spreadsheet takes for a formula."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise InputError(f"log: a column's name is up to 64 letters, digits and underscores, not {name!r}")
    if not isinstance(value, Real | np.bool_ | np.ndarray) or np.asarray(value).ndim:
        raise InputError(f"log: {name} must be one number, not {type(value).__name__}")
    return {name: float(value)}


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback: must be a function, not {type(callback).__name__}")


def asks_to_stop(answer: object) -> bool:
    """Only True does, so that a callback may return whatever its last call gave."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
