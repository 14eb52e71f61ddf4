"""One round of training."""

import math
import time
from collections import Counter
from typing import NamedTuple

from medianrl.arrays import Floats
from medianrl.envs.tabular import TabularTask
from medianrl.errors import InputError
from medianrl.federation.base import Federation
from medianrl.planning import Plan
from medianrl.progress import Progress, Tally
from medianrl.runs.agent_log import AgentRows, judge
from medianrl.server.admission import admit


class Round(NamedTuple):
    progress: Progress
    metrics: dict[str, float]
    agents: AgentRows
    failures: dict[int, str]


def play_round(plan: Plan, federation: Federation, before: Progress, began: float) -> Round | None:
    """None if the server has no budget for it. Most algorithms take one look at the agents' gradients."""
    options, (state, agents, attack, tally) = plan.options, before
    episodes, steps, dropped = tally.episodes, tally.steps, Counter(tally.dropped)
    while state.round == before.server.round:
        request = plan.server.request(state)
        if request is None:
            return None
        answers, agents = federation.ask(request, agents)
        messages, attack, logged = plan.adversary.corrupt(
            request, answers.reports, attack, state.rule, federation.poisoned
        )
        reports = admit(messages, request, options.agents)
        update = plan.server.update(state, reports)

        state, episodes, steps = update.state, episodes + len(request.episodes), steps + answers.steps
        reports.dropped.update({agent: f"failed: {cause}" for agent, cause in answers.failures.items()})
        dropped.update(reason.partition(":")[0] for reason in reports.dropped.values())

    review = federation.review(reports)
    dropped.update(review.discarded)
    seconds, median_return = time.perf_counter() - began, reports.median_return()
    metrics = {"round": before.server.round, "episodes": episodes, "steps": steps, "seconds": seconds}
    metrics |= {"return": median_return, "reports": len(reports.agents), **review.figures, **update.figures}
    # What a rival's server plays counts too, shared out among the agents.
    metrics["episodes"] += math.ceil(metrics.get("server_episodes", 0) / options.agents)
    metrics["steps"] += metrics.get("server_steps", 0)
    if isinstance(plan.task, TabularTask):
        metrics |= _exact_figures(plan.task, before.server.params, state.params)
    for figures in (update.logged or {}, logged):
        for name in figures.keys() & metrics.keys():
            raise InputError(f"log: metrics.csv already has a column named {name}")
        metrics |= figures
    at_target = options.target_return is not None and reports.reach(options.target_return, options.agents)
    progress = Progress(state, agents, attack, Tally(episodes, steps, seconds, dict(dropped), at_target))
    return Round(progress, metrics, judge(reports, update.aggregate, options.agents), answers.failures)


def _exact_figures(task: TabularTask, before: Floats, after: Floats) -> dict[str, float]:
    value = task.mdp.exact_return(after)
    gain = value - task.mdp.exact_return(before)
    return {"exact_return": value, "exact_gain": gain, "optimality_gap": task.optimal_return - value}
