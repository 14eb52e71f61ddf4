"""Handling the signals that end a run: Ctrl-C, SIGTERM and SIGHUP."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIGNAL_EXIT_CODES = (128 + 1, 128 + 15)
"""The codes of the SystemExit that `exit_on_sigterm` raises for SIGHUP and SIGTERM."""
_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLEAN_UP_SECONDS = 10.0


@contextmanager
def keeping_handlers() -> Iterator[dict[signal.Signals, object]]:
    """Yield these signals' handlers, and restore them afterwards. Only the main thread has any."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: handler for number in _SIGNALS if in_main and (handler := signal.getsignal(number)) is not None}
    try:
        yield dict(before)
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the run is saved and its environments are closed.

    After one of them or Ctrl-C, further ones are ignored for some seconds, so that they cut short only a clean-up
    that hangs. A program's own handler is left alone.
    """
    ignore_until = 0.0

    def end(number: int, frame: object) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + _CLEAN_UP_SECONDS
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with keeping_handlers() as handlers:
        for number, handler in handlers.items():
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, end)
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, SIGTERM and SIGHUP until the block has ended."""
    held: list[int] = []
    try:
        with keeping_handlers() as handlers:
            for number in handlers:
                signal.signal(number, lambda number, frame: held.append(number))
            yield
    finally:
        if held:
            signal.raise_signal(held[0])
