"""Scoring recorded episodes under an earlier policy, for the rivals' variance reduction."""

from typing import NamedTuple

import numpy as np

from medianrl.agent.tape import find_places
from medianrl.arrays import Floats, Ints, Singles
from medianrl.engine.compiling import kernel
from medianrl.engine.lanes import WIDTH
from medianrl.policies.network import Network
from medianrl.policies.passes import forward


class Earlier(NamedTuple):
    network: Network
    per_step: bool
    """Whether a score's importance weight is that of its own action, or of its whole episode."""
    weights: list[Floats]
    """`rescore` appends those that it used."""


def rescore(network: Network, earlier: Earlier, tape: Singles, lengths: Ints) -> None:
    """Turn `network`'s tape into `earlier`'s for the same actions, each score times its importance weight."""
    live, columns, width = find_places(lengths)
    tiles, first = width // WIDTH, network.layers[-1, 3]
    outputs = tape[: width * network.rows].reshape(tiles, -1, WIDTH)[:, first : first + network.layers[-1, 1]]
    tile, lane = np.divmod(columns[live], WIDTH)
    scores = outputs[tile, :, lane].astype(np.float64)
    _forward(network, tape, tiles)
    now = outputs[tile, :, lane].astype(np.float64)
    _forward(earlier.network, tape, tiles)
    then = outputs[tile, :, lane].astype(np.float64)

    with np.errstate(all="ignore"):  # the server takes no step that is not finite
        if network.heads.shape[1] == 1:
            edges = network.heads[:-1, 0].cumsum().astype(np.intp)
            heads = list(map(_softmax, *(np.split(array, edges, axis=1) for array in (scores, now, then))))
            scores, log_ratios = np.hstack([head[0] for head in heads]), sum(head[1] for head in heads)
        else:
            scores, log_ratios = _gaussian(scores, now, then)
        owners = np.arange(len(scores)) if earlier.per_step else live.nonzero()[1]
        earlier.weights.append(weights := np.exp(np.bincount(owners, log_ratios)))
        outputs[tile, :, lane] = scores * weights[owners, None]


@kernel
def _forward(network: Network, tape: Singles, tiles: int) -> None:
    forward(network, tape, 0, tiles)


def _softmax(scores: Floats, now: Floats, then: Floats) -> tuple[Floats, Floats]:
    """The scores under `then`, and the log of its probability over that of `now`. A score gives its action away."""
    now, then = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in (now, then))
    taken = np.round(scores + np.exp(now))
    return taken - np.exp(then), (taken * (then - now)).sum(axis=1)


def _gaussian(scores: Floats, now: Floats, then: Floats) -> tuple[Floats, Floats]:
    (mean, log_std), (earlier_mean, earlier_log_std) = np.hsplit(now, 2), np.hsplit(then, 2)
    draw = np.hsplit(scores, 2)[0] * np.exp(log_std)
    earlier_draw = (mean + np.exp(log_std) * draw - earlier_mean) / np.exp(earlier_log_std)
    log_ratios = (draw**2 - earlier_draw**2) / 2 + log_std - earlier_log_std
    return np.hstack([earlier_draw / np.exp(earlier_log_std), earlier_draw**2 - 1]), log_ratios.sum(axis=1)
