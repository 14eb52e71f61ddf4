"""Training over a fleet: the usual plan and round loop, with the agents at the far end of a wire."""

import json
import logging
import os
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from medianrl.algorithms.catalogue import algorithms_with, find_algorithm, foreign_options
from medianrl.core.errors import InputError, NoQuorum, refuse_unknown, require_grpc
from medianrl.core.files import reading
from medianrl.core.signals import exit_on_sigterm
from medianrl.envs.catalogue import open_task
from medianrl.envs.task import Task
from medianrl.models.model import Policy
from medianrl.options.commands import (
    MOST_AGENTS,
    SIMULATION_OPTIONS,
    Certification,
    FleetCertification,
    Listening,
    Resumption,
    Serving,
)
from medianrl.options.plugins import label, refuse_placeholders
from medianrl.options.schema import Options
from medianrl.storage import layout
from medianrl.storage.options_file import encode_options, gather_options, load_options, read_options, read_toml
from medianrl.storage.spaces_file import read_spaces
from medianrl.storage.trust import Untrusted, server_may_play
from medianrl.theory.held_out import bounds_from
from medianrl.training.certify import Certificate, Claim, checked_range
from medianrl.training.loop import Callback, resume_run, start_plan
from medianrl.training.plan import Plan, make_plan
from medianrl.training.run import Run
from medianrl.transport.base import Transport
from medianrl.transport.grpc.enrolment import read_roster
from medianrl.transport.grpc.wire import EvaluationRequest, Hello

_log = logging.getLogger("medianrl")


@exit_on_sigterm()
def serve(file: str | os.PathLike[str] | None = None, /, *, callback: Callback | None = None, **options: Any) -> Run:
    """`train`, with the agents that `join`. It also takes `credentials`, `listen`, `deadline`, `patience`, `spaces`.

    If `out` holds this run already, it goes on.
    """
    return serve_run(file, options, callback)


def serve_run(
    file: str | os.PathLike[str] | None, keywords: Mapping[str, Any], callback: Callback | None, out: Path | None = None
) -> Run:
    """`out` is the default for that option."""
    require_grpc()
    from medianrl.transport.grpc.certificates import load_identity

    keywords = dict(keywords)
    trust = keywords.pop("trust", False)
    given = read_options(Path(file), keywords, trust) if file is not None else {}
    given |= {name: value for name, value in keywords.items() if value is not None}
    refuse_unknown("option", given, [*Serving.model_fields, *Options.model_fields])
    serving = Serving.check({name: given.pop(name, None) for name in Serving.model_fields})
    if "byzantine" not in given and given.get("attack") not in (None, "none"):
        raise _simulation_only("attack")
    options = gather_options(None, given)
    _check_served(options)
    enrolled = len(read_roster(load_identity(serving.credentials, "server").folder))
    options = options.with_defaults(out=Path("runs/forever") if out and options.forever else out)
    if options.forever:
        if (options.given("agents") or enrolled) < enrolled:
            raise InputError(f"agents: a run without end has all {enrolled} that are enrolled; shut out the others")
        options = options.without(["agents"]).with_direct(options.direct())
    if options.out and all((options.out.expanduser() / name).exists() for name in (layout.MANIFEST, layout.FLEET)):
        return _serve_again(options, serving, callback, trust)
    options = options.with_defaults(agents=enrolled, workers=1, guard=True)
    if options.agents > MOST_AGENTS:
        raise InputError(f"agents: a fleet has at most {MOST_AGENTS:,}")
    task = None
    if serving.spaces:
        options, task = options.with_defaults(env=f"<{serving.spaces.name}>"), read_spaces(serving.spaces, options)
    with make_plan(options, task=task) as plan, _advising(options.out):
        return start_plan(plan, callback, partial(_listen, serving))


def _serve_again(options: Options, serving: Serving, callback: Callback | None, trust: bool) -> Run:
    """Go on with the run in `out`. Of the options that differ from its own, it takes those that `resume` does."""
    assert options.out
    path = options.out.expanduser()
    stored = read_toml(path / layout.OPTIONS)
    ours = tomllib.loads(encode_options(options.with_defaults(algorithm=stored["algorithm"])).decode())
    if Path(ours.get("init", "")).name == Path(stored.get("init", "")).name:  # the folder may have moved
        ours.pop("init", None)
    given = options.model_fields_set - {"out", "preset"}
    differing = {name for name in given & stored.keys() & ours.keys() if ours[name] != stored[name]}
    differing |= given & ours.keys() - stored.keys() - foreign_options(stored["algorithm"]).keys()
    differing |= {"forever"} if options.forever != stored.get("forever", False) else set()
    for name in sorted(
        differing - {"rounds", "steps_per_agent", "target_return", "budget", "step_size", "exploration"}
    ):
        had = f"with {name} = {json.dumps(stored[name]):.80}" if name in stored else f"without {name}"
        raise InputError(
            f"{name}: {options.out} holds a run {had}, and a run keeps the recipe that"
            " it began with; to change it, serve with another out, and this one as init"
        )
    if serving.spaces and (known := stored_task(load_options(path, {}))):
        stated = read_spaces(serving.spaces, options)
        if mismatch := Hello.of(known).mismatch(Hello.of(stated)):
            raise InputError(f"spaces: {mismatch}")
    # What the command names is the user's own, and need not be trusted.
    named = given & {"env", "env_args", "policy", "aggregator", "workers", "torch_device"}
    named |= given & {"algorithm", "optimizer", "outgoing", "pre_aggregation"}
    changes = {name: getattr(options, name) for name in differing | named}
    changes |= {name: getattr(serving, name) for name in Listening.model_fields}
    untrusted = Untrusted.of(path / layout.OPTIONS, dict.fromkeys(given, True) | changes, trust)
    untrusted.check_training(load_options(path, {name: changes[name] for name in named}), changes)
    _log.info("%s holds this run already; going on with it", options.out)
    return replace(resume_serving(path, callback, changes), _untrusted=untrusted)


def resume_serving(path: Path, callback: Callback | None, changes: Mapping[str, Any]) -> Run:
    require_grpc()
    listening = stored_listening(path, Listening, {name: changes.get(name) for name in Listening.model_fields})
    asked = Resumption.check({name: value for name, value in changes.items() if name not in Listening.model_fields})

    def task_of(options: Options) -> Task | None:
        _check_served(options)
        return None if server_may_play(options) and not label(options.env).startswith("<") else stored_task(options)

    with _advising(path):
        return resume_run(path, asked, callback, partial(_listen, listening), task_of)


def stored_task(options: Options) -> Task | None:
    """From the run folder's spaces, if it has them."""
    if options.out and (path := options.out.expanduser() / layout.SPACES).exists():
        return read_spaces(path, options)
    return None


def stored_listening[Asked: Listening](folder: Path | None, model: type[Asked], changes: Mapping[str, Any]) -> Asked:
    """As the run in `folder` was served, if it was, but for the `changes`."""
    stored = {}
    if folder and (path := folder.expanduser() / layout.FLEET).exists():
        stored = read_toml(path)
        with reading(path):
            Listening.check(stored)
    return model.check(stored | {name: value for name, value in changes.items() if value is not None})


def _check_served(options: Options) -> None:
    for name in ("byzantine", "agent_env_args", "one_instance", "ray"):
        if getattr(options, name):
            raise _simulation_only(name)
    refuse_placeholders(options, "algorithm")
    if not find_algorithm(options.algorithm).can_serve:
        raise InputError(
            f"algorithm: {label(options.algorithm)} is for simulation; a fleet takes {algorithms_with('can_serve')}"
        )


def _simulation_only(name: str) -> InputError:
    return InputError(f"{name}: is not for a server; {SIMULATION_OPTIONS[name]}")


def _listen(listening: Listening, plan: Plan) -> Transport:
    from medianrl.transport.grpc.fleet import FleetTransport

    return FleetTransport(plan.options, plan.task, plan.algorithm, listening)


@contextmanager
def _advising(out: Path | None) -> Iterator[None]:
    try:
        yield
    except NoQuorum as error:
        advice = f"; the run is saved, go on with: medianrl resume {shlex.quote(str(out))}" if out else ""
        raise NoQuorum(f"{error}{advice}") from None


def certify_on_fleet(policy: Policy, options: Options, asked: Certification, given: Mapping[str, Any]) -> Certificate:
    """`certify`, with the agents that join. A missing report can lower the bound, but never make it false."""
    require_grpc()
    from medianrl.transport.grpc.fleet import evaluate_on_fleet

    fleet = stored_listening(options.out, FleetCertification, given)
    for name in {"seed", "byzantine", "lie"} & asked.model_fields_set:
        raise InputError(
            f"{name}: is for simulation; a fleet's agents choose their own seeds, and `join --attack` lies"
        )
    claim = Claim.of(policy, options, asked)
    low, high = checked_range(asked.return_range or _known_range(options))
    evaluation = EvaluationRequest(asked.episodes, asked.greedy, low, high)
    quorum, horizon = claim.agents - claim.tolerate, options.horizon or 1
    means, variances = evaluate_on_fleet(fleet, claim.agents, quorum, claim.policies, horizon, evaluation)

    def reports(width: float, failure: float) -> Any:
        return bounds_from(means, variances, asked.episodes, width, failure, asked.inequality)

    return claim.certificate(low, high, reports, fleet.tasks_differ)


def _known_range(options: Options) -> tuple[float, float] | None:
    with closing(stored_task(options) or open_task(options)) as task:
        return task.returns
