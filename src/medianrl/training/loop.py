"""`train` and `resume`, and the loop over rounds."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from medianrl.algorithms.catalogue import foreign_options
from medianrl.algorithms.guard import afresh, version_of
from medianrl.core import machine
from medianrl.core.errors import InputError
from medianrl.core.signals import exit_on_sigterm, uninterrupted
from medianrl.core.spaces import Box
from medianrl.core.worker import IN_POOL
from medianrl.envs.task import Task
from medianrl.models.ensemble import single_network
from medianrl.models.model import Policy
from medianrl.models.start import with_exploration
from medianrl.options.commands import Listening, Resumption
from medianrl.options.plugins import asks_to_stop, check_callback
from medianrl.options.schema import Options
from medianrl.storage.checkpoint import Progress, read_checkpoint
from medianrl.storage.history import History, load_history
from medianrl.storage.layout import AGENTS_PICTURE, CURVE, FLEET, OPTIONS, SPACES, read_manifest
from medianrl.storage.options_file import gather_options, load_options, read_toml
from medianrl.storage.trust import Untrusted
from medianrl.storage.writer import RunWriter
from medianrl.training.oversight import Oversight, Overtaken
from medianrl.training.plan import Plan, make_plan
from medianrl.training.rounds import play_round
from medianrl.training.run import Run
from medianrl.training.summary import FailureWatch, StallWatch, describe
from medianrl.transport.base import Transport

_log = logging.getLogger("medianrl")


@dataclass(frozen=True)
class RoundResult:
    """What a callback gets after each round. If it returns True, training stops."""

    metrics: dict[str, float]
    """The round's row of metrics.csv."""
    options: Options
    _make_policy: Callable[[], Policy]

    @property
    def round(self) -> int:
        return int(self.metrics["round"])

    @cached_property
    def policy(self) -> Policy:
        """After the round's step."""
        return self._make_policy()


Callback = Callable[[RoundResult], object]
Connect = Callable[[Plan], Transport]


@exit_on_sigterm()
def train(
    file: str | os.PathLike[str] | None = None,
    /,
    *,
    callback: Callback | None = None,
    trust: bool = False,
    **options: Any,
) -> Run:
    """Train a policy. Keyword options override those in the TOML `file`; nothing is written unless `out` is given."""
    with make_plan(gather_options(file, options, trust)) as plan:
        return start_plan(plan, callback)


def start_plan(plan: Plan, callback: Callback | None = None, connect: Connect = Plan.simulate) -> Run:
    check_callback(callback)
    progress, out = Progress.start(plan.algorithm.start(plan.policy.params, plan.policy.scaling)), plan.options.out
    with closing(connect(plan)) as transport, closing(RunWriter.create(out)) if out else nullcontext() as writer:
        return _run(plan, transport, progress, History(plan.options), writer, callback)


@exit_on_sigterm()
def resume(
    folder: str | os.PathLike[str], *, callback: Callback | None = None, trust: bool = False, **changes: Any
) -> Run:
    """Go on from a run's checkpoint, to its end or to `rounds`. A run that was served is served again.

    With `trust`, it may call whatever the folder's options name, and listen where the folder says.
    """
    check_callback(callback)
    for name in sorted(changes.keys() & Options.model_fields.keys() - Resumption.model_fields.keys()):
        raise _recipe_is_fixed(name)
    path = Path(folder).expanduser()
    served = (path / FLEET).exists() or (path / SPACES).exists()
    for name in () if served else changes.keys() & Listening.model_fields.keys():
        raise InputError(
            f"{name}: is for runs that `serve` began; serve a new one with init to move this one to a fleet"
        )
    read_manifest(path)
    for name in ("algorithm", "optimizer", "outgoing", "pre_aggregation"):  # only the user's code is given again
        if changes.get(name) is not None and ":" not in str(getattr(load_options(path, {}), name)):
            raise _recipe_is_fixed(name)
    options = load_options(path, {name: changes.get(name) for name in Resumption.model_fields})
    untrusted = Untrusted.of(path / OPTIONS, changes, trust)
    untrusted.check_training(options, changes if served else None)
    if served:
        from medianrl.training.serve import resume_serving

        read_toml(path / FLEET)  # it must be there
        return replace(resume_serving(path, callback, changes), _untrusted=untrusted)  # its env was not needed so far
    return resume_run(path, Resumption.check(changes), callback)


def _recipe_is_fixed(name: str) -> InputError:
    return InputError(f"{name}: a run resumes with the recipe that it began with; to change it, train with init")


def resume_run(
    path: Path,
    asked: Resumption,
    callback: Callback | None,
    connect: Connect = Plan.simulate,
    task_of: Callable[[Options], Task | None] = lambda options: None,
) -> Run:
    with closing(RunWriter.lock(path)) as writer:
        options = load_options(path, {name: value for name, value in asked if value is not None})
        policy, progress = read_checkpoint(path)
        options = _with_new_end(options, asked, progress)
        policy, progress = _adjusted(load_options(path, {}), asked, policy, progress)
        if asked.rounds or asked.steps_per_agent or asked.target_return is not None:
            progress = progress._replace(tally=progress.tally._replace(at_target=False))
        history = load_history(path, options, progress.rounds_done)
        with make_plan(options, policy, task_of(options)) as plan:
            needed = plan.algorithm.start(policy.params, policy.scaling).memory.keys()
            if not needed <= progress.server.memory.keys():
                raise InputError(f"{path}: its options name another algorithm or optimizer than its checkpoint has")
            if asked.exploration and plan.algorithm.peers(progress.server):
                raise InputError("exploration: cannot be changed where each agent keeps its own policy")
            with closing(connect(plan)) as transport:
                return _run(plan, transport, progress, history, writer, callback)


def _with_new_end(options: Options, asked: Resumption, progress: Progress) -> Options:
    """An end that is asked for, in rounds or in steps, replaces both of the stored ones."""
    if options.forever:
        for name in asked.model_fields_set & {"rounds", "steps_per_agent", "target_return"}:
            raise InputError(f"{name}: this run has no end; stop it when you like, with Ctrl-C or SIGTERM")
        return options
    if asked.steps_per_agent:
        if not progress.server.steps and progress.rounds_done:
            raise InputError("steps_per_agent: this run did not count each agent's steps; give rounds")
        if asked.steps_per_agent < (spent := progress.server.steps):
            raise InputError(
                f"steps_per_agent: the run has taken {spent:,.0f} already, more than {asked.steps_per_agent:,}"
            )
        return options if asked.rounds else options.without(["rounds"])
    if options.rounds < progress.rounds_done:
        raise InputError(f"rounds: the run has done {progress.rounds_done} already, more than {options.rounds}")
    return options.without(["steps_per_agent"]) if asked.rounds else options


def _adjusted(stored: Options, asked: Resumption, policy: Policy, progress: Progress) -> tuple[Policy, Progress]:
    """With a new step size or a new exploration."""
    server = progress.server
    if asked.step_size:
        if owners := foreign_options(stored.algorithm).get("step_size"):
            raise InputError(f"step_size: is an option of {owners}, not of {stored.algorithm}")
        server = server._replace(guard=server.guard | {"pace": np.array(1.0)})
    if asked.exploration:
        model, params = single_network(policy, "exploration"), policy.params.copy()
        is_relative = not isinstance(model.actions, Box)  # a softmax has had its stored temperature already
        model = with_exploration(model, params, asked.exploration / ((is_relative and stored.exploration) or 1))
        policy, server = Policy(model, params, policy.scaling), afresh(server)._replace(params=params)
    return policy, progress._replace(server=server)


def _run(
    plan: Plan,
    transport: Transport,
    progress: Progress,
    history: History,
    writer: RunWriter | None,
    callback: Callback | None,
) -> Run:
    """Play rounds from `progress` on, until something stops the run."""
    options, stopped = plan.options, "error"
    machine.reuse_freed_memory()
    if writer:
        writer.begin(options, plan.task, plan.policy.model, progress, history, transport.files())
    failures, stalls = FailureWatch(options), StallWatch(options)
    oversight = Oversight(plan, transport, progress, writer)
    budget = f"{options.steps_per_agent:,} steps per agent, in " if options.steps_per_agent else ""
    _log.info("%s; %sepisodes of up to %d steps -> %s", describe(options), budget, options.horizon, options.out)

    def policy_at(progress: Progress) -> Policy:
        return Policy(plan.policy.model, progress.server.params, progress.server.scaling)

    try:
        began = time.perf_counter() - progress.tally.seconds
        while not (stopped := _reason_to_stop(options, progress)):
            stopped = "error"
            plan, progress = oversight.between_rounds(progress, history)
            options = plan.options
            try:
                played = play_round(plan, transport, progress, began)
            except Overtaken:
                continue
            if played is None:
                stopped = "budget"
                break
            history.append(played.metrics, played.agents)
            if writer:
                writer.append(played.metrics, played.progress, history)
            progress = played.progress
            failures.see(progress.rounds_done, played.failures)
            stalls.see(played.metrics, played.agents)
            oversight.see(progress, played.metrics["return"], played.agents)
            if callback and asks_to_stop(callback(RoundResult(played.metrics, options, partial(policy_at, progress)))):
                stopped = "callback"
                break
    except (KeyboardInterrupt, SystemExit) as interrupt:
        stopped = "interrupted"
        if IN_POOL not in os.environ:  # a sweep keeps only whole runs
            _log.warning("interrupted; keeping the first %d rounds", progress.rounds_done)
        if isinstance(interrupt, SystemExit):
            raise
    finally:  # whatever ended it, what was learnt is kept
        with uninterrupted():
            history.truncate(progress.rounds_done)
            metrics = history.metrics.columns()
            run = Run(options, policy_at(progress), metrics, progress.tally.dropped, stopped, history.log)
            run = replace(run, peers=plan.algorithm.peers(progress.server))
            if writer:
                writer.finish(progress, history, stopped, {CURVE: run.plot, AGENTS_PICTURE: run.plot_agents})
            oversight.close(progress)
    if stopped != "interrupted":
        transport.dismiss(run.policy, version_of(progress.server))
    return run


def _reason_to_stop(options: Options, progress: Progress) -> str:
    if options.forever:
        return ""
    if progress.tally.at_target:
        return "target"
    if progress.server.steps >= (options.steps_per_agent or math.inf):
        return "budget"
    return "rounds" if progress.rounds_done >= options.rounds else ""
