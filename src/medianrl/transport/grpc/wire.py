"""The bytes between the server and an agent. Numbers are little-endian, and arrays are float64.

An agent keeps one stream open. It sends a Hello and gets the Settings. Then it gets one call at a time,
and answers it. A call or an answer is a frame: MAGIC, the call's id, a letter for its kind, a fixed head, arrays.
No length is taken from a message and allocated: decoding only slices what has arrived.
"""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt, ValidationError

from medianrl.core.arrays import Floats
from medianrl.core.errors import LONGEST_TEXT, printable
from medianrl.core.messages import MOMENTS, Request
from medianrl.core.spaces import ActionSpace, Box, Discrete, Layout, Part
from medianrl.envs.task import Task
from medianrl.models.mlp import Architecture
from medianrl.options.parsing import Checked
from medianrl.options.schema import Horizon, Positive

SERVICE, METHOD = "medianrl.Fleet2", "Join"
TIMEOUT = "timeout-ms"
"""Metadata: how long a heartbeat may go unanswered. An agent states its own, and dials again with the server's."""
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 1000, 60_000
_WIDEST_WINDOW = 2**24

_MAGIC, _FRAME = b"mRL1", struct.Struct("<4sQ")
GRADIENT, EVALUATION, RESULT, FAILURE = b"G", b"E", b"R", b"F"
_REQUEST, _REPORT = struct.Struct("<cQQQ?"), struct.Struct("<cqqdQ")
_EVALUATION_REQUEST, _EVALUATION_RESULT = struct.Struct("<cQ?dd"), struct.Struct("<cdd")
_LONGEST_SPACE = 120
_Word = Annotated[str, Field(max_length=200)]


class Malformed(ValueError):
    pass


class EvaluationRequest(NamedTuple):
    """A call to evaluate one policy, or its gain over a second."""

    episodes: int
    greedy: bool
    low: float
    high: float


class EvaluationResult(NamedTuple):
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


def frame(call_id: int, body: bytes) -> bytes:
    return _FRAME.pack(_MAGIC, call_id) + body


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


def encode_evaluation_request(evaluation: EvaluationRequest, arrays: Sequence[Floats]) -> bytes:
    return _EVALUATION_REQUEST.pack(EVALUATION, *evaluation) + _pack(arrays)


def decode_evaluation_request(body: bytes) -> tuple[EvaluationRequest, Floats]:
    head, numbers = _unpack(_EVALUATION_REQUEST, EVALUATION, body)
    return EvaluationRequest(*head), numbers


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


def encode_evaluation_result(result: EvaluationResult) -> bytes:
    return _EVALUATION_RESULT.pack(EVALUATION, *result)


def decode_evaluation_result(body: bytes) -> EvaluationResult:
    head, rest = _unpack(_EVALUATION_RESULT, EVALUATION, body)
    if len(rest):
        raise Malformed("it is too long")
    return EvaluationResult(*head)


def encode_failure(cause: str) -> bytes:
    """Without a cause, it only declines the call."""
    return FAILURE + cause.encode(errors="replace")[:LONGEST_TEXT]


def failure_in(body: bytes) -> str | None:
    return printable(body[1:]) if body.startswith(FAILURE) else None


def longest_answer(numbers: int) -> int:
    """Of an honest agent, whose report holds so many."""
    return max(_REPORT.size + 8 * numbers, 1 + LONGEST_TEXT)


class _Message(Checked):
    longest: ClassVar[int] = 8192

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, message: bytes) -> Self:
        if len(message) > cls.longest:
            raise Malformed(f"it is longer than {cls.longest} bytes")
        try:
            return cls.model_validate_json(message)
        except ValidationError as failure:
            error = failure.errors()[0]
            raise Malformed(printable(f"{'.'.join(map(str, error['loc']))} {error['msg']}")) from None


class Hello(_Message):
    """An agent's first message, which describes its spaces."""

    observations: _Word
    actions: _Word

    @classmethod
    def of(cls, owner: Task | Architecture) -> Self:
        return cls(observations=_signature(owner.observations), actions=_signature(owner.actions))

    def mismatch(self, theirs: Self) -> str | None:
        for kind, ours in self:
            if getattr(theirs, kind) != ours:
                return f"its {kind} are {printable(getattr(theirs, kind))}, and the run's are {ours}"
        return None


def _signature(space: Layout | ActionSpace) -> str:
    """Equal for equal spaces. The digest tells apart those that the words do not."""
    exact = json.dumps(astuple(space), default=float).replace("-0.0,", "0.0,").replace("-0.0]", "0.0]")
    return f"{_in_words(space)[:_LONGEST_SPACE]} (#{hashlib.sha256(exact.encode()).hexdigest()[:12]})"


def _in_words(space: Layout | Part | ActionSpace) -> str:
    if isinstance(space, Layout):
        return " and ".join(map(_in_words, space.parts))
    if isinstance(space, Discrete):
        return f"a choice from {space.start} to {space.start + space.count - 1}"
    shape = space.shape or (1,)
    size, plural = " x ".join(map(str, shape)), "s" * (shape != (1,))
    if isinstance(space, Box):
        return f"{size} {space.dtype} number{plural} from {_listed(space.low)} to {_listed(space.high)}"
    words = f"{size} choice{plural} among {_listed(space.counts)}" if space.counts else f"{size} number{plural}"
    return f"{words} in {'/'.join(map(str, space.path))}" if isinstance(space, Part) and space.path else words


def _listed(values: tuple[float, ...]) -> str:
    return "/".join(f"{value + 0.0:g}" for value in (values if len(set(values)) > 1 else values[:1]))


class Shape(_Message):
    """An architecture, less the spaces. An agent uses its own."""

    hidden: tuple[Annotated[int, Field(ge=1, le=65_536)], ...] = Field(max_length=100)
    biased: bool
    scaled: bool
    clip: Positive | None
    action_units: tuple[tuple[float, ...], tuple[Positive, ...]] | None

    @classmethod
    def of(cls, architecture: Architecture) -> Self:
        return cls(**{name: getattr(architecture, name) for name in cls.model_fields})

    def on(self, task: Task) -> Architecture:
        if {len(each) for each in self.action_units or ()} - {task.actions.size}:
            raise Malformed("its action units do not fit the actions")
        return Architecture(observations=task.observations, actions=task.actions, **dict(self))


class Settings(_Message):
    """The server's first message."""

    longest: ClassVar[int] = 2**26  # it has a centre and a unit for each number of an action

    shapes: tuple[Shape, ...] = Field(min_length=1, max_length=2)
    """The policy's, and for a certificate of gain its rival's."""
    horizon: Horizon
    learning: dict[_Word, StrictBool | StrictInt | StrictFloat | _Word | None] = {}  # noqa: RUF012
    """The run's LEARNING_OPTIONS."""
    reward_bound: Positive | None = None
    """What certified steps assume of every reward's size."""
