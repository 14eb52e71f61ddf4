"""What an environment's wrappers say about it, also those inside a vector environment."""

from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from medianrl.envs.task import DEFAULT_HORIZON
from medianrl.errors import InputError

# Attributes of Gymnasium's TimeLimit and of its normalising wrappers, plain and vector alike.
_LIMIT, _UPDATING = "_max_episode_steps", "_update_running_mean"
_STATISTICS = {
    "obs_rms": "NormalizeObservation keeps statistics that differ between instances and are not saved with the policy;"
    " remove it, since scale_observations does its work",
    "return_rms": "NormalizeReward gives each instance's returns a drifting unit of their own;"
    " remove it, since the default estimator standardises the returns",
}


def time_limit(env: Any) -> int:
    """The steps of the longest episode that its limits allow."""
    limits = ([layer[_LIMIT] for layer in member if (layer.get(_LIMIT) or 0) > 0] for member in _members(env))
    return int(max(min(own, default=DEFAULT_HORIZON) for own in limits))


def refuse_running_statistics(env: Any) -> None:
    """Frozen ones are a fixed function, like any other wrapper."""
    for layer in (layer for member in _members(env) for layer in member if layer.get(_UPDATING)):
        for name in filter(layer.__contains__, _STATISTICS):
            raise InputError(f"env: {_STATISTICS[name]}")


def _members(env: Any) -> list[list[dict[str, Any]]]:
    """For each member, the attributes of each of its layers."""
    if isinstance(env, Wrapper | VectorWrapper):
        return [[vars(env), *member] for member in _members(env.env)]
    if isinstance(env, SyncVectorEnv):
        return [member for inner in env.envs for member in _members(inner)]
    if isinstance(env, AsyncVectorEnv):  # its members are in other processes
        names = [name for name in (_LIMIT, _UPDATING, *_STATISTICS) if all(env.call("has_wrapper_attr", name))]
        found = {name: env.get_attr(name) for name in names}
        return [[{name: found[name][member] for name in names}] for member in range(env.num_envs)]
    given = env.spec.kwargs if env.spec and isinstance(env, VectorEnv) else {}  # by `make_vec`
    return [[{_LIMIT: given.get("max_episode_steps", getattr(env.spec, "max_episode_steps", None))}]]
