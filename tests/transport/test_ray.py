"""Training and sweeping on a Ray cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from fleet_rig import tools

import medianrl
from medianrl.core import source_files
from medianrl.transport import ray as ray_pool

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("ray"),
    # Ray leaves files and processes to the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:Tip:FutureWarning"),
]

WALK = """
import os, pathlib, gymnasium, numpy as np

class Walk(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-99, 99, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, broken=False):
        from stride import STRIDE
        self.stride, self.broken = STRIDE, broken
        self.goal = float(pathlib.Path(__file__).with_name("goal.txt").read_text())
        assert ("MEDIANRL_POOL" in os.environ) != __file__.startswith({folder!r}), "a worker used the shared disk"

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.normal(size=1).astype(np.float32)
        return self.at, {{}}

    def step(self, action):
        if self.broken:
            raise OSError("unplugged")
        self.at = self.at + np.float32(self.stride * (2 * action - 1))
        return self.at, -abs(float(self.at[0]) - self.goal), False, False, {{}}

gymnasium.register("Walk-v0", "walking:Walk", max_episode_steps=5)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("walking", "stride", "crashing"):
        sys.modules.pop(name, None)


def write_walk():
    Path("walking").mkdir()
    Path("walking/__init__.py").write_text(WALK.format(folder=str(Path.cwd())))
    Path("walking/goal.txt").write_text("2")
    Path("stride.py").write_text("STRIDE = 0.5")


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def assert_same(run, local):
    assert run.params.tobytes() == local.params.tobytes()
    assert np.any(run.params)
    for column in ("return", "steps"):
        np.testing.assert_array_equal(run.metrics[column], local.metrics[column])


def test_the_command_matches_a_local_run_and_binds_nothing(cluster, cli):
    Path("m.json").write_text(
        json.dumps({"start": [1], "transitions": [[[1], [1]]], "rewards": [[0, 1]], "horizon": 3})
    )
    # Three groups for each agent, which no even split of the agents gives.
    status, *_ = cli(
        *f"train --env m.json --agents 3 --episodes 300 --rounds 3 --out run --ray {cluster.address}".split()
    )
    assert (status, ray.is_initialized()) == (0, False)
    assert_same(medianrl.load_run("run"), medianrl.train(env="m.json", agents=3, episodes=300, rounds=3))
    assert medianrl.resume("run", rounds=4).options.ray is None


def test_the_pool_asks_for_more_cpus_than_there_are_and_uses_them_when_they_come(cluster):
    def waiting():
        return sum(actor["State"] == "PENDING_CREATION" for actor in ray._private.state.actors().values())

    handler = signal.getsignal(signal.SIGTERM)
    with closing(ray_pool.RayPool(cluster.address, None, lambda: nullcontext(lambda _: os.getpid()))) as pool:
        assert signal.getsignal(signal.SIGTERM) == handler  # Ray's own handler would cut a clean-up short

        def workers():
            return set(pool.map(range(pool.size), ray_pool.raise_failure))

        tools.wait_until(lambda: len(workers()) == waiting() == 2)  # an autoscaler acts on those that wait
        third = cluster.add_node(num_cpus=1, object_store_memory=80_000_000)
        tools.wait_until(lambda: len(workers()) == waiting() == 3)
    cluster.remove_node(third)


def test_a_users_package_travels_and_a_failing_agent_is_dropped(cluster, caplog):
    write_walk()
    lock = threading.Lock()  # a rule need not pickle
    options = {"env": "walking:Walk-v0", "agents": 3, "episodes": 6, "rounds": 3, "hidden": [4]}
    options |= {"agent_env_args": [{}, {"broken": True}, {}], "aggregator": lambda rows: lock and rows.mean(axis=0)}
    run = medianrl.train(**options, ray=cluster.address)
    assert "agent 1 failed in round 1: OSError: unplugged" in caplog.text
    assert_same(run, medianrl.train(**options, workers=1))


def test_a_script_with_a_compiled_environment_needs_no_main_guard(cluster):
    Path("script.py").write_text(f"""
import medianrl
from medianrl.compiled import CompiledEnv, Discrete

def double(x):
    return 2 * x

env = CompiledEnv(lambda c, noise: (1.0,), lambda s, a, c, noise: (s, double(a[0]), 0.0), Discrete(2), 4)
here, there = (medianrl.train(env=env, rounds=3, workers=1, ray=ray) for ray in (None, "{cluster.address}"))
print(here.params.tobytes() == there.params.tobytes(), there.params.any())
""")
    assert subprocess.check_output([sys.executable, "script.py"], text=True).split() == ["True", "True"]


def test_ray_client_works_also_with_a_connection_of_the_callers_thread(cluster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("script.py").write_text(f"""
import medianrl, ray

def bits(**options):
    return medianrl.train(rounds=2, workers=1, **options).params.tobytes()

first = bits(ray="ray://127.0.0.1:{port}")
with ray.init("ray://127.0.0.1:{port}", allow_multiple=True):
    print(first == bits(ray="auto") == bits())
""")
    words = f"-m ray.util.client.server --address {cluster.address} --host 127.0.0.1 --port {port} --mode legacy"
    with subprocess.Popen([sys.executable, *words.split()]) as server:
        try:
            tools.wait_until(lambda: is_listening(port))
            assert subprocess.check_output([sys.executable, "script.py"], text=True).split() == ["True"]
        finally:
            server.kill()


def test_a_sweep_matches_a_local_one_and_a_crash_fails_alone(cluster, monkeypatch):
    monkeypatch.setattr(ray_pool, "_ATTEMPTS", 2)
    Path("crashing.py").write_text("import os\ndef die(view): os._exit(1)\ndef flip(view): return -view.own")
    medianrl.train(rounds=1, out="first")
    options = {"init": "first", "rounds": 3, "byzantine": 2, "seeds": 1, "out": "out"}
    found = medianrl.sweep(**options, grid={"attack": ["crashing:die", "crashing:flip"]}, ray=cluster.address)
    died, done = found.results()
    assert (died["status"], "Ray worker died 2 times" in died["cause"]) == ("failed", True)
    local = medianrl.train(init="first", rounds=3, byzantine=2, attack="crashing:flip")
    assert done["return"] == local.evaluate().mean()
    again = medianrl.sweep(**options, grid={"attack": ["crashing:flip"]}, callback=pytest.fail)
    assert again.results() == [done]


def test_a_node_with_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(ray_pool, "own_digest", lambda: b"another")
    with pytest.raises(medianrl.InputError, match="another version"):
        medianrl.train(ray=cluster.address, workers=1)
    assert not ray.is_initialized()


def test_a_run_survives_a_worker_and_a_node_within_the_callers_connection(cluster, caplog, monkeypatch):
    pools, resize = set(), ray_pool.RayPool.resize
    monkeypatch.setattr(ray_pool.RayPool, "resize", lambda pool: pools.add(pool) or resize(pool))

    def workers_of(node):
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [child for child in raylet.children() if "ray::RayResponder" in child.cmdline()[0]]

    def strike(result):
        if result.round in (3, 20):  # a run goes ahead with the first worker that is up
            tools.wait_until(lambda: sum(worker.is_up for pool in pools for worker in pool.workers) == 2)
        if result.round == 3:
            (worker,) = workers_of(cluster.head_node)
            worker.kill()
        if result.round == 20:
            (worker,) = workers_of(cluster.second)
            cluster.remove_node(cluster.second, allow_graceful=False)
            with suppress(psutil.NoSuchProcess):  # or it would answer for another second, and see the run out
                worker.kill()

    options = {"rounds": 40, "byzantine": 3, "attack": "random-action"}
    with ray.init(cluster.address):
        run = medianrl.train(**options, ray="auto", callback=strike)
        assert ray.get(ray.put(7)) == 7
    assert caplog.text.count("lost a Ray worker") >= 2
    assert_same(run, medianrl.train(**options))


@pytest.mark.parametrize("command", [["train"], ["sweep", "s.toml"]])
def test_a_wrong_address_is_refused(cli, monkeypatch, command):
    Path("s.toml").write_text("seeds = 1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", unreachable)
        nobody = f"no cluster answers at {unreachable}"
        for address, message in {unreachable: nobody, "auto": nobody, "head": "HOST:PORT", "a:b": "HOST:PORT"}.items():
            status, _, errors = cli(*command, "--ray", address)
            assert (status, message in errors) == (2, True)


def test_what_cannot_travel_is_refused(cluster, monkeypatch):
    with pytest.raises(medianrl.InputError, match="one_instance"):
        medianrl.train(env="gymnasium:CartPole-v1", one_instance=True, ray=cluster.address)
    monkeypatch.setattr(source_files, "_MOST_SENT", 10)
    Path("stride.py").write_text("def flip(view): return -view.own")
    with pytest.raises(medianrl.InputError, match="your modules hold over"):
        medianrl.train(byzantine=1, attack="stride:flip", ray=cluster.address)
