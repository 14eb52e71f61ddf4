"""What every model offers, the experience that it learns from, and a policy: a model with its parameters."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Ints, Singles, State
from medianrl.core.errors import InputError
from medianrl.core.files import write_new
from medianrl.core.spaces import ActionSpace, Box, Layout
from medianrl.core.tensor_file import encode_tensors

# How to act. RANDOM ignores the policy, but scores the action as if the policy had chosen it.
SAMPLED, GREEDY, RANDOM = range(3)
SCALING_TENSORS = ("observation.shift", "observation.deviation")
_ROWS_AT_ONCE = 1024


class Actor(Protocol):
    """Chooses the actions of some episodes that are played side by side."""

    actions: Singles
    """A row per episode, overwritten by each `act`."""
    drawn: Singles
    """The same, but a Gaussian's as they were drawn: in the network's units, and not clipped."""
    memory: Singles
    """A row per episode, which each `act` reads and overwrites. It is all zeros at an episode's start."""

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        """Act on a row of observations per episode, with the noise of that `counter`. False if one is not finite.

        `masks[episode, choice]` says what is allowed. An attacker's actor may overwrite `rows`, so record them after.
        """


class Trace(Protocol):
    """A policy's forward pass over a batch, kept so that it can be differentiated."""

    def gradients(self, weights: Floats) -> Floats:
        """Per group, the gradient of the actions' log-probabilities, summed with `weights[step, episode]`."""

    def inputs(self) -> Singles:
        """The observations after scaling and encoding, as [step, episode, input]."""


class History(NamedTuple):
    """What came before each of some observations, for a model with memory."""

    follows: Flags
    """[agent, observation]: whether it is the next step after the one before it in the list."""
    memory: Singles | None = None
    """[agent, observation, number]: the memory before that step. Without it, the others start an episode."""


class Forward(NamedTuple):
    """A model's outputs for some observations of each agent, and the way back from them."""

    outputs: Floats
    """[agent, observation, output]: the logits, or the means and then the log deviations."""
    pull_back: Callable[[Floats], Floats]
    """From the derivatives of a sum by the outputs, to each agent's gradient. It can be called once."""


class Batch(NamedTuple):
    """Whole episodes of one or more groups. Past an episode's length, its entries mean nothing."""

    groups: Ints
    """Rows of (agent, first episode, count), in the order of the episodes."""
    lengths: Ints
    returns: Floats
    rewards: NDArray[Any] | None = None
    """[step, episode]"""
    observations: Floats | None = None
    """[step, episode, number], with the one after each episode's last step."""
    drawn: Singles | None = None
    """[step, episode, component], as an actor has them."""
    terminated: NDArray[np.bool_] | None = None
    """Per episode: whether it ended by itself, as opposed to being truncated."""
    keys: NDArray[np.uint32] | None = None
    """[2, episode]: what each episode's noise was drawn from."""
    masks: Flags | None = None
    """[step, episode, choice], if anything was forbidden."""
    tape: Any = None
    """The compiled rollout's `Trace`. It takes the place of the five fields above."""
    failure: str | None = None
    """What went wrong, in a batch of one group. Only `lengths` is meaningful then."""


class Model(ABC):
    """A map from observations to a distribution of actions, with its parameters in one flat vector."""

    observations: Layout
    actions: ActionSpace
    scaled: bool
    """Whether real observations are shifted and scaled."""
    clip: float | None
    """The bound on real observations, after any scaling."""
    masked: bool | None
    """Whether it acts only with a mask. If None, it obeys any that an environment gives. If False, it ignores those."""
    action_units: tuple[Sequence[float], Sequence[float]] | None
    """A Gaussian's centres and units: the environment gets `centre + unit * draw`, clipped. By default the box's."""
    hidden: tuple[int, ...]
    """The widths of its hidden layers."""
    memory_size: int = 0
    """How many numbers it carries from step to step."""

    def __post_init__(self) -> None:
        if isinstance(self.actions, Box):
            centres, units = np.broadcast_to(self.action_units or self.actions.units(), (2, self.actions.size))
            object.__setattr__(self, "action_units", (tuple(centres.tolist()), tuple(units.tolist())))

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors, in the order of the flat vector."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The `architecture` of its files."""

    @abstractmethod
    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> Actor:
        """For as many episodes as `keys[2, episode]` has columns."""

    # A model that is only evaluated needs none of the next three.

    def initial_params(self, rng: np.random.Generator) -> Floats:
        raise NotImplementedError

    def trace(self, policy: Policy, batch: Batch, mode: int) -> Trace:
        """The forward pass over a batch that `policy` played."""
        raise NotImplementedError

    def forward(self, policy: Policy, rows: Floats, history: History | None = None) -> Forward:
        """The forward pass over observations `rows[agent, observation]`. By default each starts an episode."""
        raise NotImplementedError

    def outputs(self, params: Floats, scaling: Floats, rows: Floats) -> Floats:
        """For each row of observations: the logits, or the means and then the log deviations."""
        return np.asarray(self.forward(Policy(self, params, scaling), rows[None]).outputs[0])

    @property
    def blocks(self) -> tuple[tuple[int, int], ...]:
        """The flat vector as matrices, for an optimiser that turns them."""
        shapes = self.shapes.values()
        return tuple((shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape)) for shape in shapes)

    @cached_property
    def output_bias(self) -> range:
        """Where the last layer's bias lies. If it has none, these are the network's last weights."""
        width, ends = self.actions.width, np.cumsum([math.prod(shape) for shape in self.shapes.values()]).tolist()
        named = zip(self.shapes.items(), ends, strict=True)
        found = [end for (name, shape), end in named if name.endswith("bias") and shape == (width,)]
        end = found[-1] if found else max(self.size - width * isinstance(self.actions, Box), width)
        return range(end - width, end)

    @property
    def bytes_per_step(self) -> int:
        """A bound on what `trace` or `forward` holds for one step, found without allocating anything."""
        return 64 * self.actions.width + 4 * self.memory_size

    @property
    def mask_size(self) -> int:
        """The length of the masks that samplers are to keep for it."""
        return 0 if self.masked is False or isinstance(self.actions, Box) else self.actions.width

    @property
    def constants(self) -> State:
        """Tensors that are stored with the parameters, but never learnt."""
        return {}

    def fitted_scaling(self, scaling: Floats) -> Floats:
        """The scaling that it takes, from each number's own mean and deviation."""
        return scaling

    def pack(self, params: Floats, scaling: Floats) -> Any:
        """Whatever form of the parameters the model computes with. A policy keeps it."""
        return params

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def tensors(self, params: Floats) -> dict[str, Floats]:
        """Views of `params`, by name."""
        pieces = np.split(params, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)}

    def no_scaling(self) -> Floats:
        """A scaling is `[shift, deviation]`, with a column for each number of an observation."""
        return np.repeat([[0.0], [1.0]], self.observations.size, axis=1)

    def awaits_scaling(self, scaling: Floats) -> bool:
        """Whether the inputs are still raw and unclipped, as at a warm start. A gradient's size is then arbitrary."""
        return self.scaled and self.clip is None and np.array_equal(scaling, self.no_scaling())


class Policy:
    """A model with its parameters and its observation scaling."""

    def __init__(self, model: Model, params: Floats, scaling: Floats | None = None) -> None:
        self.model = model
        self.params = np.array(params, np.float64)
        self.scaling = model.no_scaling() if scaling is None else np.array(scaling, np.float64)
        self.params.flags.writeable = self.scaling.flags.writeable = False  # the packed copy would not follow a change
        self._memory: Singles | None = None

    @cached_property
    def rng(self) -> np.random.Generator:
        """Draws the sampled actions. Replace it to repeat them."""
        return np.random.default_rng()

    @cached_property
    def packed(self) -> Any:
        return self.model.pack(self.params, self.scaling)

    def reset(self, which: Any = None) -> None:
        """Call it at an episode's start. For a batch, `which` picks those that start, by booleans or by index."""
        if which is None:
            self._memory = None
        elif self._memory is not None:
            which, count = np.asarray(which), len(self._memory)
            if which.dtype != bool and which.shape == (count,) and count > 1 and np.isin(which, (0, 1)).all():
                raise InputError("reset: 0 and 1 could be flags or indices; give booleans")
            with fitting("reset"):
                self._memory[which if which.size else []] = 0

    def act(self, observation: Any, greedy: bool = False, mask: Any = None) -> Any:
        """An action that the environment accepts, or an array of them for a batch of observations.

        A greedy action is the likeliest choice, or the clipped mean. `mask` is the environment's `info["action_mask"]`.
        """
        rows, space = self._rows(observation), self.model.actions
        batch, masks = rows.reshape(-1, rows.shape[-1]), self.read_mask(mask, rows.shape[:-1])
        memory = np.zeros((len(batch), self.model.memory_size), np.float32) if self._memory is None else self._memory
        if len(memory) != len(batch):
            raise InputError(
                f"observation: the policy remembers a batch of {len(memory)}, not of {len(batch)}; call reset first"
            )
        chosen = np.empty((len(batch), space.size), np.float32)
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            part = slice(first, min(first + _ROWS_AT_ONCE, len(batch)))
            keys = self.rng.bit_generator.random_raw(part.stop - first).view(np.uint32).reshape(2, -1)
            actor = self.model.actor(self, keys, GREEDY if greedy else SAMPLED)
            actor.memory[:] = memory[part]
            actor.act(batch[part], 0, None if masks is None else masks[part])
            chosen[part], memory[part] = actor.actions, actor.memory
        self._memory = memory if self.model.memory_size else None
        actions = space.to_env(chosen)
        return actions if rows.ndim > 1 else space.one_by_one(actions)[0]

    def _rows(self, observation: Any) -> Floats:
        layout = self.model.observations
        with fitting("observation"):
            first = layout.parts[0]
            shape = np.shape(first.within(observation))
            batch = shape[:1] if len(shape) > len(first.shape) else ()
            rows = np.ascontiguousarray(layout.flatten(observation, batch))
        if fault := layout.fault(rows):
            raise InputError(f"observation: {fault}")
        return rows

    def read_mask(self, mask: Any, batch: tuple[int, ...] = ()) -> Flags | None:
        if mask is None:
            if self.model.masked:
                raise InputError('mask: the policy was trained with action masks; give mask=info["action_mask"]')
            return None
        if isinstance(space := self.model.actions, Box):
            raise InputError("mask: is for discrete actions")
        with fitting("mask"):
            return np.ascontiguousarray(space.read_mask(mask, batch)).reshape(-1, space.width)

    def encode(self, round: int | None = None) -> bytes:
        """The content of policy.safetensors."""
        tensors = self.model.tensors(self.params) | self.model.constants
        if self.model.scaled:
            tensors.update(zip(SCALING_TENSORS, self.scaling, strict=True))
        return encode_tensors(tensors, {"architecture": self.model.describe(), "round": round})

    def save(self, file: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write a safetensors file, for `load_policy` or `init`."""
        return write_new("file", file, self.encode(), overwrite)

    def export_onnx(self, file: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the greedy policy, with its scaling and clipping."""
        from medianrl.models.onnx_file import encode_onnx

        return write_new("onnx", file, encode_onnx(self), overwrite)


@contextmanager
def fitting(option: str) -> Iterator[None]:
    """Turn the complaints of a space about the user's values into an InputError."""
    try:
        yield
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"{option}: does not fit the policy's space ({type(error).__name__}: {error})") from None
