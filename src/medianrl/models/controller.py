"""A user's function from an observation to an action, as a model that samplers can play."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Singles
from medianrl.core.errors import InputError, cause
from medianrl.core.spaces import ActionSpace, Layout
from medianrl.models.model import Model, Policy


def takes_mask(function: Callable[..., Any]) -> bool:
    try:
        return "mask" in inspect.signature(function).parameters
    except ValueError:  # it is written in C
        return False


@dataclass(frozen=True)
class Controller(Model):
    """It may keep state, so it plays one episode at a time. Its `reset`, if it has one, is called before each."""

    function: Callable[..., Any]
    observations: Layout
    actions: ActionSpace
    row_type: type[np.number[Any]]
    masked: bool | None
    scaled, clip, action_units, hidden = False, None, None, ()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def describe(self) -> dict[str, Any]:
        raise InputError("a controller is code, which cannot be stored; clone it")

    @cached_property
    def _takes_mask(self) -> bool:
        return takes_mask(self.function)

    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> _Actor:
        assert keys.shape[1] == 1
        getattr(self.function, "reset", lambda: None)()
        return _Actor(self)

    def decide(self, row: Floats, mask: Flags | None) -> Singles:
        layout, leaves = self.observations, []
        for part, place in zip(layout.parts, layout.places, strict=True):
            leaf = row[place].reshape(part.shape).astype(np.int64 if part.counts else self.row_type)
            leaves.append(leaf if part.shape else leaf.item())
        try:
            action = self.function(layout.nest(leaves), **{"mask": mask} if self._takes_mask else {})
            chosen = self.actions.from_env(action)
        except Exception as error:
            raise InputError(f"the controller fails: {cause(error)}") from error
        if mask is not None and not self.actions.allows(mask, chosen):  # type: ignore[union-attr]
            raise InputError(f"the controller chose {action}, which action_mask forbids; it can take a parameter mask")
        return chosen


class _Actor:
    def __init__(self, model: Controller) -> None:
        self._model, self.memory = model, np.zeros((1, 0), np.float32)
        self.actions = self.drawn = np.zeros((1, model.actions.size), np.float32)

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        if self._model.observations.fault(rows):
            return False
        self.actions[0] = self._model.decide(rows[0], None if masks is None else masks[0].copy())
        return True
