"""From a gradient to a step: the optimisers, the step-size schedules, and a trust region."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import Floats, Singles, State, join_states, state_of
from medianrl.core.errors import InputError
from medianrl.engine.compiling import kernel, one_thread
from medianrl.models.likelihood import divergence
from medianrl.models.model import Model
from medianrl.options.plugins import build_named, checked_reals, copy_state, is_long_form, label, with_state
from medianrl.options.schema import OPTIMIZER_NAMES

_KEPT, _DAMPING = 0.99, 0.01
_WIDEST, _WIDEST_TURNED = 1024, 384
_EARLY_STEPS, _STEPS_PER_TURN, _SOAP_DAMPING = 10, 20, 1e-4
_AT_ONCE = 2**20
_PROBES, _MOST_TRIES = 256, 30


class Optimizer(NamedTuple):
    start: Callable[[int], State]
    """The state for that many parameters."""
    direction: Callable[[Floats, State], tuple[Floats, State]]
    """From a gradient, the move for a step size of 1, and the next state."""
    whiten: Callable[[State, Singles], Singles] | None = None
    """If it turns gradients: the moves that some rows would cause, but for momentum and a common factor."""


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
    "normalized": Optimizer(lambda size: {}, lambda gradient, state: (gradient / (math.hypot(*gradient) or 1), state)),
}


def _users(function: Callable[..., Any]) -> Optimizer:
    """`function(gradient) -> move`, or `function(gradient, state) -> (move, state)`."""
    owner = f"optimizer {label(function)}"
    takes_state = is_long_form(owner, function, "gradient", "gradient, state")

    def direction(gradient: Floats, state: State) -> tuple[Floats, State]:
        own = state_of(state, "optimizer")
        if takes_state:
            move, own = with_state(owner, function(gradient.copy(), copy_state(owner, own)), "move")
        else:
            move = function(gradient.copy())
        return checked_reals(owner, move, gradient.shape), join_states({"optimizer": own})

    return Optimizer(lambda size: {}, direction)


def choose_optimizer(name: Any, *models: Model) -> Optimizer:
    """For the parameters of the `models`, laid end to end."""
    if name not in OPTIMIZER_NAMES:
        return _users(build_named("optimizer", name, {}))
    if name in OPTIMIZERS:
        return OPTIMIZERS[name]
    blocks = tuple(block for model in models for block in model.blocks)
    if name == "shampoo" and max(max(rows - 1, columns) for rows, columns in blocks) > _WIDEST:
        raise InputError(f"optimizer: shampoo takes layers of up to {_WIDEST:,} units, inputs and outputs")
    optimizer = Shampoo(blocks) if name == "shampoo" else Soap(blocks)
    return Optimizer(optimizer.start, optimizer.direction, optimizer.whiten)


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

    def start(self, size: int) -> State:
        state = {"steps": np.zeros(())}
        for index, (rows, columns) in enumerate(self.blocks):
            state |= {f"left{index}": np.zeros((rows, rows)), f"right{index}": np.zeros((columns, columns))}
        return state

    @one_thread()
    def direction(self, gradient: Floats, state: State) -> tuple[Floats, State]:
        """The move has a root mean square of 1, or is zero. It is NaN if the gradient's squares overflow."""
        steps, move = int(state["steps"]) + 1, np.zeros(len(gradient))
        share, following = max(1 / steps, 1 - _KEPT), {"steps": np.array(float(steps))}
        for index, (own, shape) in enumerate(_places(self.blocks)):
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

    @one_thread()
    def whiten(self, state: State, rows: Singles) -> Singles:
        whitened, whole = np.zeros_like(rows), sum(state[f"left{index}"].trace() for index in range(len(self.blocks)))
        for index, (own, shape) in enumerate(_places(self.blocks)):
            left, right = state[f"left{index}"], state[f"right{index}"]
            if (square := left.trace()) > 1e-200:
                before, after = (
                    _inverse_root(side / square, _DAMPING + 1 / int(state["steps"])) for side in (left, right)
                )
                size = math.sqrt(max(square / whole, 1e-6) / math.prod(shape))
                whitened[:, own] = (before @ rows[:, own].reshape(-1, *shape) @ after).reshape(len(rows), -1) / size
        return whitened


def _places(blocks: tuple[tuple[int, int], ...]) -> Iterator[tuple[slice, tuple[int, int]]]:
    first = 0
    for shape in blocks:
        yield slice(first, first := first + math.prod(shape)), shape


def _inverse_root(moments: Floats, damping: float) -> Floats:
    """Of a matrix of trace 1, scaled to a mean eigenvalue of 1."""
    values, vectors = np.linalg.eigh(moments)
    return np.asarray(vectors / np.sqrt(len(values) * values + damping) @ vectors.T)


@dataclass(frozen=True)
class Soap:
    """SOAP (Vyas et al., 2025): Adam along the eigenvectors of Shampoo's moments.

    A side that is too wide to decompose keeps its own axes, so any layer will do.
    """

    blocks: tuple[tuple[int, int], ...]

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        """Per block: the mean and the mean square along the axes, and then each side's moments and axes."""
        sides = [[(width * (1 < width <= _WIDEST_TURNED),) * 2 for width in block] for block in self.blocks]
        return [
            shape
            for block, (left, right) in zip(self.blocks, sides, strict=True)
            for shape in (block, block, left, left, right, right)
        ]

    def _matrices(self, numbers: Singles) -> list[Singles]:
        end = 0
        return [numbers[end : (end := end + rows * columns)].reshape(rows, columns) for rows, columns in self._shapes]

    def start(self, size: int) -> State:
        return {"steps": np.zeros(()), "matrices": np.zeros(sum(map(math.prod, self._shapes)), np.float32)}

    @one_thread()
    def direction(self, gradient: Floats, state: State) -> tuple[Floats, State]:
        """The move is NaN if the gradient's squares overflow."""
        steps, move = int(state["steps"]) + 1, np.zeros(len(gradient))
        if not gradient @ gradient < 1e30:
            return move + math.nan, state
        matrices, singles = self._matrices(numbers := state["matrices"].copy()), gradient.astype(np.float32)
        for index, (own, shape) in enumerate(_places(self.blocks)):
            move[own] = _soap(singles[own].reshape(shape), steps, *matrices[6 * index : 6 * index + 6]).ravel()
        return move, {"steps": np.array(float(steps)), "matrices": numbers}

    @one_thread()
    def whiten(self, state: State, rows: Singles) -> Singles:
        """In place."""
        matrices = self._matrices(state["matrices"])
        for index, (own, shape) in enumerate(_places(self.blocks)):
            _, square, _, left_axes, _, right_axes = matrices[6 * index : 6 * index + 6]
            scale = np.sqrt(square + (_SOAP_DAMPING * square.mean() + 1e-16))
            for part in np.array_split(rows, min(-(-rows.size // _AT_ONCE), len(rows))):
                turned = _turned(part[:, own].reshape(-1, *shape), left_axes.T, right_axes)
                turned /= scale
                part[:, own] = _turned(turned, left_axes, right_axes.T).reshape(len(part), -1)
        return rows


def _turned(matrix: Singles, before: Singles, after: Singles) -> Singles:
    """A new array. An empty factor is left out."""
    matrix = before @ matrix if before.size else matrix
    return matrix @ after if after.size else matrix.copy()


def _soap(gradient: Singles, steps: int, mean: Singles, square: Singles, *sides: Singles) -> Singles:
    """The move for one matrix. It updates its other arguments in place."""
    left, left_axes, right, right_axes = sides
    _follow_axes(gradient, steps, mean, square, left, left_axes)
    _follow_axes(gradient.T, steps, mean.T, square.T, right, right_axes)
    turned = _turned(gradient, left_axes.T, right_axes)
    _adam_in_place(turned.ravel(), mean.ravel(), square.ravel(), steps)
    return _turned(turned, left_axes, right_axes.T)


def _follow_axes(
    gradient: Singles, steps: int, mean: Singles, square: Singles, moments: Singles, axes: Singles
) -> None:
    """For the side of the rows. Now and then the axes are found anew, and Adam's state turns with them."""
    if not moments.size:
        return
    moments *= _KEPT
    moments += gradient @ gradient.T
    if steps < _EARLY_STEPS or steps % _STEPS_PER_TURN == 0:
        found = np.linalg.eigh(moments.astype(np.float64)).eigenvectors.astype(np.float32)
        turn, axes[:] = found.T @ axes, found
        mean[:], square[:] = turn @ mean, np.square(turn) @ square


@kernel
def _adam_in_place(gradient: Singles, mean: Singles, square: Singles, steps: int) -> None:
    """Turn the gradient into the move. Directions that hardly ever get one are damped."""
    total = 0.0
    for k in range(len(gradient)):
        # The floors keep clear of denormal numbers, which are slow.
        mean[k] = 0.9 * mean[k] + 0.1 * gradient[k] if abs(mean[k]) + abs(gradient[k]) > 1e-20 else 0.0
        square[k] = max(_KEPT * square[k] + (1 - _KEPT) * gradient[k] * gradient[k], 1e-30)
        total += square[k]
    damping, factor = np.float32(_SOAP_DAMPING * total / len(gradient)), math.sqrt(1 - _KEPT**steps) / (1 - 0.9**steps)
    for k in range(len(gradient)):
        gradient[k] = np.float32(factor) * mean[k] / np.sqrt(square[k] + damping)


def draw_probes(model: Model, moments: Floats, rng: np.random.Generator) -> Floats:
    """Made-up observations with the reported moments, since the server sees none."""
    return model.observations.made_up(_PROBES, rng, moments[0], np.sqrt(moments[1]))


def share_within(model: Model, params: Floats, step: Floats, scaling: Floats, probes: Floats, max_kl: float) -> float:
    """How much of `step` keeps the mean Kullback-Leibler divergence of the actions within `max_kl`."""
    before, share = model.outputs(params, scaling, probes), 1.0
    for _ in range(_MOST_TRIES):
        change = divergence(model.actions, before, model.outputs(params + share * step, scaling, probes))
        if change <= max_kl:
            return share
        # For small steps it grows with the square. For large ones that would shrink the step far too much.
        share *= max(0.97 * math.sqrt(max_kl / change), 0.1) if change < math.inf else 0.1
    return 0.0
