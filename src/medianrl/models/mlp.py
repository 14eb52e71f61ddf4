"""The built-in model: a multilayer perceptron with tanh or ReLU layers, under a softmax or a Gaussian."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from medianrl.core.arrays import Flags, Floats, Ints
from medianrl.core.spaces import ActionSpace, Box, Layout
from medianrl.engine.lanes import WIDTH
from medianrl.engine.memory import round_up
from medianrl.engine.noise import advanced
from medianrl.models.distributions import Chooser, heads_of
from medianrl.models.model import GREEDY, Batch, Forward, History, Model, Policy
from medianrl.models.passes import CATEGORY, UNITS, Network
from medianrl.models.tape import Tape, find_places
from medianrl.options.schema import Activation


@dataclass(frozen=True)
class MLP(Model):
    observations: Layout
    hidden: tuple[int, ...]
    actions: ActionSpace
    biased: bool = True
    """False for a table of logits."""
    scaled: bool = False
    clip: float | None = None
    action_units: tuple[Sequence[float], Sequence[float]] | None = None
    activations: tuple[Activation, ...] = ()
    """One for each hidden layer. By default all are tanh."""
    masked: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "activations", self.activations or ("tanh",) * len(self.hidden))
        if len(self.activations) != len(self.hidden):
            raise ValueError("it needs one activation for each hidden layer")

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {"members": 1}

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """From the inputs to the logits of the softmaxes, or the means of a Gaussian."""
        return (self.observations.width, *self.hidden, self.actions.width)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """A layer computes `x @ weight + bias`."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(pairwise(self.widths)):
            shapes[f"layer{layer}.weight"] = (inputs, outputs)
            if self.biased:
                shapes[f"layer{layer}.bias"] = (outputs,)
        if isinstance(self.actions, Box):
            shapes["log_std"] = (self.actions.size,)
        return shapes

    @property
    def blocks(self) -> tuple[tuple[int, int], ...]:
        """A layer's weights over its bias are one matrix."""
        layers = [(inputs + self.biased, outputs) for inputs, outputs in pairwise(self.widths)]
        return (*layers, *[(1, self.actions.size)] * isinstance(self.actions, Box))

    @cached_property
    def output_bias(self) -> range:
        """Where the last layer's bias lies; for a table, the first state's logits."""
        outputs = self.widths[-1]
        end = self.size - outputs * isinstance(self.actions, Box) if self.biased else outputs
        return range(end - outputs, end)

    @property
    def bytes_per_step(self) -> int:
        return 4 * (self.observations.size + sum(width + 2 * UNITS for width in self.widths))

    def initial_params(self, rng: np.random.Generator) -> Floats:
        """Random hidden layers under a zero last layer: the first policy is uniform, or standard normal."""
        params = np.zeros(self.size)
        tensors = self.tensors(params)
        for layer, activation in enumerate(self.activations):
            weight, gain = tensors[f"layer{layer}.weight"], 2 if activation == "relu" else 1
            active = len(weight) if layer else self.observations.size  # a category sets just one of its inputs
            weight[:] = rng.normal(0, (active / gain) ** -0.5, weight.shape)
        return params

    @cached_property
    def packing(self) -> Packing:
        return Packing(self)

    def pack(self, params: Floats, scaling: Floats) -> Network:
        return self.packing.network(params, scaling)

    def actor(self, policy: Policy, keys: NDArray[np.uint32], mode: int) -> _Actor:
        return _Actor(policy.packed, keys, mode)

    def trace(self, policy: Policy, batch: Batch, mode: int) -> Tape:
        """Act once more on the recorded observations with the same noise, which takes the same actions again.

        That writes the tape of a compiled rollout, and costs far less than a step of any Python environment.
        """
        assert batch.observations is not None
        assert batch.keys is not None
        live, columns, width = find_places(batch.lengths)
        rows, keys = np.zeros((width, self.observations.size)), np.zeros((2, width), np.uint32)
        times, episodes = live.nonzero()
        rows[columns[live]] = batch.observations[times, episodes]
        keys[:, columns[live]] = advanced(batch.keys[:, episodes], 2 * times)
        actor, masks = self.actor(policy, keys, mode), None
        if batch.masks is not None:
            masks = np.ones((width, self.actions.width), bool)
            masks[columns[live]] = batch.masks[times, episodes]
        actor.act(rows, 0, masks)
        return Tape(policy.packed, self.packing.positions, actor.tape, batch.groups, batch.lengths, masks=masks)

    def forward(self, policy: Policy, rows: Floats, history: History | None = None) -> Forward:
        (agents, count, size), network = rows.shape, policy.packed
        steps, (_, outputs, _, first) = agents * count, network.layers[-1, :4]
        actor = _Actor(network, np.zeros((2, steps), np.uint32), GREEDY)
        actor.act(np.ascontiguousarray(rows).reshape(steps, size))
        tiles = actor.tape[: round_up(steps, WIDTH) * network.rows].reshape(-1, network.rows, WIDTH)
        by_step = tiles[:, first : first + outputs].transpose(0, 2, 1)

        def pull_back(derivatives: Floats) -> Floats:
            padded = np.zeros(by_step.shape, np.float32)
            padded.reshape(-1, outputs)[:steps] = derivatives.reshape(steps, outputs)
            by_step[:] = padded
            # To the tape, each observation is an episode of one step.
            groups = np.full((agents, 3), count)
            tape = Tape(network, self.packing.positions, actor.tape, groups, np.ones(steps, np.int64))
            return tape.gradients(np.ones((1, steps)))

        values = by_step.astype(np.float64, order="C").reshape(-1, outputs)[:steps]
        return Forward(values.reshape(agents, count, outputs), pull_back)

    def undo_rescaling(self, params: Floats, old: Floats, new: Floats) -> Floats:
        """The parameters that act under the `new` scaling as `params` do under the `old`."""
        tensors, real = self.tensors(params := params.copy()), self.packing.real_inputs
        (old_shift, old_deviation), (shift, deviation) = (each[:, self.packing.real_places] for each in (old, new))
        raw = tensors["layer0.weight"][real] / old_deviation[:, None]
        tensors["layer0.weight"][real] = raw * deviation[:, None]
        tensors["layer0.bias"] += np.einsum("i,ij->j", shift - old_shift, raw)
        return params


class Packing:
    """Maps flat parameters to a `Network`'s weights. `positions` maps its gradients back."""

    def __init__(self, model: MLP) -> None:
        seen, actions, outputs = model.observations, model.actions, model.widths[-1]
        encodes = model.scaled or model.clip is not None or seen.reals < seen.size
        widths = (*model.widths[:-1], 2 * outputs if isinstance(actions, Box) else outputs)
        layers, positions, row, offset = [], [], seen.size if encodes else 0, 0
        for (inputs, units), used, activation in zip_longest(pairwise(widths), model.widths[1:], model.activations):
            height, stride = round_up(inputs, UNITS), round_up(units, UNITS)
            bias = offset + height * stride
            layers.append((inputs, units, row, row + height, offset, bias, activation == "relu"))
            positions.append((offset + stride * np.arange(inputs)[:, None] + np.arange(used)).ravel())
            if model.biased:
                positions.append(bias + np.arange(units))
            row, offset = row + height, bias + stride

        self.positions: Ints = np.concatenate(positions)
        self._size = offset
        self._rows = row + stride
        self._layers = np.array(layers, np.int64)
        places, categories = seen.inputs[: None if encodes else 0].T
        real = np.isnan(categories)
        limits = np.where(real, model.clip or np.inf, CATEGORY)
        self._unscaled = np.column_stack([places, categories, np.ones(len(places)), limits]).astype(np.float32)
        self.real_inputs, self.real_places = np.flatnonzero(real), places[real].astype(np.intp)
        self._is_real, self._heads = seen.is_real & encodes, heads_of(model)

    def network(self, params: Floats, scaling: Floats) -> Network:
        weights, encoding = np.zeros(self._size, np.float32), self._unscaled.copy()
        weights[self.positions] = params
        rows, places = self.real_inputs, self.real_places
        encoding[rows, 1], encoding[rows, 2] = scaling[0][places], 1 / scaling[1][places]
        return Network(weights, self._layers, self._rows, encoding, self._heads, scaling[0] * self._is_real)


class _Actor(Chooser):
    """Runs the compiled network from Python, and leaves its activations on `tape`."""

    def __init__(self, network: Network, keys: NDArray[Any], mode: int) -> None:
        super().__init__(network.heads, network.rows, keys, mode)
        self._network = network

    def act(self, rows: Floats, counter: int = 0, masks: Flags | None = None) -> bool:
        return self.with_network(self._network, rows, counter, masks)
