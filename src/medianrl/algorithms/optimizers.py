"""From a gradient to a step: the optimisers, the step-size schedules, and a trust region."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.core.spaces import ActionSpace, Box
from medianrl.engine.compiling import one_thread
from medianrl.models.mlp import MLP

_KEPT, _DAMPING = 0.99, 0.01
_WIDEST = 1024
_PROBES, _MOST_TRIES = 256, 30


class Optimizer(NamedTuple):
    start: Callable[[int], State]
    """The state for that many parameters."""
    direction: Callable[[Floats, State], tuple[Floats, State]]
    """From a gradient, the move for a step size of 1, and the next state."""


def _start_adam(size: int) -> State:
    return {"steps": np.zeros(()), "mean": np.zeros(size), "square": np.zeros(size)}


def _adam(momentum: float, gradient: Floats, state: State) -> tuple[Floats, State]:
    """Kingma and Ba (2015), with their constants."""
    steps = int(state["steps"]) + 1
    mean = momentum * state["mean"] + (1 - momentum) * gradient
    square = 0.999 * state["square"] + 0.001 * gradient**2
    move = mean / (1 - momentum**steps) / (np.sqrt(square / (1 - 0.999**steps)) + 1e-8)
    return move, {"steps": np.array(float(steps)), "mean": mean, "square": square}


OPTIMIZERS = {
    # Adam without momentum. On top of the agents' own, more would only delay the answer to a bad step.
    "rmsprop": Optimizer(_start_adam, partial(_adam, 0.0)),
    "adam": Optimizer(_start_adam, partial(_adam, 0.9)),
    "sgd": Optimizer(lambda size: {}, lambda gradient, state: (gradient, state)),
}


def choose_optimizer(name: str, model: MLP) -> Optimizer:
    if name == "shampoo":
        shampoo = Shampoo.of(model)
        return Optimizer(shampoo.start, shampoo.direction)
    return OPTIMIZERS[name]


# From the share of the rounds that are done, to the share of the step size to take.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Shampoo:
    """Shampoo (Gupta, Koren and Singer, 2018), with steps of a fixed length.

    A policy gradient's noise has the Fisher matrix as its covariance. So whitening each layer's gradient from both
    sides, by the aggregates' own second moments, goes half way to the natural gradient and asks nothing of the agents.
    """

    blocks: tuple[tuple[int, int], ...]
    """The matrices that the flat vector consists of: a layer's weights over its bias, and any log deviations."""

    @classmethod
    def of(cls, model: MLP) -> "Shampoo":
        if max(model.widths) > _WIDEST:
            raise InputError(f"optimizer: shampoo takes layers of up to {_WIDEST:,} units, inputs and outputs")
        blocks = [
            (shape[0] + model.biased, shape[1]) if len(shape) == 2 else (1, shape[0])
            for name, shape in model.shapes.items()
            if not name.endswith("bias")
        ]
        return cls(tuple(blocks))

    def start(self, size: int) -> State:
        state = {"steps": np.zeros(())}
        for index, (rows, columns) in enumerate(self.blocks):
            state |= {f"left{index}": np.zeros((rows, rows)), f"right{index}": np.zeros((columns, columns))}
        return state

    @one_thread()
    def direction(self, gradient: Floats, state: State) -> tuple[Floats, State]:
        """The move has a root mean square of 1, or is zero. It is NaN if the gradient's squares overflow."""
        steps, move, first = int(state["steps"]) + 1, np.zeros(len(gradient)), 0
        share, following = max(1 / steps, 1 - _KEPT), {"steps": np.array(float(steps))}
        for index, shape in enumerate(self.blocks):
            own = slice(first, first := first + math.prod(shape))
            block = gradient[own].reshape(shape)
            left = following[f"left{index}"] = (1 - share) * state[f"left{index}"] + share * block @ block.T
            right = following[f"right{index}"] = (1 - share) * state[f"right{index}"] + share * block.T @ block
            square = left.trace()
            if not square < math.inf:
                return move + math.nan, state
            if square > 1e-200:
                # Early moments rest on few rounds, so they are damped more.
                before, after = (_inverse_root(side / square, _DAMPING + 1 / steps) for side in (left, right))
                move[own] = (before @ block @ after).ravel() / math.sqrt(square / block.size)
        return move / (math.sqrt(np.square(move).mean()) or 1), following


def _inverse_root(moments: Floats, damping: float) -> Floats:
    """Of a matrix of trace 1, scaled to a mean eigenvalue of 1."""
    values, vectors = np.linalg.eigh(moments)
    return np.asarray(vectors / np.sqrt(len(values) * values + damping) @ vectors.T)


def draw_probes(model: MLP, moments: Floats, rng: np.random.Generator) -> Floats:
    """Made-up observations, since the server sees none: real numbers with the reported moments, and any category."""
    rows, place = rng.normal(moments[0], np.sqrt(moments[1]), (_PROBES, moments.shape[1])), 0
    for part in model.observations.parts:
        if part.counts:
            rows[:, place : place + part.size] = rng.integers(part.counts, size=(_PROBES, part.size)) + part.starts
        place += part.size
    return rows


def share_within(model: MLP, params: Floats, step: Floats, scaling: Floats, probes: Floats, max_kl: float) -> float:
    """How much of `step` keeps the mean Kullback-Leibler divergence of the actions within `max_kl`."""
    before, share = model.outputs(params, scaling, probes), 1.0
    for _ in range(_MOST_TRIES):
        divergence = _divergence(model.actions, before, model.outputs(params + share * step, scaling, probes))
        if divergence <= max_kl:
            return share
        # For small steps it grows with the square. For large ones that would shrink the step far too much.
        share *= max(0.97 * math.sqrt(max_kl / divergence), 0.1) if divergence < math.inf else 0.1
    return 0.0


def _divergence(actions: ActionSpace, before: Floats, after: Floats) -> float:
    if isinstance(actions, Box):
        (mean, log_std), (new_mean, new_log_std) = np.hsplit(before, 2), np.hsplit(after, 2)
        widening, shift = new_log_std - log_std, (new_mean - mean) / np.exp(new_log_std)
        return float((widening + (np.expm1(-2 * widening) + shift**2) / 2).sum() / len(before))
    total = 0.0
    for logits in np.split(np.array([before, after]), np.cumsum(actions.counts)[:-1], axis=2):
        old, new = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
        total += (np.exp(old) * (old - new)).sum()
    return float(total / len(before))
