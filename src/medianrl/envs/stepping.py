"""Stepping a compiled environment from Python, in NumPy or compiled, and explaining why its code fails.

Arrays are indexed by [row, episode].
"""

import linecache
import re
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numba
import numpy as np

from medianrl.core.arrays import Floats, Singles
from medianrl.core.errors import InputError, cause
from medianrl.engine.compiling import kernel
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import load_rows, round_up, store_rows
from medianrl.engine.noise import noise_at, plain_noise
from medianrl.engine.snapshots import fingerprint

if TYPE_CHECKING:
    from medianrl.envs.compiled import CompiledEnv

_RESET, _OBSERVE, _STEP = range(3)
_LIBRARIES = tuple(Path(file).parent for file in (np.__file__, numba.__file__, Path(__file__).parent))
_GENERAL_ADVICE = "docs/reference/compiled.md lists what a compiled environment may use"
_ADVICE = {
    "truth value": "write np.where for if; &, | and ~ for and, or and not; np.minimum and np.maximum for min and max",
    "Python scalars": "write np.sin for math.sin and so on, and leave out float() and int()",
    "numpy boolean": "multiply a comparison by 1.0 before you subtract it",
    "only integer scalar arrays|only valid indices|used as indices": "write lookup(table, index) for table[index]",
    "positional argument": "write reset(constants, noise), step(state, action, constants, noise)"
    " and observe(state, constants)",
    "'tuple'|can't multiply sequence": "a state and an action are tuples, so take them apart, as in action[0]",
}


class _Values(np.ndarray[Any, Any]):
    """An array on which `x += 1` makes a new array and leaves the old one unchanged, as on lanes."""

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __imod__ = __ipow__ = __ifloordiv__ = lambda *_: NotImplemented


def _rows(array: Floats) -> tuple[Any, ...]:
    return tuple(array.view(_Values))


class InNumPy:
    """Runs the environment's functions in NumPy, in float64. Refuses results of a wrong shape or type."""

    def __init__(self, env: CompiledEnv, constants: Any) -> None:
        self.env, self.constants = env, constants

    def reset(self, keys: Any) -> Floats:
        return _stack("reset", self._call("reset", self.constants, plain_noise(keys, -1)), keys.shape[1])

    def observe(self, state: Floats) -> Floats:
        return _stack("observe", self._call("observe", _rows(state), self.constants), state.shape[1])

    def step(self, state: Floats, action: Floats, keys: Any, time: int) -> Floats:
        result = self._call("step", _rows(state), _rows(action), self.constants, plain_noise(keys, 2 * time + 1))
        if len(result) != 3 or not isinstance(result[0], tuple) or len(result[0]) != len(state):
            raise InputError(
                f"env: step must return (state, reward, terminated), with state a tuple of {len(state)} as in reset"
            )
        return _stack("step", (*result[0], *result[1:]), state.shape[1])

    def _call(self, name: str, *arguments: Any) -> tuple[Any, ...]:
        try:
            with np.errstate(all="ignore"):
                result = getattr(self.env, name)(*arguments)
        except Exception as error:
            raise _fails_in_numpy(name, error) from error
        if not isinstance(result, tuple) or not result:
            found = "an empty one" if isinstance(result, tuple) else type(result).__name__.replace("_Values", "ndarray")
            raise InputError(f"env: {name} must return a tuple such as (x, y) or (x,), not {found}")
        return result


def _stack(name: str, values: tuple[Any, ...], count: int) -> Floats:
    rows = np.empty((len(values), count))
    for row, value in zip(rows, values, strict=True):
        array = np.asarray(None if isinstance(value, tuple | list) else value)
        if array.dtype.kind not in "biuf" or array.shape not in ((), (count,)):
            raise InputError(
                f"env: each value that {name} returns must be one number per episode;"
                " a state and an action are tuples, so take them apart, as in action[0]"
            )
        row[:] = array
    return rows


class OnLanes:
    """Runs the functions compiled, in float32. They must have passed `InNumPy`, which checks sizes."""

    def __init__(self, env: CompiledEnv, constants: Any) -> None:
        self.env, self.constants, functions = env, constants, (env.reset, env.observe, env.step)
        self._run = _compile(*functions, env.state_size, env.actions.size, fingerprint((*functions, type(constants))))

    def reset(self, keys: Any) -> Floats:
        return self._call(_RESET, keys, np.empty((0, keys.shape[1])), -1, self.env.state_size)

    def observe(self, state: Floats) -> Floats:
        return self._call(_OBSERVE, 0, state, 0, self.env.observations.size)

    def step(self, state: Floats, action: Floats, keys: Any, time: int) -> Floats:
        return self._call(_STEP, keys, np.vstack([state, action]), 2 * time + 1, len(state) + 2)

    def _call(self, which: int, keys: Any, rows: Floats, counter: int, size: int) -> Floats:
        count = rows.shape[1]
        given, results = (np.zeros((height, round_up(count, WIDTH)), np.float32) for height in (2 + len(rows), size))
        given[:2, :count].view(np.uint32)[:], given[2:, :count] = keys, rows
        try:
            self._run(which, self.constants, counter, given, results)
        except Exception as error:  # Numba's errors have no common base
            raise not_compilable(error) from error
        return results[:, :count].astype(np.float64)


Stepper = InNumPy | OnLanes


@cache
def _compile(
    reset: Any, observe: Any, step: Any, state_size: int, action_size: int, mark: bytes
) -> Callable[..., None]:
    def run_one(which: int, constants: Any, counter: int, given: Singles, results: Singles) -> None:
        """`given` holds the keys' two rows, then any state, then any action."""
        stride = given.shape[1]
        for lane in range(0, stride, WIDTH):
            noise = noise_at(given, lane, counter)
            if which == _RESET:
                store_rows(results, lane, stride, reset(constants, noise))
                continue
            state = load_rows(given[2:], lane, stride, state_size)
            if which == _OBSERVE:
                store_rows(results, lane, stride, observe(state, constants))
                continue
            action = load_rows(given[2 + state_size :], lane, stride, action_size)
            following, reward, ended = step(state, action, constants, noise)
            store_rows(results, lane, stride, following)
            store_rows(results[state_size:], lane, stride, (reward, ended))

    return kernel(run_one, mark)


def _fails_in_numpy(name: str, error: Exception) -> InputError:
    """The error for a function that raises in NumPy, with its line and advice for the usual mistakes."""
    places = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    advice = next((advice for sign, advice in _ADVICE.items() if re.search(sign, str(error))), _GENERAL_ADVICE)
    return InputError(f"env: {name} fails{_where(reversed(places))} ({cause(error).partition('. ')[0]}); {advice}")


def not_compilable(error: Exception) -> InputError:
    """The error for a function that Numba refuses, with its line and Numba's innermost complaint."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    places = [(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', text)]
    found = re.findall(r">>> (.*)|(Untyped global name.*|Unknown attribute.*|Use of unsupported.*|Cannot .*)", text)
    call, other = found[-1] if found else ("", cause(error))
    complaint = f"{call} is not supported" if call else other.partition(" from '")[0].replace("Module(<", "")
    complaint = re.sub(r"Lanes\[16 x float32\]", "values", complaint)[:200]
    return InputError(f"env: cannot be compiled{_where(places)} ({complaint}); {_GENERAL_ADVICE}")


def _where(places: Iterable[tuple[str, int]]) -> str:
    """The words " at file:line" for the first place that is in the user's code, if any is."""
    for file, line in places:
        if not any(Path(file).absolute().resolve().is_relative_to(library.resolve()) for library in _LIBRARIES):
            code = linecache.getline(file, line).strip()
            return f" at {Path(file).name}:{line}" + f", `{code[:120]}`" * bool(code)
    return ""
