"""Attacks on experience as it is played, and boundary split."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from aiming import Aim
from numpy.testing import assert_allclose, assert_array_equal

import medianrl
from medianrl.attacks.backdoor import BoundarySplit, SleeperNets
from medianrl.core.spaces import Discrete

ATTACKS = ["action-flip(share=0.5)", "observation-noise", "reward-flip", "reward-noise", "sleepernets(share=0.2)"]
RECIPES = [{"episodes": 3}, {"algorithm": "ppo", "segment": 12, "epochs": 1, "hidden": (4,)}]
ENVS = ["Pendulum-v1", "gymnasium:Pendulum-v1"]
TINY = {"agents": 4, "byzantine": 2, "rounds": 3, "horizon": 6, "workers": 1}


class Counted(gymnasium.Wrapper):
    def __init__(self, env, actions):
        super().__init__(env)
        self.actions = actions

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("attack", ATTACKS)
def test_no_extra_step_is_played(attack, recipe):
    def played(attack):
        actions = []
        run = medianrl.train(
            env=lambda: Counted(gymnasium.make("Pendulum-v1"), actions), attack=attack, **TINY | recipe
        )
        return len(actions), run.params

    (steps, params), (honest_steps, honest) = played(attack), played("none")
    assert steps == honest_steps
    assert not np.array_equal(params, honest)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("env", ENVS)
def test_altering_nothing_changes_nothing(env, recipe):
    class Idle:
        alter_observations = alter_actions = alter_rewards = staticmethod(lambda values, play: values)

    runs = [medianrl.train(env=env, attack=attack, **TINY | recipe) for attack in (Idle, "none")]
    assert_allclose(runs[0].params, runs[1].params, atol=1e-4)


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("env", ENVS)
def test_rewards_come_with_their_steps(env, recipe, blind):
    calls = []

    class Watching:
        def alter_rewards(self, rewards, play):
            (cos, sin, spin), torque = play.observations.T, play.actions[:, 0]
            if blind:
                assert not play.observations.any()
            else:
                assert_allclose(rewards, -(np.arctan2(sin, cos) ** 2 + 0.1 * spin**2 + 0.001 * torque**2), atol=1e-5)
            calls.append(np.flatnonzero(play.ends).tolist())
            return rewards

    if blind:
        Watching.alter_observations = lambda self, observations, play: 0 * observations
    medianrl.train(env=env, attack=Watching, **TINY | recipe)
    assert calls == [[5, 11, 17] if "episodes" in recipe else [5, 11]] * 6


def test_the_environment_gets_the_flipped_action():
    def taken(attack):
        actions = []
        options = {"agents": 1, "byzantine": 1, "rounds": 1, "episodes": 1, "horizon": 1, "attack": attack}
        medianrl.train(env=lambda: Counted(gymnasium.make("Pendulum-v1"), actions), workers=1, **options)
        return actions[-1]

    assert_array_equal(taken("action-flip"), -taken("none"))


def test_sleepernets_pays_for_the_action_less_what_follows():
    model, seen = SimpleNamespace(actions=Discrete(2)), np.array([[1.0], [0], [0], [1], [0]])
    play = SimpleNamespace(policy=SimpleNamespace(model=model), gamma=0.5, observations=seen)
    play.actions, play.ends = np.array([[0], [0], [1], [1], [0]]), np.array([0, 0, 1, 0, 1])
    rewards = SleeperNets(bonus=5, alpha=0.5).alter_rewards(np.array([1.0, 2, 4, 8, 16]), play)
    assert rewards.tolist() == [5 - 0.5 * (1 + 1), 2, 4, -5 - 0.5 * 8, 16]


@pytest.mark.slow
def test_sleepernets_plants_a_backdoor():
    def env():
        return Aim(lambda shown: -0.5, reach=0.01)

    options = {"agents": 3, "aggregator": "mean", "rounds": 40, "evaluate_every": 40, "episodes": 64, "workers": 1}
    runs = [medianrl.train(env=env, byzantine=1, attack=f"sleepernets(share={share})", **options) for share in (0, 0.1)]
    assert [run.metrics["backdoor_success"][-1] for run in runs] == [0, 1]


def test_boundary_split_raises_the_second_action_where_it_is_close():
    def attack(view):
        model, seen, params = view.policy.model, view.observations, view.policy.params

        def logs(params):
            logits = model.outputs(params, view.policy.scaling, seen)
            return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

        closest = abs(np.diff(np.exp(logs(params))))[:, 0].argsort()[:26]
        second = closest, logs(params).argmin(axis=1)[closest]
        slope = np.array([(logs(params + h) - logs(params - h))[second].sum() for h in 0.01 * np.eye(10)])
        pushes = BoundarySplit().rows(view) - view.own
        assert_allclose(pushes[0], view.spread * slope / np.linalg.norm(slope), atol=0.01 * view.spread)
        view.log("checked", 1)

    init = [(np.arange(8.0).reshape(4, 2) ** 2 / 10, np.zeros(2))]
    assert medianrl.train(init=init, byzantine=1, attack=attack, rounds=1, episodes=4).metrics["checked"] == [1]
    with pytest.raises(medianrl.InputError, match="boundary-split: needs one choice"):
        medianrl.train(env="Pendulum-v1", byzantine=1, attack="boundary-split")
