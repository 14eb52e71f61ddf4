"""An agent's connection. It only ever dials out, and dials again when the server is lost."""

import logging
import math
import queue
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc  # type: ignore[import-untyped]

from medianrl.core.errors import InputError, printable
from medianrl.options.commands import is_loopback
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.certificates import Identity, check_dates

_Code = grpc.StatusCode
_REFUSALS = (_Code.PERMISSION_DENIED, _Code.FAILED_PRECONDITION, _Code.ALREADY_EXISTS)
_FIRST_PAUSE, _LONGEST_PAUSE, _STOP_CHECK = 0.05, 2.0, 0.5
_log = logging.getLogger("medianrl")


class Handler(Protocol):
    """What the client serves: it has a first message, accepts the server's settings, and answers calls."""

    hello: bytes

    def accept(self, settings: bytes) -> None: ...

    def answer(self, call: bytes) -> bytes: ...


def open_channel(
    address: str, identity: Identity, longest: int, api: Any = grpc, timeout: int = wire.LONGEST_TIMEOUT
) -> Any:
    """A channel to the server, with mutual TLS. `api` is grpc or grpc.aio."""
    options = [
        *wire.transport_options(longest, timeout),
        *[("grpc.ssl_target_name_override", identity.server_name)] * bool(identity.server_name),
        ("grpc.enable_http_proxy", int(not is_loopback(address))),
        ("grpc.use_local_subchannel_pool", 1),  # a shared one would remember earlier failures, and wait them out
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.enable_retries", 0),
    ]
    keys = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
    return api.secure_channel(f"dns:///{address}", keys, options)


class Client:
    """A reconnecting client. It takes messages of up to `longest` bytes, and waits `patience` seconds for a server."""

    def __init__(
        self, address: str, identity: Identity, longest: int, patience: float, stopping: Callable[[], bool]
    ) -> None:
        self._address, self._identity, self._longest = address, identity, longest
        self._patience, self._stopping, self._admissions = patience, stopping, 0
        self._timeout = wire.LONGEST_TIMEOUT

    def run(self, handler: Handler) -> bool:
        """Answer calls until the server has finished, which returns True, or until `stopping` says to stop."""
        lost_at, pause = None, _FIRST_PAUSE
        while not self._stopping():
            admissions = self._admissions
            try:
                return self._exchange(handler)
            except wire.Malformed as error:
                raise InputError(f"the server sent a bad message ({error}); do both run the same medianrl?") from None
            except grpc.RpcError as error:
                if self._stopping():
                    break
                reason = self._transient_cause(error.code(), error.details() or "")
                self._adopt_timeout(dict(error.trailing_metadata() or ()).get(wire.TIMEOUT, ""))
            if lost_at is None or self._admissions > admissions:
                lost_at, pause = time.monotonic(), _FIRST_PAUSE
                limit = f", up to {self._patience:g} s" * (self._patience < math.inf)
                _log.info("waiting for the server at %s%s", self._address, limit)
            if time.monotonic() > lost_at + self._patience:
                raise ConnectionError(f"no server at {self._address} for {self._patience:g} s: {reason}")
            time.sleep(pause * random.uniform(0.5, 1))  # a fleet must not come back all at once
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return False

    def _adopt_timeout(self, text: str) -> None:
        """Use the heartbeat timeout that the server asked for, if it did."""
        if text.isdecimal() and len(text) < 10:
            self._timeout = min(max(int(text), wire.SHORTEST_TIMEOUT), wire.LONGEST_TIMEOUT)

    def _transient_cause(self, code: Any, details: str) -> str:
        """Why the connection failed. Raises InputError if dialling again cannot help."""
        reason = printable(details)
        if code in _REFUSALS:
            raise InputError(f"the server refused {self._identity.name}: {reason}")
        if code == _Code.RESOURCE_EXHAUSTED:
            raise InputError(f"memory: a message was too long for one of the two ends: {reason}")
        if code == _Code.UNIMPLEMENTED:
            raise InputError(f"the server at {self._address} speaks another protocol; do both run the same medianrl?")
        check_dates(self._identity.folder, self._identity.certificate)  # TLS does not say that it has expired
        # Only before the first admission, so that an impostor cannot make a working agent quit.
        if "CERTIFICATE_VERIFY_FAILED" in details and not self._admissions:
            raise InputError(
                f"credentials: the server at {self._address} has a certificate from another authority"
                f" than that of {self._identity.folder}, or an expired one"
            )
        if re.search("Peer name .* is not in peer certificate|Hostname Verification", details) and not self._admissions:
            name = self._identity.server_name or self._address.rpartition(":")[0]
            raise InputError(f"server_name: the server's certificate does not name {name}; give the name that it has")
        return reason

    def _exchange(self, handler: Handler) -> bool:
        """One connection of `run`."""
        outbox, streams = queue.SimpleQueue[bytes | None](), list[Any]()

        def outgoing() -> Iterator[bytes]:
            yield handler.hello
            while True:
                try:
                    if (message := outbox.get(timeout=_STOP_CHECK)) is None:
                        return
                    yield message
                except queue.Empty:
                    if self._stopping():
                        streams[0].cancel()

        with open_channel(self._address, self._identity, self._longest, timeout=self._timeout) as channel:
            method = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
            streams.append(incoming := method(outgoing(), metadata=[(wire.TIMEOUT, str(self._timeout))]))
            try:
                handler.accept(next(incoming, b""))
                self._admissions += 1
                _log.info("joined %s as %s", self._address, self._identity.name)
                for message in incoming:
                    if self._stopping():
                        return False
                    if outbox.qsize() > 1:
                        raise wire.Malformed("it calls without taking the answers")
                    call_id, call = wire.unframe(message)
                    outbox.put(wire.frame(call_id, handler.answer(call)))
                return True
            finally:
                incoming.cancel()
                outbox.put(None)
