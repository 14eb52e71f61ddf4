"""Building a PyTorch network, and running it forwards and backwards on NumPy's arrays."""

import copy
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from medianrl.core.arrays import Flags, Floats, Ints, Singles, State
from medianrl.core.errors import InputError, cause, require
from medianrl.core.spaces import Layout
from medianrl.models.module import Architecture, Factory, Module
from medianrl.models.pytorch.checks import check_module
from medianrl.models.pytorch.networks import Adapter, BuiltIn, Network, observation_space

# A pass takes about so many numbers of observations at a time, and at most so many steps, which bounds its memory.
_NUMBERS_AT_ONCE, _STEPS_AT_ONCE = 2_000_000, 16_384
# Actors work in blocks of a fixed size, since a product's last bits depend on it. Large inputs gain nothing from that.
_BLOCK, _LARGE_INPUT = 16, 4096
# A module may rule out an action with minus infinity, which the learners cannot multiply by 0.
_LARGEST_OUTPUT = 1e30

Encode = Callable[[Floats], Singles]
_building = threading.RLock()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The user's own random stream is left as it was."""
    with _building, torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"policy: the module fails: {cause(error)}") from error


def checked_device(name: str) -> str:
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # PyTorch has no one type for it
        raise InputError(f"torch_device: cannot use {name!r}: {cause(error)}") from None
    return name


def _adapted(factory: Factory, layout: Layout, outputs: int) -> Adapter:
    with _users_code():
        module = factory(observation_space(layout), outputs)
        if not isinstance(module, nn.Module):
            raise InputError(f"policy: the factory must return a torch.nn.Module, not {type(module).__name__}")
        network = Adapter(module.to("cpu", torch.float32), layout).eval()
        if any(map(nn.parameter.is_lazy, network.parameters())):
            network(
                torch.tensor(layout.made_up(2, np.random.default_rng(0))).float(), torch.zeros(2, network.memory_size)
            )
        return network


def _tensors(network: Network) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that are learnt, and the frozen parameters and the buffers."""
    learnt: dict[str, Tensor] = {name: each for name, each in network.named_parameters() if each.requires_grad}
    others = {
        name: each for name, each in [*network.named_parameters(), *network.named_buffers()] if name not in learnt
    }
    return learnt, others


def _architecture(network: Network, name: Any = None, activation: Any = "tanh") -> Architecture:
    learnt, constant = (tuple((key, tuple(each.shape)) for key, each in own.items()) for own in _tensors(network))
    return Architecture(name, activation, learnt, constant, network.memory_size)


@lru_cache(maxsize=32)
def outline(name: str, layout: Layout, outputs: int, hidden: tuple[int, ...], activation: str) -> Architecture:
    """Of a built-in network, without allocating it."""
    with torch.device("meta"):
        return _architecture(BuiltIn(name, layout, outputs, hidden, activation), name, activation)


def inspect(factory: Factory, layout: Layout, outputs: int) -> tuple[Architecture, State]:
    """Of a user's module, which must pass the checks. Also gives its constants."""
    with _seeded(0), _users_code():
        check_module(network := _adapted(factory, layout, outputs), layout, outputs)
    constants = {name: np.array(each.detach().numpy(), order="C") for name, each in _tensors(network)[1].items()}
    return _architecture(network), constants


class _Shared(NamedTuple):
    """A model, compared by what decides its network."""

    key: Any
    model: Module

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and self.key == other.key


def runner_for(model: Module) -> Runner:
    """A worker gets a new copy of the model with each job, and must not build its network each time."""
    key = model.module, model.observations, model.hidden, model.code.device, model.code.key
    return _runner_for(_Shared(key, model))


@lru_cache(maxsize=8)
def _runner_for(shared: _Shared) -> Runner:
    return Runner(shared.model)


class Runner:
    """A model's network in this process. Any thread may call it, with any weights."""

    def __init__(self, model: Module) -> None:
        layout, self._outputs, stated = model.observations, model.actions.width, model.module
        self._build: Callable[[], Network] = (
            partial(BuiltIn, stated.name, layout, self._outputs, model.hidden, stated.activation)
            if stated.name
            else partial(_adapted, model.code.factory, layout, self._outputs)
        )
        self._device, self._size = checked_device(model.code.device), layout.size
        with _seeded(0):
            self.network = self._build().eval()
        _architecture(self.network).refuse_other(stated)
        self.network.to(self._device)
        for layer in self.network.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
                layer.dropout, layer.training = 0.0, True
        learnt, constants = _tensors(self.network)
        with torch.no_grad():
            for name, tensor in constants.items():
                tensor.copy_(torch.tensor(model.held[name]))
        self._learnt, self._lock = list(learnt.values()), threading.Lock()
        self._loaded: Singles | None = None
        self._block = 1 if layout.size > _LARGE_INPUT and self._device == "cpu" else _BLOCK

    def new_weights(self, seed: int) -> Floats:
        with _seeded(seed):
            return torch.cat([each.detach().flatten() for each in _tensors(self._build())[0].values()]).double().numpy()

    @contextmanager
    def using(self, weights: Singles, gradients: bool = False) -> Iterator[None]:
        """On one thread, for reproducible bits and because the workers have the other cores."""
        with self._lock:
            if (threads := torch.get_num_threads()) > 1:
                torch.set_num_threads(1)
            try:
                if weights is not self._loaded:
                    pieces = self._tensor(weights).split([each.numel() for each in self._learnt])
                    for tensor, piece in zip(self._learnt, pieces, strict=True):
                        tensor.detach().copy_(piece.view_as(tensor))
                    self._loaded = weights
                with torch.set_grad_enabled(gradients):
                    yield
            finally:
                if threads > 1:
                    torch.set_num_threads(threads)

    def _tensor(self, array: Singles) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device == "cpu" else tensor.to(self._device)

    def step(self, weights: Singles, rows: Singles, memory: Singles) -> Singles:
        """The outputs for one step of each episode. `memory` is brought up to date."""
        outputs = np.empty((len(rows), self._outputs), np.float32)
        with self.using(weights):
            for first in range(0, len(rows), self._block):
                part, count = slice(first, first + self._block), min(self._block, len(rows) - first)
                padded = np.minimum(np.arange(first, first + self._block), len(rows) - 1)
                own, following = self.network(self._tensor(rows[padded]), self._tensor(memory[padded]))
                outputs[part] = own.numpy(force=True)[:count]
                if memory.size:
                    memory[part] = following.numpy(force=True)[:count]
        return np.maximum(np.minimum(outputs, _LARGEST_OUTPUT), -_LARGEST_OUTPUT)

    def outputs(
        self, weights: Singles, encode: Encode, rows: Floats, follows: Flags, memory: Singles | None
    ) -> Singles:
        """For one agent's rows, with its `History`."""
        outputs = np.empty((len(rows), self._outputs), np.float32)
        with self.using(weights):
            for places, own in self._passes(encode, rows, follows, memory):
                outputs[places] = own.numpy(force=True)
        return outputs.clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)

    def gradient(
        self, weights: Singles, encode: Encode, rows: Floats, follows: Flags, memory: Singles | None, slopes: Floats
    ) -> Floats:
        """Of the sum of those outputs times `slopes`."""
        gradient = np.zeros(len(weights))
        with self.using(weights, gradients=True):
            for places, own in self._passes(encode, rows, follows, memory):
                back = self._tensor(slopes[places].astype(np.float32))
                pieces = torch.autograd.grad(own, self._learnt, back, materialize_grads=True)
                gradient += torch.cat([piece.reshape(-1) for piece in pieces]).numpy(force=True)
        return gradient

    def _passes(
        self, encode: Encode, rows: Floats, follows: Flags, memory: Singles | None
    ) -> Iterator[tuple[slice | Ints, Tensor]]:
        """The outputs of some rows at a time, and their places. Runs of consecutive steps go side by side."""
        at_once, network = min(max(_NUMBERS_AT_ONCE // self._size, 1), _STEPS_AT_ONCE), self.network
        if not network.memory_size:
            for first in range(0, len(rows), at_once):
                own = self._tensor(encode(rows[first : first + at_once]))
                yield slice(first, first + at_once), network(own, own[:, :0])[0]
            return
        starts = np.flatnonzero(~follows | (np.arange(len(rows)) == 0))
        lengths = np.diff(starts, append=len(rows))
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            chosen, order = np.split(order, [max(at_once // lengths[order[0]], 1)])
            times = np.arange(lengths[chosen[0]])[:, None]
            places, live = starts[chosen] + np.minimum(times, lengths[chosen] - 1), times < lengths[chosen]
            before = (
                np.zeros((len(chosen), network.memory_size), np.float32) if memory is None else memory[starts[chosen]]
            )
            seen = self._tensor(encode(rows[places.ravel()])).unflatten(0, places.shape)
            yield places[live], network.unroll(seen, self._tensor(before))[self._tensor(live)]  # type: ignore[arg-type]

    def to_onnx(self, weights: Singles) -> Any:
        """One step as an ONNX model: from rows and any memory, to outputs and any next memory."""
        require("onnxscript", "torch")
        size, batch = self.network.memory_size, {0: torch.export.Dim.DYNAMIC}
        example = tuple(torch.zeros(3, width) for width in (self._size, size) if width)
        with self.using(weights), _quiet_exporter():
            try:
                step = _Step(copy.deepcopy(self.network).cpu()).eval()
                program = torch.onnx.export(step, example, dynamic_shapes=(batch,) * len(example), verbose=False)
            except Exception as error:
                raise InputError(
                    f"onnx: PyTorch cannot export the module: {cause(error.__cause__ or error)}"
                ) from error
        assert program
        return program.model_proto


class _Step(nn.Module):
    """A network without empty inputs and outputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Tensor, memory: Tensor | None = None) -> Any:
        return self.network(rows, rows[:, :0])[0] if memory is None else self.network(rows, memory)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own internals, and of optional packages that it lacks."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
