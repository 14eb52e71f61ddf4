"""A sampler for a simulated attacker, which alters experience as it is played. No learner needs to know.

`observe(observations, play)` and `act(actions, play)` are called in each step, with a row for each episode that is
played side by side. `reward(rewards, play)` is called afterwards, with one agent's steps laid end to end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Singles, State, rows_of
from medianrl.core.errors import InputError
from medianrl.core.messages import Tampering
from medianrl.core.spaces import Box
from medianrl.engine.noise import advanced, episode_keys
from medianrl.models.model import RANDOM, Actor, Batch, Model, Policy
from medianrl.options.plugins import checked_reals, label
from medianrl.sampling.sampler import Job, Played, Sampler, SegmentJob, Segments, joined_segments


@dataclass
class Play:
    """What an attack knows of the steps that it alters."""

    policy: Policy
    gamma: float
    rng: np.random.Generator
    _steps: Callable[[], tuple[Floats, Singles | None]]
    ends: Flags | None = None
    """For `reward`: whether each step is the last of its episode, or of the segment."""

    @property
    def observations(self) -> Floats:
        """[step, number], as the policy got them."""
        return self._steps()[0].astype(np.float64)

    @property
    def actions(self) -> Floats:
        """[step, component], as the policy chose them: a choice's number from 0, or a real in the box's units."""
        model, drawn = self.policy.model, self._steps()[1]
        if drawn is None:
            raise InputError("attack: play.actions is known only in alter_rewards")
        if not isinstance(model.actions, Box):
            return drawn.astype(np.float64)
        centres, units = np.array(model.action_units)
        return np.asarray(np.clip(centres + units * drawn, model.actions.low, model.actions.high))


class TamperedSampler:
    def __init__(self, sampler: Sampler, tampering: Tampering, gamma: float) -> None:
        self._sampler, self._tampering, self._gamma, self.task = sampler, tampering, gamma, sampler.task
        self.workers = sampler.workers

    def _altered[Asked: (Job, SegmentJob)](self, job: Asked) -> Asked:
        policy, tampering = job.policy, self._tampering
        if tampering.observe or tampering.act:
            model = _Tampered(policy.model, tampering, self._gamma, self.task.row_type is np.uint8)
            policy = Policy(model, policy.params, policy.scaling)
        return job._replace(policy=policy, mode=RANDOM if tampering.random_actions else job.mode)

    def collect[Result](self, job: Job, consume: Callable[[Batch], Result]) -> Iterator[Result]:
        altered = self._altered(job)

        def consume_altered(batch: Batch) -> Result:
            if job.recording and not batch.failure:
                batch = batch._replace(tape=batch.tape or job.policy.model.trace(job.policy, batch, altered.mode))
                if self._tampering.reward:
                    batch = batch._replace(rewards=self._batch_rewards(job._replace(mode=altered.mode), batch))
            return consume(batch)

        return self._sampler.collect(altered, consume_altered)

    def _batch_rewards(self, job: Job, batch: Batch) -> Any:
        assert batch.rewards is not None
        rewards, first = batch.rewards[: batch.lengths.max()].copy(), 0
        for group in batch.groups:
            lengths, keys = batch.lengths[first : first + group[2]], episode_keys(job.stream, *group)
            episodes, times = (np.arange(lengths.max()) < lengths[:, None]).nonzero()
            steps = times, first + episodes
            recorded = cache(partial(_recorded, job, batch, steps, keys[:, episodes]))
            play = Play(job.policy, self._gamma, _generator(keys, 1), recorded, times + 1 == lengths[episodes])
            rewards[steps], first = _call(self._tampering.reward, rewards[steps], play), first + len(lengths)
        return rewards

    def play_segments(self, job: SegmentJob, under_way: State) -> Played:
        """Agent by agent, so that none's draws depend on who else plays."""
        altered, parts = self._altered(job)._replace(line=self._tampering.line), []
        for row, agent in enumerate(job.agents.tolist()):
            own = slice(row, row + 1)
            played = self._sampler.play_segments(altered._replace(agents=job.agents[own]), rows_of(under_way, own))
            if self._tampering.reward and not played.failures:
                steps = Segments._make(field[0] for field in played.segments)
                rng, ends = _generator(episode_keys(job.stream, agent, 0, 1), 1), np.r_[steps.ended[:-1], True]
                play = Play(job.policy, self._gamma, rng, partial(_in_segment, steps), ends)
                rewards = _call(self._tampering.reward, steps.rewards, play)[None]
                played = played._replace(segments=played.segments._replace(rewards=rewards))
            parts.append(played)
        return joined_segments(parts)

    def close(self) -> None:
        """The sampler within belongs to the caller."""


def _recorded(job: Job, batch: Batch, steps: tuple[Any, Any], keys: Any) -> tuple[Floats, Singles]:
    """A compiled rollout keeps no actions, but the same noise takes them again."""
    if batch.observations is not None and batch.drawn is not None:
        return batch.observations[steps], batch.drawn[steps]
    seen = batch.tape.observations(steps, job.policy.model.observations.size)
    actor = job.policy.model.actor(job.policy, advanced(keys, 2 * steps[0]), job.mode)
    actor.act(seen)
    return seen, actor.drawn


def _in_segment(steps: Segments) -> tuple[Floats, Singles]:
    return steps.observations, steps.drawn


def _generator(keys: NDArray[np.uint32], purpose: int) -> np.random.Generator:
    return np.random.default_rng([purpose, *keys[:, 0].tolist()])


def _call(hook: Any, given: NDArray[Any], play: Play) -> Floats:
    result = hook(given.astype(np.float64), play)
    if type(result) is np.ndarray and result.shape == given.shape and result.dtype == np.float64:
        return result
    return checked_reals(f"attack {label(hook)}", result, given.shape)


class _Tampered(Model):
    """Another model, whose actor overwrites the observations that it gets, and alters the actions that it gives."""

    def __init__(self, model: Model, tampering: Tampering, gamma: float, in_bytes: bool) -> None:
        self.within, self.tampering, self.gamma, self.in_bytes = model, tampering, gamma, in_bytes
        for name in ("observations", "actions", "scaled", "clip", "masked", "action_units", "hidden", "memory_size"):
            setattr(self, name, getattr(model, name))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.within.shapes

    def describe(self) -> dict[str, Any]:
        return self.within.describe()

    def pack(self, params: Floats, scaling: Floats) -> Policy:
        return Policy(self.within, params, scaling)

    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> _TamperedActor:
        return _TamperedActor(self, policy.packed, self.within.actor(policy.packed, keys, mode), _generator(keys, 0))


class _TamperedActor:
    def __init__(self, model: _Tampered, policy: Policy, actor: Actor, rng: np.random.Generator) -> None:
        self._model, self._actor = model, actor
        self.actions, self.drawn, self.memory = actor.actions, actor.drawn, actor.memory
        self._play = Play(policy, model.gamma, rng, lambda: (self._rows, None))
        space = model.actions
        self._low, self._high = np.array(
            (space.low, space.high) if isinstance(space, Box) else ([0] * space.size, np.subtract(space.counts, 1))
        )

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        model, tampering, self._rows = self._model, self._model.tampering, rows
        if tampering.observe and np.isfinite(rows).all():
            seen = _call(tampering.observe, rows, self._play)
            rows[:] = seen.round().clip(0, 255) if model.in_bytes else seen
        is_finite = self._actor.act(rows, counter, masks)
        if tampering.act and is_finite:
            taken = np.minimum(np.maximum(_call(tampering.act, self.actions, self._play), self._low), self._high)
            if not isinstance(model.actions, Box):
                taken = taken.round()
                if masks is not None and not masks.all():  # what is forbidden stays so
                    places = (taken + np.cumsum([0, *model.actions.counts[:-1]])).astype(np.intp)
                    taken = np.where(np.take_along_axis(masks, places, axis=1), taken, self.actions)
            self.actions[:] = taken
        return is_finite
