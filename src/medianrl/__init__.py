"""Federated reinforcement learning that withstands failing and lying agents."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medianrl.core import __version__ as __version__

if TYPE_CHECKING:
    from medianrl.aggregators.median import geometric_median as geometric_median
    from medianrl.aggregators.median import solve_median as solve_median
    from medianrl.core.errors import AgentFailure as AgentFailure
    from medianrl.core.errors import InputError as InputError
    from medianrl.core.errors import NoQuorum as NoQuorum
    from medianrl.envs.mdp import TabularMDP as TabularMDP
    from medianrl.experiments.benchmark import benchmark as benchmark
    from medianrl.experiments.folder import load_sweep as load_sweep
    from medianrl.experiments.report import report as report
    from medianrl.experiments.reproduce import reproduce as reproduce
    from medianrl.experiments.results import Sweep as Sweep
    from medianrl.experiments.sweep import sweep as sweep
    from medianrl.models.model import Policy as Policy
    from medianrl.storage.policy_file import load_policy as load_policy
    from medianrl.storage.spaces_file import write_spaces as write_spaces
    from medianrl.training.cloning import clone as clone
    from medianrl.training.device import Device as Device
    from medianrl.training.join import join as join
    from medianrl.training.loop import resume as resume
    from medianrl.training.loop import train as train
    from medianrl.training.operations import rollback as rollback
    from medianrl.training.operations import status as status
    from medianrl.training.run import Run as Run
    from medianrl.training.run import certify as certify
    from medianrl.training.run import load_run as load_run
    from medianrl.training.serve import serve as serve
    from medianrl.transport.grpc.enrolment import credentials as credentials

# Imported on first use, so that `medianrl --help` does not wait for Numba.
_HOMES = {
    "AgentFailure": "core.errors",
    "Device": "training.device",
    "InputError": "core.errors",
    "NoQuorum": "core.errors",
    "Policy": "models.model",
    "Run": "training.run",
    "Sweep": "experiments.results",
    "TabularMDP": "envs.mdp",
    "benchmark": "experiments.benchmark",
    "certify": "training.run",
    "clone": "training.cloning",
    "credentials": "transport.grpc.enrolment",
    "geometric_median": "aggregators.median",
    "join": "training.join",
    "load_policy": "storage.policy_file",
    "load_run": "training.run",
    "load_sweep": "experiments.folder",
    "report": "experiments.report",
    "reproduce": "experiments.reproduce",
    "resume": "training.loop",
    "rollback": "training.operations",
    "serve": "training.serve",
    "solve_median": "aggregators.median",
    "status": "training.operations",
    "sweep": "experiments.sweep",
    "train": "training.loop",
    "write_spaces": "storage.spaces_file",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'medianrl' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"medianrl.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
