"""Refusing a module whose gradient would be wrong, or whose state would differ between agents."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from medianrl.core.errors import InputError
from medianrl.core.spaces import Layout
from medianrl.models.pytorch.networks import Adapter

_PROBES = 5


def check_module(network: Adapter, layout: Layout, outputs: int) -> None:
    """It must be in evaluation mode. Then its outputs may depend on nothing but each row's own inputs."""
    names = {layer: f"{name or 'itself'} ({type(layer).__name__})" for name, layer in network.module.named_modules()}
    for layer, name in names.items():
        if isinstance(layer, _BatchNorm) and (layer.running_mean is None or not layer.running_mean.any()):
            raise InputError(
                f"policy: the layer {name} would have to learn its statistics from each agent's batches;"
                " use LayerNorm or GroupNorm, or give it trained statistics, which then stay fixed"
            )
    if dropouts := [name for layer, name in names.items() if isinstance(layer, _DropoutNd) and layer.p]:
        logging.getLogger("medianrl").info("policy: dropout stays off, in %s", ", ".join(dropouts))

    rows, others = (torch.tensor(layout.made_up(_PROBES, np.random.default_rng(seed))).float() for seed in (0, 1))
    first = _run(network, rows, outputs)
    held = {name: tensor.clone() for name, tensor in network.module.state_dict().items()}
    for layer, output in _run(network, rows, outputs).items():
        if not torch.equal(output, first[layer]):
            raise InputError(
                f"policy: the layer {names[layer]} gives other outputs for the same input, which spoils the gradient;"
                " it may draw no random numbers, and may keep memory only through initial_state"
            )
    for name, tensor in network.module.state_dict().items():
        if not torch.equal(tensor, held[name]):
            raise InputError(f"policy: {name} changes as the module runs, so it would differ between agents")
    second = _run(network, torch.cat([rows[:1], others[1:]]), outputs)
    mixed = [
        layer
        for layer, output in second.items()
        if output.shape[:1] == first[layer].shape[:1] == (_PROBES,)
        and not torch.allclose(output[0], first[layer][0], 1e-4, 1e-5)
    ]
    if network.module in mixed:
        raise InputError(
            f"policy: the layer {names[mixed[0]]} mixes the rows of a batch, which belong to different episodes"
        )
    if not any(tensor.requires_grad for tensor in network.parameters()):
        raise InputError("policy: the module has no parameters to learn")
    if not network(rows, torch.zeros(_PROBES, network.memory_size))[0].requires_grad:
        raise InputError("policy: the module's outputs have no gradient; look for detach, no_grad or NumPy in forward")


def _run(network: Adapter, rows: Tensor, outputs: int) -> dict[nn.Module, Tensor]:
    """Each layer's first output, with inner layers before those that hold them."""
    seen: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output := output[0] if isinstance(output, tuple | list) and output else output, Tensor):
            seen.setdefault(layer, output.clone())

    layers = [layer for layer in network.module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    hooks = [layer.register_forward_hook(note) for layer in layers]
    with torch.no_grad():
        result, _ = network(rows.clone(), torch.zeros(len(rows), network.memory_size))
    for hook in hooks:
        hook.remove()
    if getattr(result, "shape", None) != (len(rows), outputs):
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"policy: for a batch of {len(rows)}, the module must give [{len(rows)}, {outputs}], not {found}"
        )
    if result.isnan().any():
        raise InputError("policy: the module gives a NaN")
    return seen | {network.module: result}
