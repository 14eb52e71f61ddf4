import re
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from scipy import stats

import medianrl
from medianrl.compiled import check_env
from medianrl.engine.noise import episode_keys
from medianrl.envs.compiled import compiled_task
from medianrl.envs.stepping import OnLanes

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs it as a script in an empty folder, and returns the numbers that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return [float(number) for number in re.findall(r"-?\d[\d.e-]*", capsys.readouterr().out)]

    return run


@pytest.mark.slow
def test_pendulum_learns_to_swing_up(run_example):
    assert run_example("pendulum")[0] > -700  # random actions earn about -1200
    assert Path("pendulum.gif").read_bytes().startswith(b"GIF89a")


def test_pendulum_steps_like_gymnasium():
    env, reference = runpy.run_path(str(EXAMPLES / "pendulum.py"))["PENDULUM"], gymnasium.make("Pendulum-v1").unwrapped
    assert check_env(env, episodes=32).differing == 0
    task, rng, keys = compiled_task(env, [{}], None), np.random.default_rng(0), episode_keys(0, 0, 0, 500)
    lanes, states, torques = OnLanes(task.env, task.settings[0]), rng.uniform(-8, 8, (2, 500)), rng.uniform(-2, 2, 500)
    results, starts = lanes.step(states, torques[None], keys, 0), []
    for index, seen in enumerate(lanes.observe(results[:2]).T):
        reference.reset(seed=index)
        starts.append(reference.state)
        reference.state = states[:, index]
        observation, reward, terminated, _, _ = reference.step(torques[[index]])
        np.testing.assert_allclose([*seen, *results[2:, index]], [*observation, reward, terminated], atol=1e-5)
    assert stats.ks_2samp(lanes.reset(keys).T, starts).pvalue.min() > 1e-3


@pytest.mark.slow
def test_the_onnx_thermostat_heats_a_cold_room(run_example):
    cold, right, warm = run_example("to_onnx")
    assert (cold > 4, cold > right > warm, warm < 0.5) == (True, True, True)


@pytest.mark.slow
def test_reputation_withstands_what_breaks_the_mean(run_example):
    mean, reputation, suspect, trend = run_example("own_rule_and_attack")
    assert (mean < 50, reputation > 400, suspect in (7, 8, 9), trend > 0) == (True, True, True, True)


def test_every_machine_of_the_fleet_improves(run_example):
    first, *later = run_example("fleet")
    assert later[::2] == [0, 1, 2, 3]
    assert min(later[1::2]) > first / 3


@pytest.mark.slow
def test_training_improves_on_the_thermostat(run_example):
    thermostat, clone, trained, *suspects = run_example("better_controller")
    assert (clone, trained < 0.95 * thermostat, suspects) == (pytest.approx(thermostat, rel=0.05), True, [7, 8, 9])


@pytest.mark.slow
def test_three_own_pieces_in_one_sweep(monkeypatch, tmp_path):
    monkeypatch.chdir(EXAMPLES)
    for name in ("own_algorithm", "own_root_rule", "own_reward_attack"):
        assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 40
    results = medianrl.sweep("own-pieces.toml", seeds=1, workers=1, out=tmp_path).results()
    worst = {
        row["method"]: min(each["return"] for each in results if each["method"] == row["method"]) for row in results
    }
    assert (worst.pop("mean") < 200, min(worst.values()) > 400) == (True, True)
    assert {row["method"] for row in results if row["opposed"] is not None} == {"best aligned"}
