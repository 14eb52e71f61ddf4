"""From options to the pieces of a run. Whatever cannot work is refused here, before any work."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.catalogue import algorithms_with, find_algorithm, foreign_to, with_algorithm
from medianrl.algorithms.root import ServerPlayer
from medianrl.attacks.adversary import Adversary
from medianrl.core import machine
from medianrl.core.errors import InputError, NotApplicable, require
from medianrl.core.spaces import Box
from medianrl.core.streams import generator
from medianrl.envs.catalogue import open_task
from medianrl.envs.compiled import CompiledTask
from medianrl.envs.tabular import TabularTask
from medianrl.envs.task import Task
from medianrl.learners.base import Learner, memory_needs
from medianrl.learners.wrapping import wrapped
from medianrl.models.ensemble import Ensemble, single_network
from medianrl.models.mlp import MLP
from medianrl.models.model import Model, Policy
from medianrl.models.module import Module, is_built_in, ready_to_run
from medianrl.models.start import can_rescale, first_model, first_policy, new_network
from medianrl.options.plugins import label, refuse_placeholders
from medianrl.options.schema import PLUG_INS, Options
from medianrl.sampling.evaluation import can_play, check_fit, open_sampler
from medianrl.training.evaluator import Evaluator
from medianrl.training.warm_start import network_options, starting_policy
from medianrl.transport.base import LocalTransport, Transport

_MOST_EPISODES_PER_ROUND = 1_000_000_000


@dataclass(frozen=True)
class Plan:
    """The pieces of a run. It may hold environments open, so use it in a `with` block."""

    options: Options
    """With every default filled in."""
    task: Task
    policy: Policy
    """The one to start from."""
    algorithm: Algorithm
    learner: Learner
    """The algorithm's, with any local steps and any `outgoing`."""
    adversary: Adversary
    evaluator: Evaluator
    server_player: ServerPlayer
    shut_out: frozenset[int] = frozenset()
    """The agents of a run without end that no longer count."""

    def simulate(self) -> Transport:
        """The transport to simulated agents: on this machine, or on Ray."""
        if self.options.forever:
            raise InputError("forever: is for serve; a simulated run needs an end")
        if self.options.ray:
            from medianrl.transport.ray import RayTransport

            return RayTransport(self.options, self.task, self.learner)
        return LocalTransport(self.learner, open_sampler(self.task, self.options.workers or machine.cores()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for piece in (self.algorithm, self.adversary, self.evaluator, self.server_player, self.task):
            piece.close()


def make_plan(options: Options, resumed: Policy | None = None, task: Task | None = None) -> Plan:
    """`resumed` takes the place of the policy that the options would start from, and `task` that of their `env`."""
    refuse_placeholders(options, *PLUG_INS, "pre_aggregation", "policy", *() if resumed else ["init"])
    for name in ("byzantine", "quorum"):
        if (count := getattr(options, name) or 0) > options.agents:
            raise InputError(f"{name}: {count} is more than the {options.agents} agents")
    if options.agents * options.episodes > _MOST_EPISODES_PER_ROUND:
        raise InputError(f"episodes: agents x episodes must be at most {_MOST_EPISODES_PER_ROUND:,}")
    if options.forever and options.participation < 1:
        raise InputError("participation: a run without end asks all its members; use quorum to step on fewer")
    if options.tensorboard:
        require("tensorboardX", "tensorboard")
        if not options.out:
            raise InputError("tensorboard: needs a run folder; give out")
    if options.ray:
        from medianrl.transport.ray import check_address

        if options.one_instance:
            raise InputError("one_instance: keeps each agent's environment in this process, so it cannot run on Ray")
        check_address(options.ray)
    with ExitStack() as on_refusal:
        task = task or open_task(options)
        on_refusal.callback(task.close)
        plan = _assemble(options, task, resumed)
        on_refusal.pop_all()
    return plan


def _assemble(options: Options, task: Task, resumed: Policy | None) -> Plan:
    options = with_algorithm(options, task)
    given, kind = None, find_algorithm(options.algorithm)
    refuse_idle(idle_options(options, task), options.direct())
    if options.action_masks is None and not resumed and task.gives_masks():
        options = options.with_defaults(action_masks=True)
    # A network that exists already, or whose shape the user's code decides, sets the defaults that depend on it.
    network: MLP | Module | None = None
    if resumed:
        check_fit(resumed, task, "the run's policy")
        resumed = ready_to_run(resumed, options.policy, options.torch_device)
        network = resumed.model.member if isinstance(resumed.model, Ensemble) else single_network(resumed, "resume")
    elif options.init is not None:
        network = single_network(given := starting_policy(options, task), "init")
    elif options.policy is not None and not is_built_in(options.policy):
        network = new_network(options, task)
    is_module = isinstance(network, Module) or options.policy is not None
    if is_module and (not kind.takes_modules or isinstance(task, TabularTask)):
        raise NotApplicable(
            f"policy: a PyTorch network needs the algorithm {algorithms_with('takes_modules')}, and no tabular MDP"
        )
    options = _with_defaults(kind, options, task, network)
    model = first_model(options, network or new_network(options, task), given is not None)
    _check_memory(options, task, model)

    new_policy = partial(first_policy, options, model, given, generator(options.seed, "parameters"))
    policy = resumed or kind.first_policy(options, new_policy)
    algorithm = kind.build(options, task, policy.model)
    if options.scale_observations and not kind.scales_observations:
        raise InputError(f"scale_observations: needs the algorithm {algorithms_with('scales_observations')}")
    if not options.forever:  # that fleet's quorum follows its size
        options = options.with_defaults(quorum=algorithm.defence.quorum)
    _check_evaluation(options, task, algorithm.learner)
    helpers = Adversary(options, algorithm.model, task), Evaluator(options, task), ServerPlayer(task, algorithm.learner)
    return Plan(options, task, policy, algorithm, wrapped(algorithm.learner, options), *helpers)


def _check_evaluation(options: Options, task: Task, learner: Learner) -> None:
    if not (every := options.evaluate_every):
        return
    if not can_play(task):
        raise InputError("evaluate_every: plays episodes on the server, so give env in place of spaces")
    if options.forever and every < 1:
        raise InputError("evaluate_every: the run has no end, so give a number of rounds")
    if options.one_instance and learner.plays_segments and every < options.rounds:
        raise InputError("evaluate_every: with one_instance, it would break off the episodes that are under way")


def _with_defaults(kind: type[Algorithm], options: Options, task: Task, network: MLP | Module | None) -> Options:
    """Those of the task and of a known network come first, then the algorithm's, then the general ones."""
    scalable = kind.scales_observations and task.observations.reals > 0
    options = options.without(foreign_to(kind)).with_defaults(horizon=task.horizon)
    if network:
        options = options.without(["hidden"]).with_defaults(**network_options(network), observation_clip=network.clip)
        options = options.with_defaults(action_masks=network.masked or None)
    if task.has_states and options.policy is None:
        options = options.with_defaults(hidden=())
    if isinstance(task, TabularTask):
        options = options.with_defaults(gamma=task.mdp.gamma)
        if options.hidden:
            raise InputError("hidden: a tabular MDP's policy is a table, without hidden layers")

    if not isinstance(filled := kind.with_defaults(options, task), Options):
        raise InputError(f"algorithm {label(kind)}: with_defaults must return the options")
    options = filled.with_defaults(audit=False)

    if options.audit and not kind.takes_audit:
        raise InputError(f"audit: needs the algorithm {algorithms_with('takes_audit')}")
    if options.critic and (options.estimator != "standardised" or not kind.takes_critic):
        raise InputError(
            f"critic: needs the estimator standardised, and the algorithm {algorithms_with('takes_critic')}"
        )
    if options.critic:
        options = options.with_defaults(baseline=False)
    if options.init is not None:
        return options.with_defaults(scale_observations=scalable and can_rescale(options, network))
    options = options.with_defaults(scale_observations=scalable)
    return options.with_defaults(observation_clip=kind.input_bound(options) if options.scale_observations else None)


def _check_memory(options: Options, task: Task, model: Model) -> None:
    episodes, workers = max(options.episodes, options.budget or 0), options.workers or machine.cores()
    needs = memory_needs(
        model, task, task.horizon, options.agents, episodes, options.critic, workers, options.segment or 0
    )
    need, free = sum(needs.values()), machine.free_memory()
    if need > free:
        cause = max(needs, key=needs.__getitem__)
        raise InputError(f"{cause} would take about {need / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free")


def idle_options(options: Options, task: Task) -> dict[str, str]:
    """The options that can have no effect on this run, each with the reason."""
    options = with_algorithm(options, task)
    idle = {
        name: f"is an option of {owners}, not of {label(options.algorithm)}"
        for name, owners in foreign_to(find_algorithm(options.algorithm)).items()
    }
    no_reals, unscaled = "the observations hold no real numbers", options.scale_observations is False
    new_softmax = options.init is None and not isinstance(task.actions, Box)
    is_own = options.policy is not None and not is_built_in(options.policy)
    is_compiled, forgets = (options.init is None and options.policy in kinds for kinds in ([None], [None, "cnn"]))
    for name, is_idle, reason in [
        *((name, is_own, "your module decides its own layers") for name in ("hidden", "activation")),
        ("torch_device", is_compiled and options.torch_device != "cpu", "policy names no PyTorch network"),
        ("unroll", forgets and options.unroll != Options().unroll and "unroll" not in idle, "there is no memory"),
        ("action_masks", options.action_masks and isinstance(task.actions, Box), "the actions are real numbers"),
        ("action_masks", options.action_masks and isinstance(task, CompiledTask), "a compiled task gives no masks"),
        (
            "trace",
            options.trace != 1 and not options.critic and "critic" not in idle,
            "there is no critic; give critic too",
        ),
        ("scale_observations", options.scale_observations and not task.observations.reals, no_reals),
        ("observation_clip", not task.observations.reals, no_reals),
        ("scaling", options.scaling != "total" and unscaled, "scale_observations is off"),
        ("exploration", new_softmax, "a new softmax policy is uniform at any temperature"),
        ("attackers", options.attackers != "fixed" and options.given("byzantine") is None, "byzantine is not given"),
        ("secret_coins", options.secret_coins and options.given("byzantine") is None, "byzantine is not given"),
        ("curve_episodes", options.curve_episodes != 20 and not options.evaluate_every, "evaluate_every is not given"),
        ("greedy", options.greedy and not options.evaluate_every, "evaluate_every is not given"),
        ("log_info", options.log_info and isinstance(task, CompiledTask), "a compiled task gives no info"),
        *((name, options.forever, "the run has no end") for name in ("rounds", "steps_per_agent", "target_return")),
        ("schedule", options.forever and options.schedule != "constant", "the run has no end"),
        ("one_instance", options.one_instance and isinstance(task, CompiledTask), "a compiled task has no instances"),
    ]:
        if is_idle:
            idle[name] = f"has no effect, since {reason}"
    return idle


def refuse_idle(idle: Mapping[str, str], given: Iterable[str]) -> None:
    for name in sorted(idle.keys() & given):
        raise InputError(f"{name}: {idle[name]}")
