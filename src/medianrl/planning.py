"""From options to the pieces of a run. Whatever cannot work is refused here, before any work."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from medianrl import machine
from medianrl.agent.critic import equations_size
from medianrl.agent.jobs import GROUP_LIMIT, Simulator
from medianrl.agent.reporting import Learner
from medianrl.agent.sampler import bytes_per_lane
from medianrl.agent.server_sampler import ServerSampler
from medianrl.agent.simulation import check_fit, check_simulator, open_simulator
from medianrl.attacks.adversary import Adversary
from medianrl.config import Options
from medianrl.defaults import idle_options, refuse_idle, resolve
from medianrl.envs.finding import open_task
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.errors import InputError
from medianrl.extras import require
from medianrl.policies.architecture import Architecture
from medianrl.policies.network import UNITS
from medianrl.policies.policy import Policy
from medianrl.policies.start import first_architecture, first_policy, given_policy
from medianrl.runs.policy_file import read_layers
from medianrl.server.algorithm import Algorithm
from medianrl.server.choosing import choose_server
from medianrl.spaces import Box
from medianrl.stored_options import refuse_placeholders
from medianrl.streams import generator

_MOST_EPISODES_PER_ROUND = 1_000_000_000


@dataclass(frozen=True)
class Plan:
    """It may hold environments open: use it in a `with` block."""

    options: Options
    """With every default filled in."""
    task: Task
    policy: Policy
    """The one to start from."""
    learner: Learner
    server: Algorithm
    adversary: Adversary
    workers: int
    server_sampler: ServerSampler

    def open_simulator(self) -> Simulator:
        return open_simulator(self.task, self.workers, self.options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.server_sampler.close()
        self.task.close()


def make_plan(options: Options, resumed: Policy | None = None, task: Task | None = None) -> Plan:
    """`resumed` takes the place of the policy that the options would start from, and `task` that of their `env`."""
    refuse_placeholders(options, "aggregator", "attack", *() if resumed else ["init"])
    for name in ("byzantine", "quorum"):
        if (count := getattr(options, name) or 0) > options.agents:
            raise InputError(f"{name}: {count} is more than the {options.agents} agents")
    if options.agents * options.episodes > _MOST_EPISODES_PER_ROUND:
        raise InputError(f"episodes: agents x episodes must be at most {_MOST_EPISODES_PER_ROUND:,}")
    if options.tensorboard:
        require("tensorboardX", "tensorboard")
        if not options.out:
            raise InputError("tensorboard: needs a run folder; give out")
    check_simulator(options)
    with ExitStack() as on_refusal:
        task = task or open_task(options)
        on_refusal.callback(task.close)
        plan = _assemble(options, task, resumed)
        on_refusal.pop_all()
    return plan


def _assemble(options: Options, task: Task, resumed: Policy | None) -> Plan:
    table, workers = isinstance(task, TabularTask), options.workers or machine.cores()
    given = resumed or (None if options.init is None else given_policy(_loaded(options.init), task, table))
    if given:
        check_fit(given, task, "the run's policy" if resumed else "init: the policy")
    refuse_idle(idle_options(options, task), options.direct())
    options = resolve(options, task, given)
    table = task.has_states and not options.hidden and not isinstance(task.actions, Box)
    architecture = resumed.architecture if resumed else first_architecture(options, task, given, table)
    _check_memory(options, task, architecture.member, workers)
    policy = resumed or first_policy(options, architecture, given, generator(options.seed, "parameters"))
    architecture = policy.architecture.member
    learner = Learner.from_options(options, architecture)
    server, defence = choose_server(options, task, architecture, sampler := ServerSampler(task, learner))
    options = options.with_defaults(quorum=defence.quorum)
    adversary = Adversary(options, defence, architecture.output_bias)
    return Plan(options, task, policy, learner, server, adversary, workers, sampler)


def _loaded(init: Any) -> Any:
    try:
        return read_layers(init) if isinstance(init, str | os.PathLike) else getattr(init, "policy", init)
    except InputError as error:
        raise InputError(f"init: {error}") from None


def _check_memory(options: Options, task: Task, architecture: Architecture, workers: int) -> None:
    size, rows = architecture.size, task.observations.size + sum(width + 2 * UNITS for width in architecture.widths)
    # A block holds one group or a few megabytes. Certified batches grow to whole groups.
    lanes = GROUP_LIMIT if options.algorithm == "certified" else min(max(options.episodes, 32), GROUP_LIMIT)
    steps = task.planned_steps(task.horizon)
    needs = {
        # A round holds its reports, their momentum, the attackers' view and the admitted matrix, and a rule's copy.
        f"agents, hidden: {options.agents:,} reports of {size:,} parameters": 8 * size * (8 * options.agents + 12),
        f"agents, critic: {options.agents:,} critics": 8 * 8 * options.agents * equations_size(options.critic),
        f"horizon, hidden: recording episodes of {steps:,} steps": min(workers, options.agents)
        * (lanes + 16)
        * (bytes_per_lane(rows, steps) + 8 * steps),
    }
    need, free = sum(needs.values()), machine.free_memory()
    if need > free:
        cause = max(needs, key=needs.__getitem__)
        raise InputError(f"{cause} would take about {need / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free")
