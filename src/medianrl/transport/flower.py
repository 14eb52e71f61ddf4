"""Between a Flower record's arrays and one vector."""

import io
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, Metadata, RecordDict
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray

from medianrl.core.arrays import Floats

Layout = tuple[tuple[str, tuple[int, ...], str], ...]
"""Each array's key, shape and dtype."""
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, DecodeError)


def layout_of(arrays: ArrayRecord) -> Layout:
    return tuple((key, tuple(array.shape), array.dtype) for key, array in arrays.items())


def to_vector(content: RecordDict, layout: Layout) -> NDArray[Any]:
    """In float32 if that holds the layout's dtypes. Raises ValueError with the reply's fault."""
    if len(records := list(content.array_records.values())) != 1:
        raise ValueError(f"it has {len(records)} ArrayRecords, not one")
    if not layout or set(records[0]) != {key for key, _, _ in layout}:
        raise ValueError("its keys are not the model's")
    parts = [_decoded(key, records[0][key], shape).ravel() for key, shape, _ in layout]
    single = all(dtype in ("float16", "float32") for _, _, dtype in layout)
    with np.errstate(all="ignore"):
        vector = np.concatenate(parts, dtype=np.float32 if single else np.float64)
    if not np.isfinite(vector).all():
        raise ValueError("it holds a NaN or an infinity")
    return vector


def _decoded(key: str, array: Array, shape: tuple[int, ...]) -> NDArray[Any]:
    """The bytes' own header counts, and is checked first: NumPy allocates whatever it claims."""
    try:
        np.lib.format.read_magic(stream := io.BytesIO(array.data))
        found, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if found == shape and dtype.kind in "biuf":
            return array.numpy()
    except Exception:  # NumPy parses the header as Python source
        raise ValueError(f"{key!r:.100} cannot be decoded") from None
    raise ValueError(f"{key!r:.100} is {dtype.name} of shape {found!s:.100}, not real numbers of shape {shape}")


def from_vector(vector: Floats, layout: Layout) -> ArrayRecord:
    arrays, ends = ArrayRecord(), np.cumsum([math.prod(shape) for _, shape, _ in layout])
    for (key, shape, dtype), part in zip(layout, np.split(vector, ends), strict=False):
        if np.dtype(dtype).kind != "f":
            least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            part = np.rint(part.clip(least, math.nextafter(most, 0)))  # the largest int64 is no float
        arrays[key] = Array(part.astype(dtype).reshape(shape))
    return arrays


@contextmanager
def surviving_bad_replies(grid: Any) -> Iterator[None]:
    """The grid pulls each reply alone, and gives an error in place of one that it cannot decode."""
    pull = grid.pull_messages

    def pull_each(message_ids: Iterable[str]) -> list[Message]:
        replies = []
        for asked in message_ids:
            try:
                replies += pull([asked])
            except _MALFORMED as fault:  # its sender is lost with it, and so becomes node 0
                metadata = Metadata(grid.run.run_id, "", 0, 0, asked, "", time.time(), 0, "system")
                error = Error(0, f"it cannot be decoded: {fault}")
                replies.append(Message(error=error, metadata=metadata))  # type: ignore[call-overload]
        return replies

    grid.pull_messages = pull_each
    try:
        yield
    finally:
        grid.pull_messages = pull
