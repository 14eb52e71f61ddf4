"""One round: from the request, through the agents and any attack, to the step and the rows of the logs."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from medianrl.algorithms import participation
from medianrl.algorithms.base import ServerState, Update
from medianrl.algorithms.defence import Admitted, admit, middle
from medianrl.algorithms.guard import is_holding, reviewed, rollbacks_of, version_of
from medianrl.algorithms.root import Root, played_so_far
from medianrl.attacks.adversary import Corrupted, Target
from medianrl.core.arrays import Floats, Ints, rows_of, with_rows
from medianrl.core.errors import InputError
from medianrl.core.messages import EXCUSES, NOT_ASKED, NOT_ENROLLED, Report, Request
from medianrl.core.packing import pack
from medianrl.envs.tabular import TabularTask
from medianrl.models.model import Policy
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


def play_round(plan: Plan, transport: Transport, before: Progress, began: float) -> Round | None:
    """One round, or None if the algorithm has no budget for it. Most take one look at the agents' reports."""
    options, algorithm, (state, agents, attack, tally) = plan.options, plan.algorithm, before
    episodes, steps, sent, dropped = tally.episodes, tally.steps, tally.bytes_sent, Counter(tally.dropped)
    failures, lost, segment = dict[int, str](), dict[int, str](), 0
    version, rollbacks, asked = version_of(state), rollbacks_of(state), participation.asked_in(options, state.round)
    is_sample = len(asked) < options.agents
    unasked = dict.fromkeys(np.setdiff1d(np.arange(options.agents), asked).tolist() if is_sample else (), NOT_ASKED)
    own = rows_of(agents, asked) if is_sample else agents
    while state.round == before.server.round:
        request = algorithm.request(state)
        if request is None:
            return None
        request, segment = request._replace(version=version, rollbacks=rollbacks), segment or request.steps
        replies, learnt = plan.adversary.ask(transport.ask, request, asked, own)
        root = Root(plan.server_player, request, segment, dict(state.root))
        recalled = participation.recalled(state.last_reports, asked) if state.last_reports else None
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
        faults = (reason for agent, reason in reasons.items() if agent not in lost and reason not in EXCUSES)
        dropped.update(reason.partition(":")[0] for reason in faults)
        lost = reasons | lost

    link_figures, discarded = transport.review(len(reports.agents))
    dropped.update(discarded)
    metrics = {"round": before.server.round, "episodes": episodes * len(asked) // options.agents, "steps": steps}
    metrics |= {"seconds": 0.0, "return": reports.median_return(), "reports": len(fresh.agents)}
    metrics |= link_figures | update.figures
    if participation.recalls(options):
        metrics["recalled"] = len(reports.agents) - len(fresh.agents)
    honest = _honest_reports(plan, request, replies.reports)
    if honest and "episodes" in honest.values and len(honest.agents):
        metrics["episodes"] = int(middle(honest.values["episodes"]))
    judges = honest or (reports if options.target_return is None else algorithm.defence.believable(reports))
    voters = len(judges.agents) if judges is not reports else options.agents if "recalled" in metrics else len(asked)
    at_target = options.target_return is not None and judges.reach(options.target_return, voters)
    state = _with_server_play(options, metrics, before.server, state)
    if options.guard:
        state = reviewed(before.server, state, _with_new_returns(reports), options.agents, algorithm.defence.tolerate)
        metrics |= {"version": version, "rollback": int(is_holding(state))}
    for key, (means, shares) in zip(options.log_info, reports.values.get("info", np.empty((0, 0, 0))).T, strict=True):
        metrics[info_column(key)] = (
            float(middle(means[shares > 0])) if 2 * (shares > 0).sum() > len(means) else math.nan
        )
    if isinstance(plan.task, TabularTask):
        metrics |= _exact_figures(plan.task, before.server.params, state.params)
    if options.evaluate_every or options.outgoing is not None:
        metrics["bytes_sent"] = sent
    logged = corrupted.figures
    if options.evaluate_every:
        metrics |= {"evaluation": math.nan} | ({"honest_return": honest.median_return()} if honest else {})
    if plan.evaluator.is_due(before.server, state, at_target):
        policy = Policy(plan.policy.model, state.params, state.scaling)
        metrics["evaluation"] = plan.evaluator.point(policy, algorithm.peers(state))
        logged = (plan.adversary.measure(policy, state.round) if policy.model is algorithm.model else {}) | logged
    for figures in (update.logged or {}, logged):
        for name in figures.keys() & metrics.keys():
            raise InputError(f"log: metrics.csv already has a column named {name}")
        metrics |= figures
    metrics["seconds"] = seconds = time.perf_counter() - began
    agents = with_rows(agents, asked, own, options.agents) if is_sample else own
    progress = Progress(state, agents, attack, Tally(episodes, steps, seconds, dict(dropped), at_target, sent))
    rows = judge(
        reports._replace(dropped=lost), update.aggregate, options.agents, algorithm.defence.verdicts(state.rule)
    )
    return Round(progress, metrics, rows, failures)


def _update(
    plan: Plan, state: ServerState, request: Request, asked: Ints, fresh: Admitted, corrupted: Corrupted
) -> tuple[Update, Admitted]:
    """The server's answer to a look, and the reports that it had."""
    options, algorithm = plan.options, plan.algorithm
    if request.serverless:
        received = [admit(own, request, options.agents)._replace(root=fresh.root) for own in corrupted.received]
        return algorithm.update_peers(state, received), fresh
    if not participation.recalls(options):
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
    if not (plan.options.evaluate_every and plan.options.byzantine):
        return None
    liars = plan.adversary.attackers(request.round)
    agents = [agent for agent in reports if agent not in liars] or list(reports)
    names = request.fields.keys() & {"mean_return", "episodes"}
    return Admitted(
        np.array(agents), {name: np.array([reports[agent][name] for agent in agents]) for name in names}, {}
    )


def _with_server_play(
    options: Options, metrics: dict[str, float], before: ServerState, state: ServerState
) -> ServerState:
    """What the server plays counts too, shared out among the agents."""
    episodes, steps = played_so_far(state.root)
    if steps:
        metrics["server_episodes"] = metrics.get("server_episodes", 0) + episodes
        metrics["server_steps"] = metrics.get("server_steps", 0) + steps
    metrics["episodes"] += math.ceil(metrics.get("server_episodes", 0) / options.agents)
    metrics["steps"] += metrics.get("server_steps", 0)
    spent = (steps - played_so_far(before.root)[1]) / options.agents
    return state._replace(steps=state.steps + spent) if spent and options.steps_per_agent else state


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
