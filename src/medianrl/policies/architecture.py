"""The shape of a policy, and where each of its tensors lies in the flat parameter vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from medianrl.arrays import Floats
from medianrl.observations import Layout
from medianrl.spaces import ActionSpace, Box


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
