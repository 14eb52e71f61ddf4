"""Devices with their learners' processes, on a real server."""

import time
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from fleet_rig import rig as rig
from fleet_rig import tools
from gymnasium import spaces

import medianrl
from medianrl import InputError
from medianrl.core.spaces import Box, Layout
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy

SPACES = {"observation_space": spaces.Box(-9, 9, (1,)), "action_space": spaces.Box(-1, 1, (1,))}


def device(rig, agent=0, **options):
    own = {"credentials": rig.keys / f"agent-{agent}", "out": rig.root / f"state-{agent}", "fallback": np.zeros_like}
    return medianrl.Device(rig.address, **SPACES | own | options)


def stored(folder, inputs=1):
    folder.mkdir()
    model = MLP(Layout.vector(inputs), (), Box((-1,), (1,)))
    return Policy(model, np.r_[[0.5] * inputs, 0, -9]).save(folder / "policy.safetensors")


@pytest.mark.slow
def test_devices_learn_at_their_own_pace_and_outlive_everything(rig):
    """The plant pays for copying its reading. The third device runs at a third of the speed."""
    (rig.root / "plant.json").write_text(
        '{"observations": {"parts": [{"shape": [1]}]}, "actions": {"low": [-1], "high": [1]}, "horizon": 32}'
    )
    out, rng, rounds, last = rig.root / "run", np.random.default_rng(0), [], []
    options = {"forever": True, "rounds": None, "episodes": None, "spaces": rig.root / "plant.json", "out": out}
    options |= {"hidden": (), "step_size": 0.02, "gamma": 0, "log_info": "error"}

    def serving(until):
        last[:] = [until]
        return rig.serving(**options, callback=lambda result: rounds.append(result.round) or result.round >= last[0])

    def control(until):
        for step in range(100_000):
            for own in devices[: 2 + (step % 3 == 0)]:
                reading = rng.uniform(-1, 1, 1) if rng.random() > 0.02 else np.full(1, np.nan)
                error = float(np.nan_to_num(own.act(reading) - reading)[0] ** 2)
                own.record(np.zeros(1), -error, False, False, {"error": error, "other": "text"})
            time.sleep(0.001)
            if until():
                return
        raise TimeoutError

    with ExitStack() as stack:
        known = set(psutil.Process().children())
        devices = [stack.enter_context(device(rig, agent)) for agent in range(3)]
        assert (devices[0].act([0.3]), devices[0].version) == (0, None)
        control(until=(server := serving(25)).done)
        run = server.result()
        # Timing decides which steps are learnt from, so the bounds are wide. Doing nothing has an error of 0.37.
        readings = np.linspace(-1, 1, 21)[:, None]
        assert np.square([run.policy.act(own, greedy=True) - own for own in readings]).mean() < 0.15
        assert run.metrics["return"][-5:].mean() > run.metrics["return"][:3].mean() / 2
        np.testing.assert_allclose(run.agents.info["error"][-1], -run.agents.returns[-1] / 32, rtol=1e-4)
        assert (run.agents.dropped[-15:, 2] == "").mean() > 0.3
        assert not run.agents.suspects().keys() - {2}

        for learner in set(psutil.Process().children()) - known:
            learner.kill()
        server = serving(10_000)
        control(until=lambda: rounds[-1] > 27)
        medianrl.rollback(out, to=16)  # with the plants standing still, so that no round can end
        tools.wait_until(lambda: [own.version for own in devices] == [16] * 3)
        np.testing.assert_array_equal(
            devices[0].policy.params, medianrl.load_policy(out / "versions/16.safetensors").params
        )
        assert (medianrl.status(out).healthy, devices[0].problem) == (True, None)
        last[0] = 0
        control(until=server.done)
    with device(rig, fallback=None) as again:
        assert again.version == devices[0].version
        assert again.act([0.3], greedy=True) == devices[0].policy.act([0.3], greedy=True)


@pytest.mark.slow
def test_a_device_that_is_refused_says_why_and_goes_on_acting(rig):
    pendulum = {"observation_space": spaces.Box(-9, 9, (3,)), "action_space": spaces.Box(-2, 2, (1,))}
    server = rig.serving(
        env="Pendulum-v1", quorum=1, deadline=0.2, callback=lambda result: bool(own.problem), rounds=9999
    )
    with device(rig, **pendulum, fallback=lambda observation: [1.5]) as own:
        rig.join(1, env="Pendulum-v1")
        server.result(60)
        assert "a Device learns with ppo" in own.problem
        assert own.act(np.zeros(3)) == [1.5]


def test_without_a_server_it_acts_with_its_stored_policy_or_its_fallback(rig):
    stored(rig.root / "state-0")
    with device(rig, fallback=lambda observation: 2 * np.array(observation or [0.25])) as own:
        assert own.act([1.0]) == pytest.approx(0.5, abs=0.01)
        assert own.act(None) == 0.5
        own.act([-1.0])
        assert own.act([np.nan]) == pytest.approx(-0.5, abs=0.01)  # the fallback's NaN never reaches the plant
        own.record(None, None)
        with pytest.raises(InputError, match=r"observation has shape \(2,\), not \(1,\)"):
            own.act([1.0, 2.0])
        with pytest.raises(InputError, match="record: reward must be numeric"):
            own.record([0.0], "1")
        with pytest.raises(InputError, match="another process is writing"):
            device(rig)
    with device(rig, 1, fallback=lambda observation, mask: [observation[0] * mask]) as own:
        assert own.act([0.5], mask=-1) == own.act(None, mask=1) == [-0.5]


def test_mistakes_are_named(rig, trained):
    stored(rig.root / "wide", inputs=2)
    file = stored(rig.root / "cut")
    file.write_bytes(file.read_bytes()[:-3])
    for options, message in [
        ({"out": rig.root / "wide"}, "2 numbers"),
        ({"out": rig.root / "cut", "fallback": None}, "cannot be read"),
        ({"out": trained.options.out}, "is a run folder"),
        ({"fallback": 0}, "fallback: must be a function"),
        ({"action_space": spaces.Text(3)}, "Device: the action space"),
        ({"credentials": rig.keys / "server"}, "not for any agent"),
        ({"credential": "keys"}, "did you mean 'credentials'"),
        ({"attack": "random-action"}, "plays steps of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            device(rig, **options)
    with device(rig, fallback=None) as own, pytest.raises(InputError, match="there is no policy yet"):
        own.act([0.0])
