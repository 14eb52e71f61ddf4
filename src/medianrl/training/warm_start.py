"""From the option `init` to the policy that a run starts from."""

import os
import sys
from typing import Any

from medianrl.core.errors import InputError
from medianrl.core.streams import generator
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.models.ensemble import single_network
from medianrl.models.mlp import MLP
from medianrl.models.model import Policy
from medianrl.models.module import Module, is_built_in, ready_to_run
from medianrl.models.start import from_layers, widened
from medianrl.options.plugins import import_named, names_code
from medianrl.options.schema import Options
from medianrl.sampling.evaluation import check_fit
from medianrl.storage.policy_file import read_layers
from medianrl.training.cloning import from_controller


def starting_policy(options: Options, task: Task) -> Policy:
    """In the network that the options ask for. What they leave open stays as it is."""
    init, has_factory = _loaded(options.init), options.policy is not None and not is_built_in(options.policy)
    source, statistics = (
        init if isinstance(init, tuple | list) and len(init) == 2 and _is_sb3(init[0]) else (init, None)
    )
    if _is_sb3(source):
        from medianrl.models.pytorch.importing import from_stable_baselines

        policy = from_stable_baselines(source, statistics, task)
    elif (torch := sys.modules.get("torch")) and isinstance(init, torch.nn.Module):
        from medianrl.models.pytorch.importing import from_module

        policy = from_module(init, task, options.torch_device, compiled=not has_factory)
    elif callable(init):
        return from_controller(init, options, task)
    elif not isinstance(policy := getattr(init, "policy", init), Policy):
        policy = from_layers(init, task, (options.activation,), isinstance(task, TabularTask))
    check_fit(policy, task, "init: the policy")

    model = single_network(policy, "init")
    is_own = isinstance(model, Module) and not model.module.name
    policy = ready_to_run(policy, options.policy if is_own else None, options.given("torch_device"))
    had = network_options(model)
    asked = {name: value for name in had if (value := options.given(name)) not in (None, had[name])}
    if not asked or (is_own and not is_built_in(options.policy)):
        return policy
    is_wider = len(options.hidden) == len(model.hidden) and all(
        map(int.__ge__, options.hidden, model.hidden, strict=True)
    )
    if isinstance(model, MLP) and asked.keys() == {"hidden"} and is_wider:
        return widened(policy, options.hidden, generator(options.seed, "new units"))
    return from_controller(policy, options if "policy" in asked else options.with_defaults(**had), task)


def network_options(model: MLP | Module) -> dict[str, Any]:
    """The options that describe it, as far as they can."""
    if isinstance(model, Module):
        return {"policy": model.module.name, "hidden": model.hidden, "activation": model.module.activation}
    return {"policy": None, "hidden": model.hidden, "activation": (*model.activations, "tanh")[0]}


def _loaded(init: Any) -> Any:
    if names_code(init):
        return import_named("init", init)
    try:
        return read_layers(init) if isinstance(init, str | os.PathLike) else init
    except InputError as error:
        raise InputError(f"init: {error}") from None


def _is_sb3(source: Any) -> bool:
    return hasattr(source, "get_vec_normalize_env")
