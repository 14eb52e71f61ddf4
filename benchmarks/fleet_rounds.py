"""An empty round of `serve` beside an empty round of plain Ray tasks.

In both, each agent gets the default CartPole policy and at once returns a vector of its size. Ours also pays for TLS,
admission, the median and the step. Ray starts a cluster of its own on this machine.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from fleet_tools import CARTPOLE, constant_report, free_address, python

import medianrl
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.certificates import load_identity
from medianrl.transport.grpc.client import Client

WARM_UP, PARAMETERS = 20, 386


class Idler:
    hello = CARTPOLE

    def __init__(self, agent):
        self._gradient = np.random.default_rng(agent).normal(size=PARAMETERS)

    def accept(self, settings):
        pass

    def answer(self, call):
        return constant_report(call, gradient=self._gradient) if call.startswith(wire.TRAINING) else wire.RESULT


def crowd(address, keys, first, step, agents):
    numbers = range(int(first), int(agents), int(step))

    def attend(agent):
        identity = load_identity(Path(keys) / f"agent-{agent}", "agent")
        return Client(address, identity, 2**20, 120, lambda: False).run(Idler(agent))

    with ThreadPoolExecutor(len(numbers)) as pool:
        sys.exit(not all(pool.map(attend, numbers)))


def over_grpc(agents, rounds, processes):
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        keys, address = medianrl.credentials(Path(root) / "keys", agents=agents).folder, free_address()
        for first in range(processes := min(processes, agents)):
            stack.enter_context(python(__file__, "--crowd", address, keys, first, processes, agents))
        metrics = medianrl.serve(listen=address, credentials=keys / "server", rounds=WARM_UP + rounds).metrics
    if metrics["reports"].min() < agents:
        raise SystemExit("some reports were missing")
    return np.diff(metrics["seconds"])[WARM_UP:]


@contextmanager
def ray_kept_at_home():
    """Otherwise Ray asks a cloud's metadata service about the host, and finds its own address through a public one."""
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with patch.dict(os.environ, settings, HOME=home, USERPROFILE=home, RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0"):
            yield


@ray_kept_at_home()
def over_ray(agents, rounds):
    import ray

    @ray.remote
    def report(params):
        return np.zeros_like(params)

    params, times = np.zeros(PARAMETERS), []
    with ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="error"):
        for _ in range(WARM_UP + rounds):
            ray.get([report.remote(params) for _ in range(agents)])
            times.append(time.perf_counter())
    return np.diff(times)[WARM_UP:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="for our agents; Ray has one per core")
    parser.add_argument("--crowd", nargs=5, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.crowd:
        crowd(*asked.crowd)

    print("| agents | gRPC, ms | Ray tasks, ms | ratio |\n| --- | --- | --- | --- |")
    for agents in asked.agents:
        ours = 1000 * np.median(over_grpc(agents, asked.rounds, asked.processes))
        theirs = 1000 * np.median(over_ray(agents, asked.rounds))
        print(f"| {agents} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
