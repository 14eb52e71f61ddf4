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
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.options.schema import Options

# Beyond this, scores or logits overflow float32.
_LEAST_EXPLORATION = 1e-12


def given_policy(init: Any, task: Task, table: bool) -> Policy:
    """From a `Policy`, a list of (weight, bias), or tensors named like those of policy.safetensors."""
    if isinstance(init, Policy):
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
    model = MLP(task.observations, hidden, task.actions, biased=not table)
    if isinstance(task.actions, Box):
        model = replace(model, action_units=([0.0], [1.0]))
        tensors.setdefault("log_std", np.log(task.actions.units()[1] / 4))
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


def first_model(options: Options, task: Task, given: Policy | None) -> MLP:
    """A given policy keeps its shape and starts with its scaling, so that it acts as it did."""
    scaled = bool(options.scale_observations)
    if not given:
        is_table = task.has_states and not options.hidden and not isinstance(task.actions, Box)
        return MLP(task.observations, options.hidden, task.actions, not is_table, scaled, options.observation_clip)
    model = single_network(given, "init")
    if options.hidden != model.hidden:
        raise InputError(f"hidden: the policy in init has {list(model.hidden)}, not {list(options.hidden)}")
    if scaled and (options.observation_clip or not options.max_kl):
        raise InputError("scale_observations: a warm start with clipped inputs, or without max_kl, keeps the scaling")
    return replace(model, scaled=scaled or model.scaled, clip=options.observation_clip)


def single_network(policy: Policy, owner: str) -> MLP:
    """The policy's model, for an `owner` that can use no other kind."""
    if not isinstance(policy.model, MLP):
        raise InputError(f"{owner}: takes a single network, not this {type(policy.model).__name__.lower()}")
    return policy.model


def first_policy(options: Options, model: MLP, given: Policy | None, rng: np.random.Generator) -> Policy:
    params = given.params.copy() if given else model.initial_params(rng)
    if options.exploration:
        if not _LEAST_EXPLORATION <= options.exploration <= 1 / _LEAST_EXPLORATION:
            raise InputError(f"exploration: must be from {_LEAST_EXPLORATION:g} to {1 / _LEAST_EXPLORATION:g}")
        _set_exploration(model, params, options.exploration)
    if given and options.max_kl and isinstance(model.actions, Box):
        model = _move_to_units(model, model.actions, params)
    return Policy(model, params, given.scaling if given else None)


def _set_exploration(model: MLP, params: Floats, exploration: float) -> None:
    """Neither changes the greedy action."""
    tensors = model.tensors(params)
    if isinstance(model.actions, Box):
        tensors["log_std"][:] = np.log(exploration / np.array(model.action_units)[1])
    else:
        for name, tensor in tensors.items():
            tensor /= exploration if name.startswith(f"layer{len(model.hidden)}.") else 1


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
