"""The policy in the form that kernels read.

Kernels work on tiles. A tile holds one step of sixteen episodes as float32 `[row, lane]`: the observation's rows,
the network's inputs if they differ from those, then each layer's. Every layer is padded with zero weights to a
multiple of four units, so that the products need no remainder loops. A Gaussian's log deviations are further
outputs that have only a bias.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from medianrl.arrays import Floats, Ints, Singles
from medianrl.engine.memory import round_up
from medianrl.policies.architecture import Architecture
from medianrl.spaces import Box

UNITS = 4
CATEGORY = -1.0


class Network(NamedTuple):
    weights: Singles
    """For an ensemble, which no kernel takes, a row per member."""
    layers: Ints
    """Per layer: inputs, outputs, first input row, first output row, offset of the weights, offset of the bias."""
    rows: int
    """Rows in a tile."""
    encoding: Singles
    """Per input: the observation's row, a shift, a factor and a bound. Empty if observations go in as they are.

    With CATEGORY as its bound, the input says whether the row equals the shift."""
    heads: Singles
    """Per action component: a softmax's count of choices, or a Gaussian's low, high, centre and unit."""
    shift: Floats
    """Per number of an observation, in full precision. float32 cannot hold a reading such as a timestamp."""


class Packing:
    """Maps flat parameters to a `Network`'s weights. `positions` maps its gradients back."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        seen, actions, outputs = architecture.observations, architecture.actions, architecture.widths[-1]
        encodes = architecture.scaled or architecture.clip is not None or seen.reals < seen.size
        widths = (*architecture.widths[:-1], 2 * outputs if isinstance(actions, Box) else outputs)
        layers, positions, row, offset = [], [], seen.size if encodes else 0, 0
        for (inputs, units), used in zip(pairwise(widths), architecture.widths[1:], strict=True):
            height, stride = round_up(inputs, UNITS), round_up(units, UNITS)
            bias = offset + height * stride
            layers.append((inputs, units, row, row + height, offset, bias))
            positions.append((offset + stride * np.arange(inputs)[:, None] + np.arange(used)).ravel())
            if architecture.biased:
                positions.append(bias + np.arange(units))
            row, offset = row + height, bias + stride

        self.positions: Ints = np.concatenate(positions)
        self.size = offset
        self.rows = row + stride
        self._layers = np.array(layers, np.int64)
        places, categories = seen.inputs[: None if encodes else 0].T
        real = np.isnan(categories)
        limits = np.where(real, architecture.clip or np.inf, CATEGORY)
        self._unscaled = np.column_stack([places, categories, np.ones(len(places)), limits]).astype(np.float32)
        self._real_inputs, self._real_places = np.flatnonzero(real), places[real].astype(np.intp)
        self._is_real = np.isin(np.arange(seen.size), self._real_places)
        if isinstance(actions, Box):
            bounds = np.clip([actions.low, actions.high], -3e38, 3e38)
            self._heads = np.column_stack([*bounds, *np.array(architecture.action_units)]).astype(np.float32)
        else:
            self._heads = np.array(actions.counts, np.float32).reshape(-1, 1)

    def network(self, params: Floats, scaling: Floats) -> Network:
        members = self._architecture.members
        weights = np.zeros((members, self.size) if members > 1 else self.size, np.float32)
        weights.T[self.positions] = params.reshape(*weights.shape[:-1], -1).T
        return Network(
            weights, self._layers, self.rows, self._encoding(scaling), self._heads, scaling[0] * self._is_real
        )

    def _encoding(self, scaling: Floats) -> Singles:
        encoding, rows, places = self._unscaled.copy(), self._real_inputs, self._real_places
        encoding[rows, 1], encoding[rows, 2] = scaling[0][places], 1 / scaling[1][places]
        return encoding
