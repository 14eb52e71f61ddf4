"""Tabular Markov decision processes: their exact returns by dynamic programming, and their JSON files."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, refuse_unknown
from medianrl.core.files import read_text
from medianrl.options.parsing import Checked
from medianrl.options.schema import Discount, Horizon

MOST_TRANSITIONS = 2**24  # float32 lanes can index no more
_ROW_TOLERANCE = 1e-6
_LARGEST_REWARD = 1e15
_ARRAYS, _OPTIONAL = ("start", "transitions", "rewards"), ("gamma", "horizon")


class _Timing(Checked):
    gamma: Discount = 0.99
    horizon: Horizon = 100


@dataclass(frozen=True, eq=False, init=False, repr=False)
class TabularMDP:
    """`start[s]`, `transitions[s][a][s']` and `rewards[s][a]`. Every episode lasts `horizon` steps.

    Its policy is a softmax over each row of `params.reshape(states, actions)`.
    """

    start: Floats
    transitions: Floats
    rewards: Floats
    gamma: float
    horizon: int

    def __init__(
        self,
        start: ArrayLike,
        transitions: ArrayLike,
        rewards: ArrayLike,
        gamma: float | None = None,
        horizon: int | None = None,
    ) -> None:
        states = _length("start", start)
        _length("transitions", transitions)
        actions = _length("transitions[0]", transitions[0])  # type: ignore[index]
        if states * states * actions > MOST_TRANSITIONS:
            raise InputError(f"transitions: states x actions x states must be at most {MOST_TRANSITIONS:,}")
        arrays = {
            "start": _probabilities("start", start, (states,)),
            "transitions": _probabilities("transitions", transitions, (states, actions, states)),
            "rewards": _numbers("rewards", rewards, (states, actions)),
        }
        _refuse("rewards", arrays["rewards"], abs(arrays["rewards"]) > _LARGEST_REWARD, "is {}, beyond 1e15")
        for array in arrays.values():
            array.flags.writeable = False
        vars(self).update(arrays | dict(_Timing.check({"gamma": gamma, "horizon": horizon})))

    def __repr__(self) -> str:
        return "TabularMDP({} states, {} actions)".format(*self.rewards.shape)

    def exact_return(self, params: ArrayLike) -> float:
        """The expected discounted return of the softmax policy."""
        policy = self._policy(params)
        moves, rewards = np.einsum("sa,san->sn", policy, self.transitions), (policy * self.rewards).sum(axis=1)
        values = rewards
        for _ in range(self.horizon - 1):
            values = rewards + self.gamma * (moves @ values)
        return float(self.start @ values)

    def exact_gradient(self, params: ArrayLike) -> Floats:
        """The gradient of `exact_return`, flat like `params`."""
        policy = self._policy(params)
        moves = np.einsum("sa,san->sn", policy, self.transitions)
        visits = [self.start]  # discounted, per step
        for _ in range(self.horizon - 1):
            visits.append(self.gamma * (visits[-1] @ moves))
        values, gradient = np.zeros(len(policy)), np.zeros(policy.shape)
        for visited in reversed(visits):
            action_values = self._action_values(values)
            values = (policy * action_values).sum(axis=1)
            gradient += visited[:, None] * policy * (action_values - values[:, None])
        return gradient.ravel()

    def optimal_return(self) -> float:
        """The greatest expected discounted return of any policy, even one that knows the step's number."""
        values = np.zeros(len(self.start))
        for _ in range(self.horizon):
            values = self._action_values(values).max(axis=1)
        return float(self.start @ values)

    def _action_values(self, following: Floats) -> Floats:
        return self.rewards + self.gamma * (self.transitions @ following)

    def _policy(self, params: ArrayLike) -> Floats:
        try:
            logits = np.asarray_chkfinite(params, np.float64).reshape(self.rewards.shape)
        except TypeError, ValueError:
            raise InputError(f"params: must be {self.rewards.size} finite numbers") from None
        odds: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds


def _length(name: str, given: Any) -> int:
    if not isinstance(given, list | tuple | np.ndarray) or getattr(given, "ndim", 1) == 0 or not len(given):
        raise InputError(f"{name} must be a list with at least one entry")
    return len(given)


def _numbers(name: str, given: Any, shape: tuple[int, ...]) -> Floats:
    _check_nesting(name, given, shape)
    try:
        array = np.array(given, np.float64)
    except OverflowError:
        raise InputError(f"{name} holds a number that is too large") from None
    _refuse(name, array, ~np.isfinite(array), "is {}, not a finite number")
    return array


def _check_nesting(name: str, given: Any, shape: tuple[int, ...]) -> None:
    if isinstance(given, np.ndarray) and given.shape == shape and given.dtype.kind in "iuf":
        return
    if _length(name, given) != shape[0]:
        raise InputError(f"{name} has {len(given)} entries, not {shape[0]}")
    if len(shape) == 1 and set(map(type, given)) <= {int, float}:
        return
    for index, entry in enumerate(given):
        if len(shape) > 1:
            _check_nesting(f"{name}[{index}]", entry, shape[1:])
        elif isinstance(entry, bool) or not isinstance(entry, int | float | np.integer | np.floating):
            raise InputError(f"{name}[{index}] is {entry!r:.40}, not a number")


def _probabilities(name: str, given: Any, shape: tuple[int, ...]) -> Floats:
    array = _numbers(name, given, shape)
    _refuse(name, array, (array < 0) | (array > 1 + _ROW_TOLERANCE), "is {}, not a probability")
    sums = array.sum(axis=-1)
    _refuse(name, sums, abs(sums - 1) > 1.001 * _ROW_TOLERANCE, "sums to {:.9g}, not 1")
    # Rows that sum to 1 within rounding stay as they are, so that storing and reading an MDP changes no bit.
    array /= np.where(abs(sums - 1) > 1e-12, sums, 1)[..., None]
    return array


def _refuse(name: str, array: Floats, faulty: Any, complaint: str) -> None:
    """Raise InputError for the first entry that is `faulty`, if any is. `complaint` is formatted with its value."""
    if faulty.any():
        place = np.unravel_index(faulty.argmax(), array.shape)
        raise InputError(f"{name}{''.join(f'[{index}]' for index in place)} {complaint.format(array[place])}")


def read_mdp(path: Path) -> TabularMDP:
    text = read_text(path, 32 * MOST_TRANSITIONS)
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(fields, dict):
            raise InputError(f"must hold an object with {', '.join(_ARRAYS)}")
        refuse_unknown("key", fields, _ARRAYS + _OPTIONAL)
        if missing := [key for key in _ARRAYS if key not in fields]:
            raise InputError(f"{missing[0]} is missing")
        return TabularMDP(**fields)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise InputError(f"{key!r} is given {count} times")
    return dict(pairs)


def encode_mdp(mdp: TabularMDP) -> bytes:
    fields = {key: getattr(mdp, key).tolist() for key in _ARRAYS} | {key: getattr(mdp, key) for key in _OPTIONAL}
    return json.dumps(fields).encode()
