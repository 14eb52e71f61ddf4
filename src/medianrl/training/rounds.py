"""One round: from the request, through the agents and any attack, to the step and the rows of the logs."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from medianrl.algorithms import participation
from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import RETURN_FIELDS, Admitted, admit, middle
from medianrl.algorithms.guard import is_holding, reviewed, rollbacks_of, version_of
from medianrl.algorithms.root import Root, played_so_far
from medianrl.attacks.adversary import Corrupted, Target
from medianrl.core.arrays import Floats, Ints, rows_of, with_rows
from medianrl.core.errors import InputError
from medianrl.core.messages import EXCUSES, NOT_ASKED, NOT_ENROLLED, Report, Request
from medianrl.core.packing import pack
from medianrl.envs.tabular import TabularTask
from medianrl.models.model import Policy
from medianrl.options.plugins import label
from medianrl.options.schema import Options
from medianrl.storage.agent_log import AgentRows, info_column, judge
from medianrl.storage.checkpoint import Progress, Tally
from medianrl.training.plan import Plan
from medianrl.transport.base import Transport


class Round(NamedTuple):
    """What a round leaves behind: the next state, and its rows of the logs."""

    progress: Progress
    metrics: dict[str, float]
    agents: AgentRows
    failures: dict[int, str]


class _Looks(NamedTuple):
    """What a round's looks have brought. The last four are of the last look."""

    progress: Progress
    failures: dict[int, str]
    lost: dict[int, str]
    """Why each other agent has no report."""
    update: Update
    reports: Admitted
    honest: Admitted | None
    logged: dict[str, float]


def play_round(plan: Plan, transport: Transport, before: Progress, began: float) -> Round | None:
    """One round, or None if the algorithm has no budget for it."""
    if not (looks := _look_until_done(plan, transport, before)):
        return None
    options, defence, reports, (state, _, _, tally) = (
        plan.options,
        plan.algorithm.defence,
        looks.reports,
        looks.progress,
    )
    link_figures, discarded = transport.review(len(reports.agents))
    metrics = _metrics(plan, before, looks, link_figures)
    at_target = _is_at_target(plan, looks)
    if options.steps_per_agent and (own := played_so_far(state.root)[1] - played_so_far(before.server.root)[1]):
        state = state._replace(steps=state.steps + own / options.agents)
    if options.guard:
        state = reviewed(before.server, state, _with_new_returns(reports), options.agents, defence.tolerate)
        metrics |= {"version": version_of(before.server), "rollback": int(is_holding(state))}
    for key, (means, shares) in zip(options.log_info, reports.values.get("info", np.empty((0, 0, 0))).T, strict=True):
        metrics[info_column(key)] = (
            float(middle(means[shares > 0])) if 2 * (shares > 0).sum() > len(means) else math.nan
        )
    if isinstance(plan.task, TabularTask):
        metrics |= _exact_figures(plan.task, before.server.params, state.params)
    logged = looks.logged
    if plan.evaluator.is_due(before.server, state, at_target):
        policy = Policy(plan.policy.model, state.params, state.scaling)
        metrics["evaluation"] = plan.evaluator.point(policy, plan.algorithm.peers(state))
        logged = (plan.adversary.measure(policy, state.round) if policy.model is plan.algorithm.model else {}) | logged
    for figures in (looks.update.logged or {}, logged):
        for name in figures.keys() & metrics.keys():
            raise InputError(f"log: metrics.csv already has a column named {name}")
        metrics |= figures
    metrics["seconds"] = seconds = time.perf_counter() - began
    dropped = dict(Counter(tally.dropped) + Counter(discarded)) if discarded else tally.dropped
    tally = tally._replace(seconds=seconds, dropped=dropped, at_target=at_target)
    rows = judge(
        reports._replace(dropped=looks.lost), looks.update.aggregate, options.agents, defence.verdicts(state.rule)
    )
    return Round(looks.progress._replace(server=state, tally=tally), metrics, rows, looks.failures)


def _look_until_done(plan: Plan, transport: Transport, before: Progress) -> _Looks | None:
    """Most rounds take one look at the agents' reports."""
    options, algorithm, (state, agents, attack, tally) = plan.options, plan.algorithm, before
    episodes, steps, sent, dropped = tally.episodes, tally.steps, tally.bytes_sent, Counter(tally.dropped)
    failures, lost, segment = dict[int, str](), dict[int, str](), 0
    version, rollbacks, asked = version_of(state), rollbacks_of(state), participation.asked_in(options, state.round)
    is_sample = len(asked) < options.agents
    unasked = dict.fromkeys(np.setdiff1d(np.arange(options.agents), asked).tolist() if is_sample else (), NOT_ASKED)
    own = rows_of(agents, asked) if is_sample else agents
    while True:
        if (request := algorithm.request(state)) is None:
            return None
        request, segment = request._replace(version=version, rollbacks=rollbacks), segment or request.steps
        replies, learnt = plan.adversary.ask(transport.ask, request, asked, own)
        root = Root(plan.server_player, request, segment, dict(state.root))
        recalled = participation.recalled(state.last_reports, asked) if "gradient" in state.last_reports else None
        target = Target(algorithm.defence_in(request), state.rule, root, recalled)
        corrupted = plan.adversary.corrupt(
            request, replies.reports, attack, target, agents if is_sample else own, transport.ask
        )
        fresh = admit(corrupted.messages, request, options.agents)._replace(root=root)
        update, reports = _update(plan, state, request, asked, fresh, corrupted)

        state, own, attack = update.state._replace(root=root.state), learnt, corrupted.state
        episodes, steps = episodes + len(request.episodes), steps + replies.steps
        sent += _bytes_in(options, request, replies.reports)
        if not request.look:
            failures, lost = replies.failures, {}
        # Of several looks at the same experience, the first that loses an agent's report gives the reason.
        reasons = fresh.dropped | {agent: f"failed: {cause}" for agent, cause in replies.failures.items()}
        reasons |= {**replies.excused, **unasked, **dict.fromkeys(plan.shut_out, NOT_ENROLLED)}
        for agent, reason in reasons.items():
            if agent not in lost and reason not in EXCUSES:
                dropped[reason.partition(":")[0]] += 1
        lost = reasons | lost
        if state.round != before.server.round:
            break
    state = state.storable(f"algorithm {label(options.algorithm)}")
    agents = with_rows(agents, asked, own, options.agents) if is_sample else own
    progress = Progress(state, agents, attack, Tally(episodes, steps, tally.seconds, dict(dropped), False, sent))
    honest = _honest_reports(plan, request, replies.reports)
    return _Looks(progress, failures, lost, update, reports, honest, corrupted.figures)


def _metrics(plan: Plan, before: Progress, looks: _Looks, link_figures: dict[str, float]) -> dict[str, float]:
    """The counts and the returns. What the server plays counts too, shared out among the agents."""
    options, tally, reports, honest = plan.options, looks.progress.tally, looks.reports, looks.honest
    fresh = len(reports.agents) if reports.fresh is None else int(reports.fresh.sum())
    metrics: dict[str, float] = {
        "round": before.server.round,
        "episodes": tally.episodes * options.asked // options.agents,
    }
    metrics |= {"steps": tally.steps, "seconds": 0.0, "return": reports.median_return(), "reports": fresh}
    metrics |= link_figures | looks.update.figures
    if honest and "episodes" in honest.values:
        metrics["episodes"] = int(middle(honest.values["episodes"]))
    for name, count in zip(("server_episodes", "server_steps"), played_so_far(looks.progress.server.root), strict=True):
        if looks.progress.server.root:
            metrics[name] = metrics.get(name, 0) + count
    metrics["episodes"] += math.ceil(metrics.get("server_episodes", 0) / options.agents)
    metrics["steps"] += metrics.get("server_steps", 0)
    if participation.recalls(options):
        metrics["recalled"] = len(reports.agents) - fresh
    if options.evaluate_every or options.outgoing is not None:
        metrics["bytes_sent"] = tally.bytes_sent
    if options.evaluate_every:
        metrics["evaluation"] = math.nan
    if options.evaluate_every and options.byzantine:
        metrics["honest_return"] = honest.median_return() if honest else math.nan
    return metrics


def _is_at_target(plan: Plan, looks: _Looks) -> bool:
    """A run that is measured goes by the honest agents' returns."""
    options = plan.options
    if options.target_return is None:
        return False
    reports = looks.honest or plan.algorithm.defence.believable(looks.reports)
    if reports is not looks.reports:
        return reports.reach(options.target_return, len(reports.agents))
    if last := looks.progress.server.last_reports:
        reports = participation.recalled(last, reports.agents[:0])
    return reports.reach(options.target_return, options.agents)


def _update(
    plan: Plan, state: ServerState, request: Request, asked: Ints, fresh: Admitted, corrupted: Corrupted
) -> tuple[Update, Admitted]:
    """The server's answer to a look, and the reports that it had."""
    options, algorithm = plan.options, plan.algorithm
    if request.serverless:
        received = [admit(own, request, options.agents)._replace(root=fresh.root) for own in corrupted.received]
        return algorithm.update_peers(state, received), fresh
    if not participation.recalls(options):
        if len(asked) < options.agents and options.target_return is not None:  # a sample alone must not end the run
            _, last = participation.remembered(state.last_reports, asked, fresh.claims(), options.agents)
            state = state._replace(last_reports=last)
        return algorithm.update(state, fresh), fresh
    reports, last = participation.remembered(state.last_reports, asked, fresh, options.agents)
    is_enough = len(fresh.agents) >= algorithm.defence.quorum and 2 * len(reports.agents) > options.agents
    return algorithm.update(state._replace(last_reports=last), reports if is_enough else fresh.only([])), reports


def _bytes_in(options: Options, request: Request, reports: Mapping[int, Report]) -> int:
    """Of the numbers that the agents send, as a fleet's wire would carry them."""
    sizes = {name: 8 * math.prod(shape) * len(reports) for name, shape in request.fields.items()}
    if options.outgoing is not None:
        sizes["gradient"] = sum(len(pack(report["gradient"])) for report in reports.values())
    return sum(sizes.values()) * (options.agents - 1 if request.serverless else 1)


def _honest_reports(plan: Plan, request: Request, reports: Mapping[int, Report]) -> Admitted | None:
    """Without the gradients, for a run that is measured while some agents attack."""
    if not (plan.options.evaluate_every and plan.options.byzantine and reports):
        return None
    liars = plan.adversary.attackers(request.round)
    agents = [agent for agent in reports if agent not in liars] or list(reports)
    names = request.fields.keys() & RETURN_FIELDS
    return Admitted(
        np.array(agents), {name: np.array([reports[agent][name] for agent in agents]) for name in names}, {}
    )


def _with_new_returns(reports: Admitted) -> Admitted:
    """A recalled return is no news."""
    if reports.fresh is None:
        return reports
    returns = np.where(reports.fresh, reports.values["mean_return"], np.nan)
    return reports._replace(values=reports.values | {"mean_return": returns})


def _exact_figures(task: TabularTask, before: Floats, after: Floats) -> dict[str, float]:
    value = task.mdp.exact_return(after)
    gain = value - task.mdp.exact_return(before)
    return {"exact_return": value, "exact_gain": gain, "optimality_gap": task.optimal_return - value}
