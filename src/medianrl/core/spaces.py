"""Observation and action spaces: how an environment's values become rows of numbers, and back."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Floats, Singles

MOST_UNITS = 1_000_000
"""The limit on a policy's inputs, and on its outputs."""
_LARGEST = float(np.finfo(np.float32).max)  # the policy runs in float32
# Bounds this far apart stand for "unbounded", as float32's largest value often does.
_WIDEST_RANGE = 1e18
_SMALLEST_GREY_PICTURE = 8


def numbers(name: str, value: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """`value` as an array. It must have this very shape, since broadcasting or reshaping would hide a mistake."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths, not the shape {shape}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be numeric, not {reprlib.repr(value)}")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}")
    return array


@dataclass(frozen=True)
class Part:
    """An array within an observation."""

    shape: tuple[int, ...]
    path: tuple[str | int, ...] = ()
    """The keys and indices that lead to it."""
    counts: tuple[int, ...] = ()
    """If its entries are categories, how many values each can take."""
    starts: tuple[int, ...] = ()
    """And the first value of each."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def is_picture(self) -> bool:
        """Whether neighbouring entries are taken to be alike. A small table of readings is none."""
        is_grey = len(self.shape) == 2 and min(self.shape) >= _SMALLEST_GREY_PICTURE
        return not self.counts and (is_grey or len(self.shape) > 2)

    def within(self, observation: Any) -> Any:
        try:
            return reduce(getitem, self.path, observation)
        except LookupError, TypeError:
            raise ValueError(f"{self.name} is missing from {reprlib.repr(observation)}") from None


@dataclass(frozen=True)
class Layout:
    """An observation space, as the arrays that are laid end to end to make a row."""

    parts: tuple[Part, ...]

    @staticmethod
    def vector(size: int) -> Layout:
        return Layout((Part((size,)),))

    @staticmethod
    def category(count: int) -> Layout:
        return Layout((Part((), (), (count,), (0,)),))

    @cached_property
    def size(self) -> int:
        """The length of a row."""
        return sum(part.size for part in self.parts)

    @cached_property
    def width(self) -> int:
        """The number of the network's inputs: one for a real number, and one for each value of a category."""
        return sum(sum(part.counts) or part.size for part in self.parts)

    @cached_property
    def inputs(self) -> Floats:
        """Per input, its place in the row and the category that it stands for, which is NaN for a real number."""
        pairs, place = [], 0
        for part in self.parts:
            if not part.counts:
                pairs.append(np.column_stack([place + np.arange(part.size), np.full(part.size, np.nan)]))
            for entry, (count, start) in enumerate(zip(part.counts, part.starts, strict=True)):
                pairs.append(np.column_stack([np.full(count, place + entry), start + np.arange(count)]))
            place += part.size
        return np.concatenate(pairs, dtype=np.float64)

    @cached_property
    def reals(self) -> int:
        """How many entries of a row are real numbers, not categories."""
        return sum(part.size for part in self.parts if not part.counts)

    @cached_property
    def places(self) -> tuple[slice, ...]:
        """Where each part lies in a row."""
        end = 0
        return tuple(slice(end, end := end + part.size) for part in self.parts)

    @cached_property
    def is_real(self) -> NDArray[np.bool_]:
        """For each entry of a row."""
        return np.repeat([not part.counts for part in self.parts], [part.size for part in self.parts])

    @property
    def has_pictures(self) -> bool:
        return any(part.is_picture for part in self.parts)

    @cached_property
    def is_flat(self) -> bool:
        """Whether an observation is its own row."""
        return not self.parts[0].path and len(self.parts[0].shape) < 2

    def flatten(self, observation: Any, batch: tuple[int, ...] = ()) -> Floats:
        """The row of an observation, or the rows of a `batch` of them as a vector environment gives them."""
        pieces = [
            numbers(part.name, part.within(observation), batch + part.shape).reshape((*batch, part.size))
            for part in self.parts
        ]
        return np.concatenate(pieces, axis=-1, dtype=np.float64)

    def made_up(self, count: int, rng: np.random.Generator, mean: Any = 0.0, deviation: Any = 1.0) -> Floats:
        """Rows of normal real numbers, and of any category."""
        rows = rng.normal(mean, deviation, (count, self.size))
        for part, place in zip(self.parts, self.places, strict=True):
            if part.counts:
                rows[:, place] = rng.integers(part.counts, size=(count, part.size)) + part.starts
        return rows

    def nest(
        self, leaves: Sequence[Any], mapping: Callable[..., Any] = dict, sequence: Callable[..., Any] = tuple
    ) -> Any:
        """Something for each part, arranged like an observation."""

        def gather(items: list[tuple[tuple[str | int, ...], Any]]) -> Any:
            if not items[0][0]:
                return items[0][1]
            keys = list(dict.fromkeys(path[0] for path, _ in items))
            children = [gather([(path[1:], leaf) for path, leaf in items if path[0] == key]) for key in keys]
            return sequence(children) if keys == list(range(len(keys))) else mapping(zip(keys, children, strict=True))

        return gather([(part.path, leaf) for part, leaf in zip(self.parts, leaves, strict=True)])

    def fault(self, rows: Floats) -> str | None:
        """Why these rows are no observations, if they are not."""
        if rows.dtype.kind == "f" and not (abs(rows) <= _LARGEST).all():
            return "holds a NaN or an infinity"
        for part, place in zip(self.parts, self.places, strict=True):
            if part.counts:
                values = rows[..., place] - part.starts
                if ((values < 0) | (values >= part.counts) | (values != values.round())).any():
                    return "holds a value that its discrete space does not have"
        return None


def _rows_of(actions: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> Floats:
    """An action of one number may come with its axis or without."""
    if math.prod(shape) == 1 and np.shape(actions) in (batch, (*batch, 1)):
        shape = np.shape(actions)[len(batch) :]
    rows = numbers("action", actions, batch + shape).reshape(*batch, -1).astype(np.float64)
    if not np.isfinite(rows).all():
        raise ValueError("action holds a NaN or an infinity")
    return rows


class _ActionSpace:
    """A subclass's `to_env` turns rows that the policy drew into a vector environment's actions."""

    def one_by_one(self, actions: NDArray[Any]) -> list[Any]:
        """Split a batch from `to_env` into the actions for single environments."""
        return list(actions) if actions.ndim > 1 else [actions[index, ...] for index in range(len(actions))]


class _Choices(_ActionSpace):
    """Actions that consist of choices, which a mask can forbid."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @cached_property
    def width(self) -> int:
        """The policy's outputs: a logit for each choice."""
        return sum(self.counts)

    def read_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        """From a flag for each choice: all in one array, or an array for each component, as Gymnasium has them."""
        if isinstance(mask, tuple if batch else tuple | list) and len(mask) == len(self.counts) > 1:
            parts = zip(mask, self.counts, strict=True)
            mask = np.concatenate([numbers("action_mask", part, (*batch, count)) for part, count in parts], -1)
        flags = numbers("action_mask", mask, (*batch, self.width))
        if (flags != (allowed := flags != 0)).any():
            raise ValueError(
                f"action_mask must hold 1 for an allowed action and 0 for others, not {reprlib.repr(mask)}"
            )
        if not np.logical_or.reduceat(allowed, self._firsts, axis=-1).all():
            raise ValueError("action_mask allows no action")
        return np.asarray(allowed)

    def first_allowed(self, masks: NDArray[np.bool_]) -> Singles:
        return np.column_stack([head.argmax(axis=1) for head in np.split(masks, self._firsts[1:], axis=1)])

    def allows(self, masks: NDArray[np.bool_], rows: Singles) -> bool:
        return bool(np.take_along_axis(masks, rows.astype(np.intp) + self._firsts, axis=-1).all())

    def from_env(self, actions: Any, batch: tuple[int, ...] = ()) -> Singles:
        """The rows that `to_env` turns into these actions."""
        rows = _rows_of(actions, batch, self.shape) - self.starts
        if ((rows < 0) | (rows >= self.counts) | (rows != rows.round())).any():
            raise ValueError(f"action must be {in_words(self)}, not {reprlib.repr(actions)}")  # type: ignore[arg-type]
        return rows.astype(np.float32)

    @cached_property
    def _firsts(self) -> NDArray[Any]:
        return np.cumsum((0, *self.counts[:-1]))


@dataclass(frozen=True)
class Discrete(_Choices):
    """One of `count` whole numbers from `start` on."""

    count: int
    start: int = 0
    size = 1

    def __post_init__(self) -> None:
        vars(self).update(counts=(self.count,), starts=(self.start,), shape=())

    def to_env(self, rows: Singles) -> NDArray[Any]:
        return rows[:, 0].astype(np.int64) + self.start

    def one_by_one(self, actions: NDArray[Any]) -> list[Any]:
        return list(actions.tolist())


@dataclass(frozen=True)
class MultiDiscrete(_Choices):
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
class Box(_ActionSpace):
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
    def width(self) -> int:
        """The policy's outputs: a mean for each number."""
        return self.size

    @property
    def dimensions(self) -> tuple[int, ...]:
        return (self.size,) if self.shape is None else self.shape

    @property
    def has_ordered_bounds(self) -> bool:
        """Whether each low has a high, and is not above it. A NaN fails."""
        return len(self.low) == len(self.high) and bool(np.less_equal(self.low, self.high).all())

    def bounded(self, widest: float = _WIDEST_RANGE) -> NDArray[np.bool_]:
        """Which components have a real range. Gymnasium writes an integer's missing bound as its type's limit."""
        low, high = np.clip([self.low, self.high], -1e300, 1e300)
        limit = np.iinfo(self.dtype).max - 2 if self.dtype.endswith(("int32", "int64")) else np.inf
        return np.asarray((low < high) & (high - low <= widest) & (-limit < low) & (high < limit))

    def units(self, widest: float = _WIDEST_RANGE) -> tuple[Floats, Floats]:
        """Each component's centre and half-width. An unbounded one gets its allowed value nearest 0, and 1."""
        (low, high), bounded = np.clip([self.low, self.high], -1e300, 1e300), self.bounded(widest)
        return np.where(bounded, (low + high) / 2, np.clip(0, low, high)), np.where(bounded, (high - low) / 2, 1.0)

    def from_env(self, actions: Any, batch: tuple[int, ...] = ()) -> Singles:
        """The rows that `to_env` turns into these actions, once they are clipped."""
        return _rows_of(actions, batch, self.dimensions).clip(self.low, self.high).astype(np.float32)

    def to_env(self, rows: Singles) -> NDArray[Any]:
        actions: NDArray[Any] = rows
        if self.dtype != "float32":  # the kernel clipped to bounds that were rounded to float32
            actions = np.clip(rows if self.dtype.startswith("float") else rows.round(), self.low, self.high)
        return actions.astype(self.dtype, order="C").reshape(-1, *self.dimensions)


ActionSpace = Discrete | MultiDiscrete | Box


def in_words(space: Layout | Part | ActionSpace) -> str:
    """A space for a message, such as "4 numbers"."""
    if isinstance(space, Layout):
        return " and ".join(map(in_words, space.parts))
    if isinstance(space, Discrete):
        return f"a choice from {space.start} to {space.start + space.count - 1}"
    shape = space.shape or (1,)
    size, plural = " x ".join(map(str, shape)), "s" * (shape != (1,))
    if isinstance(space, Box):
        return f"{size} {space.dtype} number{plural} from {_listed(space.low)} to {_listed(space.high)}"
    words = f"{size} choice{plural} among {_listed(space.counts)}" if space.counts else f"{size} number{plural}"
    return f"{words} in {'/'.join(map(str, space.path))}" if isinstance(space, Part) and space.path else words


def _listed(values: tuple[float, ...]) -> str:
    return "/".join(f"{value + 0.0:g}" for value in (values if len(set(values)) > 1 else values[:1]))
