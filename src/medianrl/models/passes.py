"""The compiled network's forward and backward pass.

Kernels work on tiles. A tile holds one step of sixteen episodes as float32 `[row, lane]`: the observation's rows,
the network's inputs if they differ from those, then each layer's. Every layer is padded with zero weights to a
multiple of four units, so that the products need no remainder loops. A Gaussian's log deviations are further
outputs that have only a bias.
"""

from typing import Any, NamedTuple

import numpy as np

import medianrl.engine.functions  # noqa: F401  (gives lanes np.tanh)
from medianrl.core.arrays import Floats, Ints, Singles
from medianrl.engine.compiling import inlined, subroutine
from medianrl.engine.lanes import REGISTER_WIDTH, WIDTH, Lanes, add_outer, filled, total
from medianrl.engine.memory import (
    add_totals,
    broadcast,
    broadcast_rows,
    load,
    load_registers,
    load_rows,
    prefetch,
    round_up,
    store,
)

UNITS = 4
CATEGORY = -1.0


class Network(NamedTuple):
    """A policy in the form that kernels read."""

    weights: Singles
    layers: Ints
    """Per layer: inputs, outputs, first input row, first output row, offset of the weights, offset of the bias,
    and whether its activation is ReLU, not tanh."""
    rows: int
    """Rows in a tile."""
    encoding: Singles
    """Per input: the observation's row, a shift, a factor and a bound. Empty if observations go in as they are.

    With CATEGORY as its bound, the input says whether the row equals the shift."""
    heads: Singles
    """Per action component: a softmax's count of choices, or a Gaussian's low, high, centre and unit."""
    shift: Floats
    """Per number of an observation, in full precision. float32 cannot hold a reading such as a timestamp."""


# The backward pass works on a sheet: a tile's rows, for up to COLUMNS steps of one agent.
COLUMNS = 256
# The spare columns take the overhang of whole-vector copies, and keep rows out of each other's cache sets.
SHEET_STRIDE = COLUMNS + 3 * WIDTH
# This many of a sheet's rows stay in the first-level cache while all of the next layer's stream past.
_CACHED_ROWS = 16
# Cache lines fetched per block of products: for wide layers, that covers the next sheet.
_FETCHES = REGISTER_WIDTH // 2
_OUTPUT_ROWS = REGISTER_WIDTH // 4
# How many vectors go through a layer together. An odd count overruns by one, whose result nobody reads.
ABREAST = 2 * REGISTER_WIDTH // WIDTH


@inlined
def four_units(
    weights: Singles, at: int, across: int, down: int, rows: Singles, row: int, stride: int, beside: int, count: int
) -> tuple[Lanes, ...]:
    """Per unit and vector, the sum over k below `count` of a weight times a row.

    The weight is `weights[at + unit * across + k * down]`, and the row `rows[row + vector * beside + k * stride]`.
    """
    sums = add_outer(None, broadcast_rows(weights, at, across, UNITS), load_rows(rows, row, beside, ABREAST))
    for _ in range(count - 1):
        at, row = at + down, row + stride
        sums = add_outer(sums, broadcast_rows(weights, at, across, UNITS), load_rows(rows, row, beside, ABREAST))
    return sums  # type: ignore[no-any-return]


@subroutine
def encode(network: Network, tape: Singles, start: int, tiles: int, shifted: bool) -> None:
    """Turn the tiles' observations into the network's inputs. If they are `shifted` already, only scale them."""
    encoding, input_row = network.encoding, network.layers[0, 2]
    for tile in range(start, start + tiles * network.rows * WIDTH, network.rows * WIDTH):
        for index in range(len(encoding)):
            row, shift, factor, bound = encoding[index, 0], encoding[index, 1], encoding[index, 2], encoding[index, 3]
            value = load(tape, tile + int(row) * WIDTH)
            real = np.clip((value if shifted else value - shift) * factor, -bound, bound)
            store(tape, tile + (input_row + index) * WIDTH, value == shift if bound == CATEGORY else real)


@subroutine
def forward(network: Network, tape: Singles, start: int, tiles: int) -> None:
    """Fill in every layer of the `tiles` tiles at `tape[start:]`, from their inputs. Needs a spare tile."""
    weights, layers = network.weights, network.layers
    tile_size = network.rows * WIDTH
    for layer in range(len(layers)):
        inputs, outputs, input_row, output_row, offset, bias, rectified = layers[layer]
        stride = round_up(outputs, UNITS)
        for index in range((tiles + ABREAST - 1) // ABREAST):
            tile = start + index * ABREAST * tile_size
            source, target = tile + input_row * WIDTH, tile + output_row * WIDTH
            for group in range(stride // UNITS):
                unit = group * UNITS
                sums = four_units(weights, offset + unit, 1, stride, tape, source, WIDTH, tile_size, inputs)
                for k in range(UNITS * ABREAST):
                    place = target + (unit + k // ABREAST) * WIDTH + k % ABREAST * tile_size
                    store(tape, place, sums[k] + broadcast(weights, bias + unit + k // ABREAST))
                    prefetch(tape, place + tiles * tile_size)  # where the next step will write
            if layer < len(layers) - 1:
                for beside in range(min(ABREAST, tiles - index * ABREAST)):
                    first = target + beside * tile_size
                    if rectified:
                        for unit in range(outputs):
                            store(tape, first + unit * WIDTH, np.maximum(load(tape, first + unit * WIDTH), 0.0))
                    else:
                        for unit in range(outputs):
                            store(tape, first + unit * WIDTH, np.tanh(load(tape, first + unit * WIDTH)))


@subroutine
def backward(network: Network, sheet: Singles, columns: int, gradient: Floats, upcoming: Singles) -> None:
    """Add the sheet's gradient to `gradient`, which is laid out like the weights.

    The output rows hold the derivatives to pass back. Each hidden layer's rows are overwritten with its own.
    `columns` is a positive multiple of the lane width. `upcoming` is fetched into the cache while the products run.
    """
    weights, layers = network.weights, network.layers
    one, fetched = (filled(1.0),), 0
    for layer in range(len(layers) - 1, -1, -1):
        inputs, outputs, input_row, output_row, offset, bias, _ = layers[layer]
        stride = round_up(outputs, UNITS)
        below, above = input_row * SHEET_STRIDE, output_row * SHEET_STRIDE
        rest = upcoming[fetched:]
        fetched += _add_outer_products(sheet, below, inputs, above, outputs, columns, gradient[offset:], stride, rest)
        for group in range(stride // UNITS):
            row = above + group * UNITS * SHEET_STRIDE
            row_sums = add_outer(None, one, load_rows(sheet, row, SHEET_STRIDE, UNITS))
            for vector in range(1, columns // WIDTH):
                row_sums = add_outer(row_sums, one, load_rows(sheet, row + vector * WIDTH, SHEET_STRIDE, UNITS))
            for k in range(UNITS):
                gradient[bias + group * UNITS + k] += total(row_sums[k])
        if layer == 0:
            return
        rectified = layers[layer - 1, 6]
        for index in range((columns // WIDTH + ABREAST - 1) // ABREAST):
            column = index * ABREAST * WIDTH
            for group in range(round_up(inputs, UNITS) // UNITS):
                at = offset + group * UNITS * stride
                sums = four_units(weights, at, stride, 1, sheet, above + column, SHEET_STRIDE, WIDTH, outputs)
                for k in range(UNITS * ABREAST):
                    place = below + (group * UNITS + k // ABREAST) * SHEET_STRIDE + column + k % ABREAST * WIDTH
                    activation = load(sheet, place)
                    slope = 1.0 * (activation > 0.0) if rectified else 1.0 - activation * activation
                    store(sheet, place, sums[k] * slope)


@inlined
def _add_outer_products(
    sheet: Singles,
    below: int,
    inputs: int,
    above: int,
    outputs: int,
    columns: int,
    gradient: Floats,
    stride: int,
    upcoming: Singles,
) -> int:
    """gradient[i * stride + j] += (input row i) . (output row j), for a few rows of each at a time.

    Meanwhile it fetches some of `upcoming`, and returns how much.
    """
    fetched = 0
    for first in range(0, inputs, _CACHED_ROWS):
        for j in range(0, outputs, _OUTPUT_ROWS):
            for i in range(first, min(first + _CACHED_ROWS, inputs), UNITS):
                x_at, y_at = below + i * SHEET_STRIDE, above + j * SHEET_STRIDE
                sums = _add_products(None, sheet, x_at, y_at)
                for part in range(1, columns // REGISTER_WIDTH):
                    sums = _add_products(sums, sheet, x_at + part * REGISTER_WIDTH, y_at + part * REGISTER_WIDTH)
                add_totals(gradient, i * stride + j, stride, sums)
                for _ in range(_FETCHES if fetched < len(upcoming) else 0):
                    prefetch(upcoming, fetched)
                    fetched += WIDTH
    return fetched


@inlined
def _add_products(sums: Any, sheet: Singles, x_at: int, y_at: int) -> Any:
    xs, ys = load_registers(sheet, x_at, SHEET_STRIDE, UNITS), load_registers(sheet, y_at, SHEET_STRIDE, _OUTPUT_ROWS)
    return add_outer(sums, xs, ys)
