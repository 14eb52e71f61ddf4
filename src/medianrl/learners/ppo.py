"""The PPO learner (Schulman et al., 2017): play a segment, and report gradients on it for as long as the server asks.

A report's gradient has two parts, the clipped surrogate's and the shared critic's. Each is scaled to length 1, so that
neither drowns the other in the median, and all honest agents speak equally loudly.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats, Ints, Singles, State, join_states, state_of
from medianrl.core.messages import Fields, Replies, Request
from medianrl.core.streams import generator, stream_key
from medianrl.engine.compiling import kernel, subroutine
from medianrl.learners.base import STEPS_AT_ONCE, Learner, merge, observed_moments, split
from medianrl.learners.critic import critic_for
from medianrl.models.likelihood import allowed_only, entropy_slope, log_likelihood
from medianrl.models.model import Forward, History, Model, Policy
from medianrl.options.schema import Options
from medianrl.sampling.sampler import Sampler, SegmentJob, Segments

# A ratio beyond e to this power is no news, and could overflow.
_LARGEST_LOG_RATIO = 5.0
_LARGEST_WEIGHT = 5.0
# Advantages that differ by less than this share of the values' scale are rounding, which must not be scaled up.
_ROUNDING = 1e-6
# From so many steps in a look, the critic's part is worth a thread of its own.
_THREADED = 800

type _Begin = Callable[[Callable[[], Any]], Callable[[], Any]]


class PPOLearner(Learner):
    reads = ("gamma", "trace", "step_bonus", "minibatches", "clip_range", "entropy_bonus", "unroll", "log_info")
    plays_segments = True

    def __init__(self, model: Model, options: Options) -> None:
        super().__init__(model, options)
        self.critic = critic_for(model)

    def offers(self) -> Fields:
        moments = dict.fromkeys(("observation_mean", "observation_variance"), (self.model.observations.size,))
        numbers = dict.fromkeys(("mean_return", "episodes", "value_mean", "value_variance", "divergence"), ())
        # For each key: its mean, and the share of the steps that gave one.
        info = {"info": (2, len(self.options.log_info))} if self.options.log_info else {}
        return {"gradient": (self.model.size + self.critic.size,), **numbers, **moments, **info}

    def takes(self) -> Fields:
        return {"critic": (self.critic.size,), "value_scaling": (2,)}

    def __call__(self, request: Request, agents: Ints, state: State, sampler: Sampler) -> tuple[Replies, State]:
        """An agent whose segment failed, or who was not there to play it, has no report in the round's later looks."""
        policy, failures = Policy(self.model, request.params, request.scaling), dict[int, str]()
        if request.steps:
            state, failures = self._play(request, policy, agents, state, sampler)
        elif not state:
            return Replies({}, {}, 0), state
        scaling = np.hstack([request.scaling, self.critic.no_scaling()[:, self.model.observations.size :]])
        critic = Policy(self.critic, request.extras["critic"], scaling)
        groups = -(-state["rewards"].size // STEPS_AT_ONCE)
        is_worth_a_thread = state["rewards"].size >= _THREADED * self.options.minibatches and sampler.workers > 1
        with _beside(is_worth_a_thread) as begin:
            look = partial(self._look, request, policy, critic, begin)
            if min(groups, len(agents)) == 1:
                replies, state = look(agents, state)
            else:
                parts = np.array_split(np.arange(len(agents)), min(groups, len(agents)))
                replies, state = merge([look(*own) for own in split(agents, state, parts)], parts)
        steps = state["rewards"].shape[1] * (len(agents) - len(failures)) if request.steps else 0
        return Replies(replies.reports, failures, steps), state

    def _play(
        self, request: Request, policy: Policy, agents: Ints, state: State, sampler: Sampler
    ) -> tuple[State, dict[int, str]]:
        stream = stream_key(self.options.seed, "training", request.round)
        job = SegmentJob(policy, stream, agents, request.steps, log_info=self.options.log_info)
        segments, under_way, failures, info, behaviour = sampler.play_segments(job, state_of(state, "episode"))
        sound = np.array([agent not in failures for agent in agents.tolist()])
        for field in segments:
            field[~sound] = 0
        is_end = segments.ended & ~np.isnan(segments.returns)
        ended, zeros = is_end.sum(axis=1), np.zeros(len(agents))
        mean_return = np.where(is_end, segments.returns, 0).sum(axis=1) / np.maximum(ended, 1)
        segments.masks[~sound] = True
        mean, variance = observed_moments(segments.observations)
        return {
            **segments._replace(rewards=segments.rewards + self.options.step_bonus)._asdict(),
            **join_states({"episode": under_way}),
            "round": np.where(sound, request.round, 0),
            "episodes": state.get("episodes", zeros) + ended,
            "mean_return": np.where(ended > 0, mean_return, state.get("mean_return", zeros)),
            "observation_mean": mean,
            "observation_variance": variance,
            **({} if behaviour is None else {"behaviour": behaviour}),
            **({"info": _means(info)} if job.log_info and info is not None else {}),
        }, failures

    @np.errstate(all="ignore")  # the server drops a report that is not finite
    def _look(
        self, request: Request, policy: Policy, critic: Policy, begin: _Begin, agents: Ints, state: State
    ) -> tuple[Replies, State]:
        options, space, (shift, scale) = self.options, self.model.actions, request.extras["value_scaling"]
        segments = Segments(*(state[name] for name in Segments._fields))
        steps = segments.rewards.shape[1]
        minibatches = min(options.minibatches, steps)
        # With memory, a minibatch consists of runs of consecutive steps.
        run = min(options.unroll, steps // minibatches) if self.model.memory_size else 1
        if request.steps:
            outputs = self._forward(policy, segments, np.arange(steps), run).outputs
            state = state | {"log_likelihood": log_likelihood(space, outputs, segments.drawn)[0]}
        # Steps that an older policy took count by how much likelier the round's policy is to take them.
        weights = np.exp(state["log_likelihood"] - state["behaviour"]) if "behaviour" in state else None
        epoch, minibatch = divmod(request.look, minibatches)
        chosen = _minibatches(options.seed, request.round, epoch, steps, run, minibatches)[minibatch]
        gradients = np.empty((len(agents), self.model.size + self.critic.size))
        # Each epoch asks the improved critic again.
        judged = begin(state.copy if minibatch else partial(self._advantages, critic, shift, scale, segments, weights))

        @np.errstate(all="ignore")
        def write_critics_part() -> None:
            seen = _with_memory(segments.observations.take(chosen, axis=1), segments.memory.take(chosen, axis=1))
            values, pull_back = self.critic.forward(critic, seen)
            errors = (judged()["targets"].take(chosen, axis=1) - shift) / scale - values[..., 0]
            _write_unit(errors, errors)  # they may be too large for float32
            _write_unit(pull_back(errors[..., None]), gradients[:, self.model.size :])

        finish_critic = begin(write_critics_part)
        outputs, pull_back = self._forward(policy, segments, chosen, run)
        likelihood, scores = log_likelihood(space, outputs, segments.drawn.take(chosen, axis=1))
        log_ratios = np.minimum(likelihood - state["log_likelihood"].take(chosen, axis=1), _LARGEST_LOG_RATIO)
        ratios, state = np.exp(log_ratios), state | judged()
        advantages = state["advantages"].take(chosen, axis=1)
        is_clipped = np.where(advantages > 0, ratios > 1 + options.clip_range, ratios < 1 - options.clip_range)
        slopes = np.where(is_clipped, 0, advantages * ratios)[..., None] * scores
        if options.entropy_bonus:
            slopes += options.entropy_bonus * entropy_slope(space, outputs)
        _write_unit(pull_back(slopes), gradients[:, : self.model.size])
        finish_critic()

        columns = state | {"gradient": gradients, "divergence": np.maximum(ratios - 1 - log_ratios, 0).mean(axis=1)}
        reports = {
            agent: {"round": request.round} | {name: columns[name][row] for name in request.fields}
            for row, agent in enumerate(agents.tolist())
            if state["round"][row] == request.round
        }
        return Replies(reports, {}, 0), state

    def _forward(self, policy: Policy, segments: Segments, chosen: Ints, run: int) -> Forward:
        """Over the `chosen` steps. Each run of them starts from the memory that it was played with."""
        history = None
        if self.model.memory_size:
            follows = (chosen % run > 0) & ~segments.ended.take(chosen - 1, axis=1)
            history = History(follows, segments.memory.take(chosen, axis=1))
        outputs, pull_back = self.model.forward(policy, segments.observations.take(chosen, axis=1), history)
        return Forward(allowed_only(outputs, segments.masks.take(chosen, axis=1)), pull_back)

    @np.errstate(all="ignore")
    def _advantages(
        self, critic: Policy, shift: float, scale: float, segments: Segments, weights: Floats | None
    ) -> State:
        """Generalised advantages (Schulman et al., 2016), standardised for each agent, and the critic's targets.

        Importance `weights` cut the traces as in V-trace (Espeholt et al., 2018), and weigh the advantages. PPO's clip
        stays around the round's policy (Hilton, Cobbe and Schulman, 2022).
        """
        seen = _with_memory(segments.observations, segments.memory)
        values = shift + scale * self.critic.forward(critic, seen).outputs[..., 0]
        # The critic speaks for what a truncation, or the segment's end, cuts off.
        cut = segments.ended.copy()
        cut[:, -1] = True
        following = np.roll(values, -1, axis=1)
        last = _with_memory(segments.following[cut], segments.remembered[cut])
        following[cut] = shift + scale * self.critic.forward(critic, last[None]).outputs[0, :, 0]
        advantages = segments.rewards + self.options.gamma * np.where(segments.terminated, 0, following) - values
        traces = np.ones(values.shape) if weights is None else np.minimum(weights, 1)
        _sum_tails(advantages, segments.ended, self.options.gamma * self.options.trace * traces)
        targets, deviation = values + traces * advantages, advantages.std(axis=1, keepdims=True)
        centred = advantages - advantages.mean(axis=1, keepdims=True)
        if weights is not None:
            centred *= np.minimum(weights, _LARGEST_WEIGHT)
        return {
            "advantages": np.where(deviation > _ROUNDING * scale, centred / deviation, 0),
            "targets": targets,
            "value_mean": targets.mean(axis=1),
            "value_variance": targets.var(axis=1),
        }


@contextmanager
def _beside(threaded: bool) -> Iterator[_Begin]:
    """A function that begins some work, and gives what waits for its result. Without a thread, that does the work."""
    with ThreadPoolExecutor(1, "medianrl") as thread:
        yield (lambda work: thread.submit(work).result) if threaded else cache


@lru_cache(maxsize=8)
def _minibatches(seed: int, round: int, epoch: int, steps: int, run: int, count: int) -> list[Ints]:
    """The steps of each, in runs of so many."""
    order = generator(seed, f"epoch {epoch}", round).permutation(-(-steps // run))
    parts = ((run * np.sort(order[first::count])[:, None] + np.arange(run)).ravel() for first in range(count))
    return [part[part < steps] for part in parts]


def _means(info: Floats) -> Floats:
    given = (~np.isnan(info)).sum(axis=1)
    return np.stack([np.nansum(info, axis=1) / np.maximum(given, 1), given / info.shape[1]], axis=1)


def _with_memory(rows: Floats, memory: Singles) -> Floats:
    """What the critic sees."""
    return np.concatenate([rows, memory], axis=-1) if memory.shape[-1] else rows


@kernel
def _write_unit(rows: Floats, units: Floats) -> None:
    """Each row at length 1. Zero stays zero."""
    for row in range(len(rows)):
        factor = 1 / (math.sqrt(_square(rows[row])) or 1.0)
        for k in range(rows.shape[1]):
            units[row, k] = factor * rows[row, k]


@subroutine
def _square(row: Floats) -> float:
    total = 0.0
    for k in range(len(row)):
        total += row[k] * row[k]
    return total


@kernel
def _sum_tails(differences: Floats, ended: Any, decays: Floats) -> None:
    for agent in range(len(differences)):
        for time in range(differences.shape[1] - 2, -1, -1):
            if not ended[agent, time]:
                differences[agent, time] += decays[agent, time + 1] * differences[agent, time + 1]
