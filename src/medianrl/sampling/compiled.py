"""Playing many agents' episodes of a compiled environment on a pool of threads."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError

from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.core.pool import shared_out
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.lanes import WIDTH, filled, total
from medianrl.engine.memory import lane_buffer, load_rows, round_up, store, store_rows
from medianrl.engine.noise import episode_keys, noise_at, write_keys
from medianrl.engine.snapshots import fingerprint
from medianrl.envs.compiled import CompiledEnv, CompiledTask
from medianrl.envs.stepping import OnLanes, Stepper, not_compilable
from medianrl.models.distributions import act
from medianrl.models.mlp import open_actor
from medianrl.models.passes import Network, encode
from medianrl.models.tape import Differentiator
from medianrl.sampling.sampler import GROUP_LIMIT, Blocks, Job, Played

# Work is counted in weights visited. Below about half a millisecond of it, waking threads costs more than it saves.
_STEP_OVERHEAD, _WORTH_SHARING = 150, 5_000_000
KEY_ROWS = 2


class CompiledSimulator:
    def __init__(self, task: CompiledTask, workers: int) -> None:
        self._task, self._workers, self._roll_out = task, workers, rollout_kernel(task.env)
        self._pool = ThreadPoolExecutor(workers, "medianrl")
        self._own = threading.local()
        self._episode_length: float = task.horizon

    def play(self, job: Job) -> Iterator[Played]:
        if job.network.weights.ndim > 1:
            yield from (self._play_ensemble(job, groups) for groups in Blocks(job.agents, job.episodes))
            return
        task, recorded = self._task, self._task.horizon if job.estimator else 0
        # The lanes of a block share their constants.
        lane_bytes = None if task.agents_differ else bytes_per_lane(job.network.rows, max(recorded, 1))
        blocks = Blocks(job.agents, job.episodes, lane_bytes, self._workers)

        def play_block(groups: Ints) -> Played:
            sampler = self._sampler(job.network.rows, recorded, blocks.capacity)
            return sampler.play(job, groups, task.settings_of(groups[0, 0]), task.horizon)

        work = len(job.agents) * len(job.episodes) * self._episode_length * (len(job.network.weights) + _STEP_OVERHEAD)
        results: Iterator[Played] = map(play_block, blocks)
        if min(self._workers, len(blocks)) > 1 and work > _WORTH_SHARING:
            results = shared_out(play_block, blocks, self._pool, self._workers - 1)
        try:
            for played in results:
                yield played
        except NumbaError as error:
            raise not_compilable(error) from error
        self._episode_length = played.lengths.sum() / len(played.lengths)

    def _play_ensemble(self, job: Job, groups: Ints) -> Played:
        """Its vote is taken in Python, and it is only ever evaluated."""
        (agent, first, count), task = groups[0], self._task
        own = job._replace(agents=groups[:, 0], episodes=range(first, first + count))
        returns, lengths = np.zeros(count), np.zeros(count, np.int64)
        for step in play_stepwise(OnLanes(task.env, task.settings_of(agent)), own, task.horizon):
            returns[step.episodes] += step.result[-2]
            lengths[step.episodes] += 1
        return Played(groups, returns, lengths, np.empty((1, 0)))

    def _sampler(self, rows: int, recorded: int, capacity: int) -> "Sampler":
        sampler: Sampler | None = getattr(self._own, "sampler", None)
        if not sampler or (self._own.rows, sampler.recorded) != (rows, recorded) or sampler.capacity < capacity:
            sampler = Sampler(self._roll_out, lane_rows(self._task.env), rows, recorded, capacity)
            self._own.sampler, self._own.rows = sampler, rows
        return sampler

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def bytes_per_lane(rows: int, horizon: int) -> int:
    """What recording one episode takes, with `rows` rows in a tile."""
    return 4 * horizon * (rows + 1)


class Sampler:
    """Plays blocks of up to `capacity` episodes, with room to record `recorded` steps of each."""

    def __init__(self, roll_out: Callable[..., None], lane_rows: int, rows: int, recorded: int, capacity: int) -> None:
        self._roll_out, self.recorded, self.capacity = roll_out, recorded, capacity
        width = round_up(capacity, WIDTH)
        self._lanes = lane_buffer(lane_rows * width)[: lane_rows * width].reshape(-1, width)
        self._keys = self._lanes[:KEY_ROWS].view(np.uint32)
        self._playing = np.zeros(width, np.uint32)
        self._tape = lane_buffer((max(recorded, 1) * width + WIDTH) * rows)
        self._rewards = np.zeros((recorded, width), np.float32)
        self._differentiator = Differentiator(rows, recorded, min(capacity, GROUP_LIMIT))

    def play(self, job: Job, groups: Ints, constants: Any, horizon: int) -> Played:
        count = int(groups[:, 2].sum())
        returns, lengths = np.empty(count), np.empty(count, np.int64)
        record = self._tape, self._rewards, lengths
        write_keys(self._keys, job.stream, groups)
        self._roll_out(job.network, constants, horizon, job.mode, self._lanes, self._playing, *record, returns)
        sums = self._differentiator.sums(job, groups, *record) if job.estimator else np.empty((len(groups), 0))
        return Played(groups, returns, lengths, sums)


def lane_rows(env: CompiledEnv) -> int:
    """The rows of a rollout's `lanes`: the key and the state, then the step's reward, its end flag and the action."""
    return KEY_ROWS + env.state_size + 2 + env.actions.size


def rollout_kernel(env: CompiledEnv) -> Callable[..., None]:
    functions = env.reset, env.observe, env.step
    return _compile(*functions, env.state_size, env.actions.size, fingerprint((*functions, type(env.constants))))


@cache
def _compile(
    reset: Any, observe: Any, step: Any, state_size: int, action_size: int, mark: bytes
) -> Callable[..., None]:
    kept_rows = KEY_ROWS + state_size

    def roll_out(
        network: Network,
        constants: Any,
        horizon: int,
        mode: int,
        lanes: Singles,
        playing: Ints,
        tape: Singles,
        rewards: Singles,
        lengths: Ints,
        returns: Floats,
    ) -> None:
        """Play `len(lengths)` episodes, whose keys are in `lanes`. Finished ones leave; the rest keep their order.

        If `rewards[step, episode]` has rows, it is filled and each step's tiles are appended to `tape`.
        Otherwise every step reuses the same tiles.
        """
        keys, state, actions = lanes[:KEY_ROWS], lanes[KEY_ROWS:], lanes[kept_rows + 2 :]
        reward_row, end_row = lanes[kept_rows], lanes[kept_rows + 1]
        stride, tile_size, recording = lanes.shape[1], network.rows * WIDTH, len(rewards) > 0
        live, start = len(lengths), 0
        for episode in range(live):
            playing[episode], lengths[episode], returns[episode] = episode, horizon, 0.0
        for lane in range(0, live, WIDTH):
            store_rows(state, lane, stride, reset(constants, noise_at(keys, lane, -1)))

        for time in range(horizon):
            tiles = round_up(live, WIDTH) // WIDTH
            for tile in range(tiles):
                observation = observe(load_rows(state, tile * WIDTH, stride, state_size), constants)
                store_rows(tape, start + tile * tile_size, WIDTH, observation)
            encode(network, tape, start, tiles, False)
            act(network, tape, start, tiles, keys, 2 * time, mode, actions)
            endings = filled(0.0)
            for tile in range(tiles):
                lane = tile * WIDTH
                now, action = load_rows(state, lane, stride, state_size), load_rows(actions, lane, stride, action_size)
                following, reward, ended = step(now, action, constants, noise_at(keys, lane, 2 * time + 1))
                store_rows(state, lane, stride, following)
                store(reward_row, lane, reward)
                store(end_row, lane, ended)
                endings += ended

            _credit(reward_row[:live], playing, returns, rewards[time : time + 1])
            if recording:
                start += tiles * tile_size
            if total(endings) != 0:
                live = _drop_finished(lanes[:kept_rows], end_row[:live], playing, lengths, time + 1)
                if live == 0:
                    return

    return kernel(roll_out, mark)


@subroutine
def _credit(reward: Singles, playing: Any, returns: Floats, record: Singles) -> None:
    """Add each lane's reward to its episode's return, and note it in the one row of `record`, if that has any."""
    for lane in range(len(reward)):
        returns[playing[lane]] += reward[lane]
        if len(record):
            record[0, playing[lane]] = reward[lane]


@subroutine
def _drop_finished(rows: Singles, ended: Singles, playing: Any, lengths: Ints, length: int) -> int:
    """Close the gaps that finished episodes leave in `rows[row, lane]`, and count the lanes left."""
    live = 0
    for lane in range(len(ended)):
        if ended[lane]:
            lengths[playing[lane]] = length
            continue
        if live < lane:
            playing[live] = playing[lane]
            for row in range(len(rows)):
                rows[row, live] = rows[row, lane]
        live += 1
    return live


class Step(NamedTuple):
    """Arrays have a column for each episode that still goes on."""

    time: int
    episodes: Ints
    """Counted from the job's first."""
    keys: Any
    state: Floats
    observation: Floats
    action: Floats
    result: Floats
    """The next state's rows, then the reward, then whether the episode ended."""


def play_stepwise(stepper: Stepper, job: Job, horizon: int) -> Iterator[Step]:
    """The episodes of the job's first agent."""
    keys = episode_keys(job.stream, int(job.agents[0]), job.episodes.start, len(job.episodes))
    state, episodes = stepper.reset(keys), np.arange(len(job.episodes))
    for time in range(horizon):
        actor, observation = open_actor(job.network, keys, job.mode), stepper.observe(state)
        actor.act(np.ascontiguousarray(observation.T), 2 * time)
        action = actor.actions.T.astype(np.float64)
        result = stepper.step(state, action, keys, time)
        yield Step(time, episodes, keys, state, observation, action, result)
        going = result[-1] == 0
        if not going.any():
            return
        state, keys, episodes = result[:-2, going], np.ascontiguousarray(keys[:, going]), episodes[going]
