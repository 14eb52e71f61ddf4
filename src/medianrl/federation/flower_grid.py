"""Flower decodes all the replies that it pulls at once, and raises if any one is malformed."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import Error, Message, Metadata
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, DecodeError)


@contextmanager
def surviving_bad_replies(grid: Any) -> Iterator[None]:
    """The grid pulls each reply alone, and gives an error in place of one that it cannot decode."""
    pull = grid.pull_messages

    def pull_each(message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for asked in message_ids:
            try:
                replies += pull([asked])
            except _MALFORMED as fault:  # its sender is lost with it, and so becomes node 0
                metadata = Metadata(grid.run.run_id, "", 0, 0, asked, "", time.time(), 0, "system")
                error = Error(0, f"it cannot be decoded: {fault}")
                replies.append(Message(error=error, metadata=metadata))  # type: ignore[call-overload]
        return replies

    grid.pull_messages = pull_each
    try:
        yield
    finally:
        grid.pull_messages = pull
