"""What an agent does with the server's messages. It trusts none of them."""

import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from medianrl import machine
from medianrl.agent.reporting import LEARNING_OPTIONS, Learner
from medianrl.agent.simulation import open_simulator
from medianrl.config import MOST_EPISODES, Options
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.finding import open_task
from medianrl.errors import AgentFailure, InputError
from medianrl.federation.fleet import wire
from medianrl.federation.fleet.drill import Drill
from medianrl.federation.fleet.limits import Workload, policies_from
from medianrl.federation.fleet.options import Joining
from medianrl.federation.fleet.recall import Recall
from medianrl.federation.fleet.terms import Spaces, Terms
from medianrl.federation.local import LocalFederation
from medianrl.messages import Request
from medianrl.policies.policy import Policy
from medianrl.runs.certificate import sample_returns
from medianrl.streams import stream_key

_MOST_EPISODES_PER_ROUND, _RECALL_BYTES = 10**15, 16_000_000
_TRIAL_PLACE = (0, 0)


class Member:
    """`own` holds its environment's options. `on_report` gets the round and the mean return of each new report."""

    def __init__(self, agent: int, own: Options, joining: Joining, on_report: Callable[[int, float], None]) -> None:
        self._agent, self._joining, self._on_report = agent, joining, on_report
        self._own = own.model_copy(update={"workers": joining.workers})
        self._workers, self._playing = joining.workers or machine.cores(), ExitStack()
        self._opened = self._task = open_task(self._own)
        self.greeting, self._last_failure = Spaces.of(self._task).encode(), ""
        self.policy: Policy | None = None
        """The server's latest."""
        self._forget()

    def conclude(self) -> None:
        """The run has ended. It may yet be resumed, so its state is kept until another starts."""
        self._concluded = True

    def _forget(self) -> None:
        self._concluded = False
        self._terms: Terms | None = None
        self._seed = secrets.randbits(63) if self._joining.seed is None else self._joining.seed

    def accept(self, message: bytes) -> None:
        if (terms := Terms.decode(message)) == self._terms:
            return
        if self._concluded:
            self._forget()
        self._adopt(terms)

    def _adopt(self, terms: Terms) -> None:
        if not terms.learning.keys() <= set(LEARNING_OPTIONS):
            raise wire.Malformed("it sets an option that is not the server's to set")
        try:
            options = Options.check(terms.learning | {"seed": self._seed, "horizon": terms.horizon})
        except InputError as error:
            raise wire.Malformed(wire.printable(str(error))) from None
        self._architectures = [shape.on(self._task) for shape in terms.shapes]
        steps = self._task.planned_steps(terms.horizon)
        self._workload = Workload(self._architectures, steps, options.critic, self._workers)
        self._workload.check(self._joining.memory, 1)
        self._playing.close()
        self._set_task(terms)
        simulator = self._playing.enter_context(closing(open_simulator(self._task, self._workers)))
        self._alone = LocalFederation(simulator, Learner.from_options(options, self._architectures[0]), 1, self._agent)
        attack = self._joining.attack
        self._drill = None if attack is None else Drill(attack, self._agent, self._seed, self._architectures[0])
        self._terms, self._recall = terms, Recall(min(_RECALL_BYTES, self._joining.memory * 1e8))

    def _set_task(self, terms: Terms) -> None:
        if terms.horizon != self._opened.horizon:
            self._opened.close()
            self._opened = open_task(self._own.model_copy(update={"horizon": terms.horizon}))
        self._task = task = self._opened
        if (bound := terms.reward_bound) and not isinstance(task, CompiledTask):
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
        if self._concluded and round == 1 and (terms := self._terms):
            self._forget()
            self._adopt(terms)
        self._concluded = False
        request = Request(round, self.policy.params.copy(), self.policy.scaling.copy(), episodes, measuring)
        return self._recall.answer_to((round, episodes.start), call) or self._report(request, call)

    def _report(self, request: Request, call: bytes) -> bytes:
        self._workload.check(self._joining.memory, len(request.episodes))
        place = request.round, request.episodes.start
        (reports, failures, steps), state = self._alone.ask(request, self._recall.rewind(place))
        if failures:
            return self._failure(failures[self._agent])
        if self._drill:
            answer = self._drill.answer(request, reports, steps, self._alone.poisoned)
        else:
            answer = wire.encode_report(reports[self._agent], steps)
        self._recall.keep(place, call, answer, state)
        self._on_report(request.round, reports[self._agent]["mean_return"])
        return answer

    def _evaluate(self, call: bytes) -> bytes:
        trial, numbers = wire.decode_trial(call)
        policies = policies_from(self._architectures, numbers)
        if not (2 <= trial.episodes <= MOST_EPISODES and -1e50 <= trial.low <= trial.high <= 1e50):
            raise wire.Malformed("its episodes or its range of returns are out of range")
        if self._joining.attack == "silent":
            return wire.encode_failure("")
        if self._joining.attack not in (None, "none"):
            return wire.encode_summary(wire.Summary(trial.high - trial.low * (len(policies) - 1), 0.0))
        if answer := self._recall.answer_to(_TRIAL_PLACE, call):
            return answer
        self._workload.check(self._joining.memory, trial.episodes, kept=trial.episodes)
        stream = stream_key(self._seed, "certificate")
        try:
            samples: Any = sample_returns(self._task, self._workers, policies, stream, [self._agent], *trial)
        except (InputError, AgentFailure) as error:
            return self._failure(str(error))
        answer = wire.encode_summary(wire.Summary(float(np.mean(samples)), float(np.var(samples, ddof=1))))
        self._recall.rewind(_TRIAL_PLACE)
        self._recall.keep(_TRIAL_PLACE, call, answer, {})
        return answer

    def _failure(self, cause: str) -> bytes:
        if cause != self._last_failure:
            logging.getLogger("medianrl").warning("failed: %s", cause)
        self._last_failure = cause
        return wire.encode_failure(cause)

    def close(self) -> None:
        with closing(self._opened):
            self._playing.close()
