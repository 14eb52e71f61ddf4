"""An ensemble: several policies of one shape, which vote on each action."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.median import solve_median
from medianrl.core.arrays import Flags, Floats
from medianrl.core.errors import InputError
from medianrl.core.spaces import Box
from medianrl.models.mlp import MLP
from medianrl.models.model import Model, Policy
from medianrl.models.module import Module

# An odd offset between the members' keys, so that they draw independently.
_APART = 0x632BE5AB


@dataclass(frozen=True)
class Ensemble(Model):
    """The members' parameters follow one another. They share one observation scaling."""

    member: MLP
    members: int

    def __post_init__(self) -> None:
        for name in ("observations", "actions", "scaled", "clip", "masked", "action_units", "hidden"):
            object.__setattr__(self, name, getattr(self.member, name))

    @staticmethod
    def of(member: Model, members: int) -> Model:
        """One member is no ensemble."""
        assert isinstance(member, MLP)
        return Ensemble(member, members) if members > 1 else member

    def describe(self) -> dict[str, Any]:
        return self.member.describe() | {"members": self.members}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        own = self.member.shapes.items()
        return {f"member{index}.{name}": shape for index in range(self.members) for name, shape in own}

    def pack(self, params: Floats, scaling: Floats) -> list[Policy]:
        return [Policy(self.member, own, scaling) for own in params.reshape(self.members, -1)]

    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> _Vote:
        return _Vote(self.member, policy.packed, keys, mode)


def single_network(policy: Policy, owner: str) -> MLP | Module:
    """The policy's model, for an `owner` that can use no other kind."""
    if not isinstance(policy.model, MLP | Module):
        raise InputError(f"{owner}: takes a single network, not this {type(policy.model).__name__.lower()}")
    return policy.model


class _Vote:
    """Takes the members' most common choice, the first member's in a tie, or the geometric median of real actions."""

    def __init__(self, model: MLP, policies: list[Policy], keys: NDArray[np.uint32], mode: int) -> None:
        self._choosing = not isinstance(model.actions, Box)
        self._members = [
            model.actor(policy, keys + np.uint32(_APART * index % 2**32), mode) for index, policy in enumerate(policies)
        ]
        self.actions = self.drawn = np.zeros_like(self._members[0].actions)
        self.memory = self._members[0].memory

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        if not all(member.act(rows, counter, masks) for member in self._members):
            return False
        votes = np.stack([member.actions for member in self._members], axis=1)
        if self._choosing:
            support = (votes[:, None] == votes[:, :, None]).all(axis=3).sum(axis=2)
            self.actions[:] = votes[np.arange(len(votes)), support.argmax(axis=1)]
        else:
            self.actions[:] = [solve_median(own).point for own in votes]
        return True
