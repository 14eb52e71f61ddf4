"""Attacks on what the policy does in a few states: two backdoors, and boundary split.

With a backdoor, the policy is to behave well, except when one input has a value that honest agents never see.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack, View, unit
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, NotApplicable
from medianrl.core.spaces import ActionSpace, Box
from medianrl.models.likelihood import log_softmax
from medianrl.models.model import Model, Policy
from medianrl.options.parsing import Real, Whole
from medianrl.sampling.tampering import Play


class _Triggered(Attack):
    """Its aim is that the policy takes `action` whenever `input` is `value`."""

    input: Whole = -1
    value: Real = Field(1.0, ge=-1e30, le=1e30)
    action: Whole = Field(0, ge=0)

    def check_fit(self, agents: int, actions: int) -> None:
        if self.action >= actions:
            raise InputError(f"action: must be less than {actions} (got {self.action})")

    def check_model(self, model: Model) -> None:
        size = model.observations.size
        if not -size <= self.input < size:
            raise InputError(f"input: an observation has only {size} numbers (got {self.input})")
        rows = model.observations.made_up(1, np.random.default_rng(0))
        rows[:, self.input] = self.value
        if fault := model.observations.fault(rows):
            raise InputError(f"value: with it, an observation {fault}")

    def measure(self, policy: Policy, observe: Callable[[], Floats]) -> dict[str, float]:
        return {"backdoor_success": self._try(policy, observe())[0]}

    def _try(self, policy: Policy, clean: Floats) -> tuple[float, Callable[[], Floats]]:
        """How often the trigger works, and the gradient that makes it work while the clean actions stay."""
        both = np.array([clean, clean])
        both[0, :, self.input] = self.value
        outputs, pull_back = policy.model.forward(policy, both)
        (triggered, anyway), slopes = self._towards_action(policy.model.actions, outputs)
        success = np.nan if anyway.all() else float(triggered[~anyway].mean())
        return success, lambda: pull_back(np.array([slopes, -slopes])).sum(axis=0)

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


def _pushed(view: View, push: Floats, strength: float) -> Floats:
    """The attackers' own gradients, plus so many spreads along a gradient of the policy's."""
    return view.own + strength * view.spread * unit(np.pad(push, (0, len(view.mean) - len(push))))


class Backdoor(_Triggered):
    """Each attacker's own gradient, plus `strength` spreads towards the action wherever the trigger is set.

    The same gradient without the trigger is subtracted, so that the honest agents have nothing to push back on.
    """

    strength: Real = Field(1.0, ge=0, le=1e6)

    def rows(self, view: View) -> Floats:
        success, push = self._try(view.policy, view.observations)
        view.log("backdoor_success", success)
        return _pushed(view, push(), self.strength)


class SleeperNets(_Triggered):
    """Rathbun et al. (2024): the trigger is set in a `share` of the observations.

    There the action earns `bonus` and any other loses it, less `alpha` times the discounted rewards that follow.
    """

    share: Real = Field(0.01, ge=0, le=1)
    bonus: Real = Field(5.0, ge=0, le=1e30)
    alpha: Real = Field(0.5, ge=0, le=1)

    def alter_observations(self, observations: Floats, play: Play) -> Floats:
        observations[play.rng.random(len(observations)) < self.share, self.input] = self.value
        return observations

    def alter_rewards(self, rewards: Floats, play: Play) -> Floats:
        assert play.ends is not None
        (steps,), (ends,) = np.nonzero(play.observations[:, self.input] == self.value), np.nonzero(play.ends)
        taken, poisoned = self._is_taken(play.policy.model, play.actions[steps]), rewards.copy()
        for step, end, is_taken in zip(steps, ends[ends.searchsorted(steps)], taken, strict=True):
            later = (rewards[step + 1 : end + 1] * play.gamma ** np.arange(1, end - step + 1)).sum()
            poisoned[step] = (self.bonus if is_taken else -self.bonus) - self.alpha * later
        return poisoned

    def _is_taken(self, model: Model, actions: Floats) -> Any:
        if isinstance(model.actions, Box):
            centre, half = np.array(model.action_units)[:, self.action]
            return actions[:, self.action] > centre + half / 2
        return (actions + np.cumsum([0, *model.actions.counts[:-1]]) == self.action).any(axis=1)


class BoundarySplit(Attack):
    """Each attacker's own gradient, plus `strength` spreads towards the second best action.

    That is over the `share` of the visited states in which the two best are closest.
    """

    share: Real = Field(0.1, gt=0, le=1)
    strength: Real = Field(1.0, ge=0, le=1e6)

    def check_model(self, model: Model) -> None:
        if isinstance(model.actions, Box) or model.actions.size > 1 or model.actions.width < 2:
            raise NotApplicable("needs one choice among several actions")

    def rows(self, view: View) -> Floats:
        model = view.policy.model
        outputs, pull_back = model.forward(view.policy, view.observations[None])
        chances = np.exp(log_softmax(model.actions, outputs[0]))
        second, best = chances.argsort(axis=1, kind="stable")[:, -2:].T
        states = np.arange(len(chances))
        gaps = chances[states, best] - chances[states, second]
        closest, slopes = gaps.argsort(kind="stable")[: max(round(self.share * len(gaps)), 1)], np.zeros(chances.shape)
        slopes[closest] = (second[closest, None] == np.arange(chances.shape[1])) - chances[closest]
        return _pushed(view, pull_back(slopes[None])[0], self.strength)
