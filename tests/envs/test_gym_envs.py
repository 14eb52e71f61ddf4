"""Environments as people write them: odd but right ones are played rightly, and mistakes are named."""

import itertools
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gym_envs import TINY, Counting, Traced
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import medianrl
from medianrl.envs.catalogue import open_task
from medianrl.options.schema import Options

ONCE = TINY | {"agents": 1, "episodes": 2, "rounds": 1}


def horizon_of(env):
    with closing(open_task(Options(env=env))) as task:
        return task.horizon


@pytest.mark.parametrize(
    ("length", "horizon", "played", "warnings"), [(None, None, 10_000, 1), (10_000, None, 10_000, 0), (None, 9, 9, 0)]
)
def test_only_a_cut_by_the_default_horizon_is_reported(length, horizon, played, warnings, caplog):
    run = medianrl.train(env=lambda: Counting(length), horizon=horizon, **ONCE | {"episodes": 1, "rounds": 2})
    assert (run.metrics["return"].tolist(), caplog.text.count("horizon: ")) == ([played] * 2, warnings)


def test_a_stored_default_horizon_is_reported_too(monkeypatch, caplog):
    monkeypatch.setitem(gymnasium.registry, "Long-v0", gymnasium.envs.registration.EnvSpec("Long-v0", Counting))
    run = medianrl.train(env="Long-v0", **ONCE)
    gymnasium.registry["Long-v0"].kwargs["length"] = None
    assert (run.evaluate(1).tolist(), caplog.text.count("horizon: ")) == ([10_000], 1)


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
@pytest.mark.parametrize(("given", "limit"), [({}, 500), ({"max_episode_steps": 800}, 800)])
def test_a_vector_environments_time_limit(mode, given, limit):
    assert horizon_of(lambda: gymnasium.make_vec("CartPole-v1", 2, mode, **given)) == limit


def test_the_longest_time_limit_of_the_members_counts():
    members = [lambda limit=limit: wrappers.TimeLimit(Counting(None), limit) for limit in (4, 7)]
    assert horizon_of(lambda: wrappers.vector.ClipReward(SyncVectorEnv(members), 0, 1)) == 7


@pytest.mark.parametrize("one_instance", [False, True])
def test_an_environment_may_need_the_main_thread(one_instance):
    class Alarmed(Counting):
        def step(self, action):
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            return super().step(action)

        def __init__(self):
            super().__init__()
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))

    run = medianrl.train(env=Alarmed, one_instance=one_instance, **TINY | {"workers": 2})
    assert (run.dropped, run.evaluate(1).tolist()) == ({}, [3])


@pytest.mark.parametrize("options", [{"workers": 1}, {}, {"algorithm": "byzpg"}], ids=str)
def test_a_single_instance_stays_on_the_thread_that_made_it(options, caplog):
    class Logging(Counting):
        def __init__(self):
            super().__init__()
            self.database = sqlite3.connect(":memory:")

        def step(self, action):
            self.database.execute("select 1")
            return super().step(action)

        def close(self):
            self.database.close()

    run = medianrl.train(env=Logging, one_instance=True, **TINY | {"agents": 3, "workers": 2} | options)
    assert (run.dropped, run.evaluate(1).tolist(), "failed" in caplog.text) == ({}, [3], False)


def test_one_worker_keeps_single_instances_in_the_calling_thread():
    threads = set()
    medianrl.train(env=lambda: threads.add(threading.current_thread()) or Counting(), one_instance=True, **TINY)
    assert threads == {threading.current_thread()}


def test_the_default_horizon_is_not_what_memory_is_planned_for(monkeypatch):
    monkeypatch.setattr("medianrl.core.machine.free_memory", lambda: 150e6)
    medianrl.train(env=Counting, hidden=(64, 64), **ONCE)
    with pytest.raises(medianrl.InputError, match="recording episodes of 9,000 steps"):
        medianrl.train(env=Counting, hidden=(64, 64), horizon=9000, **ONCE)


def test_single_instances_play_at_once():
    meeting = threading.Barrier(3, timeout=60)

    class Waiting(Counting):
        def step(self, action):
            meeting.wait()
            return super().step(action)

    assert medianrl.train(env=Waiting, one_instance=True, **TINY | {"agents": 3, "workers": 2}).dropped == {}


class Drift(Counting):
    """Its place is in `world`, and `sensor` adds to what it shows."""

    def __init__(self, world, sensor=lambda: 0, length=5):
        super().__init__(length)
        self.world, self.sensor = world, sensor

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.place = self.np_random.normal()
        return np.array([self.world.place]), {}

    def step(self, action):
        self.world.place += action - 0.5
        return np.array([self.world.place + self.sensor()]), *super().step(action)[1:]


WORLD, NOISE = SimpleNamespace(), np.random.default_rng(0)


@pytest.mark.parametrize(
    "env",
    [
        lambda: Drift(WORLD),
        lambda: Drift(WORLD, length=1),
        lambda: Drift(WORLD, lambda: NOISE.normal(0, 1e-3)),
        lambda: SyncVectorEnv([lambda: Drift(WORLD)] * 2),
    ],
)
def test_a_shared_simulator_is_refused(env):
    with pytest.raises(medianrl.InputError, match=r"share one simulator.*one_instance"):
        medianrl.train(env=env, **TINY)


def test_a_single_simulator_works_with_one_instance():
    assert medianrl.train(env=lambda: Drift(WORLD), one_instance=True, **ONCE).dropped == {}


class SeedsNumPy(Drift):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)


class OnTheClock(Counting):
    """Each step takes a second of `clock`."""

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def reset(self, **settings):
        self.began = self.clock.now
        return super().reset(**settings)

    def step(self, action):
        self.clock.now += 1
        return np.array([self.clock.now - self.began]), *super().step(action)[1:]


@pytest.mark.parametrize(
    "env",
    [
        lambda: Drift(SimpleNamespace(), NOISE.normal),
        lambda: Drift(SimpleNamespace(), lambda: NOISE.random() < 0.08),
        lambda: Drift(SimpleNamespace(), itertools.count().__next__),
        lambda: Drift(SimpleNamespace(), itertools.cycle([1] + [0] * 15).__next__),
        lambda: SeedsNumPy(SimpleNamespace(), lambda: np.random.normal()),  # noqa: NPY002
    ],
)
def test_chance_and_memory_are_not_taken_for_sharing(env):
    run = medianrl.train(env=env, **ONCE)
    assert [run.evaluate(2)[0] for _ in range(10)] == [5] * 10


def test_running_on_the_clock_is_not_taken_for_sharing(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("medianrl.sampling.gym_sharing.time", clock)
    assert medianrl.train(env=lambda: OnTheClock(clock), **ONCE).dropped == {}


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("place", ["plain", "vector", SyncVectorEnv, AsyncVectorEnv])
def test_running_statistics_are_refused(name, place):
    def plain():
        return wrappers.TimeLimit(getattr(wrappers, name)(Counting()), 5)

    def vector():
        return getattr(wrappers.vector, name)(SyncVectorEnv([Counting]))

    with pytest.raises(medianrl.InputError, match=name):
        medianrl.train(env={"plain": plain, "vector": vector}.get(place, lambda: place([plain])), **TINY)


def test_frozen_statistics_are_accepted():
    def env():
        frozen = wrappers.NormalizeObservation(Counting())
        frozen.update_running_mean = False
        return frozen

    assert medianrl.train(env=env, **ONCE).dropped == {}


PAIR, GOOD = spaces.Box(-9, 9, (2,)), (1.0, False, False, {})
ARM = spaces.Dict(joints=spaces.Box(-9, 9, (2, 3)), mode=spaces.Discrete(2))


@pytest.mark.parametrize(
    ("space", "result", "message"),
    [
        (PAIR, None, "step must return (observation, reward, terminated, truncated, info), not NoneType"),
        (PAIR, (np.ones(2), 1.0, False, {}), "not 4 values"),
        (PAIR, (np.ones(2), np.ones(2), *GOOD[1:]), "reward has shape (2,), not ()"),
        (PAIR, (np.ones(2), None, *GOOD[1:]), "reward must be numeric, not None"),
        (PAIR, (np.ones(2), "1", *GOOD[1:]), "reward must be numeric, not '1'"),
        (PAIR, (np.ones(2), 1.0, np.ones(2, bool), False, {}), "terminated has shape (2,), not ()"),
        (PAIR, (np.ones(2), 1.0, False, {"late": 1}, False), "truncated must be numeric, not {'late': 1}"),
        (PAIR, (None, *GOOD), "observation must be numeric, not None"),
        (PAIR, (1, *GOOD), "observation has shape (), not (2,)"),
        (PAIR, (np.ones(1), *GOOD), "observation has shape (1,), not (2,)"),
        (PAIR, ([[1, 2]], *GOOD), "observation has shape (1, 2), not (2,)"),
        (PAIR, ([1, [2]], *GOOD), "observation has rows of different lengths"),
        (spaces.Discrete(2), (None, *GOOD), "observation must be numeric, not None"),
        (ARM, ({"joints": np.ones((3, 2)), "mode": 0}, *GOOD), "observation['joints'] has shape (3, 2), not (2, 3)"),
        (ARM, ({"joints": np.ones((2, 3))}, *GOOD), "observation['mode'] is missing"),
        (ARM, (np.ones(7), *GOOD), "observation['joints'] is missing"),
    ],
)
def test_a_mistake_in_a_step_is_named(space, result, message):
    class Mistaken(Counting):
        observation_space = space

        def reset(self, **settings):
            return space.sample(), {}

        def step(self, action):
            return result

    with pytest.raises(medianrl.AgentFailure) as failure:
        medianrl.train(env=Mistaken, **ONCE)
    assert message in str(failure.value)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("reset", lambda result: result[0], "reset must return (observation, info), not ndarray"),
        ("reset", lambda result: (result[0].T, {}), "observation has shape (1, 3), not (3, 1)"),
        ("step", lambda result: (result[0].T, *result[1:]), "observation has shape (1, 3), not (3, 1)"),
        ("step", lambda result: (result[0], 1.0, *result[2:]), "reward has shape (), not (3,)"),
        ("step", lambda result: result[:4], "not 4 values"),
    ],
)
def test_a_mistake_in_a_vector_environment_is_named(method, change, message):
    def env():
        vector = SyncVectorEnv([Counting] * 3)
        right = getattr(vector, method)
        setattr(vector, method, lambda *actions, **settings: change(right(*actions, **settings)))
        return vector

    with pytest.raises(medianrl.AgentFailure) as failure:
        medianrl.train(env=env, **ONCE)
    assert message in str(failure.value)


def test_a_vector_environment_gets_actions_of_its_type():
    kinds = set()

    class Narrow(Counting):
        action_space = spaces.Discrete(2, dtype=np.int32)

    class Watching(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            kinds.add(actions.dtype.name)
            return super().step(actions)

    medianrl.train(env=lambda: Watching(SyncVectorEnv([Narrow] * 2)), **ONCE)
    assert kinds == {"int32"}


def test_a_constructor_changes_only_its_own_copy_of_the_arguments(tmp_path):
    def env(plan, rates, settings):
        rates += 1
        settings.extra += 1
        return Counting(plan["lengths"].pop() + settings.extra, rates[0])

    given = {"plan": {"lengths": [9, 3]}, "rates": np.ones(1), "settings": SimpleNamespace(extra=0)}
    run = medianrl.train(env=env, env_args=given, out=tmp_path, **TINY)
    assert run.metrics["return"].tolist() == [8, 8]
    assert (given["plan"], given["rates"][0], given["settings"].extra) == ({"lengths": [9, 3]}, 1, 0)
    assert medianrl.load_run(tmp_path).options.env_args["plan"] == {"lengths": [9, 3]}


def test_handles_among_the_arguments_are_shared():
    table, got = np.broadcast_to(1.0, 3), []
    handles = [threading.Lock(), SimpleNamespace(close=None), np.random.default_rng(0), Counting().step, table]
    medianrl.train(env=lambda parts: got.append(parts) or Counting(), env_args={"parts": handles}, **ONCE)
    assert all(parts is not handles and list(map(id, parts)) == list(map(id, handles)) for parts in got)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "one_instance": True}], ids=str)
@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_an_exit_is_a_failure(method, options):
    env = type("Leaving", (Counting,), {method: lambda *arguments, **settings: sys.exit(0)})
    with pytest.raises((medianrl.AgentFailure, medianrl.InputError), match=r"called sys.exit\(0\)"):
        medianrl.train(env=env, **TINY | options)


@pytest.mark.slow
def test_an_exit_in_a_worker_is_a_failure(tmp_path):
    arguments = {"folder": tmp_path, "parent": os.getpid(), "elsewhere": "exit"}
    run = medianrl.train(env=Traced, env_args=arguments, agents=3, episodes=2, rounds=1, workers=2)
    assert "failed: RuntimeError: it called sys.exit(0)" in " ".join(map(str, run.agents.dropped[0]))


def test_an_exit_while_closing_loses_nothing(caplog):
    env = type("Leaving", (Counting,), {"close": lambda self: sys.exit(0)})
    assert (medianrl.train(env=env, **TINY).stopped, "failed to close" in caplog.text) == ("rounds", True)


@pytest.mark.parametrize(("handler", "status"), [(signal.SIG_DFL, 143), (lambda *_: sys.exit(0), 0)])
def test_a_signal_during_a_step_ends_the_run(handler, status):
    class Ended(Counting):
        def step(self, action):
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SystemExit) as ending:
            medianrl.train(env=Ended, **TINY)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert ending.value.code == status


KNOTS = """
import gym_envs

class Knot:
    alive = most = 0

    def __init__(self):
        self.me, Knot.alive, Knot.most = self, Knot.alive + 1, max(Knot.most, Knot.alive)

    def __del__(self):
        Knot.alive -= 1

class Tangled(gym_envs.Counting):
    def step(self, action):
        Knot()
        return super().step(action)

    def close(self):
        print("most", Knot.most)
"""


@pytest.mark.slow
def test_the_command_collects_an_environments_cycles(tmp_path):
    (tmp_path / "knots.py").write_text(KNOTS)
    words = ["train", "--env", "knots:Tangled", "--env-args", "length=500", "--rounds", "1", "--workers", "1"]
    paths = os.pathsep.join([str(Path(__file__).parents[1] / "support"), str(Path(medianrl.__file__).parents[1])])
    command = [sys.executable, "-c", "from medianrl.cli.main import program; program()", *words]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, text=True, capture_output=True)
    most = max(int(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("most"))
    assert 0 < most < 5000  # of tens of thousands
