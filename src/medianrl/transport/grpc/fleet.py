"""The server's calls to a fleet: a round's request, and a request to evaluate a policy."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np
import tomli_w

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.defence import admit
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import InputError, NoQuorum
from medianrl.core.messages import NO_BATCH, Fields, Replies, Report, Request
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.learners.outgoing import is_built_in
from medianrl.learners.wrapping import wrapped
from medianrl.models.ensemble import single_network
from medianrl.models.model import Policy
from medianrl.options.commands import MOST_AGENTS, Listening
from medianrl.options.plugins import label
from medianrl.options.schema import Options
from medianrl.storage import layout
from medianrl.storage.spaces_file import encode_spaces
from medianrl.transport.base import Roll, Transport
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.attendance import Call
from medianrl.transport.grpc.server import Server
from medianrl.transport.grpc.wire import Hello, Settings, Shape

_FAREWELL_SECONDS = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE, _NAP = 0.002, 10.0, 0.2


class FleetTransport(Transport):
    """Each agent keeps its own state."""

    def __init__(self, options: Options, task: Task, algorithm: Algorithm, listening: Listening) -> None:
        self._task, self._algorithm, self._listening, self._discarded = task, algorithm, listening, Counter[str]()
        kind, names = type(algorithm.learner), {kind: name for name, kind in wire.LEARNERS.items()}
        outgoing, self._agents = options.outgoing, options.agents
        self._extras = wrapped(algorithm.learner, options).takes()  # the wire has their order, and not their names
        if outgoing is not None and not is_built_in(outgoing):
            outgoing = wire.OWN + label(outgoing)[:100]
        settings = Settings(
            shapes=(Shape.of(algorithm.model),),
            horizon=task.horizon,
            learner=names.get(kind, wire.OWN + kind.__name__[:100]),
            local_steps=options.local_steps,
            outgoing=outgoing,
            learning={name: getattr(options, name) for name in kind.reads},
            fields=dict(algorithm.fields),
            reward_bound=algorithm.reward_bound,
        )
        self._versions, self._has_polled = dict[int, int](), False
        agents = MOST_AGENTS if options.forever else options.agents
        if options.forever:
            listening = listening.model_copy(update={"patience": listening.patience or math.inf})
        self._server = Server(listening, agents, Hello.of(task), settings, wire.count_numbers(algorithm.fields))

    def ask(self, request: Request, agents: Ints, state: State) -> tuple[Replies, State]:
        replies, steps, episodes, declined = Replies({}, {}, 0), [], len(request.episodes), set[int]()
        attendance, quorum = self._server.attendance, self._algorithm.defence.quorum
        if request.steps and (not self._has_polled or attendance.devices()):
            self._await_experience(request, quorum)

        def accept(agent: int, report: Report | None, claimed: int) -> bool:
            # Admission names the fault, so a report of another size goes on with arrays of no length.
            empty = {name: np.empty(0) if shape else 0.0 for name, shape in request.fields.items()}
            replies.reports[agent] = report = report or {"round": request.round, **empty}
            steps.append(min(max(claimed, episodes), episodes * self._task.horizon + request.steps))
            self._versions[agent] = request.version
            if faults := admit({0: report}, request, 1).dropped:
                attendance.log(agent, f"had a message dropped as {faults[0]}")
            return not faults

        arrays = [request.params, request.scaling, *(request.extras[name] for name in self._extras)]
        body = wire.encode_request(request.round, request.episodes, arrays, steps=request.steps, look=request.look)
        read = _reader(self._server, request.fields, replies.failures, accept, declined.add)
        # Agents that lack the round's experience cannot make up a quorum, however long it is waited for.
        needed = 0 if request.look or 2 * attendance.devices() > len(attendance.present) else quorum
        call = Call(f"round {request.round}", body, read, needed, self._listening.deadline, hurry_after=quorum)
        if len(agents) < self._agents:  # or a sample of silent liars could hold the fleet up
            call.quorum, call.company = 0, 0 if request.look else self._agents // 2 + 1
            call.unasked = set(range(self._agents)).difference(agents.tolist())
        self._discarded += self._server.broadcast(call, self.meanwhile)
        excused = dict.fromkeys(declined & self._devices(), NO_BATCH)
        return replies._replace(steps=sum(steps), excused=excused), state

    def _devices(self) -> set[int]:
        return {agent for agent, stream in dict(self._server.attendance.present).items() if stream.always_on}

    def _await_experience(self, request: Request, quorum: int) -> None:
        """Hand out the policy, and poll until a quorum has recorded a whole segment. Those who play on demand have.

        So no minority sets the pace, and the other devices are then asked for whatever they have.
        """
        poll, informed, began = (
            wire.Poll(request.version, request.rollbacks, request.steps),
            set[int](),
            time.monotonic(),
        )
        brief, whole, ready = wire.encode_poll(poll), wire.encode_poll(poll, [request.params, request.scaling]), {}

        def accept(agent: int, report: Report | None, steps: int) -> bool:
            if not (report and -1 <= report["ready"] <= 1):
                raise wire.Malformed("it is out of range")
            if report["ready"] < 0:
                informed.discard(agent)
            else:
                informed.add(agent)
                ready[agent], self._versions[agent] = report["ready"], request.version
            return True

        while True:
            ready.clear()
            read = _reader(self._server, wire.POLL_FIELDS, {}, accept)
            call = Call(f"round {request.round}", whole, read, quorum, self._listening.deadline, hurry_after=quorum)
            call.body_for = lambda agent: brief if agent in informed else None
            self._discarded += self._server.broadcast(call, self.meanwhile)
            self._has_polled, share = True, [*sorted(ready.values(), reverse=True), *[0.0] * quorum][quorum - 1]
            if share == 1:
                return
            # Until the quorum should be ready, at the rate so far.
            pause = (time.monotonic() - began) * min((1 - share) / (share or 1e-9), 2)
            end = time.monotonic() + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            while (left := end - time.monotonic()) > 0:
                time.sleep(min(left, _NAP))
                self.meanwhile()

    def roll(self) -> Roll:
        attendance, (size, shut_out) = self._server.attendance, self._server.roster.members
        copies = dict(attendance.last_heard), dict(self._versions), dict(attendance.strays)
        return Roll(size, shut_out, frozenset(dict(attendance.present)), *copies, attendance.lacks_quorum)

    def review(self, present: int) -> tuple[dict[str, float], dict[str, int]]:
        discarded, self._discarded = self._discarded, Counter()
        return {"withstands": self._algorithm.withstands(present)}, discarded

    def files(self) -> dict[str, bytes]:
        stored = self._listening.model_dump(include=set(Listening.model_fields), exclude_none=True)
        stored["credentials"] = str(stored["credentials"].expanduser().absolute())
        files = {layout.FLEET: tomli_w.dumps(stored).encode()}
        if not isinstance(self._task, TabularTask):  # the folder has that one whole
            files[layout.SPACES] = encode_spaces(self._task)
        return files

    def dismiss(self, policy: Policy, version: int) -> None:
        self._server.finished = True
        body = wire.encode_request(version, range(0), [policy.params, policy.scaling], wire.RESULT)
        deadline = min(_FAREWELL_SECONDS, self._listening.deadline)
        self._server.broadcast(Call("the trained policy", body, lambda agent, body: True, 0, deadline, final=True))

    def close(self) -> None:
        self._server.close()


def evaluate_on_fleet(
    listening: Listening,
    agents: int,
    quorum: int,
    policies: Sequence[Policy],
    horizon: int,
    asked: wire.EvaluationRequest,
) -> Floats:
    """Each agent's mean and variance of the returns, as two rows. They are NaN for an agent that did not answer."""
    models = [single_network(policy, "certifying over a fleet") for policy in policies]
    if mismatch := Hello.of(models[0]).mismatch(Hello.of(models[-1])):
        raise InputError(f"against: {mismatch}")
    results, failures = np.full((2, agents), math.nan), dict[int, str]()

    def accept(agent: int, report: Report | None, steps: int) -> bool:
        if not (report and abs(report["mean"]) <= 1e60 and 0 <= report["variance"] <= 1e120):
            raise wire.Malformed("it is out of range")
        results[:, agent] = report["mean"], report["variance"]
        return True

    body = wire.encode_evaluation_request(asked, [array for each in policies for array in (each.params, each.scaling)])
    settings = Settings(shapes=tuple(map(Shape.of, models)), horizon=horizon)
    with closing(Server(listening, agents, Hello.of(models[0]), settings, 2)) as server:
        read = _reader(server, wire.EVALUATION_FIELDS, failures, accept)
        server.broadcast(call := Call("the evaluation", body, read, quorum, listening.deadline, final=True))
        server.finished = True
    if call.valid < quorum:
        cause = "".join(f"; the commonest failure: {cause}" for cause, _ in Counter(failures.values()).most_common(1))
        raise NoQuorum(f"only {call.valid} valid evaluations of the {quorum} needed{cause}")
    return results


def _reader(
    server: Server,
    fields: Fields,
    failures: dict[int, str],
    accept: Callable[[int, Report | None, int], bool],
    decline: Callable[[int], None] = lambda agent: None,
) -> Callable[[int, bytes], bool]:
    """A call's `read`: it notes a failure, or hands the decoded report to `accept`."""

    def read(agent: int, body: bytes) -> bool:
        if (failure := wire.failure_in(body)) is None:
            return accept(agent, *wire.decode_report(body, fields))
        if failure:
            failures[agent] = failure
            server.attendance.log(agent, "failed", failure)
        else:
            decline(agent)
        return False

    return read
