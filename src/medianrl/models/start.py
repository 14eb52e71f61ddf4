"""The policy that a run starts from: a new one, an earlier one, or given layers."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.spaces import Box
from medianrl.envs.task import Task
from medianrl.models.mlp import Architecture
from medianrl.models.model import Policy
from medianrl.options.schema import Options

# Beyond this, scores or logits overflow float32.
_LEAST_EXPLORATION = 1e-12


def given_policy(init: Any, task: Task, table: bool) -> Policy:
    """From a `Policy`, a list of (weight, bias), or tensors named like those of policy.safetensors."""
    if isinstance(init, Policy):
        if init.architecture.members > 1:
            raise InputError("init: is an ensemble, not a single policy")
        return init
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
        raise InputError(f"init: must be a run, a policy, or a list of (weight, bias) arrays ({error})") from None
    architecture = Architecture(task.observations, hidden, task.actions, biased=not table)
    if isinstance(task.actions, Box):
        architecture = replace(architecture, action_units=([0.0], [1.0]))
        tensors.setdefault("log_std", np.log(task.actions.units()[1] / 4))
    for name in tensors.keys() - architecture.shapes.keys():
        raise InputError(f"init: has a tensor {name!r}; expected {', '.join(architecture.shapes)}")
    for name, shape in architecture.shapes.items():
        tensor = tensors.setdefault(name, np.zeros(shape if name.endswith("bias") else 0))
        if tensor.shape != shape:
            hint = "; a weight is inputs x outputs, so transpose PyTorch's" * name.endswith("weight")
            raise InputError(f"init: {name} has shape {tensor.shape}, not {shape}{hint}")
        if not (abs(tensor) < 1e18).all():
            raise InputError(f"init: {name} holds a NaN, an infinity or a number beyond 1e18")
    return Policy(architecture, np.concatenate([tensors[name].ravel() for name in architecture.shapes]))


def first_architecture(options: Options, task: Task, given: Policy | None, table: bool) -> Architecture:
    """A given policy keeps its shape and starts with its scaling, so that it acts as it did."""
    if not given:
        scaled = bool(options.scale_observations)
        return Architecture(
            task.observations, options.hidden, task.actions, not table, scaled, options.observation_clip
        )
    if options.hidden != given.architecture.hidden:
        raise InputError(
            f"hidden: the policy in init has {list(given.architecture.hidden)}, not {list(options.hidden)}"
        )
    if options.scale_observations and (options.observation_clip or not options.max_kl):
        raise InputError("scale_observations: a warm start with clipped inputs, or without max_kl, keeps the scaling")
    scaled = bool(options.scale_observations) or given.architecture.scaled
    return replace(given.architecture, scaled=scaled, clip=options.observation_clip)


def first_policy(
    options: Options, architecture: Architecture, given: Policy | None, rng: np.random.Generator
) -> Policy:
    """From one member's architecture."""
    count = options.groups if options.algorithm == "ensemble" else 1
    members = [given.params.copy() if given else architecture.initial_params(rng) for _ in range(count)]
    if options.exploration:
        if not _LEAST_EXPLORATION <= options.exploration <= 1 / _LEAST_EXPLORATION:
            raise InputError(f"exploration: must be from {_LEAST_EXPLORATION:g} to {1 / _LEAST_EXPLORATION:g}")
        for params in members:
            _set_exploration(architecture, params, options.exploration)
    if given and options.max_kl and isinstance(architecture.actions, Box):
        architecture = _move_to_units(architecture, architecture.actions, members[0])
    return Policy(replace(architecture, members=count), np.concatenate(members), given.scaling if given else None)


def _set_exploration(architecture: Architecture, params: Floats, exploration: float) -> None:
    """Neither changes the greedy action."""
    tensors = architecture.tensors(params)
    if isinstance(architecture.actions, Box):
        tensors["log_std"][:] = np.log(exploration / np.array(architecture.action_units)[1])
    else:
        for name, tensor in tensors.items():
            tensor /= exploration if name.startswith(f"layer{len(architecture.hidden)}.") else 1


def _move_to_units(architecture: Architecture, box: Box, params: Floats) -> Architecture:
    """Rewrite a last layer that gives raw actions, so that a step size means the same in any units."""
    if architecture.action_units != ((0.0,) * box.size, (1.0,) * box.size):
        return architecture
    tensors, last, (centres, units) = architecture.tensors(params), f"layer{len(architecture.hidden)}", box.units()
    units = np.where(box.bounded(), units, 4 * np.exp(tensors["log_std"]))
    tensors[f"{last}.weight"] /= units
    tensors[f"{last}.bias"][:] = (tensors[f"{last}.bias"] - centres) / units
    tensors["log_std"] -= np.log(units)
    return replace(architecture, action_units=(centres.tolist(), units.tolist()))
