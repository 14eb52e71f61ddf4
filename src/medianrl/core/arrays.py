"""Array types, and `State`: named arrays that last from round to round."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
State = dict[str, NDArray[Any]]
"""All that a piece carries from round to round. Arrays only, so that it can be stored without pickle."""


def join_states(states: Mapping[Any, State]) -> State:
    """Merge several owners' states into one, with each name prefixed by its owner."""
    return {f"{owner}/{name}": array for owner, state in states.items() for name, array in state.items()}


def state_of(joined: State, owner: object) -> State:
    """One owner's part of the result of `join_states`."""
    prefix = f"{owner}/"
    return {name[len(prefix) :]: array for name, array in joined.items() if name.startswith(prefix)}


def rows_of(state: State, chosen: Any) -> State:
    """Some rows of a state whose arrays have a row for each agent."""
    return {name: rows[chosen] for name, rows in state.items()}


def with_rows(state: State, chosen: Any, own: State, agents: int) -> State:
    """`state` with `own` in the rows `chosen`. Where the others have no such array yet, they get zeros."""
    whole = dict(state)
    for name, rows in own.items():
        fits = name in state and state[name].shape[1:] == rows.shape[1:]
        whole[name] = state[name].copy() if fits else np.zeros((agents, *rows.shape[1:]), rows.dtype)
        whole[name][chosen] = rows
    return whole


def without_owner(joined: State, owner: object) -> State:
    """What `state_of` leaves."""
    return {name: array for name, array in joined.items() if not name.startswith(f"{owner}/")}
