"""The fleet, as the round loop sees it."""

from collections import Counter

import tomli_w

from medianrl.algorithms.defence import Admitted, Defence, admit
from medianrl.core.arrays import State
from medianrl.core.messages import Request
from medianrl.envs.tabular import TabularTask
from medianrl.learners.reinforce import LEARNING_OPTIONS, Answers
from medianrl.models.model import Policy
from medianrl.options.fleet import Listening
from medianrl.storage import layout
from medianrl.storage.spaces_file import encode_spaces
from medianrl.training.plan import Plan
from medianrl.transport.base import Federation, Review
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.attendance import Call
from medianrl.transport.grpc.server import Server
from medianrl.transport.grpc.wire import Hello, Settings, Shape

_FAREWELL_SECONDS = 2.0


class FleetFederation(Federation):
    """Each agent keeps its own state."""

    def __init__(self, plan: Plan, listening: Listening) -> None:
        options, architecture = plan.options, plan.policy.architecture
        self._plan, self._listening, self._discarded = plan, listening, Counter[str]()
        self._defence: Defence = plan.server.defence  # type: ignore[attr-defined]
        assumed = plan.task.rewards if options.algorithm == "certified" else None
        settings = Settings(
            shapes=(Shape.of(architecture),),
            horizon=plan.task.horizon,
            learning={name: getattr(options, name) for name in LEARNING_OPTIONS},
            reward_bound=max(*map(abs, assumed), 1e-30) if assumed else None,
        )
        numbers = architecture.size + 2 * architecture.observations.size
        self._server = Server(listening, options.agents, Hello.of(architecture), settings, numbers)

    def ask(self, request: Request, state: State) -> tuple[Answers, State]:
        answers, steps, episodes = Answers({}, {}, 0), [], len(request.episodes)

        def read(agent: int, body: bytes) -> bool:
            if (failure := wire.failure_in(body)) is not None:
                if failure:
                    answers.failures[agent] = failure
                    self._server.attendance.log(agent, "failed", failure)
                return False
            report, claimed = wire.decode_report(body)
            answers.reports[agent] = report  # type: ignore[assignment]
            steps.append(min(max(claimed, episodes), episodes * self._plan.task.horizon))
            if faults := admit({0: report}, request, 1).dropped:
                self._server.attendance.log(agent, f"had a message dropped as {faults[0]}")
            return not faults

        body, deadline = wire.encode_request(request), self._listening.deadline
        self._discarded += self._server.broadcast(
            Call(f"round {request.round}", body, read, self._defence.quorum, deadline)
        )
        return answers._replace(steps=sum(steps)), state

    def review(self, reports: Admitted) -> Review:
        """Certified steps count the absent among the faulty. Without stand-ins, a rule runs on those present."""
        options, defence, present = self._plan.options, self._defence, len(reports.agents)
        if options.algorithm == "certified":
            liars = defence.tolerate - (options.agents - present)
        elif defence.stand_ins(present):
            liars = defence.tolerate
        else:
            liars = min(defence.tolerate, defence.rule.most_liars(present))
        discarded, self._discarded = self._discarded, Counter()
        return Review({"withstands": max(liars, 0)}, discarded)

    def files(self) -> dict[str, bytes]:
        stored = self._listening.model_dump(include=set(Listening.model_fields), exclude_none=True)
        stored["credentials"] = str(stored["credentials"].expanduser().absolute())
        files = {layout.FLEET: tomli_w.dumps(stored).encode()}
        if not isinstance(self._plan.task, TabularTask):  # the folder has that one whole
            files[layout.SPACES] = encode_spaces(self._plan.task)
        return files

    def dismiss(self, policy: Policy) -> None:
        self._server.finished = True
        body = wire.encode_request(Request(0, policy.params, policy.scaling, range(0)), wire.RESULT)
        deadline = min(_FAREWELL_SECONDS, self._listening.deadline)
        self._server.broadcast(Call("the trained policy", body, lambda agent, body: True, 0, deadline, final=True))

    def close(self) -> None:
        self._server.close()
