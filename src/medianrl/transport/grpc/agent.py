"""What an agent of a fleet does with the server's messages. It trusts none of them."""

import hashlib
import logging
import math
import secrets
import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from medianrl.aggregators.median import GeometricMedian
from medianrl.algorithms.catalogue import find_algorithm
from medianrl.algorithms.defence import Defence
from medianrl.attacks.adversary import ATTACKS, Adversary, Target, find_attack
from medianrl.core.arrays import Floats, State
from medianrl.core.errors import AgentFailure, InputError, printable
from medianrl.core.messages import Report, Request
from medianrl.core.streams import stream_key
from medianrl.learners.base import Learner, memory_needs
from medianrl.learners.outgoing import OUTGOING
from medianrl.learners.wrapping import wrapped
from medianrl.models.model import Model, Policy
from medianrl.models.module import is_built_in
from medianrl.options.commands import Joining
from medianrl.options.schema import MOST_EPISODES, MOST_SEGMENT, Options
from medianrl.sampling.evaluation import sample_returns
from medianrl.storage.agent_folder import STATE, AgentFolder
from medianrl.storage.layout import POLICY
from medianrl.transport.base import LocalTransport
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.sites import Site
from medianrl.transport.grpc.wire import Hello, Malformed, Settings

# A parameter is held about this often: in messages, the network, gradients and momentum.
_COPIES = 24
# The bounds within which a server keeps a policy, and float32 can run it.
_LARGEST_PARAMETER, _SMALLEST_DEVIATION, _LARGEST_SCALING = 1e18, 1e-38, 1e38
_OVERHEAD_BYTES = 1000
# The attacks that a drill can run. The others place their rows by the honest reports' spread,
# and alone would send an honest gradient or none.
LONE_ATTACKS = (
    *("sign-flip", "gaussian", "ipm", "adaptive", "steer"),
    *("random-action", "action-flip", "observation-noise", "reward-flip", "reward-noise", "sleepernets"),
    *("non-finite", "silent", "none"),
)
_MOST_EPISODES_PER_ROUND, _CACHE_BYTES = 10**15, 16_000_000
_EVALUATION_PLACE = (0, 0)
# A slow device reports once it has this share of a segment.
_LEAST_BATCH = 0.25


def longest_call(gigabytes: float) -> int:
    """The longest message, in bytes, that an agent with so much memory accepts."""
    return int(gigabytes * 1e9 / _COPIES)


def policies_from(models: Sequence[Model], numbers: Floats) -> list[Policy]:
    """The policies in a message, which holds the parameters and then the scaling of each."""
    sizes = [size for each in models for size in (each.size, 2 * each.observations.size)]
    if len(numbers) != sum(sizes):
        raise Malformed(f"it has {len(numbers):,} numbers, not {sum(sizes):,}")
    pieces, policies = iter(np.split(numbers, np.cumsum(sizes)[:-1])), []
    for model in models:
        params, scaling = next(pieces), next(pieces).reshape(2, -1)
        bounded = abs(params).max() <= _LARGEST_PARAMETER and abs(scaling).max() <= _LARGEST_SCALING
        if not (bounded and scaling[1].min() >= _SMALLEST_DEVIATION):
            raise Malformed("its policy holds a NaN, or a number out of range")
        policies.append(Policy(model, params, scaling))
    return policies


class _Entry(NamedTuple):
    digest: bytes
    answer: bytes
    state: State
    size: int


class ResponseCache:
    """A call that comes again, after a lost connection or a server's restart, costs no episodes and counts once.

    A call's `place` is its round, and its first episode or its look.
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


def _place_of(request: Request) -> tuple[int, int]:
    return request.round, request.episodes.start + request.look


def checked_attack(given: Any) -> Any:
    """The attack of a drill, in which an agent lies with only its own episodes to go by."""
    attack = Options.check({"attack": given}).attack
    find_attack(attack)
    name = attack.partition("(")[0].strip() if isinstance(attack, str) else None
    if name in ATTACKS and name not in LONE_ATTACKS:
        raise InputError(
            f"attack: {name} needs the honest agents' reports, which an agent never sees;"
            f" simulate it with train, or choose from {', '.join(LONE_ATTACKS)}"
        )
    return attack


class Agent:
    """Answers the server's calls, from the experience of its `site`.

    `on_report` gets the round and the mean return of each new report.
    """

    def __init__(
        self, site: Site, joining: Joining, folder: AgentFolder, on_report: Callable[[int, float], None]
    ) -> None:
        self._site, self._joining, self._folder, self._on_report = site, joining, folder, on_report
        self._playing, self._task = ExitStack(), site.task
        self.hello, self._last_failure = Hello.of(site.task, site.always_on).encode(), ""
        self.number = -1
        """The server tells it."""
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
        self._polled: tuple[int, int] | None = None  # a server that was restarted may use the same names again
        if (settings := Settings.decode(message)) == self._settings:
            return
        if self._concluded:
            self._forget()
        self._adopt(settings)

    def _learner_type(self, name: str) -> type[Learner]:
        if name in wire.LEARNERS:
            return wire.LEARNERS[name]
        if not name.startswith(wire.OWN):
            raise wire.Malformed(f"it asks for the learner {printable(name)}, which this agent lacks")
        given = self._joining.algorithm
        if given is None or wire.OWN + (kind := find_algorithm(given).learner_type).__name__[:100] != name:
            raise InputError(f"algorithm: the run's learner is {printable(name)}, and a server sends no code; give it")
        return kind

    def _outgoing(self, stated: str | None) -> Any:
        """The agent's own comes first, since it may guard the agent's privacy. The server can name no code."""
        if self._joining.outgoing is not None or stated is None:
            return self._joining.outgoing
        if stated.partition("(")[0].strip() not in OUTGOING:
            raise InputError(f"outgoing: the run's is {printable(stated)}, and a server sends no code; give it")
        return stated

    def _adopt(self, settings: Settings) -> None:
        kind, outgoing = self._learner_type(settings.learner), self._outgoing(settings.outgoing)
        if self._site.always_on and not kind.plays_segments:
            raise InputError("algorithm: a Device learns with ppo; serve with --forever, or with --algorithm ppo")
        if not settings.learning.keys() <= set(kind.reads):
            raise wire.Malformed("it sets an option that is not the server's to set")
        try:
            own: dict[str, Any] = {
                "seed": self._seed,
                "horizon": settings.horizon,
                "agents": settings.agent + 1,
                "byzantine": 1,
            }
            own |= {"attack": self._joining.attack, "outgoing": outgoing, "local_steps": settings.local_steps}
            self._options = options = Options.check(settings.learning | own)
        except InputError as error:
            raise wire.Malformed(printable(str(error))) from None
        factory = self._joining.policy
        if (
            factory
            and not is_built_in(factory)
            and all(not each.module or each.module.name for each in settings.shapes)
        ):
            raise InputError("policy: the run trains a built-in network, and takes no module of yours")
        self._models = [shape.on(self._task, factory, self._joining.torch_device) for shape in settings.shapes]
        model = self._models[0]
        self._learner = learner = wrapped(kind(model, options), options)
        self._check_memory(1)
        if not settings.fields.items() <= learner.offers().items():
            raise wire.Malformed("it asks for a report that this agent cannot make")
        self._playing.close()
        self._settings, self.number = None, settings.agent
        self._task, sampler = self._site.open(settings, model, options.log_info)
        transport = LocalTransport(learner, sampler)
        self._ask = self._playing.enter_context(closing(transport)).ask
        self._adversary = Adversary(options, model, self._task)
        self._playing.callback(self._adversary.close)
        self._attack_state: State = {}
        self._settings, self._cache = settings, ResponseCache(min(_CACHE_BYTES, self._joining.memory * 1e8))
        self._key = hashlib.sha256(settings.encode()).hexdigest()
        self._stored = self._folder.state(STATE, self._key)

    def _check_memory(self, episodes: int, kept: int = 0, steps: int = 0) -> None:
        """Before anything is allocated on the server's word. `kept` returns are held until the end."""
        options, models, allowed = self._options, self._models, self._joining.memory
        work = self._task, options.horizon or 0, 1, episodes, options.critic, self._site.workers, steps
        need = sum(sum(memory_needs(model, *work).values()) for model in models) + 40 * kept
        if need > allowed * 1e9:
            asked = f"segments of {steps:,}" if steps else f"{episodes:,} episodes of {options.horizon:,}"
            raise InputError(
                f"memory: the server asks for {sum(model.size for model in models):,} parameters and {asked}"
                f" steps, which would take about {need / 1e9:,.2f} GB;"
                f" this agent allows {allowed:g}"
            )

    def answer(self, call: bytes) -> bytes:
        kinds = {wire.EVALUATION: self._evaluate, wire.POLL: self._poll}
        answer = kinds.get(call[:1], self._train)(call)
        self._folder.save()
        return answer

    def _publish(self, policy: Policy, version: int) -> None:
        self.policy = policy
        self._folder.put(POLICY, partial(policy.encode, version))
        self._site.publish(policy, version)

    def _poll(self, call: bytes) -> bytes:
        poll, numbers = wire.decode_poll(call)
        if not (self._learner.plays_segments and 0 < poll.steps <= MOST_SEGMENT):
            raise wire.Malformed("its steps are out of range")
        if len(numbers):
            (policy,) = policies_from(self._models[:1], numbers)
            self._check_memory(0, steps=poll.steps)
            self._site.follow(poll.rollbacks)
            self._publish(policy, poll.version)
            self._polled = poll[:2]
        ready = self._site.ready(poll.steps) if self._polled == poll[:2] else -1.0
        return wire.encode_report({"round": 0, "ready": ready}, wire.POLL_FIELDS)

    def _train(self, call: bytes) -> bytes:
        is_result = call.startswith(wire.RESULT)
        round, episodes, steps, look, numbers = wire.decode_request(call, wire.RESULT if is_result else wire.TRAINING)
        takes = {} if is_result else self._learner.takes()
        numbers, extras = np.split(numbers, [max(len(numbers) - wire.count_numbers(takes), 0)])
        (policy,) = policies_from(self._models[:1], numbers)
        if is_result:
            self._publish(policy, round)
            return wire.RESULT
        if not (abs(extras) <= _LARGEST_SCALING).all():
            raise wire.Malformed("its critic holds a NaN, or a number out of range")
        if self._learner.plays_segments:
            is_sound = not episodes and steps <= MOST_SEGMENT and bool(steps) != bool(look)
        else:
            is_sound = episodes.start < episodes.stop <= _MOST_EPISODES_PER_ROUND and not (steps or look)
        if not (round and is_sound) or len(episodes) % self._options.local_steps:
            raise wire.Malformed("its round, its episodes or its steps are out of range")
        if self._concluded and round == 1 and (settings := self._settings):
            self._forget()
            self._adopt(settings)
        self._concluded = False
        fields = self._settings.fields if self._settings else {}
        if not (look or self._site.always_on):  # a device acts only with what a poll brings
            self._publish(policy, round - 1)
        request = Request(round, policy.params, policy.scaling, episodes, fields, steps=steps, look=look)
        request = request._replace(extras=wire.by_name(extras, takes))
        return self._cache.answer_to(_place_of(request), call) or self._report(request, call)

    def _report(self, request: Request, call: bytes) -> bytes:
        self._check_memory(len(request.episodes), steps=request.steps)
        if request.steps and self._site.ready(request.steps) < _LEAST_BATCH:
            self._cache.rewind(_place_of(request))
            return wire.encode_failure("")
        stored = self._stored if request.round > 1 else {}
        before = self._cache.rewind(place := _place_of(request)) or stored
        (reports, failures, steps, _), state = self._adversary.ask(self._ask, request, np.array([self.number]), before)
        if failures:
            return self._failure(failures[self.number])
        if (report := reports.get(self.number)) is None:  # it was not there when the round's segment was played
            return wire.encode_failure("")
        if self._joining.attack is None:
            answer = wire.encode_report(report, request.fields, steps, self._options.outgoing is not None)
        else:
            answer = self._lie(request, report, steps, before)
        self._cache.keep(place, call, answer, state)
        if not request.look:
            self._folder.put_state(STATE, self._key, state)
            self._on_report(
                request.round, report.get("mean_return", math.nan) if report.get("episodes", 1) else math.nan
            )
        return answer

    def _lie(self, request: Request, honest: Report, steps: int, before: State) -> bytes:
        reports, state = {self.number: honest}, self._attack_state
        target = Target(Defence(GeometricMedian(), 0, self._seed), {})
        messages, self._attack_state, *_ = self._adversary.corrupt(request, reports, state, target, before, self._ask)
        if (message := messages.get(self.number)) is None:
            return wire.encode_failure("")
        try:
            return wire.encode_report(message, request.fields, steps) if message.keys() == honest.keys() else b"?"
        except TypeError, ValueError, struct.error:  # the wire has no place for it, so it arrives malformed
            return b"?"

    def _evaluate(self, call: bytes) -> bytes:
        evaluation, numbers = wire.decode_evaluation_request(call)
        policies = policies_from(self._models, numbers)
        if not (2 <= evaluation.episodes <= MOST_EPISODES and -1e50 <= evaluation.low <= evaluation.high <= 1e50):
            raise wire.Malformed("its episodes or its range of returns are out of range")
        if self._joining.attack == "silent" or self._site.always_on:
            return wire.encode_failure("")
        if self._joining.attack not in (None, "none"):
            return _encode_result(evaluation.high - evaluation.low * (len(policies) - 1), 0.0)
        if answer := self._cache.answer_to(_EVALUATION_PLACE, call):
            return answer
        self._check_memory(evaluation.episodes, kept=evaluation.episodes)
        stream = stream_key(self._seed, "certificate")
        try:
            samples: Any = sample_returns(self._task, self._site.workers, policies, stream, [self.number], *evaluation)
        except (InputError, AgentFailure) as error:
            return self._failure(str(error))
        answer = _encode_result(float(np.mean(samples)), float(np.var(samples, ddof=1)))
        self._cache.rewind(_EVALUATION_PLACE)
        self._cache.keep(_EVALUATION_PLACE, call, answer, {})
        return answer

    def _failure(self, cause: str) -> bytes:
        if cause != self._last_failure:
            logging.getLogger("medianrl").warning("failed: %s", cause)
        self._last_failure = cause
        return wire.encode_failure(cause)

    def close(self) -> None:
        with closing(self._site):
            self._playing.close()
            self._folder.save(now=True)


def _encode_result(mean: float, variance: float) -> bytes:
    return wire.encode_report({"round": 0, "mean": mean, "variance": variance}, wire.EVALUATION_FIELDS)
