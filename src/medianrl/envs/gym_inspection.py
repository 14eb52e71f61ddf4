"""Reading a Gymnasium environment's spaces, its time limit, and whether its wrappers keep running statistics."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from medianrl.core.errors import InputError
from medianrl.core.spaces import MOST_UNITS, ActionSpace, Box, Discrete, Layout, MultiDiscrete, Part
from medianrl.envs.task import DEFAULT_HORIZON

_LARGEST_CATEGORY = 2**24  # float32 counts no further
# Attributes of Gymnasium's TimeLimit and of its normalising wrappers, plain and vector alike.
_LIMIT, _UPDATING = "_max_episode_steps", "_update_running_mean"
_STATISTICS = {
    "obs_rms": "NormalizeObservation keeps statistics that differ between instances and are not saved with the policy;"
    " remove it, since scale_observations does its work",
    "return_rms": "NormalizeReward gives each instance's returns a drifting unit of their own;"
    " remove it, since the default estimator standardises the returns",
}


def read_spaces(env: Any) -> tuple[Layout, ActionSpace]:
    """The spaces of an environment, or of one sub-environment of a vector environment."""
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    layout = Layout(tuple(_parts(getattr(env, f"{prefix}observation_space", None), ())))
    actions = _actions(getattr(env, f"{prefix}action_space", None))
    for name, count in (("observation", layout.width), ("action", actions.width)):
        if not 0 < count <= MOST_UNITS:
            raise InputError(f"env: its {name} space needs {count:,} units; from 1 to {MOST_UNITS:,} are supported")
    return layout, actions


def picture_type(env: Any) -> type[np.number[Any]]:
    """The smallest type that holds its observations."""

    def types(space: Any) -> list[Any]:
        if isinstance(space, spaces.Tuple | spaces.Dict):
            children = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
            return [kind for child in children for kind in types(child)]
        return [np.uint8 if isinstance(space, spaces.MultiBinary) else space.dtype]

    common = np.result_type(
        *types(env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space)
    )
    return next((kind for kind in (np.uint8, np.float32) if np.can_cast(common, kind)), np.float64)


def _parts(space: Any, path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _parts(child, (*path, key))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Part(_ints(space.shape), path)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts, starts = _ints(space.n if isinstance(space, spaces.Discrete) else space.nvec), _ints(space.start)
        if max(map(abs, starts)) > _LARGEST_CATEGORY - MOST_UNITS:
            raise InputError(f"env: the observation space {_brief(space)} starts too far from 0")
        yield Part(_ints(space.shape), path, counts, starts)
    else:
        raise InputError(
            f"env: the observation space {_brief(space)} is not supported;"
            " use Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of them"
        )


def _actions(space: Any) -> ActionSpace:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete(_ints(space.nvec), _ints(space.start), _ints(space.shape), str(space.dtype))
    if isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        return MultiDiscrete((2,) * size, (0,) * size, _ints(space.shape), "int8")
    if isinstance(space, spaces.Box):
        return Box(tuple(space.low.ravel()), tuple(space.high.ravel()), _ints(space.shape), str(space.dtype))
    raise InputError(
        f"env: the action space {_brief(space)} is not supported; use Discrete, MultiDiscrete, MultiBinary or Box"
    )


def _brief(space: Any) -> str:
    return textwrap.shorten(str(space), 100, placeholder=" ...")


def _ints(numbers: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(numbers)))


def time_limit(env: Any) -> int:
    """The steps of the longest episode that its limits allow."""
    limits = ([layer[_LIMIT] for layer in each if (layer.get(_LIMIT) or 0) > 0] for each in _wrappers(env))
    return int(max(min(own, default=DEFAULT_HORIZON) for own in limits))


def refuse_running_statistics(env: Any) -> None:
    """Refuse a normalising wrapper that still updates its statistics. A frozen one is like any other wrapper."""
    for layer in (layer for each in _wrappers(env) for layer in each if layer.get(_UPDATING)):
        for name in filter(layer.__contains__, _STATISTICS):
            raise InputError(f"env: {_STATISTICS[name]}")


def _wrappers(env: Any) -> list[list[dict[str, Any]]]:
    """For each sub-environment, the attributes of each wrapper around it."""
    if isinstance(env, Wrapper | VectorWrapper):
        return [[vars(env), *each] for each in _wrappers(env.env)]
    if isinstance(env, SyncVectorEnv):
        return [each for inner in env.envs for each in _wrappers(inner)]
    if isinstance(env, AsyncVectorEnv):  # its sub-environments are in other processes
        names = [name for name in (_LIMIT, _UPDATING, *_STATISTICS) if all(env.call("has_wrapper_attr", name))]
        found = {name: env.get_attr(name) for name in names}
        return [[{name: found[name][index] for name in names}] for index in range(env.num_envs)]
    given = env.spec.kwargs if env.spec and isinstance(env, VectorEnv) else {}  # by `make_vec`
    return [[{_LIMIT: given.get("max_episode_steps", getattr(env.spec, "max_episode_steps", None))}]]
