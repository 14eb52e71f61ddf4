"""What the fleet's benchmarks and tests share. Everything stays on loopback."""

import csv
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np

from medianrl.core.spaces import Discrete, Layout
from medianrl.models.mlp import MLP
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.certificates import load_identity
from medianrl.transport.grpc.client import open_channel
from medianrl.transport.grpc.wire import Hello

CARTPOLE = Hello.of(MLP(Layout.vector(4), (), Discrete(2))).encode()


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def is_listening(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextmanager
def python(*words, log=subprocess.DEVNULL):
    """A process that does not outlive the block."""
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


def command(*words, **settings):
    return python("-m", "medianrl", *words, **settings)


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError("it never happened")
        time.sleep(0.005)
    return result


def logged_rounds(folder):
    """The rows of metrics.csv so far."""
    if not (folder / "run.json").exists():
        return []
    lines = (folder / "metrics.csv").read_text().splitlines(keepends=True)
    return list(csv.DictReader(line for line in lines if line.endswith("\n")))


class Puppet:
    """An enrolled agent that sends whatever it is told to."""

    def __init__(self, address, folder, hello=CARTPOLE):
        self._outbox, self._channel = queue.SimpleQueue(), open_channel(address, load_identity(folder, "agent"), 2**30)
        self._address = address
        self.send(hello)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._channel.close()
        self._outbox.put(None)

    def send(self, message):
        self._outbox.put(message)

    def calls(self):
        """Joins once the server listens, and gives each call's id and body."""
        wait_until(lambda: is_listening(self._address))
        method = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        incoming = method(iter(self._outbox.get, None), timeout=600)
        next(incoming)
        return map(wire.unframe, incoming)


def junk(rng, call_id, count):
    """Messages that are no answer to the call with this id: noise, stubs, and frames of other calls."""
    for index in range(count):
        noise = rng.bytes(int(rng.choice([0, 5, 40, 3000, 60_000])))
        yield (noise, wire.frame(call_id, b"")[:-1], wire.frame(call_id + 1 + index, noise))[index % 3]


def constant_report(call, value=0.0, steps=0, **changes):
    """The answer to a call for CartPole under the default recipe, without an episode. None leaves a field out."""
    round, *_, numbers = wire.decode_request(call, wire.TRAINING)
    report = {"round": round, "gradient": np.full(len(numbers) - 8, value), "mean_return": 1.0}
    report |= {"observation_mean": np.zeros(4), "observation_variance": np.ones(4)} | changes
    return wire.encode_report(report, [name for name in list(report)[1:] if report[name] is not None], steps)


class Relay:
    """Passes TCP connections on to `target`. Each direction takes `delay` seconds, at any rate."""

    def __init__(self, target, delay=0.0):
        host, _, port = target.rpartition(":")
        self._target, self._delay, self._listener = (host, int(port)), delay, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends, self._silent, self.refusing = [], set(), False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for end in (self._listener, *self._ends):
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def fall_silent(self, towards_target=True):
        """The connections so far carry nothing more, not even the news that one end has hung up."""
        self._silent.update(self._ends if towards_target else self._ends[::2])

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._ends += near, far
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line = queue.SimpleQueue()
                    threading.Thread(target=self._take, args=(source, line), daemon=True).start()
                    threading.Thread(target=self._give, args=(sink, line), daemon=True).start()

    def _take(self, source, line):
        with suppress(OSError):
            while data := source.recv(2**20):
                line.put((time.monotonic() + self._delay, data))
        line.put(None)

    def _give(self, sink, line):
        with suppress(OSError):
            for due, data in iter(line.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                if sink not in self._silent:
                    sink.sendall(data)
            if sink not in self._silent:
                sink.shutdown(socket.SHUT_WR)
