"""The built-in `cnn` and `gru`, and the adapter that gives a user's module the same interface.

All take scaled observations as flat rows, and keep their memory as flat rows that are zero at an episode's start.
"""

import math
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from medianrl.core.errors import InputError
from medianrl.core.spaces import Layout, Part

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
# A picture is shrunk until no side is longer than this. One with long sides first takes a large stride.
_LAST_SIDE, _LONG_SIDE = 5, 48
# A reading usually changes by a small part of its deviation in a step.
_CHANGE_GAIN = 5.0


def _parts(layout: Layout) -> list[tuple[Part, slice]]:
    return list(zip(layout.parts, layout.places, strict=True))


class Network(nn.Module, ABC):
    memory_size = 0

    def plain_layers(self) -> tuple[tuple[int, ...], tuple[Any, ...]] | None:
        return None

    @abstractmethod
    def forward(self, rows: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step of each episode: the outputs, and the next memory."""

    @abstractmethod
    def unroll(self, rows: Tensor, memory: Tensor) -> Tensor:
        """The outputs for `rows[step, episode]`."""


class _Convolutions(nn.Module):
    """Its height and width are the two neighbouring axes whose shorter is longest. All other axes are channels."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        axis = max(
            range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), shape[axis] == shape[axis + 1])
        )
        sides, channels = shape[axis : axis + 2], math.prod(shape[:axis] + shape[axis + 2 :])
        self._shape, self.layers = (math.prod(shape[:axis]), *sides, math.prod(shape[axis + 2 :])), nn.Sequential()
        while not self.layers or max(sides) > _LAST_SIDE:
            if self.layers:  # an even side takes an even kernel, so that its last row is seen
                moves = [(4 - side % 2, 2) if side > _LAST_SIDE else (1, 1) for side in sides]
            else:
                moves = [(8 + side % 4, 4) if side >= _LONG_SIDE else (min(side, 3), 1) for side in sides]
            kernel, stride = zip(*moves, strict=True)
            self.layers.extend([nn.Conv2d(channels, channels := 32 if self.layers else 16, kernel, stride), nn.ReLU()])
            sides = tuple((side - size) // step + 1 for side, (size, step) in zip(sides, moves, strict=True))
        self.width = channels * math.prod(sides)

    def forward(self, rows: Tensor) -> Tensor:
        before, height, width, after = self._shape
        pictures = rows.reshape(-1, *self._shape).permute(0, 2, 3, 1, 4).reshape(-1, height, width, before * after)
        return self.layers(pictures.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)  # type: ignore[no-any-return]


class BuiltIn(Network):
    """Convolutions for any pictures, for `gru` a recurrent layer, and then dense layers. The last starts at zero."""

    def __init__(self, name: str, layout: Layout, outputs: int, hidden: tuple[int, ...], activation: str) -> None:
        super().__init__()
        if name == "cnn" and not layout.has_pictures:
            raise InputError(
                "policy: cnn needs a picture: an array of 3 or more axes, or of 2 that are at least 8 long"
            )
        if name == "gru" and not hidden:
            raise InputError("hidden: gru needs a width for its recurrent layer")
        self._layout, self.pictures = layout, nn.ModuleDict()
        width = 0
        for index, part in enumerate(layout.parts):
            if part.is_picture:
                self.pictures[str(index)] = convolutions = _Convolutions(part.shape)
            width += convolutions.width if part.is_picture else sum(part.counts) or part.size
        if name == "gru":
            self._readings = [at for part, at in _parts(layout) if not (part.is_picture or part.counts)]
            self._widths = [hidden[0], sum(at.stop - at.start for at in self._readings)]
            self.memory_size, self.gru = sum(self._widths), nn.GRU(width + self._widths[1], hidden[0])
            width, hidden = width + self.memory_size, hidden[1:]
        layers = [nn.Linear(*ends) for ends in pairwise((width, *hidden, outputs))]
        self.dense = nn.Sequential(*[each for layer in layers for each in (layer, ACTIVATIONS[activation]())][:-1])
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                is_rectified = activation == "relu" or isinstance(layer, nn.Conv2d)
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if is_rectified else "linear")
                nn.init.zeros_(layer.bias)
        nn.init.zeros_(layers[-1].weight)

    def _features(self, rows: Tensor) -> Tensor:
        pieces = []
        for index, (part, place) in enumerate(_parts(self._layout)):
            if part.is_picture:
                pieces.append(self.pictures[str(index)](rows[:, place]))
            elif not part.counts:
                pieces.append(rows[:, place])
            for entry, (count, start) in enumerate(zip(part.counts, part.starts, strict=True), place.start):
                pieces.append((rows[:, entry, None] == torch.arange(start, start + count, device=rows.device)).float())
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]

    def _changes(self, rows: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """For `rows[step, episode]`: how each reading has changed in each step, and the last readings.

        Rates are what a task most often hides, and a GRU is slow to find such small differences by itself.
        """
        readings = torch.cat([rows[..., :0], *(rows[..., at] for at in self._readings)], 2)
        first = torch.where(memory.abs().sum(1, keepdim=True) > 0, memory[:, self._widths[0] :], readings[0])
        return torch.tanh(_CHANGE_GAIN * (readings - torch.cat([first[None], readings[:-1]]))), readings[-1]

    def forward(self, rows: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        features = self._features(rows)
        if not self.memory_size:
            return self.dense(features), memory
        changes, readings = self._changes(rows[None], memory)
        features = torch.cat([features, changes[0]], 1)
        state = torch.gru_cell(features, memory[:, : self._widths[0]], *self.gru.parameters())
        return self.dense(torch.cat([features, state], 1)), torch.cat([state, readings], 1)

    def unroll(self, rows: Tensor, memory: Tensor) -> Tensor:
        features = self._features(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
        features = torch.cat([features, self._changes(rows, memory)[0]], 2)
        states, _ = self.gru(features, memory[None, :, : self._widths[0]].contiguous())
        return self.dense(torch.cat([features, states], 2))  # type: ignore[no-any-return]


def observation_space(layout: Layout) -> spaces.Space[Any]:
    """As a module sees it: real numbers are float32 and scaled, so they have no bounds."""

    def space(part: Part) -> spaces.Space[Any]:
        if not part.counts:
            return spaces.Box(-np.inf, np.inf, part.shape, np.float32)
        if not part.shape:
            return spaces.Discrete(part.counts[0], start=part.starts[0])
        return spaces.MultiDiscrete(np.reshape(part.counts, part.shape), start=np.reshape(part.starts, part.shape))

    return layout.nest(list(map(space, layout.parts)), lambda items: spaces.Dict(list(items)), spaces.Tuple)  # type: ignore[no-any-return]


class Adapter(Network):
    """A user's module. Its state is a tensor or a tuple of them, with the batch on any one axis.

    The memory is the state less the initial state.
    """

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module: Any = module
        self._layout, self._axes, self._shapes = layout, list[int](), list[tuple[int, ...]]()
        if not hasattr(module, "initial_state"):
            return
        states = [cast(Any, module).initial_state(batch) for batch in (2, 3)]
        self._is_single = isinstance(states[0], Tensor)
        for two, three in zip(*map(self._tensors, states), strict=True):
            axes = [axis for axis, size in enumerate(two.shape) if (size, three.shape[axis]) == (2, 3)]
            if len(axes) != 1:
                raise InputError(f"policy: initial_state(2) has the shape {list(two.shape)}, without one batch axis")
            self._axes.append(axes[0])
            self._shapes.append(tuple(two.movedim(axes[0], 0).shape[1:]))
        self.memory_size = sum(map(math.prod, self._shapes))

    def plain_layers(self) -> tuple[tuple[int, ...], tuple[Any, ...]] | None:
        """Its hidden widths and activations, if it is a `Sequential` that the compiled network can run."""
        layout, names = self._layout, {kind: name for name, kind in ACTIVATIONS.items()}
        if type(self.module) is not nn.Sequential or not layout.is_flat or layout.reals < layout.size:
            return None
        layers: list[Any] = list(self.module)
        linears, between = layers[::2], layers[1::2]
        is_plain = all(type(each) is nn.Linear for each in linears) and all(type(each) in names for each in between)
        has_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in self.module.modules())
        learnt = sum(each.requires_grad for each in self.parameters())  # fewer if any is shared, frozen or missing
        if has_hooks or not (is_plain and len(linears) > len(between) and learnt == 2 * len(linears)):
            return None
        return tuple(each.out_features for each in linears[:-1]), tuple(names[type(each)] for each in between)

    @staticmethod
    def _tensors(state: Any) -> list[Tensor]:
        tensors = list(state) if isinstance(state, tuple | list) else [state]
        if not tensors or not all(isinstance(each, Tensor) and each.is_floating_point() for each in tensors):
            raise InputError("policy: the module's state must be a tensor of floats, or a tuple of them")
        return tensors

    def _flat(self, state: Any) -> Tensor:
        parts = zip(self._tensors(state), self._axes, self._shapes, strict=True)
        return torch.cat([each.movedim(axis, 0).reshape(-1, math.prod(shape)) for each, axis, shape in parts], 1)

    def _state(self, flat: Tensor) -> Any:
        parts = zip(flat.split(list(map(math.prod, self._shapes)), 1), self._axes, self._shapes, strict=True)
        tensors = tuple(each.reshape(-1, *shape).movedim(0, axis).contiguous() for each, axis, shape in parts)
        return tensors[0] if self._is_single else tensors

    def _initial(self, memory: Tensor) -> Tensor:
        return self._flat(self.module.initial_state(memory.shape[0])).to(memory.device)

    def _observations(self, rows: Tensor) -> Any:
        leaves = []
        for part, place in _parts(self._layout):
            leaf = rows[:, place].reshape(-1, *part.shape)
            leaves.append(leaf.long() if part.counts else leaf)
        return leaves[0] if not self._layout.parts[0].path else self._layout.nest(leaves)

    def forward(self, rows: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        if not self.memory_size:
            return self.module(self._observations(rows)), memory
        initial = self._initial(memory)
        result = self.module(self._observations(rows), self._state(memory + initial))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("policy: a module with initial_state must return (outputs, state)")
        return result[0], self._flat(result[1]) - initial

    def unroll(self, rows: Tensor, memory: Tensor) -> Tensor:
        # A learnt initial state gets a gradient only where an episode starts.
        initial, outputs = self._initial(memory), []
        state = self._state(torch.where(memory.any(1, keepdim=True), memory + initial.detach(), initial))
        for step in rows:
            own, state = self.module(self._observations(step), state)
            outputs.append(own)
        return torch.stack(outputs)
