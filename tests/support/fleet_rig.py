"""A server and its agents on threads of the test's process, talking over real TLS on loopback."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import medianrl

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
tools = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "fleet_tools.py")))
SMALL = {"episodes": 4, "rounds": 4}


class Rig:
    def __init__(self, root):
        self.root, self.keys, self.address = root, root / "keys", tools.free_address()
        self.pool, self.stop = ThreadPoolExecutor(24), threading.Event()
        medianrl.credentials(self.keys, agents=3)

    @property
    def listening(self):
        return {"listen": self.address, "credentials": self.keys / "server"}

    def serve(self, *file, **options):
        return medianrl.serve(*file, **self.listening | SMALL | {"patience": 60} | options)

    def serving(self, **options):
        return self.pool.submit(self.serve, **options)

    def join(self, agent, **options):
        usual = {"credentials": self.keys / f"agent-{agent}", "seed": 0, "workers": 1, "stop": self.stop}
        return self.pool.submit(medianrl.join, self.address, **usual | options)

    def join_all(self, count=3, **options):
        return [self.join(agent, **options) for agent in range(count)]

    def puppet(self, agent, **settings):
        return tools.Puppet(self.address, self.keys / f"agent-{agent}", **settings)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    # Nothing listens there, so a connection that went through the proxy would fail.
    monkeypatch.setenv("grpc_proxy", f"http://{tools.free_address()}")
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("medianrl.transport.grpc.client._LONGEST_PAUSE", 0.1)
    monkeypatch.setattr("medianrl.transport.grpc.client._STOP_CHECK", 0.05)
    made = Rig(tmp_path)
    with made.pool:
        yield made
        made.stop.set()


def local(**options):
    return medianrl.train(**{"agents": 3, "workers": 1} | SMALL | options)
