"""An agent of a fleet."""

import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from medianrl.algorithms.catalogue import find_algorithm
from medianrl.core.errors import refuse_unknown, require_grpc
from medianrl.core.signals import exit_on_sigterm
from medianrl.learners.outgoing import OUTGOING
from medianrl.models.model import Policy
from medianrl.models.module import find_factory, is_built_in
from medianrl.options.commands import AGENT_OPTIONS, Joining
from medianrl.options.plugins import asks_to_stop, build_named, check_callback
from medianrl.options.schema import Options
from medianrl.storage.agent_folder import AgentFolder, claimed
from medianrl.transport.grpc.agent import Agent, checked_attack, longest_call
from medianrl.transport.grpc.sites import Environment

if TYPE_CHECKING:
    from medianrl.transport.grpc.certificates import Identity
    from medianrl.transport.grpc.client import Client


@dataclass(frozen=True)
class Membership:
    """What `join` returns, and what its callback gets after each report."""

    agent: int
    """The number that the server gave it, or -1 if it never reached one."""
    reports: int = 0
    round: int = 0
    """Of the latest report."""
    mean_return: float = float("nan")
    """Of that report's episodes."""
    policy: Policy | None = None
    """The server's latest: the trained one, if this agent was idle when the run ended."""
    finished: bool = False
    """Whether the server has said that it is done."""


@exit_on_sigterm()
def join(
    address: str,
    *,
    callback: Callable[[Membership], object] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Membership:
    """Work for the server at HOST:PORT until it is done, `stop` is set or `callback` returns True.

    It takes `credentials`, `env`, and the other options in docs/reference/fleet.md. It may run on any thread.
    """
    require_grpc()
    check_callback(callback)
    refuse_unknown("option", options, [*AGENT_OPTIONS, *Joining.model_fields])
    own = Options.check({name: options.pop(name, None) for name in AGENT_OPTIONS} | {"agents": 1})
    joining, _ = checked_joining(address, options)
    latest, leaving = Membership(-1), threading.Event()

    def on_report(round: int, mean_return: float) -> None:
        nonlocal latest
        latest = Membership(agent.number, latest.reports + 1, round, mean_return, agent.policy)
        if callback and asks_to_stop(callback(latest)):
            leaving.set()

    client = connect(joining, lambda: leaving.is_set() or bool(stop and stop.is_set()))
    with (
        claimed(joining.out) as out,
        closing(Agent(Environment(own, joining.workers), joining, AgentFolder(out), on_report)) as agent,
    ):
        while (finished := client.run(agent)) and joining.stay:
            agent.conclude()
    return replace(latest, agent=agent.number, policy=agent.policy, finished=finished)


def checked_joining(address: str, options: Mapping[str, Any]) -> tuple[Joining, Identity]:
    """Mistakes show before any server is found."""
    from medianrl.transport.grpc.certificates import load_identity

    joining = Joining.check({**options, "address": address})
    if joining.policy is not None and not is_built_in(joining.policy):
        find_factory(joining.policy)
    if joining.algorithm is not None:
        find_algorithm(Options.check({"algorithm": joining.algorithm}).algorithm)
    if joining.outgoing is not None:
        build_named("outgoing", Options.check({"outgoing": joining.outgoing}).outgoing, OUTGOING)
    attack = None if joining.attack is None else checked_attack(joining.attack)
    identity = load_identity(joining.credentials, "agent")
    return joining.model_copy(update={"attack": attack, "credentials": identity.folder}), identity


def connect(joining: Joining, stopping: Callable[[], bool]) -> Client:
    from medianrl.transport.grpc.certificates import load_identity
    from medianrl.transport.grpc.client import Client

    identity = load_identity(joining.credentials, "agent")
    identity = identity._replace(server_name=joining.server_name or identity.server_name)
    return Client(joining.address, identity, longest_call(joining.memory), joining.patience, stopping)
