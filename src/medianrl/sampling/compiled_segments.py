"""Playing segments of a compiled environment. Each lane is an agent, and starts a new episode when one ends."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats, Ints, Singles, State, rows_of
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import lane_buffer, load_rows, store, store_rows
from medianrl.engine.noise import advanced, noise_at, write_keys
from medianrl.engine.snapshots import fingerprint
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.stepping import OnLanes
from medianrl.models.distributions import act
from medianrl.models.mlp import MLP
from medianrl.models.passes import Network, encode
from medianrl.sampling.sampler import Played, SegmentJob, Segments


def play_segments(task: CompiledTask, job: SegmentJob, under_way: State) -> Played:
    model, count = job.policy.model, len(job.agents)
    start: State = {"state": np.zeros((count, task.env.state_size), np.float32), "age": np.zeros(count, np.int64)}
    start |= {"earned": np.zeros(count), "memory": np.zeros((count, model.memory_size), np.float32)}
    own = {name: rows.copy() for name, rows in (under_way or start).items()}
    segments, play = (
        Segments.empty(task, model, count, job.steps),
        _in_one_kernel if isinstance(model, MLP) else _stepwise,
    )
    width = 1 if task.agents_differ else WIDTH  # lanes share their constants
    for first in range(0, count, width):
        part = slice(first, first + width)
        keys = np.zeros((2, WIDTH), np.uint32)
        write_keys(keys, job.stream, np.array([(agent, 0, 1) for agent in job.agents[part]]))
        record = Segments._make(field[part] for field in segments)
        play(task, task.settings_of(job.agents[first]), job, keys, rows_of(own, part), record)

    sound = np.isfinite(segments.following).all(axis=(1, 2)) & np.isfinite(segments.returns).all(axis=1)
    own["age"][~sound] = 0
    failure = "an observation or a reward is a NaN or an infinity"
    return Played(segments, own, dict.fromkeys(job.agents[~sound].tolist(), failure))


def _in_one_kernel(
    task: CompiledTask, constants: Any, job: SegmentJob, keys: Any, own: State, record: Segments
) -> None:
    env, network = task.env, job.policy.packed
    functions = env.reset, env.observe, env.step
    play = _compile(*functions, env.state_size, env.actions.size, fingerprint((*functions, type(env.constants))))
    tape, actions = lane_buffer(2 * WIDTH * network.rows), np.zeros((2 * env.actions.size, WIDTH), np.float32)
    scratch = tape, actions, np.zeros((2, env.state_size, WIDTH), np.float32), np.zeros((2, WIDTH), np.float32)
    episodes = own["state"], own["age"], own["earned"]
    play(network, constants, task.horizon, job.mode, keys.view(np.float32), *scratch, *episodes, record)


def _stepwise(task: CompiledTask, constants: Any, job: SegmentJob, keys: Any, own: State, record: Segments) -> None:
    """The same from Python, for any model."""
    stepper, ages, earned, keys = OnLanes(task.env, constants), own["age"], own["earned"], keys[:, : len(own["age"])]
    actor, state = job.policy.model.actor(job.policy, keys, job.mode), own["state"].T.astype(np.float64)
    actor.memory[:], seen = own["memory"], stepper.observe(state)
    for time in range(job.steps):
        if not ages.all():
            state = np.where(ages, state, stepper.reset(advanced(keys, np.full(len(ages), -time))))
            seen, earned[ages == 0], actor.memory[ages == 0] = stepper.observe(state), 0.0, 0.0
        record.memory[:, time] = actor.memory
        if not actor.act(rows := np.ascontiguousarray(seen.T), 2 * time):  # that agent fails, and the others go on
            actor.act(np.nan_to_num(rows, posinf=0, neginf=0), 2 * time)
        record.observations[:, time] = rows
        result = stepper.step(state, actor.actions.T.astype(np.float64), keys, time)
        state, seen = result[:-2], stepper.observe(result[:-2])
        earned += result[-2]
        record.following[:, time], record.drawn[:, time], record.remembered[:, time] = seen.T, actor.drawn, actor.memory
        record.rewards[:, time], record.returns[:, time], record.terminated[:, time] = result[-2], earned, result[-1]
        record.ended[:, time] = ended = (result[-1] != 0) | (ages + 1 >= task.horizon)
        ages[:] = np.where(ended, 0, ages + 1)
    own["state"][:], own["memory"][:] = state.T, actor.memory


@cache
def _compile(
    reset: Any, observe: Any, step: Any, state_size: int, action_size: int, mark: bytes
) -> Callable[..., None]:
    def play_tile(
        network: Network,
        constants: Any,
        horizon: int,
        mode: int,
        keys: Singles,
        tape: Singles,
        actions: Singles,
        states: Singles,
        results: Singles,
        kept: Singles,
        ages: Ints,
        earned: Floats,
        record: Segments,
    ) -> None:
        """Fill `record` for up to a tile of agents. An age of 0 stands for an episode that is yet to start."""
        state, fresh, count = states[0], states[1], len(ages)
        for lane in range(count):
            for row in range(state_size):
                state[row, lane] = kept[lane, row]
        for time in range(record.rewards.shape[1]):
            store_rows(fresh, 0, WIDTH, reset(constants, noise_at(keys, 0, -1 - time)))
            for lane in range(WIDTH):
                if lane >= count or ages[lane] == 0:
                    for row in range(state_size):
                        state[row, lane] = fresh[row, lane]
            now = load_rows(state, 0, WIDTH, state_size)
            store_rows(tape, 0, WIDTH, observe(now, constants))
            _copy_out(tape, record.observations, time)
            encode(network, tape, 0, 1, False)
            act(network, tape, 0, 1, keys, 2 * time, mode, actions)
            action = load_rows(actions, 0, WIDTH, action_size)
            following, reward, terminated = step(now, action, constants, noise_at(keys, 0, 2 * time + 1))
            store_rows(state, 0, WIDTH, following)
            store(results, 0, reward)
            store(results, WIDTH, terminated)
            store_rows(tape, 0, WIDTH, observe(load_rows(state, 0, WIDTH, state_size), constants))
            _copy_out(tape, record.following, time)
            for lane in range(count):
                for row in range(action_size):
                    record.drawn[lane, time, row] = actions[action_size + row, lane]
                earned[lane] = results[0, lane] + (earned[lane] if ages[lane] else 0.0)
                record.rewards[lane, time], record.returns[lane, time] = results[0, lane], earned[lane]
                record.terminated[lane, time] = results[1, lane] != 0
                record.ended[lane, time] = results[1, lane] != 0 or ages[lane] + 1 >= horizon
                ages[lane] = 0 if record.ended[lane, time] else ages[lane] + 1
        for lane in range(count):
            for row in range(state_size):
                kept[lane, row] = state[row, lane]

    return kernel(play_tile, mark)


@subroutine
def _copy_out(tape: Singles, observations: Floats, time: int) -> None:
    for lane in range(len(observations)):
        for row in range(observations.shape[2]):
            observations[lane, time, row] = tape[row * WIDTH + lane]
