"""Training over a fleet: the usual plan and round loop, with the agents at the far end of a wire."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from medianrl.core.errors import InputError, NoQuorum, require_grpc, unknown_name
from medianrl.core.files import reading
from medianrl.core.signals import exit_on_sigterm
from medianrl.envs.catalogue import open_task
from medianrl.envs.task import Task
from medianrl.models.model import Policy
from medianrl.options.commands import Certification, Resumption
from medianrl.options.fleet import ALGORITHMS, MOST_AGENTS, SIMULATION_OPTIONS, FleetCertification, Listening, Serving
from medianrl.options.schema import Options
from medianrl.storage import layout
from medianrl.storage.options_file import gather_options, read_options, read_toml
from medianrl.storage.spaces_file import read_spaces
from medianrl.theory.held_out import bounds_from
from medianrl.training.certify import Certificate, Claim, checked_range
from medianrl.training.loop import Callback, resume_run, start_plan
from medianrl.training.plan import Plan, make_plan
from medianrl.training.run import Run
from medianrl.transport.base import Federation
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.attendance import Call
from medianrl.transport.grpc.enrolment import read_roster
from medianrl.transport.grpc.wire import Hello, Settings, Shape

Asked = TypeVar("Asked", bound=Listening)


@exit_on_sigterm()
def serve(file: str | os.PathLike[str] | None = None, /, *, callback: Callback | None = None, **options: Any) -> Run:
    """`train`, with the agents that `join`. It also takes `credentials`, `listen`, `deadline`, `patience`, `spaces`."""
    return serve_run(file, options, callback)


def serve_run(
    file: str | os.PathLike[str] | None, keywords: Mapping[str, Any], callback: Callback | None, out: Path | None = None
) -> Run:
    """`out` is the default for that option."""
    require_grpc()
    from medianrl.transport.grpc.certificates import load_identity

    keywords = dict(keywords)
    trust = keywords.pop("trust", False)
    given = _from_file(Path(file), keywords, trust) if file is not None else {}
    given |= {name: value for name, value in keywords.items() if value is not None}
    for name in given.keys() - {*Options.model_fields, *Serving.model_fields}:
        raise InputError(unknown_name("option", name, [*Serving.model_fields, *Options.model_fields]))
    serving = Serving.check({name: given.pop(name, None) for name in Serving.model_fields})
    if "byzantine" not in given and given.get("attack") not in (None, "none"):
        raise _simulation_only("attack")
    options = gather_options(None, given)
    _check_served(options)
    enrolled = len(read_roster(load_identity(serving.credentials, "server").folder))
    options = options.with_defaults(agents=enrolled, out=out, workers=1)
    if options.agents > MOST_AGENTS:
        raise InputError(f"agents: a fleet has at most {MOST_AGENTS:,}")
    task = None
    if serving.spaces:
        options, task = options.with_defaults(env=f"<{serving.spaces.name}>"), read_spaces(serving.spaces, options)
    with make_plan(options, task=task) as plan, _advising(options.out):
        return start_plan(plan, callback, partial(_federate, serving))


def resume_serving(path: Path, callback: Callback | None, changes: Mapping[str, Any]) -> Run:
    require_grpc()
    listening = stored_listening(path, Listening, {name: changes.get(name) for name in Listening.model_fields})
    asked = Resumption.check({name: value for name, value in changes.items() if name not in Listening.model_fields})

    def task_of(options: Options) -> Task | None:
        _check_served(options)
        return stored_task(options)

    with _advising(path):
        return resume_run(path, asked, callback, partial(_federate, listening), task_of)


def stored_task(options: Options) -> Task | None:
    """From the run folder's spaces, if it has them."""
    if options.out and (path := options.out.expanduser() / layout.SPACES).exists():
        return read_spaces(path, options)
    return None


def stored_listening(folder: Path | None, model: type[Asked], changes: Mapping[str, Any]) -> Asked:
    """As the run in `folder` was served, if it was, but for the `changes`."""
    stored = {}
    if folder and (path := folder.expanduser() / layout.FLEET).exists():
        stored = read_toml(path)
        with reading(path):
            Listening.check(stored)
    return model.check(stored | {name: value for name, value in changes.items() if value is not None})


def _from_file(path: Path, keywords: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    given = read_options(path, keywords, trust)
    for name in ("credentials", "spaces"):
        if isinstance(given.get(name), str):
            given[name] = path.parent / Path(given[name]).expanduser()
    return given


def _check_served(options: Options) -> None:
    for name in ("byzantine", "agent_env_args", "one_instance", "ray"):
        if getattr(options, name):
            raise _simulation_only(name)
    if options.algorithm not in ALGORITHMS:
        raise InputError(f"algorithm: {options.algorithm} is for simulation; a fleet takes {' or '.join(ALGORITHMS)}")


def _simulation_only(name: str) -> InputError:
    return InputError(f"{name}: is not for a server; {SIMULATION_OPTIONS[name]}")


def _federate(listening: Listening, plan: Plan) -> Federation:
    from medianrl.transport.grpc.fleet import FleetFederation

    return FleetFederation(plan, listening)


@contextmanager
def _advising(out: Path | None) -> Iterator[None]:
    try:
        yield
    except NoQuorum as error:
        advice = f"; the run is saved, go on with: medianrl resume {shlex.quote(str(out))}" if out else ""
        raise NoQuorum(f"{error}{advice}") from None


def certify_on_fleet(policy: Policy, options: Options, asked: Certification, given: Mapping[str, Any]) -> Certificate:
    """A missing report counts as the lowest, so a deadline can lower the bound but never make it false."""
    require_grpc()
    from medianrl.transport.grpc.server import Server

    fleet = stored_listening(options.out, FleetCertification, given)
    for name in {"seed", "byzantine", "lie"} & asked.model_fields_set:
        raise InputError(
            f"{name}: is for simulation; a fleet's agents choose their own seeds, and `join --attack` lies"
        )
    claim = Claim.of(policy, options, asked)
    low, high = checked_range(asked.return_range or _known_range(options))
    hello, shapes = Hello.of(policy.architecture), tuple(Shape.of(each.architecture) for each in claim.policies)
    if mismatch := hello.mismatch(Hello.of(claim.policies[-1].architecture)):
        raise InputError(f"against: {mismatch}")
    if any(each.architecture.members > 1 for each in claim.policies):
        raise InputError("an ensemble is for simulation, and cannot be certified over a fleet")
    results, failures = np.full((2, claim.agents), math.nan), Counter[str]()

    def read(agent: int, body: bytes) -> bool:
        if (failure := wire.failure_in(body)) is not None:
            if failure:
                failures[failure] += 1
                server.attendance.log(agent, "failed", failure)
            return False
        result = wire.decode_evaluation_result(body)
        if not (abs(result.mean) <= 1e60 and 0 <= result.variance <= 1e120):
            raise wire.Malformed("it is out of range")
        results[:, agent] = result
        return True

    arrays = [array for each in claim.policies for array in (each.params, each.scaling)]
    body = wire.encode_evaluation_request(wire.EvaluationRequest(asked.episodes, asked.greedy, low, high), arrays)
    call = Call("the evaluation", body, read, claim.agents - claim.tolerate, fleet.deadline, final=True)
    server = Server(fleet, claim.agents, hello, Settings(shapes=shapes, horizon=options.horizon or 1), 0)
    with closing(server):
        server.broadcast(call)
        server.finished = True
    if call.valid < call.quorum:
        cause = f"; the commonest failure: {failures.most_common(1)[0][0]}" if failures else ""
        raise NoQuorum(f"only {call.valid} valid evaluations of the {call.quorum} needed{cause}")

    def reports(width: float, failure: float) -> Any:
        return bounds_from(results[0], results[1], asked.episodes, width, failure, asked.inequality)

    return claim.certificate(low, high, reports, fleet.tasks_differ)


def _known_range(options: Options) -> tuple[float, float] | None:
    with closing(stored_task(options) or open_task(options)) as task:
        return task.returns
