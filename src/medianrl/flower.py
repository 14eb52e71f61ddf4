"""A Flower strategy that takes the geometric median of the clients' arrays. Nothing in a reply is trusted."""

import io
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import WARNING
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.aggregators.median import solve_median
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, require

require("flwr", "flower")

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict  # noqa: E402
from flwr.common import log  # noqa: E402
from flwr.serverapp import Grid  # noqa: E402
from flwr.serverapp.strategy import FedAvg, Result  # noqa: E402
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]  # noqa: E402

__all__ = ["GeometricMedian"]

_Layout = tuple[tuple[str, tuple[int, ...], str], ...]
"""Each array's key, shape and dtype."""
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, DecodeError)


class GeometricMedian(FedAvg):
    """FedAvg with the geometric median. Each client has one vote, whatever count of examples it claims.

    A round with fewer valid replies than `quorum`, by default a majority of the clients asked, changes nothing.
    Missing replies vote for no change, until `tolerate` liars, by default any minority of those asked, are outvoted.
    """

    def __init__(self, *, quorum: int | None = None, tolerate: int | None = None, **keywords: Any) -> None:
        for name, value, least in (("quorum", quorum, 1), ("tolerate", tolerate, 0)):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name}: must be a whole number of at least {least}, not {value!r}")
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            keywords[name] = keywords.get(name) or partial(self._median_metrics, {})
        super().__init__(**keywords)
        self.quorum, self.tolerate, self._asked, self._liars = quorum, tolerate, 0, 0
        self._layout: _Layout = ()
        self._sent: Floats | None = None

    def start(self, grid: Grid, *arguments: Any, **keywords: Any) -> Result:
        with _surviving_bad_replies(grid):
            return super().start(grid, *arguments, **keywords)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._layout = _layout_of(arrays)
        for key, _, dtype in self._layout:
            if np.dtype(dtype).kind not in "biuf":
                raise InputError(f"arrays: {key} must hold real numbers, not {dtype}")
        try:
            self._sent = _to_vector(RecordDict({"arrays": arrays}), self._layout) if arrays else None
        except ValueError as fault:
            raise InputError(f"arrays: {fault}") from None
        return self._counted(super().configure_train(server_round, arrays, config, grid))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._counted(super().configure_evaluate(server_round, arrays, config, grid))

    def _counted(self, messages: Iterable[Message]) -> list[Message]:
        listed = list(messages)
        self._asked = len(listed)
        return listed

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        answered, rows, valid = _answered(replies), [], []
        layout = self._layout or _commonest_layout(answered)
        for reply in answered:
            try:
                rows.append(_to_vector(reply.content, layout))
                valid.append(reply.content)
            except ValueError as fault:
                _drop(reply, str(fault))
        if not self._has_quorum(server_round, len(valid), len(replies)):
            return None, None
        stand_ins = [] if self._sent is None else self._stand_ins(self._sent, len(rows))
        point = solve_median(rows + stand_ins).point
        if stand_ins and np.array_equal(point, stand_ins[0]):
            log(WARNING, "Round %d: missing replies kept the model as it was; see `tolerate`", server_round)
        return _from_vector(point, layout), self.train_metrics_aggr_fn(valid, self.weighted_by_key)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        replies = list(replies)
        valid = [reply.content for reply in _answered(replies)]
        if not self._has_quorum(server_round, len(valid), len(replies)):
            return None
        return self.evaluate_metrics_aggr_fn(valid, self.weighted_by_key)

    def _has_quorum(self, server_round: int, valid: int, replied: int) -> bool:
        asked = max(self._asked, replied)
        needed, minority = self.quorum or asked // 2 + 1, max(asked - 1, 0) // 2
        self._liars = minority if self.tolerate is None else min(self.tolerate, minority)
        if asked and valid < needed:
            log(WARNING, "Round %d: %d valid replies, below the quorum of %d", server_round, valid, needed)
        return valid >= needed

    def _stand_ins(self, value: Floats, votes: int) -> list[Floats]:
        """Votes for `value` in place of missing replies: the fewest that leave the liars a minority."""
        return [value] * (2 * self._liars + 1 - votes)

    def _median_metrics(
        self, last: dict[Any, Floats], contents: list[RecordDict], weighted_by_key: str
    ) -> MetricRecord:
        """The median of each metric for which most replies give finite numbers of one shape.

        Missing replies vote for the metric's `last` median.
        """
        found, medians = defaultdict(list), MetricRecord()
        for content in contents:
            for name, value in {k: v for record in content.metric_records.values() for k, v in record.items()}.items():
                with suppress(OverflowError):
                    if name != weighted_by_key and np.isfinite(numbers := np.array(value, float)).all():
                        found[name, numbers.shape].append(numbers)
        for (name, shape), values in found.items():
            if len(values) > max(len(contents) // 2, self._liars):
                stand_ins = self._stand_ins(last.get((name, shape), np.zeros(shape)), len(values))
                last[name, shape] = np.median(values + stand_ins, axis=0)
                medians[name] = last[name, shape].tolist()
        return medians


def _answered(replies: list[Message]) -> list[Message]:
    """The replies with content, sorted by node so that the order of arrival changes no bit."""
    for reply in filter(Message.has_error, replies):
        _drop(reply, f"it reports the error {reply.error.reason!r:.300}")
    return sorted(filter(Message.has_content, replies), key=lambda reply: reply.metadata.src_node_id)


def _drop(reply: Message, fault: str) -> None:
    log(WARNING, "Dropped the reply of node %d: %s", reply.metadata.src_node_id, fault)


def _commonest_layout(replies: list[Message]) -> _Layout:
    """The layout of most replies. Needed when a subclass sends its own messages, so that ours is unknown."""
    records = [[*reply.content.array_records.values()] for reply in replies]
    layouts = Counter(_layout_of(own[0]) for own in records if len(own) == 1)
    return max(layouts, key=layouts.__getitem__, default=())


def _layout_of(arrays: ArrayRecord) -> _Layout:
    return tuple((key, tuple(array.shape), array.dtype) for key, array in arrays.items())


def _to_vector(content: RecordDict, layout: _Layout) -> NDArray[Any]:
    """A reply's arrays as one vector, in float32 if that holds their dtypes. Raises ValueError for a bad reply."""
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
    """Decode an array. Its header is checked first, since NumPy allocates whatever size that claims."""
    try:
        np.lib.format.read_magic(stream := io.BytesIO(array.data))
        found, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if found == shape and dtype.kind in "biuf":
            return array.numpy()
    except Exception:  # NumPy parses the header as Python source
        raise ValueError(f"{key!r:.100} cannot be decoded") from None
    raise ValueError(f"{key!r:.100} is {dtype.name} of shape {found!s:.100}, not real numbers of shape {shape}")


def _from_vector(vector: Floats, layout: _Layout) -> ArrayRecord:
    arrays, ends = ArrayRecord(), np.cumsum([math.prod(shape) for _, shape, _ in layout])
    for (key, shape, dtype), part in zip(layout, np.split(vector, ends), strict=False):
        if np.dtype(dtype).kind != "f":
            least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            part = np.rint(part.clip(least, math.nextafter(most, 0)))  # the largest int64 is no float
        arrays[key] = Array(part.astype(dtype).reshape(shape))
    return arrays


@contextmanager
def _surviving_bad_replies(grid: Any) -> Iterator[None]:
    """Make the grid pull replies one by one, and give an error in place of one that it cannot decode."""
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
