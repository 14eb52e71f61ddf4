"""A run in words: its header, warnings while it does not learn, and its closing summary."""

import logging
import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

from medianrl.algorithms.base import Algorithm
from medianrl.algorithms.catalogue import ALGORITHMS, is_built_in
from medianrl.algorithms.defence import rule_name
from medianrl.core.errors import AgentFailure
from medianrl.options.plugins import label
from medianrl.options.schema import OPTIMIZER_NAMES, Options
from medianrl.storage.agent_log import AgentRows, info_column

if TYPE_CHECKING:
    from medianrl.training.run import Run

_PATIENCE = 10
_MOST_SUSPECTS = 10


class StallWatch:
    """Warns once of each cause, as soon as it is plain."""

    def __init__(self, options: Options) -> None:
        self._options, self._told = options, set[str]()
        self._zero_rounds, self._has_moved, self._some_signal = 0, False, False

    def see(self, metrics: Mapping[str, float], agents: AgentRows) -> None:
        options, present = self._options, int(metrics["reports"])
        if held_back(metrics, options):
            self._warn(
                "absences",
                f"absences hold training back: no step in round {metrics['round']}, when {present} of {options.agents}"
                " agents reported; too few of them agree to rule out a lying minority",
            )
        elif metrics["gradient_norm"] == 0:
            self._zero_rounds += 1
            _, distances, weights = agents.figures.T
            self._some_signal |= bool(np.any(distances > 0) and weights.any())  # a filter may have kept no report
        if options.segment and present and math.isnan(metrics["return"]) and 4 * metrics["round"] > options.rounds > 4:
            self._warn(
                "endless", "no episode has ended yet, so there is no return to show; a smaller horizon ends them"
            )
        for key in options.log_info if present else ():
            if math.isnan(metrics[info_column(key)]):
                self._warn(f"info {key}", f"log_info: most agents have no number named {key} in their info")
        self._has_moved |= metrics["gradient_norm"] > 0
        if self._some_signal and not self._has_moved and self._zero_rounds >= min(_PATIENCE, options.rounds):
            self._warn("rare", f"nothing is learnt so far: {RARE_REWARDS}")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            logging.getLogger("medianrl").warning(message)


RARE_REWARDS = (
    "only a minority of the agents see their rewards vary, and the aggregate ignores any minority;"
    " raise episodes until most agents meet a reward"
)


def held_back(metrics: Mapping[str, Any], options: Options) -> Any:
    """Whether absent agents kept the server from stepping. It works on one round's figures, and on columns."""
    outvoted = (metrics.get("stand_ins", 0) > 0) & (metrics["gradient_norm"] == 0)
    outvoted &= metrics["reports"] < options.asked  # or those who have yet to be asked are the cause
    return (metrics["reports"] < (options.quorum or 0)) | outvoted


def gave_nan(metrics: Mapping[str, Any], options: Options) -> Any:
    """For each round, whether the rule had enough reports and returned a NaN."""
    return np.isnan(metrics["gradient_norm"]) & ~held_back(metrics, options) if metrics else np.zeros(0, bool)


def broken_piece(run: Run) -> str:
    """The piece whose NaNs kept the run from taking any step, if there is one."""
    metrics, options = run.metrics, run.options
    if not metrics or not len(metrics["step_size"]) or metrics["step_size"].any():
        return ""
    if gave_nan(metrics, options).all():
        return rule_name(options)
    if options.outgoing is not None and "not finite" in run.dropped and not metrics["reports"].any():
        return f"outgoing {label(options.outgoing)}"
    if (
        options.optimizer not in OPTIMIZER_NAMES
        and ((metrics["gradient_norm"] > 0) & (metrics["gradient_norm"] < 1e100)).sum() > 1
    ):
        return f"optimizer {label(options.optimizer)}"
    return ""


_MOST_CAUSES, _FAILED_ROUNDS = 10, 3


class FailureWatch:
    """Tells each new cause of failure once, and gives up when every agent keeps failing."""

    def __init__(self, options: Options) -> None:
        self._agents, self._told, self._streak = options.asked, set[str](), 0
        self._patience = math.inf if options.forever else min(_FAILED_ROUNDS, options.rounds)

    def see(self, round: int, failures: Mapping[int, str]) -> None:
        for agent, cause in failures.items():
            if cause not in self._told and len(self._told) < _MOST_CAUSES:
                self._told.add(cause)
                logging.getLogger("medianrl").warning("agent %d failed in round %d: %s", agent, round, cause)
        self._streak = self._streak + 1 if len(failures) == self._agents else 0
        if self._streak == self._patience:
            raise AgentFailure(f"every agent failed in round {round}{', again' * (self._streak > 1)}: {cause}")


def describe(options: Options) -> str:
    agents = f"{options.agents} agent{'s' * (options.agents > 1)}"
    if options.byzantine:
        agents = f"{options.byzantine} of {agents} attacking with {label(options.attack)}"
    kind = ALGORITHMS[options.algorithm] if is_built_in(options.algorithm) else Algorithm  # no code is imported
    rule = kind.title(options, rule_name(options))
    return f"{label(options.env)}, {rule}, {agents}"


def summarise(run: Run) -> tuple[dict[str, Any], str]:
    """The closing summary of a run that has done a round, as data and as text."""
    metrics, suspects = run.metrics, run.agents.suspects()
    last = {name: column[-1].item() for name, column in metrics.items()}
    unknown = "no episode has ended yet" if last["reports"] else "no valid report"
    outcome = unknown if math.isnan(last["return"]) else f"return {last['return']:.4g}"
    lines = [outcome + " in round {round}; {steps:,} steps in {seconds:.1f} s".format_map(last)]
    if not math.isnan(last.get("evaluation", math.nan)):
        lines.append(f"return {last['evaluation']:.4g} in the last evaluation")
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
    if starts := int((np.diff(metrics.get("rollback", [0]), prepend=0) > 0).sum()):
        lines.append(f"the guard went back to an earlier policy {starts} time{'s' * (starts > 1)}")
    if run.dropped:
        lines.append("reports dropped: " + ", ".join(f"{count:,} {reason}" for reason, count in run.dropped.items()))
    skipped, unconverged = (int((metrics[name] == 0).sum()) for name in ("step_size", "converged"))
    if below := int(held_back(metrics, run.options).sum()):
        lines.append(
            f"no step in {below} rounds, because of absences: fewer valid reports than the quorum of"
            f" {run.options.quorum}" + ", or too few that agree" * ("stand_ins" in metrics)
        )
    measuring = run.options.init is not None and run.options.scale_observations  # a warm start's first round
    if piece := broken_piece(run):
        lines.append(f"no step in {skipped} rounds: {piece} returned a NaN")
    elif "recalled" in metrics and skipped > below:
        lines.append(f"no step in {skipped - below} rounds, until enough of the fleet had been heard")
    elif skipped > below + bool(measuring) and "guaranteed_gain" not in last:
        cause = "the aggregate or the step was not finite"
        if gave_nan(metrics, run.options).any():
            cause = f"{rule_name(run.options)} returned a NaN"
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


def _guarantee(run: Run, last: dict[str, Any]) -> list[str]:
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
