"""What a run knows of its environment."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.spaces import ActionSpace, Layout

DEFAULT_HORIZON = 10_000
"""The horizon of an environment that declares no time limit."""


@dataclass(frozen=True, eq=False)
class Task:
    """An environment's spaces and limits. Subclasses add the means to play it."""

    observations: Layout
    actions: ActionSpace
    horizon: int
    rewards: tuple[float, float] | None
    """The least and the greatest reward of a step, if they are known."""
    settings: tuple[Any, ...]
    """The environment's constants or arguments: one set for all agents, or one each."""
    row_type: type[np.number[Any]] = field(default=np.float64, kw_only=True)
    """What recorded observations are kept as. Pictures would fill the memory as float64."""

    @property
    def agents_differ(self) -> bool:
        return len(self.settings) > 1

    @property
    def has_states(self) -> bool:
        """Whether an observation is a single category, so that a table can hold any policy."""
        return self.observations.size == 1 and not self.observations.reals

    def settings_of(self, agent: int) -> Any:
        return self.settings[agent % len(self.settings)]

    def planned_steps(self, horizon: int) -> int:
        """How long to expect an episode to be, when estimating memory. The default horizon is only a last resort."""
        return horizon // 10 if horizon == DEFAULT_HORIZON else horizon

    @property
    def returns(self) -> tuple[float, float] | None:
        """The range of an episode's return, which has from 1 to `horizon` rewards."""
        if self.rewards is None:
            return None
        least, greatest = self.rewards
        return min(least, least * self.horizon), max(greatest, greatest * self.horizon)

    def flatten(self, observation: Any, batch: tuple[int, ...] = ()) -> Floats:
        """`Layout.flatten`, but it refuses what `row_type` cannot keep."""
        rows = self.observations.flatten(observation, batch)
        if self.row_type is np.uint8 and not (rows == rows.round().clip(0, 255)).all():
            raise ValueError(
                "observation holds other numbers than 0, 1 ... 255, but its space's dtype allows no others"
            )
        return rows

    def gives_masks(self) -> bool:
        """Whether it is known to put an `action_mask` in its `info`."""
        return False

    def close(self) -> None:
        """Release whatever the task holds open."""
