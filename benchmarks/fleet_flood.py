"""An enrolled agent sends malformed messages all through a run. The server's memory and the result must not notice."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from fleet_tools import Puppet, command, free_address, junk

import medianrl
from medianrl.transport.grpc import wire


def flood(root, messages, rounds):
    """The run, whether it equals one in which that agent is silent, the bytes sent, and the memory in each round."""
    keys, address, rng = medianrl.credentials(root / "keys", agents=4).folder, free_address(), np.random.default_rng(0)
    silent = medianrl.train(agents=4, rounds=rounds, episodes=8, byzantine=1, attack="silent", workers=1)
    words = ["--listen", address, "--credentials", keys / "server", "--rounds", rounds, "--episodes", 8]
    memory, sent = [], 0
    with ThreadPoolExecutor(3) as pool, command("serve", *words, "--out", root / "run") as server:
        for agent in range(3):
            pool.submit(medianrl.join, address, credentials=keys / f"agent-{agent}", seed=0, patience=60)
        with Puppet(address, keys / "agent-3") as puppet:
            for call_id, call in puppet.calls():
                if call.startswith(wire.TRAINING):
                    memory.append(psutil.Process(server.pid).memory_info().rss)
                    for message in junk(rng, call_id, messages // rounds - 1):
                        puppet.send(message)
                        sent += len(message)
                puppet.send(wire.frame(call_id, wire.REPORT + rng.bytes(100)))  # the right id, on no report
        if server.wait(120):
            raise SystemExit("the server failed")
    run = medianrl.load_run(root / "run")
    return run, np.array_equal(run.params, silent.params), sent, np.array(memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=100)
    with tempfile.TemporaryDirectory() as root:
        run, intact, sent, memory = flood(Path(root), **vars(parser.parse_args()))
    print(f"sent {sent / 1e6:.0f} MB; dropped: {run.dropped}")
    for index in np.linspace(2, len(memory) - 1, 5).astype(int):
        print(f"server's memory in round {index + 1}: {memory[index] / 1e6:.1f} MB")
    print(f"the same parameters as with that agent silent: {intact}")
    sys.exit(not intact)


if __name__ == "__main__":
    main()
