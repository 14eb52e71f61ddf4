"""The algorithms that a run can name."""

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.certified import Certified
from medianrl.algorithms.ensemble import EnsembleTraining
from medianrl.algorithms.fedreinforce import EPISODIC, FedReinforce
from medianrl.algorithms.ppo import PPO
from medianrl.algorithms.variance_reduced import ByzPG, FedPGBR
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.options.schema import Options

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gm-fedreinforce": FedReinforce,
    "ppo": PPO,
    "certified": Certified,
    "fedpg-br": FedPGBR,
    "byzpg": ByzPG,
    "ensemble": EnsembleTraining,
}

# Whoever gives one of these without a budget of steps has GM-FedREINFORCE's rounds of episodes in mind.
_SIZE_AND_LEARNING = {
    *FedReinforce.own_options,
    "rounds",
    "gamma",
    "trace",
    "step_bonus",
    "hidden",
    "init",
    "exploration",
}
_SIZE_AND_LEARNING -= {"stand_ins", "guard", "forever"}


def with_algorithm(options: Options, task: Task) -> Options:
    """With the default algorithm: the thrifty one where steps are counted or slow."""
    is_slow = not isinstance(task, CompiledTask) and all(options.given(name) is None for name in _SIZE_AND_LEARNING)
    is_meant = any(options.given(name) is not None for name in {*PPO.own_options} - {*FedReinforce.own_options})
    is_meant |= options.forever and all(options.given(name) is None for name in EPISODIC)
    return options.with_defaults(
        algorithm="ppo" if options.steps_per_agent or is_slow or is_meant else "gm-fedreinforce"
    )


def foreign_options(algorithm: str) -> dict[str, str]:
    """The options that `algorithm` does not read, each with the first algorithm that does."""
    owners = {name: owner for owner, kind in reversed(ALGORITHMS.items()) for name in kind.own_options}
    return {name: owner for name, owner in owners.items() if name not in ALGORITHMS[algorithm].own_options}


def algorithms_with(ability: str) -> str:
    """For a message, such as "a or b"."""
    return " or ".join(name for name, kind in ALGORITHMS.items() if getattr(kind, ability))
