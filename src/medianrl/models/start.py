"""The policy that a run starts from: a new one, an earlier one, a wider one, or given layers."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats, State
from medianrl.core.errors import InputError
from medianrl.core.spaces import Box
from medianrl.envs.task import Task
from medianrl.models.mlp import MLP
from medianrl.models.model import Model, Policy
from medianrl.models.module import Module
from medianrl.options.schema import Activation, Options

# Beyond this, scores or logits overflow float32.
_LEAST_EXPLORATION = 1e-12


def from_layers(init: Any, task: Task, activations: tuple[Activation, ...] = (), table: bool = False) -> Policy:
    """From a list of (weight, bias), or tensors named like those of policy.safetensors."""
    try:
        if not isinstance(init, Mapping):
            init = {
                f"layer{index}.{kind}": tensor
                for index, layer in enumerate(init)
                for kind, tensor in zip(("weight", "bias"), layer, strict=True)
                if tensor is not None
            }
        tensors = {name: np.array(tensor, np.float64) for name, tensor in init.items()}
        weights = [tensors[name] for name in takewhile(tensors.__contains__, map("layer{}.weight".format, count()))]
        hidden = tuple(weight.shape[1] for weight in weights[:-1])
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(
            f"init: must be a run, a policy, a controller, a model or a list of (weight, bias) ({error})"
        ) from None
    model = MLP(
        task.observations,
        hidden,
        task.actions,
        biased=not table,
        activations=activations * len(hidden) if len(activations) == 1 else activations,
    )
    model, log_std = in_raw_units(model)
    tensors = log_std | tensors
    for name in tensors.keys() - model.shapes.keys():
        raise InputError(f"init: has a tensor {name!r}; expected {', '.join(model.shapes)}")
    for name, shape in model.shapes.items():
        tensor = tensors.setdefault(name, np.zeros(shape if name.endswith("bias") else 0))
        if tensor.shape != shape:
            hint = "; a weight is inputs x outputs, so transpose PyTorch's" * name.endswith("weight")
            raise InputError(f"init: {name} has shape {tensor.shape}, not {shape}{hint}")
        if not (abs(tensor) < 1e18).all():
            raise InputError(f"init: {name} holds a NaN, an infinity or a number beyond 1e18")
    return Policy(model, np.concatenate([tensors[name].ravel() for name in model.shapes]))


def in_raw_units[Network: (MLP, Module)](model: Network) -> tuple[Network, State]:
    """For a network whose outputs are actions as they are: its model, and any deviations to start with."""
    if not isinstance(model.actions, Box):
        return model, {}
    return replace(model, action_units=([0.0], [1.0])), {"log_std": np.log(model.actions.units()[1] / 4)}


def new_network(options: Options, task: Task) -> MLP | Module:
    """The one that `policy`, `hidden` and `activation` describe."""
    layout, hidden, activation = task.observations, options.hidden, options.activation
    if options.policy is not None:
        return Module.of(options.policy, layout, task.actions, options.torch_device, hidden, activation)
    is_table = task.has_states and not hidden and not isinstance(task.actions, Box)
    return MLP(layout, hidden, task.actions, not is_table, activations=(activation,) * len(hidden))


def first_model(options: Options, network: MLP | Module, is_given: bool) -> MLP | Module:
    """With the options' handling of inputs. A given network starts with its scaling, so that it acts as it did."""
    scaled = bool(options.scale_observations)
    if is_given and scaled and not can_rescale(options, network):
        raise InputError(
            "scale_observations: a warm start with clipped inputs, with a module or without max_kl keeps the scaling"
        )
    return replace(network, scaled=scaled or network.scaled, clip=options.observation_clip, masked=options.action_masks)


def can_rescale(options: Options, network: Model | None) -> bool:
    """Whether a warm start's first layer can undo a new scaling."""
    return bool(options.max_kl) and not options.observation_clip and not isinstance(network, Module)


def widened(policy: Policy, hidden: tuple[int, ...], rng: np.random.Generator) -> Policy:
    """The same function with wider layers. New units start with random inputs, and nothing listens to them yet."""
    assert isinstance(policy.model, MLP)
    model = replace(policy.model, hidden=hidden)
    tensors = model.tensors(params := model.initial_params(rng))
    for name, old in policy.model.tensors(policy.params).items():
        tensors[name][..., : old.shape[-1]] = 0
        tensors[name][tuple(map(slice, old.shape))] = old
    return Policy(model, params, policy.scaling)


def first_policy(options: Options, model: MLP | Module, given: Policy | None, rng: np.random.Generator) -> Policy:
    params = given.params.copy() if given else model.initial_params(rng)
    if options.exploration:
        model = with_exploration(model, params, options.exploration)
    if given and options.max_kl and isinstance(model, MLP) and isinstance(model.actions, Box):
        model = _move_to_units(model, model.actions, params)
    return Policy(model, params, given.scaling if given else None)


def with_exploration(model: MLP | Module, params: Floats, exploration: Any) -> MLP | Module:
    """Set a Gaussian's deviations, or divide the logits. It changes `params`, but never the greedy action."""
    if not np.all((exploration >= _LEAST_EXPLORATION) & (exploration <= 1 / _LEAST_EXPLORATION)):
        raise InputError(f"exploration: must be from {_LEAST_EXPLORATION:g} to {1 / _LEAST_EXPLORATION:g}")
    tensors = model.tensors(params)
    if isinstance(model.actions, Box):
        tensors["log_std"][:] = np.log(exploration / np.array(model.action_units)[1])
    elif isinstance(model, Module):
        return replace(model, temperature=model.temperature * exploration)
    else:
        for name, tensor in tensors.items():
            tensor /= exploration if name.startswith(f"layer{len(model.hidden)}.") else 1
    return model


def _move_to_units(model: MLP, box: Box, params: Floats) -> MLP:
    """Rewrite a last layer that gives raw actions, so that a step size means the same in any units."""
    if model.action_units != ((0.0,) * box.size, (1.0,) * box.size):
        return model
    tensors, last, (centres, units) = model.tensors(params), f"layer{len(model.hidden)}", box.units()
    units = np.where(box.bounded(), units, 4 * np.exp(tensors["log_std"]))
    tensors[f"{last}.weight"] /= units
    tensors[f"{last}.bias"][:] = (tensors[f"{last}.bias"] - centres) / units
    tensors["log_std"] -= np.log(units)
    return replace(model, action_units=(centres.tolist(), units.tolist()))
