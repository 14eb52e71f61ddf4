"""The sampler for compiled environments. With the built-in network, environment and policy run as one kernel."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from numba.core.errors import NumbaError

from medianrl.core.arrays import Floats, Ints, Singles, State
from medianrl.core.pool import shared_out
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.lanes import WIDTH, filled, total
from medianrl.engine.memory import lane_buffer, load_rows, round_up, store, store_rows
from medianrl.engine.noise import episode_keys, noise_at, write_keys
from medianrl.engine.snapshots import fingerprint
from medianrl.envs.compiled import CompiledEnv, CompiledTask
from medianrl.envs.stepping import OnLanes, Stepper, not_compilable
from medianrl.models.distributions import act
from medianrl.models.mlp import MLP
from medianrl.models.model import Batch
from medianrl.models.passes import Network, encode
from medianrl.models.tape import Tape, new_sheet
from medianrl.sampling.compiled_segments import play_segments
from medianrl.sampling.sampler import Blocks, Job, Played, SegmentJob

# Work is counted in weights visited. Below about half a millisecond of it, waking threads costs more than it saves.
_STEP_OVERHEAD, _WORTH_SHARING = 150, 5_000_000
_KEY_ROWS = 2
# A tape has room for whole episodes, however short they were of late. This bounds what that takes.
_MOST_GROWTH = 6


class CompiledSampler:
    def __init__(self, task: CompiledTask, workers: int) -> None:
        self.task, self.workers, self._roll_out = task, workers, rollout_kernel(task.env)
        self._pool, self._per_thread = ThreadPoolExecutor(workers, "medianrl"), threading.local()
        self._episode_length: float = task.horizon

    def collect[Result](self, job: Job, consume: Callable[[Batch], Result]) -> Iterator[Result]:
        task, model = self.task, job.policy.model
        if job.observing or not isinstance(model, MLP):
            yield from (consume(self._play_from_python(job, groups)) for groups in Blocks(job.agents, job.episodes))
            return
        network, recorded = job.policy.packed, task.horizon * job.recording
        # Short episodes use little of their tape, so more of them fit in a block. Its lanes share their constants.
        expected = max(min(recorded, 2 * int(self._episode_length)), recorded // _MOST_GROWTH, 1)
        lane_bytes = None if task.agents_differ else 4 * (network.rows + 1) * expected
        blocks = Blocks(job.agents, job.episodes, lane_bytes, self.workers)

        def play_block(groups: Ints) -> Result:
            return consume(self.play(job, groups, blocks.capacity))

        work = len(job.agents) * len(job.episodes) * self._episode_length * (len(network.weights) + _STEP_OVERHEAD)
        try:
            if min(self.workers, len(blocks)) > 1 and work > _WORTH_SHARING:
                yield from shared_out(play_block, blocks, self._pool, self.workers - 1)
            else:
                yield from map(play_block, blocks)
        except NumbaError as error:
            raise not_compilable(error) from error

    def play(self, job: Job, groups: Ints, capacity: int) -> Batch:
        """One block, with an MLP. The batch lies in this thread's buffers, which hold `capacity` episodes."""
        task, model, network = self.task, cast(MLP, job.policy.model), job.policy.packed
        memory, recorded = getattr(self._per_thread, "memory", None), task.horizon * job.recording
        if not memory or memory.shape != (network.rows, recorded) or memory.capacity < capacity:
            memory = self._per_thread.memory = _Memory(task.env, network, recorded, capacity)
        count = write_keys(memory.keys, job.stream, groups)
        returns, lengths = np.empty(count), np.empty(count, np.int64)
        rewards = memory.rewards[: recorded * count].reshape(recorded, count)
        setting = task.settings_of(groups[0, 0]), task.horizon, job.mode
        buffers = memory.lanes, memory.playing, memory.tape, rewards
        self._episode_length = self._roll_out(network, *setting, *buffers, lengths, returns) / count
        measured = model.observations.size * job.measuring
        tape = Tape(network, model.packing.positions, memory.tape, groups, lengths, memory.sheet, measured)
        return Batch(groups, lengths, returns, rewards, tape=tape)

    def _play_from_python(self, job: Job, groups: Ints) -> Batch:
        """One group, with any model."""
        (agent, first, count), task = groups[0], self.task
        stepper, steps = OnLanes(task.env, task.settings_of(agent)), task.horizon * job.recording
        returns, lengths, terminated = np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool)
        rewards, seen = np.zeros((steps, count)), np.zeros((steps + 1, count, task.observations.size))
        drawn = np.zeros((steps, count, task.actions.size), np.float32)
        own = job._replace(agents=groups[:, 0], episodes=range(first, first + count))
        for step in play_stepwise(stepper, own, task.horizon):
            time, live, (reward, ended) = step.time, step.episodes, step.result[-2:]
            returns[live] += reward
            lengths[live], terminated[live] = time + 1, ended
            if job.recording:
                rewards[time, live], drawn[time, live] = reward, step.drawn
                seen[time, live] = step.observation.T
                if ended.any() or time + 1 == task.horizon:
                    seen[time + 1, live] = stepper.observe(step.result[:-2]).T
        keys = episode_keys(job.stream, agent, first, count)
        return Batch(groups, lengths, returns, rewards, seen, drawn, terminated, keys)

    def play_segments(self, job: SegmentJob, under_way: State) -> Played:
        try:
            return play_segments(self.task, job, under_way)
        except NumbaError as error:
            raise not_compilable(error) from error

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class _Memory:
    """One thread's buffers, for blocks of up to `capacity` episodes with `recorded` steps each."""

    def __init__(self, env: CompiledEnv, network: Network, recorded: int, capacity: int) -> None:
        self.shape, self.capacity, width = (network.rows, recorded), capacity, round_up(capacity, WIDTH)
        # Per episode: its key and its state, then the step's reward, its end flag and the action.
        rows = _KEY_ROWS + env.state_size + 2 + env.actions.size
        self.lanes = lane_buffer(rows * width)[: rows * width].reshape(-1, width)
        self.keys, self.playing = self.lanes[:_KEY_ROWS].view(np.uint32), np.zeros(width, np.uint32)
        self.tape, self.sheet = lane_buffer((max(recorded, 1) * width + WIDTH) * network.rows), new_sheet(network)
        self.rewards = np.zeros(recorded * width, np.float32)


def rollout_kernel(env: CompiledEnv) -> Callable[..., int]:
    functions = env.reset, env.observe, env.step
    return _compile(*functions, env.state_size, env.actions.size, fingerprint((*functions, type(env.constants))))


@cache
def _compile(reset: Any, observe: Any, step: Any, state_size: int, action_size: int, mark: bytes) -> Callable[..., int]:
    kept_rows = _KEY_ROWS + state_size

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
    ) -> int:
        """Play `len(lengths)` episodes, whose keys are in `lanes`, and count their steps.

        Finished episodes leave, and the rest keep their order.
        If `rewards[step, episode]` has rows, it is filled and each step's tiles are appended to `tape`.
        Otherwise every step reuses the same tiles.
        """
        keys, state, actions = lanes[:_KEY_ROWS], lanes[_KEY_ROWS:], lanes[kept_rows + 2 :]
        reward_row, end_row = lanes[kept_rows], lanes[kept_rows + 1]
        stride, tile_size, recording = lanes.shape[1], network.rows * WIDTH, len(rewards) > 0
        live, start, steps = len(lengths), 0, 0
        for episode in range(live):
            playing[episode], lengths[episode], returns[episode] = episode, horizon, 0.0
        for lane in range(0, live, WIDTH):
            store_rows(state, lane, stride, reset(constants, noise_at(keys, lane, -1)))

        for time in range(horizon):
            tiles, steps = round_up(live, WIDTH) // WIDTH, steps + live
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
                    break
        return steps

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
    """One step of `play_stepwise`. Arrays have a column for each episode that still goes on."""

    time: int
    episodes: Ints
    """Counted from the job's first."""
    keys: Any
    state: Floats
    observation: Floats
    action: Floats
    result: Floats
    """The next state's rows, then the reward, then whether the episode ended."""
    drawn: Singles
    """As the actor has them, with a row for each episode."""


def play_stepwise(stepper: Stepper, job: Job, horizon: int) -> Iterator[Step]:
    """Play the job's first agent from Python, to look at every step. The draws are those of the compiled rollout."""
    keys = episode_keys(job.stream, int(job.agents[0]), job.episodes.start, len(job.episodes))
    state, episodes = stepper.reset(keys), np.arange(len(job.episodes))
    actor = job.policy.model.actor(job.policy, keys, job.mode)
    rows = np.zeros((len(episodes), job.policy.model.observations.size))
    for time in range(horizon):
        rows[episodes] = stepper.observe(state).T
        is_finite, observation = actor.act(rows, 2 * time), rows[episodes].T
        action = actor.actions[episodes].T.astype(np.float64)
        result = stepper.step(state, action, keys, time)
        if not is_finite:  # so that the episode counts as failed
            result[-2, ~np.isfinite(observation).all(axis=0)] = np.nan
        yield Step(time, episodes, keys, state, observation, action, result, actor.drawn[episodes])
        going = result[-1] == 0
        if not going.any():
            return
        state, keys, episodes = result[:-2, going], np.ascontiguousarray(keys[:, going]), episodes[going]
