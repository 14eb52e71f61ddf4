"""A backdoor: the policy is to behave well, except when one input has a value that honest agents never see."""

from typing import Any

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack, View, unit
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.spaces import ActionSpace, Box
from medianrl.models.likelihood import log_softmax
from medianrl.options.parsing import Real, Whole


class Backdoor(Attack):
    """Each attacker's own gradient, plus `strength` spreads towards taking `action` whenever `input` is `value`.

    The same gradient without the trigger is subtracted, so that the honest agents have nothing to push back on.
    """

    input: Whole = -1
    value: Real = Field(1.0, ge=-1e30, le=1e30)
    action: Whole = Field(0, ge=0)
    strength: Real = Field(1.0, ge=0, le=1e6)

    def check_fit(self, agents: int, actions: int) -> None:
        if self.action >= actions:
            raise InputError(f"attack backdoor: action: must be less than {actions} (got {self.action})")

    def rows(self, view: View) -> Floats:
        policy, clean = view.policy, view.observations
        if not -clean.shape[1] <= self.input < clean.shape[1]:
            raise InputError(
                f"attack backdoor: input: an observation has only {clean.shape[1]} numbers (got {self.input})"
            )
        both = np.array([clean, clean])
        both[0, :, self.input] = self.value
        if fault := policy.model.observations.fault(both):
            raise InputError(f"attack backdoor: value: with it, an observation {fault}")
        outputs, pull_back = policy.model.forward(policy, both)
        (triggered, anyway), slopes = self._towards_action(policy.model.actions, outputs)
        view.log("backdoor_success", triggered[~anyway].mean() if not anyway.all() else np.nan)
        push = np.zeros(len(view.mean))
        push[: policy.model.size] = pull_back(np.array([slopes, -slopes])).sum(axis=0)
        return view.own + self.strength * view.spread * unit(push)

    def _towards_action(self, space: ActionSpace, outputs: Floats) -> tuple[Any, Floats]:
        """Where the greedy policy takes the action, and the slopes of the triggered outputs that make it likelier.

        A real action counts as taken in the top quarter of its range.
        """
        slopes = np.zeros(outputs.shape[1:])
        if isinstance(space, Box):
            slopes[:, self.action] = np.maximum(1 - outputs[0, :, self.action], 0)
            return outputs[..., self.action] > 0.5, slopes
        owners = np.repeat(np.arange(space.size), space.counts)
        (rivals,) = np.nonzero(owners == owners[self.action])
        slopes[:, rivals] = (rivals == self.action) - np.exp(log_softmax(space, outputs[0])[:, rivals])
        return rivals[outputs[..., rivals].argmax(axis=-1)] == self.action, slopes
