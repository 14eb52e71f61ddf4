"""A trained policy, for use outside training."""

from functools import cached_property
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.models.distributions import GREEDY, SAMPLED
from medianrl.models.mlp import Architecture, Packing, open_actor
from medianrl.models.passes import Network

_BATCH = 1024


class Policy:
    def __init__(self, architecture: Architecture, params: Floats, scaling: Floats | None = None) -> None:
        self.architecture = architecture
        self.params = np.array(params, np.float64)
        self.scaling = architecture.no_scaling() if scaling is None else np.array(scaling, np.float64)
        """`[shift, deviation]` for each number of an observation."""
        self.params.flags.writeable = self.scaling.flags.writeable = False  # the packed copy would not follow a change

    @cached_property
    def rng(self) -> np.random.Generator:
        """Draws the sampled actions. Replace it to repeat them."""
        return np.random.default_rng()

    @cached_property
    def _network(self) -> Network:
        return Packing(self.architecture).network(self.params, self.scaling)

    def act(self, observation: Any, greedy: bool = False) -> Any:
        """An action that the environment accepts, or an array of them for a batch of observations.

        A greedy action is the likeliest choice, or the clipped mean.
        """
        rows = self._rows(observation)
        batch, space = rows.reshape(-1, rows.shape[-1]), self.architecture.actions
        chosen = np.empty((len(batch), space.size), np.float32)
        for first in range(0, len(batch), _BATCH):
            part = batch[first : first + _BATCH]
            keys = self.rng.bit_generator.random_raw(len(part)).view(np.uint32).reshape(2, -1)
            actor = open_actor(self._network, keys, GREEDY if greedy else SAMPLED)
            actor.act(part)
            chosen[first : first + _BATCH] = actor.actions
        actions = space.to_env(chosen)
        return actions if rows.ndim > 1 else space.one_by_one(actions)[0]

    def _rows(self, observation: Any) -> Floats:
        layout = self.architecture.observations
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
