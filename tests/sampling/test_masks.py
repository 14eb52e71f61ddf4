"""Action masks: a forbidden action is never taken, and the gradient is that of the masked policy."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from scipy.special import softmax

import medianrl
from medianrl import InputError
from medianrl.core.spaces import Discrete, Layout, MultiDiscrete
from medianrl.gradients import policy_gradient
from medianrl.models.mlp import MLP
from medianrl.models.model import RANDOM, SAMPLED, Policy


class Strict(gymnasium.Env):
    """Higher actions pay more. It raises on a forbidden one, and the observation does not tell which those are."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, counts=(4,), form=np.concatenate):
        self.counts, self.form = counts, form
        self.action_space = spaces.MultiDiscrete(counts) if len(counts) > 1 else spaces.Discrete(counts[0], start=2)

    def _show(self):
        self.masks = tuple(np.int8(self.np_random.permutation(count) < count // 2) for count in self.counts)
        return self.np_random.uniform(-1, 1, 1), {"action_mask": self.form(self.masks)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._show()

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        assert all(mask[own] for mask, own in zip(self.masks, chosen, strict=True))
        observation, info = self._show()
        ended = self.np_random.random() < 0.2
        return (
            observation,
            float(chosen.sum()),
            ended,
            False,
            {"action_mask": [0]} if ended and self.form is tuple else info,
        )


@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 3},
        {"rounds": 3, "attack": "random-action"},
        {"steps_per_agent": 160, "entropy_bonus": 0.1, "attack": "random-action"},
        {"steps_per_agent": 96, "env_args": {"counts": (2, 5), "form": tuple}},
        {"rounds": 3, "env_args": {"counts": (2, 5)}, "one_instance": True, "episodes": 2},
        {"rounds": 3, "env": lambda: gymnasium.vector.SyncVectorEnv([Strict] * 3)},
        {"rounds": 3, "env": lambda: gymnasium.vector.SyncVectorEnv([Strict] * 3, autoreset_mode="Disabled")},
        {"steps_per_agent": 96, "env": lambda: gymnasium.vector.SyncVectorEnv([Strict] * 2)},
        {"rounds": 3, "algorithm": "byzpg"},
        {"rounds": 3, "algorithm": "ensemble", "groups": 2, "agents": 6},
        {"steps_per_agent": 96, "policy": "gru", "hidden": 4},
    ],
)
def test_a_forbidden_action_is_never_taken(options):
    run = medianrl.train(**{"env": Strict, "agents": 3, "byzantine": 1, "workers": 1} | options)
    assert not run.dropped
    assert run.metrics["step_size"].any()
    assert run.evaluate(20).mean() > 0 < run.evaluate(20, greedy=True).mean()


@pytest.mark.parametrize("mode", [SAMPLED, RANDOM])
def test_the_allowed_choices_keep_their_odds(mode):
    model, count = MLP(Layout.vector(1), (), Discrete(5)), 200_000
    logits, allowed = np.array([300.0, 1, 900, 0, 300]), np.array([False, True, False, True, False])
    keys = np.random.default_rng(0).integers(2**32, size=(2, count), dtype=np.uint32)
    actor = model.actor(Policy(model, np.r_[np.zeros(5), logits]), keys, mode)
    actor.act(np.zeros((count, 1)), 0, np.tile(allowed, (count, 1)))
    shares = np.bincount(actor.actions[:, 0].astype(int), minlength=5) / count
    assert not shares[~allowed].any()
    np.testing.assert_allclose(shares[allowed], softmax(logits[allowed] * (mode == SAMPLED)), atol=0.005)


def test_the_gradient_is_that_of_the_masked_policy():
    class Bandit(Strict):
        def _show(self):
            self.masks = (np.array([1, 0, 1, 1]),)
            return np.zeros(1), {"action_mask": self.masks[0]}

    bias, paid = np.array([0.5, 3.0, -0.2, 0.1]), np.array([0.0, 2.0, 3.0])
    estimate = policy_gradient([(np.zeros((1, 4)), bias)], env=Bandit, horizon=1, episodes=6000, estimator="reinforce")
    chances = softmax(bias[[0, 2, 3]])
    assert estimate.gradient["layer0.bias"][1] == 0
    np.testing.assert_allclose(
        estimate.gradient["layer0.bias"][[0, 2, 3]], chances * (paid - chances @ paid), atol=0.02
    )


def test_act_and_onnx_demand_the_mask(tmp_path):
    run = medianrl.train(env=Strict, agents=3, rounds=5, workers=1, out=tmp_path / "run")
    policy, rows, masks = medianrl.load_policy(tmp_path / "run"), np.zeros((4, 1), np.float32), np.eye(4, dtype=bool)
    assert run.options.action_masks
    with pytest.raises(InputError, match="trained with action masks"):
        policy.act(rows[0])
    assert policy.act(rows[0], mask=[1, 0, 0, 0]) == 2
    assert policy.act(rows, mask=masks).tolist() == [2, 3, 4, 5]
    session = onnxruntime.InferenceSession(policy.export_onnx(tmp_path / "policy.onnx"))
    actions, chances = session.run(None, {"observation": rows, "action_mask": masks})
    assert actions.tolist() == [2, 3, 4, 5]
    np.testing.assert_array_equal(chances, masks)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([0] * 5, "allows no action"),
        (([0, 0], [1, 1, 1]), "allows no action"),
        ([1, 1, 1], "shape"),
        ([2] * 5, "must hold 1"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    model = MLP(Layout.vector(1), (), MultiDiscrete((2, 3), (0, 0), (2,), "int64"))
    with pytest.raises(InputError, match=f"mask: .*{message}"):
        Policy(model, np.zeros(model.size)).act([0.0], mask=mask)


def test_masks_can_be_turned_off():
    options = {"env": Strict, "agents": 3, "rounds": 2, "workers": 1}
    with pytest.raises(medianrl.AgentFailure, match="AssertionError"):
        medianrl.train(**options, action_masks=False)
    with pytest.raises(
        medianrl.AgentFailure, match="action_mask allows no action; if it is no mask, turn action_masks off"
    ):
        medianrl.train(**options, env_args={"form": lambda masks: np.zeros(4)})
