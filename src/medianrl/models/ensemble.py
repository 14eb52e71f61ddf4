"""An ensemble: several policies that vote on each action."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.median import solve_median
from medianrl.core.arrays import Floats, Singles
from medianrl.models.mlp import Actor
from medianrl.models.passes import Network

# An odd offset between the keys of an ensemble's members, so that they draw independently.
_APART = 0x632BE5AB


class Committee:
    """An ensemble's actor: the members' most common choice, the first member's in a tie, or their geometric median."""

    def __init__(self, network: Network, keys: NDArray[Any], mode: int) -> None:
        self._choosing = network.heads.shape[1] == 1
        self._members = [
            Actor(network._replace(weights=weights), keys + np.uint32(_APART * index % 2**32), mode)
            for index, weights in enumerate(network.weights)
        ]
        self.actions: Singles = np.zeros_like(self._members[0].actions)

    def act(self, rows: Floats, counter: int = 0) -> bool:
        if not all(member.act(rows, counter) for member in self._members):
            return False
        votes = np.stack([member.actions for member in self._members], axis=1)
        if self._choosing:
            support = (votes[:, None] == votes[:, :, None]).all(axis=3).sum(axis=2)
            self.actions[:] = votes[np.arange(len(votes)), support.argmax(axis=1)]
        else:
            self.actions[:] = [solve_median(own).point for own in votes]
        return True
