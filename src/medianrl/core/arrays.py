"""Names for the array types that cross module boundaries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
State = dict[str, NDArray[Any]]
"""All that a piece carries from round to round. Arrays only, so that it can be stored without pickle."""


def join_states(states: Mapping[Any, State]) -> State:
    """One state that holds several owners'."""
    return {f"{owner}/{name}": array for owner, state in states.items() for name, array in state.items()}


def state_of(joined: State, owner: object) -> State:
    return {name.partition("/")[2]: array for name, array in joined.items() if name.startswith(f"{owner}/")}
