"""What an agent checks before it allocates anything on the server's word."""

import hashlib
import logging
import math
import secrets
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from medianrl.aggregators.rules import GeometricMedian
from medianrl.algorithms.defence import Defence
from medianrl.attacks.adversary import ATTACKS, Adversary, build_attack
from medianrl.core import machine
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import AgentFailure, InputError
from medianrl.core.messages import Report, Request
from medianrl.core.streams import stream_key
from medianrl.engine.lanes import WIDTH
from medianrl.envs.catalogue import open_task
from medianrl.envs.compiled import CompiledTask
from medianrl.learners.critic import equations_size
from medianrl.learners.reinforce import LEARNING_OPTIONS, Learner
from medianrl.models.mlp import Architecture
from medianrl.models.model import Policy
from medianrl.models.passes import UNITS
from medianrl.options.fleet import Joining
from medianrl.options.schema import MOST_EPISODES, Options
from medianrl.sampling.compiled import bytes_per_lane
from medianrl.sampling.evaluation import open_simulator, sample_returns
from medianrl.sampling.sampler import GROUP_LIMIT
from medianrl.transport.base import LocalFederation
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.wire import Hello, Malformed, Settings

# A parameter is held about this often: in messages, the network, gradients and momentum.
_COPIES = 24
# The bounds within which a server keeps a policy, and float32 can run it.
_LARGEST_PARAMETER, _SMALLEST_DEVIATION, _LARGEST_SCALING = 1e18, 1e-38, 1e38
_OVERHEAD_BYTES = 1000
# The others place their rows by the honest reports' spread, and alone would send an honest gradient or none.
LONE_ATTACKS = (
    *("sign-flip", "gaussian", "ipm", "adaptive", "steer"),
    *("random-action", "reward-flip", "non-finite", "silent", "none"),
)
_MOST_EPISODES_PER_ROUND, _CACHE_BYTES = 10**15, 16_000_000
_EVALUATION_PLACE = (0, 0)


def longest_call(gigabytes: float) -> int:
    return int(gigabytes * 1e9 / _COPIES)


class Workload(NamedTuple):
    architectures: Sequence[Architecture]
    horizon: int
    critic: int
    workers: int

    def check(self, gigabytes: float, episodes: int, kept: int = 0) -> None:
        """Episodes are played a group at a time, so only the `kept` returns grow with their number."""
        shapes, horizon = self.architectures, self.horizon
        size = sum(each.size for each in shapes)
        critic = equations_size(self.critic) + self.critic * shapes[0].observations.width
        rows = max(each.observations.size + sum(width + 2 * UNITS for width in each.widths) for each in shapes)
        tape = (min(episodes, GROUP_LIMIT) + 2 * WIDTH) * (bytes_per_lane(rows, horizon) + 8 * horizon)
        groups = min(self.workers, math.ceil(episodes / GROUP_LIMIT))
        need = groups * (8 * _COPIES * (size + critic) + 2 * tape) + 40 * kept
        if need > gigabytes * 1e9:
            raise InputError(
                f"memory: the server asks for {size:,} parameters and {episodes:,} episodes of {horizon:,} steps,"
                f" which would take about {need / 1e9:,.2f} GB; this agent allows {gigabytes:g}"
            )


def policies_from(architectures: Sequence[Architecture], numbers: Floats) -> list[Policy]:
    """Each has its parameters, and then its scaling."""
    sizes = [size for each in architectures for size in (each.size, 2 * each.observations.size)]
    if len(numbers) != sum(sizes):
        raise Malformed(f"it has {len(numbers):,} numbers, not {sum(sizes):,}")
    pieces, policies = iter(np.split(numbers, np.cumsum(sizes)[:-1])), []
    for architecture in architectures:
        params, scaling = next(pieces), next(pieces).reshape(2, -1)
        bounded = abs(params).max() <= _LARGEST_PARAMETER and abs(scaling).max() <= _LARGEST_SCALING
        if not (bounded and scaling[1].min() >= _SMALLEST_DEVIATION):
            raise Malformed("its policy holds a NaN, or a number out of range")
        policies.append(Policy(architecture, params, scaling))
    return policies


class _Entry(NamedTuple):
    digest: bytes
    answer: bytes
    state: State
    size: int


class ResponseCache:
    """A call that comes again, after a lost connection or a server's restart, costs no episodes and counts once.

    A call's `place` is its round and its first episode.
    """

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes, self._bytes, self._entries = most_bytes, 0, OrderedDict[tuple[int, int], _Entry]()

    def answer_to(self, place: tuple[int, int], call: bytes) -> bytes | None:
        entry = self._entries.get(place)
        return entry.answer if entry and entry.digest == hashlib.sha256(call).digest() else None

    def rewind(self, place: tuple[int, int]) -> State:
        """The state before `place`. What came after belongs to rounds that the server has lost."""
        while self._entries and next(reversed(self._entries)) >= place:
            self._bytes -= self._entries.popitem()[1].size
        return next(reversed(self._entries.values())).state if self._entries else {}

    def keep(self, place: tuple[int, int], call: bytes, answer: bytes, state: State) -> None:
        size = _OVERHEAD_BYTES + len(answer) + sum(array.nbytes for array in state.values())
        self._entries[place] = _Entry(hashlib.sha256(call).digest(), answer, state, size)
        self._bytes += size
        while self._bytes > self._most_bytes and len(self._entries) > 2:
            self._bytes -= self._entries.popitem(last=False)[1].size


def checked_attack(given: Any) -> Any:
    attack = Options.check({"attack": given}).attack
    build_attack(attack)
    name = attack.partition("(")[0].strip() if isinstance(attack, str) else None
    if name in ATTACKS and name not in LONE_ATTACKS:
        raise InputError(
            f"attack: {name} needs the honest agents' reports, which an agent never sees;"
            f" simulate it with train, or choose from {', '.join(LONE_ATTACKS)}"
        )
    return attack


class Drill:
    def __init__(self, attack: Any, agent: int, seed: int, architecture: Architecture) -> None:
        options = Options.check({"attack": attack, "agents": agent + 1, "byzantine": 1, "seed": seed})
        self._adversary = Adversary(options, Defence(GeometricMedian(), 0, seed), architecture.output_bias)
        self._state: State = {}

    def answer(self, request: Request, own: Mapping[int, Report], steps: int, poisoned: Callable[..., Any]) -> bytes:
        messages, self._state, _ = self._adversary.corrupt(request, own, self._state, {}, poisoned)
        if not messages:
            return wire.encode_failure("")
        (message,), (honest,) = messages.values(), own.values()
        try:
            return wire.encode_report(message, steps) if message.keys() == honest.keys() else b"?"
        except (TypeError, ValueError, struct.error):  # the wire has no place for it, so it arrives malformed
            return b"?"


class Agent:
    """`own` holds its environment's options. `on_report` gets the round and the mean return of each new report."""

    def __init__(self, agent: int, own: Options, joining: Joining, on_report: Callable[[int, float], None]) -> None:
        self._agent, self._joining, self._on_report = agent, joining, on_report
        self._own = own.model_copy(update={"workers": joining.workers})
        self._workers, self._playing = joining.workers or machine.cores(), ExitStack()
        self._opened = self._task = open_task(self._own)
        self.hello, self._last_failure = Hello.of(self._task).encode(), ""
        self.policy: Policy | None = None
        """The server's latest."""
        self._forget()

    def conclude(self) -> None:
        """The run has ended. It may yet be resumed, so its state is kept until another starts."""
        self._concluded = True

    def _forget(self) -> None:
        self._concluded = False
        self._settings: Settings | None = None
        self._seed = secrets.randbits(63) if self._joining.seed is None else self._joining.seed

    def accept(self, message: bytes) -> None:
        if (settings := Settings.decode(message)) == self._settings:
            return
        if self._concluded:
            self._forget()
        self._adopt(settings)

    def _adopt(self, settings: Settings) -> None:
        if not settings.learning.keys() <= set(LEARNING_OPTIONS):
            raise wire.Malformed("it sets an option that is not the server's to set")
        try:
            options = Options.check(settings.learning | {"seed": self._seed, "horizon": settings.horizon})
        except InputError as error:
            raise wire.Malformed(wire.printable(str(error))) from None
        self._architectures = [shape.on(self._task) for shape in settings.shapes]
        steps = self._task.planned_steps(settings.horizon)
        self._workload = Workload(self._architectures, steps, options.critic, self._workers)
        self._workload.check(self._joining.memory, 1)
        self._playing.close()
        self._set_task(settings)
        simulator = self._playing.enter_context(closing(open_simulator(self._task, self._workers)))
        self._alone = LocalFederation(simulator, Learner.from_options(options, self._architectures[0]), 1, self._agent)
        attack = self._joining.attack
        self._drill = None if attack is None else Drill(attack, self._agent, self._seed, self._architectures[0])
        self._settings, self._cache = settings, ResponseCache(min(_CACHE_BYTES, self._joining.memory * 1e8))

    def _set_task(self, settings: Settings) -> None:
        if settings.horizon != self._opened.horizon:
            self._opened.close()
            self._opened = open_task(self._own.model_copy(update={"horizon": settings.horizon}))
        self._task = task = self._opened
        if (bound := settings.reward_bound) and not isinstance(task, CompiledTask):
            self._task = replace(task, rewards=(-bound, bound))  # the simulator checks each reward against it
        elif bound and not (task.rewards and max(map(abs, task.rewards)) <= bound):
            raise InputError(
                f"env: the run certifies its steps for rewards of at most {bound:g} in size; these may be more"
            )

    def answer(self, call: bytes) -> bytes:
        if call.startswith(wire.EVALUATION):
            return self._evaluate(call)
        is_result = call.startswith(wire.RESULT)
        round, episodes, measuring, numbers = wire.decode_request(call, wire.RESULT if is_result else wire.GRADIENT)
        (self.policy,) = policies_from(self._architectures[:1], numbers)
        if is_result:
            return wire.RESULT
        if not round or not episodes.start < episodes.stop <= _MOST_EPISODES_PER_ROUND:
            raise wire.Malformed("its round or its episodes are out of range")
        if self._concluded and round == 1 and (settings := self._settings):
            self._forget()
            self._adopt(settings)
        self._concluded = False
        request = Request(round, self.policy.params.copy(), self.policy.scaling.copy(), episodes, measuring)
        return self._cache.answer_to((round, episodes.start), call) or self._report(request, call)

    def _report(self, request: Request, call: bytes) -> bytes:
        self._workload.check(self._joining.memory, len(request.episodes))
        place = request.round, request.episodes.start
        (reports, failures, steps), state = self._alone.ask(request, self._cache.rewind(place))
        if failures:
            return self._failure(failures[self._agent])
        if self._drill:
            answer = self._drill.answer(request, reports, steps, self._alone.poisoned)
        else:
            answer = wire.encode_report(reports[self._agent], steps)
        self._cache.keep(place, call, answer, state)
        self._on_report(request.round, reports[self._agent]["mean_return"])
        return answer

    def _evaluate(self, call: bytes) -> bytes:
        evaluation, numbers = wire.decode_evaluation_request(call)
        policies = policies_from(self._architectures, numbers)
        if not (2 <= evaluation.episodes <= MOST_EPISODES and -1e50 <= evaluation.low <= evaluation.high <= 1e50):
            raise wire.Malformed("its episodes or its range of returns are out of range")
        if self._joining.attack == "silent":
            return wire.encode_failure("")
        if self._joining.attack not in (None, "none"):
            return wire.encode_evaluation_result(
                wire.EvaluationResult(evaluation.high - evaluation.low * (len(policies) - 1), 0.0)
            )
        if answer := self._cache.answer_to(_EVALUATION_PLACE, call):
            return answer
        self._workload.check(self._joining.memory, evaluation.episodes, kept=evaluation.episodes)
        stream = stream_key(self._seed, "certificate")
        try:
            samples: Any = sample_returns(self._task, self._workers, policies, stream, [self._agent], *evaluation)
        except (InputError, AgentFailure) as error:
            return self._failure(str(error))
        answer = wire.encode_evaluation_result(
            wire.EvaluationResult(float(np.mean(samples)), float(np.var(samples, ddof=1)))
        )
        self._cache.rewind(_EVALUATION_PLACE)
        self._cache.keep(_EVALUATION_PLACE, call, answer, {})
        return answer

    def _failure(self, cause: str) -> bytes:
        if cause != self._last_failure:
            logging.getLogger("medianrl").warning("failed: %s", cause)
        self._last_failure = cause
        return wire.encode_failure(cause)

    def close(self) -> None:
        with closing(self._opened):
            self._playing.close()
