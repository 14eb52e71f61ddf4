"""The gRPC server: it admits agents, and carries calls and answers. An agent is known by its certificate."""

import asyncio
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any
from urllib.parse import unquote

import grpc  # type: ignore[import-untyped]
from cryptography import x509

from medianrl.core.errors import InputError
from medianrl.options.commands import Listening, is_loopback
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.attendance import Attendance, Call
from medianrl.transport.grpc.certificates import fingerprint, load_identity, name_of
from medianrl.transport.grpc.enrolment import Roster
from medianrl.transport.grpc.wire import Hello, Settings

_Code = grpc.StatusCode
_MOST_STREAMS, _HELLO_SECONDS, _GRACE_SECONDS = 8, 30, 1.0
_SLACK_BYTES = 65_536  # an answer that is too long by less is dropped; by more, gRPC ends the stream unread
_STRAYS_PER_PAUSE, _PAUSE_SECONDS = 10, 0.002
_FREE_TAKEOVERS, _TAKEOVER_SECONDS = 10, 60
_SPARE_FILES = 64
_log = logging.getLogger("medianrl")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """The process's one event loop, as grpc.aio needs. It has its own thread, so it runs during training too."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="medianrl-fleet", daemon=True).start()
    return loop


def _run[Result](work: Coroutine[Any, Any, Result], meanwhile: Callable[[], None] = lambda: None) -> Result:
    """Run a coroutine on that loop, and wait for its result. It is given up if `meanwhile` raises."""
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        while not wait([future], 0.2).done:
            meanwhile()
        return future.result()
    finally:
        future.cancel()


@dataclass(eq=False)
class _Stream:
    """One connection of an agent. `ending` is the status that the server has chosen to end it with."""

    certificate: x509.Certificate
    task: Any
    peer: str
    ending: tuple[Any, str] | None = None
    always_on: bool = False

    def __post_init__(self) -> None:
        self.fingerprint, self.expiry = fingerprint(self.certificate), self.certificate.not_valid_after_utc.timestamp()

    def end(self, code: Any, reason: str = "") -> None:
        if not self.ending:
            self.ending = code, reason
            self.task.cancel()


class Server:
    """Listens from the moment that it is made. `numbers` is how many floats a valid answer holds."""

    def __init__(self, listening: Listening, agents: int, hello: Hello, settings: Settings, numbers: int) -> None:
        self._identity = load_identity(listening.credentials, "server")
        self.roster, self._agents = Roster(self._identity.folder), agents
        self._hello, self._settings, self._longest = hello, settings, wire.longest_answer(numbers)
        enrolled = [agent for agent in self.roster.numbers.values() if agent < agents]
        self.attendance, self._streams = Attendance(enrolled, listening.longest_wait, self._longest), Counter[int]()
        self._latest: dict[int, _Stream] = {}
        """Each agent's latest stream, connected or not, for as long as its certificate is good."""
        self._takeovers: dict[int, float] = {}
        self._timeout, self._expired = wire.timeout_for(listening.deadline), False
        self._expiry = x509.load_pem_x509_certificate(self._identity.certificate).not_valid_after_utc.timestamp()
        self.finished = False
        """Whether the run is over. Unless this is set before `close`, the agents will try to reconnect."""
        self._grpc = _run(self._start(listening.listen))
        reach = "this machine only" if is_loopback(listening.listen) else "other machines too"
        _log.info("listening on %s (%s)", listening.listen, reach)

    async def _start(self, address: str) -> Any:
        options = wire.transport_options(self._longest + _SLACK_BYTES, self._timeout)
        options += [
            ("grpc.so_reuseport", 0),
            ("grpc.max_concurrent_streams", 2),
            ("grpc.max_connection_idle_ms", 30_000),
        ]
        if hasattr(os, "sysconf") and (files := os.sysconf("SC_OPEN_MAX")) > _SPARE_FILES:  # the run must still save
            options += [("grpc.max_allowed_incoming_connections", min(files - _SPARE_FILES, 2**30))]
        method = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._handle_stream)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, method)], options=options)
        keys = [(self._identity.key, self._identity.certificate)]
        try:
            server.add_secure_port(address, grpc.ssl_server_credentials(keys, self._identity.authority, True))
        except RuntimeError:
            raise InputError(f"listen: {address} is in use, or is no address of this machine") from None
        await server.start()
        return server

    def broadcast(self, call: Call, meanwhile: Callable[[], None] = lambda: None) -> Counter[str]:
        """Send the call to every agent, and wait until it is over. Returns the messages discarded, by reason."""
        return _run(self.attendance.broadcast(call, self._recheck_certificates), meanwhile)

    def close(self) -> None:
        async def stop() -> None:
            for stream in self.attendance.present.values():
                stream.end(*(_Code.OK,) if self.finished else (_Code.UNAVAILABLE, "the server has stopped"))
            await self._grpc.stop(_GRACE_SECONDS)

        _run(stop())

    def _denial(self, stream: _Stream) -> str | None:
        agent = self.roster.numbers.get(stream.fingerprint)
        if agent is None:
            return f"this certificate of {name_of(stream.certificate)} is shut out, or is not yet in the server's list"
        if time.time() > stream.expiry:
            return "its certificate has expired"
        return f"the run has only {self._agents} agents, counted from 0" if agent >= self._agents else None

    def _recheck_certificates(self) -> None:
        """Disconnect the agents whose certificates have expired or been shut out since they joined."""
        self.roster.refresh()
        for agent, stream in list(self._latest.items()):
            if denial := self._denial(stream):
                _log.warning("agent %d was put out: %s", agent, denial)
                del self._latest[agent]
                self.attendance.excuse(agent)
                stream.end(_Code.PERMISSION_DENIED, denial)
        if not self._expired and time.time() > self._expiry:
            self._expired = True
            _log.warning("the server's certificate has expired, so no agent can connect; renew it, and resume the run")

    async def _handle_stream(self, _: Any, context: Any) -> None:
        self.roster.refresh()
        certificate = x509.load_pem_x509_certificate(context.auth_context()["x509_pem_cert"][0])
        stream = _Stream(certificate, asyncio.current_task(), unquote(context.peer()).partition(":")[2])
        agent = self.roster.numbers.get(stream.fingerprint, -1)
        try:
            code, reason = await self._serve_agent(agent, stream, context)
        except asyncio.CancelledError:
            if not stream.ending:
                raise
            code, reason = stream.ending
        finally:
            if self.attendance.present.get(agent) is stream:
                del self.attendance.present[agent]
                if not stream.ending:
                    self.attendance.log(agent, "left", "it stopped, fell silent, or sent far too long a message")
        context.set_code(code)
        context.set_details(reason)

    async def _serve_agent(self, agent: int, stream: _Stream, context: Any) -> tuple[Any, str]:
        """Check the agent, and serve it until its stream ends. Returns the status code and the reason for the end."""
        if denial := self._denial(stream):
            return self._refuse(agent, _Code.PERMISSION_DENIED, denial)
        if dict(context.invocation_metadata()).get(wire.TIMEOUT) not in (None, str(self._timeout)):
            context.set_trailing_metadata([(wire.TIMEOUT, str(self._timeout))])
            return _Code.UNAVAILABLE, "the server's heartbeat has another timeout"
        if self._streams[agent] >= _MOST_STREAMS:  # each stream that is not read keeps a call in memory
            return self._refuse(agent, _Code.UNAVAILABLE, "it has too many connections")
        self._streams[agent] += 1
        context.add_done_callback(lambda _: self._streams.subtract([agent]))
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello = Hello.decode(await context.read() or b"")
            mismatch, stream.always_on = self._hello.mismatch(hello), hello.always_on
        except wire.Malformed, TimeoutError:
            return self._refuse(agent, _Code.UNAVAILABLE, "it did not state its spaces")
        if mismatch:
            return self._refuse(agent, _Code.FAILED_PRECONDITION, mismatch, kind="spaces")

        # Now, while nothing can end the stream. If a first write were cancelled, gRPC could send no status after it.
        with suppress(grpc.aio.InternalError):  # it has just broken, which the next write finds too
            await context.send_initial_metadata(())
        if (earlier := self.attendance.present.get(agent)) and not earlier.ending:
            if not self._may_take_over(agent):
                return self._refuse(agent, _Code.UNAVAILABLE, "its certificate is taken over too often")
            _log.warning("agent %d: a connection from %s took over from that of %s", agent, stream.peer, earlier.peer)
            earlier.end(_Code.ALREADY_EXISTS, "another process has joined with the same certificate")
        self.attendance.present[agent] = self._latest[agent] = stream
        self.attendance.expect(agent)
        self.attendance.last_heard[agent] = time.time()
        self.attendance.log(agent, "joined", level=logging.INFO)
        try:
            await context.write(self._settings.model_copy(update={"agent": agent}).encode())
            await self._exchange(agent, context)
        except grpc.aio.InternalError:  # a write to a stream that has just broken
            pass
        return _Code.UNAVAILABLE, "the stream ended"

    def _may_take_over(self, agent: int) -> bool:
        """Whether a new connection may replace the agent's open one. That is logged, so its rate is limited."""
        now = asyncio.get_running_loop().time()
        due = max(self._takeovers.get(agent, now), now) + _TAKEOVER_SECONDS
        if allowed := due <= now + _FREE_TAKEOVERS * _TAKEOVER_SECONDS:
            self._takeovers[agent] = due
        return allowed

    def _refuse(self, agent: int, code: Any, reason: str, kind: str = "") -> tuple[Any, str]:
        """Log a refusal. Give a `kind` if the reason quotes the agent, which could vary it to fill the log."""
        self.attendance.log(agent, "was refused", reason, kind=kind or reason)
        return code, reason

    async def _exchange(self, agent: int, context: Any) -> None:
        """Send calls and read answers one at a time, so that nothing queues for a slow agent or a flooding one."""
        answered, strays = None, count(1)
        while True:
            call = await self.attendance.next_call(agent)
            await context.write(wire.frame(call.id, call.body_for(agent) or call.body))
            while True:
                if (message := await context.read()) is grpc.aio.EOF:
                    return
                try:
                    call_id, body = wire.unframe(message)
                    if call_id == call.id:
                        break
                    self.attendance.discard(agent, "repeated" if call_id == answered else "wrong round")
                except wire.Malformed:
                    self.attendance.discard(agent, "malformed")
                if next(strays) % _STRAYS_PER_PAUSE == 0:
                    await asyncio.sleep(_PAUSE_SECONDS)
            self.attendance.receive(agent, call, body)
            answered = call_id
