"""Policies from what users have loaded already: a PyTorch module, or a Stable-Baselines3 model."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.spaces import Box, Layout, in_words
from medianrl.envs.gym_inspection import read_spaces
from medianrl.envs.task import Task
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.models.module import Module
from medianrl.models.pytorch.networks import ACTIVATIONS
from medianrl.models.start import from_layers, in_raw_units

# The deviation, in half ranges, for a source that has none of its own.
_NOISE = 0.1
_PROBES = 256
_ELSE_CLONE = "clone it instead: give init=lambda observation: model.predict(observation, deterministic=True)[0]"


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential:
        for layer in module:
            yield from _leaves(layer)
    elif type(module) not in (nn.Identity, nn.Dropout):
        yield module


def _as_compiled(module: nn.Module, task: Task) -> Policy | None:
    """If it consists of linear layers with tanh or ReLU between them. A last softmax changes no choice."""
    layers, names = list(_leaves(module)), {kind: name for name, kind in ACTIVATIONS.items()}
    layers = layers[1:] if layers and type(layers[0]) is nn.Flatten else layers
    if layers and type(layers[-1]) in (nn.Softmax, nn.LogSoftmax) and not isinstance(task.actions, Box):
        layers.pop()
    linears: Any = layers[::2]
    if {type(each) for each in linears} != {nn.Linear} or not {type(each) for each in layers[1::2]} <= names.keys():
        return None
    arrays = [[None if each is None else _array(each).T for each in (own.weight, own.bias)] for own in linears]
    if len(layers) % 2 == 0:  # it ends with an activation
        arrays.append([np.eye(linears[-1].out_features), None])
    activations: Any = tuple(names[type(each)] for each in layers[1::2])
    return from_layers(arrays, task, activations)


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.double().numpy(force=True)


def _copy_of(module: nn.Module, observation_space: Any, outputs: int) -> nn.Module:
    return copy.deepcopy(module)


def from_module(module: nn.Module, task: Task, device: str, compiled: bool) -> Policy:
    """It takes raw observations, and gives logits or raw actions. If it may, a plain one becomes a compiled network."""
    if compiled and (policy := _as_compiled(module, task)):
        return policy
    try:
        model = Module.of(partial(_copy_of, copy.deepcopy(module).cpu()), task.observations, task.actions, device)
    except InputError as error:
        raise InputError(f"init: {str(error).removeprefix('policy: ')}") from None
    model, log_std = in_raw_units(model)
    return Policy(model, np.concatenate([model.runner.new_weights(0), *log_std.values()]))


def from_stable_baselines(source: Any, statistics: Any, task: Task) -> Policy:
    """`statistics` is its VecNormalize, unless the model has that itself."""
    if (spaces := read_spaces(source)) != (task.observations, task.actions):
        its, ours = (" and takes ".join(map(in_words, each)) for each in (spaces, (task.observations, task.actions)))
        raise InputError(f"init: the model has other spaces than the environment: it sees {its}, not {ours}")
    if not (statistics is None or hasattr(statistics, "norm_obs")):
        raise InputError("init: after the model, give its loaded VecNormalize; a file is a pickle, so load it yourself")
    statistics, theirs = statistics or source.get_vec_normalize_env(), source.policy
    if statistics is None and _was_normalised(source):
        raise InputError(
            "init: the model was trained with VecNormalize, and acts wrongly without its statistics;"
            " give init=(model, vec_normalize)"
        )
    if hasattr(theirs, "mlp_extractor"):
        layers = [theirs.mlp_extractor.policy_net, theirs.action_net]
    elif hasattr(theirs, "q_net"):
        layers = [theirs.q_net.q_net]
    else:
        layers = [getattr(getattr(theirs, "actor", None), name, nn.Identity()) for name in ("latent_pi", "mu")]
    is_squashed = isinstance(task.actions, Box) and theirs.squash_output
    if is_squashed and [type(each) for each in _leaves(layers[-1])][-1:] != [nn.Tanh]:
        layers.append(nn.Tanh())
    try:
        policy = _as_compiled(nn.Sequential(*layers), task)
    except InputError:  # its features are not the observations
        policy = None
    if policy:
        model = policy.model
        assert isinstance(model, MLP)
        params, log_std = policy.params.copy(), getattr(theirs, "log_std", None)
        if isinstance(task.actions, Box):
            own = _array(log_std) if log_std is not None and log_std.ndim == 1 else None
            model = replace(model, action_units=None) if is_squashed else model
            unit = task.actions.units()[1] / np.array(model.action_units)[1]
            model.tensors(params)["log_std"][:] = np.log(_NOISE * unit) if own is None else own
        policy = _with_statistics(model, params, statistics)
    if not policy or not _acts_alike(policy, source, statistics):
        raise InputError(f"init: only a model of linear layers with tanh or ReLU can be imported; {_ELSE_CLONE}")
    return policy


def _was_normalised(source: Any) -> bool:
    """An on-policy model remembers its last raw observation only under VecNormalize. Others leave no such trace."""
    return source._last_original_obs is not None and not hasattr(source, "replay_buffer")


def _with_statistics(model: MLP, params: Floats, statistics: Any) -> Policy:
    if statistics is None or not statistics.norm_obs:
        return Policy(model, params)
    scaling, layout = model.no_scaling(), model.observations
    for part, place in zip(layout.parts, layout.places, strict=True):
        if moments := statistics.obs_rms.get(part.path[0]) if part.path else statistics.obs_rms:
            scaling[:, place] = moments.mean.ravel(), np.sqrt(moments.var.ravel() + statistics.epsilon)
    clip = float(statistics.clip_obs)
    return Policy(replace(model, scaled=True, clip=clip if clip < 1e30 else None), params, scaling)


def _acts_alike(policy: Policy, source: Any, statistics: Any) -> bool:
    """On made-up observations. Rounding may decide a rare tie the other way."""
    layout: Layout = policy.model.observations
    rows = layout.made_up(_PROBES, np.random.default_rng(0), *policy.scaling)
    parts = zip(layout.parts, layout.places, strict=True)
    seen = layout.nest(
        [rows[:, at].reshape(-1, *part.shape).astype(int if part.counts else float) for part, at in parts]
    )
    theirs = source.predict(statistics.normalize_obs(seen) if statistics else seen, deterministic=True)[0]
    unit = policy.model.actions.units()[1].max() if isinstance(policy.model.actions, Box) else 1
    return bool(np.isclose(policy.act(seen, greedy=True), theirs, 1e-3, 1e-3 * unit).mean() > 0.98)
