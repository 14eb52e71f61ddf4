"""Playing episodes of a Gymnasium environment, several side by side so that the policy runs on a batch.

Nothing starts a second episode before all have finished, so short episodes are no likelier to count than long ones.
"""

import threading
import traceback
from collections.abc import Callable, Container, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from medianrl.core.arrays import Flags, Floats, Ints
from medianrl.core.errors import cause
from medianrl.core.spaces import MultiDiscrete, numbers
from medianrl.engine.noise import episode_keys
from medianrl.envs.gym import GymTask, close_env, exits_as_errors
from medianrl.envs.task import Task
from medianrl.models.model import Batch
from medianrl.sampling.envpool import Members
from medianrl.sampling.sampler import Job

_RETURNS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}
WAVE = 16
_NO_RESULT = object()
_MOST_INSTANCES = 128


def _returned(method: str, result: Any) -> Any:
    names, is_sequence = _RETURNS[method], isinstance(result, tuple) or (method == "step" and isinstance(result, list))
    if not is_sequence or len(result) != len(names):
        found = f"{len(result)} values" if is_sequence else type(result).__name__
        raise TypeError(f"{method} must return ({', '.join(names)}), not {found}")
    return result


def _read_step(task: Task, result: Any, batch: tuple[int, ...]) -> list[Any]:
    """The rows, the rewards and the two flags, or an error that names the mistake."""
    rows = task.flatten(_returned("step", result)[0], batch)
    return [rows, *(numbers(_RETURNS["step"][place], result[place], batch) for place in (1, 2, 3))]


def _allowed(task: Task, info: Any, lane: int | None = None) -> Any:
    """The mask in an `info`, or in a `lane` of a vector environment's. Without one, all is allowed."""
    if not isinstance(info, dict) or (mask := info.get("action_mask")) is None:
        return True
    if lane is not None:
        if "_action_mask" in info and not info["_action_mask"][lane]:
            return True
        mask = mask[lane]
    try:
        return task.actions.read_mask(mask)  # type: ignore[union-attr]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}; if it is no mask, turn action_masks off") from None


class Instances:
    """Up to `width` plain environments, made when they are first needed. A finished one is not stepped."""

    def __init__(self, task: Task, first: Any, make: Callable[[], Any], width: int) -> None:
        self._task, self.envs, self._make, self.width = task, [first], make, width
        self._row_shape = task.observations.parts[0].shape if task.observations.is_flat else None
        self._infos: dict[int, Any] = {}
        self.info = self._infos.get
        """Of a lane's last step."""
        self.on_error: Callable[[int, BaseException], None] | None = None
        """If it is set, it gets a lane's error in `step`, and the other lanes go on."""

    def reset(self, seeds: list[int], rows: Floats, masks: Flags | None = None) -> None:
        while len(self.envs) < len(seeds):
            self.envs.append(self._make())
        for lane, seed in enumerate(seeds):
            self.reset_lane(lane, seed, rows, masks)

    def reset_lane(self, lane: int, seed: int, rows: Floats, masks: Flags | None) -> None:
        seen, info = _returned("reset", self.envs[lane].reset(seed=seed))
        rows[lane] = self._task.flatten(seen)
        if masks is not None:
            masks[lane] = _allowed(self._task, info)

    def step(
        self,
        actions: Any,
        live: list[int],
        rows: Floats,
        rewards: Floats,
        terminations: Any,
        masks: Flags | None = None,
    ) -> list[int]:
        """Write the `live` lanes' observations, rewards, terminations and masks. Gives those that go on."""
        envs, flatten, shape, infos, going = self.envs, self._task.flatten, self._row_shape, self._infos, []
        actions = self._task.actions.one_by_one(actions)
        for lane in live:
            result: Any = _NO_RESULT
            try:
                result = envs[lane].step(actions[lane])
                seen, reward, terminated, truncated, infos[lane] = result
                is_row = getattr(seen, "shape", False) == shape or (shape == () and type(seen) is int)
                rows[lane] = seen if is_row else flatten(seen)
                rewards[lane] = reward + 0  # NumPy would take None and text
                if not (ended := terminated or truncated):
                    if masks is not None:
                        masks[lane] = _allowed(self._task, infos[lane])
                    going.append(lane)
                elif isinstance(ended, dict | str):
                    raise TypeError
                else:
                    terminations[lane] = terminated
            except (Exception, SystemExit) as error:
                if not self.on_error:
                    raise self._explained(error, result) from None
                self.on_error(lane, self._explained(error, result))
        return going

    def _explained(self, error: BaseException, result: Any) -> BaseException:
        """The full checks of a step's result are slow, so they run only to explain an error."""
        try:
            if result is not _NO_RESULT and isinstance(error, TypeError | ValueError):
                _read_step(self._task, result, ())
        except (TypeError, ValueError) as mistake:
            return mistake
        return error

    def close(self) -> None:
        for env in self.envs:
            close_env(env)


class Vector:
    """A vector environment, in any autoreset mode. What its members do after their first episode is ignored."""

    def __init__(self, task: Task, env: Any) -> None:
        self._task, self._env, self.width = task, env, int(env.num_envs)
        self._allowed: Flags | None = None
        self._dtype = env.single_action_space.dtype
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._needs_reset = mode in (AutoresetMode.DISABLED, AutoresetMode.DISABLED.value)

    def reset(self, seeds: list[int], rows: Floats, masks: Flags | None = None) -> None:
        seen, info = _returned("reset", self._env.reset(seed=seeds[0]))
        rows[:] = self._task.flatten(seen, (self.width,))[: len(rows)]
        self._read_masks(info, range(self.width), range(len(rows)), masks)

    def _read_masks(self, info: Any, members: Iterable[int], live: Container[int], masks: Flags | None) -> None:
        """After an episode's end, a mask need make no sense."""
        if masks is None or (self._allowed is None and not (isinstance(info, dict) and "action_mask" in info)):
            return
        if self._allowed is None:
            self._allowed = np.ones((self.width, masks.shape[1]), bool)
        for member in members:
            self._allowed[member] = True
            with suppress(*() if member in live else (TypeError, ValueError)):
                self._allowed[member] = _allowed(self._task, info, member)
        masks[:] = self._allowed[: len(masks)]

    def step(
        self,
        actions: Any,
        live: list[int],
        rows: Floats,
        rewards: Floats,
        terminations: Any,
        masks: Flags | None = None,
    ) -> list[int]:
        if len(actions) < self.width:
            actions = actions[np.arange(self.width) % len(actions)]
        if self._allowed is not None:  # members whose steps are ignored must obey their masks too
            idle, space = np.delete(np.arange(self.width), live), cast(MultiDiscrete, self._task.actions)
            actions = actions.copy()
            actions[idle] = space.to_env(space.first_allowed(self._allowed))[idle]
        result = self._env.step(actions.astype(self._dtype, copy=False))
        seen, earned, terminated, truncated = _read_step(self._task, result, (self.width,))
        lanes, ended = np.array(live), np.logical_or(terminated, truncated)
        rows[lanes], rewards[lanes], terminations[lanes] = seen[lanes], earned[lanes], terminated[lanes]
        going: list[int] = lanes[~ended[lanes]].tolist()
        self._read_masks(result[4], range(self.width), going, masks)
        if self._needs_reset and ended.any():
            _, info = self._env.reset(options={"reset_mask": ended})
            self._read_masks(info, np.flatnonzero(ended), (), masks)
        return going

    def close(self) -> None:
        close_env(self._env)


class Wave(NamedTuple):
    """Episodes that were played side by side."""

    lengths: Ints
    rewards: Floats
    """[step, episode], zero after an episode's end."""
    observations: Any = None
    drawn: Any = None
    masks: Any = None
    terminated: Any = None
    """These four are as in a `Batch`. The first three have no steps unless the job is recording."""
    failure: str | None = None
    cut: bool = False
    """Whether the horizon ended an episode that would have gone on."""


def failed(count: int, failure: str) -> Wave:
    return Wave(np.zeros(count, np.int64), np.zeros((0, count)), failure=failure)


def located(error: Exception) -> str:
    """No traceback is shown, so say where it was raised, unless that was in this package."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(__file__).parents[1])
    return cause(error) + ("" if ours else f" ({Path(frame.filename).name}, line {frame.lineno})")


def fault_in(task: Task, observations: Floats, rewards: Floats) -> str | None:
    if fault := task.observations.fault(observations):
        return f"an observation {fault}"
    return None if (abs(rewards) < 1e38).all() else "a reward is a NaN or an infinity"


class Player:
    """Owns environments, and serves one thread. Given an `instance`, it uses that alone, and leaves it open."""

    def __init__(self, task: GymTask, stopping: threading.Event, instance: Any = None) -> None:
        self._task, self._stopping, self._instance = task, stopping, instance
        self._envs: dict[tuple[int, int], Instances | Vector | Members] = {}

    def play(self, job: Job, agent: int, first: int, count: int) -> list[Wave]:
        """The waves up to the first that fails."""
        keys, waves, done = episode_keys(job.stream, agent, first, count), [], 0
        name = agent % len(self._task.settings), count if self._task.make_vector else 0
        while done < count and not self._stopping.is_set():
            try:
                envs = self._envs[name] = self._envs.get(name) or self._make_envs(*name)
            except Exception as error:
                return [failed(count, located(error))]
            waves.append(self._play_wave(job, envs, keys[:, done : done + envs.width]))
            done += envs.width
            if waves[-1].failure:
                if self._instance is None:  # it may be broken for good
                    self._envs.pop(name).close()
                break
        return waves

    def _make_envs(self, agent: int, count: int) -> Instances | Vector | Members:
        task = self._task
        if task.make_pool:
            return Members(task, WAVE, agent)
        if task.make_vector:
            return Vector(task, task.make_vector(num_envs=count, **task.settings[agent]))
        make = partial(task.make, **task.settings[agent])
        env = make() if self._instance is None else self._instance
        width = min(WAVE, max(_MOST_INSTANCES // len(task.settings), 1)) if self._instance is None else 1
        return Vector(task, env) if isinstance(env, VectorEnv) else Instances(task, env, make, width)

    def _play_wave(self, job: Job, envs: Instances | Vector | Members, keys: Any) -> Wave:
        task, count = self._task, keys.shape[1]
        actor, rows = job.policy.model.actor(job.policy, keys, job.mode), np.zeros((count, task.observations.size))
        live, lengths, terminated = list(range(count)), np.zeros(count, np.int64), np.zeros(count, bool)
        masks = np.ones((count, job.policy.model.mask_size), bool) if job.policy.model.mask_size else None
        seen, taken, allowed, failure = [], [], [], None
        earned: list[Floats] = []
        try:
            with exits_as_errors():
                envs.reset((keys[1] >> 1).tolist(), rows, masks)
                # No action is taken on an observation that is not finite.
                while live and len(earned) < task.horizon and actor.act(rows, 2 * len(earned), masks):
                    if self._stopping.is_set():
                        raise CancelledError
                    if job.recording:
                        seen.append(rows.astype(task.row_type))
                        taken.append(actor.drawn.copy())
                        allowed.append(np.ones((count, 0), bool) if masks is None else masks.copy())
                    rewards = np.zeros(count)
                    going = envs.step(task.actions.to_env(actor.actions), live, rows, rewards, terminated, masks)
                    earned.append(rewards)
                    if len(going) < len(live):
                        lengths[live], live = len(earned), going
        except Exception as error:
            failure = located(error)
        lengths[live] = len(earned)
        recorded = np.array([*seen, rows.astype(task.row_type)]), np.array(taken), np.array(allowed)
        wave = Wave(lengths, np.reshape(earned, (-1, count)), *recorded, terminated)
        return wave._replace(failure=failure or fault_in(task, wave.observations, wave.rewards), cut=bool(live))

    def close(self) -> None:
        while self._envs and self._instance is None:
            self._envs.popitem()[1].close()


def joined(job: Job, groups: Ints, waves: list[Wave]) -> Batch:
    """One group's waves, side by side."""
    lengths = np.concatenate([wave.lengths for wave in waves])
    if failure := next((wave.failure for wave in waves if wave.failure), None):
        return Batch(groups, lengths, np.zeros(len(lengths)), failure=failure)
    # Added step by step, so that the bits do not depend on the waves' widths.
    returns = np.concatenate([wave.rewards.cumsum(axis=0)[-1] for wave in waves])
    if not job.recording:
        return Batch(groups, lengths, returns)

    def padded(name: str) -> Any:
        parts, first = [getattr(wave, name) for wave in waves], 0
        if len(parts) == 1:
            return parts[0]
        whole = np.zeros((max(map(len, parts)), len(lengths), *parts[0].shape[2:]), parts[0].dtype)
        for part in parts:
            whole[: len(part), first : (first := first + part.shape[1])] = part
        return whole

    rewards, observations, drawn = map(padded, ("rewards", "observations", "drawn"))
    masks = None if all(wave.masks.all() for wave in waves) else padded("masks")
    terminated, keys = np.concatenate([wave.terminated for wave in waves]), episode_keys(job.stream, *groups[0])
    return Batch(groups, lengths, returns, rewards, observations, drawn, terminated, keys, masks)
