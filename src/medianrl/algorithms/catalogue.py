"""The algorithms that a run can name."""

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.certified import Certified
from medianrl.algorithms.ensemble import EnsembleTraining
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.algorithms.variance_reduced import ByzPG, FedPGBR

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gm-fedreinforce": FedReinforce,
    "certified": Certified,
    "fedpg-br": FedPGBR,
    "byzpg": ByzPG,
    "ensemble": EnsembleTraining,
}


def foreign_options(algorithm: str) -> dict[str, str]:
    """The options that `algorithm` does not read, each with the first algorithm that does."""
    owners = {name: owner for owner, kind in reversed(ALGORITHMS.items()) for name in kind.own_options}
    return {name: owner for name, owner in owners.items() if name not in ALGORITHMS[algorithm].own_options}


def algorithms_with(ability: str) -> str:
    """For a message, such as "a or b"."""
    return " or ".join(name for name, kind in ALGORITHMS.items() if getattr(kind, ability))
