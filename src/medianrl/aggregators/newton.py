"""The geometric median of badly conditioned rows, by Newton's method.

Each distance r becomes sqrt(r**2 + mu**2), which has no kink, and the minimiser is followed as mu falls. Rows
close to a line make the objective almost flat along it. So that line becomes the first axis, on which
slope and curvature are computed without cancellation.
"""

import numpy as np

from medianrl.core.arrays import Floats

_STEPS_PER_LEVEL = 60
_LEVEL_RATIO = 30.0
_RESOLUTION = 1e-13


def newton_median(rows: Floats, rounding: Floats) -> tuple[Floats, bool]:
    """The median and whether it converged. Most rows must lie within about 1 of the origin in each coordinate.

    `rounding` is, per row, the size of the rounding error in its entries.
    """
    middle = len(rows) // 2
    lengths = np.linalg.norm(rows, axis=1)
    origin = rows[lengths.argmin()]
    rows = rows - origin
    lengths = np.linalg.norm(rows, axis=1)
    unit = float(np.partition(lengths, middle)[middle])
    levers = np.maximum(lengths, unit)

    # Far rows are known less exactly, so each row counts by its direction. There are at most n axes.
    axes = np.linalg.svd(rows / levers[:, None], full_matrices=False)[2]
    coordinates = rows @ axes.T
    off_line = np.linalg.norm(coordinates[:, 1:], axis=1) / levers
    blur = np.finfo(np.float64).eps + (rounding / levers).max()
    if off_line.max() <= min(8 * blur * np.sqrt(rows.shape[1]), 1e-7):
        order = coordinates[:, 0].argsort()
        return origin + (rows[order[middle]] + rows[order[(len(rows) - 1) // 2]]) / 2, True

    point, converged = _follow_path(coordinates / unit, last_mu=1e-5 * min(off_line.max(), 1e-7))
    return origin + unit * point @ axes, converged


def _follow_path(rows: Floats, last_mu: float) -> tuple[Floats, bool]:
    point, mu = np.zeros(rows.shape[1]), 1.0
    while True:
        # Rows are kept relative to the latest point, where floats are finest.
        move, converged = _minimise(rows, mu)
        point, rows = point + move, rows - move
        if mu <= last_mu:
            return point, converged
        mu /= _LEVEL_RATIO


def _minimise(rows: Floats, mu: float) -> tuple[Floats, bool]:
    """Newton steps from the origin until one is well below mu, over which the Hessian cannot change much."""
    point = np.zeros(rows.shape[1])
    for _ in range(_STEPS_PER_LEVEL):
        offsets = point - rows
        slope = _slope(offsets, mu)
        step = -_solve_hessian(offsets, mu, slope)
        length = float(np.linalg.norm(step))
        if length <= max(0.01 * mu, _RESOLUTION):
            return point + step, True
        # Halve until the objective still falls at the step's end. Its values are too coarse to compare.
        step *= min(1.0, 10 / length)
        start = slope @ step
        for _ in range(80):
            if _slope(offsets + step, mu) @ step <= -0.1 * start:
                break
            step, start = step / 2, start / 2
        point = point + step
    return point, False


def _sides(offsets: Floats, mu: float) -> tuple[Floats, Floats]:
    """Per row: the squared distance across the first axis, and the whole distance."""
    across = np.einsum("ij,ij->i", offsets[:, 1:], offsets[:, 1:]) + mu * mu
    return across, np.sqrt(offsets[:, 0] ** 2 + across)


def _slope(offsets: Floats, mu: float) -> Floats:
    across, distances = _sides(offsets, mu)
    slope: Floats = (1 / distances) @ offsets
    signs = np.sign(offsets[:, 0])
    slope[0] = signs.sum() - signs @ (across / distances / (distances + np.abs(offsets[:, 0])))
    return slope


def _solve_hessian(offsets: Floats, mu: float, slope: Floats) -> Floats:
    across, distances = _sides(offsets, mu)
    directions = offsets / distances[:, None]
    hessian = -(directions.T / distances) @ directions
    hessian[np.diag_indices_from(hessian)] += (1 + 1e-15) * (1 / distances).sum()
    hessian[0, 0] = (1 + 1e-15) * (across / distances**3).sum()
    scale = np.diag(hessian) ** -0.5
    solution: Floats = scale * np.linalg.solve(hessian * scale * scale[:, None], scale * slope)
    return solution
