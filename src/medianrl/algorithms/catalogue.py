"""The algorithms that a run can name, and the user's own."""

import inspect
from typing import Any, ClassVar, get_origin

from pydantic import create_model

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.certified import Certified
from medianrl.algorithms.decbyzpg import DecByzPG
from medianrl.algorithms.ensemble import EnsembleTraining
from medianrl.algorithms.fedreinforce import EPISODIC, SAVINGS, FedReinforce
from medianrl.algorithms.ppo import PPO
from medianrl.algorithms.res_nharpg import ResNHARPG
from medianrl.algorithms.variance_reduced import ByzPG, FedPGBR
from medianrl.core.errors import InputError
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.task import Task
from medianrl.options.parsing import Checked
from medianrl.options.plugins import find_named, label
from medianrl.options.schema import Options

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gm-fedreinforce": FedReinforce,
    "ppo": PPO,
    "certified": Certified,
    "fedpg-br": FedPGBR,
    "byzpg": ByzPG,
    "res-nharpg": ResNHARPG,
    "decbyzpg": DecByzPG,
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
_SIZE_AND_LEARNING -= {"stand_ins", "guard", "forever", *SAVINGS}


def with_algorithm(options: Options, task: Task) -> Options:
    """With the default algorithm: the thrifty one where steps are counted or slow."""
    is_slow = not isinstance(task, CompiledTask) and all(options.given(name) is None for name in _SIZE_AND_LEARNING)
    is_meant = any(options.given(name) is not None for name in {*PPO.own_options} - {*FedReinforce.own_options})
    is_meant |= options.forever and all(options.given(name) is None for name in EPISODIC)
    return options.with_defaults(
        algorithm="ppo" if options.steps_per_agent or is_slow or is_meant else "gm-fedreinforce"
    )


def find_algorithm(given: Any) -> type[Algorithm]:
    """A user's class takes its own options as attributes: those that it, or its learner, annotates and sets."""
    if is_built_in(given):
        return ALGORITHMS[given]
    kind, keywords = find_named("algorithm", given, {})
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise InputError(f"algorithm: {label(given)} must be a subclass of one in medianrl.plugins")
    if missing := sorted(kind.__abstractmethods__):
        raise InputError(f"algorithm: {label(given)} lacks the method {missing[0]}")
    if not keywords:
        return kind
    learners, own = _own_options(kind.learner_type), _own_options(kind)
    try:
        checked = create_model("Own", __base__=Checked, **learners | own).check(keywords)
    except InputError as error:
        raise InputError(f"algorithm {label(kind)}: {error}") from None
    values = {name: getattr(checked, name) for name in keywords}
    learner = _with_attributes(kind.learner_type, {name: values[name] for name in values.keys() & learners})
    return _with_attributes(kind, values | {"learner_type": learner})


def _own_options(kind: type) -> dict[str, Any]:
    """Each one's type and default."""
    return {
        name: (annotation, getattr(kind, name))
        for owner in reversed(kind.__mro__)
        if not owner.__module__.startswith("medianrl.")
        for name, annotation in inspect.get_annotations(owner, eval_str=True).items()
        if hasattr(kind, name) and not name.startswith("_") and ClassVar not in (annotation, get_origin(annotation))
    }


def _with_attributes[Kind](kind: type[Kind], values: dict[str, Any]) -> type[Kind]:
    return type(kind.__name__, (kind,), values | {"__module__": kind.__module__}) if values else kind


def is_built_in(algorithm: Any) -> bool:
    return isinstance(algorithm, str) and algorithm in ALGORITHMS


def foreign_to(kind: type[Algorithm]) -> dict[str, str]:
    """The options that it does not read, each with the first algorithm that does."""
    owners = {name: owner for owner, other in reversed(ALGORITHMS.items()) for name in other.own_options}
    return {name: owner for name, owner in owners.items() if name not in kind.own_options}


def foreign_options(algorithm: Any) -> dict[str, str]:
    """`foreign_to`, as far as it is known without importing what a run folder names."""
    return foreign_to(ALGORITHMS[algorithm]) if is_built_in(algorithm) else {}


def algorithms_with(ability: str) -> str:
    """For a message, such as "a or b"."""
    return " or ".join(name for name, kind in ALGORITHMS.items() if getattr(kind, ability))
