"""Experience that a user's own control loop plays: how it is recorded, and how it becomes segments.

`Pilot` runs in the control loop, and `Recording` beside the learner. Steps go from one to the other as bytes.
"""

import math
import secrets
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Flags, Floats, State, rows_of
from medianrl.engine.noise import episode_keys
from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.models.likelihood import allowed_only, log_likelihood
from medianrl.models.model import GREEDY, SAMPLED, Actor, History, Policy
from medianrl.options.schema import MOST_INFO
from medianrl.sampling.sampler import Played, Segments, numbers_in

_SCALARS = ("follows", "rewards", "terminated", "ended", "returns", "age")
_MOST_STEPS, _MOST_BYTES = 65_536, 64_000_000
_STEPS_PER_KEY = 2**20
_KEPT_LEVEL = 0.5


class Release(NamedTuple):
    """A policy for the control loop to act with."""

    serial: int
    policy: Policy
    version: int | None
    log_info: tuple[str, ...] = ()

    def widths(self) -> dict[str, int]:
        """What a recorded step consists of."""
        model = self.policy.model
        seen, memory = model.observations.size, model.memory_size
        vectors = {"observations": seen, "drawn": model.actions.size, "masks": model.mask_size, "memory": memory}
        return (
            vectors
            | {"remembered": memory, "following": seen}
            | dict.fromkeys(_SCALARS, 1)
            | {"info": len(self.log_info)}
        )


Step = tuple[int, bytes]
"""The serial of a release, and a row of float64."""


class Pilot:
    """One thread acts and records. Another may `adopt` and `drain`, and neither ever waits for the other."""

    def __init__(self, seed: int | None) -> None:
        self._seed = secrets.randbits(63) if seed is None else seed
        self.release: Release | None = None
        self._steps, self._acting, self._time = deque[Step](), (-1, False), 0
        self._actor: Actor | None = None
        self._open: tuple[Release, list[Any]] | None = None
        self._follows, self._earned, self._age = False, 0.0, 0

    def adopt(self, release: Release) -> None:
        """Whatever is slow the first time is done here, and not in the control loop."""
        policy = release.policy
        rows = policy.model.observations.made_up(1, np.random.default_rng(0), policy.scaling[0], 0.0)
        policy.model.actor(policy, episode_keys(self._seed, 0, 0, 1), SAMPLED).act(rows)
        if (most := min(_MOST_STEPS, _MOST_BYTES // (8 * sum(release.widths().values())) + 1)) != self._steps.maxlen:
            self._steps = deque(self.drain(), most)
        self.release = release

    def drain(self) -> list[Step]:
        return [self._steps.popleft() for _ in range(len(self._steps))]

    def skip(self) -> None:
        """The policy has no part in this step."""
        self._open, self._follows = None, False

    def act(self, release: Release, row: Floats, mask: Flags | None, greedy: bool) -> Any:
        policy, model = release.policy, release.policy.model
        if self._open:  # the last step was never recorded
            self.skip()
        if (release.serial, greedy) != self._acting or not self._actor or not self._time % _STEPS_PER_KEY:
            actor = model.actor(policy, episode_keys(self._seed, 0, self._time, 1), GREEDY if greedy else SAMPLED)
            if self._actor and self._actor.memory.shape == actor.memory.shape:
                actor.memory[:] = self._actor.memory
            self._actor, self._acting = actor, (release.serial, greedy)
        actor, before = self._actor, self._actor.memory[0].copy()
        actor.act(row[None], 2 * (self._time % _STEPS_PER_KEY), mask)
        allowed = np.ones(model.mask_size) if mask is None else mask[0, : model.mask_size]
        self._open, self._time = (release, [row, actor.drawn[0], allowed, before, actor.memory[0]]), self._time + 1
        if greedy:
            self.skip()
        return model.actions.one_by_one(model.actions.to_env(actor.actions))[0]

    def record(self, row: Floats | None, reward: float, terminated: bool, ended: bool, info: Any) -> None:
        """A `row` of None, or a reward that is not finite, makes a gap."""
        is_paid = abs(reward) < 1e38
        self._earned, self._age = self._earned + (reward if is_paid else 0.0), self._age + 1
        if self._open and row is not None and is_paid:
            release, first_half = self._open
            scalars = self._follows, reward, terminated, ended, self._earned, self._age
            step = np.concatenate([*first_half, row, scalars, numbers_in(info, release.log_info)], dtype=np.float64)
            self._steps.append((release.serial, step.tobytes()))
            self._open, self._follows = None, True
        else:
            self.skip()
        if ended:
            self._earned, self._age = 0.0, 0
            if self._actor:
                self._actor.memory[:] = 0


class Recording:
    """The newest steps that have not been learnt from, each with its probability under the policy that took it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.steps: State = {}

    def __len__(self) -> int:
        return len(self.steps.get("rewards", ()))

    def add(self, steps: Iterable[Step], releases: dict[int, Release]) -> None:
        """Steps of other releases than these are dropped."""
        for serial, group in groupby(steps, lambda step: step[0]):
            if release := releases.get(serial):
                new = _decoded(release, [row for _, row in group][-self.capacity :])
                joined = {name: np.concatenate([self.steps[name], new[name]]) for name in new} if self.steps else new
                self.steps = rows_of(joined, slice(-self.capacity, None))

    def take(self, most: int, keys: int, horizon: int, under_way: State) -> Played:
        """The newest steps as one agent's segment, with so many `keys` of info. The older ones go too.

        A plant that never resets has no episodes. Its return is then what the segment earned in `horizon` steps. Its
        rewards are centred (Naik et al., 2024), or the shared critic would be torn between cheap sites and dear ones.
        """
        steps, self.steps = rows_of(self.steps, slice(-most, None)), {}
        steps["info"] = steps["info"][:, :keys]
        ended, returns = steps["ended"] | ~np.append(steps["follows"][1:], True), steps["returns"].copy()
        returns[~steps["ended"]] = math.nan  # a gap cuts the steps, but ends no episode
        has_episodes = steps["ended"].any() or bool(under_way and under_way["has_episodes"][0])
        level = mean = steps["rewards"].mean()
        if not has_episodes and (steps["age"][-1] >= horizon or horizon == DEFAULT_HORIZON):
            ended[-1], returns[-1] = True, horizon * mean
            level += _KEPT_LEVEL * (under_way["level"][0] - mean) if under_way else 0
            steps["rewards"] = steps["rewards"] - level
        own = {name: column[None] for name, column in (steps | {"ended": ended, "returns": returns}).items()}
        segments = Segments(*(own[name] for name in Segments._fields))
        under_way = {"has_episodes": np.array([has_episodes]), "level": np.array([level])}
        return Played(segments, under_way, {}, own["info"], own["behaviour"])


def _decoded(release: Release, rows: list[bytes]) -> State:
    widths, policy = release.widths(), release.policy
    table = np.frombuffer(b"".join(rows)).reshape(len(rows), -1)
    columns = dict(zip(widths, np.split(table, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True))
    types = dict.fromkeys(("masks", "follows", "terminated", "ended"), "bool")
    types |= dict.fromkeys(("drawn", "memory", "remembered"), "float32")
    steps: State = {
        name: (own[:, 0] if name in _SCALARS else own).astype(types.get(name, "float64"), order="C")
        for name, own in columns.items()
    }
    history = History(np.zeros((1, len(table)), bool), steps["memory"][None])
    outputs = allowed_only(
        policy.model.forward(policy, steps["observations"][None], history).outputs[0], steps["masks"]
    )
    # A device that starts from its stored policy does not yet know what to take from `info`.
    steps["info"] = np.pad(steps["info"], ((0, 0), (0, MOST_INFO - len(release.log_info))), constant_values=math.nan)
    return steps | {"behaviour": log_likelihood(policy.model.actions, outputs, steps["drawn"])[0]}
