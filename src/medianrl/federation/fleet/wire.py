"""The bytes between the server and an agent. Numbers are little-endian, and arrays are float64.

An agent keeps one stream open. It sends its spaces and gets the terms (terms.py). Then it gets one call at a time,
and answers it. A call or an answer is a frame: MAGIC, the call's ticket, a letter for its kind, a fixed head, arrays.
No length is taken from a message and allocated: decoding only slices what has arrived.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from medianrl.arrays import Floats
from medianrl.messages import MOMENTS, Request

SERVICE, METHOD = "medianrl.Fleet2", "Join"
TIMEOUT = "timeout-ms"
"""Metadata: how long a heartbeat may go unanswered. An agent states its own, and dials again with the server's."""
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 1000, 60_000
LONGEST_TEXT = 400
_WIDEST_WINDOW = 2**24

_MAGIC, _FRAME = b"mRL1", struct.Struct("<4sQ")
GRADIENT, EVALUATION, RESULT, FAILURE = b"G", b"E", b"R", b"F"
_REQUEST, _REPORT = struct.Struct("<cQQQ?"), struct.Struct("<cqqdQ")
_TRIAL, _SUMMARY = struct.Struct("<cQ?dd"), struct.Struct("<cdd")


class Malformed(ValueError):
    pass


class Trial(NamedTuple):
    """A call to evaluate one policy, or its gain over a second."""

    episodes: int
    greedy: bool
    low: float
    high: float


class Summary(NamedTuple):
    mean: float
    variance: float


def timeout_for(deadline: float) -> int:
    """In ms. A heartbeat may queue behind a message, but one that takes half the deadline is of no use anyway."""
    return int(min(max(500 * deadline, SHORTEST_TIMEOUT), LONGEST_TIMEOUT))


def transport_options(longest: int, timeout: int) -> list[tuple[str, Any]]:
    """For both ends. gRPC answers heartbeats on threads of its own, however long an episode takes."""
    return [
        ("grpc.max_receive_message_length", min(longest, 2**31 - 1)),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, so that no small message can unpack to a large one
        ("grpc.keepalive_time_ms", timeout // 3),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),  # the one that gRPC acts on
        ("grpc.http2.min_ping_interval_without_data_ms", timeout // 12),
        ("grpc.http2.max_pings_without_data", 0),
        # A fixed window that holds a whole message. With probing, a sender could fill ever larger buffers.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", min(longest, _WIDEST_WINDOW)),
        ("grpc.enable_channelz", 0),
    ]


def printable(text: str | bytes) -> str:
    """The other end's words, made safe for a terminal and a log."""
    line = text[:LONGEST_TEXT].decode(errors="replace") if isinstance(text, bytes) else text[:LONGEST_TEXT]
    return "".join(filter(str.isprintable, " ".join(line.split())))


def frame(ticket: int, body: bytes) -> bytes:
    return _FRAME.pack(_MAGIC, ticket) + body


def unframe(message: bytes) -> tuple[int, bytes]:
    if len(message) < _FRAME.size or not message.startswith(_MAGIC):
        raise Malformed("it is no frame")
    return _FRAME.unpack_from(message)[1], message[_FRAME.size :]


def _pack(arrays: Sequence[Any]) -> bytes:
    return b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)


def _unpack(head: struct.Struct, kind: bytes, body: bytes) -> tuple[tuple[Any, ...], Floats]:
    if len(body) < head.size or (len(body) - head.size) % 8 or not body.startswith(kind):
        raise Malformed("its kind or its length is wrong")
    return head.unpack_from(body)[1:], np.frombuffer(body, "<f8", offset=head.size).astype(np.float64)


def encode_request(request: Request, kind: bytes = GRADIENT) -> bytes:
    head = _REQUEST.pack(kind, request.round, request.episodes.start, len(request.episodes), request.measuring)
    return head + _pack([request.params, request.scaling])


def decode_request(body: bytes, kind: bytes) -> tuple[int, range, bool, Floats]:
    """The round, the episodes, whether to measure, and the policy's numbers."""
    (round, first, count, measuring), numbers = _unpack(_REQUEST, kind, body)
    return round, range(first, first + count), measuring, numbers


def encode_trial(trial: Trial, arrays: Sequence[Floats]) -> bytes:
    return _TRIAL.pack(EVALUATION, *trial) + _pack(arrays)


def decode_trial(body: bytes) -> tuple[Trial, Floats]:
    head, numbers = _unpack(_TRIAL, EVALUATION, body)
    return Trial(*head), numbers


def encode_report(report: Mapping[str, Any], steps: int) -> bytes:
    head = _REPORT.pack(GRADIENT, report["round"], steps, report["mean_return"], np.size(report["gradient"]))
    return head + _pack([report["gradient"], *(report[name] for name in MOMENTS if name in report)])


def decode_report(body: bytes) -> tuple[dict[str, Any], int]:
    """The report and its steps, as claimed. Admission judges the rest."""
    (round, steps, mean_return, size), numbers = _unpack(_REPORT, GRADIENT, body)
    if size > len(numbers):
        raise Malformed("it is shorter than it says")
    report = {"round": round, "gradient": numbers[:size], "mean_return": mean_return}
    if size < len(numbers):
        middle = (size + len(numbers)) // 2
        report |= {MOMENTS[0]: numbers[size:middle], MOMENTS[1]: numbers[middle:]}
    return report, steps


def encode_summary(summary: Summary) -> bytes:
    return _SUMMARY.pack(EVALUATION, *summary)


def decode_summary(body: bytes) -> Summary:
    head, rest = _unpack(_SUMMARY, EVALUATION, body)
    if len(rest):
        raise Malformed("it is too long")
    return Summary(*head)


def encode_failure(cause: str) -> bytes:
    """Without a cause, it only declines the call."""
    return FAILURE + cause.encode(errors="replace")[:LONGEST_TEXT]


def failure_in(body: bytes) -> str | None:
    return printable(body[1:]) if body.startswith(FAILURE) else None


def longest_answer(numbers: int) -> int:
    """Of an honest agent, whose report holds so many."""
    return max(_REPORT.size + 8 * numbers, 1 + LONGEST_TEXT)
