"""Choosing actions from a network's outputs.

Each distribution overwrites the outputs with their scores, the derivatives of the chosen action's log-probability.
"""

import numpy as np

from medianrl.core.arrays import Floats, Singles
from medianrl.engine.compiling import inlined, kernel, subroutine
from medianrl.engine.lanes import WIDTH, Lanes, filled
from medianrl.engine.memory import load, store
from medianrl.engine.noise import Noise, noise_at, normal, uniform
from medianrl.models.model import GREEDY, RANDOM, SAMPLED
from medianrl.models.passes import Network, encode, forward

# Far less likely than any draw can resolve, yet clear of denormal numbers, which are slow.
_LEAST_LOG_ODDS = -40.0
_LARGEST_SINGLE = float(np.finfo(np.float32).max)


@subroutine
def act(
    network: Network, tape: Singles, start: int, tiles: int, keys: Singles, counter: int, mode: int, actions: Singles
) -> None:
    """Run the policy on the encoded tiles at `tape[start:]`, and write `actions[component, lane]`.

    If `actions` has twice the rows, the second half gets the draws from before any clipping.
    """
    forward(network, tape, start, tiles)
    heads = network.heads
    for tile in range(tiles):
        outputs = start + (tile * network.rows + network.layers[-1, 3]) * WIDTH
        noise = noise_at(keys, tile * WIDTH, counter)
        for head in range(len(heads)):
            if heads.shape[1] == 1:
                count = int(heads[head, 0])
                action = draw = _softmax(tape, outputs, count, uniform(noise, head), mode)
                outputs += count * WIDTH
            else:
                draw = _gaussian(tape, outputs, outputs + len(heads) * WIDTH, noise, head, mode)
                # The environment gets the clipped action; the score belongs to the raw one.
                action = np.clip(heads[head, 2] + heads[head, 3] * draw, heads[head, 0], heads[head, 1])
                outputs += WIDTH
            store(actions, head * actions.shape[1] + tile * WIDTH, action)
            if len(actions) > len(heads):
                store(actions, (len(heads) + head) * actions.shape[1] + tile * WIDTH, draw)


@inlined
def _softmax(tape: Singles, logits: int, count: int, draw: Lanes, mode: int) -> Lanes:
    highest, action = load(tape, logits), filled(0.0)
    for choice in range(1, count):
        logit = load(tape, logits + choice * WIDTH)
        action = np.where(logit > highest, choice, action)
        highest = np.maximum(highest, logit)
    if mode == GREEDY:
        return action
    all_odds = filled(0.0)
    for choice in range(count):
        odds = np.exp(np.maximum(load(tape, logits + choice * WIDTH) - highest, _LEAST_LOG_ODDS))
        store(tape, logits + choice * WIDTH, odds)
        all_odds += odds
    remainder, action = draw * all_odds, filled(0.0)
    for choice in range(count - 1):
        remainder -= load(tape, logits + choice * WIDTH)
        action += remainder > 0.0
    if mode == RANDOM:
        action = np.minimum(np.floor(draw * count), count - 1)
    share = 1.0 / all_odds
    for choice in range(count):
        store(tape, logits + choice * WIDTH, (action == choice) - load(tape, logits + choice * WIDTH) * share)
    return action


@inlined
def _gaussian(tape: Singles, mean_at: int, log_std_at: int, noise: Noise, slot: int, mode: int) -> Lanes:
    mean = load(tape, mean_at)
    if mode == GREEDY:
        return mean
    deviation = np.exp(load(tape, log_std_at))
    draw = normal(noise, slot) if mode == SAMPLED else (2.0 * uniform(noise, slot) - 1.0 - mean) / deviation
    store(tape, mean_at, draw / deviation)
    store(tape, log_std_at, draw * draw - 1.0)
    return mean + deviation * draw


@kernel
def act_on_rows(
    network: Network, rows: Floats, keys: Singles, counter: int, mode: int, tape: Singles, actions: Singles
) -> bool:
    """`act` on observations `rows[lane]`. Returns whether they are all finite."""
    finite = True
    for lane in range(len(rows)):
        for row in range(rows.shape[1]):
            tape[(lane // WIDTH * network.rows + row) * WIDTH + lane % WIDTH] = rows[lane, row] - network.shift[row]
            finite &= abs(rows[lane, row]) <= _LARGEST_SINGLE
    encode(network, tape, 0, keys.shape[1] // WIDTH, True)
    act(network, tape, 0, keys.shape[1] // WIDTH, keys, counter, mode, actions)
    return finite
