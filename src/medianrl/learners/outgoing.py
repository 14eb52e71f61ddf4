"""What an agent does to its gradient before it sends it: compression, or the user's own code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from medianrl.core.arrays import Floats, Ints, State, join_states, rows_of, state_of, without_owner
from medianrl.core.messages import Replies, Request
from medianrl.core.streams import generator
from medianrl.learners.base import Learner, Wrapper, merge
from medianrl.options.parsing import Checked, Real
from medianrl.options.plugins import build_named, checked_reals, copy_state, is_long_form, label, with_state
from medianrl.sampling.sampler import Sampler


@dataclass(frozen=True)
class Sender:
    """What a function for `outgoing` knows besides the gradient."""

    agent: int
    round: int
    _stream: tuple[int, str]

    @cached_property
    def rng(self) -> np.random.Generator:
        return generator(*self._stream, self.round)


class Compression(Checked):
    """With `feedback`, what is left out is added to the next gradient (Karimireddy et al., 2019)."""

    feedback: bool = True

    def compress(self, gradient: Floats) -> Floats:
        raise NotImplementedError

    def __call__(self, gradient: Floats, sender: Sender, state: State) -> tuple[Floats, State]:
        whole = gradient + state.get("error", 0.0)
        with np.errstate(all="ignore"):  # the server drops a report that is not finite
            sent = self.compress(whole)
            error = whole - sent
        return sent, {"error": np.where(np.isfinite(error), error, 0)} if self.feedback else {}


class TopK(Compression):
    """The `share` of the coordinates that are largest in size, as float32."""

    share: Real = Field(0.1, gt=0, le=1)

    def compress(self, gradient: Floats) -> Floats:
        count, sent = max(round(self.share * len(gradient)), 1), np.zeros(len(gradient))
        kept = np.argpartition(abs(gradient), -count)[-count:]
        sent[kept] = gradient[kept].astype(np.float32)
        return sent


class Sign(Compression):
    """Each coordinate's sign, times their mean size."""

    feedback: bool = False

    def compress(self, gradient: Floats) -> Floats:
        return np.asarray(np.sign(gradient) * abs(gradient).mean())


OUTGOING: dict[str, type[Compression]] = {"top-k": TopK, "sign": Sign}


class Outgoing(Wrapper):
    """A user's is `function(gradient) -> gradient`, or `function(gradient, sender, state) -> (gradient, state)`."""

    def __init__(self, learner: Learner, given: Any) -> None:
        super().__init__(learner)
        function: Callable[..., Any] = build_named("outgoing", given, OUTGOING)
        self._function, self._owner = function, f"outgoing {label(given)}"
        self._takes_state = is_long_form(self._owner, function, "gradient", "gradient, sender, state")

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        replies, learnt = self.learner(request, agents, without_owner(state, "outgoing"), sampler)
        before, results = state_of(state, "outgoing"), []
        for row, agent in enumerate(agents.tolist()):
            own = rows_of(before, row)
            if report := replies.reports.get(agent):
                own = own if own.pop("(begun)", False) else {}
                report["gradient"], own = self._sent(report["gradient"], request, agent, own)
                own |= {"(begun)": np.array(True)}
            results.append((Replies({}, {}, 0), {name: np.asarray(array)[None] for name, array in own.items()}))
        return replies, learnt | join_states({"outgoing": merge(results, list(np.arange(len(agents))[:, None]))[1]})

    def _sent(self, gradient: Floats, request: Request, agent: int, state: State) -> tuple[Floats, State]:
        if self._takes_state:
            sender = Sender(agent, request.round, (self.options.seed, f"outgoing {agent} {request.look}"))
            result = self._function(gradient.copy(), sender, copy_state(self._owner, state))
            sent, state = with_state(self._owner, result, "gradient")
        else:
            sent = self._function(gradient.copy())
        return checked_reals(self._owner, sent, gradient.shape), state


def is_built_in(given: Any) -> bool:
    return isinstance(given, str) and given.partition("(")[0].strip() in OUTGOING
