import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from scipy import stats

import medianrl
from medianrl.envs.gym_inspection import read_spaces
from medianrl.models.mlp import MLP

VECTOR = spaces.Box(-9, 9, (3,))
NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (2, 2), np.float64)]),
        "arm.0": spaces.MultiDiscrete([[2, 3]], start=[[5, 0]]),
        "grip": spaces.Dict({"force": spaces.Box(0, 9, ()), "touch": spaces.MultiBinary(2)}),
    }
)
HALF_OPEN = spaces.Box(np.float32([-np.inf, 0, 2, 3]), np.float32([np.inf, np.inf, 2.5, 3]))


def random_policy(seen, actions, hidden=(5, 4), **settings):
    layout, actions = read_spaces(SimpleNamespace(observation_space=seen, action_space=actions))
    model, rng = MLP(layout, hidden, actions, **settings), np.random.default_rng(0)
    scaling = rng.uniform(0.5, 3, (2, layout.size)) if model.scaled else None
    return medianrl.Policy(model, rng.normal(0, 1, model.size), scaling)


def run_onnx(policy, folder, observations):
    file = policy.export_onnx(folder / "policy.onnx")
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    feed = {
        port.name: np.asarray(part.within(observations), np.int64 if part.counts else np.float32)
        for port, part in zip(session.get_inputs(), policy.model.observations.parts, strict=True)
    }
    return [*feed], dict(zip([port.name for port in session.get_outputs()], session.run(None, feed), strict=True))


def samples(space, count=200):
    batch = batch_space(space, count)
    batch.seed(0)
    return batch.sample()


@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([[2, 5], [1, 3]], np.int32, start=[[1, -1], [7, 0]]),
        spaces.MultiBinary((2, 3)),
        HALF_OPEN,
        spaces.Box(-0.1, 0.7, (2, 2), np.float64),
        spaces.Box(-1, 1, (), np.float16),
        spaces.Box(0, 255, (3,), np.uint8),
    ],
    ids=repr,
)
@pytest.mark.parametrize(
    ("seen", "settings"), [(NESTED, {"scaled": True, "clip": 2}), (VECTOR, {"action_units": ([0], [1])})]
)
def test_the_file_acts_like_the_greedy_policy(tmp_path, seen, settings, actions):
    policy, observations = random_policy(seen, actions, **settings), samples(seen)
    expected, found = policy.act(observations, greedy=True), run_onnx(policy, tmp_path, observations)[1]
    assert (found["action"].shape, found["action"].dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found["action"], expected, atol=1e-3 if actions.dtype == np.float16 else 2e-5)
    assert all(np.asarray(action) in actions for action in found["action"])
    assert len(np.unique(expected)) > 1
    if isinstance(actions, spaces.Box):
        assert ((found["mean"] < actions.low) | (found["mean"] > actions.high)).any()


def test_inputs_are_named_by_their_place(tmp_path):
    names, _ = run_onnx(random_policy(NESTED, spaces.Discrete(2)), tmp_path, samples(NESTED, 1))
    assert names == [f"observation.{place}" for place in ("arm.0", "arm.1", "arm.0_", "grip.force", "grip.touch")]


def test_a_table_gives_its_softmax(tmp_path):
    policy = random_policy(spaces.Discrete(5), spaces.Discrete(3), (), biased=False)
    names, found = run_onnx(policy, tmp_path, np.arange(5))
    odds = np.exp(policy.params.reshape(5, 3))
    assert names == ["observation"]
    np.testing.assert_allclose(found["probabilities"], odds / odds.sum(axis=1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(found["action"], odds.argmax(axis=1))


def test_probabilities_are_those_of_sampled_actions(tmp_path):
    policy, observations = random_policy(VECTOR, spaces.MultiDiscrete([2, 4], start=[0, 3])), np.ones((20_000, 3))
    policy.rng = np.random.default_rng(0)
    shares = (policy.act(observations)[..., None] - [[0], [3]] == np.arange(4)).mean(axis=0)
    (probabilities,) = run_onnx(policy, tmp_path, observations[:1])[1]["probabilities"]
    np.testing.assert_allclose(probabilities, shares, atol=0.015)
    assert not probabilities[0, 2:].any()


def test_mean_and_deviation_are_those_of_sampled_actions(tmp_path):
    box, observations = spaces.Box(-100, 300, (2,)), np.ones((5000, 3))
    policy = random_policy(VECTOR, box)
    policy = medianrl.Policy(policy.model, np.append(policy.params[:-2] / 10, [-3, -4]))
    policy.rng = np.random.default_rng(0)
    found = run_onnx(policy, tmp_path, observations)[1]
    assert stats.kstest((policy.act(observations) - found["mean"]) / found["deviation"], "norm").pvalue.min() > 1e-3


@pytest.mark.slow
def test_a_scaled_run_acts_the_same_in_a_new_process_and_as_onnx(cli, tmp_path):
    def unnamed():
        import gymnasium

        return gymnasium.make("Pendulum-v1")

    run = medianrl.train(env=unnamed, agents=3, episodes=4, horizon=20, rounds=3, step_size=0.5, workers=1, out="run")
    observations = np.random.default_rng(0).normal(0, np.geomspace(0.1, 100, 50)[:, None], (50, 3)).astype(np.float32)
    expected = run.policy.act(observations, greedy=True)
    assert (run.policy.scaling[1] != 1).all()
    assert 0 < (abs(expected) == 2).mean() < 1

    code = f"import medianrl; print(medianrl.load_policy('run').act({observations.tolist()}, greedy=True).tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == expected.tolist()
    # The folder does not hold the environment, and export does not need it.
    assert cli("export", "run", "--onnx", "p.onnx", "--json")[:2] == (0, '{"onnx": "p.onnx"}\n')
    (actions,) = onnxruntime.InferenceSession("p.onnx").run(["action"], {"observation": observations})
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    model = onnx.load(run.export_onnx("again.onnx"))
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (7, [13])
    assert model == onnx.load("p.onnx")


def test_refusals_harm_nothing(cli, tmp_path, monkeypatch):
    medianrl.train(env="bandit", rounds=1, out="run")
    (tmp_path / "taken").write_text("mine")
    for words, message in [
        (["run"], "name the file"),
        (["nowhere", "--onnx", "new"], "nowhere"),
        (["run", "--onnx", "taken"], "exists already"),
        (["run", "--onnx", "taken/new"], "cannot write"),
    ]:
        status, _, errors = cli("export", *words)
        assert (status, message in errors) == (2, True)
    assert (tmp_path / "taken").read_text() == "mine"
    assert cli("export", "run/policy.safetensors", "--onnx", "taken", "--overwrite")[0] == 0
    onnx.checker.check_model("taken")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install 'onnx'" in cli("export", "run", "--onnx", "new")[2]
    assert not (tmp_path / "new").exists()
