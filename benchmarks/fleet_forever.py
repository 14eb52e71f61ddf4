"""A server without end, over 100,000 rounds: its memory, its folder, and the time to resume. The agents send noise."""

import argparse
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import psutil
from fleet_tools import Puppet, constant_report, free_address, python

import medianrl
from medianrl.transport.grpc import wire


def agent(address, folder):
    rng = np.random.default_rng()
    while True:
        with Puppet(address, folder) as puppet, suppress(grpc.RpcError):
            for call_id, call in puppet.calls():
                is_round = call.startswith(wire.TRAINING)
                puppet.send(wire.frame(call_id, constant_report(call, rng.normal(size=10)) if is_round else b""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100_000)
    parser.add_argument("--agents-of", nargs=2, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.agents_of:
        for folder in Path(asked.agents_of[1]).glob("agent-*"):
            threading.Thread(target=agent, args=(asked.agents_of[0], folder)).start()
        return
    with tempfile.TemporaryDirectory() as root:
        keys, out, address = (
            medianrl.credentials(Path(root, "keys"), agents=3).folder,
            Path(root, "run"),
            free_address(),
        )
        options = {"forever": True, "episodes": 1, "hidden": (), "listen": address, "credentials": keys / "server"}
        sizes = []

        def watch(result):
            if result.round % (asked.rounds // 10) == 0:
                sizes.append(psutil.Process().memory_info().rss / 1e6)
                stored = sum(file.stat().st_size for file in out.rglob("*.*")) / 1e6
                checkpoint = (out / "checkpoint.safetensors").stat().st_size / 1e3
                words = f"memory {sizes[-1]:.1f} MB, folder {stored:.2f} MB, checkpoint {checkpoint:.1f} kB"
                print(f"round {result.round:,}: {words}", flush=True)
            return result.round >= asked.rounds

        with python(__file__, "--agents-of", address, keys):
            medianrl.serve(**options, out=out, callback=watch)
            began, times = time.perf_counter(), []
            medianrl.serve(**options, out=out, callback=lambda result: times.append(time.perf_counter()) or True)
    print(f"the first round after resuming ended in {times[0] - began:.2f} s")
    sys.exit(sizes[-1] > 1.02 * sizes[0])


if __name__ == "__main__":
    main()
