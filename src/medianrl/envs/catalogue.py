"""From the option `env` to a task."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from medianrl.core.errors import InputError, unknown_name
from medianrl.envs.acrobot import ACROBOT
from medianrl.envs.cartpole import CARTPOLE
from medianrl.envs.compiled import CompiledEnv, compiled_task
from medianrl.envs.mdp import TabularMDP, read_mdp
from medianrl.envs.mountain_car import MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS
from medianrl.envs.pendulum import PENDULUM
from medianrl.envs.swingup import SWINGUP
from medianrl.envs.tabular import MDPS, tabular_task
from medianrl.envs.task import Task
from medianrl.options.plugins import find_member, import_user_module, nothing_named, refuse_placeholders
from medianrl.options.schema import Options

BUILT_IN = {
    "CartPole-v1": CARTPOLE,
    "CartPoleSwingUp-v0": SWINGUP,
    "Pendulum-v1": PENDULUM,
    "Acrobot-v1": ACROBOT,
    "MountainCar-v0": MOUNTAIN_CAR,
    "MountainCarContinuous-v0": MOUNTAIN_CAR_CONTINUOUS,
}
# Set in worker processes. If importing the environment there started a run, its workers would start others.
IN_WORKER = "MEDIANRL_WORKER"


def open_task(options: Options) -> Task:
    """The task that the options name. The caller must close it."""
    if IN_WORKER in os.environ:
        raise InputError('env: importing its module starts a run; put that under if __name__ == "__main__"')
    refuse_placeholders(options, "env", "env_args", "agent_env_args")
    env = find_env(options.env)
    arguments = [options.env_args | own for own in options.agent_env_args or [{}]]
    if _needs_gymnasiums(options, arguments):
        env = find_env(f"gymnasium:{options.env}")
    if options.agent_env_args and len(arguments) != options.agents:
        raise InputError(f"agent_env_args: has {len(arguments)} entries for {options.agents} agents")
    if isinstance(env, CompiledEnv | TabularMDP) and options.reward_bound is not None:
        raise InputError("reward_bound: is for Gymnasium environments; a compiled one declares its own rewards")
    if isinstance(env, CompiledEnv):
        return compiled_task(env, arguments, options.horizon)
    if isinstance(env, TabularMDP):
        return tabular_task(env, arguments, options.given("gamma"), options.horizon)

    from medianrl.envs.gym import gym_task  # Gymnasium is slow to import

    single_instances = options.agents * options.one_instance
    return gym_task(env, arguments, options.horizon, options.reward_bound, single_instances, options.workers)


def _needs_gymnasiums(options: Options, arguments: list[dict[str, Any]]) -> bool:
    """Whether a name that Gymnasium has too comes with something that only its version takes."""
    has_twin = isinstance(options.env, str) and options.env in BUILT_IN and not options.env.startswith("CartPole")
    for_make = any(own.keys() & {"render_mode", "max_episode_steps", "disable_env_checker"} for own in arguments)
    return has_twin and bool(options.one_instance or options.reward_bound or for_make)


def find_env(given: Any) -> Any:
    """What `given` stands for: a compiled environment, a tabular MDP, a Gymnasium registration or a factory."""
    env = _by_name(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
    if isinstance(env, CompiledEnv | TabularMDP) or callable(env) or hasattr(env, "entry_point"):
        return env
    hint = "; give a function that makes it, such as a lambda" if hasattr(env, "step") else ""
    raise InputError(f"env: must be a name, a factory, a CompiledEnv or a TabularMDP, not {type(env).__name__}{hint}")


def _by_name(name: str) -> Any:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name in MDPS:
        return MDPS[name]()
    if name.lower().endswith(".json"):
        return read_mdp(Path(name).expanduser())
    module, colon, member = name.rpartition(":")
    if module == "envpool":
        from medianrl.envs.envpool import EnvPoolEnv, check_name

        check_name(member)
        return partial(EnvPoolEnv, member)
    home = import_user_module("env", module) if colon else None
    if home and (found := find_member(home, member)) is not None:
        return found

    from gymnasium import registry

    if member in registry:
        return registry[member]
    if home and member.isidentifier():
        raise nothing_named("env", home, member)
    raise InputError(f"env: {unknown_name('environment', member, [*BUILT_IN, *MDPS, *reversed(registry)])}")
