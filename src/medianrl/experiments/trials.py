"""Checking a grid's cells, and running trials: one cell with one seed each, in worker processes or on Ray."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from medianrl.aggregators.rules import Mean, build_rule
from medianrl.aggregators.steps import Composed
from medianrl.algorithms.base import NO_STEP
from medianrl.attacks.adversary import find_attack
from medianrl.core import machine
from medianrl.core.errors import NotApplicable, cause
from medianrl.core.pool import Pool
from medianrl.core.worker import IN_POOL, ProcessWorker
from medianrl.engine.compiling import compile_time
from medianrl.envs.tabular import TabularTask
from medianrl.experiments.results import CURVE, DONE, FAILED, Outcome
from medianrl.options.commands import Sweeping
from medianrl.options.plugins import build_named, label, logged
from medianrl.options.schema import Options
from medianrl.training.evaluator import scored
from medianrl.training.loop import start_plan
from medianrl.training.plan import idle_options, make_plan
from medianrl.training.run import Run
from medianrl.training.summary import broken_piece
from medianrl.transport.portable import FileCache, PortableOptions, portable_options
from medianrl.transport.ray import RayPool

# Every core has a process already.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_USUAL_COLUMNS = {*CURVE, *NO_STEP, "seconds", "reports", "evaluation", "honest_return", "bytes_sent"}


class CheckedCell(NamedTuple):
    """A cell whose options passed their checks, packed for a worker."""

    portable: PortableOptions
    resolved: Options
    contents: dict[str, Any]
    """For each option that may name a file: what was read from it."""
    idle: dict[str, str]


class Trial(NamedTuple):
    """All that a worker needs for one run."""

    portable: PortableOptions
    evaluation_episodes: int
    metrics: tuple[Any, ...]
    keeps_policy: bool

    @classmethod
    def of(cls, cell: CheckedCell, seed: int, asked: Sweeping, workers: int = 1) -> Trial:
        portable = cell.portable.with_options(seed=seed, workers=workers)
        return cls(portable, asked.evaluation_episodes, asked.metrics, asked.keep_policies)


def check_cell(options: Options, files: FileCache) -> CheckedCell:
    """Plan a cell's run without starting it. Raises NotApplicable, or another InputError."""
    try:
        with make_plan(options.model_copy(update={"workers": 1})) as plan:
            contents: dict[str, Any] = {"env": plan.task.mdp} if isinstance(plan.task, TabularTask) else {}
    except NotApplicable:
        find_attack(options.attack)  # a typo counts here too
        raise
    _check_liars(plan.options)
    if options.init is not None:
        contents["init"] = plan.policy.encode()
    return CheckedCell(
        portable_options(options, plan.task, files), plan.options, contents, idle_options(options, plan.task)
    )


def _check_liars(options: Options) -> None:
    """Refuse more liars than the rule allows for.

    The mean, and a rule for any minority, may be pushed past their limit: people study how they break.
    """
    rule = last = build_rule(options.aggregator, options.pre_aggregation)
    while isinstance(last, Composed):
        last = last.rule
    most = rule.most_liars(options.agents)
    if most < min(options.byzantine, (options.agents - 1) // 2) and not isinstance(last, Mean):
        raise NotApplicable(f"the rule allows for at most {most} of {options.agents} agents, not {options.byzantine}")


def run_trial(trial: Trial) -> Outcome:
    """Train and evaluate one run, in a worker. No file is written, and a failure is an outcome too."""
    try:
        with make_plan(trial.portable.restore()) as plan:
            first = plan.evaluator.point(plan.policy, ())
            with compile_time() as compiling:
                run = start_plan(plan)
            if run.stopped == "interrupted":
                return Outcome(FAILED, cause="KeyboardInterrupt")
            if piece := broken_piece(run):
                return Outcome(FAILED, cause=f"{piece} returned a NaN in every round")
            returns = plan.evaluator.returns(run.policy, run.peers, trial.evaluation_episodes)
    except Exception as error:
        return Outcome(FAILED, cause=cause(error))
    own, faults = _measured(trial.metrics, run)
    last = {name: column[-1].item() for name, column in run.metrics.items() if len(column)}
    columns = {name: run.metrics[name].astype(float) for name in last if name not in _USUAL_COLUMNS}
    curve = {name: run.metrics[name] for name in (*CURVE, "evaluation") if last} | columns
    curve |= {"return": run.metrics["honest_return"]} if "honest_return" in last else {}
    figures = {
        "return": float(scored(returns, run.peers).mean()),
        "return_std": float(scored(returns, run.peers).std()),
        "worst_agent": float(returns.mean(axis=1).min()),
        "first_return": first,
        "rounds_done": last.get("round", 0),
        "episodes_done": last.get("episodes", 0),
        "steps_done": last.get("steps", 0),
        "bytes_sent": last.get("bytes_sent", 0),
        "seconds": round(max(last.get("seconds", 0.0) - sum(compiling), 0), 4),
        "dropped": sum(run.dropped.values()),
        "stopped": run.stopped,
        "logged": {name: known[-1].item() for name, each in columns.items() if len(known := each[each == each])} | own,
    }
    return Outcome(DONE, figures, curve, faults, policy=run.policy.encode() if trial.keeps_policy else b"")


def _measured(metrics: Sequence[Any], run: Run) -> tuple[dict[str, float], str]:
    """Their values, and why any has none. A metric's fault must not count against the method as a crash."""
    found, faults = dict[str, float](), []
    for metric in metrics:
        name = re.findall(r"\w+", label(metric).partition("(")[0])[-1].lstrip("_")
        try:
            value = build_named("metrics", metric, {})(run)
            for item in (value if isinstance(value, Mapping) else {name: value}).items():
                found |= logged(*item)
        except Exception as error:
            faults.append(f"the metric {name} failed: {cause(error)}")
    return found, "; ".join(faults)


def run_trials(trials: Sequence[Trial], workers: int | None, ray: str | None = None) -> Generator[tuple[int, Outcome]]:
    """Each trial's index and outcome, as they come. Closing the generator stops the work.

    A local process that crashes fails its own trial. On Ray, the trial first starts again on other workers.
    """
    if not trials:
        return
    new_process = partial(ProcessWorker, cloudpickle.dumps(_service), {**_ONE_THREAD, IN_POOL: "1"})
    with closing(RayPool(ray, workers, _service) if ray else Pool(new_process, workers or machine.cores())) as pool:
        yield from pool.as_completed(trials, lambda trial, error: Outcome(FAILED, cause=str(error)))


def _service() -> nullcontext[Callable[[Trial], Outcome]]:
    return nullcontext(run_trial)
