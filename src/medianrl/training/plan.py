"""From options to the pieces of a run. Whatever cannot work is refused here, before any work."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.defence import Defence, _defence
from medianrl.algorithms.ensemble import Ensemble, draw_members
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.algorithms.optimizers import choose_optimizer
from medianrl.algorithms.variance_reduced import PUBLISHED, ByzPG, FedPGBR, Sampling, ServerSampler
from medianrl.attacks.adversary import Adversary
from medianrl.core import machine
from medianrl.core.errors import InputError, NotApplicable, require
from medianrl.core.spaces import Box
from medianrl.core.streams import generator
from medianrl.envs.catalogue import open_task
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.learners.critic import equations_size
from medianrl.learners.reinforce import Learner
from medianrl.models.mlp import Architecture
from medianrl.models.model import Policy
from medianrl.models.passes import UNITS
from medianrl.models.start import first_architecture, first_policy, given_policy
from medianrl.options.plugins import refuse_placeholders
from medianrl.options.schema import Options, foreign_options
from medianrl.sampling.compiled import bytes_per_lane
from medianrl.sampling.evaluation import check_fit, check_simulator, open_simulator
from medianrl.sampling.sampler import GROUP_LIMIT, Simulator
from medianrl.storage.policy_file import read_layers

_MOST_EPISODES_PER_ROUND = 1_000_000_000
_SCALED_CLIP, _CERTIFIED_CLIP = 10.0, 1.0
# A certified run's default budget allows about this many steps: some minutes' worth at most.
_COMPILED_STEPS, _PYTHON_STEPS = 5_000_000_000, 20_000_000

_WITH_CRITIC = ("gm-fedreinforce", "ensemble")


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


def idle_options(options: Options, task: Task) -> dict[str, str]:
    """The options that can have no effect on this run, each with the reason."""
    idle = {
        name: f"is an option of the algorithm {owner}, not of {options.algorithm}"
        for name, owner in foreign_options(options.algorithm).items()
    }
    no_reals, unscaled = "the observations hold no real numbers", options.scale_observations is False
    new_softmax = options.init is None and not isinstance(task.actions, Box)
    for name, is_idle, reason in [
        ("trace", options.trace != 1 and not options.critic, "there is no critic; give critic too"),
        ("scale_observations", options.scale_observations and not task.observations.reals, no_reals),
        ("observation_clip", not task.observations.reals, no_reals),
        ("scaling", options.scaling != "total" and unscaled, "scale_observations is off"),
        ("exploration", new_softmax, "a new softmax policy is uniform at any temperature"),
        ("attackers", options.attackers != "fixed" and options.given("byzantine") is None, "byzantine is not given"),
        ("one_instance", options.one_instance and isinstance(task, CompiledTask), "a compiled task has no instances"),
    ]:
        if is_idle:
            idle[name] = f"has no effect, since {reason}"
    return idle


def refuse_idle(idle: Mapping[str, str], given: Iterable[str]) -> None:
    for name in sorted(idle.keys() & given):
        raise InputError(f"{name}: {idle[name]}")


def resolve(options: Options, task: Task, given: Policy | None) -> Options:
    options = options.without(foreign_options(options.algorithm))
    if options.algorithm == "ensemble" and options.groups > options.agents:
        raise NotApplicable(f"groups: {options.groups} is more than the {options.agents} agents")
    if isinstance(task, TabularTask):
        options = options.with_defaults(gamma=task.mdp.gamma)
    options = options.with_defaults(**PUBLISHED.get(options.algorithm, {}))
    if options.algorithm == "gm-fedreinforce":
        # A quorum below a majority asks for steps on fewer reports than stand-ins would ever allow.
        guarded = options.aggregator == "geometric-median" and 2 * (options.quorum or options.agents) > options.agents
        options = options.with_defaults(stand_ins=guarded, max_kl=_max_kl(options))
    if options.critic and (options.estimator != "standardised" or options.algorithm not in _WITH_CRITIC):
        raise InputError(f"critic: needs the estimator standardised, and the algorithm {' or '.join(_WITH_CRITIC)}")
    if options.critic:
        options = options.with_defaults(baseline=False)
    options = options.with_defaults(horizon=task.horizon)
    has_reals = task.observations.reals > 0
    if given:
        shape = given.architecture
        options = options.with_defaults(hidden=shape.hidden, observation_clip=shape.clip)
        # A new scaling can be undone in the first layer, unless the inputs are clipped in between.
        rescalable = has_reals and bool(options.max_kl) and not options.observation_clip
        options = options.with_defaults(scale_observations=rescalable)
    if task.has_states:
        options = options.with_defaults(hidden=())
    if isinstance(task, TabularTask):
        if options.algorithm == "ensemble":
            raise NotApplicable("algorithm: an ensemble does not run on a tabular MDP")
        if options.hidden:
            raise InputError("hidden: a tabular MDP's policy is a table, without hidden layers")

    if options.algorithm == "certified":
        steps = _COMPILED_STEPS if isinstance(task, CompiledTask) else _PYTHON_STEPS
        options = options.with_defaults(
            hidden=(),
            estimator="gpomdp",
            baseline=False,
            momentum=0.0,
            scale_observations=False,
            observation_clip=_CERTIFIED_CLIP if has_reals else None,
            tolerate=(options.agents - 1) // 2,
            budget=max(steps // (options.agents * task.horizon), options.episodes),
        )
        if (options.budget or 0) < options.episodes:
            raise InputError(f"budget: {options.budget} is less than the first batch of {options.episodes} episodes")
        return options

    options = options.with_defaults(scale_observations=has_reals, step_size=_step_size(options))
    return options.with_defaults(observation_clip=_SCALED_CLIP if options.scale_observations and not given else None)


def _max_kl(options: Options) -> float:
    """A step size above any preset's asks for large steps."""
    return 0.0 if options.init is None else 0.5 if (options.step_size or 0) > 0.02 else 0.002


def _step_size(options: Options) -> float:
    """Every weight moves about this far, so a wider layer's output moves farther. The others move it less."""
    size = min(0.16 / max(options.hidden), 0.01) if options.hidden else 0.05
    return size if options.optimizer == "rmsprop" else 2 * size


def choose_server(
    options: Options, task: Task, architecture: Architecture, sample: Sampling
) -> tuple[Algorithm, Defence]:
    if options.algorithm == "certified":
        from medianrl.algorithms.certified import (
            Certified,  # SciPy is slow to import
            certified_constants,
        )

        constants = certified_constants(options, task, architecture)
        return Certified(options, defence := _defence(options, options.agents), constants), defence
    optimizer = choose_optimizer(options.optimizer, architecture)
    if (members := draw_members(options)) is not None:
        defence = _defence(options, options.agents // options.groups)
        return Ensemble(FedReinforce(options, architecture, defence, optimizer), members), defence
    defence = _defence(options, options.agents)
    if rival := {"fedpg-br": FedPGBR, "byzpg": ByzPG}.get(options.algorithm):
        return rival(options, architecture, defence, optimizer, sample), defence
    return FedReinforce(options, architecture, defence, optimizer), defence
