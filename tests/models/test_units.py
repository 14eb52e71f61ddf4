"""Tasks are learnt whatever the kind and the units of their actions and rewards."""

import numpy as np
import pytest
from aiming import Aim
from gymnasium import spaces

import medianrl
from medianrl.core.spaces import Box
from medianrl.storage.format_1 import upgrade_architecture


def learnt(observations, **task):
    run = medianrl.train(
        env=Aim, env_args=task, agents=3, episodes=16, rounds=60, momentum=0.5, step_size=0.05, workers=1
    )
    return run.policy.act(np.array(observations), greedy=True)[:, 0]


def test_a_category_chooses_a_real_action():
    actions = learnt([0, 1, 2], seen=spaces.Discrete(3), best=lambda kind: 0.4 * kind - 0.3)
    np.testing.assert_allclose(actions, [-0.3, 0.1, 0.5], atol=0.15)


@pytest.mark.parametrize("widest", [4e7, 1e12])
def test_a_wide_range_of_actions_is_explored(widest):
    actions = learnt([[0.0]], actions=spaces.Box(0, widest, (1,)), best=lambda _: 0.3 * widest)
    np.testing.assert_allclose(actions / widest, 0.3, atol=0.07)


def test_an_offset_in_the_rewards_changes_nothing():
    plain, offset = (learnt([[-0.8], [0.8]], best=lambda seen: seen / 2, wage=wage) for wage in (0, 1e8))
    np.testing.assert_allclose(plain, [-0.4, 0.4], atol=0.15)
    np.testing.assert_allclose(offset, plain, atol=0.02)


@pytest.mark.parametrize(
    "space", [spaces.Box(-np.inf, np.inf, (1,), np.int32), spaces.Box(0, np.finfo(np.float32).max, (1,))], ids=str
)
def test_a_types_limit_is_no_range(space):
    np.testing.assert_array_equal(Box(space.low, space.high, dtype=str(space.dtype)).units(), [[0], [1]])


@pytest.mark.parametrize(("unit_actions", "units"), [(True, [[2, 0], [2, 1]]), (False, [[0], [1]])])
def test_a_policy_of_format_1_keeps_its_action_units(unit_actions, units):
    actions = {"low": [0, 0], "high": [4, 5e6], "shape": [2], "dtype": "float32"}
    assert upgrade_architecture({"actions": actions, "unit_actions": unit_actions})["action_units"] == units
