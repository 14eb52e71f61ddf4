"""Choosing actions from a network's outputs.

Each distribution overwrites the outputs with their scores, the derivatives of the chosen action's log-probability.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Singles
from medianrl.core.spaces import Box
from medianrl.engine.compiling import inlined, kernel, subroutine
from medianrl.engine.lanes import WIDTH, Lanes, filled
from medianrl.engine.memory import lane_buffer, load, round_up, store
from medianrl.engine.noise import Noise, noise_at, normal, uniform
from medianrl.models.model import GREEDY, RANDOM, SAMPLED, Model
from medianrl.models.passes import Network, encode, forward

# Far less likely than any draw can resolve, yet clear of denormal numbers, which are slow.
_LEAST_LOG_ODDS = -40.0
_LARGEST_SINGLE = float(np.finfo(np.float32).max)
_NO_MASKS = np.ones((0, 0), bool)


@subroutine
def act(
    network: Network, tape: Singles, start: int, tiles: int, keys: Singles, counter: int, mode: int, actions: Singles
) -> None:
    """Run the policy on the encoded tiles at `tape[start:]`, and write `actions[component, lane]`.

    If `actions` has twice the rows, the second half gets the draws from before any clipping.
    """
    forward(network, tape, start, tiles)
    first = start + network.layers[-1, 3] * WIDTH
    _choose(network.heads, tape, first, network.rows, tiles, keys, counter, mode, actions, False)


@inlined
def _choose(
    heads: Singles,
    tape: Singles,
    first: int,
    rows: int,
    tiles: int,
    keys: Singles,
    counter: int,
    mode: int,
    actions: Singles,
    masked: bool,
) -> None:
    """From the outputs at `tape[first:]`, in tiles of so many `rows`. If `masked`, a logit may be minus infinity."""
    for tile in range(tiles):
        outputs = first + tile * rows * WIDTH
        noise = noise_at(keys, tile * WIDTH, counter)
        for head in range(len(heads)):
            if heads.shape[1] == 1:
                count = int(heads[head, 0])
                action = draw = _softmax(tape, outputs, count, uniform(noise, head), mode, masked)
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
def _softmax(tape: Singles, logits: int, count: int, draw: Lanes, mode: int, masked: bool) -> Lanes:
    highest, action = load(tape, logits), filled(0.0)
    for choice in range(1, count):
        logit = load(tape, logits + choice * WIDTH)
        action = np.where(logit > highest, choice, action)
        highest = np.maximum(highest, logit)
    if mode == GREEDY:
        return action
    all_odds = filled(0.0)
    for choice in range(count):
        logit = load(tape, logits + choice * WIDTH)
        odds = np.exp(np.maximum(logit - highest, _LEAST_LOG_ODDS))
        if masked:
            odds = np.where(logit > -np.inf, odds, 0.0)
        store(tape, logits + choice * WIDTH, odds)
        all_odds += odds
    if mode == RANDOM:
        action = _any_allowed(tape, logits, count, draw)
    else:
        remainder, action = draw * all_odds, filled(0.0)
        for choice in range(count - 1):
            remainder -= load(tape, logits + choice * WIDTH)
            if masked:  # rounding must not carry a draw past the last allowed choice
                is_next = (remainder > 0.0) & (load(tape, logits + (choice + 1) * WIDTH) > 0.0)
                action = np.where(is_next, choice + 1, action)
            else:
                action += remainder > 0.0
    share = 1.0 / all_odds
    for choice in range(count):
        store(tape, logits + choice * WIDTH, (action == choice) - load(tape, logits + choice * WIDTH) * share)
    return action


@inlined
def _any_allowed(tape: Singles, odds: int, count: int, draw: Lanes) -> Lanes:
    """A uniform draw among the choices that have any odds."""
    allowed, action = filled(0.0), filled(0.0)
    for choice in range(count):
        allowed += load(tape, odds + choice * WIDTH) > 0.0
    to_skip = np.floor(draw * allowed)
    for choice in range(count):
        is_allowed = load(tape, odds + choice * WIDTH) > 0.0
        action = np.where(is_allowed & (to_skip >= 0.0), choice, action)
        to_skip -= is_allowed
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


@subroutine
def _choose_allowed(
    heads: Singles,
    tape: Singles,
    first: int,
    rows: int,
    masks: Flags,
    keys: Singles,
    counter: int,
    mode: int,
    actions: Singles,
) -> None:
    for lane in range(len(masks)):
        for choice in range(masks.shape[1]):
            if not masks[lane, choice]:
                tape[first + (lane // WIDTH * rows + choice) * WIDTH + lane % WIDTH] = -np.inf
    _choose(heads, tape, first, rows, keys.shape[1] // WIDTH, keys, counter, mode, actions, True)


@kernel
def _act_on_rows(
    network: Network,
    rows: Floats,
    masks: Flags,
    keys: Singles,
    counter: int,
    mode: int,
    tape: Singles,
    actions: Singles,
) -> bool:
    finite = True
    for lane in range(len(rows)):
        for row in range(rows.shape[1]):
            tape[(lane // WIDTH * network.rows + row) * WIDTH + lane % WIDTH] = rows[lane, row] - network.shift[row]
            finite &= abs(rows[lane, row]) <= _LARGEST_SINGLE
    encode(network, tape, 0, keys.shape[1] // WIDTH, True)
    forward(network, tape, 0, keys.shape[1] // WIDTH)
    first = network.layers[-1, 3] * WIDTH
    _choose_allowed(network.heads, tape, first, network.rows, masks, keys, counter, mode, actions)
    return finite


@kernel
def _act_on_outputs(
    heads: Singles,
    outputs: Singles,
    masks: Flags,
    keys: Singles,
    counter: int,
    mode: int,
    tape: Singles,
    actions: Singles,
) -> None:
    for lane in range(len(outputs)):
        for row in range(outputs.shape[1]):
            tape[(lane // WIDTH * outputs.shape[1] + row) * WIDTH + lane % WIDTH] = outputs[lane, row]
    _choose_allowed(heads, tape, 0, outputs.shape[1], masks, keys, counter, mode, actions)


def heads_of(model: Model) -> Singles:
    """As `Network.heads`."""
    if isinstance(space := model.actions, Box):
        bounds = np.clip([space.low, space.high], -3e38, 3e38)
        return np.column_stack([*bounds, *np.array(model.action_units)]).astype(np.float32)
    return np.array(space.counts, np.float32).reshape(-1, 1)


class Chooser:
    """The part of an actor that draws actions. It works in tiles of so many `rows`, which it leaves on `tape`."""

    def __init__(self, heads: Singles, rows: int, keys: NDArray[Any], mode: int, memory: int = 0) -> None:
        self._heads, self._mode, count = heads, mode, keys.shape[1]
        lanes = round_up(count, WIDTH)
        self._keys = np.zeros((2, lanes), np.float32)
        self._keys.view(np.uint32)[:, :count] = keys
        self.tape = lane_buffer((lanes + WIDTH) * rows, written=(lanes - WIDTH) * rows)
        self._by_lane = np.empty((2 * len(heads), lanes), np.float32)
        self.actions: Singles = self._by_lane[: len(heads)].T[:count]
        self.drawn: Singles = self._by_lane[len(heads) :].T[:count]
        self.memory: Singles = np.zeros((count, memory), np.float32)

    def with_network(self, network: Network, rows: Floats, counter: int, masks: Flags | None) -> bool:
        """Act on observations `rows[lane]`. Returns whether they are all finite."""
        masks = _NO_MASKS if masks is None else masks
        return _act_on_rows(network, rows, masks, self._keys, counter, self._mode, self.tape, self._by_lane)

    def with_outputs(self, outputs: Singles, counter: int, masks: Flags | None) -> None:
        masks = _NO_MASKS if masks is None else masks
        _act_on_outputs(self._heads, outputs, masks, self._keys, counter, self._mode, self.tape, self._by_lane)
