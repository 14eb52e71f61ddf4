"""An independent geometric median in 120-digit arithmetic, for small inputs with a unique minimiser."""

import mpmath
import numpy as np


def exact_median(rows, start):
    """Test every row for optimality, then run damped Newton on ever less smoothed distances.

    The objective is convex, so `start` affects only the time taken.
    """
    with mpmath.workdps(120):
        points = [mpmath.matrix(row.tolist()) for row in rows]
        for row, point in zip(rows, points, strict=True):
            others = [other - point for other in points if other != point]
            pull = sum((other / mpmath.norm(other) for other in others), point * 0)
            if mpmath.norm(pull) < len(points) - len(others):
                return row

        z = mpmath.matrix(start.tolist())
        scale = sorted(mpmath.norm(z - point) for point in points)[len(points) // 2]
        for digits in range(6, 31, 3):
            z = _minimise(points, z, scale / mpmath.mpf(10) ** digits)
        return np.array([float(value) for value in z])


def _minimise(points, z, mu):
    def distance(a, b):
        return mpmath.sqrt(mpmath.norm(a - b) ** 2 + mu**2)

    def slope(at):
        return sum(((at - point) / distance(at, point) for point in points), at * 0)

    for _ in range(300):
        hessian = mpmath.zeros(len(z))
        for point in points:
            r = distance(z, point)
            hessian += (mpmath.eye(len(z)) - (z - point) * (z - point).T / r**2) / r
        step = -mpmath.lu_solve(hessian, slope(z))
        if mpmath.norm(step) < mu / 100:
            return z + step
        while (slope(z + step).T * step)[0] > 0:
            step /= 2
        z += step
    raise AssertionError("the reference did not converge")
