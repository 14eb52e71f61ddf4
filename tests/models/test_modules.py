"""PyTorch policies: their gradients, what is refused, and their way through training, files and ONNX."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from modules import Recall, Remembering, Spot, small, wider
from torch import nn

import medianrl
from medianrl import InputError
from medianrl.attacks.adversary import ATTACKS
from medianrl.cli.main import main
from medianrl.core.messages import Request
from medianrl.core.spaces import Box, Discrete, Layout, MultiDiscrete, Part
from medianrl.envs.catalogue import open_task
from medianrl.learners.ppo import PPOLearner
from medianrl.learners.reinforce import Reinforce
from medianrl.models.mlp import MLP
from medianrl.models.model import GREEDY, History, Policy
from medianrl.models.module import Module
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import open_sampler
from medianrl.sampling.sampler import SegmentJob

QUICK = {"agents": 3, "steps_per_agent": 96, "workers": 1}
MIXED = Layout((Part((8, 8), ("map",)), Part((2,), ("pair", 0)), Part((), ("pair", 1), (3,), (-1,))))


def random_policy(model, seed=0):
    rng, real = np.random.default_rng(seed), model.observations.is_real
    scaling = np.where(real, [rng.normal(size=len(real)), rng.uniform(0.5, 2, len(real))], model.no_scaling())
    return Policy(model, model.initial_params(rng) + 0.1 * rng.normal(size=model.size), scaling)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "gymnasium:Pendulum-v1", "Taxi-v4"])
@pytest.mark.parametrize(("activation", "kind"), [("tanh", Reinforce), ("relu", Reinforce), ("relu", PPOLearner)])
def test_a_module_equal_to_the_compiled_network_gives_its_gradients(env, activation, kind):
    class Twin(nn.Module):
        def __init__(self, space, outputs):
            super().__init__()
            self.count = getattr(space, "n", 0)
            shapes = [(self.count or space.shape[0], 7), (7,), (7, outputs), (outputs,)]
            self.tensors = nn.ParameterList(torch.ones(shape) for shape in shapes)

        def forward(self, x):
            first, bias, last, last_bias = self.tensors
            return getattr(torch, activation)((first[x] if self.count else x @ first) + bias) @ last + last_bias

    options, gradients = Options(env=env, horizon=20, critic=8, baseline=False), []
    with closing(open_task(options)) as task, closing(open_sampler(task, 1)) as sampler:
        compiled = MLP(task.observations, (7,), task.actions, True, True, 2.0, activations=(activation,))
        module = replace(Module.of(Twin, task.observations, task.actions, "cpu"), scaled=True, clip=2.0)
        policy = random_policy(compiled)
        for model in (compiled, module):
            learner, state = kind(model, options), {}
            request = Request(1, policy.params, policy.scaling, range(5), learner.offers())
            if kind is PPOLearner:
                extras = {"critic": random_policy(learner.critic).params, "value_scaling": np.array([0.0, 1.0])}
                request = request._replace(steps=30, extras=extras)
            for round in (1, 2):
                replies, state = learner(request._replace(round=round), np.arange(2), state, sampler)
            gradients.append(np.array([report["gradient"] for report in replies.reports.values()]))
    assert abs(gradients[0]).max() > 0.01
    np.testing.assert_allclose(*gradients, atol=1e-4 * abs(gradients[0]).max())


@pytest.mark.parametrize(("policy", "layout"), [("gru", MIXED), ("cnn", MIXED), (Remembering, Layout.vector(3))])
def test_learning_sees_what_acting_saw_and_its_gradient_matches_differences(policy, layout):
    model, rng = Module.of(policy, layout, Box((-9,) * 2, (9,) * 2), "cpu", (5, 4)), np.random.default_rng(0)
    policy, rows, follows = random_policy(model), layout.made_up(9, rng), ~np.isin(np.arange(9), [0, 5, 6])
    actor, means, memory = model.actor(policy, np.zeros((2, 1), np.uint32), GREEDY), [], []
    for row, goes_on in zip(rows, follows, strict=True):
        actor.memory[:] *= goes_on
        memory.append(actor.memory[0].copy())
        actor.act(row[None])
        means.append(actor.drawn[0].copy())
    whole, cut = History(follows[None]), History(follows[None] & (np.arange(9) != 3), np.array([memory]))
    for history in (whole, cut):
        np.testing.assert_allclose(model.forward(policy, rows[None], history).outputs[0, :, :2], means, atol=1e-5)

    slopes = rng.normal(size=(1, 9, 4))
    (gradient,) = model.forward(policy, rows[None], whole).pull_back(slopes)
    for name in model.shapes:
        direction = np.zeros(model.size)
        model.tensors(direction)[name][...] = model.tensors(gradient)[name]
        direction /= np.linalg.norm(direction)
        moved = [Policy(model, policy.params + step * direction, policy.scaling) for step in (1e-3, -1e-3)]
        up, down = ((model.forward(each, rows[None], whole).outputs * slopes).sum() for each in moved)
        assert (up - down) / 2e-3 == pytest.approx(gradient @ direction, rel=0.03, abs=2e-3), name


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_memory_goes_on_across_segments_and_is_cleared_with_each_episode(env):
    with closing(open_task(Options(env=env, horizon=5))) as task, closing(open_sampler(task, 1)) as sampler:
        policy = random_policy(Module.of("gru", task.observations, task.actions, "cpu", (4,)))
        first = sampler.play_segments(SegmentJob(policy, 1, np.arange(2), 7), {})
        second = sampler.play_segments(SegmentJob(policy, 2, np.arange(2), 7), first.under_way)
    before, after = (
        np.hstack([getattr(each.segments, name) for each in (first, second)]) for name in ("memory", "remembered")
    )
    starts = np.arange(14) % 5 == 0
    assert not before[:, starts].any()
    assert after.all()
    np.testing.assert_array_equal(before[:, ~starts], np.roll(after, 1, axis=1)[:, ~starts])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"env": Recall, "policy": "gru", "steps_per_agent": 640, "hidden": (16,), "step_size": 0.01},
        {"env": Recall, "policy": Remembering, "rounds": 25, "episodes": 16, "step_size": 0.05, "momentum": 0},
        {"env": Spot, "policy": "cnn", "steps_per_agent": 320},
    ],
)
def test_it_learns_what_the_compiled_network_cannot_see(options):
    run = medianrl.train(**options, agents=4, byzantine=1, workers=1)
    assert run.evaluate(50, greedy=True).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("actions", [Discrete(3), Box((-1, 0), (1, 5))])
def test_a_plain_sequential_is_compiled_and_gives_what_pytorch_does(actions):
    class Opaque(nn.Sequential):
        pass

    rows, results = Layout.vector(3).made_up(20, np.random.default_rng(0))[None], []
    for kind in (nn.Sequential, Opaque):

        def make(space, outputs, kind=kind):
            return kind(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, outputs))

        policy = random_policy(replace(Module.of(make, Layout.vector(3), actions, "cpu"), scaled=True, clip=1.0))
        assert (policy.packed.twin is None) == (kind is Opaque)
        outputs, pull_back = policy.model.forward(policy, rows)
        results.append(np.r_[outputs.ravel(), pull_back(outputs)[0], policy.act(rows[0], greedy=True).ravel()])
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-4)


def test_every_attack_and_some_rules_run():
    for index, attack in enumerate(ATTACKS):
        rule = (None, "krum", "trimmed-mean", "mean")[index % 4]
        size = (
            {"rounds": 2, "steps_per_agent": 16, "segment": 8, "epochs": 1}
            if index % 2
            else {"rounds": 2, "episodes": 2}
        )
        run = medianrl.train(
            policy="gru", hidden=3, horizon=4, agents=5, byzantine=1, attack=attack, aggregator=rule, **size
        )
        assert np.isfinite(run.params).all()


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return x


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Detaching(nn.Module):
    def forward(self, x):
        return x.detach()


def ending_with(layer):
    return lambda space, outputs: nn.Sequential(nn.Linear(4, outputs), layer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": ending_with(nn.BatchNorm1d(2))}, r"the layer 1 \(BatchNorm1d\)"),
        ({"policy": ending_with(nn.BatchNorm1d(2, track_running_stats=False))}, r"the layer 1 \(BatchNorm1d\)"),
        ({"policy": ending_with(Noisy())}, r"the layer 1 \(Noisy\) gives other outputs"),
        ({"policy": ending_with(Counting())}, "1.seen changes"),
        ({"policy": ending_with(Centring())}, r"the layer 1 \(Centring\) mixes the rows"),
        ({"policy": ending_with(Detaching())}, "have no gradient"),
        ({"policy": ending_with(nn.Linear(2, 3))}, r"must give \[5, 2\], not \[5, 3\]"),
        ({"policy": ending_with(nn.Linear(3, 2))}, "the module fails: RuntimeError"),
        ({"policy": lambda: None}, "the module fails: TypeError"),
        ({"policy": lambda space, outputs: 3}, "must return a torch.nn.Module, not int"),
        ({"policy": nn.Linear(4, 2)}, "give it as init"),
        ({"policy": "lstm"}, "unknown name 'lstm'"),
        ({"policy": "cnn"}, "cnn needs a picture"),
        ({"policy": "gru", "hidden": ()}, "gru needs a width"),
        ({"policy": small, "hidden": 4}, "hidden: has no effect"),
        ({"policy": "gru", "algorithm": "byzpg"}, "needs the algorithm gm-fedreinforce or ppo"),
        ({"policy": "gru", "torch_device": "abacus"}, "torch_device: cannot use 'abacus'"),
        ({"torch_device": "cuda"}, "torch_device: has no effect"),
        ({"policy": "gru", "env": Spot, "env_args": {"shape": (9, 9, 3)}, "unroll": 0}, "unroll"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        medianrl.train(**options, rounds=1)


def with_frozen_layers(space, outputs):
    norm = nn.BatchNorm1d(6)
    norm(torch.randn(9, 6) + 1)
    return nn.Sequential(
        nn.LazyLinear(6), norm, nn.Dropout(), nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, outputs)
    )


def test_dropout_is_off_and_frozen_layers_are_stored_unchanged(tmp_path):
    state = torch.get_rng_state()
    run = medianrl.train(policy=with_frozen_layers, **QUICK, out=tmp_path / "run")
    assert torch.equal(state, torch.get_rng_state())
    assert "module.3.weight" not in run.policy.model.shapes

    def with_other_values(space, outputs):
        torch.rand(3)
        return with_frozen_layers(space, outputs)

    loaded, rows = (
        medianrl.load_policy(tmp_path / "run", policy=with_other_values),
        np.random.default_rng(0).normal(size=(9, 4)),
    )
    outputs = [each.model.outputs(each.params, each.scaling, rows) for each in (run.policy, run.policy, loaded)]
    np.testing.assert_array_equal(outputs, [outputs[0]] * 3)


def test_a_module_gets_observations_in_their_own_structure():
    class Picky(nn.Module):
        def __init__(self, space, outputs):
            super().__init__()
            assert space == spaces.Dict(
                map=spaces.Box(-np.inf, np.inf, (8, 8)),
                pair=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3, start=-1)]),
            )
            self.table = nn.Embedding(3, outputs)

        def forward(self, seen):
            return self.table(seen["pair"][1] + 1) * 0 + torch.stack([seen["map"][:, 0, 1], seen["pair"][0][:, 1]], 1)

    model = Module.of(Picky, MIXED, Discrete(2), "cpu")
    observation = {"map": np.arange(64.0).reshape(8, 8), "pair": ([0.0, 1.5], -1)}
    assert model.outputs(np.zeros(6), model.no_scaling(), MIXED.flatten(observation)[None]).tolist() == [[1.0, 1.5]]


@pytest.mark.parametrize(
    "shape", [(96, 96, 3), (4, 84, 84), (4, 64, 48, 3), (10, 10, 4), (3, 3, 2), (8, 200), (7, 7, 20)]
)
def test_the_cnn_is_small_and_sees_every_pixel(shape):
    layout = Layout((Part(shape),))
    model = Module.of("cnn", layout, Discrete(2), "cpu", (64,))
    rows = torch.randn(64, layout.size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with model.runner.using(np.float32(random_policy(model).params), gradients=True):
        (slopes,) = torch.autograd.grad(model.runner.network(rows, rows[:, :0])[0].sum(), rows)
    assert slopes.any(0).all()
    assert model.size < 100_000


def test_pictures_are_kept_as_bytes_and_must_be_bytes():
    class Sloppy(Spot):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0] / 510, {}

    for env, kind in ((Spot, np.uint8), (lambda: Spot(dtype=np.float32), np.float32), (Recall, np.float64)):
        with closing(open_task(Options(env=env))) as task:
            assert task.row_type is kind
    with pytest.raises(medianrl.AgentFailure, match="other numbers than 0, 1"):
        medianrl.train(env=Sloppy, policy="cnn", **QUICK)


def test_act_remembers_until_reset():
    policy = random_policy(Module.of("gru", Layout.vector(2), Box((-9,), (9,)), "cpu", (4,)))
    first, second = (policy.act([1.0, 2.0], greedy=True) for _ in range(2))
    assert first != second
    with pytest.raises(InputError, match="call reset first"):
        policy.act([[1.0, 2.0]] * 2)
    policy.reset()
    assert policy.act([[1.0, 2.0]] * 2, greedy=True).tolist() == [first.tolist()] * 2
    policy.reset([False, True])
    assert policy.act([[1.0, 2.0]] * 2, greedy=True).tolist() == [second.tolist(), first.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "layout", "actions"),
    [("gru", MIXED, MultiDiscrete((2, 3), (0, 5), (2,), "int64")), (Remembering, Layout.vector(3), Box((-1,), (2,)))],
)
def test_onnx_acts_alike_and_carries_the_memory(policy, layout, actions, tmp_path):
    model = replace(Module.of(policy, layout, actions, "cpu", (5, 4)), scaled=True, clip=1.5)
    policy, rng = random_policy(model), np.random.default_rng(1)
    session = onnxruntime.InferenceSession(policy.export_onnx(tmp_path / "policy.onnx"))
    memory = np.zeros((7, model.memory_size), np.float32)
    for _ in range(4):
        rows, parts = layout.made_up(7, rng), zip(layout.parts, layout.places, strict=True)
        leaves = [
            rows[:, at].reshape(7, *part.shape).astype("int64" if part.counts else "float32") for part, at in parts
        ]
        feed = dict(zip((each.name for each in session.get_inputs()), [*leaves, memory], strict=True))
        action, memory = session.run(["action", "next_memory"], feed)
        np.testing.assert_allclose(action, policy.act(layout.nest(leaves), greedy=True), atol=1e-5)
    np.testing.assert_allclose(memory, policy._memory, atol=1e-5)


@pytest.mark.slow
def test_a_stored_module_comes_from_the_caller_or_the_working_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_network.py").write_text(
        "import modules\ndef make(*given, **more): return modules.small(*given, **more)"
    )
    monkeypatch.chdir(tmp_path)
    options = {"policy": "own_network:make(width=5)", **QUICK}
    whole = medianrl.train(**options)
    medianrl.train(**options, out="run", callback=lambda result: result.round == 2)
    np.testing.assert_array_equal(medianrl.resume("run").params, whole.params)
    assert main(["evaluate", "run", "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] == whole.evaluate(3).mean()
    assert 0 < medianrl.certify("run", episodes=20, return_range=(8, 500)).bound < 500
    assert main(["export", "run", "--onnx", "own.onnx", "--policy", options["policy"]]) == 0

    file = whole.policy.save("saved.safetensors")
    with pytest.raises(InputError, match="give its factory"):
        medianrl.load_policy(file)
    with pytest.raises(
        InputError,
        match=r"parameter 1.weight, this module has the shape \[9, 4\], and the run's has the shape \[5, 4\]",
    ):
        medianrl.load_policy(file, policy=wider)
    assert medianrl.train(**options, init=file).policy.model.shapes == whole.policy.model.shapes

    stored = Path("run/options.toml")
    stored.write_text(stored.read_text().replace("own_network:make", "torch.nn:Linear"))
    for use in (medianrl.load_run("run").evaluate, lambda: medianrl.resume("run")):
        with pytest.raises(InputError, match=r"policy: the run folder names 'torch.nn:Linear'"):
            use()


@pytest.mark.slow
def test_a_sweep_takes_networks_as_an_axis(tmp_path):
    shared = {"hidden": [4], "agents": 3, "steps_per_agent": 64, "horizon": 20}
    sweep = medianrl.sweep(
        grid={"policy": ["gru", small]}, **shared, seeds=1, evaluation_episodes=2, workers=1, out=tmp_path / "s"
    )
    assert [row["status"] for row in sweep.results()] == ["done"] * 2


@pytest.mark.slow
def test_nothing_else_needs_pytorch(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import medianrl
medianrl.train(init=lambda observation: 0, horizon=5, rounds=1)
medianrl.train(policy="gru")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("this needs medianrl's extra 'torch': pip install 'torch'\n")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("policy", "layout"), [("gru", MIXED), ("cnn", MIXED), (Remembering, Layout.vector(3))])
def test_a_gpu_gives_the_same_gradients(policy, layout):
    rows, gradients = layout.made_up(40, np.random.default_rng(0))[None], []
    for device in ("cpu", "cuda"):
        model = Module.of(policy, layout, Discrete(2), device, (5, 4))
        outputs, pull_back = model.forward(random_policy(model), rows, History(np.arange(40)[None] % 9 > 0))
        gradients.append(pull_back(outputs))
    np.testing.assert_allclose(*gradients, atol=2e-3 * abs(gradients[0]).max())
