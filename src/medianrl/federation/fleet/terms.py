"""What the two ends tell each other once, as JSON. It holds numbers and fixed words, and nothing that names code."""

import hashlib
import json
from dataclasses import astuple
from typing import Annotated, ClassVar, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, ValidationError

from medianrl.checking import Checked
from medianrl.config import Horizon, Positive
from medianrl.envs.task import Task
from medianrl.federation.fleet.wire import Malformed, printable
from medianrl.observations import Layout, Part
from medianrl.policies.architecture import Architecture
from medianrl.spaces import ActionSpace, Box, Discrete

_LONGEST_SPACE = 120
_Word = Annotated[str, Field(max_length=200)]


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


class Spaces(_Message):
    """An agent's first message."""

    observations: _Word
    actions: _Word

    @classmethod
    def of(cls, owner: Task | Architecture) -> Self:
        return cls(observations=_signature(owner.observations), actions=_signature(owner.actions))

    def misfit(self, theirs: Self) -> str | None:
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


class Terms(_Message):
    """The server's first message."""

    longest: ClassVar[int] = 2**26  # it has a centre and a unit for each number of an action

    shapes: tuple[Shape, ...] = Field(min_length=1, max_length=2)
    """The policy's, and for a certificate of gain its rival's."""
    horizon: Horizon
    learning: dict[_Word, StrictBool | StrictInt | StrictFloat | _Word | None] = {}  # noqa: RUF012
    """The run's LEARNING_OPTIONS."""
    reward_bound: Positive | None = None
    """What certified steps assume of every reward's size."""
