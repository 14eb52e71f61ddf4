"""Deciding which reports count. Nothing in a report is trusted."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from medianrl.arrays import Floats, Ints
from medianrl.messages import MOMENTS, Report, Request


class Admitted(NamedTuple):
    """The valid reports, in the order of their `agents`."""

    agents: Ints
    gradients: Floats
    returns: Floats
    moments: Floats
    """[report, mean or variance, number]; empty unless they were asked for."""
    dropped: dict[int, str]
    """Why each other agent has no row."""

    def median_return(self) -> float:
        return float(middle(self.returns)) if len(self.returns) else math.nan

    def reach(self, target: float, enrolled: int) -> bool:
        """Whether the median return does, and so many agents' that no minority of all could have claimed it alone."""
        return self.median_return() >= target and 2 * int((self.returns >= target).sum()) >= enrolled


def middle(values: Floats) -> Any:
    """The median along the first axis, without overflow. A minority cannot move it outside the range of the rest."""
    ordered, count = np.sort(values, axis=0), len(values)
    return ordered[count // 2] / 2 + ordered[(count - 1) // 2] / 2


def admit(messages: Mapping[int, Any], request: Request, agents: int) -> Admitted:
    """`messages` is keyed by the sender, as the transport knows it."""
    moments = MOMENTS if request.measuring else ()
    shapes = {"gradient": request.params.shape[-1:]} | dict.fromkeys(moments, request.scaling.shape[1:])
    fields = Report.__required_keys__ | shapes.keys()
    faults = [_fault(messages.get(agent), request.round, fields, shapes) for agent in range(agents)]
    senders = np.array([agent for agent, fault in enumerate(faults) if not fault], np.int64)
    valid = [messages[agent] for agent in senders.tolist()]
    gradients = np.array([report["gradient"] for report in valid], np.float64).reshape(-1, *shapes["gradient"])
    returns = np.array([report["mean_return"] for report in valid])
    measured = np.array([[report[name] for name in moments] for report in valid], np.float64)
    measured = measured.reshape(len(valid), len(moments), request.scaling.shape[1])

    # The numbers are checked for all reports at once, and one by one only if any is bad.
    if not (np.isfinite(gradients).all() and np.isfinite(measured).all() and measured[:, 1:].min(initial=0) >= 0):
        finite = np.asarray(np.isfinite(gradients).all(axis=1) & np.isfinite(measured).all(axis=(1, 2)))
        sound = finite & (measured[:, 1:] >= 0).all(axis=(1, 2))
        for row in np.flatnonzero(~sound):
            faults[senders[row]] = "negative variance" if finite[row] else "not finite"
        senders, gradients, returns, measured = senders[sound], gradients[sound], returns[sound], measured[sound]
    return Admitted(
        senders, gradients, returns, measured, {agent: fault for agent, fault in enumerate(faults) if fault}
    )


def _fault(message: Any, round: int, fields: frozenset[str], shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    if message is None:
        return "missing"
    if not isinstance(message, dict) or message.keys() != fields:
        return "wrong fields"
    if type(message["round"]) is not int or message["round"] != round:
        return "wrong round"
    if not isinstance(message["mean_return"], float):
        return "wrong type"
    for name, shape in shapes.items():
        array = message[name]
        if type(array) is not np.ndarray or array.dtype.char not in "fd":
            return "wrong type"
        if array.shape != shape:
            return "wrong length"
    return None if math.isfinite(message["mean_return"]) else "not finite"
