"""Playing a block of episodes of a compiled environment, one lane each."""

from collections.abc import Callable
from functools import cache
from typing import Any

from medianrl.arrays import Floats, Ints, Singles
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.fingerprint import fingerprint
from medianrl.engine.lanes import WIDTH, filled, total
from medianrl.engine.memory import load_rows, round_up, store, store_rows
from medianrl.engine.noise import noise_at
from medianrl.envs.compiled import CompiledEnv
from medianrl.policies.distributions import act
from medianrl.policies.network import Network
from medianrl.policies.passes import encode

KEY_ROWS = 2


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
