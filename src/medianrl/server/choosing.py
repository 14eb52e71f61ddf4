"""From options to the server's algorithm and its defence."""

from bisect import bisect_left

from medianrl.aggregators.rules import build_rule
from medianrl.config import Options
from medianrl.envs.task import Task
from medianrl.errors import InputError, NotApplicable
from medianrl.named import label
from medianrl.policies.architecture import Architecture
from medianrl.server.algorithm import Algorithm
from medianrl.server.defence import Defence
from medianrl.server.ensemble import Ensemble
from medianrl.server.fedreinforce import FedReinforce
from medianrl.server.optimizers import choose_optimizer
from medianrl.server.variance_reduced import ByzPG, FedPGBR, Sampling
from medianrl.streams import draw_members


def _defence(options: Options, agents: int) -> Defence:
    """For `agents` reports: in an ensemble, those of its smallest group."""
    rule = build_rule(options.aggregator, options.pre_aggregation)
    name, most = " then ".join([*options.pre_aggregation, label(options.aggregator)]), rule.most_liars(agents)
    if most < 0:
        raise NotApplicable(f"aggregator: {name} cannot run on {agents} agents")
    needed = options.tolerate or 0
    if needed > most:
        raise NotApplicable(f"tolerate: {name} withstands at most {most} liars among {agents} agents, not {needed}")
    tolerate = most if options.tolerate is None else options.tolerate
    rule.check_size(agents, tolerate)

    def fewest_rows(liars: int) -> int:
        return bisect_left(range(agents + 1), liars, 1, key=rule.most_liars)

    least = agents - tolerate if options.algorithm == "certified" else fewest_rows(0)
    quorum = options.quorum or max(agents // 2 + 1, fewest_rows(0 if options.stand_ins else needed), least)
    if quorum > agents:
        raise InputError(f"quorum: {quorum} is more than the {agents} agents of a group")
    if quorum < least:
        raise InputError(f"quorum: {options.algorithm} with {name} needs at least {least} reports, not {quorum}")
    return Defence(rule, tolerate, options.seed, quorum, agents if options.stand_ins else 0)


def choose_server(
    options: Options, task: Task, architecture: Architecture, sample: Sampling
) -> tuple[Algorithm, Defence]:
    if options.algorithm == "certified":
        from medianrl.server.certified import Certified  # SciPy is slow to import
        from medianrl.theory.assumptions import certified_constants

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
