"""Running the policy from Python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.median import solve_median
from medianrl.arrays import Floats, Singles
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import lane_buffer, round_up
from medianrl.policies.distributions import act_on_rows
from medianrl.policies.network import Network

# An odd offset between the keys of an ensemble's members, so that they draw independently.
_APART = 0x632BE5AB


class Actor:
    """Acts on a row of observations for each column of uint32 `keys[2, lane]`, and leaves its work on `tape`."""

    def __init__(self, network: Network, keys: NDArray[Any], mode: int) -> None:
        self._network, self._mode, count = network, mode, keys.shape[1]
        lanes = round_up(count, WIDTH)
        self._keys = np.zeros((2, lanes), np.float32)
        self._keys.view(np.uint32)[:, :count] = keys
        self.tape = lane_buffer((lanes + WIDTH) * network.rows)
        self._by_lane = np.empty((len(network.heads), lanes), np.float32)
        self.actions: Singles = self._by_lane.T[:count]
        """A row per observation, overwritten by each `act`."""

    def act(self, rows: Floats, counter: int = 0) -> bool:
        """Returns whether the rows are finite."""
        return act_on_rows(self._network, rows, self._keys, counter, self._mode, self.tape, self._by_lane)

    def outputs(self) -> Floats:
        """After a greedy `act`: each row's logits, or its means and then its log deviations."""
        (_, count, _, first), rows = self._network.layers[-1, :4], self._network.rows
        tiles = self.tape[: self._keys.shape[1] * rows].reshape(-1, rows, WIDTH)[:, first : first + count]
        return tiles.transpose(0, 2, 1).reshape(-1, count)[: len(self.actions)].astype(np.float64)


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


def open_actor(network: Network, keys: NDArray[Any], mode: int) -> Actor | Committee:
    return (Actor if network.weights.ndim == 1 else Committee)(network, keys, mode)
