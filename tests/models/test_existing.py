"""Starting from what exists: a Sequential, a Stable-Baselines3 model, a controller, logs, or a smaller policy."""

import pickle

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from modules import Recall, small
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import medianrl
from medianrl import InputError
from medianrl.models.mlp import MLP
from medianrl.storage.options_file import gather_options
from medianrl.training.plan import make_plan


@pytest.fixture
def few_updates(monkeypatch):
    monkeypatch.setattr("medianrl.training.cloning._UPDATES", (60, 60, 150))


def first_policy(**options):
    with make_plan(gather_options(None, options)) as plan:
        return plan.policy


def observations(env, count=300):
    env, seen = gymnasium.make(env), []
    env.reset(seed=0)
    env.action_space.seed(0)
    while len(seen) < count:
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(observation)
        if terminated or truncated:
            env.reset()
    return np.array(seen)


@pytest.mark.parametrize(
    ("layers", "is_compiled"),
    [
        (lambda: [nn.Linear(3, 1)], True),
        (
            lambda: [
                nn.Flatten(),
                nn.Linear(3, 9),
                nn.ReLU(),
                nn.Dropout(),
                nn.Linear(9, 5, False),
                nn.Tanh(),
                nn.Linear(5, 1),
            ],
            True,
        ),
        (lambda: [nn.Sequential(nn.Linear(3, 9), nn.ReLU()), nn.Linear(9, 1), nn.Tanh()], True),
        (lambda: [nn.Linear(3, 9), nn.GELU(), nn.Linear(9, 1)], False),
    ],
)
def test_a_sequential_acts_as_it_did(layers, is_compiled):
    torch.manual_seed(0)
    module, seen = nn.Sequential(*layers()).eval(), observations("Pendulum-v1")
    expected = module(torch.tensor(seen)).detach().numpy().clip(-2, 2)
    policy = first_policy(env="Pendulum-v1", init=module)
    assert isinstance(policy.model, MLP) == is_compiled
    np.testing.assert_allclose(policy.act(seen, greedy=True), expected, atol=1e-5)
    trained = medianrl.train(env="Pendulum-v1", init=module, steps_per_agent=96, agents=3).policy
    assert 0 < abs(trained.act(seen, greedy=True) - expected).max() < 1
    np.testing.assert_array_equal(module(torch.tensor(seen)).detach().numpy().clip(-2, 2), expected)


def stable_baselines_model(kind, env, normalised, **settings):
    vector = DummyVecEnv([lambda: gymnasium.make(env)])
    vector = VecNormalize(vector, clip_obs=1.5) if normalised else vector
    size = {"n_steps": 64} if kind in ("PPO", "A2C") else {"buffer_size": 100}
    model = getattr(sb3, kind)(
        "MlpPolicy", vector, seed=0, device="cpu", policy_kwargs={"net_arch": [8, 8]} | settings, **size
    )
    model.learn(64)
    with torch.no_grad():
        for tensor in model.policy.parameters():
            tensor += 0.3 * torch.randn_like(tensor)
    return model, vector


@pytest.mark.slow
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    ("kind", "env"),
    [
        ("PPO", "Pendulum-v1"),
        ("A2C", "Acrobot-v1"),
        ("DQN", "CartPole-v1"),
        ("SAC", "Pendulum-v1"),
        ("TD3", "Pendulum-v1"),
    ],
)
def test_a_stable_baselines_model_gives_the_same_greedy_actions(kind, env, normalised, tmp_path):
    (model, vector), seen = stable_baselines_model(kind, env, normalised), observations(env)
    expected = model.predict(vector.normalize_obs(seen) if normalised else seen, deterministic=True)[0]
    model.save(tmp_path / "model.zip")
    loaded = type(model).load(tmp_path / "model.zip", device="cpu")
    for init in (model, (loaded, vector) if normalised else loaded):
        np.testing.assert_allclose(first_policy(env=env, init=init).act(seen, greedy=True), expected, atol=1e-4)
    if normalised and kind in ("PPO", "A2C"):
        with pytest.raises(InputError, match="trained with VecNormalize"):
            first_policy(env=env, init=loaded)
    with pytest.raises(InputError, match="is a pickle"):
        first_policy(env=env, init=tmp_path / "model.zip")


def test_a_model_that_cannot_be_imported_is_refused():
    model, _ = stable_baselines_model("A2C", "CartPole-v1", False, activation_fn=nn.ELU)
    with pytest.raises(InputError, match="clone it instead"):
        first_policy(init=model)
    with pytest.raises(InputError, match="other spaces than the environment"):
        first_policy(init=model, env="Acrobot-v1")


def test_no_pickle_is_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    (tmp_path / "model.pt").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="is a pickle"):
        first_policy(init=tmp_path / "model.pt")
    assert not (tmp_path / "opened").exists()


def swing_up(observation):
    cos, sin, speed = observation
    return -10 * sin - 2 * speed if cos > 0.85 else 0.3 * speed * (15 - 15 * cos - speed**2 / 2)


@pytest.mark.slow
def test_a_clone_scores_like_its_controller():
    policy, env, returns = medianrl.clone(swing_up, env="Pendulum-v1"), gymnasium.make("Pendulum-v1"), np.zeros(2)
    for index, act in enumerate((lambda seen: [swing_up(seen)], lambda seen: policy.act(seen, greedy=True))):
        for seed in range(20):
            observation, _ = env.reset(seed=seed)
            for _ in range(200):
                observation, reward, *_ = env.step(act(observation))
                returns[index] += reward / 20
    assert returns[1] == pytest.approx(returns[0], rel=0.05)
    assert policy.closeness.error < 0.05
    assert policy.closeness.sampled_return > 1.2 * policy.closeness.controller_return
    assert "of their range off; its return is" in str(policy.closeness)


@pytest.mark.slow
def test_a_controller_with_state_is_cloned_into_a_policy_with_memory(few_updates):
    class Recalling:
        def reset(self):
            self.sign = 0

        def __call__(self, observation):
            self.sign += observation[0]
            return int(self.sign > 0)

    closeness = medianrl.clone(Recalling(), env=Recall, policy="gru", hidden=4, steps=200).closeness
    assert closeness == (0, False, 1, 1, pytest.approx(0.95, abs=0.05))


def test_logs_in_other_units_are_refused():
    with pytest.raises(InputError, match="100% of them lie far outside"):
        medianrl.clone(observations=np.zeros((20, 3)), actions=np.full(20, 50.0), env="Pendulum-v1")


@pytest.mark.slow
def test_logs_are_cloned_without_playing(tmp_path):
    seen = observations("CartPole-v1", 2000)
    taken = seen[:, 2] + 0.3 * seen[:, 3] > 0
    file = medianrl.write_spaces(tmp_path / "spaces.json", env="CartPole-v1")
    policy = medianrl.clone(observations=seen.tolist(), actions=taken, spaces=file, hidden=8)
    assert policy.closeness.error < 0.03
    assert 0.05 < (policy.act(seen) != taken).mean() < 0.15
    assert medianrl.train(init=policy, rounds=1).evaluate(greedy=True).mean() > 450


LOGS = {"env": "CartPole-v1", "observations": np.zeros((20, 4)), "actions": np.zeros(20)}


@pytest.mark.parametrize(
    ("controller", "options", "message"),
    [
        (None, {"env": "CartPole-v1"}, "either a controller, or both"),
        (swing_up, LOGS, "either a controller, or both"),
        (swing_up, {}, "env: name the environment"),
        ("text", {"env": "CartPole-v1"}, "must be a function or a policy"),
        (swing_up, {"env": "CartPole-v1"}, "the controller fails: ValueError: too many values"),
        (swing_up, {"env": "gymnasium:CartPole-v1"}, "^the controller fails: ValueError: too many values"),
        (lambda seen: 2, {"env": "CartPole-v1"}, "action must be a choice from 0 to 1, not 2"),
        (lambda seen: [1, 2], {"env": "Pendulum-v1"}, r"action has shape \(2,\)"),
        (lambda seen: None, {"env": "Pendulum-v1"}, "action must be numeric"),
        (lambda seen: 4, {"env": "Taxi-v4"}, "which action_mask forbids"),
        (None, LOGS | {"actions": np.zeros(19)}, r"actions: .*shape \(19,\), not \(20,\)"),
        (None, LOGS | {"observations": np.zeros((20, 3))}, "observations: .*shape"),
        (None, LOGS | {"observations": np.r_[np.zeros((19, 4)), [[0, np.nan, 0, 0]]]}, "row 19 holds a NaN"),
        (None, LOGS | {"observations": np.zeros((5, 4)), "actions": np.zeros(5)}, "too few"),
        (None, LOGS | {"masks": np.tile([0, 1], (20, 1))}, "forbid some of the actions"),
        (None, LOGS | {"rounds": 3}, "unknown option 'rounds'"),
    ],
)
def test_mistakes_in_cloning_are_named(controller, options, message):
    with pytest.raises(InputError, match=message):
        medianrl.clone(controller, **options)


@pytest.mark.slow
def test_a_controller_is_named_like_any_plug_in(tmp_path, monkeypatch):
    (tmp_path / "own_controller.py").write_text("def lean(seen): return int(seen[2] + 0.3 * seen[3] > 0)")
    monkeypatch.chdir(tmp_path)
    run = medianrl.train(init="own_controller:lean", hidden=4, horizon=100, rounds=2, out="run")
    assert run.metrics["return"].min() > 90
    assert medianrl.resume("run", rounds=3).options.init == "own_controller:lean"


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_wider_policy_acts_exactly_as_before_and_its_new_units_learn(env):
    before, seen = medianrl.train(env=env, hidden=(4, 3), activation="relu", rounds=3).policy, observations(env)
    wider = first_policy(env=env, init=before, hidden=(9, 3))
    assert (wider.model.hidden, wider.model.activations) == ((9, 3), ("relu", "relu"))
    np.testing.assert_allclose(wider.act(seen, greedy=True), before.act(seen, greedy=True), atol=1e-5)
    after = medianrl.train(env=env, init=before, hidden=(9, 3), rounds=2).policy
    assert after.model.tensors(after.params)["layer1.weight"][4:].any()


@pytest.mark.slow
def test_a_policy_grows_into_another_kind_of_network(few_updates):
    before = first_policy(init=[(np.array([[0, 0], [0, 0], [0, 9], [0, 3]]), None)])
    run = medianrl.train(init=before, policy=small, horizon=50, rounds=1, episodes=4)
    assert "module.1.weight" in run.policy.model.shapes
    assert run.evaluate(10, greedy=True).mean() == 50
