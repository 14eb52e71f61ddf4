"""The kinds of action that a task can take. Kernels hold an action as a row of float32, with choices from 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.arrays import Floats, Singles

# Bounds this far apart stand for "unbounded", as float32's largest value often does.
_WIDEST_RANGE = 1e18


class _Space:
    def one_by_one(self, actions: NDArray[Any]) -> list[Any]:
        """A batch from `to_env`, as the actions for single environments."""
        return [actions[index, ...] for index in range(len(actions))]


@dataclass(frozen=True)
class Discrete(_Space):
    """One of `count` whole numbers from `start` on."""

    count: int
    start: int = 0
    size = 1

    @property
    def counts(self) -> tuple[int, ...]:
        return (self.count,)

    def to_env(self, rows: Singles) -> NDArray[Any]:
        return rows[:, 0].astype(np.int64) + self.start

    def one_by_one(self, actions: NDArray[Any]) -> list[Any]:
        return list(actions.tolist())


@dataclass(frozen=True)
class MultiDiscrete(_Space):
    """An array of independent choices."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return len(self.counts)

    def to_env(self, rows: Singles) -> NDArray[Any]:
        return (rows.astype(np.int64) + self.starts).astype(self.dtype, order="C").reshape(-1, *self.shape)


@dataclass(frozen=True)
class Box(_Space):
    """An array of numbers, each between its bounds. Without a `shape` it is a vector."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...] | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).astype(float).tolist()))
        object.__setattr__(self, "shape", self.dimensions)

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def dimensions(self) -> tuple[int, ...]:
        return (self.size,) if self.shape is None else self.shape

    def bounded(self, widest: float = _WIDEST_RANGE) -> NDArray[np.bool_]:
        """Which components have a real range. Gymnasium writes an integer's missing bound as its type's limit."""
        low, high = np.clip([self.low, self.high], -1e300, 1e300)
        limit = np.iinfo(self.dtype).max - 2 if self.dtype.endswith(("int32", "int64")) else np.inf
        return np.asarray((low < high) & (high - low <= widest) & (-limit < low) & (high < limit))

    def units(self, widest: float = _WIDEST_RANGE) -> tuple[Floats, Floats]:
        """Each component's centre and half-width. An unbounded one gets its allowed value nearest 0, and 1."""
        (low, high), bounded = np.clip([self.low, self.high], -1e300, 1e300), self.bounded(widest)
        return np.where(bounded, (low + high) / 2, np.clip(0, low, high)), np.where(bounded, (high - low) / 2, 1.0)

    def to_env(self, rows: Singles) -> NDArray[Any]:
        actions: NDArray[Any] = rows
        if self.dtype != "float32":  # the kernel clipped to bounds that were rounded to float32
            actions = np.clip(rows if self.dtype.startswith("float") else rows.round(), self.low, self.high)
        return actions.astype(self.dtype, order="C").reshape(-1, *self.dimensions)


ActionSpace = Discrete | MultiDiscrete | Box
