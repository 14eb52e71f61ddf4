"""The algorithms that a run can name, and the user's own."""

import inspect
from collections import defaultdict
from difflib import get_close_matches
from itertools import filterfalse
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
from medianrl.learners.base import Learner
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

_HOOKS = {"follow", "with_defaults", "learner_type", "weigh"}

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
    _check_parts(kind)
    if not keywords:
        return kind
    learners, own = _own_options(kind.learner_type), _own_options(kind)
    for name in keywords.keys() - learners.keys() - own.keys():
        if hasattr(kind, name) or hasattr(kind.learner_type, name):
            raise InputError(
                f"algorithm {label(kind)}: to be an option, {name} needs a type, as in {name}: float = 1.0"
            )
    try:
        checked = create_model("Own", __base__=Checked, **learners | own).check(keywords)
    except InputError as error:
        raise InputError(f"algorithm {label(kind)}: {error}") from None
    values = {name: getattr(checked, name) for name in keywords}
    learner = _with_attributes(kind.learner_type, {name: values[name] for name in values.keys() & learners})
    return _with_attributes(kind, values | {"learner_type": learner})


def _check_parts(kind: type[Algorithm]) -> None:
    """A misspelt part would leave the built-in algorithm to run under the user's name."""
    owner = f"algorithm {label(kind)}"
    base = next(each for each in kind.__mro__ if _is_ours(each) and issubclass(each, Algorithm))
    if "learner" in vars(kind):
        raise InputError(f"{owner}: give the learner's class as learner_type, not as learner")
    if not (isinstance(kind.learner_type, type) and issubclass(kind.learner_type, Learner)):
        raise InputError(f"{owner}: learner_type must be a subclass of a learner in medianrl.plugins")
    if base is not Algorithm and kind.learner_type.plays_segments != (usual := base.learner_type).plays_segments:
        raise InputError(f"{owner}: a subclass of {base.__name__} needs a learner like {usual.__name__}")
    for own in filterfalse(_is_ours, (kind, kind.learner_type)):
        parts = [name for name in vars(own) if callable(getattr(own, name))]
        for hook in _HOOKS - vars(own).keys():
            for name in get_close_matches(hook, parts, 1, 0.9):
                raise InputError(f"{owner}: nothing calls {name}; did you mean {hook!r}?")


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("medianrl.")


def _own_options(kind: type) -> dict[str, Any]:
    """Each one's type and default."""
    return {
        name: (annotation, getattr(kind, name))
        for owner in reversed(kind.__mro__)
        if not _is_ours(owner)
        for name, annotation in inspect.get_annotations(owner, eval_str=True).items()
        if hasattr(kind, name) and not name.startswith("_") and ClassVar not in (annotation, get_origin(annotation))
    }


def _with_attributes[Kind](kind: type[Kind], values: dict[str, Any]) -> type[Kind]:
    return type(kind.__name__, (kind,), values | {"__module__": kind.__module__}) if values else kind


def is_built_in(algorithm: Any) -> bool:
    return isinstance(algorithm, str) and algorithm in ALGORITHMS


def foreign_to(kind: type[Algorithm]) -> dict[str, str]:
    """The options that it does not read, each with the algorithms that do."""
    owners = defaultdict[str, list[str]](list)
    for owner, other in ALGORITHMS.items():
        for name in set(other.own_options).difference(kind.own_options):
            owners[name].append(owner)
    return {name: " or ".join(owners[name]) for name in sorted(owners)}


def foreign_options(algorithm: Any) -> dict[str, str]:
    """`foreign_to`, as far as it is known without importing what a run folder names."""
    return foreign_to(ALGORITHMS[algorithm]) if is_built_in(algorithm) else {}


def algorithms_with(ability: str) -> str:
    """For a message, such as "a or b"."""
    return " or ".join(name for name, kind in ALGORITHMS.items() if getattr(kind, ability))
