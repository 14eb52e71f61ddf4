"""What every aggregation rule is given, and gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from medianrl.core.arrays import Floats, Ints, State
from medianrl.core.errors import InputError, NotApplicable
from medianrl.core.streams import generator
from medianrl.options.parsing import Checked
from medianrl.options.plugins import checked_reals, copy_state, declared, is_long_form, label, logged


class Root(Protocol):
    """What the server knows without its agents, in one look."""

    @property
    def policy(self) -> Any: ...

    @property
    def look(self) -> int: ...

    def gradient(self, episodes: int) -> Floats: ...


@dataclass
class Context:
    """What a rule knows besides the rows."""

    agents: Ints
    """The sender of each row, or -1 for a bucket of several."""
    round: int
    tolerate: int
    """How many liars to prepare for. Never more than the rule allows for the rows present."""
    seed: int = 0
    episodes: int = 1
    """How many episodes each agent was asked to play."""
    figures: dict[str, float] = field(default_factory=dict)
    root: Root | None = None

    def among(self, agents: Ints, tolerate: int) -> Context:
        """For other rows."""
        return Context(agents, self.round, tolerate, self.seed, self.episodes, self.figures, self.root)

    @property
    def policy(self) -> Any:
        """As the agents have it, scaling included."""
        return self._root().policy

    def gradient(self, episodes: int = 4) -> Floats:
        """The row that the server would send as an honest agent with so many episodes. They are played once a look."""
        return self._root().gradient(episodes)

    def _root(self) -> Root:
        if self.root is None:
            raise InputError("aggregator: the rule needs the policy or an environment, and there is none here")
        return self.root

    @cached_property
    def rng(self) -> np.random.Generator:
        look = self.root.look if self.root else 0
        return generator(self.seed, f"aggregator {look}" if look else "aggregator", self.round)

    def log(self, name: str, value: float) -> None:
        """Write to a column of metrics.csv."""
        self.figures.update(logged(name, value))


class Aggregate(NamedTuple):
    vector: Floats
    weights: Floats | None
    """Each row's share in the vector, if the rule can tell. Clipping leaves their sum below 1."""
    state: State
    converged: bool = True


class Rule(Checked):
    """A function of an (n, d) matrix of finite rows, which changes no argument. Its fields are its parameters."""

    def most_liars(self, rows: int) -> int:
        """How many of so many rows may be bad. Negative if the rule cannot run on so few."""
        return (rows - 1) // 2

    def ignores_axes(self) -> bool:
        """Whether it reads only the rows' lengths and angles, and its vector is exactly the rows' weighted sum."""
        return False

    def check_size(self, rows: int, tolerate: int) -> None:
        """Raise NotApplicable if a call on up to `rows` rows would take too much time or memory."""

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        """`state` is empty at first, and then what the last call returned."""
        raise NotImplementedError


def limit_rows(owner: str, rows: int, most: int) -> None:
    """The `check_size` of a rule or a step whose cost grows with the number of pairs."""
    if rows > most:
        raise NotApplicable(f"{owner} compares every pair of reports, and takes at most {most:,}, not {rows:,}")


class UserRule(Rule):
    """A user's `function(rows) -> vector`, or `function(rows, context, state) -> (vector, weights, state)`."""

    function: Callable[..., Any]

    @cached_property
    def _takes_context(self) -> bool:
        return is_long_form(f"aggregator {label(self.function)}", self.function, "rows", "rows, context, state")

    def most_liars(self, rows: int) -> int:
        return rows - 1 if declared(self.function, "withstands_majority") else super().most_liars(rows)

    def __call__(self, rows: Floats, context: Context, state: State) -> Aggregate:
        owner = f"aggregator {label(self.function)}"
        if not self._takes_context:
            return Aggregate(checked_reals(owner, self.function(rows.copy()), rows.shape[1:]), None, state)
        result = self.function(rows.copy(), context, copy_state(owner, state))
        if not isinstance(result, tuple) or len(result) != 3:
            raise InputError(f"{owner}: must return (vector, weights, state)")
        weights = None if result[1] is None else checked_reals(f"{owner}'s weights", result[1], (len(rows),))
        return Aggregate(checked_reals(owner, result[0], rows.shape[1:]), weights, copy_state(owner, result[2]))
