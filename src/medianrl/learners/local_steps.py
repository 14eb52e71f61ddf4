"""Local steps: an agent learns on its own for a while, and reports the mean of the gradients that it followed.

With the optimiser `sgd` that is federated averaging. With another, the agent's steps are plain but as long as the
server's, and the server's optimiser works on the aggregate, as in Reddi et al. (2021).
"""

import numpy as np

from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.messages import Fields, Replies, Request
from medianrl.learners.base import Learner, Wrapper, merge, split
from medianrl.sampling.sampler import Sampler


class LocalSteps(Wrapper):
    def __init__(self, learner: Learner, count: int) -> None:
        super().__init__(learner)
        self._count = count

    def takes(self) -> Fields:
        """A step's factor on the gradient, and then the root mean square of the policy's move and of any critic's."""
        return {**self.learner.takes(), "local_step": (3,)}

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        parts = list(np.arange(len(agents))[:, None])
        first, state = self.learner(self._part(request, 0, request.learnt), agents, state, sampler)
        results = [self._go_on(request, first, *own, sampler) for own in split(agents, state, parts)]
        replies, state = merge(results, parts)
        return Replies(replies.reports, first.failures | replies.failures, first.steps + replies.steps), state

    def _go_on(
        self, request: Request, first: Replies, agents: Ints, state: State, sampler: Sampler
    ) -> tuple[Replies, State]:
        """One agent's further steps. All that it reports beside the gradient is from the server's policy."""
        agent, params, steps = int(agents[0]), request.learnt, 0
        if agent not in first.reports:
            return Replies({}, {}, 0), state
        reports = [first.reports[agent]]
        for index in range(1, self._count):
            params = params + self._move(request, reports[-1]["gradient"])
            replies, state = self.learner(self._part(request, index, params), agents, state, sampler)
            steps += replies.steps
            if agent not in replies.reports:
                return replies._replace(steps=steps), state
            reports.append(replies.reports[agent])
        report = reports[0] | {"gradient": sum(each["gradient"] for each in reports) / self._count}
        if "steps" in report:
            report["steps"] = sum(each["steps"] for each in reports)
        return Replies({agent: report}, {}, steps), state

    def _part(self, request: Request, index: int, params: Floats) -> Request:
        """The request for one step: its share of the episodes, or a look of its own at the segment."""
        size, (policy, critic) = len(request.episodes) // self._count, np.split(params, [self.model.size])
        return request._replace(
            params=policy,
            episodes=request.episodes[index * size : (index + 1) * size],
            steps=0 if index else request.steps,
            look=request.look * self._count + index,
            extras={**request.extras, **({"critic": critic} if len(critic) else {})},
        )

    @np.errstate(all="ignore")
    def _move(self, request: Request, gradient: Floats) -> Floats:
        factor, *lengths = request.extras["local_step"]
        parts = zip(np.split(gradient, [self.model.size]), lengths, strict=True)
        moves = [part * (factor + length / np.sqrt(np.square(part).mean())) for part, length in parts if len(part)]
        return np.asarray(np.nan_to_num(np.concatenate(moves), posinf=0, neginf=0).clip(-1e18, 1e18))
