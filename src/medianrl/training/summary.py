"""A run in words."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import TYPE_CHECKING, Any

from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.algorithms.defence import rule_name
from medianrl.options.plugins import label
from medianrl.options.schema import Options
from medianrl.training.watch import RARE_REWARDS, held_back

if TYPE_CHECKING:
    from medianrl.training.run import Run

_MOST_SUSPECTS = 10


def describe(options: Options) -> str:
    agents = f"{options.agents} agent{'s' * (options.agents > 1)}"
    if options.byzantine:
        agents = f"{options.byzantine} of {agents} attacking with {label(options.attack)}"
    rule = ALGORITHMS[options.algorithm].title(options, rule_name(options))
    return f"{label(options.env)}, {rule}, {agents}"


def summarise(run: "Run") -> tuple[dict[str, Any], str]:
    """The closing summary of a run that has done a round, as data and as text."""
    metrics, suspects = run.metrics, run.agents.suspects()
    last = {name: column[-1].item() for name, column in metrics.items()}
    outcome = "no valid report" if math.isnan(last["return"]) else f"return {last['return']:.4g}"
    lines = [outcome + " in round {round}; {steps:,} steps in {seconds:.1f} s".format_map(last)]
    if run.stopped == "target":
        lines.append(f"stopped at the target return of {run.options.target_return:g}")
    if "exact_return" in last:
        lines.append(
            "exact discounted return {exact_return:.4g}, {optimality_gap:.3g} below the optimum".format_map(last)
        )
    if "guaranteed_gain" in last:
        lines += _guarantee(run, last)
    if "withstands" in last:
        least, most = int(metrics["withstands"].min()), int(metrics["withstands"].max())
        lines.append(f"liars that a round could withstand: {least}" + f" to {most}" * (most > least))
    if run.dropped:
        lines.append("reports dropped: " + ", ".join(f"{count:,} {reason}" for reason, count in run.dropped.items()))
    skipped, unconverged = (int((metrics[name] == 0).sum()) for name in ("step_size", "converged"))
    if below := int(held_back(metrics, run.options).sum()):
        lines.append(
            f"no step in {below} rounds, because of absences: fewer valid reports than the quorum of"
            f" {run.options.quorum}" + ", or too few that agree" * ("stand_ins" in metrics)
        )
    measuring = run.options.init is not None and run.options.scale_observations  # a warm start's first round
    if skipped > below + bool(measuring) and "guaranteed_gain" not in last:
        cause = "the aggregate or the step overflowed"
        if (run.agents.weight == 0).all(axis=1).any():
            cause = "the rule kept no report; fedpg-filter needs a larger sigma for this task"
        lines.append(f"no step in {skipped - below} rounds: {cause}")
    elif not skipped and not metrics["gradient_norm"].any():
        cause = (
            RARE_REWARDS if (run.agents.distance > 0).any() else "rewards never varied, or the estimator cancels them"
        )
        lines.append(f"the aggregate was zero in every round: {cause}")
    if unconverged:
        lines.append(f"the median did not converge in {unconverged} rounds")
    lines += [f"agent {agent} looks faulty: {evidence}" for agent, evidence in suspects.items()][:_MOST_SUSPECTS]
    if len(suspects) > _MOST_SUSPECTS:
        lines.append(f"and {len(suspects) - _MOST_SUSPECTS} more; see agents.png")
    data = {"out": str(run.options.out), "stopped": run.stopped, **last, "dropped": run.dropped}
    return data | {"rounds_without_step": skipped, "suspects": suspects}, "\n".join(
        [*lines, f"saved in {run.options.out}"]
    )


def _guarantee(run: "Run", last: dict[str, Any]) -> list[str]:
    options, gains, claims = run.options, run.metrics["guaranteed_gain"], []
    if steps := int((gains > 0).sum()):
        claims.append(
            f"{steps} certified step{'s' * (steps > 1)} raised the discounted return"
            f" by at least {rounded_down(gains.sum())}"
        )
    if math.isfinite(last["gradient_bound"]):
        claims.append(
            f"at the start of the last round, the gradient's norm was at most {rounded_up(last['gradient_bound'])}"
        )
    lines = [] if steps else ["no step could be certified"]
    if claims:
        faulty = {0: "no agent is", 1: "at most 1 agent is"}.get(
            options.tolerate or 0, f"at most {options.tolerate} agents are"
        )
        lines += [f"{confidence(options.delta)}, if {faulty} faulty:", *(f"  {claim}" for claim in claims)]
    if run.stopped == "budget":
        needed = max(last["episodes_needed"], last["batch"])
        estimate = f"; the next step would need a batch of about {needed:.2g}" if math.isfinite(needed) else ""
        lines.append(
            f"stopped at the budget of {options.budget:,} episodes per agent, having used {last['episodes']:,}"
            f"{estimate} (resume with a larger --budget)"
        )
    return lines


def confidence(delta: float) -> str:
    exact = Context(200)  # a tiny delta must not round to 100%
    return f"with {exact.fma(-100, Decimal(repr(delta)), 100).normalize(exact):f}% confidence"


def rounded_down(value: float) -> str:
    return _rounded(value, ROUND_FLOOR)


def rounded_up(value: float) -> str:
    return _rounded(value, ROUND_CEILING)


def _rounded(value: float, direction: str) -> str:
    digits = max(len(f"{abs(value):.0f}"), 3)
    return f"{Context(digits, direction).create_decimal(value):f}"
