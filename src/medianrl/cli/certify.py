"""medianrl certify"""

from dataclasses import asdict
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.cli.stored import dated, declare_run, take_run
from medianrl.options.commands import Certification
from medianrl.options.fleet import FleetCertification, Listening


def declare(parser: Parser) -> None:
    declare_run(parser)
    parser.add_options(Certification)
    parser.add_option(Listening, "credentials", "the server's keys: the evaluators are then the agents that join")
    for name in ("listen", "deadline", "patience"):
        parser.add_option(Listening, name, "over a fleet: as for serve (default: as the run was served)")
    parser.add_option(FleetCertification, "tasks_differ")


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    fleet = {name: arguments.pop(name, None) for name in FleetCertification.model_fields}
    run, saved, _ = take_run(arguments, Certification)

    from medianrl.cli.progress import notices

    with notices():
        certificate = run.certify(**arguments, **fleet)
    return dated(saved, {**asdict(certificate), "statement": str(certificate)}, str(certificate))
