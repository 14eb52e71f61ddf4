"""The compiled network's record of a batch, and the backward pass over it.

On the tape, each step's live episodes follow one another, padded to whole tiles. The backward pass copies one group's
steps into a sheet of their own, so a group's gradient has the same bits whichever other groups shared the tape.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Ints, Singles
from medianrl.engine.compiling import kernel, subroutine
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import lane_buffer, load, round_up, store
from medianrl.models.likelihood import allowed_only
from medianrl.models.passes import COLUMNS, SHEET_STRIDE, Network, backward, forward


class Places(NamedTuple):
    """Where each step of each episode lies on a tape."""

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


@dataclass
class Tape:
    """The `Trace` of an `MLP`. Its output rows hold the scores: the derivatives of each action's log-probability."""

    network: Network
    positions: Ints
    """Where each parameter lies among the network's weights."""
    tiles: Singles
    groups: Ints
    lengths: Ints
    sheet: Singles | None = None
    """Scratch memory for the backward pass, if the caller keeps some."""
    measured: int = 0
    """How many of an observation's numbers `gradients` is to take the moments of: none or all."""
    masks: Flags | None = None
    """[column, choice]"""

    def gradients(self, weights: Floats) -> Floats:
        size, sheet = len(self.network.weights), new_sheet(self.network) if self.sheet is None else self.sheet
        sums = np.zeros((len(self.groups), size + 2 * self.measured))
        scratch = np.empty(len(weights), np.int64), np.empty(len(self.lengths)), sheet
        _sum_gradients(self.network, self.groups, self.tiles, weights, self.lengths, *scratch, sums)
        self.moments = sums[:, size:].copy()
        """Per group: each number's mean, then its summed squared offsets from that."""
        return sums.take(self.positions, axis=1)

    def inputs(self) -> Singles:
        count, _, first = self.network.layers[0, :3]
        inputs = np.zeros((self.lengths.max(), len(self.lengths), count), np.float32)
        _gather(self.tiles[first * WIDTH :], self.network.rows, self.lengths, inputs)
        return inputs

    def observations(self, steps: tuple[Ints, Ints], size: int) -> Floats:
        """Of the `steps`, which are given as (times, episodes), before any scaling."""
        seen = np.zeros((self.lengths.max(), len(self.lengths), size), np.float32)
        _gather(self.tiles, self.network.rows, self.lengths, seen)
        return seen[steps].astype(np.float64)

    def copy(self) -> Tape:
        used = (find_places(self.lengths).width + WIDTH) * self.network.rows
        tiles = lane_buffer(used)
        tiles[: min(used, len(self.tiles))] = self.tiles[:used]
        return replace(self, tiles=tiles)

    def _rows(self, first: int, count: int) -> Singles:
        """A view of some of the tiles' rows, as [tile, row, lane]."""
        size = self.network.rows * WIDTH
        return self.tiles[: len(self.tiles) // size * size].reshape(-1, self.network.rows, WIDTH)[
            :, first : first + count
        ]

    def under(self, earlier: Network, per_step: bool) -> tuple[Tape, Floats]:
        """Rewrite the tape as `earlier` would score the same actions, times their importance weights, and give those.

        A weight is that of the step's own action, or of its whole episode.
        """
        (live, columns, width), network = find_places(self.lengths), self.network
        outputs, (tile, lane) = (
            self._rows(network.layers[-1, 3], network.layers[-1, 1]),
            np.divmod(columns[live], WIDTH),
        )
        scores = outputs[tile, :, lane].astype(np.float64)
        _forward(network, self.tiles, width // WIDTH)
        masks = None if self.masks is None else self.masks[columns[live]]
        now = allowed_only(outputs[tile, :, lane].astype(np.float64), masks)
        _forward(earlier, self.tiles, width // WIDTH)
        then = allowed_only(outputs[tile, :, lane].astype(np.float64), masks)

        with np.errstate(all="ignore"):  # the server takes no step that is not finite
            if network.heads.shape[1] == 1:
                edges = network.heads[:-1, 0].cumsum().astype(np.intp)
                heads = list(
                    map(_softmax, *(np.split(array, edges, axis=1) for array in (scores, now, then)), strict=True)
                )
                scores, log_ratios = np.hstack([head[0] for head in heads]), sum(head[1] for head in heads)
            else:
                scores, log_ratios = _gaussian(scores, now, then)
            owners = np.arange(len(scores)) if per_step else live.nonzero()[1]
            ratios = np.exp(np.bincount(owners, log_ratios))
            outputs[tile, :, lane] = scores * ratios[owners, None]
        return replace(self, network=earlier), ratios


@kernel
def _gather(tiles: Singles, rows: int, lengths: Ints, values: Singles) -> None:
    """Copy the first rows of each step to `values[step, episode]`."""
    column = 0
    for time in range(len(values)):
        for episode in range(len(lengths)):
            if time < lengths[episode]:
                source = tiles[column // WIDTH * rows * WIDTH + column % WIDTH :]
                for row in range(values.shape[2]):
                    values[time, episode, row] = source[row * WIDTH]
                column += 1
        column = round_up(column, WIDTH)


def new_sheet(network: Network) -> Singles:
    """Its last row is for the steps' weights."""
    return lane_buffer((network.rows + 1) * SHEET_STRIDE)


@kernel
def _sum_gradients(
    network: Network,
    groups: Ints,
    tape: Singles,
    weights: Floats,
    lengths: Ints,
    cursors: Ints,
    gathered: Floats,
    sheet: Singles,
    gradients: Floats,
) -> None:
    """Add each group's weighted scores to its row of `gradients`. Any room left in the row gets its moments."""
    _find_steps(lengths, cursors)
    sheet_weights = sheet[network.rows * SHEET_STRIDE :]
    first = 0
    for group in range(len(groups)):
        own_lengths = lengths[first : first + groups[group, 2]]
        filled, shortest, longest = 0, len(cursors), 0
        for length in own_lengths:
            shortest, longest = min(shortest, length), max(longest, length)
        for time in range(longest):
            row, live = weights[time, first:], len(own_lengths)
            if time >= shortest:  # some episodes have ended, and the tape has no columns for them
                live = 0
                for episode in range(len(own_lengths)):
                    gathered[live] = row[episode]
                    live += time < own_lengths[episode]
                row = gathered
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
