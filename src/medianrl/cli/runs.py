"""The commands that train a policy or use one, and `check`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medianrl.cli.arguments import Parser, Result
from medianrl.core.errors import InputError
from medianrl.options.commands import (
    Certification,
    EnvCheck,
    Evaluation,
    Export,
    FleetCertification,
    Listening,
    Rendering,
    Resumption,
)
from medianrl.options.parsing import Checked
from medianrl.options.schema import Options

if TYPE_CHECKING:
    from medianrl.storage.policy_file import Saved
    from medianrl.training.run import Run

# The options of a stored run that may be replaced when its policy is played.
_OVERRIDES = ("env", "env_args", "agent_env_args", "horizon", "policy", "torch_device", "workers")
_RETURNS = "mean return {mean:.5g} over {episodes:,} {kind} episodes (deviation {std:.3g}, {min:.5g} to {max:.5g})"


def train(parser: Parser) -> Result:
    parser.add_argument("file", nargs="?", metavar="FILE.toml", help="options; flags override them")
    parser.add_options(Options)
    parser.add_trust()
    arguments = parser.read()

    from medianrl.storage.options_file import gather_options

    file, trust = arguments.pop("file", None), arguments.pop("trust")
    options = gather_options(file, arguments, trust)

    from medianrl.cli.progress import train_with_progress
    from medianrl.core.files import new_folder_name
    from medianrl.training.loop import start_plan
    from medianrl.training.plan import make_plan

    with make_plan(options.with_defaults(out=new_folder_name("train"))) as plan:
        return train_with_progress(lambda callback: start_plan(plan, callback))


def resume(parser: Parser) -> Result:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    for name, field in Resumption.model_fields.items():  # each is written as for train
        parser.add_option(Options, name, field.description)
    for name in Listening.model_fields:
        parser.add_option(Listening, name, f"for a served run: in place of its {name}")
    parser.add_trust()
    for name in Options.model_fields.keys() - Resumption.model_fields.keys():
        parser.add_option(Options, name, argparse.SUPPRESS)  # still read, to be refused with the reason
    arguments = parser.read()

    from medianrl.cli.progress import train_with_progress
    from medianrl.training.loop import resume

    return train_with_progress(lambda callback: resume(arguments.pop("run"), callback=callback, **arguments))


def evaluate(parser: Parser) -> Result:
    _add_run(parser)
    parser.add_options(Evaluation)
    arguments = parser.read()
    run, saved = _pop_run(arguments, Evaluation)

    returns, greedy = run.evaluate(**arguments), arguments.get("greedy", False)
    data, lines, kind = {"greedy": greedy, **_statistics(returns)}, [], "greedy" if greedy else "sampled"
    if returns.ndim == 2:
        data["agents"] = list(map(_statistics, returns))
        lines = [f"agent {agent}: {_RETURNS.format(**own, kind=kind)}" for agent, own in enumerate(data["agents"])]
    return _note_if_unfinished(saved, data, "\n".join([*lines, _RETURNS.format(**data, kind=kind)]))


def _statistics(returns: Any) -> dict[str, Any]:
    figures = {name: float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")}
    return {"episodes": returns.size, **figures}


def certify(parser: Parser) -> Result:
    _add_run(parser)
    parser.add_options(Certification)
    parser.add_option(Listening, "credentials", "the server's keys: the evaluators are then the agents that join")
    for name in ("listen", "deadline", "patience"):
        parser.add_option(Listening, name, "over a fleet: as for serve (default: as the run was served)")
    parser.add_option(FleetCertification, "tasks_differ")
    arguments = parser.read()
    fleet = {name: arguments.pop(name, None) for name in FleetCertification.model_fields}
    run, saved = _pop_run(arguments, Certification)

    from medianrl.cli.progress import showing_log

    with showing_log():
        certificate = run.certify(**arguments, **fleet)
    return _note_if_unfinished(saved, {**asdict(certificate), "statement": str(certificate)}, str(certificate))


def render(parser: Parser) -> Result:
    _add_run(parser)
    parser.add_argument("--gif", metavar="FILE", help="the file to write (default: episode.gif in the run folder)")
    parser.add_options(Rendering)
    arguments = parser.read()
    file = arguments.pop("gif", Path(arguments["run"]) / "episode.gif")
    run, saved = _pop_run(arguments, Rendering)

    data = {"gif": str(file), "return": run.render(file, **arguments)}
    return _note_if_unfinished(saved, data, "wrote {gif}, an episode with return {return:.5g}".format_map(data))


def export(parser: Parser) -> Result:
    parser.add_argument("run", metavar="RUN", help="a run folder, or its policy.safetensors")
    parser.add_options(Export)
    arguments = parser.read()
    folder, asked = arguments.pop("run"), Export.check(arguments)
    if asked.onnx is None:
        raise InputError("onnx: name the file to write, as in --onnx policy.onnx")

    from medianrl.models.module import ready_to_run
    from medianrl.storage.policy_file import read_policy

    policy, saved = read_policy(folder)
    file = ready_to_run(policy, asked.policy, None).export_onnx(asked.onnx, asked.overwrite)
    return _note_if_unfinished(saved, {"onnx": str(file)}, f"wrote {file}")


def check(parser: Parser) -> Result:
    parser.add_argument("env", metavar="ENV", help="module:name of a CompiledEnv")
    parser.add_options(EnvCheck)
    arguments = parser.read()

    from medianrl.training.check import check_env

    result = check_env(**arguments)
    return asdict(result), str(result)


def _add_run(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    for name in _OVERRIDES:
        parser.add_option(
            Options, name, f"in place of the run's {name}" if name not in ("workers", "torch_device") else None
        )
    parser.add_trust()


def _pop_run(arguments: dict[str, Any], model: type[Checked]) -> tuple[Run, Saved]:
    """Take the arguments of `_add_run` out, and load that run. The rest must be options of `model`."""
    folder, trust = arguments.pop("run"), arguments.pop("trust")
    overrides = {name: arguments.pop(name) for name in _OVERRIDES if name in arguments}
    model.check(arguments)  # before the slow imports

    from medianrl.training.run import read_run

    return read_run(folder, overrides, trust)


def _note_if_unfinished(saved: Saved, data: dict[str, Any], text: str) -> Result:
    """A command's result. If the run has not finished, it says which round the policy is from."""
    if not saved.unfinished:
        return data, text
    return data | {"policy_round": saved.round, "unfinished": True}, f"{text}\n{saved.notice}"
