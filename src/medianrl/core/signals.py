"""What can end a run from outside: signals, callbacks, and environments that fail."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLEAN_UP_SECONDS = 10.0


@contextmanager
def keeping_handlers() -> Iterator[dict[signal.Signals, object]]:
    """Gives the handlers of the signals that end a run, and puts them back afterwards. Only the main thread has any."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: handler for number in _ENDINGS if in_main and (handler := signal.getsignal(number)) is not None}
    try:
        yield dict(before)
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the run is saved and its environments are closed.

    After one of them or Ctrl-C, further ones are ignored for some seconds, so that they cut
    short only a clean-up that hangs. A program's own handler is left alone.
    """
    deaf_until = 0.0

    def end(number: int, frame: object) -> None:
        nonlocal deaf_until
        if time.monotonic() >= deaf_until:
            deaf_until = time.monotonic() + _CLEAN_UP_SECONDS
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with keeping_handlers() as handlers:
        for number, handler in handlers.items():
            if handler in (signal.SIG_DFL, signal.default_int_handler):
                signal.signal(number, end)
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, SIGTERM and SIGHUP until the block has ended."""
    in_main, held = threading.current_thread() is threading.main_thread(), list[int]()
    endings = [each for each in signal.Signals if in_main and each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {number: handler for number in endings if (handler := signal.getsignal(number)) is not None}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: held.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
