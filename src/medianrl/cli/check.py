"""medianrl check"""

from dataclasses import asdict
from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.options.commands import EnvCheck


def declare(parser: Parser) -> None:
    parser.add_argument("env", metavar="ENV", help="module:name of a CompiledEnv")
    parser.add_options(EnvCheck)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from medianrl.training.check import check_env

    findings = check_env(arguments.pop("env"), **arguments)
    return asdict(findings), str(findings)
