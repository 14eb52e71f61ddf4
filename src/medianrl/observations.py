"""The layout of an observation: how tuples, dicts and arrays become one row of numbers."""

import math
import reprlib
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.arrays import Floats

_LARGEST = float(np.finfo(np.float32).max)  # the policy runs in float32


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
    """If its entries are categories, how many values each can take, counted from its entry in `starts`."""
    starts: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def within(self, observation: Any) -> Any:
        try:
            return reduce(getitem, self.path, observation)
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing from {reprlib.repr(observation)}") from None


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]

    @staticmethod
    def vector(size: int) -> "Layout":
        return Layout((Part((size,)),))

    @staticmethod
    def category(count: int) -> "Layout":
        return Layout((Part((), (), (count,), (0,)),))

    @cached_property
    def size(self) -> int:
        """Numbers in a row."""
        return sum(part.size for part in self.parts)

    @cached_property
    def width(self) -> int:
        """The network's inputs: one for a real number, and one for each value of a category."""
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
        return sum(part.size for part in self.parts if not part.counts)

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

    def fault(self, rows: Floats) -> str | None:
        """Why these rows are no observations, if they are not."""
        if not (abs(rows) <= _LARGEST).all():
            return "holds a NaN or an infinity"
        place = 0
        for part in self.parts:
            if part.counts:
                values = rows[..., place : place + part.size] - part.starts
                if ((values < 0) | (values >= part.counts) | (values != values.round())).any():
                    return "holds a value that its discrete space does not have"
            place += part.size
        return None
