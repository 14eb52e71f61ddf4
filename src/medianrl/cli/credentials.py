"""medianrl credentials"""

from dataclasses import asdict
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.options.fleet import Enrolment


def declare(parser: Parser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a new folder, or one that this command made")
    parser.add_options(Enrolment)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.transport.grpc.enrolment import credentials

    made = credentials(**arguments)
    return asdict(made) | {"folder": str(made.folder)}, str(made)
