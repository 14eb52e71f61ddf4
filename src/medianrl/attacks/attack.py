"""The base classes of attacks, the `View` that they are given, and the vector helpers that they share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from medianrl.aggregators.geometry import is_finite
from medianrl.aggregators.span import span_coordinates
from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.streams import generator
from medianrl.models.model import Model, Policy
from medianrl.options.parsing import Checked
from medianrl.options.plugins import logged

_BLOCK = 64  # rows at a time, so that memory does not grow with the number of pairs


@dataclass
class View:
    """What the attackers know in a round.

    The arrays are copies, which an attack may change. What is derived from them is computed once, on first use.
    """

    honest: Floats
    """(h, d): the honest agents' gradients, but for any that are not finite."""
    own: Floats
    """(f, d): what the attackers would have sent if they were honest."""
    params: Floats
    round: int
    senders: Ints
    """(h + f,): the agents behind `honest`, then those behind `own`."""
    policy: Policy
    """As the agents have it, scaling included."""
    _observe: Callable[[], Floats]
    poisoned: Callable[..., Floats]
    """`poisoned(random_actions=False, reward_scale=1.0)`: `own` as it would be from experience so altered."""
    _rule: Callable[[Floats, Ints], Floats]
    _defence: Callable[[Floats, Ints], Floats]
    """The rule, with any stand-ins for the absent."""
    _stream: tuple[int, str]
    _ignores_axes: bool = False
    recipient: int = -1
    """The agent that gets these rows, or -1 for the server."""
    _recalled: tuple[Floats, Ints] | None = None
    """The rows that the server keeps for agents that it did not ask, and those agents."""
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A policy that an attack has blown up gives such gradients, and the server drops them.
        if not is_finite(self.honest):
            (broken,) = np.nonzero(~np.isfinite(self.honest).all(axis=1))
            self.honest, self.senders = np.delete(self.honest, broken, axis=0), np.delete(self.senders, broken)

    @property
    def output_bias(self) -> range:
        """Where the last layer's bias lies in a gradient; for a table, the first state's logits."""
        return self.policy.model.output_bias

    @property
    def observations(self) -> Floats:
        """Rows of what an attacker sees when it plays the round's policy for a while."""
        return self._observe().copy()

    @cached_property
    def rng(self) -> np.random.Generator:
        return generator(*self._stream, self.round)

    @cached_property
    def finite_own(self) -> Floats:
        """`own`, with zero for what is not finite."""
        return np.where(np.isfinite(self.own), self.own, 0.0)

    @property
    def reference(self) -> Floats:
        """The rows that the statistics describe: `honest`, or `own` if there is no honest report."""
        return self.honest if len(self.honest) else self.finite_own

    @cached_property
    def mean(self) -> Floats:
        mean: Floats = self.reference.mean(axis=0)
        return mean

    @cached_property
    def offsets(self) -> Floats:
        """Each row less the mean."""
        return self.reference - self.mean

    @cached_property
    def deviation(self) -> Floats:
        """The standard deviation of each coordinate."""
        deviation: Floats = np.sqrt(np.square(self.offsets).mean(axis=0))
        return deviation

    @cached_property
    def spread(self) -> float:
        """The root mean square distance from the mean."""
        return length(self.deviation)

    @cached_property
    def _order(self) -> tuple[Ints, Ints, Ints]:
        """How the server sorts the recalled, honest and own rows, their senders then, and the attackers' places."""
        senders = np.concatenate([self._recalled[1], self.senders]) if self._recalled else self.senders
        order = senders.argsort()
        return order, senders[order], order.argsort()[len(senders) - len(self.own) :]

    @cached_property
    def _received(self) -> Floats:
        earlier = self._recalled[0] if self._recalled else self.own[:0]
        return np.concatenate([earlier, self.honest, self.own]).take(self._order[0], axis=0)

    def aggregate(self, matrix: ArrayLike) -> Floats:
        """The server's rule on any rows, without advancing its state."""
        rows = np.asarray(matrix, np.float64)
        return self._rule(rows, np.arange(len(rows)))

    def outcome(self, rows: ArrayLike) -> Floats:
        """The aggregate that the server will get if the attackers send these finite rows, or all send this one."""
        return self._with_rows(self._received, rows)

    def _with_rows(self, received: Floats, rows: ArrayLike) -> Floats:
        _, senders, places = self._order
        matrix = received.copy()  # a rule may return one of its rows, which the next call must not overwrite
        matrix[places] = rows
        return self._defence(matrix, senders)

    def along(self, origin: Floats, direction: Floats, aim: Floats) -> tuple[Callable[[float], Floats], Floats]:
        """`outcome(origin + t * direction)` as a function of t, and `aim`: in the rows' span, if the rule allows."""
        earlier = self._recalled[0] if self._recalled else self.own[:0]
        vectors = np.vstack([earlier, self.honest, origin, direction, aim]) if self._ignores_axes else None
        if vectors is None or (short := span_coordinates(vectors, 0)) is None:
            rows = self._received
        else:
            rows, (origin, direction, aim) = short.take(self._order[0], axis=0, mode="clip"), short[-3:]
        return lambda t: self._with_rows(rows, origin + t * direction), aim

    def log(self, name: str, value: float) -> None:
        """Write to a column of metrics.csv."""
        self.figures.update(logged(name, value))


class Attack(Checked):
    """An attack, whose fields are its parameters.

    A subclass defines `rows`, or `__call__` if it keeps state, or any of the methods that alter experience.
    """

    def check_fit(self, agents: int, actions: int) -> None:
        """Refuse a parameter that names an agent or an action that the run lacks."""

    def check_model(self, model: Model) -> None:
        """Refuse spaces that it cannot attack."""

    def rows(self, view: View) -> Any:
        """One row per attacker, or None to send nothing."""
        return view.own

    def __call__(self, view: View, state: State) -> tuple[Any, State]:
        return self.rows(view), state


class Colluding(Attack):
    """An attack in which all attackers send the same row."""

    def row(self, view: View) -> Floats:
        raise NotImplementedError

    def rows(self, view: View) -> Floats:
        return np.tile(self.row(view), (len(view.own), 1))


def dot(first: Floats, second: Floats) -> float:
    return float((first * second).sum())


def length(vector: Floats) -> float:
    return math.sqrt(np.square(vector).sum())


def unit(vector: Floats) -> Floats:
    """`vector` scaled to length 1. Zero stays zero."""
    return vector / (length(vector) or 1.0)


def squared_diameter(rows: Floats) -> float:
    """The greatest squared distance between two rows, which must be centred or the terms cancel."""
    squares, widest = np.square(rows).sum(axis=1), 0.0
    for start in range(0, len(rows), _BLOCK):
        products = np.einsum("ik,jk->ij", rows[start : start + _BLOCK], rows[start:])
        widest = max(widest, (squares[start : start + _BLOCK, None] + squares[start:] - 2 * products).max())
    return widest
