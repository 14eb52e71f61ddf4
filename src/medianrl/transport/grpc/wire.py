"""The bytes between the server and an agent. Numbers are little-endian, and arrays are float64.

An agent keeps one stream open. It sends a Hello and gets the Settings. Then it gets one call at a time,
and answers it. A call or an answer is a frame: MAGIC, the call's id, a letter for its kind, a fixed head, arrays.
No length is taken from a message and allocated: decoding only slices what has arrived.
"""

import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt, ValidationError

from medianrl.algorithms.res_nharpg import HessianAided
from medianrl.core.arrays import Floats
from medianrl.core.errors import LONGEST_TEXT, InputError, printable
from medianrl.core.messages import Fields, Report
from medianrl.core.packing import pack, unpack
from medianrl.core.spaces import ActionSpace, Layout, in_words
from medianrl.core.tensor_file import checksum
from medianrl.envs.task import Task
from medianrl.learners.base import Learner
from medianrl.learners.ppo import PPOLearner
from medianrl.learners.reinforce import Reinforce
from medianrl.models.mlp import MLP
from medianrl.models.model import Model
from medianrl.models.module import Architecture, Module, is_built_in
from medianrl.options.commands import MOST_AGENTS
from medianrl.options.parsing import Checked
from medianrl.options.schema import Activation, Horizon, Positive

SERVICE, METHOD = "medianrl.Fleet2", "Join"
TIMEOUT = "timeout-ms"
"""Metadata: how long a heartbeat may go unanswered. An agent states its own, and dials again with the server's."""
SHORTEST_TIMEOUT, LONGEST_TIMEOUT = 1000, 60_000
_WIDEST_WINDOW = 2**24

_MAGIC, _FRAME = b"mRL1", struct.Struct("<4sQ")
TRAINING, EVALUATION, RESULT, POLL, REPORT, PACKED, FAILURE = b"T", b"E", b"R", b"P", b"A", b"C", b"F"
_REQUEST, _REPORT = struct.Struct("<cQQQQQ"), struct.Struct("<cqq")
_EVALUATION_REQUEST, _POLL = struct.Struct("<cQ?dd"), struct.Struct("<cQQQ")
POLL_FIELDS: Fields = {"ready": ()}
"""The share of a segment that an agent has recorded, or -1 if it lacks the policy."""
EVALUATION_FIELDS: Fields = {"mean": (), "variance": ()}
"""Of an agent's returns."""
LEARNERS: dict[str, type[Learner]] = {"reinforce": Reinforce, "ppo": PPOLearner, "hessian-aided": HessianAided}
"""Those that an agent can run. The wire carries a name, never code."""
OWN = "your own "
"""How the name of a user's learner or `outgoing` begins. The agent must be given that code."""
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


class Poll(NamedTuple):
    """A call that names the policy to act with, and asks how many of so many `steps` an agent has recorded."""

    version: int
    rollbacks: int
    steps: int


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
    return head.unpack_from(body)[1:], np.frombuffer(body, "<f8", offset=head.size)


def encode_request(
    round: int, episodes: range, arrays: Sequence[Floats], kind: bytes = TRAINING, steps: int = 0, look: int = 0
) -> bytes:
    """The `arrays` are the policy's parameters, its scaling, and the extras that the learner takes."""
    return _REQUEST.pack(kind, round, episodes.start, len(episodes), steps, look) + _pack(arrays)


def decode_request(body: bytes, kind: bytes) -> tuple[int, range, int, int, Floats]:
    """The round, the episodes, the steps, the look and the arrays' numbers."""
    (round, first, count, steps, look), numbers = _unpack(_REQUEST, kind, body)
    return round, range(first, first + count), steps, look, numbers


def encode_evaluation_request(evaluation: EvaluationRequest, arrays: Sequence[Floats]) -> bytes:
    return _EVALUATION_REQUEST.pack(EVALUATION, *evaluation) + _pack(arrays)


def decode_evaluation_request(body: bytes) -> tuple[EvaluationRequest, Floats]:
    head, numbers = _unpack(_EVALUATION_REQUEST, EVALUATION, body)
    return EvaluationRequest(*head), numbers


def encode_poll(poll: Poll, arrays: Sequence[Floats] = ()) -> bytes:
    """The policy's `arrays` go only to an agent that lacks them."""
    return _POLL.pack(POLL, *poll) + _pack(arrays)


def decode_poll(body: bytes) -> tuple[Poll, Floats]:
    head, numbers = _unpack(_POLL, POLL, body)
    return Poll(*head), numbers


def encode_report(report: Mapping[str, Any], fields: Fields, steps: int = 0, packed: bool = False) -> bytes:
    """The values go in the order of their `fields`, which both ends know, so the message states no name or shape.

    A `packed` gradient comes last.
    """
    is_whole = packed and np.shape(report["gradient"]) == fields["gradient"]
    if is_whole and len(gradient := pack(report["gradient"])) < 8 * len(report["gradient"]):
        others = _pack([report[name] for name in fields if name != "gradient"])
        return _REPORT.pack(PACKED, report["round"], steps) + others + gradient
    return _REPORT.pack(REPORT, report["round"], steps) + _pack([report[name] for name in fields])


def decode_report(body: bytes, fields: Fields) -> tuple[Report | None, int]:
    """The report and its steps, as claimed. The report is None if it is not of the declared size."""
    if body.startswith(PACKED) and "gradient" in fields:
        others = {name: shape for name, shape in fields.items() if name != "gradient"}
        end = _REPORT.size + 8 * count_numbers(others)
        report, steps = decode_report(REPORT + body[1:end], others)
        try:
            return report and report | {"gradient": unpack(body[end:], *fields["gradient"])}, steps
        except ValueError:
            return None, steps
    (round, steps), numbers = _unpack(_REPORT, REPORT, body)
    if len(numbers) != count_numbers(fields):
        return None, steps
    return {"round": round, **by_name(numbers, fields)}, steps


def by_name(numbers: Floats, fields: Fields) -> dict[str, Any]:
    values, end = {}, 0
    for name, shape in fields.items():
        values[name] = numbers[end : (end := end + math.prod(shape))].astype(np.float64).reshape(shape)[()]
    return values


def count_numbers(fields: Fields) -> int:
    return sum(map(math.prod, fields.values()))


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
    always_on: StrictBool = False
    """Whether it acts all the time, rather than when it is asked to."""

    @classmethod
    def of(cls, owner: Task | Model, always_on: bool = False) -> Self:
        return cls(observations=_signature(owner.observations), actions=_signature(owner.actions), always_on=always_on)

    def mismatch(self, theirs: Self) -> str | None:
        for kind in ("observations", "actions"):
            if getattr(theirs, kind) != (ours := getattr(self, kind)):
                return f"its {kind} are {printable(getattr(theirs, kind))}, and the run's are {ours}"
        return None


def _signature(space: Layout | ActionSpace) -> str:
    """Equal for equal spaces. The digest tells apart those that the words do not."""
    exact = json.dumps(astuple(space), default=float).replace("-0.0,", "0.0,").replace("-0.0]", "0.0]")
    return f"{in_words(space)[:_LONGEST_SPACE]} (#{hashlib.sha256(exact.encode()).hexdigest()[:12]})"


class Shape(_Message):
    """A model without its spaces or its code: an agent uses its own."""

    hidden: tuple[Annotated[int, Field(ge=1, le=65_536)], ...] = Field(max_length=100)
    scaled: bool
    clip: Positive | None
    action_units: tuple[tuple[float, ...], tuple[Positive, ...]] | None
    masked: bool | None = None
    biased: bool = True
    activations: tuple[Activation, ...] = ()
    module: Architecture | None = None
    temperature: Positive = 1.0
    constants: _Word = ""
    """A checksum of a module's constants, which are never sent."""

    @classmethod
    def of(cls, model: Model) -> Self:
        own = {name: getattr(model, name) for name in cls.model_fields if hasattr(model, name)}
        return cls(**own | {"constants": checksum(model.constants, {})})

    def on(self, task: Task, policy: Any = None, device: str = "cpu") -> Model:
        """`policy` is the agent's own option."""
        if {len(each) for each in self.action_units or ()} - {task.actions.size}:
            raise Malformed("its action units do not fit the actions")
        common = {name: getattr(self, name) for name in ("scaled", "clip", "action_units", "masked")}
        if not (stated := self.module):
            if len(self.activations) not in (0, len(self.hidden)):
                raise Malformed("its activations do not fit its layers")
            return MLP(
                task.observations, self.hidden, task.actions, self.biased, activations=self.activations, **common
            )
        if not stated.name and (policy is None or is_built_in(policy)):
            raise InputError("policy: the run trains a PyTorch module, and a server sends no code; give its factory")
        model = Module.of(
            stated.name or policy, task.observations, task.actions, device, self.hidden, stated.activation
        )
        model.module.refuse_other(stated)
        if checksum(model.constants, {}) != self.constants:
            raise InputError("policy: this module's buffers or frozen parameters have other values than the run's")
        return replace(model, temperature=self.temperature, **common)


class Settings(_Message):
    """The server's first message."""

    longest: ClassVar[int] = 2**26  # it has a centre and a unit for each number of an action

    shapes: tuple[Shape, ...] = Field(min_length=1, max_length=2)
    """The policy's, and for a certificate of gain its rival's."""
    horizon: Horizon
    agent: Annotated[int, Field(ge=0, lt=MOST_AGENTS)] = 0
    """The number of the agent that gets them."""
    learner: _Word = "reinforce"
    local_steps: Annotated[int, Field(ge=1, le=1000)] = 1
    outgoing: _Word | None = None
    """A built-in one, or OWN."""
    learning: dict[_Word, StrictBool | StrictInt | StrictFloat | _Word | tuple[_Word, ...] | None] = {}  # noqa: RUF012
    """The options that the learner reads."""
    fields: dict[_Word, tuple[int, ...]] = {}  # noqa: RUF012
    """What each report must hold."""
    reward_bound: Positive | None = None
    """What certified steps assume of every reward's size."""
