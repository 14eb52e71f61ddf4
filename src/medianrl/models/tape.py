"""Where episodes' steps lie on a tape: each step's live episodes follow one another, padded to whole tiles."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import lane_buffer, load, round_up, store
from medianrl.learners.estimators import Estimator, weigh_steps
from medianrl.models.passes import COLUMNS, SHEET_STRIDE, Network, backward, forward


class Places(NamedTuple):
    live: NDArray[np.bool_]
    """[step, episode]"""
    columns: Ints
    """[step, episode], where that is live."""
    width: int
    """Columns in all."""


def find_places(lengths: Ints) -> Places:
    live = np.arange(lengths.max())[:, None] < lengths
    padded = -(-live.sum(axis=1) // WIDTH) * WIDTH
    return Places(live, (padded.cumsum() - padded)[:, None] + live.cumsum(axis=1) - 1, int(padded.sum()))


class Differentiator:
    """The memory for `sum_gradients`."""

    def __init__(self, rows: int, longest: int, group_size: int) -> None:
        self._cursors, self._weights = np.zeros(longest, np.int64), np.zeros((longest + 1, group_size))
        self._sheet = lane_buffer((rows + 1) * SHEET_STRIDE)

    def sums(self, job: Any, groups: Ints, tape: Singles, rewards: Any, lengths: Ints) -> Floats:
        from medianrl.learners.critic import criticise

        assert job.estimator
        sums = np.zeros((len(groups), len(job.network.weights) + 2 * job.measured))
        scratch = self._cursors, self._weights, self._sheet
        estimator, equations = criticise(job, groups, tape, rewards, lengths) if job.critics else (job.estimator, None)
        sum_gradients(job.network, estimator, groups, tape, rewards, lengths, *scratch, sums)
        if job.earlier:
            rescore(job.network, job.earlier, tape, lengths)
            sums -= self.sums(job._replace(network=job.earlier.network, earlier=None), groups, tape, rewards, lengths)
        return sums if equations is None else np.hstack([sums, equations])


@kernel
def sum_gradients(
    network: Network,
    estimator: Estimator,
    groups: Ints,
    tape: Singles,
    rewards: Singles,
    lengths: Ints,
    cursors: Ints,
    weights: Floats,
    sheet: Singles,
    gradients: Floats,
) -> None:
    """Add each group's weighted scores to its row of `gradients`. The sheet's last row is for the step weights.

    If those rows are longer than the weights, the rest gets the moments of each observed number: see `Played`.
    """
    _find_steps(lengths, cursors)
    sheet_weights = sheet[network.rows * SHEET_STRIDE :]
    first = 0
    for group in range(len(groups)):
        own_lengths = lengths[first : first + groups[group, 2]]
        filled, shortest = 0, len(cursors)
        for length in own_lengths:
            shortest = min(shortest, length)
        for time in range(weigh_steps(estimator, rewards, first, own_lengths, weights)):
            row, live = weights[time], len(own_lengths) * (time < shortest)
            for episode in range(live, len(own_lengths)):  # in place, move the live episodes' weights to the front
                row[live] = row[episode]
                live += time < own_lengths[episode]
            copied = 0
            while copied < live:
                column = cursors[time] + copied
                count = min(live - copied, WIDTH - column % WIDTH)
                source = column // WIDTH * network.rows * WIDTH + column % WIDTH
                for tile_row in range(network.rows):
                    store(sheet, tile_row * SHEET_STRIDE + filled, load(tape, source + tile_row * WIDTH))
                target, part = sheet_weights[filled:], row[copied:]
                for lane in range(count):
                    target[lane] = part[lane]
                filled, copied = filled + count, copied + count
                if filled >= COLUMNS:
                    _pass_back(network, sheet, COLUMNS, gradients[group], tape[source:][: COLUMNS * network.rows])
                    filled -= COLUMNS
                    for tile_row in range(network.rows + 1 if filled else 0):
                        store(sheet, tile_row * SHEET_STRIDE, load(sheet, tile_row * SHEET_STRIDE + COLUMNS))
            cursors[time] += live
        for tile_row in range(network.rows + 1):
            store(sheet, tile_row * SHEET_STRIDE + filled, 0.0)
        _pass_back(network, sheet, round_up(max(filled, 1), WIDTH), gradients[group], tape[:0])
        _centre(gradients[group, len(network.weights) :], own_lengths)
        first += len(own_lengths)


@subroutine
def _centre(moments: Floats, lengths: Ints) -> None:
    """From each number's sum and sum of squares to its mean and its summed squared offsets from that."""
    steps = 0
    for length in lengths:
        steps += length
    for k in range(0, len(moments), 2):
        mean, squares = moments[k] / steps, moments[k + 1]
        offsets = squares - mean * moments[k]
        moments[k], moments[k + 1] = mean, 0.0 if offsets <= 1e-13 * squares else offsets  # less is rounding


@subroutine
def _find_steps(lengths: Ints, cursors: Ints) -> None:
    """Set `cursors[step]` to the tape's first column of that step."""
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    cursors[:longest] = 0
    for length in lengths:
        cursors[length - 1] += 1
    live, column = len(lengths), 0
    for time in range(longest):
        ending = cursors[time]
        cursors[time] = column
        column += round_up(live, WIDTH)
        live -= ending


@subroutine
def _pass_back(network: Network, sheet: Singles, columns: int, gradient: Floats, upcoming: Singles) -> None:
    moments = gradient[len(network.weights) :]
    for row in range(len(moments) // 2):
        values, value_sum, square_sum = sheet[row * SHEET_STRIDE :], 0.0, 0.0
        for column in range(columns):
            value = np.float64(values[column])
            value_sum += value
            square_sum += value * value
        moments[2 * row] += value_sum
        moments[2 * row + 1] += square_sum
    for row in range(network.layers[-1, 3], network.rows):
        for vector in range(columns // WIDTH):
            score = row * SHEET_STRIDE + vector * WIDTH
            store(sheet, score, load(sheet, score) * load(sheet, network.rows * SHEET_STRIDE + vector * WIDTH))
    backward(network, sheet, columns, gradient, upcoming)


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
