"""What every model offers, the experience that it learns from, and a policy: a model with its parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.core.errors import InputError
from medianrl.core.spaces import ActionSpace, Layout

# How to act. RANDOM ignores the policy, but scores the action as if the policy had chosen it.
SAMPLED, GREEDY, RANDOM = range(3)
_ROWS_AT_ONCE = 1024


class Actor(Protocol):
    """Chooses the actions of some episodes that are played side by side."""

    actions: Singles
    """A row per episode, overwritten by each `act`."""
    drawn: Singles
    """The same, but a Gaussian's as they were drawn: in the network's units, and not clipped."""

    def act(self, rows: Floats, counter: int = 0) -> bool:
        """Act on a row of observations per episode, with the noise of that `counter`. False if one is not finite."""


class Trace(Protocol):
    """A policy's forward pass over a batch, kept so that it can be differentiated."""

    def gradients(self, weights: Floats) -> Floats:
        """Per group, the gradient of the actions' log-probabilities, summed with `weights[step, episode]`."""

    def inputs(self) -> Singles:
        """The observations after scaling and encoding, as [step, episode, input]."""


class Forward(NamedTuple):
    """A model's outputs for some observations of each agent, and the way back from them."""

    outputs: Floats
    """[agent, observation, output]: the logits, or the means and then the log deviations."""
    pull_back: Callable[[Floats], Floats]
    """From the derivatives of a sum by the outputs, to each agent's gradient. It can be called once."""


class Batch(NamedTuple):
    """Whole episodes of one or more groups. Past an episode's length, its entries mean nothing."""

    groups: Ints
    """Rows of (agent, first episode, count), in the order of the episodes."""
    lengths: Ints
    returns: Floats
    rewards: NDArray[Any] | None = None
    """[step, episode]"""
    observations: Floats | None = None
    """[step, episode, number], with the one after each episode's last step."""
    actions: Singles | None = None
    """[step, episode, component]"""
    terminated: NDArray[np.bool_] | None = None
    """Per episode: whether it ended by itself, as opposed to being truncated."""
    keys: NDArray[np.uint32] | None = None
    """[2, episode]: what each episode's noise was drawn from."""
    tape: Any = None
    """The compiled rollout's `Trace`. It takes the place of the four fields above."""
    failure: str | None = None
    """What went wrong, in a batch of one group. Only `lengths` is meaningful then."""


class Model(ABC):
    """A map from observations to a distribution of actions, with its parameters in one flat vector."""

    observations: Layout
    actions: ActionSpace
    scaled: bool
    """Whether real observations are shifted and scaled."""
    clip: float | None
    """The bound on real observations, after any scaling."""

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors, in the order of the flat vector."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The `architecture` of its files."""

    @abstractmethod
    def actor(self, policy: "Policy", keys: NDArray[np.uint32], mode: int) -> Actor:
        """For as many episodes as `keys[2, episode]` has columns."""

    def trace(self, policy: "Policy", batch: Batch, mode: int) -> Trace:
        """The forward pass over a batch that `policy` played. A model that is only evaluated needs none."""
        raise NotImplementedError

    def forward(self, policy: "Policy", rows: Floats) -> Forward:
        """The forward pass over observations `rows[agent, observation]`. A model that is only evaluated needs none."""
        raise NotImplementedError

    def pack(self, params: Floats, scaling: Floats) -> Any:
        """Whatever form of the parameters the model computes with. A policy keeps it."""
        return params

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensors(self, params: Floats) -> dict[str, Floats]:
        """Views of `params`, by name."""
        pieces = np.split(params, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def no_scaling(self) -> Floats:
        """A scaling is `[shift, deviation]`, with a column for each number of an observation."""
        return np.repeat([[0.0], [1.0]], self.observations.size, axis=1)

    def awaits_scaling(self, scaling: Floats) -> bool:
        """Whether the inputs are still raw and unclipped, as at a warm start. A gradient's size is then arbitrary."""
        return self.scaled and self.clip is None and np.array_equal(scaling, self.no_scaling())


class Policy:
    """A model with its parameters and its observation scaling."""

    def __init__(self, model: Model, params: Floats, scaling: Floats | None = None) -> None:
        self.model = model
        self.params = np.array(params, np.float64)
        self.scaling = model.no_scaling() if scaling is None else np.array(scaling, np.float64)
        self.params.flags.writeable = self.scaling.flags.writeable = False  # the packed copy would not follow a change

    @cached_property
    def rng(self) -> np.random.Generator:
        """Draws the sampled actions. Replace it to repeat them."""
        return np.random.default_rng()

    @cached_property
    def packed(self) -> Any:
        return self.model.pack(self.params, self.scaling)

    def act(self, observation: Any, greedy: bool = False) -> Any:
        """An action that the environment accepts, or an array of them for a batch of observations.

        A greedy action is the likeliest choice, or the clipped mean.
        """
        rows = self._rows(observation)
        batch, space = rows.reshape(-1, rows.shape[-1]), self.model.actions
        chosen = np.empty((len(batch), space.size), np.float32)
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            part = batch[first : first + _ROWS_AT_ONCE]
            keys = self.rng.bit_generator.random_raw(len(part)).view(np.uint32).reshape(2, -1)
            actor = self.model.actor(self, keys, GREEDY if greedy else SAMPLED)
            actor.act(part)
            chosen[first : first + _ROWS_AT_ONCE] = actor.actions
        actions = space.to_env(chosen)
        return actions if rows.ndim > 1 else space.one_by_one(actions)[0]

    def _rows(self, observation: Any) -> Floats:
        layout = self.model.observations
        try:
            first = layout.parts[0]
            shape = np.shape(first.within(observation))
            batch = shape[:1] if len(shape) > len(first.shape) else ()
            rows = np.ascontiguousarray(layout.flatten(observation, batch))
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"observation: does not fit the policy's space ({type(error).__name__}: {error})"
            ) from None
        if fault := layout.fault(rows):
            raise InputError(f"observation: {fault}")
        return rows
