"""Empty rounds over a link with a long round trip. A round should take one, whatever the policy's size."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from fleet_tools import Puppet, Relay, constant_report, free_address, is_listening, wait_until

import medianrl
from medianrl.transport.grpc import wire


def round_seconds(hidden, round_trip):
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(1) as pool:
        keys, address = medianrl.credentials(Path(root) / "keys", agents=1).folder, free_address()
        server = pool.submit(medianrl.serve, listen=address, credentials=keys / "server", hidden=hidden, rounds=15)
        wait_until(lambda: is_listening(address))
        with Relay(address, round_trip / 2) as relay, Puppet(relay.address, keys / "agent-0") as puppet:
            for call_id, call in puppet.calls():
                puppet.send(wire.frame(call_id, constant_report(call) if call.startswith(wire.TRAINING) else b""))
        return np.median(np.diff(server.result().metrics["seconds"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip", type=float, default=0.1, help="seconds")
    round_trip = parser.parse_args().round_trip
    print("| hidden | round trips a round |\n| --- | --- |")
    for width in (16, 512):
        added = round_seconds((width, width), round_trip) - round_seconds((width, width), 0)
        print(f"| {width}-{width} | {added / round_trip:.1f} |", flush=True)


if __name__ == "__main__":
    main()
