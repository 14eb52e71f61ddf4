"""Attacks on experience as it is played. The attackers then learn from it as honest agents would."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from medianrl.attacks.attack import Attack
from medianrl.core.arrays import Floats
from medianrl.core.spaces import Box
from medianrl.options.parsing import Real
from medianrl.sampling.tampering import Play


class RandomAction(Attack):
    """Random actions, which count as the policy's own."""

    takes_random_actions: ClassVar[bool] = True


class ActionFlip(Attack):
    """In a `share` of the steps, the environment gets the opposite of the action that the policy chose."""

    share: Real = Field(1.0, ge=0, le=1)

    def alter_actions(self, actions: Floats, play: Play) -> Floats:
        model = play.policy.model
        if isinstance(model.actions, Box):
            flipped = 2 * np.array(model.action_units)[0] - actions
        else:
            flipped = np.subtract(model.actions.counts, 1) - actions
        return np.where(play.rng.random((len(actions), 1)) < self.share, flipped, actions)


class ObservationNoise(Attack):
    """Normal noise on each real number, of `scale` times the deviation that the policy scales it by."""

    scale: Real = Field(1.0, ge=0, le=1e6)

    def alter_observations(self, observations: Floats, play: Play) -> Floats:
        deviations = self.scale * play.policy.scaling[1] * play.policy.model.observations.is_real
        return np.asarray(observations + deviations * play.rng.standard_normal(observations.shape))


class RewardFlip(Attack):
    """In a `share` of the steps, the reward r becomes -r."""

    share: Real = Field(1.0, ge=0, le=1)

    def alter_rewards(self, rewards: Floats, play: Play) -> Floats:
        return -rewards if self.share == 1 else np.where(play.rng.random(len(rewards)) < self.share, -rewards, rewards)


class RewardNoise(Attack):
    """Normal noise on each reward, of `scale` times their root mean square."""

    scale: Real = Field(10.0, ge=0, le=1e6)

    def alter_rewards(self, rewards: Floats, play: Play) -> Floats:
        size = self.scale * np.sqrt(np.square(rewards).mean())
        return np.asarray(rewards + size * play.rng.standard_normal(len(rewards)))
