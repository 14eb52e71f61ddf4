"""One round: from the request, through the agents and any attack, to the step and the rows of the logs."""

import math
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from medianrl.algorithms.defence import admit, middle
from medianrl.algorithms.guard import is_holding, reviewed, rollbacks_of, version_of
from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError
from medianrl.core.messages import EXCUSES, NOT_ENROLLED
from medianrl.envs.tabular import TabularTask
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
    options, (state, agents, attack, tally) = plan.options, before
    episodes, steps, dropped = tally.episodes, tally.steps, Counter(tally.dropped)
    failures, lost = dict[int, str](), dict[int, str]()
    version, rollbacks = version_of(state), rollbacks_of(state)
    while state.round == before.server.round:
        request = plan.algorithm.request(state)
        if request is None:
            return None
        request = request._replace(version=version, rollbacks=rollbacks)
        replies, learnt = transport.ask(request, np.arange(options.agents), agents)
        messages, attack, logged = plan.adversary.corrupt(
            request, replies.reports, attack, state.rule, agents, transport.ask
        )
        reports = admit(messages, request, options.agents)
        update = plan.algorithm.update(state, reports)

        state, agents = update.state, learnt
        episodes, steps = episodes + len(request.episodes), steps + replies.steps
        if not request.look:
            failures, lost = replies.failures, {}
        # Of several looks at the same experience, the first that loses an agent's report gives the reason.
        reasons = reports.dropped | {agent: f"failed: {cause}" for agent, cause in replies.failures.items()}
        reasons |= {**replies.excused, **dict.fromkeys(plan.shut_out, NOT_ENROLLED)}
        faults = (reason for agent, reason in reasons.items() if agent not in lost and reason not in EXCUSES)
        dropped.update(reason.partition(":")[0] for reason in faults)
        lost = reasons | lost

    link_figures, discarded = transport.review(len(reports.agents))
    dropped.update(discarded)
    seconds, median_return = time.perf_counter() - began, reports.median_return()
    metrics = {"round": before.server.round, "episodes": episodes, "steps": steps, "seconds": seconds}
    metrics |= {"return": median_return, "reports": len(reports.agents), **link_figures, **update.figures}
    # What a rival's server plays counts too, shared out among the agents.
    metrics["episodes"] += math.ceil(metrics.get("server_episodes", 0) / options.agents)
    metrics["steps"] += metrics.get("server_steps", 0)
    if options.guard:
        state = reviewed(before.server, state, reports, options.agents, plan.algorithm.defence.tolerate)
        metrics |= {"version": version, "rollback": int(is_holding(state))}
    for key, (means, shares) in zip(options.log_info, reports.values.get("info", np.empty((0, 0, 0))).T, strict=True):
        metrics[info_column(key)] = (
            float(middle(means[shares > 0])) if 2 * (shares > 0).sum() > len(means) else math.nan
        )
    if isinstance(plan.task, TabularTask):
        metrics |= _exact_figures(plan.task, before.server.params, state.params)
    for figures in (update.logged or {}, logged):
        for name in figures.keys() & metrics.keys():
            raise InputError(f"log: metrics.csv already has a column named {name}")
        metrics |= figures
    at_target = options.target_return is not None and reports.reach(options.target_return, options.agents)
    progress = Progress(state, agents, attack, Tally(episodes, steps, seconds, dict(dropped), at_target))
    verdicts = plan.algorithm.defence.verdicts(state.rule)
    rows = judge(reports._replace(dropped=lost), update.aggregate, options.agents, verdicts)
    return Round(progress, metrics, rows, failures)


def _exact_figures(task: TabularTask, before: Floats, after: Floats) -> dict[str, float]:
    value = task.mdp.exact_return(after)
    gain = value - task.mdp.exact_return(before)
    return {"exact_return": value, "exact_gain": gain, "optimality_gap": task.optimal_return - value}
