"""The shape of a policy, and where each of its tensors lies in the flat parameter vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.core.spaces import ActionSpace, Box, Layout
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import lane_buffer, round_up
from medianrl.models.distributions import act_on_rows
from medianrl.models.passes import CATEGORY, UNITS, Network


@dataclass(frozen=True)
class Architecture:
    observations: Layout
    hidden: tuple[int, ...]
    actions: ActionSpace
    biased: bool = True
    """False for a table of logits."""
    scaled: bool = False
    """Whether real observations are shifted and scaled."""
    clip: float | None = None
    """The bound on real observations, after any scaling."""
    action_units: tuple[Sequence[float], Sequence[float]] | None = None
    """A Gaussian's centres and units: the environment gets `centre + unit * draw`, clipped. By default the box's."""
    members: int = 1
    """In an ensemble, this many such policies vote. Their parameters follow one another."""

    def __post_init__(self) -> None:
        if isinstance(self.actions, Box):
            centres, units = np.broadcast_to(self.action_units or self.actions.units(), (2, self.actions.size))
            object.__setattr__(self, "action_units", (tuple(centres.tolist()), tuple(units.tolist())))

    @cached_property
    def member(self) -> Self:
        return replace(self, members=1)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """From the inputs to the logits of the softmaxes, or the means of a Gaussian."""
        outputs = self.actions.size if isinstance(self.actions, Box) else sum(self.actions.counts)
        return (self.observations.width, *self.hidden, outputs)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors in the flat vector's order. A layer computes `x @ weight + bias`."""
        if self.members > 1:
            own = self.member.shapes.items()
            return {f"member{index}.{name}": shape for index in range(self.members) for name, shape in own}
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths)):
            shapes[f"layer{layer}.weight"] = (inputs, outputs)
            if self.biased:
                shapes[f"layer{layer}.bias"] = (outputs,)
        if isinstance(self.actions, Box):
            shapes["log_std"] = (self.actions.size,)
        return shapes

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def output_bias(self) -> range:
        """Where the last layer's bias lies; for a table, the first state's logits."""
        outputs = self.widths[-1]
        end = self.member.size - outputs * isinstance(self.actions, Box) if self.biased else outputs
        return range(end - outputs, end)

    def tensors(self, params: Floats) -> dict[str, Floats]:
        """Views of `params`, by name."""
        pieces = np.split(params, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def initial_params(self, rng: np.random.Generator) -> Floats:
        """Random hidden layers under a zero last layer: the first policy is uniform, or standard normal."""
        params = np.zeros(self.size)
        tensors = self.tensors(params)
        for layer in range(len(self.hidden)):
            weight = tensors[f"layer{layer}.weight"]
            active = len(weight) if layer else self.observations.size  # a category sets just one of its inputs
            weight[:] = rng.normal(0, active**-0.5, weight.shape)
        return params

    def no_scaling(self) -> Floats:
        """A scaling is `[shift, deviation]`, with a column for each number of an observation."""
        return np.repeat([[0.0], [1.0]], self.observations.size, axis=1)

    def awaits_scaling(self, scaling: Floats) -> bool:
        """Whether the inputs are still raw and unclipped, as at a warm start. A gradient's size is then arbitrary."""
        return self.scaled and self.clip is None and np.array_equal(scaling, self.no_scaling())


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


def open_actor(network: Network, keys: NDArray[Any], mode: int) -> Any:
    from medianrl.models.ensemble import Committee

    return (Actor if network.weights.ndim == 1 else Committee)(network, keys, mode)
