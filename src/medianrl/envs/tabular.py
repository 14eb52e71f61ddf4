"""A tabular MDP as a compiled environment, and the built-in MDPs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, Singles
from medianrl.core.errors import InputError
from medianrl.core.spaces import Discrete
from medianrl.engine.compiling import inlined
from medianrl.engine.lanes import Lanes
from medianrl.engine.memory import lookup
from medianrl.engine.noise import Noise, uniform
from medianrl.envs.compiled import CompiledEnv, CompiledTask, Rows
from medianrl.envs.drawing import draw_states
from medianrl.envs.mdp import TabularMDP


class Tables(NamedTuple):
    """An MDP as flat arrays. The probabilities are cumulative within each row."""

    start: Singles
    transitions: Singles
    rewards: Singles
    actions: int


@inlined
def _sample(cumulative: Singles, row: Lanes, states: int, draw: Lanes) -> Lanes:
    """Sample a state by inverting one row's cumulative distribution at a uniform `draw`, by bisection."""
    passed, span = 0.0 * draw, states
    while span > 1:
        half = span // 2
        passed = passed + half * (lookup(cumulative, row * states + passed + (half - 1)) <= draw)
        span -= half
    return passed


def reset(tables: Tables, noise: Noise) -> Rows:
    return (_sample(tables.start, 0, len(tables.start), uniform(noise, 0)),)


def step(state: Rows, action: Rows, tables: Tables, noise: Noise) -> tuple[Rows, Lanes, Lanes]:
    row = state[0] * tables.actions + action[0]
    return (_sample(tables.transitions, row, len(tables.start), uniform(noise, 0)),), lookup(tables.rewards, row), 0.0


@dataclass(frozen=True, eq=False)
class TabularTask(CompiledTask):
    mdp: TabularMDP
    """With the run's discount and horizon."""

    @cached_property
    def optimal_return(self) -> float:
        return self.mdp.optimal_return()

    @property
    def returns(self) -> tuple[float, float]:
        return self.horizon * float(self.mdp.rewards.min()), self.horizon * float(self.mdp.rewards.max())


def tabular_task(
    mdp: TabularMDP, arguments: Sequence[Mapping[str, Any]], gamma: float | None, horizon: int | None
) -> TabularTask:
    if any(arguments):
        raise InputError("env_args: a tabular MDP takes no arguments")
    mdp = TabularMDP(
        mdp.start, mdp.transitions, mdp.rewards, mdp.gamma if gamma is None else gamma, horizon or mdp.horizon
    )
    states, actions = mdp.rewards.shape
    tables = Tables(
        _cumulative(mdp.start), _cumulative(mdp.transitions), mdp.rewards.astype(np.float32).ravel(), actions
    )
    rewards = float(mdp.rewards.min()), float(mdp.rewards.max())
    env = CompiledEnv(reset, step, Discrete(actions), mdp.horizon, tables, states=states, draw=draw_states)
    return TabularTask(env.observations, env.actions, mdp.horizon, rewards, (tables,), env, mdp)


def _cumulative(probabilities: Floats) -> Singles:
    sums = probabilities.cumsum(axis=-1)
    return np.asarray(sums / sums[..., -1:], np.float32).ravel()


def _two_state() -> TabularMDP:
    """The next state is the action, nine times in ten. Staying in state 1 pays ten times more than in state 0."""
    return TabularMDP([0.5, 0.5], [[[0.9, 0.1], [0.1, 0.9]]] * 2, [[0.1, 0.0], [0.0, 1.0]], gamma=0.9, horizon=3)


def _chain() -> TabularMDP:
    """Five states in a row. Action 0 pays 0.05 and goes back to the first; action 1 goes on, and pays 1 in the last."""
    back, onward = np.eye(5)[[0] * 5], np.eye(5)[[1, 2, 3, 4, 4]]
    transitions = np.stack([back, 0.9 * onward + 0.1 * back], axis=1)
    return TabularMDP(back[0], transitions, [[0.05, 0.0]] * 4 + [[0.05, 1.0]], gamma=0.95, horizon=20)


def _bandit() -> TabularMDP:
    return TabularMDP([1], [[[1]] * 3], [[0.2, 0.5, 1]], gamma=1, horizon=1)


MDPS: dict[str, Callable[[], TabularMDP]] = {"two-state": _two_state, "chain": _chain, "bandit": _bandit}
