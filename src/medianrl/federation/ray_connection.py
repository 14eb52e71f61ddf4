"""Joining an existing Ray cluster for as long as it is needed."""

import logging
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from medianrl.errors import InputError
from medianrl.extras import require
from medianrl.plugins import cause
from medianrl.processes import refuse_nesting
from medianrl.watching import keeping_handlers

_ANSWER_SECONDS = 5
# HTTP/2's greeting and an empty SETTINGS frame. Any gRPC server answers with a frame of that type.
_GREETING, _SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0", b"\4"

_lock, _users = threading.Lock(), 0


def check_address(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    refuse_nesting()
    if require("ray", "ray").is_initialized():
        return
    try:
        if address == "auto":  # it may name a cluster that has gone; Ray has no public way to ask
            address = require("ray._private.services", "ray").get_ray_address_from_environment(address, None)
        parts = urlsplit(address if "://" in address else f"ray://{address}")
        if parts.scheme != "ray" or not parts.hostname or not parts.port:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), _ANSWER_SECONDS) as link:
            link.sendall(_GREETING)
            if link.recv(4)[3:] not in (_SETTINGS, b""):  # a server that wants TLS hangs up
                raise ConnectionError("another kind of server is there")
    except ValueError:
        raise InputError(f"ray: must be HOST:PORT, ray://HOST:PORT or auto, not {address!r:.100}") from None
    except OSError as error:
        raise InputError(f"ray: no cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the module `ray`. A connection that the caller made is used as it is, and left open."""
    global _users
    check_address(address)
    ray = require("ray", "ray")
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if ours and not _users:
            try:
                # It would give a tip on GPUs, and take over SIGTERM.
                with warnings.catch_warnings(action="ignore", category=FutureWarning), keeping_handlers():
                    ray.init(address, logging_level=logging.ERROR)
            except Exception as error:  # Ray has no one type for it
                ray.shutdown()
                raise InputError(f"ray: cannot join the cluster at {address}: {cause(error)}") from None
        _users += ours
    try:
        yield ray
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()
